"""A picture of a new dataset's frames, for the user to see what no check can."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lazyclip._reference import sheet
from lazyclip._runtime.files import drafting
from lazyclip._writing import pixels
from lazyclip._writing.episode import CAMERAS, Entry

NAME = "contact-sheet.jpg"
_EPISODES, _FRAMES, _LONGEST_SIDE = 3, 5, 160


def write_sheet(path: Path, entries: Sequence[Entry], size: tuple[int, int] | None) -> None:
    """A row for each camera of the first, middle and last episode."""
    frames: list[torch.Tensor] = []
    labels: list[str] = []
    for number in np.unique(np.linspace(0, len(entries) - 1, _EPISODES).astype(int)).tolist():
        episode = entries[number].load()
        steps = np.linspace(0, episode.length - 1, _FRAMES).round().astype(int).tolist()
        for name, camera in episode.cameras.items():
            block = np.concatenate([camera.read(step, step + 1) for step in steps])
            height, width = size or block.shape[1:3]
            block = pixels.resized(block, sheet.thumbnail_size(height, width, _LONGEST_SIDE))
            block = block.astype(np.uint8 if block.dtype == np.uint8 else np.float32)
            frames += sheet.to_rgb(torch.from_numpy(block).permute(0, 3, 1, 2))
            labels += [f"{name.removeprefix(CAMERAS)}\nepisode {number}, step {n}" for n in steps]
    if frames:
        with drafting(path) as draft:
            sheet.contact_sheet(frames, labels, _FRAMES).save(draft, "JPEG", quality=85)
