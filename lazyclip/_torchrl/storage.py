"""Finds, scans and rewrites the references in a storage, whatever its kind."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import MemoryMappedTensor, TensorDict

from lazyclip._index.index import Ints
from lazyclip._pruning.usage import NO_SPANS, SpanFinder, Usage
from lazyclip._reference import mend
from lazyclip._reference.mend import Fields
from lazyclip._reference.rows import FIELDS
from lazyclip._torchrl import torchrl_private
from lazyclip.ref import VideoClipRef

_FIELDS = frozenset(FIELDS)
_MOST_CAMERAS = 16
_CHUNK_ROWS = 1 << 16


def _is_reference(entries: Mapping[str, Any]) -> bool:
    return "guard" in entries and entries.keys() >= _FIELDS


def references_in(data: Any) -> list[Mapping[str, Any]]:
    """The entries of each reference in `data`. A list storage calls this for each row."""
    entries = torchrl_private.entries_of(data)
    if entries is not None and _is_reference(entries):
        return [entries]
    found = []
    inner = data if isinstance(data, list | tuple) else () if entries is None else entries.values()
    for value in inner:
        if not isinstance(value, torch.Tensor):
            found += references_in(value)
    return found


def restore_class(data: Any) -> None:
    """Make references of the plain tensordicts that `load_state_dict` leaves in their place."""
    entries: Any = torchrl_private.entries_of(data) if type(data) is TensorDict else {}
    for name, value in list(entries.items()):
        if type(value) is TensorDict and set(value.keys()) == _FIELDS:
            entries[name] = VideoClipRef.from_tensordict(value)
        else:
            restore_class(value)


def _joined(references: list[Any]) -> Fields:
    def join(name: str) -> torch.Tensor:
        tensors = [reference[name] for reference in references]
        try:
            return torch.stack(tensors)
        except RuntimeError:  # The items differ in length, or in device.
            return torch.cat([tensor.cpu().reshape(-1) for tensor in tensors])

    return Fields.of({name: join(name) for name in FIELDS})


def _owners(references: list[Any], owners: Any) -> Ints:
    """For each flat row of `references`, the entry of `owners` that goes with its reference."""
    return np.repeat(owners, [reference["frame_index"].numel() for reference in references])


def usage_of(data: Any, reach: int | None) -> Usage:
    """The frames within `reach` of each recorded reference in `data`."""
    finder, references = SpanFinder(reach), references_in(data)
    many = len(references) > _MOST_CAMERAS  # As in a list or a lazy stack of rows.
    parts = [_joined(references)] if many else map(Fields.of, references)
    return finder.usage(np.hstack([NO_SPANS, *map(finder.table, parts)]))


def all_rows(storage: Any) -> Any:
    """A view of a tensor storage's written rows, or else a list of them."""
    rows = torchrl_private.written_rows(storage)
    return [storage[row] for row in range(len(storage))] if rows is None else rows


class StorageView:
    """The rows that a storage holds now, by position: environment by environment, then by time."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        # A storage keeps time first.
        self.shape = tuple(storage.shape[: storage.ndim]) if storage.ndim > 1 else (len(storage),)
        self.count = math.prod(self.shape)

    def index(self, positions: Ints) -> tuple[Ints, ...]:
        return np.unravel_index(positions, self.shape, order="F")

    def positions(self, index: Ints) -> Ints:
        """Those of the rows at `index`, which has a column for each dimension of the storage."""
        return np.asarray(np.ravel_multi_index(tuple(index.T), self.shape, order="F"))

    def later(self, positions: Ints, steps: Ints | int) -> Ints:
        """The positions so many steps on. Each environment's rows wrap round."""
        time = positions % self.shape[0]
        return positions - time + (time + steps) % self.shape[0]

    def take(self, positions: Ints, within: tuple[Ints, ...] = ()) -> Any:
        """The rows, or the element of each that `within` names."""
        index = tuple(map(torch.from_numpy, (*self.index(positions), *within)))
        return self.storage[index if len(index) > 1 else index[0]]


class Scanner:
    """Scans a storage again and again. Of a list storage it reads only the items that are new."""

    def __init__(self, reach: int) -> None:
        self._reach = reach
        self._known: tuple[list[Any], Ints, SpanFinder] = [], NO_SPANS, SpanFinder(reach)

    def scan(self, storage: Any) -> Usage:
        items = torchrl_private.listed_items(storage)
        if items is None:
            return usage_of(all_rows(storage), self._reach)
        before, table, finder = self._known if items else Scanner(self._reach)._known
        same = np.zeros(max(len(items), len(before)), bool)
        same[: min(len(items), len(before))] = list(map(operator.is_, items, before))
        read = torchrl_private.item_reader(storage)
        references, slots = list[Any](), list[int]()
        for slot in np.flatnonzero(~same[: len(items)]).tolist():
            references += references_in(read(slot))
            slots += [slot] * (len(references) - len(slots))
        table = table[:, same[table[0]]]
        if references:
            new = finder.table(_joined(references))
            table = np.hstack([table, np.vstack([_owners(references, slots)[new[0]], new[1:]])])
        self._known = items, table, finder
        return finder.usage(table)


Change = Callable[[Fields], tuple[Ints, np.ndarray]]


def rewrite(storage: Any, change: Change) -> None:
    """Give references the records that `change` returns, beside the rows that they are for."""
    rows = all_rows(storage)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = rows[start : start + _CHUNK_ROWS]
        if isinstance(chunk, list):
            for slot, item in _rewritten_items(chunk, change):
                storage[start + slot] = item
        else:
            for reference in references_in(chunk):
                mend.put(reference, *change(Fields.of(reference)))
    torchrl_private.note_change(storage)


def _rewritten_items(items: list[Any], change: Change) -> Iterator[tuple[int, Any]]:
    """Copies, as another list may have the same items."""
    each = [references_in(item) for item in items]
    references = [reference for found in each for reference in found]
    if not references:
        return
    fields = _joined(references)
    changed, records = change(fields)
    flat = {name: torch.from_numpy(array) for name, array in zip(FIELDS, fields, strict=True)}
    mend.put(flat, changed, records)
    slots = _owners(references, np.arange(len(items)).repeat(list(map(len, each))))
    for slot in np.unique(slots[changed]).tolist():
        item, start = items[slot].clone(recurse=False), int(slots.searchsorted(slot))
        for reference in references_in(item):
            stop = start + reference["frame_index"].numel()
            for name in FIELDS:
                old = reference[name]
                new = flat[name][start:stop].view(old.shape).to(old, copy=True)
                reference[name] = new  # type: ignore[index]
            start = stop
        yield slot, item


def assigned_rows(rows: Any) -> set[bytes]:
    """The references whose numbers were assigned inside a tensor storage, by `Fields.marks`.

    Asked twice, because a row that is being written can look so for a moment.
    """

    def look() -> set[bytes]:
        found: set[bytes] = set()
        for fields in map(Fields.of, references_in(rows)):
            found.update(fields.take(fields.assigned()).marks())
        return found

    first = look()
    return first and first & look()


def is_shared(storage: Any) -> bool:
    """Whether a row that another process writes shows up in this one."""
    rows = torchrl_private.allocated_rows(storage)
    if rows is None:
        return bool(getattr(storage, "shared_init", False))
    records = [reference["record"] for reference in references_in(rows)]
    return any(isinstance(record, MemoryMappedTensor) or record.is_shared() for record in records)
