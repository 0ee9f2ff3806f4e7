"""Which frames of which tracks some references need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._pruning import holds
from lazyclip._pruning.holds import Needs
from lazyclip._reference import record as records
from lazyclip._reference import seal
from lazyclip._reference.mend import Fields
from lazyclip._sources.address import RECORDING
from lazyclip._sources.track import Segment, Track, track_at
from lazyclip.errors import LazyClipError

# Where a record holds its fingerprint, which is the id of a track.
_TRACK = slice(12, 20)
_MOST_FRAMES = 1 << 40  # In a track, so that one number can sort by track and then by frame.

NO_SPANS: Ints = np.empty((4, 0), np.int64)


class Usage(NamedTuple):
    # For each track, a row for each stretch that is needed, in order: its first and last frame.
    spans: dict[Track, Ints]

    def where(self, wanted: Callable[[Track], bool]) -> Usage:
        return Usage({track: spans for track, spans in self.spans.items() if wanted(track)})

    def by_files(self) -> dict[Track, list[Track]]:
        """The tracks that share their files, by the one in lane 0."""
        groups: dict[Track, list[Track]] = {}
        for track in self.spans:
            groups.setdefault(track.in_lane(0), []).append(track)
        return groups

    def segments(self) -> Iterator[tuple[Track, int]]:
        """Each once, with the track that its files are named after."""
        for named, tracks in self.by_files().items():
            spans = np.concatenate([self.spans[track] for track in tracks]) // named.segment_frames
            for first, last in joined_spans(*spans.T).tolist() if len(spans) else ():
                for number in range(first, last + 1):
                    yield named, number

    def by_folder(self) -> Needs:
        found: dict[str, set[Segment]] = {}
        for track, number in self.segments():
            found.setdefault(track.folder, set()).add(Segment(track.id, number))
        located = [{holds.located(folder): frozenset(found[folder])} for folder in found]
        return holds.merged(*located)


def joined_spans(firsts: Ints, lasts: Ints) -> Ints:
    """Sorted `[spans, 2]`, in which those that touch or overlap have become one."""
    order = firsts.argsort(kind="stable")
    firsts, reached = firsts[order], np.maximum.accumulate(lasts[order])
    begins = np.append(True, firsts[1:] > reached[:-1] + 1)
    return np.column_stack([firsts[begins], reached[np.append(begins[1:], True)]])


class SpanFinder:
    """Finds the frames that references need. It remembers the tracks that it has met.

    A row needs `reach` frames on either side of its own, within its episode. With None, only the
    frame that its record names counts.
    """

    def __init__(self, reach: int | None) -> None:
        self._reach = reach
        self.tracks: list[Track] = []
        self._places: dict[int, int] = {}

    def _place(self, track_id: int, candidates: Iterable[np.ndarray]) -> int:
        """Of a track in `tracks`, or -1. A row may be torn, so look for one that is whole."""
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
                self.tracks.append(track_at(address))
                return self._places.setdefault(track_id, len(self.tracks) - 1)
        return -1

    def which(self, record: np.ndarray) -> Ints:
        """The place in `tracks` of each record's track, or -1."""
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
        """Columns of: a row of `fields`, its track, and the first and last frame that it needs."""
        if not len(fields.frames):
            return NO_SPANS
        rows, which = np.arange(len(fields.frames)), self.which(fields.record)
        table = np.stack([rows, which, fields.frames, *fields.episodes.T])
        # A torn row shows the frame in its record.
        own = seal.numbers(fields.record)
        odd = np.flatnonzero(seal.is_sealed(fields.record) & (own[:, 0] != fields.frames))
        odd = odd[seal.is_whole(fields.record[odd])]
        if self._reach is None:
            table[2:, odd] = own[odd].T
        elif len(odd):
            table = np.hstack([table, np.vstack([odd, which[odd], own[odd].T])])
        if which.min() < 0:
            table = table[:, table[1] >= 0]
        rows, which, frames, starts, stops = table
        firsts, lasts = self._around(which, frames, starts, stops)
        return np.stack([rows, which, *np.clip([firsts, lasts], 0, _MOST_FRAMES - 2)])

    def _around(self, which: Ints, frames: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        reach = self._reach
        if reach is None:
            return frames, frames
        firsts = np.where(starts <= frames, np.maximum(frames - reach, starts), frames - reach)
        lasts = np.where(stops > frames, np.minimum(frames + reach, stops - 1), frames + reach)
        # A stack, and a next observation several steps on, may lie outside the episode.
        margins = np.array([track.margin for track in self.tracks], np.int64)
        if margins.any():
            margin = margins[which]
            depths = np.array([track.layout.depth for track in self.tracks], np.int64)
            firsts = np.minimum(firsts, frames + 1 - depths[which])
            lasts = np.where(margin > 0, frames + margin + reach, lasts)
        return firsts, lasts

    def usage(self, table: Ints) -> Usage:
        if not table.size:
            return Usage({})
        _, which, firsts, lasts = table
        spans = joined_spans(which * _MOST_FRAMES + firsts, which * _MOST_FRAMES + lasts)
        places, cuts = np.unique(spans[:, 0] // _MOST_FRAMES, return_index=True)
        parts = np.split(spans % _MOST_FRAMES, cuts[1:])
        return Usage({self.tracks[at]: part for at, part in zip(places, parts, strict=True)})
