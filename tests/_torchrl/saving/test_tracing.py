"""Steps that were loaded are traced to their dataset, however they were handled, or refused."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from lazyclip import (
    InvalidVideoError,
    LeRobotMetadata,
    LeRobotReplayBuffer,
    UsageError,
    load_lerobot,
)
from lazyclip._lerobot import loaded
from tests._importers import recorded
from tests._importers.recorded import LENGTHS
from tests._torchrl.saving.test_round_trips import TOP, V30, buffer, played, without_cameras
from tests._torchrl.saving.test_save import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")


@pytest.fixture(autouse=True)
def nothing_loaded():
    """As in a new process. Other tests load datasets that have the same numbers."""
    loaded._loads().clear()
    return loaded._loads().clear


@pytest.mark.parametrize("transitions", [False, True])
def test_a_merge_without_cameras_loses_nothing(save, transitions):
    parts = [without_cameras(played(first)) for first in (0, 2)]
    roots = [save(part, task=f"task {n}", fps=25) for n, part in enumerate(parts)]
    steps = torch.cat([load_lerobot(root, transitions=transitions) for root in roots])
    steps["action"] *= 2
    merged = buffer(save(steps, fps=None))

    expected = torch.cat(parts)
    assert_same(merged[:], expected.set("action", 2 * expected["action"]))
    assert list(merged[:]["language_instruction"]) == ["task 0"] * 12 + ["task 1"] * 12
    assert merged.metadata.fps == 25


def test_steps_that_were_decoded_keep_their_datasets_tasks_and_names(save):
    steps, key = load_lerobot(V30, cameras=[TOP]), ("observation", "image", "top")
    steps[key] = steps[key].decode()
    ours, theirs = LeRobotMetadata(save(steps, fps=None)), LeRobotMetadata(V30)
    assert sorted(ours.tasks) == sorted(theirs.tasks)
    assert ours.features["action"]["names"] == theirs.features["action"]["names"]


def test_steps_whose_dataset_is_unknown_are_not_given_anothers(save, nothing_loaded):
    root, other = (save(without_cameras(played(first)), task=str(first)) for first in (0, 2))
    steps = load_lerobot(root)
    nothing_loaded()
    load_lerobot(other)  # It has the same indices and flags.
    with pytest.raises(UsageError, match=r"nothing shows which one's.*Call load_lerobot"):
        save(steps)

    assert LeRobotMetadata(save(steps, task="given")).tasks == ["given"]
    assert LeRobotMetadata(save(steps.exclude("task_index"))).episode_lengths == list(LENGTHS)
    load_lerobot(root, episodes=[0])
    assert LeRobotMetadata(save(steps)).tasks == ["0"]


def test_steps_in_two_datasets_are_refused_only_if_those_disagree(save):
    steps = load_lerobot(save(without_cameras(played()), task="one"))
    load_lerobot(save(steps))
    assert LeRobotMetadata(save(steps)).tasks == ["one"]
    load_lerobot(renamed := save(steps, task="another"))
    with pytest.raises(UsageError, match="is in both"):
        save(steps)
    assert LeRobotMetadata(save(steps, task="a third")).tasks == ["a third"]
    shutil.rmtree(renamed)
    assert LeRobotMetadata(save(steps)).tasks == ["one"]


@pytest.fixture
def lift(tmp_path):
    return recorded.converted(recorded.robomimic(tmp_path / "lift.hdf5")).report.root


def described(root):
    metadata, transitions = LeRobotMetadata(root), load_lerobot(root, transitions=True)
    dtypes = [transitions["next", name].dtype for name in ("reward", "done")]
    return metadata.features, metadata.tasks, metadata.splits, len(transitions), dtypes


def through_a_buffer(root, **options):
    steps = load_lerobot(root, **options)
    stored = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    stored.extend(steps[5:])
    stored.extend(steps[:5])
    return stored[torch.arange(len(steps)).roll(5)]


ROUTES = {
    "as loaded": load_lerobot,
    "through a buffer": through_a_buffer,
    "a dataset's buffer": lambda root, **more: LeRobotReplayBuffer(root, batch_size=1, **more),
    "its rows": lambda root, **more: LeRobotReplayBuffer(root, batch_size=1, **more)[:],
    "without index": lambda root, **more: load_lerobot(root, **more).exclude("index", "timestamp"),
}
KEY_MAPS = [
    {},
    {"episode_index": ("collector", "traj_ids")},
    {"observation.state": "proprio", "action": "act"},
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("key_map", KEY_MAPS, ids=str)
def test_a_copy_is_described_as_its_source_is(save, lift, route, key_map):
    copy = save(ROUTES[route](lift, key_map=key_map), fps=None)
    assert described(copy) == described(lift)


def test_references_lead_to_a_dataset_that_another_process_loaded(save, lift, nothing_loaded):
    camera = LeRobotMetadata(lift).cameras[0]
    steps = load_lerobot(lift, key_map={camera: "pixels"})
    steps["action"] = steps["action"] + 1
    nothing_loaded()
    assert described(save(steps, fps=None)) == described(lift)


@pytest.mark.parametrize("cameras", [None, []])
def test_a_renumbered_episode_is_not_taken_for_another(save, cameras):
    root = save(torch.cat([recorded.episode(number, 4) for number in range(2)]))
    steps = load_lerobot(root, episodes=[1], cameras=cameras)
    steps["episode"] -= 1
    steps["index"] -= 4
    with pytest.raises(UsageError, match="episode and frame numbers alone"):
        save(steps)


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info["features"])
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_column(root, name, make):
    for path in (root / "data").rglob("*.parquet"):
        table = pq.read_table(path)
        others = table.drop_columns([name] if name in table.column_names else [])
        pq.write_table(others.append_column(name, pa.array(make(table))), path)


def test_a_dataset_without_tasks_that_was_loaded_too_does_not_matter(save, tmp_path):
    other = shutil.copytree(V30, tmp_path / "other")
    edit_info(other, lambda features: features.pop("task_index"))
    load_lerobot(other, cameras=[])
    copy = save(load_lerobot(V30, cameras=[]), fps=None)
    assert sorted(LeRobotMetadata(copy).tasks) == sorted(LeRobotMetadata(V30).tasks)


def test_other_joint_names_are_refused_under_any_key(save, tmp_path):
    other = shutil.copytree(V30, tmp_path / "other")
    edit_info(other, lambda features: features["observation.state"].update(names=["z", "y"]))
    options = {"key_map": {"observation.state": "state"}, "cameras": [TOP]}
    with pytest.raises(UsageError, match="differ in what 'state' holds"):
        save(torch.cat([load_lerobot(root, **options) for root in (V30, other)]))


@pytest.mark.parametrize("route", ["as loaded", "a dataset's buffer"])
def test_text_columns_carry_over_unless_columns_were_chosen(save, tmp_path, route):
    root = shutil.copytree(V30, tmp_path / "copy")
    edit_info(root, lambda features: features.update(subtask={"dtype": "string", "shape": [1]}))
    edit_column(root, "subtask", lambda table: [f"row {n}" for n in table["index"].to_pylist()])

    copy = load_lerobot(save(ROUTES[route](root, cameras=[TOP])), columns=["subtask"])
    assert list(copy["subtask"]) == [f"row {n}" for n in range(len(copy))]
    narrow = save(ROUTES[route](root, cameras=[TOP], columns=["action"]))
    assert "subtask" not in LeRobotMetadata(narrow).features


@pytest.mark.parametrize("name", ["observation.image", "image"])
def test_a_camera_keeps_its_name(save, tmp_path, name):
    root = shutil.copytree(V30, tmp_path / "copy")
    (root / "videos" / TOP).rename(root / "videos" / name)
    edit_info(root, lambda features: features.update({name: features.pop(TOP)}))
    for path in (root / "meta/episodes").rglob("*.parquet"):
        table = pq.read_table(path)
        names = [column.replace(TOP, name) for column in table.column_names]
        pq.write_table(table.rename_columns(names), path)
    steps = load_lerobot(root, cameras=[name])

    copy = save(steps, fps=None)

    assert LeRobotMetadata(copy).cameras == [name]
    key = tuple(name.split("."))
    assert torch.equal(load_lerobot(copy)[key].decode(), steps[key].decode())


def test_uneven_timestamps_are_kept(save, tmp_path):
    root = shutil.copytree(V30, tmp_path / "copy")
    edit_column(root, "timestamp", lambda table: 3 * table["timestamp"].to_numpy())
    steps = load_lerobot(root, cameras=[])
    once = load_lerobot(save(steps, fps=None))
    twice = load_lerobot(save(once, fps=None))
    assert torch.equal(once["timestamp"], steps["timestamp"])
    assert torch.equal(twice["timestamp"], steps["timestamp"])


def test_a_flag_that_is_nan_is_neither_converted_nor_sampled(tmp_path, lift, command):
    (tmp_path / "bad").mkdir()
    source = recorded.robomimic(tmp_path / "bad/lift.hdf5")
    with pytest.importorskip("h5py").File(source, "a") as file:
        del file["data/demo_0/dones"]
        file["data/demo_0/dones"] = np.array([0, np.nan, 0, 0, 1])
    with pytest.raises(InvalidVideoError, match=r"next\.done is NaN"):
        recorded.converted(source)

    root = shutil.copytree(lift, tmp_path / "copy")
    edit_column(root, "next.done", lambda table: np.where(np.arange(len(table)) == 1, np.nan, 0))
    with pytest.raises(InvalidVideoError, match="neither true nor false"):
        load_lerobot(root, transitions=True)
    assert "next.done is NaN" in command("verify", root, status=1)
