"""The real LeRobot reads what lazyclip writes, row for row, and trains ACT on it."""

import json
import math
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from numpy.testing import assert_array_equal as same

from lazyclip import load_lerobot, save_lerobot
from tests._importers import recorded
from tests._importers.recorded import all_numbers, converted, frames, read_back
from tests.numbered import numbers

pytest.importorskip("lerobot.configs")

FRONT = "observation.images.agentview_image"
SOURCES = {
    "robomimic": lambda folder, _: recorded.robomimic(folder / "lift.hdf5", size=(33, 47)),
    "LIBERO": lambda folder, _: recorded.libero(folder / "libero"),
    "raw ALOHA": lambda folder, _: recorded.aloha(folder / "aloha"),
    "JPEG ALOHA": lambda folder, _: recorded.aloha(folder / "aloha", jpeg=True),
    "RoboTwin": lambda folder, _: recorded.robotwin(folder / "task"),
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
    theirs, ours = opened(root, backend), read_back(root)
    items = [theirs[row] for row in range(len(theirs))]
    assert items[0].keys() == {*ours.rows, "task"}
    assert [item["task"] for item in items] == ours.tasks
    for name, rows in ours.rows.items():
        found = np.array([item[name] for item in items])
        if name in theirs.meta.camera_keys:
            found = found.transpose(0, 2, 3, 1).reshape(rows.shape)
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
    got = converted(SOURCES[source](tmp_path, monkeypatch), root := tmp_path / "out")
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
