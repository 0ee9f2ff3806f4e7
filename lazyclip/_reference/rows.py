"""Converts between the tensors of a reference and the arrays that the reader takes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from lazyclip._decode.reader import Request
from lazyclip._index.index import Ints
from lazyclip._reference import record as records
from lazyclip._reference import seal
from lazyclip._reference.record import Defaults
from lazyclip._reference.seal import GUARD
from lazyclip._sources.address import RECORDING, Address
from lazyclip._sources.frame_source import FrameSource
from lazyclip._sources.kinds import open_all
from lazyclip.errors import UsageError

H = TypeVar("H", bound=Hashable)

FIELDS = ("record", "frame_index", "episode", "guard")

# As an episode's stop: wherever the frame source says it stops.
OPEN_END = -1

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
    record = table.take(which, axis=0)
    if addresses and addresses[0].kind == RECORDING:  # Only a recorder builds these, and no others.
        return sealed(record, np.concatenate([frames[..., None], episode], -1))
    arrays = record, np.array(frames, np.int64), episode, np.full(frames.shape, GUARD, np.int64)
    return dict(zip(FIELDS, map(torch.from_numpy, arrays), strict=True))


def sealed(record: np.ndarray, numbers: Ints) -> dict[str, torch.Tensor]:
    """The fields of references to a recording. `numbers` is `[..., 3]`: frame, start and stop."""
    flat = record.reshape(-1, records.RECORD_BYTES)
    seal.numbers(flat)[:] = numbers.reshape(-1, 3)
    guard = seal.close(flat).reshape(numbers.shape[:-1])
    arrays = record, numbers[..., 0].copy(), numbers[..., 1:].copy(), guard
    return dict(zip(FIELDS, map(torch.from_numpy, arrays), strict=True))


def _numpy(tensor: torch.Tensor) -> np.ndarray:
    # NumPy has no bfloat16, and float64 holds every narrower float exactly.
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def numbered(values: Sequence[H]) -> tuple[list[H], Ints]:
    """The distinct values in order of first use, and the place of each value among them."""
    places = dict(zip(dict.fromkeys(values), itertools.count()))
    return list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values))


def _flat(record: torch.Tensor) -> np.ndarray:
    record = record if record.dtype == torch.uint8 else record.to(torch.uint8)
    return np.ascontiguousarray(record.numpy(force=True)).reshape(-1, record.shape[-1])


def distinct(record: torch.Tensor) -> tuple[list[Address], Ints, Defaults]:
    """The addresses in order of first use, each row's place among them, and the defaults."""
    return _distinct(records.without_numbers(_flat(record)))


def _distinct(rows: np.ndarray) -> tuple[list[Address], Ints, Defaults]:
    if not len(rows):
        return [], np.empty(0, np.int64), Defaults()
    words = rows.view(np.uint64) if rows.shape[1] % 8 == 0 else rows
    # Slices repeat their record, so only the rows that differ from the one before are hashed.
    changes = np.concatenate([[True], (words[1:] != words[:-1]).any(axis=1)])
    packed, which = numbered(rows[changes].view(f"V{rows.shape[1]}").ravel().tolist())
    addresses, defaults = zip(*map(records.unpack, packed), strict=True)
    unique, places = numbered(addresses)
    return unique, places[which][changes.cumsum() - 1], defaults[0]


def window_at(positions: Ints, offsets: Any, starts: Ints, stops: Ints) -> tuple[Ints, np.ndarray]:
    """The positions at `offsets` from each, kept within its episode, and which are padding."""
    asked = positions[..., None] + offsets
    taken = np.minimum(np.maximum(asked, starts[..., None]), stops[..., None] - 1)
    return taken, taken != asked


class References(NamedTuple):
    """Validated references, flattened."""

    shape: tuple[int, ...]
    addresses: list[Address]
    which: Ints
    frames: Ints
    starts: Ints
    stops: Ints
    defaults: Defaults

    @classmethod
    def of(cls, ref: Any) -> References:
        record, *numbers = map(ref.get, FIELDS)
        flat = _flat(record)
        plain = records.without_numbers(flat)
        addresses, which, defaults = _distinct(plain)
        frames, episodes, guards = (_numpy(tensor).reshape(-1) for tensor in numbers)
        bounds = episodes.reshape(-1, 2)
        cast = guards != (GUARD if plain is flat else seal.expected_guards(flat))
        if cast.any():
            guards = np.where(np.abs(guards) < 2**53, guards, -1).astype(np.int64)
            frames, bounds, torn = _untorn(flat, frames, bounds, guards)
            cast &= ~torn
        if cast.any():
            largest = max(np.abs(frames[cast]).max(), np.abs(bounds[cast]).max())
            if (guards[cast] & ~seal.TAG != GUARD - 1).any() or largest >= _EXACT_IN_FLOAT32:
                raise UsageError(
                    f"References to {addresses[which[cast][0]].path} went through a cast, such as "
                    "td.half(), that can round their frame numbers. Decode before casting, or "
                    "cast with cast_filter=tensordict.is_floating."
                )
        if frames.dtype.kind == "f" or bounds.dtype.kind == "f":
            whole = _is_whole(frames) & _is_whole(bounds).all(axis=1)
            if not whole.all():
                raise UsageError(
                    f"References to {addresses[which[~whole][0]].path} hold a fractional frame "
                    "number, as after averaging or mixing rows. Decode first, or exclude the "
                    "reference from that operation."
                )
        frames, starts, stops = (a.astype(np.int64, copy=False) for a in (frames, *bounds.T))
        return cls(tuple(numbers[0].shape), addresses, which, frames, starts, stops, defaults)

    def shaped(self, values: torch.Tensor) -> torch.Tensor:
        """Give `values`, which has an entry for each row, the batch's shape."""
        return values.view((*self.shape, *values.shape[1:]))

    def request(self, dtype: torch.dtype | None) -> Request:
        return Request(self.addresses, self.which, self.frames, dtype or self.defaults.dtype)

    def by_source(self, among: Ints) -> Iterator[tuple[FrameSource, Ints]]:
        """Open what the rows `among` point at, and yield each with its rows."""
        groups = dict(group_rows(self.which, among))
        return zip(open_all([self.addresses[at] for at in groups]), groups.values(), strict=True)

    def settled(self) -> References:
        """With negative frames and open ends looked up in the frame source."""
        unsettled = (self.frames < 0) | (self.stops == OPEN_END)
        if not unsettled.any():
            return self
        frames, stops = self.frames.copy(), self.stops.copy()
        for source, rows in self.by_source(np.flatnonzero(unsettled)):
            frames[rows] = source.resolve(frames[rows])
            rows = rows[stops[rows] == OPEN_END]
            stops[rows] = source.episode_stops(frames[rows])
        return self._replace(frames=frames, stops=stops)

    def window(self, offsets: Ints) -> tuple[References, np.ndarray]:
        """The rows at `offsets` from each row, within its episode, and which are padding."""
        rows = self.settled()
        outside = (rows.frames < rows.starts) | (rows.frames >= rows.stops)
        if outside.any():
            row = outside.argmax()
            raise UsageError(
                f"Frame {rows.frames[row]} of {rows.addresses[rows.which[row]].path} lies outside "
                f"its episode, frames {rows.starts[row]} to {rows.stops[row] - 1}. "
                "Build the reference again after changing frame_index."
            )
        frames, is_pad = window_at(rows.frames, offsets, rows.starts, rows.stops)
        shape = (*rows.shape, len(offsets))
        which, starts, stops = np.array([self.which, self.starts, self.stops]).repeat(shape[-1], 1)
        windows = References(
            shape, rows.addresses, which, frames.ravel(), starts, stops, rows.defaults
        )
        return windows, is_pad.reshape(shape)


def _untorn(
    record: np.ndarray, frames: np.ndarray, bounds: np.ndarray, guards: Ints
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frames and episodes, with a torn row's taken from its record; and which rows are torn."""
    sealed = seal.is_sealed(record)
    # Zero is a guard that was not written yet. Other strange values come from casts.
    intact = ((guards & ~seal.TAG) | 1) == GUARD
    not_written_yet = sealed & (guards == 0)
    torn = (intact | not_written_yet) & seal.is_torn(record, guards)
    if not torn.any():
        return frames, bounds, torn
    if (torn & ~sealed).any():
        raise UsageError(records.ALTERED)
    own = seal.numbers(record)
    return np.where(torn, own[:, 0], frames), np.where(torn[:, None], own[:, 1:], bounds), torn


def group_rows(which: Ints, among: Ints | None = None) -> Iterator[tuple[int, Ints]]:
    """Each value of `which` with its positions, or those of them that are in `among`."""
    among = np.arange(len(which)) if among is None else among
    ordered = among[np.argsort(which[among], kind="stable")]
    for rows in np.split(ordered, np.flatnonzero(np.diff(which[ordered])) + 1):
        if len(rows):
            yield int(which[rows[0]]), rows


def _is_whole(array: np.ndarray) -> np.ndarray:
    return (np.abs(array) < 2**53) & (array == np.floor(array))


def integers(values: Any, name: str) -> Ints:
    """`values` as int64. Whole numbers in floats pass; fractions would pick a wrong frame."""
    array = _numpy(values) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.dtype.kind not in "iu" and not (array.dtype.kind == "f" and _is_whole(array).all()):
        raise UsageError(f"{name} must hold whole numbers, got {values!r:.80}.")
    return array.astype(np.int64, copy=False)


def window_offsets(offsets: Any) -> Ints:
    array = integers(offsets, "offsets")
    if array.ndim != 1 or not len(array):
        raise UsageError(f"offsets must be a list of frame offsets, like [-1, 0]; got {offsets}.")
    return array
