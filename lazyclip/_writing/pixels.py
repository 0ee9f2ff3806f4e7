"""Tells frames from other arrays, and brings them to the form that the writer takes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import numpy as np

from lazyclip._codec import geometry
from lazyclip._observations import pictures
from lazyclip._writing.episode import FrameReader
from lazyclip.errors import UsageError

_SMALLEST_SIDE = 16  # A smaller picture is more likely a table, unless its key is named a camera.
_BLOCK_BYTES = 8 << 20
_LABELS = re.compile(r"(?<![a-z])(seg|segmentation|mask|label)s?(?![a-z])")


def block_length(frame_bytes: int) -> int:
    """How many frames to hold at a time."""
    return max(1, _BLOCK_BYTES // max(1, frame_bytes))


def is_depth(name: str) -> bool:
    return "depth" in name.lower()


def is_never_blended(name: str) -> bool:
    """Depth and labels: a blend of two of their values stands for neither."""
    return is_depth(name) or bool(_LABELS.search(name.lower()))


def is_camera(name: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether rows of this shape are frames: `[H, W]`, `[H, W, C]` or `[C, H, W]`."""
    axes = pictures.axes(shape)
    if axes is None or min(shape[axes.height], shape[axes.width]) < _SMALLEST_SIDE:
        return False
    channels = 1 if axes.channels is None else shape[axes.channels]
    if dtype.kind == "f":
        return len(shape) == 3 or is_depth(name)
    return dtype.kind == "u" and (dtype.itemsize == 1 or (dtype.itemsize, channels) == (2, 1))


def channels_last(block: np.ndarray) -> np.ndarray:
    if block.ndim == 3:
        return block[..., None]
    is_last = pictures.axes(block.shape[1:]) == pictures.CHANNELS_LAST
    return block if is_last else np.moveaxis(block, 1, 3)


def resized(block: np.ndarray, size: tuple[int, int], blend: bool = True) -> np.ndarray:
    """Of `[N, H, W, C]` frames. Only uint8 is ever blended."""
    if block.shape[1:3] == size:
        return block
    planes = block.transpose(0, 3, 1, 2)
    if block.dtype == np.uint8 and not blend:
        planes = planes.astype(np.uint16)  # Of which `resize` takes the nearest sample.
    frames = [geometry.resize(frame, size).transpose(1, 2, 0) for frame in planes]
    return np.stack(frames).astype(block.dtype, copy=False)


def frames_of(name: str, length: int, read: Callable[[int, int], np.ndarray]) -> FrameReader:
    """`read` gives rows that `is_camera` accepts. Floats are converted exactly, or refused."""
    stored = FrameReader(length, read).mapped(channels_last)

    @functools.cache
    def scale() -> int:
        """255 if the episode's floats run from 0 to 1, and 1 if from 0 to 255."""
        for row in range(length):
            frame = stored.read(row, row + 1)
            if ((frame != 0) & (frame != 1)).any():
                return 1 if frame.max() > 1 else 255
        return 255

    def convert(block: np.ndarray) -> np.ndarray:
        if block.dtype.kind != "f":
            return block.astype(block.dtype.newbyteorder("="), copy=False)
        if is_depth(name) and block.shape[3] == 1:
            return _depth(name, block)
        return _levels(name, block, scale())

    return stored.mapped(convert)


def _depth(name: str, block: np.ndarray) -> np.ndarray:
    narrow = block.astype(np.float32, copy=False)
    if block.dtype.itemsize > 4 and not np.array_equal(narrow, block, equal_nan=True):
        raise UsageError(
            f"{name} holds depth that needs 64 bits, and LeRobot's depth images have 32. Round it "
            "to float32, or leave the camera out by naming the others."
        )
    return narrow


def _levels(name: str, block: np.ndarray, scale: int) -> np.ndarray:
    scaled = block if scale == 1 else block * np.result_type(block, np.float32).type(scale)
    with np.errstate(invalid="ignore"):
        levels = np.rint(scaled).astype(np.uint8)
    # A level divided by 255, and one multiplied by 1/255, can differ in their last bits.
    slack = 0 if scale == 1 else 2 * scale * np.finfo(np.float16 if block.itemsize < 4 else "f").eps
    fits = np.abs(scaled - levels) <= min(slack, 0.25)
    if not fits.all():
        raise UsageError(
            f"{name} has float frames with values such as {block[~fits][0]:.7g}. Video holds 256 "
            "levels, so floats must be whole numbers from 0 to 255, or those divided by 255. "
            "Store the frames from before they were normalised or resized, or leave the camera "
            'out by naming the others. Floats count as depth only if "depth" is in their name.'
        )
    return levels
