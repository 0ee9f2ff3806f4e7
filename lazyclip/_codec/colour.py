"""Turns PyAV's frames into RGB or grey planes."""

from __future__ import annotations

import functools
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.random import default_rng
from numpy.typing import NDArray

from lazyclip._codec import compat
from lazyclip._codec.base import Picture, UnknownColours
from lazyclip._codec.shortage import raise_if_short

# What FFmpeg's command line and torchcodec upsample chroma with.
BICUBIC = Interpolation.BICUBIC
# Formats whose conversion does not depend on where the chroma samples sit.
SUBSAMPLED = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
# FFmpeg converts to planes in blocks this wide, and may leave a last, partial block unwritten.
# No trial can rule that out, as the memory may hold the right pixels from an earlier one.
PLANAR_BLOCK = 16


def noise_frame(width: int, height: int, name: str) -> av.VideoFrame:
    """What two routes of conversion are compared on."""
    frame = av.VideoFrame(width, height, name)
    for seed, plane in enumerate(frame.planes):
        plane.update(default_rng(seed).bytes(plane.buffer_size))
    return frame


def _view(plane: Any, dtype: str = "uint8") -> NDArray[Any]:
    item = np.dtype(dtype).itemsize
    if plane.line_size < 0:  # Stored bottom-up.
        return plane_rows(plane)[:, : plane.width * item].view(dtype)
    return np.ndarray((plane.height, plane.width), dtype, plane, 0, (plane.line_size, item))


def plane_rows(plane: Any) -> NDArray[np.uint8]:
    """A plane's bytes, a row per line, padding included."""
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
    return rows[::-1] if plane.line_size < 0 else rows


def _plain_copy(frame: av.VideoFrame) -> av.VideoFrame:
    """Drop the chroma siting and interlacing tags. torchcodec ignores them; so must we."""
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    for source, target in zip(frame.planes, copy.planes, strict=True):
        width = min(abs(source.line_size), target.line_size)
        plane_rows(target)[:, :width] = plane_rows(source)[:, :width]
    return copy


@functools.lru_cache(maxsize=256)
def _planar_shortcut_is_exact(name: str, width: int, height: int) -> bool:
    """Whether converting straight to planes, which saves a transpose, gives the same RGB.

    That depends on which routines FFmpeg has for this processor, so try it on noise.
    """
    if name not in SUBSAMPLED or width % PLANAR_BLOCK or height % 2:
        return False
    frame = noise_frame(width, min(height, 16), name)
    return np.array_equal(Colours()._planar(frame), Colours()._packed(frame))


class Colours:
    """Turns PyAV's frames into arrays."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def _convert(self, frame: av.VideoFrame, name: str) -> av.VideoFrame:
        try:
            return compat.reformat(self._reformatter, frame, name, BICUBIC)
        except av.FFmpegError as error:
            raise_if_short(error, frame.width, frame.height)
            raise UnknownColours(
                f"{frame.format.name}, colour matrix {frame.colorspace}"
            ) from error

    def _planar(self, frame: av.VideoFrame) -> tuple[NDArray[np.uint8], ...]:
        if frame.format.name != "gbrp":
            frame = self._convert(frame, "gbrp")
        green, blue, red = frame.planes
        return _view(red), _view(green), _view(blue)

    def _packed(self, frame: av.VideoFrame) -> NDArray[Any]:
        return self._convert(frame, "rgb24").to_ndarray().transpose(2, 0, 1)

    def planes(self, frame: av.VideoFrame, picture: Picture, interleaved: bool) -> Any:
        name = frame.format.name
        if picture.channels == 1:
            samples = _view(frame.planes[0], picture.dtype)
            return (samples.byteswap() if name.endswith("be") else samples)[None]
        shortcut = name == "gbrp" or (
            _planar_shortcut_is_exact(name, frame.width, frame.height)
            and not frame.interlaced_frame
        )
        if shortcut and not interleaved:
            return self._planar(frame)
        if not shortcut and name.startswith(("yuv", "nv", "p0")):
            frame = _plain_copy(frame)
        return self._packed(frame)
