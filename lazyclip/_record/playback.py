"""Turns a recorder's references back into the observations that it was given."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from lazyclip._decode.reader import Reader, Request
from lazyclip._index.index import Ints
from lazyclip._observations import formats
from lazyclip._reference.rows import OPEN_END, References, numbered
from lazyclip._sources import track
from lazyclip._sources.address import RECORDING, Address
from lazyclip._sources.track import CHANNELS_FIRST, Next, ObservationLayout
from lazyclip._torchrl.entries import next_key
from lazyclip._torchrl.recorder.steps import Kind
from lazyclip.errors import LazyClipError, UsageError
from lazyclip.ref import holds_references


class _Recorded(NamedTuple):
    layout: ObservationLayout
    following: Next | None


def _as_recorded(address: Address) -> _Recorded:
    if address.kind != RECORDING:
        return _Recorded(CHANNELS_FIRST, None)
    found, following = track.unpack(address)
    return _Recorded(found.layout, following if found.has_next else None)


def _unlike(key: NestedKey, how: str) -> UsageError:
    return UsageError(
        f"The rows at {key!r} differ in {how}, so one batch can't hold them. Keep them in "
        "separate buffers."
    )


def with_next(
    key: NestedKey, rows: References, offsets: Ints | None
) -> Iterator[tuple[NestedKey, References]]:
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
    yield key, rows
    if has_next:
        frames = rows.frames + distances
        starts, stops = (
            np.where(apart, frames, rows.starts),
            np.where(apart, frames + 1, rows.stops),
        )
        yield next_key(key), rows._replace(frames=frames, starts=starts, stops=stops)


def _request(
    rows: References, among: Any, layout: ObservationLayout, dtype: torch.dtype | None
) -> Request:
    which, frames = rows.which[among], rows.frames[among]
    if layout.depth > 1:
        which = which.repeat(layout.depth)
        frames = (frames[:, None] + np.arange(1 - layout.depth, 1)).ravel()
    some = None if isinstance(among, slice) else among
    return Request(rows.addresses, which, frames, dtype, bool(layout.after), some)


def read(
    reader: Reader,
    wanted: list[tuple[NestedKey, References]],
    dtype: torch.dtype | None,
    device: Any,
) -> list[torch.Tensor]:
    """For each key, `[rows, *shape]`. Its rows may have been cut into frames in different ways."""
    requests, groups = [], []
    for _, rows in wanted:
        layouts, places = numbered([_as_recorded(address).layout for address in rows.addresses])
        layouts = layouts or [CHANNELS_FIRST]
        group = places[rows.which]
        for number, layout in enumerate(layouts):
            among = group == number if len(layouts) > 1 else slice(None)
            requests.append(_request(rows, among, layout, dtype or rows.defaults.dtype))
        groups.append((layouts, group))
    decoded, results = zip(requests, reader.read(requests, device), strict=True), []
    for (key, _), (layouts, group) in zip(wanted, groups, strict=True):
        parts = []
        for layout, (request, frames) in zip(layouts, decoded, strict=False):
            cast = request.dtype is not None
            if reader.size is not None:
                formats.check_resizable(key, layout, torch.uint8 if cast else frames.dtype)
            parts.append(formats.observations(frames, layout, cast=cast))
        if len({(part.shape[1:], part.dtype) for part in parts}) > 1:
            raise _unlike(key, "shape, dtype or channel order")
        if len(parts) > 1:
            order = torch.from_numpy(group.argsort(kind="stable").argsort())
            parts = [torch.cat(parts)[order.to(parts[0].device)]]
        results += parts
    return results


def exact(rows: TensorDictBase, keys: list[NestedKey]) -> dict[NestedKey, torch.Tensor]:
    """The observations at `keys` and their next ones, as they were recorded."""
    wanted = [pair for key in keys for pair in with_next(key, References.of(rows.get(key)), None)]
    decoded = zip(wanted, read(Reader(), wanted, None, "cpu"), strict=True)
    return {name: references.shaped(frames) for (name, references), frames in decoded}


def stored_kind(storage: Any, key: NestedKey) -> Kind | None:
    """What a storage's rows hold under `key`, if it has a recorded one that can be read."""
    row = storage[0] if len(storage) else None
    value: Any = row.get(key, None) if isinstance(row, TensorDictBase) else None
    if not holds_references(value):
        return None
    try:
        rows = References.of(value.reshape(-1)[:1])
        if not rows.addresses or rows.addresses[0].kind != RECORDING:
            return None
        (seen,) = read(Reader(num_threads=1), [(key, rows)], None, "cpu")
    except LazyClipError:
        return None  # Sampling it will say what is wrong. New rows need not wait for that.
    return Kind(tuple(seen.shape[1:]), seen.dtype, track.track_at(rows.addresses[0]).has_next)
