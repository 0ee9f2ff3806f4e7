import json
import pickle
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import lazyclip
from lazyclip import LazyClipWarning, LeRobotMetadata, UsageError, load_lerobot
from lazyclip._lerobot.layout import read_layout
from lazyclip._sources import catalog
from tests._torchrl.lerobot.lerobot_samples import (
    DATA,
    LENGTHS,
    STARTS,
    TOP,
    TOP_NAME,
    WRIST,
    WRIST_NAME,
    add_feature,
    data_files,
    edit_table,
    rows_of,
    shown,
)

LAST_ROWS = [start - 1 for start in STARTS[1:]]


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_each_step_has_its_own_frames_and_columns(either):
    before = contents(either)
    steps = load_lerobot(either)

    assert shown(steps[TOP].decode()) == shown(steps[WRIST].decode()) == list(range(240))
    assert steps["index"].tolist() == steps["observation", "state"][:, 0].tolist()
    assert steps["action"].tolist() == [[row + 0.5, -row] for row in range(240)]
    assert steps["episode"].tolist() == np.repeat(range(6), LENGTHS).tolist()
    assert steps["frame"].tolist() == [frame for length in LENGTHS for frame in range(length)]
    assert steps["next", "reward"].tolist() == [[row / 4] for row in range(240)]
    assert steps["next", "done"].nonzero()[:, 0].tolist() == LAST_ROWS
    assert not list(steps.non_tensor_items(include_nested=True))
    assert contents(either) == before


def test_opening_scans_no_video(either, monkeypatch):
    monkeypatch.setattr(catalog, "scan", None)
    assert len(load_lerobot(either)) == 240


def test_steps_go_through_a_buffer_and_windows_stay_in_their_episode(tmp_path):
    buffer = TensorDictReplayBuffer(
        storage=LazyMemmapStorage(240, scratch_dir=tmp_path),
        transform=lazyclip.DecodeVideoTransform(in_keys=[WRIST], offsets=[-1, 0, 1]),
    )
    buffer.extend(pickle.loads(pickle.dumps(load_lerobot(DATA / "v30"))))

    assert shown(buffer[[36, 37, 115]][WRIST]) == [[35, 36, 36], [37, 37, 38], [115, 115, 116]]


def test_choosing_episodes_cameras_columns_and_keys(either):
    steps = load_lerobot(
        either,
        episodes=torch.tensor([5, 1]),
        cameras=[WRIST_NAME],
        columns=["action", "task"],
        key_map={WRIST_NAME: "pixels", "episode_index": ("ids", "episode")},
    )

    bookkeeping = {"ids", "frame", "index", "timestamp", "task_index"}
    assert set(steps.keys()) == {"pixels", "action", "language_instruction", *bookkeeping}
    assert shown(steps["pixels"].decode()) == steps["index"].tolist() == rows_of(5, 1)
    assert steps["ids", "episode"].tolist() == [5] * 51 + [1] * 20
    assert steps[0]["language_instruction"] == "open the drawer"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [2, 6]}, "no episode 6"),
        ({"episodes": [2, 2]}, "twice"),
        ({"episodes": []}, "at least one"),
        ({"episodes": [0.5]}, "whole numbers"),
        ({"cameras": ["top"]}, TOP_NAME),
        ({"columns": ["actions"]}, "'actions'.*'action'"),
        ({"key_map": {"state": "x"}}, "key_map names"),
        ({"key_map": {"action": "frame"}}, "both need"),
        ({"key_map": {"action": ("frame", "action")}}, "both need"),
        ({"last_step": "drop"}, "transitions=True"),
        ({"transitions": True, "last_step": "keep"}, "must be one of"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        load_lerobot(DATA / "v30", **options)


def test_a_folder_that_is_no_dataset(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"info\.json does not exist. Give the folder"):
        load_lerobot(tmp_path)


def test_without_pyarrow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(lazyclip.BackendError, match=r"\.\[lerobot\]"):
        load_lerobot(DATA / "v30")


def test_columns_of_other_shapes_and_types(v30):
    add_feature(v30, "action.gripper", "int64", lambda row: [row])
    add_feature(v30, "observation.state.pose", "float64", lambda row: [[row, 1.0], [2.0, 3.0]])
    add_feature(v30, "note", "string", lambda row: f"row {row}")
    add_feature(v30, "language_events", "language", lambda row: [{"at": row}] * (row % 3))

    steps = load_lerobot(v30)
    assert steps["action.gripper"].tolist() == list(range(240))
    assert steps["observation", "state.pose"][7].tolist() == [[7, 1], [2, 3]]
    assert "note" not in steps and "language_events" not in steps
    step = load_lerobot(v30, columns=["note", "language_events"])[200]
    assert (step["note"], step["language_events"]) == ("row 200", [{"at": 200}] * 2)


@pytest.mark.parametrize(
    ("value_of", "message"),
    [
        (lambda row: [0] * (row % 2 + 1), "lists of 1 and of 2"),
        (lambda row: [0] * (2 + (row >= 144)), "has the shape"),
        (lambda row: row or None, "empty cells"),
        (str, "not numbers"),
    ],
)
def test_a_column_that_is_no_tensor_is_refused(v30, value_of, message):
    add_feature(v30, "odd", "int64", value_of)
    with pytest.raises(lazyclip.InvalidVideoError, match=f"parquet: the column 'odd'.*{message}"):
        load_lerobot(v30)
    assert len(load_lerobot(v30, columns=["action"])) == 240


def test_a_column_whose_type_widens_between_files_keeps_its_values(v30):
    add_feature(v30, "mixed", "float64", lambda row: row if row < 144 else row + 0.5)
    assert load_lerobot(v30)["mixed"][[143, 144]].tolist() == [143, 144.5]


def test_tasks_and_statistics(either):
    metadata, steps = LeRobotMetadata(either), load_lerobot(either)

    assert (metadata.fps, metadata.cameras) == (30, [TOP_NAME, WRIST_NAME])
    assert (metadata.episodes, metadata.episode_lengths) == (list(range(6)), LENGTHS)
    assert metadata.tasks == ["pick up the cube", "open the drawer"]
    stats = metadata.stats["action"]
    torch.testing.assert_close(stats["mean"], steps["action"].mean(0))
    torch.testing.assert_close(stats["std"], steps["action"].std(0, correction=0))
    assert stats["min"].tolist() == [0.5, -239] and stats["count"].tolist() == [240]
    assert metadata.stats[TOP_NAME]["mean"].shape == (3, 1, 1)


def test_v20_has_one_file_of_statistics(v21):
    info = v21 / "meta/info.json"
    info.write_text(info.read_text().replace("v2.1", "v2.0"))
    (v21 / "meta/episodes_stats.jsonl").unlink()
    assert LeRobotMetadata(v21).stats == {}
    (v21 / "meta/stats.json").write_text(json.dumps({"action": {"mean": [1, 2]}}))

    assert LeRobotMetadata(v21).stats["action"]["mean"].tolist() == [1, 2]
    assert shown(load_lerobot(v21, episodes=[3])[TOP].decode()) == rows_of(3)


def test_tasks_under_their_newer_column_name(v30):
    newer = pa.table({"task_index": [1, 0], "task": ["b", "a"]})
    edit_table(v30 / "meta/tasks.parquet", lambda table: newer)
    assert LeRobotMetadata(v30).tasks == ["a", "b"]


def test_the_layout_needs_no_data_file(v30):
    for path in data_files(v30):
        path.unlink()
    clips = read_layout(v30).clips[WRIST_NAME]

    assert [clip.first for clip in clips] == [0, 37, 57, 115, 144, 0]
    assert [clip.length for clip in clips] == LENGTHS
    assert clips[5].path == f"{v30}/videos/{WRIST_NAME}/chunk-000/file-001.mp4"


def flagged(steps, name):
    return steps["index"][steps["next", name][:, 0]].tolist()


@pytest.mark.parametrize(
    ("marked", "last_step", "kept"),
    [
        (True, "auto", True),
        (False, "auto", False),
        (False, "terminal", True),
        (True, "drop", False),
    ],
)
def test_the_last_step_of_an_episode(marked, last_step, kept):
    columns = ["observation.state", "next.reward", *["next.done"] * marked]
    steps = load_lerobot(DATA / "v30", columns=columns, transitions=True, last_step=last_step)

    rows = [row for row in range(240) if kept or row not in LAST_ROWS]
    following = [row + (row not in LAST_ROWS) for row in rows]
    assert steps["index"].tolist() == rows
    assert shown(steps[("next", *WRIST)].decode()) == following
    assert steps["next", "observation", "state"][:, 0].tolist() == following
    ends = LAST_ROWS if kept else [row - 1 for row in LAST_ROWS]
    assert flagged(steps, "done") == ends
    assert flagged(steps, "terminated") == (ends if kept else [])
    assert flagged(steps, "truncated") == ([] if kept else ends)


def test_a_dataset_that_tells_truncation_from_termination(v30):
    add_feature(v30, "next.truncated", "bool", lambda row: row == 56)
    steps = load_lerobot(v30, episodes=[0, 1], transitions=True)
    assert (flagged(steps, "terminated"), flagged(steps, "truncated")) == ([36], [55])


def test_rewards_come_from_success_or_another_column_and_are_never_made_up(v30):
    add_feature(v30, "next.success", "bool", lambda row: row == 36)
    add_feature(v30, "score", "int64", lambda row: 2 * row)

    def rewards(column, **options):
        steps = load_lerobot(
            v30, columns=[column], transitions=True, last_step="terminal", **options
        )
        assert steps["next", "reward"].dtype == torch.float32
        return steps["next", "reward"][35:37].tolist()

    assert rewards("next.success") == [[0], [1]]
    assert rewards("score", key_map={"score": ("next", "reward")}) == [[70], [72]]
    with pytest.warns(LazyClipWarning, match="no reward"), pytest.raises(KeyError, match="reward"):
        rewards("score")
    add_feature(v30, "reward", "int64", lambda row: row)
    with pytest.raises(lazyclip.UsageError, match=r"has \['reward'\].*key_map"):
        rewards("reward")
    assert rewards("reward", key_map={"reward": ("next", "reward")}) == [[35], [36]]
    roots = [v30, {"root": v30, "columns": ["action"]}]
    with pytest.warns(LazyClipWarning), pytest.raises(lazyclip.UsageError, match="Only some"):
        lazyclip.LeRobotReplayBuffer(roots, batch_size=1, transitions=True)


def test_stored_steps_follow_a_dataset_that_moved(v30, tmp_path):
    load_lerobot(v30).memmap(tmp_path / "steps")
    lazyclip.relocate(v30, v30.rename(tmp_path / "moved"))

    assert shown(TensorDict.load_memmap(tmp_path / "steps")[TOP][100:102].decode()) == [100, 101]
