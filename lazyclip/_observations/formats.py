"""How an observation is cut into frames, and how decoded frames are put together again."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from tensordict import NestedKey

from lazyclip._codec import delta
from lazyclip._codec.base import Picture
from lazyclip._codec.encoder import Coding
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip._sources.track import ObservationLayout
from lazyclip._torchrl.recorder.steps import Kind
from lazyclip.errors import UsageError

# The counts of channels that video holds.
_VIDEO_CHANNELS = {torch.uint8: (1, 3), torch.uint16: (1,)}


class Stacking(NamedTuple):
    """An observation is `depth` frames, joined along `axis`."""

    depth: int = 1
    axis: int = 0


def video_plane(kind: Kind) -> int | None:
    """Where the height is, if this is a single picture that video can hold."""
    shape, counts = kind.shape, _VIDEO_CHANNELS.get(kind.dtype, ())
    if len(shape) == 3 and shape[0] in counts:
        return 1
    return 0 if counts and (len(shape) == 2 or (len(shape) == 3 and shape[2] in counts)) else None


def plane(shape: tuple[int, ...], avoid: int = -1) -> int | None:
    """Where the height most likely is: before the width, and neither is the axis to `avoid`."""
    places = [at for at in range(len(shape) - 1) if avoid not in (at, at + 1)]

    def likelihood(at: int) -> tuple[int, bool, int]:
        return min(shape[at : at + 2]), shape[at] == shape[at + 1], at

    return max(places, key=likelihood, default=None)


class Format(NamedTuple):
    """How the observations under one key are stored."""

    key: NestedKey
    has_next: bool
    layout: ObservationLayout
    picture: Picture
    packed: bool  # The channels come last.
    coding: Coding
    margin: int
    pieces: int  # Into how many each frame is cut by the stacking.

    def frames(self, observation: np.ndarray) -> list[bytes]:
        """The bytes of its frames, oldest first."""
        data, depth = observation.tobytes(), self.layout.depth
        if depth == 1:
            return [data]
        size = len(data) // depth
        if self.pieces == 1:
            return [data[at : at + size] for at in range(0, len(data), size)]
        pieces = np.frombuffer(data, f"V{size // self.pieces}").reshape(-1, depth)
        return [pieces[:, frame].tobytes() for frame in range(depth)]


def choose(
    key: NestedKey, kind: Kind, stacking: Stacking, coding: Coding, margin: int, resized: bool
) -> Format:
    depth, axis = stacking
    shape = (*kind.shape[:axis], kind.shape[axis] // depth, *kind.shape[axis + 1 :])
    at = video_plane(kind)
    at = plane(kind.shape, axis if depth > 1 else -1) if at is None else at
    assert at is not None
    before, (height, width), after = shape[:at], shape[at : at + 2], shape[at + 2 :]
    lead, trail = math.prod(before), math.prod(after)
    bfloat16 = kind.dtype == torch.bfloat16
    dtype = "float32" if bfloat16 else str(kind.dtype).removeprefix("torch.")
    packed = trail > 1
    picture = (
        Picture(height * lead, width, trail, dtype)
        if packed
        else Picture(height, width, lead, dtype)
    )
    MAX_FRAME_PIXELS.check(picture.height * picture.width, repr(key))

    single = lead == 1 or (not after and lead == before[-1])
    if not (single and picture.channels in _VIDEO_CHANNELS.get(kind.dtype, ())):
        if coding.crf is not None and kind.dtype == torch.uint8:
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


def check_resizable(key: NestedKey, layout: ObservationLayout, dtype: torch.dtype) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        cause = f"is {dtype}, which may be colour, to be blended, or depth, which must not be"
    elif math.prod(layout.before) > 1 and math.prod(layout.after) > 1:
        cause = "has dimensions on both sides of its height and width"
    else:
        return
    raise UsageError(
        f"size= can't resize {key!r}: it {cause}. Drop size=, and put a Resize after the recorder."
    )


def _channels_last(frames: torch.Tensor) -> torch.Tensor:
    moved = frames.permute(0, 2, 3, 1)
    if moved.is_contiguous():
        return moved
    if frames.is_cpu and frames.dtype == torch.uint8:  # NumPy is several times faster at this.
        return torch.from_numpy(np.stack([one.numpy() for one in frames.unbind(1)], -1))
    return torch.stack(frames.unbind(1), -1)


def observations(frames: torch.Tensor, layout: ObservationLayout, *, cast: bool) -> torch.Tensor:
    """From `[N * depth, C, H, W]` frames, as they were decoded or `cast`, to `[N, *shape]`."""
    before, after, depth, axis, bfloat16 = layout
    count, channels, height, width = frames.shape
    if math.prod(after) != 1:
        frames, height = _channels_last(frames), height // math.prod(before)
    shape = [channels if side < 0 else side for side in (*before, height, width, *after)]
    if bfloat16 and not cast:
        frames = (frames.view(torch.int32) >> 16).short().view(torch.bfloat16)
    if depth == 1:
        return frames.reshape(count, *shape)
    stacks = frames.reshape(count // depth, depth, *shape)
    if math.prod(shape[:axis]) > 1:
        return torch.cat(stacks.unbind(1), axis + 1)
    shape[axis] *= depth
    return stacks.view(count // depth, *shape)
