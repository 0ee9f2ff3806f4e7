"""A picture of a new dataset's frames, for the user to see what no check can."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._reference import sheet
from lazyclip._runtime.files import drafting
from lazyclip._torchrl.lerobot.buffer import load_lerobot
from lazyclip._writing.columns import DEPTH, VIDEO
from lazyclip._writing.episode import CAMERAS
from lazyclip._writing.plan import FilePlan

NAME = "contact-sheet.jpg"
_EPISODES, _FRAMES, _LONGEST_SIDE = 3, 5, 160


def write_sheet(root: Path, plan: FilePlan) -> None:
    """A row for each camera of the first, middle and last episode, through the usual reader."""
    keys = {name: f"camera {n}" for n, name in enumerate(plan.of_kind(VIDEO, DEPTH))}
    episodes = np.unique(np.linspace(0, len(plan.members) - 1, _EPISODES).astype(int)).tolist()
    key_map = keys | {"episode_index": "shown episode"}
    steps = load_lerobot(root, episodes=episodes, columns=[], key_map=key_map)
    frames: list[Any] = []
    labels: list[str] = []
    for episode in episodes:
        rows = np.flatnonzero(steps["shown episode"].numpy() == episode)
        shown = np.linspace(0, len(rows) - 1, _FRAMES).round().astype(int)
        for name, key in keys.items():
            height, width, _ = plan.features[name].shape
            size = sheet.thumbnail_size(height, width, _LONGEST_SIDE)
            decoded = steps.get(key)[rows[shown].tolist()].decode(size=size)
            frames += sheet.to_rgb(decoded.nan_to_num(0, 0, 0))
            labels += [f"{name.removeprefix(CAMERAS)}\nepisode {episode}, step {n}" for n in shown]
    if frames:
        with drafting(root / NAME) as draft:
            sheet.contact_sheet(frames, labels, _FRAMES).save(draft, "JPEG", quality=85)
