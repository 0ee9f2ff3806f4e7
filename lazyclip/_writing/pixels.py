"""Brings frames to the form that the writer takes."""

from __future__ import annotations

import functools

import numpy as np

from lazyclip._codec import geometry
from lazyclip._observations import pictures
from lazyclip._writing import kinds
from lazyclip._writing.episode import FrameReader
from lazyclip.errors import UsageError

_BLOCK_BYTES = 8 << 20
# Few scenes lie this many metres away, but nearly all lie this many millimetres away.
_DOUBTFUL_METRES = 250


def block_length(frame_bytes: int) -> int:
    """How many frames to hold at a time."""
    return max(1, _BLOCK_BYTES // max(1, frame_bytes))


def channels_last(block: np.ndarray) -> np.ndarray:
    if block.ndim == 3:
        return block[..., None]
    is_last = pictures.axes(block.shape[1:]) == pictures.CHANNELS_LAST
    return block if is_last else np.moveaxis(block, 1, 3)


def nearest(rows: np.ndarray, height: int, size: tuple[int, int]) -> np.ndarray:
    """Resize the axis `height` and the one after it, without blending."""
    for axis, new in enumerate(size, height):
        rows = rows.take((2 * np.arange(new) + 1) * rows.shape[axis] // (2 * new), axis)
    return rows


def resized(block: np.ndarray, size: tuple[int, int], blend: bool = True) -> np.ndarray:
    """Of `[N, H, W, C]` frames. Only uint8 is ever blended."""
    if block.shape[1:3] == size:
        return block
    if block.dtype != np.uint8 or not blend:
        return nearest(block, 1, size)
    frames = [geometry.resize(frame, size) for frame in block.transpose(0, 3, 1, 2)]
    return np.stack([frame.transpose(1, 2, 0) for frame in frames])


def depth_frames(name: str, stored: FrameReader, dtype: np.dtype, unit: str | None) -> FrameReader:
    """As uint16 or float32, which are what LeRobot's depth images hold."""
    is_16_bit = (dtype.kind, dtype.itemsize) == ("u", 2)
    is_assumed_metres = unit is None and dtype.kind == "f"

    def read(start: int, stop: int) -> np.ndarray:
        block = channels_last(stored.read(start, stop))
        block = block.astype(np.uint16 if is_16_bit else np.float32, copy=False)
        if is_assumed_metres and not start:
            seen = block[0][np.isfinite(block[0]) & (block[0] > 0)]
            if len(seen) and np.median(seen) > _DOUBTFUL_METRES:
                raise UsageError(
                    f"{name} has depths of about {np.median(seen):.0f}, and nothing says whether "
                    "those are metres or millimetres. Give --depth-unit (depth_unit=)."
                )
        return block

    return FrameReader(stored.length, read, kinds.DEPTH, unit or kinds.usual_unit(dtype))


def levels_of(block: np.ndarray, scale: int) -> np.ndarray:
    """The nearest of video's 256 levels to each float. `scale` is 255 if they run from 0 to 1."""
    scaled = block.astype(np.result_type(block.dtype, np.float32), copy=False) * scale
    with np.errstate(invalid="ignore"):
        return np.rint(scaled).clip(0, 255).astype(np.uint8)


def not_levels(name: str, value: float, remedy: str) -> UsageError:
    return UsageError(
        f"{name} has float frames with values such as {value:.7g}. Video holds 256 levels, so "
        f"floats must be whole numbers from 0 to 255, or those divided by 255. {remedy}"
    )


def video_frames(name: str, stored: FrameReader, kind: str) -> FrameReader:
    """As uint8. Floats are converted exactly, or refused."""

    @functools.cache
    def scale() -> int:
        for row in range(stored.length):
            frame = stored.read(row, row + 1)
            if ((frame != 0) & (frame != 1)).any():
                return 1 if frame.max() > 1 else 255
        return 255

    def convert(block: np.ndarray) -> np.ndarray:
        block = channels_last(block)
        if block.dtype.kind != "f":
            return block
        levels = levels_of(block, scale())
        # A level divided by 255, and one multiplied by 1/255, can differ in their last bits.
        precision = np.finfo(np.float16 if block.itemsize < 4 else np.float32).eps
        slack = 0 if scale() == 1 else min(2 * float(precision), 0.25 / 255)
        fits = np.abs(block - levels / np.float32(scale())) <= slack
        if not fits.all():
            remedy = "If it is depth, name it with --depth (depth=). If not, leave it out by "
            raise not_levels(name, block[~fits][0], remedy + "naming the others with --cameras.")
        return levels

    return stored.mapped(convert)._replace(kind=kind)
