"""Copies the few frames that are still needed out of segments, so that those can be deleted.

A writer that keeps scattered rows, such as `TensorDictMaxValueWriter`, leaves a few in every
segment. Packets are copied as they are, so no pixel changes.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lazyclip._codec.base import Codec, Picture
from lazyclip._index.index import Ints
from lazyclip._pruning.usage import SpanFinder, Usage, joined_spans
from lazyclip._record.segments import TrackFiles
from lazyclip._reference import mend, rows, seal
from lazyclip._reference.mend import Fields
from lazyclip._sources import segment_index
from lazyclip._sources.segment_index import EPISODE_START, KEYFRAME
from lazyclip._sources.track import INDEX, VIDEO, Track, unpack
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


class _SegmentPackets(NamedTuple):
    codec: Codec
    picture: Picture
    entries: np.ndarray


class _TrackReader:
    """The frames of a track that can no longer change: those before number `stop`."""

    def __init__(self, track: Track, spans: Ints, stop: int) -> None:
        self.track, self._full = track, track.segment_frames
        self.segments: dict[int, _SegmentPackets] = {}
        spans = np.minimum(spans[spans[:, 0] < stop], stop - 1)
        for _, number in Usage({track: spans}).segments():
            path = track.path(number)
            if Path(path + VIDEO).exists():
                index = Path(path + INDEX).read_bytes()
                self.segments[number] = _SegmentPackets(*segment_index.parse(index, path))
        self.spans = self._from_keyframes(spans)

    def _from_keyframes(self, spans: Ints) -> Ints:
        found = [spans[:0, 0]]
        for number, segment in self.segments.items():
            found.append(number * self._full + np.flatnonzero(segment.entries["place"] & KEYFRAME))
        keyframes = np.concatenate(found)
        before = keyframes.searchsorted(spans[:, 0], "right") - 1
        if not len(spans) or before.min() < 0:
            return spans[:0]
        return joined_spans(keyframes[before], spans[:, 1])

    def needed(self, number: int) -> int:
        """How many of a segment's frames."""
        start = number * self._full
        stop = start + len(self.segments[number].entries)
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
            if number not in self.segments:
                return
            start, path = number * self._full, self.track.path(number) + VIDEO
            entries = self.segments[number].entries[max(first - start, 0) : last + 1 - start]
            with open(path, "rb") as video:
                for place, size, checksum, _ in entries.tolist():
                    video.seek(place >> 8)
                    packet = video.read(size)
                    if zlib.crc32(packet) != checksum:
                        raise DamagedVideoError(f"{path} is damaged. Restore the file.")
                    yield packet, place & 0xFF
            if len(self.segments[number].entries) < self._full:
                return


def _copy(reader: _TrackReader, spans: Ints, track: Track) -> Move:
    codec, picture, _ = next(iter(reader.segments.values()))
    copy, stretches = TrackFiles(track, picture), []
    for first, last in spans.tolist():
        start = copy.length
        for packet, flags in reader.packets(first, last):
            # No window may run on from one stretch into the next.
            copy.queue(codec, packet, flags | EPISODE_START * (copy.length == start))
        if copy.length > start:
            stretches.append([first, last, first + copy.length - start - 1, start - first])
    copy.write_queued()
    copy.finish()
    return Move(track, np.array(stretches, np.int64).reshape(-1, 4))


def is_worthwhile(usage: Usage, open_tracks: int) -> bool:
    """Whether the segments that `usage` touches hold much that it does not need."""
    needed = sum(int((spans[:, 1] - spans[:, 0] + 1).sum()) for spans in usage.spans.values())
    sizes = [track.segment_frames for track, _ in usage.segments()]
    # Both ends of a ring are partly unneeded, and pass by themselves.
    passing = 2 * max(sizes, default=0) * max(open_tracks, 1)
    return (sum(sizes) - passing) * _DENSE > needed


def compact(
    usage: Usage, open_from: Mapping[str, int], reach: int, rename: Callable[[Track], Track]
) -> dict[str, Move]:
    """Copy what is needed of the sparse segments. Returns the moves, by the id of each old track.

    Args:
        usage: What the rows need of the tracks that may be compacted.
        open_from: For each track that is being written, the first segment to leave alone.
    """
    moves = {}
    for track, spans in usage.spans.items():
        stop = open_from.get(track.id, 2**31) * track.segment_frames
        try:
            reader = _TrackReader(track, spans, stop)
            counts = {number: len(one.entries) for number, one in reader.segments.items()}
            sparse = [n for n, count in counts.items() if 0 < reader.needed(n) < _DENSE * count]
            if sparse and len({one.codec for one in reader.segments.values()}) == 1:
                stretches = reader.stretches_around(sparse, 2 * (reach + track.margin))
                moves[track.id] = _copy(reader, stretches, rename(track))
        except (DamagedVideoError, OSError):
            continue  # The rows stay where they are, and sampling them says what is wrong.
    return {name: move for name, move in moves.items() if len(move.stretches)}
