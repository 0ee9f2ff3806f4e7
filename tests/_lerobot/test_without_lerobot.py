"""`lazyclip.lerobot` gives the items that LeRobot's own reader gave for the sample datasets."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from lazyclip import UsageError
from lazyclip.lerobot import LeRobotDataset, LeRobotDatasetMetadata
from tests._torchrl.lerobot.lerobot_samples import (
    DATA,
    TOP_NAME,
    WRIST_NAME,
    add_feature,
    cell,
    rows_of,
    shown,
)
from tests.numbered import draw, run_python


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    return shutil.copytree(DATA / "v21", tmp_path / "me/robot")


def test_items_are_lerobots_through_spawned_workers():
    datasets, wanted = [], []
    for version in "v21", "v30":
        expected = json.loads((DATA / version / "expected.json").read_text())
        options = {"delta_timestamps": expected["delta_timestamps"], "cache_bytes": 10**8}
        dataset = LeRobotDataset(str(DATA / version), **options)
        assert len(dataset) == expected["total_frames"]
        assert dataset.meta.tasks == dict(enumerate(expected["tasks"]))
        datasets.append(Subset(dataset, [item["index"] for item in expected["items"]]))
        wanted += [(item, expected["returned"]) for item in expected["items"]]

    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "spawn"}
    loader = DataLoader(ConcatDataset(datasets), **options)
    for item, (values, kinds) in zip(loader, wanted, strict=True):
        assert item.keys() == values.keys() and item.pop("task") == values["task"]
        for name, tensor in item.items():
            assert [str(tensor.dtype), list(tensor.shape)] == kinds[name], name
            is_camera = name in (TOP_NAME, WRIST_NAME)
            assert (shown(tensor * 255) if is_camera else tensor.tolist()) == values[name], name
    assert all(subset.dataset.cache_info().hits for subset in datasets)


def test_the_calls_that_openpi_makes(home):
    meta = LeRobotDatasetMetadata("me/robot")
    dataset = LeRobotDataset(
        "me/robot", delta_timestamps={"action": [t / meta.fps for t in (0, 1)]}
    )
    item = dataset[np.int64(36)]
    assert meta.tasks.get(int(item["task_index"])) == item["task"] == "pick up the cube"
    np.asarray(item["action"])[:] = 0  # Its transforms write in place.
    assert dataset[36]["action"].tolist() == [[36.5, -36]] * 2
    assert (meta.total_episodes, meta.total_frames, meta.episodes[1]["length"]) == (6, 240, 20)
    assert meta.stats["action"]["max"].tolist() == [239.5, 0]


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_of_images_and_depth_at_another_size(home, workers):
    add_feature(home, "image", "image", lambda row: cell(draw(row)))
    depth = {"is_depth_map": True, "depth_unit": "mm"}
    add_feature(home, "z", "image", lambda row: cell(np.full((48, 64), row, "u2")), info=depth)
    options = {"size": (32, 32), "keep_aspect": "top_left", "return_uint8": True}
    dataset = LeRobotDataset("me/robot", episodes=[3, 1], image_transforms=torch.clone, **options)
    loading = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}

    batches = list(DataLoader(dataset, 20, **loading))
    assert torch.cat([batch["index"] for batch in batches]).tolist() == rows_of(3, 1)
    for batch in batches:
        for camera in TOP_NAME, "image":
            assert shown(batch[camera][:, :, 8:]) == batch["index"].tolist()
            assert not batch[camera][:, :, :8].any()
        assert batch["z"][:, 0, -1, -1].tolist() == pytest.approx(batch["index"].tolist())
    assert dataset.features[TOP_NAME]["shape"] == [32, 32, 3]


@pytest.mark.parametrize("return_uint8", [False, True])
def test_a_workers_batch_is_that_of_the_default_collation(home, return_uint8, monkeypatch):
    windows = {TOP_NAME: [-1 / 30, 0], "action": [0, 1 / 30]}
    options = {"delta_timestamps": windows, "return_uint8": return_uint8}
    dataset = LeRobotDataset("me/robot", episodes=[1], **options)
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)  # It needs no /dev/shm.

    batches = list(DataLoader(dataset, 7, num_workers=1, multiprocessing_context="fork"))
    for batch, rows in zip(batches, np.split(np.arange(20), [7, 14]), strict=True):
        expected = default_collate([dict(dataset[row]) for row in rows])
        assert type(batch) is dict and list(batch) == list(expected)
        assert batch.pop("task") == expected.pop("task")
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
        batch[TOP_NAME].zero_()
        torch.save(batch, home / "batch.pt")


@pytest.mark.parametrize(
    "options",
    [{"size": {"action": (8, 8)}}, {"keep_aspect": True}, {"delta_timestamps": {"action": [0.05]}}],
)
def test_bad_arguments_are_explained(home, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        LeRobotDataset("me/robot", **options)


@pytest.mark.slow
def test_it_imports_neither_lerobot_nor_tensordict():
    code = """import sys, lazyclip.lerobot
lazyclip.lerobot.LeRobotDataset(sys.argv[1])[0]
print(sys.modules.keys() & {"lerobot", "tensordict", "torchrl", "torchcodec"})"""
    assert run_python(code, DATA / "v30").strip() == "set()"
