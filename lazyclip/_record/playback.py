"""Turns a recorder's references back into the observations that it was given."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._decode.reader import Reader, Request
from lazyclip._index.index import Ints
from lazyclip._observations import formats
from lazyclip._observations.batch import Key
from lazyclip._reference.rows import OPEN_END, References, numbered
from lazyclip._sources import track
from lazyclip._sources.address import RECORDING, Address
from lazyclip._sources.track import CHANNELS_FIRST, Next, ObservationLayout
from lazyclip.errors import UsageError


class _Recorded(NamedTuple):
    layout: ObservationLayout
    following: Next | None


@functools.lru_cache(maxsize=1 << 15)
def _as_recorded(address: Address) -> _Recorded:
    if address.kind != RECORDING:
        return _Recorded(CHANNELS_FIRST, None)
    found, following = track.unpack(address)
    return _Recorded(found.layout, following if found.has_next else None)


def _unlike(key: Key, how: str) -> UsageError:
    return UsageError(
        f"The rows at {key!r} differ in {how}, so one batch can't hold them. Keep them in "
        "separate buffers."
    )


def with_next(key: Key, rows: References, offsets: Ints | None) -> list[References]:
    """The rows, and then their next observations, if they were recorded with any."""
    recorded = list(map(_as_recorded, rows.addresses))
    if len({each.following is None for each in recorded}) > 1:
        raise _unlike(key, "having a next frame")
    has_next = any(each.following for each in recorded)
    table = np.array([each.following or (0, False) for each in recorded], np.int64).reshape(-1, 2)
    distances, apart = table[rows.which].T
    if offsets is not None:
        if any(each.layout.depth > 1 for each in recorded):
            raise UsageError(
                f"The rows at {key!r} are frame stacks already, so offsets= could count frames or "
                "stacks. Drop offsets=."
            )
        if offsets.max() > 0 or any(address.kind != RECORDING for address in rows.addresses):
            rows = rows.settled()
        else:  # Windows that only look back need not find out where an open episode stops.
            enough = rows.frames + 1 + distances
            rows = rows._replace(stops=np.where(rows.stops == OPEN_END, enough, rows.stops))
    if not has_next:
        return [rows]
    frames = rows.frames + distances
    starts, stops = np.where(apart, frames, rows.starts), np.where(apart, frames + 1, rows.stops)
    return [rows, rows._replace(frames=frames, starts=starts, stops=stops)]


def _channels_last(frames: torch.Tensor) -> torch.Tensor:
    moved = frames.permute(0, 2, 3, 1)
    if moved.is_contiguous():
        return moved
    if frames.is_cpu and frames.dtype == torch.uint8:  # NumPy is several times faster at this.
        return torch.from_numpy(np.stack([one.numpy() for one in frames.unbind(1)], -1))
    return torch.stack(frames.unbind(1), -1)


def _observations(frames: torch.Tensor, layout: ObservationLayout, *, cast: bool) -> torch.Tensor:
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


def _request(
    rows: References, among: Any, layout: ObservationLayout, dtype: torch.dtype | None
) -> Request:
    which, frames = rows.which[among], rows.frames[among]
    if layout.depth > 1:
        which = which.repeat(layout.depth)
        frames = (frames[:, None] + np.arange(1 - layout.depth, 1)).ravel()
    some = None if isinstance(among, slice) else among
    return Request(rows.addresses, which, frames, dtype, bool(layout.after), some)


def _by_layout(rows: References) -> tuple[list[ObservationLayout], Ints]:
    """The ways in which the rows were cut into frames, and each row's place among those."""
    layouts, places = numbered([_as_recorded(address).layout for address in rows.addresses])
    return layouts or [CHANNELS_FIRST], places[rows.which]


def requests(wanted: list[tuple[Key, References]], dtype: torch.dtype | None) -> list[Request]:
    found = []
    for _, rows in wanted:
        layouts, group = _by_layout(rows)
        for number, layout in enumerate(layouts):
            among = group == number if len(layouts) > 1 else slice(None)
            found.append(_request(rows, among, layout, dtype or rows.defaults.dtype))
    return found


def read(
    reader: Reader, wanted: list[tuple[Key, References]], dtype: torch.dtype | None, device: Any
) -> list[torch.Tensor]:
    """For each key, `[rows, *shape]`."""
    asked = requests(wanted, dtype)
    decoded, results = zip(asked, reader.read(asked, device), strict=True), []
    for key, rows in wanted:
        layouts, group = _by_layout(rows)
        parts = []
        for layout, (request, frames) in zip(layouts, decoded, strict=False):
            cast = request.dtype is not None
            if reader.size is not None:
                formats.check_resizable(key, layout, "uint8" if cast else str(frames.dtype))
            parts.append(_observations(frames, layout, cast=cast))
        if len({(part.shape[1:], part.dtype) for part in parts}) > 1:
            raise _unlike(key, "shape, dtype or channel order")
        if len(parts) > 1:
            order = torch.from_numpy(group.argsort(kind="stable").argsort())
            parts = [torch.cat(parts)[order.to(parts[0].device)]]
        results += parts
    return results
