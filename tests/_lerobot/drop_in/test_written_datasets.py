"""The real LeRobot reads what lazyclip writes, row for row, and trains ACT on it."""

import itertools
import json
import math
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from numpy.testing import assert_array_equal as same

from lazyclip import LeRobotReplayBuffer, load_lerobot, save_lerobot
from tests._importers import recorded
from tests._importers.recorded import all_numbers, converted, frames, read_back
from tests._torchrl.saving.test_save import stacked
from tests.numbered import numbers

pytest.importorskip("lerobot.configs")

FRONT = "observation.images.agentview_image"
SOURCES = {
    "robomimic": lambda folder, _: recorded.robomimic(folder / "lift.hdf5", size=(33, 47)),
    "LIBERO": lambda folder, _: recorded.libero(folder / "libero"),
    "raw ALOHA": lambda folder, _: recorded.aloha(folder / "aloha"),
    "JPEG ALOHA": lambda folder, _: recorded.aloha(folder / "aloha", jpeg=True),
    "RoboTwin": lambda folder, _: recorded.robotwin(folder / "task"),
    "newer RoboTwin": lambda folder, _: recorded.newer_robotwin(folder / "task"),
    "RLDS": lambda folder, _: recorded.rlds(folder / "made"),
    "Diffusion Policy": lambda folder, _: recorded.pusht(folder / "pusht.zarr"),
    "UMI": lambda folder, _: recorded.umi(folder / "cup.zarr.zip"),
    "Minari HDF5": lambda folder, patch: recorded.minari_dataset(folder, patch)[0],
    "Minari Arrow": lambda folder, patch: recorded.minari_dataset(folder, patch, "arrow")[0],
}


def opened(root, backend="torchcodec", **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/made", root, video_backend=backend, return_uint8=True, **options)


def assert_lerobot_reads_every_row(root, backend="torchcodec", levels=0):
    ours = read_back(root)
    units = {name: f.get("info", {}).get("depth_unit") for name, f in ours.info["features"].items()}
    theirs = opened(root, backend, depth_output_unit="m")
    items = [theirs[row] for row in range(len(theirs))]
    assert items[0].keys() == {*ours.rows, "task"}
    assert [item["task"] for item in items] == ours.tasks
    for name, rows in ours.rows.items():
        found = np.array([item[name] for item in items])
        if name in theirs.meta.camera_keys:
            found = found.transpose(0, 2, 3, 1).reshape(rows.shape)
            if units[name] == "mm":
                assert_allclose(found, rows / 1000, rtol=1e-6)
            else:
                assert_allclose(found.astype(float), rows, rtol=0, atol=levels)
        else:
            same(found, rows.astype(found.dtype))


def train_act(root, monkeypatch, *arguments):
    """Two steps of `lerobot-train`, with a small network. Returns the policy and its batches."""
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.scripts import lerobot_train

    seen, forward = [], ACTPolicy.forward

    def watched(policy, batch):
        result = forward(policy, batch)
        seen.append((policy, batch, result[0].item()))
        return result

    small = {"type": "act", "device": "cpu", "push_to_hub": "false", "chunk_size": 3}
    small |= {"n_action_steps": 3, "pretrained_backbone_weights": "null", "dim_model": 16}
    small |= {"dim_feedforward": 16, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    words = ["--dataset.repo_id=local/made", f"--dataset.root={root}", "--trackio.enable=false"]
    words += ["--steps=2", "--batch_size=4", "--num_workers=0", "--save_checkpoint=false"]
    words += [f"--output_dir={root}-run", *(f"--policy.{k}={v}" for k, v in small.items())]
    monkeypatch.setattr(ACTPolicy, "forward", watched)
    monkeypatch.setattr(lerobot_train, "init_logging", lambda **_: None)
    monkeypatch.setattr(sys, "argv", ["lerobot-train", *words, *arguments])
    lerobot_train.main()
    assert len(seen) == 2 and all(math.isfinite(loss) for *_, loss in seen)
    return seen[0][0].config, [batch for _, batch, _ in seen]


@pytest.mark.parametrize("source", SOURCES)
def test_each_format_opens_exactly_and_trains(tmp_path, monkeypatch, source):
    cameras = ["cam_head"] if source == "newer RoboTwin" else None  # ACT takes no depth.
    got = converted(
        SOURCES[source](tmp_path, monkeypatch), root := tmp_path / "out", cameras=cameras
    )
    assert_lerobot_reads_every_row(root)

    policy, _ = train_act(root, monkeypatch)
    assert policy.robot_state_feature.shape == got.rows["observation.state"].shape[1:]
    assert policy.action_feature.shape == got.rows["action"].shape[1:]
    assert set(policy.image_features) == {name for name in got.rows if ".images." in name}


def test_the_command_prints_a_split_that_trains(tmp_path, monkeypatch, command):
    source = recorded.robomimic(tmp_path / "lift.hdf5")
    said = command("convert", source, root := tmp_path / "out", "--fps", 29.97)
    for backend in ("torchcodec", "pyav"):
        assert_lerobot_reads_every_row(root, backend, levels=2)

    argument = said.partition("train: ")[2].partition("\n")[0].replace("'", "")
    _, batches = train_act(root, monkeypatch, argument, "--batch_size=5")
    assert {n for batch in batches for n in batch["episode_index"].tolist()} == {0, 2}


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_a_window_never_shows_the_final_frame(tmp_path, backend):
    converted(recorded.robomimic(tmp_path / "lift.hdf5", size=(33, 47)), root := tmp_path / "out")
    theirs, n = opened(root, backend, delta_timestamps={FRONT: [0, 0.1]}), all_numbers()

    windows = torch.stack([theirs[row][FRONT] for row in range(len(theirs))])
    same(windows[:, 1].permute(0, 2, 3, 1), frames(np.where(np.isin(n + 1, n), n + 1, n), (33, 47)))


def test_depth_is_exact_and_act_trains_beside_it(tmp_path, monkeypatch):
    got = converted(recorded.rlds(tmp_path / "made", depth=True), root := tmp_path / "out")
    assert_lerobot_reads_every_row(root)
    assert len(opened(root).meta.depth_keys) == 2 and "--policy.input_features" in got.notes

    with pytest.raises(RuntimeError, match="3 channels"):
        train_act(root, monkeypatch)
    inputs = {"observation.state": {"type": "STATE", "shape": [3]}}
    inputs["observation.images.image"] = {"type": "VISUAL", "shape": [3, *recorded.SIZE]}
    train_act(root, monkeypatch, f"--policy.input_features={json.dumps(inputs)}")


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
def test_a_saved_buffer_of_gray_frames_opens_exactly_and_trains(tmp_path, monkeypatch):
    steps = torch.cat([recorded.episode(e, 4, channels=1) for e in range(3)])
    save_lerobot(steps, root := tmp_path / "out", fps=10, lossless=True)

    for backend in ("torchcodec", "pyav"):
        assert_lerobot_reads_every_row(root, backend)
    same(opened(root)[5]["observation.images.pixels"], steps["pixels"][5].expand(3, -1, -1))
    train_act(root, monkeypatch)


def test_lerobots_tools_merge_and_cut_a_dataset_with_final_frames(tmp_path):
    from lerobot.datasets import dataset_tools

    converted(recorded.robomimic(tmp_path / "lift.hdf5"), root := tmp_path / "out", lossless=False)
    twice = dataset_tools.merge_datasets([opened(root)] * 2, "local/twice", tmp_path / "twice")
    cut = dataset_tools.delete_episodes(opened(root), [1], tmp_path / "cut", "local/cut")

    n = all_numbers()
    for dataset, expected in ((twice, [*n, *n]), (cut, n[n // 100 != 1].tolist())):
        pixels = torch.stack([dataset[row][FRONT] for row in range(len(dataset))])
        assert numbers(pixels * 255) == expected
        # Their copies have no meta/lazyclip.json, so no spare frame is taken for an observation.
        steps = load_lerobot(dataset.root, transitions=True, last_step="drop")
        camera = ("observation", "image", "agentview_image")
        following = [number + 1 for number in numbers(steps[camera].decode())]
        assert numbers(steps[("next", *camera)].decode()) == following
        assert not (dataset.root / "meta/lazyclip.json").exists()
        assert len(load_lerobot(dataset.root, transitions=True)) < len(dataset)


def saved_steps(channels=3):
    """With each kind of column that LeRobot's tools or its trainer have stumbled on."""
    steps = torch.cat([recorded.episode(e, n, channels) for e, n in enumerate(recorded.LENGTHS)])
    steps["image_embedding"] = torch.rand(12, 4)
    for step in (steps, steps["next"]):
        step["holding"] = step["step_count"] > 1
    return steps


def with_depth(steps):
    for step in (steps, steps["next"]):
        step["depth"] = (1500 + step["observation"][:, :1, None, None]).expand(-1, 1, 32, 48)
        step["depth"] = step["depth"].to(torch.uint16)
    return steps


SAVED = {
    "lossy": (saved_steps, {}),
    "lossless": (saved_steps, {"lossless": True}),
    "gray": (lambda: saved_steps(1), {"lossless": True}),
    "lossy gray": (lambda: saved_steps(1), {}),
    "NTSC's rate": (saved_steps, {"fps": 30000 / 1001}),
    "7.5 fps": (saved_steps, {"fps": 7.5}),
    "depth": (lambda: with_depth(saved_steps()), {}),
    "stacks": (lambda: stacked(saved_steps(), 2)[1:], {"lossless": True}),
    "optimized": (saved_steps, {"lossless": True}),
}


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
@pytest.mark.parametrize("case", SAVED)
def test_deleting_splitting_and_merging_keep_every_pixel(tmp_path, command, case):
    from lerobot.datasets import dataset_tools

    make, options = SAVED[case]
    save_lerobot(make(), root := tmp_path / "saved", **{"fps": 30} | options)
    if case == "optimized":
        command("optimize", root, root := tmp_path / "fast")
    whole, camera = opened(root), "observation.images.pixels"
    theirs = {
        int(item["action"][0]): item[camera] for item in map(whole.__getitem__, range(len(whole)))
    }
    ours = dict(zip(theirs, load_lerobot(root)["pixels"].decode(), strict=True))
    first, second, third = ([n for n in theirs if n // 100 == e] for e in range(3))

    cut = dataset_tools.delete_episodes(whole, [1], tmp_path / "cut", "local/cut")
    parts = dataset_tools.split_dataset(whole, {"train": [0, 1], "val": [2]}, tmp_path / "parts")
    merged = dataset_tools.merge_datasets([cut, whole, parts["val"]], "local/all", tmp_path / "all")
    again = dataset_tools.delete_episodes(merged, [0, 3], tmp_path / "again", "local/again")
    for dataset, expected in [
        (cut, first + third),
        (parts["train"], first + second),
        (merged, first + third + first + second + third + third),
        (again, third + first + third + third),
    ]:
        reopened, steps = opened(dataset.root), load_lerobot(dataset.root)
        assert steps["action"][:, 0].tolist() == expected
        same(steps["observation", "image", "pixels"].decode(), [ours[n] for n in expected])
        same([reopened[row][camera] for row in range(len(expected))], [theirs[n] for n in expected])
        command("verify", dataset.root)


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
def test_datasets_of_different_quality_merge(tmp_path):
    from lerobot.datasets import dataset_tools

    for crf in (18, 30):
        save_lerobot(saved_steps(), tmp_path / f"crf{crf}", fps=30, crf=crf, keyframe_interval=crf)
    each = [opened(tmp_path / f"crf{crf}") for crf in (18, 30)]
    merged = dataset_tools.merge_datasets(each, "local/all", tmp_path / "all")
    pixels = load_lerobot(merged.root)["observation", "image", "pixels"].decode()
    assert numbers(pixels) == 2 * all_numbers().tolist()


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
def test_a_merge_of_ours_trains_with_flags_among_its_observations(tmp_path, monkeypatch):
    from lerobot.datasets.dataset_tools import delete_episodes

    save_lerobot(saved_steps(), tmp_path / "one", fps=29.97)
    save_lerobot(LeRobotReplayBuffer([tmp_path / "one"] * 2, batch_size=1), tmp_path / "two")
    cut = delete_episodes(opened(tmp_path / "two"), [1], tmp_path / "cut", "local/cut")
    assert "observation.holding" in cut.features
    train_act(cut.root, monkeypatch)


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
def test_depth_comes_in_the_unit_that_is_asked_for(tmp_path):
    save_lerobot(with_depth(saved_steps()), tmp_path / "integers", fps=10)
    save_lerobot(load_lerobot(tmp_path / "integers"), tmp_path / "floats")
    for name, (unit, expected) in itertools.product(
        ("integers", "floats"), [("m", 1.5), ("mm", 1500)]
    ):
        found = opened(tmp_path / name, depth_output_unit=unit)[0]["observation.images.depth"]
        assert_allclose(found, np.full((1, 32, 48), expected), 1e-6)


def test_the_report_says_that_lerobot_cannot_cut_rows_of_several_axes(tmp_path):
    from lerobot.datasets import dataset_tools

    got = converted(recorded.pusht(tmp_path / "pusht.zarr"), root := tmp_path / "out")
    assert "observation.keypoint have several axes" in got.notes
    with pytest.raises(ValueError, match="Could not convert"):
        dataset_tools.delete_episodes(opened(root), [1], tmp_path / "cut", "local/cut")
    merged = dataset_tools.merge_datasets([opened(root)] * 2, "local/twice", tmp_path / "twice")
    same(merged[12]["observation.keypoint"], got.rows["observation.keypoint"][0])


@pytest.mark.parametrize("fps", [29.97, 7])
def test_an_odd_rate_can_be_cut_and_the_report_says_what_cannot_be_merged(tmp_path, fps):
    from lerobot.datasets import dataset_tools

    got = converted(recorded.robomimic(tmp_path / "lift.hdf5"), root := tmp_path / "out", fps=fps)
    cut = dataset_tools.delete_episodes(opened(root), [1], tmp_path / "cut", "local/cut")
    twice = dataset_tools.merge_datasets([opened(root)] * 2, "local/twice", tmp_path / "twice")
    n = all_numbers()
    for dataset, expected in ((cut, n[n // 100 != 1]), (twice, [*n, *n])):
        dataset = opened(dataset.root)
        same(
            [dataset[row][FRONT].permute(1, 2, 0) for row in range(len(dataset))], frames(expected)
        )
    assert "can't merge the result" in got.notes
