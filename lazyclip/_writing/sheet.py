"""A picture of a new dataset's frames, for the user to see what no check can."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from lazyclip._reference import sheet
from lazyclip._runtime.files import drafting
from lazyclip._writing import pixels
from lazyclip._writing.episode import CAMERAS, Entry

NAME = "contact-sheet.jpg"
_DRY_RUN = b"From a dry run of lazyclip convert"  # As a comment, so that a real run may replace it.
_EPISODES, _FRAMES, _LONGEST_SIDE = 3, 5, 160


def shown(entries: Sequence[Entry]) -> dict[int, Entry]:
    """The first, middle and last."""
    numbers = np.linspace(0, len(entries) - 1, _EPISODES).astype(int).tolist()
    return {number: entries[number] for number in numbers}


def is_from_dry_run(path: Path) -> bool:
    if path.name != NAME or not path.is_file():
        return False
    with path.open("rb") as file:
        return _DRY_RUN in file.read(256)


def write_sheet(
    path: Path, entries: Mapping[int, Entry], size: tuple[int, int] | None, dry_run: bool = False
) -> None:
    """A row for each camera of each episode."""
    frames: list[torch.Tensor] = []
    labels: list[str] = []
    for number, entry in entries.items():
        episode = entry.load()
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
            picture = sheet.contact_sheet(frames, labels, _FRAMES)
            picture.save(draft, "JPEG", quality=85, comment=_DRY_RUN if dry_run else b"")
