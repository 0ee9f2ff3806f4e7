"""One process uses both libraries, on the old PyAV and torchcodec that LeRobot asks for."""

import importlib.util

import pytest
import torch
from lerobot_samples import TOP, TOP_NAME, WRIST, WRIST_NAME

from lazyclip import LeRobotReplayBuffer


@pytest.mark.skipif(not importlib.util.find_spec("lerobot"), reason="LeRobot is not installed")
def test_samples_equal_lerobots_own_items(v30, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "tables"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    theirs = LeRobotDataset("local/v30", root=v30, video_backend="torchcodec")

    for step in LeRobotReplayBuffer(v30, batch_size=16).sample():
        first = theirs.meta.episodes[step["episode"].item()]["dataset_from_index"]
        item = theirs[first + step["frame"].item()]
        assert torch.equal(step["action"], item["action"])
        assert torch.equal(step[TOP] / 255, item[TOP_NAME])
        assert torch.equal(step[WRIST] / 255, item[WRIST_NAME])
