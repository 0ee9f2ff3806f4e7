"""Decodes what was written, and compares it with what the parts remember of the source."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lazyclip._decode.reader import Reader, Request
from lazyclip._index.scan import scan
from lazyclip._io.source import LocalFile
from lazyclip._sources.frame_source import Video
from lazyclip._writing import parts, pixels
from lazyclip._writing.columns import Feature
from lazyclip.errors import DamagedVideoError

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FEWEST_SAMPLED = 16


def refusal(what: str, cause: str) -> DamagedVideoError:
    return DamagedVideoError(
        f"{what} {cause} once written, so the dataset was left unfinished. If the disk is sound, "
        "please report this."
    )


def open_written(path: Path, frames: int, fps: float) -> Video:
    source = LocalFile(str(path))
    video = Video(source, scan(source))
    if video.length() != frames:
        raise refusal(str(path), f"has {video.length()} frames in place of {frames}")
    if np.abs(video.index.seconds() - np.arange(frames) / fps).max() > 1e-6:
        raise refusal(str(path), "has other timestamps")
    return video


class WrittenClip(NamedTuple):
    """One camera's frames of one episode, in a written video."""

    name: str
    video: Video
    first: int
    feature: Feature

    def decoded(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Blocks of `[N, H, W, 3]` frames, each with its place in `rows`."""
        # A multiple of the usual keyframe interval, so that no frame is decoded twice.
        height, width, _ = self.feature.shape
        reader, step = Reader(), 8 * -(-pixels.block_length(3 * height * width) // 8)
        for start in range(0, len(rows), step):
            wanted = self.first + rows[span := slice(start, start + step)]
            (frames,) = reader.read([Request([self.video], np.zeros_like(wanted), wanted)])
            yield span, frames.numpy().transpose(0, 2, 3, 1)


def refuse_inexact(clip: WrittenClip, checksums: list[int]) -> None:
    for span, block in clip.decoded(np.arange(len(checksums))):
        if parts.checksums(block[..., : clip.feature.shape[2]]) != checksums[span]:
            raise refusal(clip.name, "is not exact")


def compared_rows(count: int, keyframe_interval: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a lossy clip to compare, and how many rows each stands for.

    Turning a frame into RGB costs more than decoding it. The last frame of a group depends on all
    the others, so with each of those and a sample of the rest, every frame is still decoded.
    """
    chance = np.full(count, min(1, max(1 / 16, _FEWEST_SAMPLED / count)))
    chance[keyframe_interval - 1 :: keyframe_interval] = chance[-1] = 1
    rows = np.flatnonzero(np.random.default_rng(count).random(count) < chance)
    return rows, 1 / chance[rows]


def squared_error(clip: WrittenClip, probes: np.ndarray, keyframe_interval: int) -> float:
    """The mean squared error of a lossy clip, which must show the source's frames in step."""
    count = len(probes)
    rows, weights = compared_rows(count, keyframe_interval)
    # Each frame is compared with the source's frame before it, its own, and the one after.
    near = np.clip(rows + np.array([[-1], [0], [1]]), 0, count - 1)
    places = parts.probe_places(count, clip.feature)[near]
    found = np.empty((*places.shape, 3), np.uint8)
    for span, block in clip.decoded(rows):
        for side in range(3):
            found[side, span] = parts.probe(block, places[side, span])
    given = np.broadcast_to(probes[near], found.shape).astype(np.float32)
    errors = found - given
    # Luma, because fine colour detail is lost by design.
    luma = ((errors @ _LUMA) ** 2).mean(2)
    if luma[1].mean() > 400 + (given[1] @ _LUMA).var():
        raise refusal(clip.name, "does not show the source's frames")
    if (inner := (rows > 0) & (rows < count - 1)).any():
        before, own, after = luma[:, inner].mean(1)
        if own > 40 + 4 * min(before, after):
            raise refusal(clip.name, "is a frame out of step")
    return float(np.average((errors[1] ** 2).mean((1, 2)), weights=weights))
