"""Save a contact sheet, labelled with frame numbers and times.

One video fills the sheet. Several videos, or a dataset's episodes and cameras, get a row each.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from lazyclip._decode.request import Request
from lazyclip._io.progress import progress
from lazyclip._lerobot import layout
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._reference import sheet as _sheet
from lazyclip._sources import catalog
from lazyclip.cli import targets
from lazyclip.errors import VideoNotFoundError

T = TypeVar("T")

_SIDE = 192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_sources(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("sheet.png"), help="the picture")
    parser.add_argument("--columns", type=targets.positive, default=6, help="default: 6")
    parser.add_argument(
        "--rows", type=targets.positive, default=6, help="default: 6, spread over the sources"
    )


def _spread(items: Sequence[T], count: int) -> list[T]:
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]


def _episodes(root: str, rows: int) -> Iterator[tuple[str, Request]]:
    metadata = LeRobotMetadata(root)
    cameras = metadata.cameras
    shown = _spread(layout.select(metadata, None).tolist(), max(1, rows // max(1, len(cameras))))
    steps = Dataset(metadata, np.array(shown), cameras, [], shared=False, allow_misplaced=True)
    for place, episode in enumerate(steps.episodes):
        for camera in cameras:
            request = steps.request(camera, np.array(place), np.arange(steps.lengths[place]))
            yield f"episode {episode}, {camera.rpartition('.')[2]}", request


def _whole_file(path: str) -> Request:
    _, video = catalog.describe(path)
    return Request([video], np.zeros(video.length(), np.int64), np.arange(video.length()))


def run(arguments: argparse.Namespace) -> int:
    paths, datasets = targets.expand(arguments.sources)
    _sheet.check_target(arguments.output, paths)
    loose = [path for path in paths if not path.startswith(tuple(f"{d}/" for d in datasets))]
    clips = [clip for root in datasets for clip in _episodes(root, arguments.rows)]
    for path in _spread(loose, arguments.rows):
        clips.append((os.path.basename(path)[-30:], _whole_file(path)))
    if not clips:
        raise VideoNotFoundError(f"{datasets[0]} has no cameras, so there is nothing to show.")

    cells = arguments.columns * (arguments.rows if len(clips) == 1 else 1)
    frames, labels = [], []
    with progress("Decoding", len(clips), "row") as advance:
        for title, request in clips:
            thumbnails, captions = _sheet.strip(_sheet.spread(request, cells), _SIDE)
            blanks = -len(thumbnails) % arguments.columns if len(clips) > 1 else 0
            frames += thumbnails + [torch.full((3, 1, 1), 32, dtype=torch.uint8)] * blanks
            labels += [f"{captions[0]}\n{title}", *captions[1:], *[""] * blanks]
            advance(1)
    _sheet.contact_sheet(frames, labels, arguments.columns).save(arguments.output)
    left_out = len(loose) - arguments.rows
    print(f"Saved {arguments.output}" + (f" ({left_out:,} videos left out)" * (left_out > 0)))
    return 0
