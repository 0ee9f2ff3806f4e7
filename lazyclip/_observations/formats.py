"""How an observation is cut into frames, and which codec can hold them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lazyclip._codec import delta
from lazyclip._codec.base import Picture
from lazyclip._codec.encoder import Coding
from lazyclip._observations import pictures
from lazyclip._observations.batch import Key, Kind
from lazyclip._observations.stacking import Stacking
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip._sources.track import ObservationLayout
from lazyclip.errors import UsageError

# The counts of channels that video holds.
_VIDEO_CHANNELS = {"uint8": (1, 3), "uint16": (1,)}


def video_axes(kind: Kind) -> pictures.Axes | None:
    """Its axes, if this is a single picture that video can hold."""
    channels = _VIDEO_CHANNELS.get(kind.dtype)
    return None if channels is None else pictures.axes(kind.shape, "first", channels)


class Format(NamedTuple):
    """How the observations under one key are stored."""

    key: Key
    has_next: bool
    layout: ObservationLayout
    picture: Picture
    packed: bool  # The channels come last.
    coding: Coding
    margin: int
    pieces: int  # Into how many each frame is cut by the stacking.

    @property
    def frame_bytes(self) -> int:
        height, width, channels, dtype, *_ = self.picture
        return height * width * channels * np.dtype(dtype).itemsize


def choose(
    key: Key, kind: Kind, stacking: Stacking, coding: Coding, margin: int, resized: bool
) -> Format:
    depth, axis = stacking
    shape = (*kind.shape[:axis], kind.shape[axis] // depth, *kind.shape[axis + 1 :])
    single = video_axes(kind)
    at = single.height if single else pictures.likely_height(kind.shape, axis if depth > 1 else -1)
    assert at is not None
    before, (height, width), after = shape[:at], shape[at : at + 2], shape[at + 2 :]
    lead, trail = math.prod(before), math.prod(after)
    bfloat16 = kind.dtype == "bfloat16"
    dtype = "float32" if bfloat16 else kind.dtype
    packed = trail > 1
    picture = (
        Picture(height * lead, width, trail, dtype)
        if packed
        else Picture(height, width, lead, dtype)
    )
    MAX_FRAME_PIXELS.check(picture.height * picture.width, repr(key))

    is_one = lead == 1 or (not after and lead == before[-1])
    if not (is_one and picture.channels in _VIDEO_CHANNELS.get(kind.dtype, ())):
        if coding.crf is not None and kind.dtype == "uint8":
            raise UsageError(
                f"{key!r} is {kind}: not one gray or RGB picture, nor a stack of them, so crf= "
                "can't tell which channels may be blended. Give each camera, and depth or labels, "
                "a key of its own, or drop crf."
            )
        coding = Coding(delta.NAME, None, coding.keyframe_interval, coding.fps)
    if len(before) + len(after) == 1:
        before, after = (-1,) * len(before), (-1,) * len(after)
    layout = ObservationLayout(before, after, depth, axis, bfloat16)
    if resized:
        check_resizable(key, layout, kind.dtype)
    pieces = math.prod(shape[:axis])
    return Format(key, kind.has_next, layout, picture, packed, coding, margin, pieces)


def check_resizable(key: Key, layout: ObservationLayout, dtype: str) -> None:
    if "float" in dtype or "complex" in dtype:
        cause = f"is {dtype}, which may be colour, to be blended, or depth, which must not be"
    elif math.prod(layout.before) > 1 and math.prod(layout.after) > 1:
        cause = "has dimensions on both sides of its height and width"
    else:
        return
    raise UsageError(
        f"size= can't resize {key!r}: it {cause}. Drop size=, and put a Resize after the recorder."
    )
