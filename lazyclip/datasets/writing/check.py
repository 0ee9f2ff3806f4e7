"""Decodes what was written, and compares it with what the parts remember of the source."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from lazyclip._decode.reader import Reader, Request
from lazyclip._index.scan import scan
from lazyclip._io.source import LocalFile
from lazyclip._sources.frame_source import Video
from lazyclip.datasets.writing import parts, pixels
from lazyclip.datasets.writing.columns import Feature
from lazyclip.errors import DamagedVideoError

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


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


def squared_error(
    video: Video, first: int, feature: Feature, probes: np.ndarray, checksums: list[int], what: str
) -> float:
    """Decode an episode's clip, which starts at frame `first`, and return its mean squared error.

    With `checksums` it must be exact.
    """
    count, reader = len(probes), Reader()
    places = parts.probe_places(count, feature)
    # The decoded values at each frame's places: in the frame before it, itself and the one after.
    found = np.zeros((3, count, places.shape[1], 3), np.uint8)
    # Whole groups of pictures, and enough of them for the threads.
    step = 32 * -(-pixels.block_length(3 * feature.shape[0] * feature.shape[1]) // 32)
    for start in range(0, count, step):
        rows = np.arange(start, min(count, start + step))
        (frames,) = reader.read([Request([video], np.zeros_like(rows), first + rows)])
        block = frames.numpy().transpose(0, 2, 3, 1)
        if checksums:
            if parts.checksums(block[..., : feature.shape[2]]) != checksums[start : start + step]:
                raise refusal(what, "is not exact")
            continue
        for side, shift in enumerate((1, 0, -1)):
            near = np.clip(rows + shift, 0, count - 1)
            found[side, near] = parts.probe(block, places[near])
    if checksums:
        return 0.0
    given = np.broadcast_to(probes, found.shape[1:]).astype(np.float32)
    errors = found - given
    # Luma, because fine colour detail is lost by design.
    before, own, after = ((errors @ _LUMA) ** 2).mean(2)
    if own.mean() > 400 + (given @ _LUMA).var():
        raise refusal(what, "does not show the source's frames")
    if count > 2 and own[1:-1].mean() > 40 + 4 * min(before[1:-1].mean(), after[1:-1].mean()):
        raise refusal(what, "is a frame out of step")
    return float((errors[1] ** 2).mean())
