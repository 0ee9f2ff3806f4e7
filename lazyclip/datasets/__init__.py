"""Recorded datasets."""

from lazyclip.datasets.lerobot import LeRobotReplayBuffer, load_lerobot
from lazyclip.datasets.metadata import LeRobotMetadata

__all__ = ["LeRobotMetadata", "LeRobotReplayBuffer", "load_lerobot"]
