"""Converts a frame straight into its row of a batch, with the libswscale that PyAV has loaded.

PyAV converts into a frame of its own, which costs an allocation, three copies and seven releases
of the GIL. Only functions with plain arguments are called here, so no struct's layout is assumed,
and each kind of frame must first give PyAV's own result on noise.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from lazyclip._codec import libav

# What FFmpeg's command line and torchcodec upsample chroma with.
BICUBIC = Interpolation.BICUBIC

# Formats whose conversion does not depend on where the chroma samples sit.
SUBSAMPLED = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
# Converting fewer pixels than this is quicker than getting the GIL back.
_KEEP_GIL_BELOW = 128 * 128
_FULL_RANGE, _ONE = 2, 1 << 16
_MARGIN = 256


class Kind(NamedTuple):
    format: str
    width: int
    height: int
    colorspace: int
    color_range: int


class Converter:
    """For one kind of frame, and one thread at a time."""

    def __init__(self, kind: Kind) -> None:
        name, width, self._height, colorspace, color_range = kind
        library = libav.library(width * self._height < _KEEP_GIL_BELOW)
        source, target = (library.av_get_pix_fmt(n.encode()) for n in (name, "gbrp"))
        size = (width, self._height)
        context = library.sws_getContext(*size, source, *size, target, BICUBIC, None, None, None)
        if not context:
            raise OSError(f"libswscale can't convert {kind}")
        weakref.finalize(self, library.sws_freeContext, context).atexit = False
        if name != "gbrp":
            full = color_range == _FULL_RANGE or name.startswith("yuvj")
            matrix = library.sws_getCoefficients(colorspace)
            library.sws_setColorspaceDetails(context, matrix, full, matrix, True, 0, _ONE, _ONE)
        self._context, self._scale = context, library.sws_scale
        self._shape = (3, self._height, width)
        self._targets, self._widths = libav.Pointers(), libav.Strides(width, width, width)

    def convert(self, sources: Any, steps: Any, row: NDArray[Any]) -> bool:
        """Fill `row`, or return False if it is not a contiguous uint8 array of the frame's size."""
        if row.shape != self._shape or row.dtype != np.uint8:
            return False
        # from_buffer refuses memory that is read-only or not contiguous.
        red, plane = ctypes.addressof(ctypes.c_char.from_buffer(row.data)), row.size // 3
        self._targets[:3] = [red + plane, red + 2 * plane, red]
        lines = self._scale(
            self._context, sources, steps, 0, self._height, self._targets, self._widths
        )
        return bool(lines == self._height)


def noise_frame(width: int, height: int, name: str) -> av.VideoFrame:
    """What two routes of conversion are compared on."""
    frame = av.VideoFrame(width, height, name)
    for seed, plane in enumerate(frame.planes):
        plane.update(np.random.default_rng(seed).bytes(plane.buffer_size))
    return frame


@functools.lru_cache(maxsize=256)
def _is_exact(kind: Kind) -> bool:
    """That depends on which routines FFmpeg has for this processor, so try it."""
    if kind.format not in ("gbrp", *SUBSAMPLED):
        return False
    # The vector routines work in blocks, and would write past a row that ends inside one.
    if kind.format != "gbrp" and (kind.width % 16 or kind.height % 2):
        return False
    frame = noise_frame(kind.width, kind.height, kind.format)
    frame.colorspace, frame.color_range = kind.colorspace, kind.color_range
    padded = np.full(3 * kind.height * kind.width + 2 * _MARGIN, 0xA5, np.uint8)
    row = padded[_MARGIN:-_MARGIN].reshape(3, kind.height, kind.width)
    try:
        packed = VideoReformatter().reformat(
            frame, format="rgb24", interpolation=BICUBIC, threads=1
        )
        converted = Converter(kind).convert(*libav.pointers_of(frame), row)
    except (OSError, AttributeError, av.FFmpegError):
        return False
    in_bounds = bool((padded[:_MARGIN] == 0xA5).all() and (padded[-_MARGIN:] == 0xA5).all())
    return converted and in_bounds and np.array_equal(row.transpose(1, 2, 0), packed.to_ndarray())


def converter_for(kind: Kind) -> Converter | None:
    return Converter(kind) if _is_exact(kind) else None
