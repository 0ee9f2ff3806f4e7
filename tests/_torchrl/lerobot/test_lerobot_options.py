"""Mixtures, filters, statistics, sizes, devices, seeds, Hub ids, and what our writer adds."""

import json
import pickle
import shutil
from importlib.metadata import distributions

import numpy as np
import pytest
import torch
from torchrl.data import PrioritizedSampler, SliceSampler

import lazyclip
from lazyclip import LazyClipWarning, LeRobotMetadata, LeRobotReplayBuffer, UsageError, load_lerobot
from tests._torchrl.lerobot.lerobot_samples import (
    DATA,
    EPISODES_30,
    STARTS,
    TOP,
    TOP_NAME,
    WRIST,
    WRIST_NAME,
    add_feature,
    cell,
    data_files,
    edit_info,
    rows_of,
    set_column,
    shown,
)
from tests.numbered import write_video

V30, STATE = DATA / "v30", ("observation", "state")


def offered(buffer):
    return buffer[:]["absolute_index"].tolist()


@pytest.fixture
def other(v21):
    """Another robot: one camera under another name, and three actions."""
    for folder in v21.glob(f"videos/*/{TOP_NAME}"):
        folder.rename(folder.with_name("front"))

    def rename(info):
        info["features"]["front"] = info["features"].pop(TOP_NAME)
        del info["features"][WRIST_NAME]

    edit_info(v21, rename)
    add_feature(v21, "action", "float32", lambda row: [row, 1.0, 2.0])
    return {"root": v21, "episodes": [1], "key_map": {"front": TOP}}


def test_datasets_mix_under_one_set_of_keys(other):
    windows = {"action": [0, 1 / 30], WRIST_NAME: [-1 / 30, 0]}
    buffer = LeRobotReplayBuffer([V30, other], batch_size=4, delta_timestamps=windows)
    batch = pickle.loads(pickle.dumps(buffer))[[5, 241]]

    assert len(buffer) == 260 and [m.version for m in buffer.metadata] == ["v3.0", "v2.1"]
    assert batch["dataset_index"].tolist() == [0, 1]
    assert shown(batch[TOP]) == batch["absolute_index"].tolist() == [5, 38]
    assert shown(batch[WRIST][0]) == [4, 5] and not batch[WRIST][1].any()
    assert batch["observation", "image", "wrist_is_missing"].tolist() == [False, True]
    assert batch["action"].tolist() == [[[5.5, -5, 0], [6.5, -6, 0]], [[38, 1, 2], [39, 1, 2]]]
    assert batch["action_dim_is_pad"].tolist() == [[False, False, True], [False] * 3]
    for alone in (buffer[[5]], buffer[[241]]):
        assert set(alone.keys(True)) == set(batch.keys(True))
        assert alone[WRIST].shape[1:] == batch[WRIST].shape[1:]


def test_a_mixture_has_transitions_and_statistics_for_each(other):
    buffer = LeRobotReplayBuffer([V30, other], batch_size=4, transitions=True, size=(16, 16))
    batch = buffer[[5, 241]]
    assert shown(batch[("next", *TOP)]) == [6, 39] and not batch[("next", *WRIST)][1].any()

    ours, theirs = buffer.compute_stats()
    assert ours["action", "mean"].tolist() == [120, -119.5, 0] and ours["action", "std"][2] == 1
    assert theirs["action", "mean"].tolist() == [46.5, 1, 2]
    assert WRIST in ours.keys(True) and WRIST not in theirs.keys(True)


@pytest.mark.parametrize("slice_len", [None, 2])
def test_weights_are_each_datasets_share_of_the_samples(other, slice_len):
    options = {"batch_size": 4000, "slice_len": slice_len, "cameras": [], "seed": 0}
    batch = LeRobotReplayBuffer([V30, other], weights=[1, 3], **options).sample()
    theirs = batch["dataset_index"] == 1
    assert theirs.float().mean() == pytest.approx(0.75, abs=0.03)
    assert batch["absolute_index"][theirs].unique().tolist() == rows_of(1)
    assert (batch["absolute_index"].view(-1, slice_len or 1).diff() == 1).all()


def test_windows_see_the_steps_that_a_mask_leaves_out():
    mask, window = torch.arange(240) % 5 > 1, [-1 / 30, 0]
    windows = {TOP_NAME: window, "observation.state": window}
    buffer = LeRobotReplayBuffer(
        V30, batch_size=4, episodes=[2, 1], step_mask=mask, delta_timestamps=windows
    )
    assert offered(buffer) == [row for row in rows_of(2, 1) if mask[row]]
    batch = buffer[[2, 3]]
    assert shown(batch[TOP]) == batch[STATE][..., 0].tolist() == [[58, 59], [61, 62]]


def test_slices_never_cross_a_step_that_is_left_out():
    options = {"cameras": [], "step_mask": np.arange(240) % 5 > 0}
    rows = LeRobotReplayBuffer(V30, batch_size=400, slice_len=4, **options).sample()
    assert (rows["absolute_index"].view(-1, 4) % 5 == torch.arange(1, 5)).all()


def test_steps_are_chosen_by_task_and_by_distance_from_the_end():
    steps, tasks = load_lerobot(V30, cameras=[]), LeRobotMetadata(V30).tasks
    of_task = steps["index"][steps["task_index"] == 1].tolist()
    for asked in ([tasks[1]], [1], tasks[1]):
        assert offered(LeRobotReplayBuffer(V30, batch_size=1, tasks=asked)) == of_task

    windows = {"observation.state": [1]}
    buffer = LeRobotReplayBuffer(
        V30, batch_size=1, episodes=[0, 1, 3], drop_n_last_frames=25, delta_timestamps=windows
    )
    assert offered(buffer) == [*range(12), *range(115, 119)]
    assert buffer[11][STATE][0, 0] == 36


def test_a_task_need_only_be_in_one_of_several_datasets():
    roots = [V30, DATA / "written-v1/converted"]
    tasks = [LeRobotMetadata(V30).tasks[1], "Lift"]
    buffer = LeRobotReplayBuffer(roots, batch_size=1, tasks=tasks, cameras=[])
    assert set(buffer[:]["language_instruction"]) == set(tasks)
    with pytest.raises(UsageError, match="no task 'fly'"):
        LeRobotReplayBuffer(roots, batch_size=1, tasks=[*tasks, "fly"])


def test_a_split_by_episode(v30):
    train, held_out = LeRobotMetadata(v30).split_episodes(1 / 3, seed=1)
    assert len(held_out) == 2 and sorted(train + held_out) == list(range(6))
    assert LeRobotMetadata(DATA / "v21").split_episodes(1 / 3, seed=1) == (train, held_out)
    assert len({str(LeRobotMetadata(v30).split_episodes(0.5, seed)) for seed in range(9)}) > 3

    edit_info(v30, lambda info: info.update(splits={"train": "0:4", "test": "4:6"}))
    assert load_lerobot(v30, split="test")["index"].tolist() == rows_of(4, 5)
    (v30 / "meta/lazyclip.json").write_text(json.dumps({"version": 1, "splits": {"odd": [1, 5]}}))
    assert offered(LeRobotReplayBuffer(v30, batch_size=1, split="odd")) == rows_of(1, 5)


def test_statistics_are_of_the_chosen_episodes_in_a_batchs_keys_and_units(v30):
    depth, info = ("observation", "image", "depth"), {"is_depth_map": True, "depth_unit": "mm"}
    pixels = [cell(np.full((6, 8), 1000 + 4 * row, "u2")) for row in range(240)]
    add_feature(v30, "observation.images.depth", "image", pixels.__getitem__, info=info)
    buffer = LeRobotReplayBuffer(v30, batch_size=1, episodes=[3, 1])
    stats, batch = buffer.compute_stats(), buffer[:]

    for key in ("action", STATE, ("next", "reward")):
        torch.testing.assert_close(stats[key]["mean"], batch[key].mean(0))
        torch.testing.assert_close(stats[key]["std"], batch[key].std(0, correction=0))
        torch.testing.assert_close(stats[key]["q99"], batch[key].quantile(0.99, 0))
        assert stats[key]["count"] == 49
    assert stats[depth]["max"].item() == pytest.approx(1.572)
    for key in (depth, TOP):
        normalised = (batch[key] - stats[key]["mean"]) / stats[key]["std"]
        assert normalised.mean().abs() < 0.05 and (normalised.std() - 1).abs() < 0.05


def test_the_datasets_own_index_has_its_own_key():
    buffer = LeRobotReplayBuffer(V30, batch_size=16, episodes=[4, 1])
    batch = buffer.sample()
    assert batch["absolute_index"].tolist() == shown(batch[TOP])
    assert buffer[batch["index"]]["absolute_index"].equal(batch["absolute_index"])


def test_each_camera_has_its_size_and_can_be_padded_to_it():
    batch = LeRobotReplayBuffer(V30, batch_size=1, size={WRIST_NAME: (16, 20)})[[7]]
    assert batch[TOP].shape[2:] == (96, 128) and batch[WRIST].shape[2:] == (16, 20)

    padded = LeRobotReplayBuffer(V30, batch_size=1, size=(32, 32), keep_aspect=True)[[7]][TOP]
    fitted = LeRobotReplayBuffer(V30, batch_size=1, size=(24, 32))[[7]][TOP]
    assert padded.equal(torch.nn.functional.pad(fitted, (0, 0, 4, 4)))


def test_the_whole_batch_is_pinned_and_moved(monkeypatch):
    moved = LeRobotReplayBuffer(V30, batch_size=2, batch_device="meta").sample()
    tensors = [value for value in moved.values(True, True) if torch.is_tensor(value)]
    assert all(value.is_meta for value in tensors) and moved[TOP].shape == (2, 3, 96, 128)

    pinned, buffer = [], LeRobotReplayBuffer(V30, batch_size=2, pin_memory=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda t: pinned.append(t.clone()) or pinned[-1]
    )
    batch = buffer[[0, 1]]
    held = {id(value) for value in batch.values(True, True) if torch.is_tensor(value)}
    assert held == set(map(id, pinned)) and len(held) == len(tensors)


@pytest.mark.parametrize("options", [{}, {"slice_len": 2}, {"weights": [1]}])
def test_a_seed_gives_the_same_batches_under_prefetch(options):
    def draw(seed, **more):
        buffer = LeRobotReplayBuffer(V30, batch_size=4, seed=seed, size=(8, 8), **options, **more)
        return [buffer.sample()["absolute_index"].tolist() for _ in range(12)]

    assert draw(3) == draw(3, prefetch=4) != draw(4)


def test_torchrls_own_samplers_still_work():
    sampler = SliceSampler(slice_len=4, traj_key="episode")
    batch = LeRobotReplayBuffer(V30, batch_size=16, sampler=sampler).sample()
    assert shown(batch[TOP]) == batch["absolute_index"].tolist()
    assert (batch["absolute_index"].view(4, 4).diff() == 1).all()

    buffer = LeRobotReplayBuffer(V30, batch_size=4, sampler=PrioritizedSampler(240, 1.0, 1.0))
    buffer.update_priority(torch.arange(240), (torch.arange(240) == 9) * 1e9)
    assert shown(buffer.sample()[TOP]) == [9] * 4


@pytest.mark.parametrize("place", ["user/name", "hub/datasets--user--name/snapshots/abc"])
def test_a_hub_id_uses_lerobots_download(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(home := tmp_path / "home"))
    shutil.copytree(V30, home / place)
    (refs := home / "hub/datasets--user--name/refs").mkdir(parents=True)
    (refs / "v3.0").write_text("abc")
    assert shown(load_lerobot("user/name")[TOP][5].decode()) == 5

    shutil.copytree(DATA / "v21", tmp_path / "user/name")
    assert LeRobotMetadata("user/name").version == "v2.1"


def test_a_later_minor_version_opens_with_a_warning(v30):
    edit_info(v30, lambda info: info.update(codebase_version="v3.1"))
    with pytest.warns(LazyClipWarning, match="v3.1 dataset, which is newer"):
        assert shown(load_lerobot(v30)[TOP][99].decode()) == 99


def test_final_observations_complete_the_last_transitions(v30):
    """Episodes 0 and 2 have one: the frame after their rows, and a cell of meta/episodes."""
    has_final = [True, False, True, False, False, False]
    frames = [*rows_of(0), 1000, *rows_of(1, 2), 1002, *rows_of(3, 4)]
    write_video(v30 / f"videos/{WRIST_NAME}/chunk-000/file-000.mp4", frames)
    firsts = [frames.index(row) for row in STARTS[:5]] + [0]
    for name, values in {
        f"videos/{WRIST_NAME}/from_timestamp": np.divide(firsts, 30),
        f"videos/{WRIST_NAME}/to_timestamp": (firsts + np.diff(STARTS)) / 30,
        "lazyclip/has_final": has_final,
        "lazyclip/final/observation.state": [
            [1000.0 + n] * 4 if has else None for n, has in enumerate(has_final)
        ],
    }.items():
        set_column(v30 / EPISODES_30, name, values)
    for path in data_files(v30):
        set_column(path, "next.done", lambda table: np.zeros(len(table), bool))
    (v30 / "meta/lazyclip.json").write_text(json.dumps({"version": 1, "final_frames": True}))

    options = {"cameras": [WRIST_NAME], "transitions": True, "episodes": [0, 1, 2]}
    batch, steps = (
        LeRobotReplayBuffer(v30, batch_size=1, **options)[:],
        load_lerobot(v30, **options),
    )
    following = [*range(1, 37), 1000, *range(38, 57), *range(58, 115), 1002]
    assert shown(batch[("next", *WRIST)]) == batch[("next", *STATE)][:, 0].tolist() == following
    assert shown(steps[("next", *WRIST)].decode()) == following
    assert batch["next", "truncated"].nonzero()[:, 0].tolist() == [36, 55, 113]

    (v30 / "meta/lazyclip.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(UsageError, match="newer lazyclip"):
        load_lerobot(v30)


def test_a_saved_buffer_keeps_its_keys_and_its_vectors_of_one_number(v30):
    add_feature(v30, "torque", "float32", float)
    saved = {"keys": {TOP_NAME: ["pixels"], WRIST_NAME: ["hand"], "gone": ["x"]}}
    (v30 / "meta/lazyclip.json").write_text(
        json.dumps(saved | {"version": 1, "vectors": ["torque"]})
    )
    options = {"key_map": {WRIST_NAME: "mine"}, "delta_timestamps": {"torque": [0, 1 / 30]}}
    buffer = LeRobotReplayBuffer(v30, batch_size=1, **options)

    assert shown(buffer[5]["pixels"]) == shown(buffer[5]["mine"]) == 5
    assert buffer[5]["torque"].tolist() == [[5], [6]]
    assert buffer.compute_stats()["torque", "max"].tolist() == [239]
    assert load_lerobot(v30)["torque"].shape == (240, 1)


@pytest.mark.parametrize(
    ("root", "options", "message"),
    [
        (V30, {"step_mask": np.ones(20, bool), "episodes": [1]}, "each of the 240 steps"),
        (V30, {"step_mask": np.zeros(240, bool)}, "No steps .* are left"),
        (V30, {"tasks": ["fly"]}, "no task 'fly'"),
        (V30, {"split": "test"}, r"'test'.*\['train'\]"),
        (V30, {"drop_n_last_frames": -1}, "drop_n_last_frames"),
        (V30, {"keep_aspect": True}, "Pass size="),
        (V30, {"size": {"action": (8, 8)}}, "size names"),
        (V30, {"seed": 1, "generator": torch.Generator()}, "one or the other"),
        ([V30, V30], {"weights": [1]}, "each of the 2"),
        ([V30, V30], {"weights": [1, -1]}, "0 or more"),
        ([{"path": V30}], {}, 'needs "root"'),
        ([], {}, "root must be"),
    ],
)
def test_bad_options_are_explained(root, options, message):
    with pytest.raises(UsageError, match=message):
        LeRobotReplayBuffer(root, batch_size=4, **options)


@pytest.mark.skipif(any(distributions(name="lerobot")), reason="LeRobot is installed")
def test_the_drop_in_names_what_to_install(command):
    with pytest.raises(lazyclip.BackendError, match=r"need LeRobot.*pip install"):
        _ = lazyclip.LeRobotDataset
    assert "pip install" in command("lerobot-train", "--policy.type=act", "--help", status=1)


def test_statistics_are_those_of_the_finite_values(v30):
    values = [float("nan"), float("inf"), *range(2, 240)]
    add_feature(v30, "force", "float32", values.__getitem__)
    stats = LeRobotReplayBuffer(v30, batch_size=1, cameras=[]).compute_stats()["force"]
    assert [stats[name].item() for name in ("min", "max", "mean", "q50")] == [2, 239, 120.5, 120.5]
