"""Copies the few frames that are still needed out of segments, so that those can be deleted.

A writer that keeps scattered rows, such as `TensorDictMaxValueWriter`, leaves a few in every
segment. Packets are copied as they are, so no pixel changes.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from lazyclip._index.index import Ints
from lazyclip._pruning.usage import SpanFinder, Usage, joined_spans
from lazyclip._record.segments import TrackFiles
from lazyclip._reference import mend, rows, seal
from lazyclip._reference.mend import Fields
from lazyclip._sources import segment_index
from lazyclip._sources.recording import SegmentTable
from lazyclip._sources.segment_index import EPISODE_START, KEYFRAME
from lazyclip._sources.track import VIDEO, Track, unpack
from lazyclip.errors import DamagedVideoError

# A segment is sparse if less than this share of its frames is needed.
_DENSE = 0.8


class Move(NamedTuple):
    """Where some of a track's frames are now."""

    track: Track
    # A row for each stretch, in order: its first frame, the last that a row may ask for, the last
    # that there is, and what to add to a frame's number.
    stretches: Ints

    @classmethod
    def whole(cls, track: Track) -> Move:
        return cls(track, np.array([[0, 2**62, 2**62, 0]]))


def follow(fields: Fields, moves: Mapping[str, Move], reach: int) -> tuple[Ints, np.ndarray]:
    """The rows whose frames have all been moved, and their new records."""
    intact = mend.readable(fields.record)[0] & ~seal.is_torn(fields.record, fields.guards)
    finder = SpanFinder(reach)
    table = finder.table(fields)
    table = table[:, np.unique(table[0], return_index=True)[1]]  # By its own numbers alone.
    table = table[:, intact[table[0]]]
    numbers, moved = fields.numbers(), np.zeros(len(intact), bool)
    for place, columns in rows.group_rows(table[1]):
        move = moves.get(finder.tracks[place].id)
        if move is None:
            continue
        row, _, firsts, lasts = table[:, columns]
        stretch = move.stretches[:, 0].searchsorted(firsts, "right") - 1
        inside = (stretch >= 0) & (lasts <= move.stretches[stretch, 1])
        row = row[inside]
        first, _, last, shift = move.stretches[stretch[inside]].T
        frames, starts, stops = numbers[row].T
        stops = np.where(stops == rows.OPEN_END, stops, np.minimum(stops, last + 1) + shift)
        numbers[row] = np.column_stack([frames + shift, np.maximum(starts, first) + shift, stops])
        moved[row] = True
    changed = np.flatnonzero(moved)
    if not len(changed):
        return changed, fields.record[changed]
    addresses, which, _ = rows.distinct(torch.from_numpy(fields.record[changed]))
    renamed = [moves[old.id].track.address(following) for old, following in map(unpack, addresses)]
    return changed, rows.build(renamed, which, *numbers[changed].T)["record"].numpy()


class _TrackReader:
    """The frames of one lane that lie in `tables`, which can no longer change."""

    def __init__(self, track: Track, spans: Ints, tables: Mapping[int, SegmentTable]) -> None:
        self.track, self._full = track, track.segment_frames
        self.entries = {
            number: table.entries[table.lanes[track.lane] : table.lanes[track.lane + 1]]
            for number, table in tables.items()
        }
        self.spans = self._from_keyframes(spans)

    def _from_keyframes(self, spans: Ints) -> Ints:
        found = [spans[:0, 0]]
        for number, entries in self.entries.items():
            found.append(number * self._full + np.flatnonzero(entries["place"] & KEYFRAME))
        keyframes = np.concatenate(found)
        before = keyframes.searchsorted(spans[:, 0], "right") - 1
        if not len(spans) or before.min() < 0:
            return spans[:0]
        return joined_spans(keyframes[before], spans[:, 1])

    def needed(self, number: int) -> int:
        """How many of a segment's frames."""
        start = number * self._full
        stop = start + len(self.entries[number])
        firsts, lasts = self.spans.T
        return int((np.minimum(lasts + 1, stop) - np.maximum(firsts, start)).clip(0).sum())

    def stretches_around(self, numbers: list[int], width: int) -> Ints:
        """All that the rows need which need something of these segments."""
        starts = np.array(numbers) * self._full
        pieces = []
        for low, high in joined_spans(starts - width, starts + self._full + width).tolist():
            touching = (self.spans[:, 0] <= high) & (self.spans[:, 1] >= low)
            pieces.append(self.spans[touching].clip(low, high))
        return self._from_keyframes(np.concatenate(pieces))

    def packets(self, first: int, last: int) -> Iterator[tuple[bytes, int]]:
        """Each with its flags, as far as the track goes."""
        for number in range(first // self._full, last // self._full + 1):
            if number not in self.entries:
                return
            start, path = number * self._full, self.track.path(number) + VIDEO
            entries = self.entries[number][max(first - start, 0) : last + 1 - start]
            with open(path, "rb") as video:
                for place, size, checksum, _ in entries.tolist():
                    video.seek(place >> 8)
                    packet = video.read(size)
                    if zlib.crc32(packet) != checksum:
                        raise DamagedVideoError(f"{path} is damaged. Restore the file.")
                    yield packet, place & 0xFF
            if len(self.entries[number]) < self._full:
                return


class _TrackCopy:
    """A new track that takes stretches of others. Its segments must be as long as any stretch."""

    def __init__(self, track: Track, like: SegmentTable) -> None:
        self._files, self._codec = TrackFiles(track, like.picture), like.codec
        self._number = 0
        self._queued: list[tuple[bytes, int]] = []

    def add(self, reader: _TrackReader, spans: Ints) -> Move:
        stretches, track = [], self._files.track
        for first, last in spans.tolist():
            # A segment must begin with a keyframe, so no stretch may run on into the next.
            if len(self._queued) + last + 1 - first > track.segment_frames:
                self.flush()
            start, count = self._number * track.segment_frames + len(self._queued), 0
            for count, (packet, flags) in enumerate(reader.packets(first, last), 1):
                # No window may run on from one stretch into the next.
                begins = EPISODE_START * (count == 1)
                self._queued.append((packet, flags & (KEYFRAME | EPISODE_START) | begins))
            if count:
                stretches.append([first, last, first + count - 1, start - first])
        return Move(track, np.array(stretches, np.int64).reshape(-1, 4))

    def flush(self) -> None:
        if self._queued:
            self._files.stage_packets(self._number, self._codec, *zip(*self._queued, strict=True))
            self._files.commit()
            self._files.finish()
            self._number, self._queued = self._number + 1, []


def is_worthwhile(usage: Usage, open_tracks: int) -> bool:
    """Whether the segments that `usage` touches hold much that it does not need."""
    needed = sum(int((spans[:, 1] - spans[:, 0] + 1).sum()) for spans in usage.spans.values())
    sizes = [segment_index.count_entries(track.path(number)) for track, number in usage.segments()]
    # Both ends of a ring are partly unneeded, and pass by themselves.
    passing = 2 * max(sizes, default=0) * max(open_tracks, 1)
    return (sum(sizes) - passing) * _DENSE > needed


def _compact_files(
    named: Track, usage: Usage, reach: int, rename: Callable[[Track], Track]
) -> dict[str, Move]:
    """`usage` is of the tracks that share the files of `named`."""
    paths = {number: named.path(number) for _, number in usage.segments()}
    tables = {n: SegmentTable(path) for n, path in paths.items() if os.path.exists(path + VIDEO)}
    readers = [_TrackReader(track, spans, tables) for track, spans in usage.spans.items()]
    sparse = []
    for number, table in tables.items():
        if 0 < sum(reader.needed(number) for reader in readers) < _DENSE * len(table.entries):
            sparse.append(number)
    if not sparse or len({table.codec for table in tables.values()}) > 1:
        return {}
    stretches = [one.stretches_around(sparse, 2 * (reach + named.margin)) for one in readers]
    longest = int(np.diff(np.concatenate(stretches)).max(initial=0)) + 1
    track = rename(named)._replace(segment_frames=max(named.segment_frames, longest))
    copy = _TrackCopy(track, tables[sparse[0]])
    moves = {one.track.id: copy.add(one, own) for one, own in zip(readers, stretches, strict=True)}
    copy.flush()
    return moves


def compact(
    usage: Usage, open_from: Mapping[str, int], reach: int, rename: Callable[[Track], Track]
) -> dict[str, Move]:
    """Copy what is needed of the sparse segments. Returns the moves, by the id of each old track.

    Args:
        usage: What the rows need of the tracks that may be compacted.
        open_from: For each track that is being written, the first segment to leave alone.
    """
    moves: dict[str, Move] = {}
    for named, tracks in usage.by_files().items():
        stop = open_from.get(named.id, 2**31) * named.segment_frames
        closed = {}
        for track in tracks:
            spans = usage.spans[track]
            closed[track] = np.minimum(spans[spans[:, 0] < stop], stop - 1)
        # After an error the rows stay where they are, and sampling them says what is wrong.
        with contextlib.suppress(DamagedVideoError, OSError):
            moves |= _compact_files(named, Usage(closed), reach, rename)
    return {name: move for name, move in moves.items() if len(move.stretches)}
