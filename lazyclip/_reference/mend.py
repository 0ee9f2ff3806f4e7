"""Puts right the stored references whose tensors come from different writes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._index.index import Ints
from lazyclip._reference import record as records
from lazyclip._reference import seal
from lazyclip._reference.rows import FIELDS
from lazyclip.errors import LazyClipError

# Rows handled at once, which bounds the memory that a large storage takes.
_CHUNK = 1 << 16


class Fields(NamedTuple):
    """A reference's tensors, flattened. They may be views, so never write to them."""

    record: np.ndarray
    frames: Ints
    episodes: Ints
    guards: Ints

    @classmethod
    def of(cls, ref: Any) -> Fields:
        record, frames, episodes, guards = map(ref.get, FIELDS)
        return cls(
            record.to(torch.uint8).contiguous().numpy(force=True).reshape(-1, records.RECORD_BYTES),
            frames.long().numpy(force=True).reshape(-1),
            episodes.long().numpy(force=True).reshape(-1, 2),
            guards.long().numpy(force=True).reshape(-1),
        )

    def take(self, rows: Any) -> Fields:
        return Fields(*(array[rows] for array in self))

    def numbers(self) -> Ints:
        return np.column_stack([self.frames, self.episodes])

    def marks(self) -> list[bytes]:
        """For each row, bytes that stand for its sealed record together with its numbers."""
        marks = np.hstack([self.record.view("<i8")[:, -1:], self.numbers()])
        return [mark.tobytes() for mark in marks]

    def assigned(self) -> Ints:
        """The rows whose numbers were changed after their record was sealed."""
        differs = (seal.numbers(self.record) != self.numbers()).any(axis=1)
        rows = np.flatnonzero(differs & seal.is_sealed(self.record))
        some = self.take(rows)
        return rows[seal.is_whole(some.record) & ~seal.is_torn(some.record, some.guards)]


def put(ref: Any, rows: Ints, record: np.ndarray) -> None:
    """Write whole references, in the order in which a storage does."""
    if not len(rows):
        return
    shape = ref.get("frame_index").shape
    at = tuple(map(torch.from_numpy, np.unravel_index(rows, shape))) if shape else None
    own = seal.numbers(record)
    for name, array in zip(
        FIELDS, (record, own[:, 0], own[:, 1:], seal.guards(record)), strict=True
    ):
        field = ref.get(name)
        field[at] = torch.from_numpy(array.copy()).to(field)


def resealed(ref: Any) -> Any:
    """`ref`, or a copy whose records hold the numbers that were assigned to it."""
    if any(ref.get(name).is_floating_point() for name in FIELDS):
        return ref  # Only decoding can say whether the cast did harm.
    fields = Fields.of(ref)
    rows = fields.assigned()
    if not len(rows):
        return ref
    some = fields.take(rows)
    seal.numbers(some.record)[:] = some.numbers()
    seal.close(some.record)
    copy = ref.clone()
    put(copy, rows, some.record)
    return copy


def mend_torn(ref: Any) -> None:
    """The quick part of `mend`, which trusts each record."""
    fields = Fields.of(ref)
    torn = seal.is_sealed(fields.record) & seal.is_torn(fields.record, fields.guards)
    if torn.any() and not ref.get("guard").is_floating_point():
        put(ref, np.flatnonzero(torn), fields.record[torn])


def _has_address(record: np.ndarray) -> bool:
    try:
        records.unpack(records.without_numbers(record[None])[0].tobytes())
    except LazyClipError as error:
        return not isinstance(error, ValueError)  # Otherwise only its long path is unknown.
    return True


def readable(record: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Which records pass their checks, and one sealed record for each address."""
    plain = records.without_numbers(record).view("<i8")
    heads = np.flatnonzero(np.append(True, (plain[1:] != plain[:-1]).any(axis=1)))
    keys = plain[heads].view(f"V{records.RECORD_BYTES}").ravel()
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    samples = record[heads[firsts]]
    valid = np.array([_has_address(sample) for sample in samples])
    good = valid[which].repeat(np.diff(heads, append=len(record)))
    whole = ~seal.is_sealed(record) | seal.is_whole(record)
    return good & whole, list(samples[valid & seal.is_sealed(samples)])


def mend(ref: Any, *, keep_assigned: bool) -> tuple[Ints, Ints]:
    """Make each torn row whole, in place. Returns the flat rows mended, and those beyond it."""
    fields, addresses = Fields.of(ref), []
    torn, broken = np.zeros((2, len(fields.frames)), bool)
    for start in range(0, len(torn), _CHUNK):
        rows = slice(start, start + _CHUNK)
        part = fields.take(rows)
        good, samples = readable(part.record)
        addresses += samples
        sealed, mixed = seal.is_sealed(part.record), seal.is_torn(part.record, part.guards)
        if not keep_assigned:
            mixed |= sealed & (seal.numbers(part.record) != part.numbers()).any(axis=1)
        torn[rows], broken[rows] = good & sealed & mixed, ~good | (mixed & ~sealed)
    if torn.any():
        put(ref, np.flatnonzero(torn), fields.record[torn])
    # A record that was cut in the middle is found again from the guard's tag and the numbers.
    for address in addresses:
        lost = np.flatnonzero(broken & (fields.guards != 0))
        if not len(lost):
            break
        some = fields.take(lost)
        some.record[:] = address
        seal.numbers(some.record)[:] = some.numbers()
        found = seal.close(some.record) == some.guards
        put(ref, lost[found], some.record[found])
        torn[lost[found]], broken[lost[found]] = True, False
    return np.flatnonzero(torn), np.flatnonzero(broken)
