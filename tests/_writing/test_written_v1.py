"""What the writer adds to LeRobot's format keeps opening. Never regenerate written-v1."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal as same

from lazyclip import LazyClipError, LeRobotReplayBuffer, load_lerobot
from tests._importers import recorded
from tests._importers.recorded import (
    LENGTHS,
    all_numbers,
    depths,
    episode,
    frames,
    read_back,
    vectors,
)
from tests._torchrl.saving.test_save import assert_same, stacked
from tests.numbered import TESTS

V1 = TESTS / "data/lerobot/written-v1"


@pytest.mark.parametrize("split, episodes", [("train", [0, 2]), ("valid", [1])])
def test_splits_and_final_observations(split, episodes):
    n = all_numbers()[np.isin(all_numbers() // 100, episodes)]
    steps = load_lerobot(V1 / "converted", split=split, transitions=True)

    same(steps["action"], vectors(n, 7, np.float64))
    for side, shown in ((steps, n), (steps["next"], n + 1)):
        cameras = side["observation", "image"]
        same(cameras["agentview_image"].decode().movedim(1, 3), frames(shown))
        same(cameras["agentview_depth"].decode()[:, 0], depths(shown, np.float32))
        same(side["observation", "state"], vectors(shown, 3))


def test_a_saved_buffers_keys_and_shapes():
    expected = torch.cat([episode(e, length) for e, length in enumerate(LENGTHS)])
    expected["action"] = expected["action"][:, :1]
    loaded = LeRobotReplayBuffer(V1 / "saved", batch_size=1, transitions=True)[:]
    for key, values in expected.items(True, True):
        assert torch.equal(loaded[key], values), key


def stacks_and_flags():
    """What written-v1/restored was saved from."""
    steps = stacked(torch.cat([episode(e, 3, 1) for e in range(2)]), 3)[1:]
    for step in (steps, steps["next"]):
        step["pixels"], step["holding"] = step["pixels"] / 255, step["step_count"] > 1
    return steps


def test_a_saved_buffers_stacks_floats_and_flags():
    loaded = LeRobotReplayBuffer(V1 / "restored", batch_size=1, transitions=True)[:]
    assert_same(loaded, stacks_and_flags())


def other_numbers():
    """What written-v1/columns was saved from."""
    steps = episode(0, 3).exclude("pixels", ("next", "pixels"))
    steps["action"], steps["next", "reward"] = steps["action"].bfloat16(), torch.arange(3.0)
    return steps.set(("next", "done"), steps["next", "done"].float())


def test_a_saved_buffers_dtypes_and_scalars():
    assert_same(load_lerobot(V1 / "columns", transitions=True), other_numbers())


def test_the_writer_still_writes_version_1(tmp_path):
    source = recorded.robomimic(tmp_path / "lift.hdf5", depth=True)
    new = recorded.converted(source, fps=None, state=["robot0_eef_pos"])
    old = read_back(V1 / "converted")
    assert new.extension == old.extension and new.episodes[0].keys() == old.episodes[0].keys()


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    root = shutil.copytree(V1 / "saved", tmp_path / "copy")
    (root / "meta/lazyclip.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(LazyClipError, match="Upgrade lazyclip"):
        load_lerobot(root, transitions=True)


@pytest.mark.parametrize("source", ["saved", "converted"])
def test_episodes_that_lerobot_appends_have_no_final_observation(tmp_path, source, command):
    root = shutil.copytree(V1 / source, tmp_path / "copy")
    table = pq.read_table(path := root / "meta/episodes/chunk-000/file-000.parquet")
    theirs = [name for name in table.column_names if not name.startswith("lazyclip/")]
    pq.write_table(table.take([0, 2]), path)
    pq.write_table(table.take([1]).select(theirs), path.with_name("file-001.parquet"))

    buffer = LeRobotReplayBuffer(root, batch_size=1, transitions=True)
    same(buffer[:]["action"][:, 0], [n for n in all_numbers() if n != 102])
    assert "no problem" in command("verify", root)


@pytest.mark.parametrize("lost", ["tasks", "final"])
def test_verify_finds_what_a_buffer_of_transitions_would_refuse(tmp_path, lost, command):
    root = shutil.copytree(V1 / "converted", tmp_path / "copy")
    if lost == "tasks":
        (root / "meta/tasks.parquet").unlink()
    else:
        table = pq.read_table(path := root / "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(table.drop_columns("lazyclip/final/observation.state"), path)
    said = command("verify", root, status=1)
    assert lost in said and "1 problem" in said
