"""These tests need the real LeRobot. Each module skips itself without it."""

import shutil

import pytest

from tests.numbered import TESTS


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "tables")


@pytest.fixture
def v30(tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(TESTS / "data/lerobot/v30", tmp_path / "v30")
