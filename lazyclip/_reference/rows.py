"""Converts between the tensors of a reference and the arrays that the reader takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._decode.reader import Request
from lazyclip._index.index import Ints
from lazyclip._reference import record as records
from lazyclip._reference.record import Defaults
from lazyclip._sources.address import Address
from lazyclip._sources.frame_source import FrameSource
from lazyclip._sources.kinds import open_all
from lazyclip.errors import UsageError

FIELDS = ("record", "frame_index", "episode", "guard")

# As an episode's stop: wherever the frame source says it stops.
OPEN_END = -1

# `guard` holds this, to show what casts the integers beside it have been through.
# float64 keeps it, float32 drops its last bit, and anything narrower destroys it.
GUARD = 2**40 + 2**17 + 1
_EXACT_IN_FLOAT32 = 2**24


def build(
    addresses: Sequence[Address],
    which: Ints,
    frames: Ints,
    starts: Ints | int = 0,
    stops: Ints | int = OPEN_END,
    defaults: Defaults = Defaults(),  # noqa: B008
) -> dict[str, torch.Tensor]:
    """The fields of references to frame `frames[i]` of `addresses[which[i]]`."""
    packed = b"".join(records.pack(address, defaults) for address in addresses)
    table = np.frombuffer(packed, np.uint8).reshape(-1, records.RECORD_BYTES)
    episode = np.empty((*frames.shape, 2), np.int64)
    episode[..., 0], episode[..., 1] = starts, stops
    arrays = (
        table.take(which, axis=0),
        np.array(frames, np.int64),
        episode,
        np.full(frames.shape, GUARD, np.int64),
    )
    return {name: torch.from_numpy(array) for name, array in zip(FIELDS, arrays, strict=True)}


def _numpy(tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    return tensor.detach().to("cpu", dtype).numpy()


def distinct(record: torch.Tensor) -> tuple[list[Address], Ints, Defaults]:
    """The addresses in order of first use, each row's place among them, and the defaults."""
    rows = np.ascontiguousarray(_numpy(record, torch.uint8)).reshape(-1, record.shape[-1])
    if not len(rows):
        return [], np.empty(0, np.int64), Defaults()
    words = rows.view(np.uint64) if rows.shape[1] % 8 == 0 else rows
    # Slices repeat their record, so only the rows that differ from the one before are parsed.
    changes = np.concatenate([[True], (words[1:] != words[:-1]).any(axis=1)])
    parsed = [records.unpack(row.tobytes()) for row in rows[changes]]
    places: dict[Address, int] = {}
    ids = np.array([places.setdefault(address, len(places)) for address, _ in parsed])
    return list(places), ids[np.cumsum(changes) - 1], parsed[0][1]


class Rows(NamedTuple):
    """Validated references, flattened."""

    shape: tuple[int, ...]
    addresses: list[Address]
    which: Ints
    frames: Ints
    starts: Ints
    stops: Ints
    defaults: Defaults

    @classmethod
    def of(cls, ref: Any) -> Rows:
        record, frame_index, episode, guard = (ref.get(name) for name in FIELDS)
        addresses, which, defaults = distinct(record)
        frames = _numpy(frame_index, torch.int64).reshape(-1)
        bounds = _numpy(episode, torch.int64).reshape(-1, 2)
        guards = _numpy(guard, torch.int64).reshape(-1)
        cast = guards != GUARD
        if cast.any():
            largest = max(np.abs(frames[cast]).max(), np.abs(bounds[cast]).max())
            if (guards[cast] != GUARD - 1).any() or largest >= _EXACT_IN_FLOAT32:
                raise UsageError(
                    f"References to {addresses[which[cast][0]].path} went through a cast, such as "
                    "td.half(), that can round their frame numbers. Decode before casting, or "
                    "cast with cast_filter=tensordict.is_floating."
                )
        starts, stops = bounds.T
        return cls(tuple(frame_index.shape), addresses, which, frames, starts, stops, defaults)

    def request(self, dtype: torch.dtype | None) -> Request:
        return Request(self.addresses, self.which, self.frames, dtype or self.defaults.dtype)

    def by_source(self, among: Ints) -> Iterator[tuple[FrameSource, Ints]]:
        """Open what the rows `among` point at, and yield each with its rows."""
        groups = list(group_rows(self.which, among))
        opened = open_all([self.addresses[which] for which, _ in groups])
        return zip(opened, (rows for _, rows in groups), strict=True)

    def settled(self) -> Rows:
        """With negative frames and open ends looked up in the frame source."""
        unsettled = np.flatnonzero((self.frames < 0) | (self.stops == OPEN_END))
        if not len(unsettled):
            return self
        frames, stops = self.frames.copy(), self.stops.copy()
        for source, rows in self.by_source(unsettled):
            frames[rows] = source.resolve(frames[rows])
            rows = rows[stops[rows] == OPEN_END]
            stops[rows] = source.episode_stops(frames[rows])
        return self._replace(frames=frames, stops=stops)

    def window(self, offsets: Ints) -> tuple[Rows, np.ndarray]:
        """The rows at `offsets` from each row, within its episode, and which are padding."""
        rows = self.settled()
        outside = np.flatnonzero((rows.frames < rows.starts) | (rows.frames >= rows.stops))
        if len(outside):
            row = outside[0]
            raise UsageError(
                f"Frame {rows.frames[row]} of {rows.addresses[rows.which[row]].path} lies outside "
                f"its episode, frames {rows.starts[row]} to {rows.stops[row] - 1}. "
                "Build the reference again after changing frame_index."
            )
        asked = rows.frames[:, None] + offsets
        frames = np.clip(asked, rows.starts[:, None], rows.stops[:, None] - 1)
        shape = (*rows.shape, len(offsets))
        which, starts, stops = (
            np.repeat(values, len(offsets)) for values in (self.which, self.starts, self.stops)
        )
        windows = Rows(shape, rows.addresses, which, frames.ravel(), starts, stops, rows.defaults)
        return windows, (asked != frames).reshape(shape)


def group_rows(which: Ints, among: Ints | None = None) -> Iterator[tuple[int, Ints]]:
    """Each value of `which` with its positions, or those of them that are in `among`."""
    among = np.arange(len(which)) if among is None else among
    ordered = among[np.argsort(which[among], kind="stable")]
    for rows in np.split(ordered, np.flatnonzero(np.diff(which[ordered])) + 1):
        if len(rows):
            yield int(which[rows[0]]), rows


def integers(values: Any, name: str) -> Ints:
    """`values` as int64. Whole numbers in floats pass; fractions would pick a wrong frame."""
    if isinstance(values, torch.Tensor):
        values = _numpy(values, torch.float64 if values.is_floating_point() else values.dtype)
    array = np.asarray(values)
    if array.dtype.kind == "f" and (np.abs(array) < 2**53).all() and (array % 1 == 0).all():
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise UsageError(f"{name} must hold whole numbers, got {values!r:.80}.")
    return array.astype(np.int64, copy=False)


def window_offsets(offsets: Any) -> Ints:
    array = integers(offsets, "offsets")
    if array.ndim != 1 or not len(array):
        raise UsageError(f"offsets must be a list of frame offsets, like [-1, 0]; got {offsets}.")
    return array
