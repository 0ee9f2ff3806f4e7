"""Asks a storage which segments its rows need."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import MemoryMappedTensor

from lazyclip._index.index import Ints
from lazyclip._reference import record as records
from lazyclip._reference import seal
from lazyclip._reference.mend import Fields
from lazyclip._reference.rows import FIELDS
from lazyclip._sources.address import RECORDING
from lazyclip._sources.track import Segment, Track, track_at
from lazyclip.errors import LazyClipError
from lazyclip.recording import holds
from lazyclip.recording.holds import Needs
from lazyclip.transforms import torchrl_private

Usage = dict[Segment, Track]

# Where a record holds its fingerprint, which is the id of a track.
_TRACK = slice(12, 20)
_FIELDS = frozenset(FIELDS)
_MOST_CAMERAS = 16


def _is_reference(entries: Mapping[str, Any]) -> bool:
    return "guard" in entries and entries.keys() >= _FIELDS


def references_in(data: Any) -> Iterator[Any]:
    if (entries := torchrl_private.entries_of(data)) is not None:
        if _is_reference(entries):
            yield data
            return
        for value in entries.values():
            if not isinstance(value, torch.Tensor):
                yield from references_in(value)
    elif isinstance(data, list | tuple):
        for value in data:
            yield from references_in(value)


def by_folder(usage: Usage) -> Needs:
    found: dict[str, set[Segment]] = {}
    for segment, track in usage.items():
        found.setdefault(track.folder, set()).add(segment)
    return holds.merged(*({holds.located(f): frozenset(s)} for f, s in found.items()))


class Spans:
    """Finds the segments that references need. It remembers the tracks that it has met."""

    def __init__(self, reach: int | None) -> None:
        self._reach = reach  # None for only each row's own frame.
        self._tracks: list[Track] = []
        self._places: dict[int, int] = {}

    def _place(self, track_id: int, candidates: Iterable[np.ndarray]) -> int:
        """Of a track in `_tracks`, or -1. A row may be torn, so look for one that is whole."""
        if not track_id or track_id in self._places:
            return self._places.get(track_id, -1)
        for record in candidates:
            try:
                address, _ = records.unpack(records.without_numbers(record[None]).tobytes())
            except LazyClipError as error:
                if isinstance(error, ValueError):
                    continue
                raise
            if address.fingerprint == track_id.to_bytes(8, "little"):
                if address.kind != RECORDING:
                    break
                self._tracks.append(track_at(address))
                return self._places.setdefault(track_id, len(self._tracks) - 1)
        return -1

    def _which(self, record: np.ndarray) -> Ints:
        # Eight bytes of each record tell tracks apart, so a million rows take milliseconds.
        ids = record[:, _TRACK].view("<u8")[:, 0] * (record[:, records.KIND_AT] == RECORDING)
        heads = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
        unique, firsts, inverse = np.unique(ids[heads], return_index=True, return_inverse=True)

        def rows_of(track_id: int, first: int) -> Iterator[np.ndarray]:
            yield record[first]
            yield from (record[row] for row in np.flatnonzero(ids == track_id))

        pairs = zip(unique.tolist(), heads[firsts].tolist(), strict=True)
        places = np.array([self._place(one, rows_of(one, first)) for one, first in pairs])
        return places[inverse].repeat(np.diff(heads, append=len(ids)))

    def table(self, fields: Fields) -> Ints:
        """Columns of: a row of `fields`, its track, and the first and last segment it needs."""
        if not len(fields.frames):
            return np.empty((4, 0), np.int64)
        which, rows = self._which(fields.record), np.arange(len(fields.frames))
        frames, (starts, stops) = fields.frames, fields.episodes.T
        # A torn row shows the frame in its record.
        own = seal.numbers(fields.record)
        odd = np.flatnonzero(seal.is_sealed(fields.record) & (own[:, 0] != frames))
        odd = odd[seal.is_whole(fields.record[odd])]
        columns: list[Any] = [rows, which, frames, starts, stops]
        if len(odd):
            columns = list(map(np.append, columns, [odd, which[odd], *own[odd].T]))
        if which.min() < 0:
            columns = [column[columns[1] >= 0] for column in columns]
        rows, which, lows, starts, stops = columns
        frames = highs = lows
        if (reach := self._reach) is not None and len(rows):
            lows = np.where(starts <= frames, np.maximum(frames - reach, starts), frames - reach)
            highs = np.where(stops > frames, np.minimum(frames + reach, stops - 1), frames + reach)
            # A stack, and a next observation several steps on, may lie outside the episode.
            if (margins := np.array([track.margin for track in self._tracks])).any():
                margin = margins[which]
                lows = np.minimum(lows, frames - margin)
                highs = np.where(margin > 0, frames + margin + reach, highs)
        full = np.array([track.segment_frames for track in self._tracks], np.int64)[which]
        return np.stack([rows, which, np.maximum(lows, 0) // full, highs // full])

    def usage(self, table: Ints) -> Usage:
        spans = _without_repeats(table[1:])
        spans = _without_repeats(spans[:, np.lexsort(spans)])
        return {
            Segment(track.id, number): track
            for place, low, high in spans.T.tolist()
            for track in [self._tracks[place]]
            for number in range(low, high + 1)
        }


def _without_repeats(columns: Ints) -> Ints:
    differs = np.ones(columns.shape[1], bool)
    differs[1:] = (columns[:, 1:] != columns[:, :-1]).any(axis=0)
    return columns[:, differs]


def usage_of(data: Any, reach: int | None) -> Usage:
    """The segments within `reach` frames of each recorded reference in `data`."""
    spans, refs = Spans(reach), list(references_in(data))
    many = len(refs) > _MOST_CAMERAS  # As in a list or a lazy stack of rows.
    tables = [spans.table(fields) for fields in ([_joined(refs)] if many else map(Fields.of, refs))]
    return spans.usage(np.concatenate(tables, axis=1)) if tables else {}


def _gather(item: Any, found: list[Any]) -> None:
    """Append the entries of each reference in a list storage's item. This runs once per row."""
    entries = torchrl_private.entries_of(item)
    if entries is None:
        for value in item if isinstance(item, list | tuple) else ():
            _gather(value, found)
    elif "guard" in entries and _is_reference(entries):
        found.append(entries)
    else:
        for value in entries.values():
            if type(value) is not torch.Tensor:
                _gather(value, found)


def _joined(refs: list[Any]) -> Fields:
    def join(name: str) -> torch.Tensor:
        tensors = [ref.get(name) for ref in refs]
        try:
            return torch.stack(tensors)
        except RuntimeError:  # The items differ in length, or in device.
            return torch.cat([tensor.cpu().reshape(-1) for tensor in tensors])

    fields = {name: join(name) for name in FIELDS[:3]}
    return Fields.of(fields | {"guard": fields["frame_index"]})  # A scan never looks at it.


class Scanner:
    """Scans a storage again and again. Of a list storage it reads only the items that are new."""

    def __init__(self, reach: int | None) -> None:
        self._reach = reach
        self._known: tuple[list[Any], Ints, Spans] = [], np.empty((4, 0), np.int64), Spans(reach)

    def scan(self, storage: Any) -> Usage:
        if (rows := torchrl_private.written_rows(storage)) is not None:
            return usage_of(rows, self._reach)
        if (items := torchrl_private.listed_items(storage)) is None:
            if members := torchrl_private.member_storages(storage):
                return {s: t for one in members for s, t in Scanner(self._reach).scan(one).items()}
            return usage_of([storage[row] for row in range(len(storage))], self._reach)
        before, table, spans = self._known if items else Scanner(self._reach)._known
        same = np.zeros(max(len(items), len(before)), bool)
        same[: min(len(items), len(before))] = list(map(operator.is_, items, before))
        read, refs, slots = torchrl_private.item_reader(storage), list[Any](), list[int]()
        for slot in np.flatnonzero(~same[: len(items)]).tolist():
            _gather(read(slot), refs)
            slots += [slot] * (len(refs) - len(slots))
        table = table[:, same[table[0]]]
        if refs:
            new = spans.table(_joined(refs))
            sizes = [ref["frame_index"].numel() for ref in refs]
            new[0] = np.array(slots).repeat(sizes)[new[0]]
            table = np.concatenate([table, new], axis=1)
        self._known = items, table, spans
        return spans.usage(table)


def has_assigned_numbers(storage: Any) -> bool:
    """Asked twice, because a row that is being written can look so for a moment."""
    refs = references_in(torchrl_private.written_rows(storage))
    return any(
        len(np.intersect1d(rows, Fields.of(ref).assigned()))
        for ref in refs
        if len(rows := Fields.of(ref).assigned())
    )


def is_shared(storage: Any) -> bool:
    """Whether a row that another process writes shows up in this one."""
    if (rows := torchrl_private.allocated_rows(storage)) is None:
        return bool(getattr(storage, "shared_init", False))
    record = next((ref.get("record") for ref in references_in(rows)), None)
    return record is not None and (isinstance(record, MemoryMappedTensor) or record.is_shared())
