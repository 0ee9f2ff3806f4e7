"""Reads a track, which another process may still be writing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyclip._codec import delta
from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._io.locate import open_source
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.process import per_process
from lazyclip._sources import catalog, folder_lock, segment_index
from lazyclip._sources.address import Address
from lazyclip._sources.frame_source import FrameSource, Video
from lazyclip._sources.track import INDEX, VIDEO, Track, track_at
from lazyclip.errors import FrameIndexError, VideoNotFoundError


@dataclass(eq=False)
class _IndexedSegment(Video):
    episode_starts: Ints = field(kw_only=True)

    def version(self) -> Hashable:
        return None  # The file grows, but a frame in it never changes.


class SegmentTable:
    """A segment's index, as far as it was written when it was read."""

    def __init__(self, path: str) -> None:
        self.codec, self.picture, entries = segment_index.read(path)
        self.path, self.source = path, open_source(path + VIDEO)
        self.entries, self.lanes = segment_index.by_lane(entries)
        self.for_native_loop = os.fsencode(self.source.path or ""), self.entries
        # Equal for the segments whose frames can be read together without a plan.
        is_direct = self.source.path and self.codec.extradata == delta.FORMAT_3
        self.direct_coding = repr((self.codec, self.picture)) if is_direct else None


_tables = per_process(lambda: Lru[SegmentTable](128 << 20), inherited=True)
_segments = per_process(lambda: Lru[_IndexedSegment](128 << 20), inherited=True)


def open_recording(address: Address) -> Recording:
    """Rows of one track that differ only in where their next frame is share a source."""
    common = track_at(address).address()
    source: Any = catalog.opened().get(common) or Recording(common)
    catalog.keep_open(common, source)
    return source


class _SegmentFiles:
    """Those of a track, and of the tracks that share them."""

    def __init__(self, track: Track) -> None:
        self._track, self._token = track, object()
        self._loaded: dict[int, str] = {}  # The path of each segment that was cached.
        self._sweep_at = 2
        self.lane_tokens: list[object] = []

    def table(self, number: int, lane: int, at_least: int) -> SegmentTable:
        """It is read again if fewer than `at_least` of the lane's frames are known."""
        table = _tables().get((self._token, number))
        if table is None or table.lanes[lane + 1] - table.lanes[lane] < at_least:
            table = self._read(number)
            _tables().put((self._token, number), table, 2048 + table.entries.nbytes)
            self._loaded[number] = table.path
            if len(self._loaded) >= self._sweep_at:
                self._forget_pruned()
        return table

    def _read(self, number: int) -> SegmentTable:
        for folder in paths.candidates(self._track.folder):
            folder_lock.enter(folder)
            with contextlib.suppress(VideoNotFoundError):
                return SegmentTable(self._track._replace(folder=folder).path(number))
        raise VideoNotFoundError(
            f"{self._track.path(number)}{INDEX} does not exist. Either the segment was pruned, "
            "as no row or checkpoint of its buffer needed it, or the folder has moved: then "
            "call lazyclip.relocate(old_prefix, new_prefix)."
        )

    def _forget_pruned(self) -> None:
        for number, path in self._loaded.copy().items():
            if not os.path.exists(path + INDEX):
                _tables().discard((self._token, number))
                for token in self.lane_tokens:
                    _segments().discard((token, number))
                self._loaded.pop(number, None)
        self._sweep_at = len(self._loaded) * 3 // 2 + 1


class Recording(FrameSource):
    def __init__(self, address: Address) -> None:
        self._track = track = track_at(address)
        self.segment_frames, self.lane = track.segment_frames, track.lane
        self._token, self._known = object(), 0
        self._files: _SegmentFiles
        if track.lane:
            self._files = open_recording(track.in_lane(0).address())._files
        else:
            self._files = _SegmentFiles(track)
        self._files.lane_tokens.append(self._token)

    @property
    def name(self) -> str:
        return self._track.path(0).rpartition("-")[0] + f"-*{VIDEO}"

    @property
    def nbytes(self) -> int:
        return 4096  # The indexes of segments have a cache of their own.

    def table(self, number: int, at_least: int) -> SegmentTable:
        return self._files.table(number, self.lane, at_least)

    def _segment(self, number: int, at_least: int) -> _IndexedSegment:
        """This lane of a segment, read again if fewer than `at_least` of its frames are known."""
        known = _segments().get((self._token, number))
        if known is not None and len(known.index) >= at_least:
            return known
        table = self.table(number, at_least)
        entries = table.entries[table.lanes[self.lane] : table.lanes[self.lane + 1]]
        index, starts = segment_index.index_of(table.codec, table.picture, entries, self._track.fps)
        segment = _IndexedSegment(table.source, index, stream=self.lane, episode_starts=starts)
        _segments().put((self._token, number), segment, 2048 + 20 * len(index))
        if len(index):
            self._known = max(self._known, number * self.segment_frames + len(index))
        return segment

    def _holding(self, frame: int) -> _IndexedSegment:
        number, place = divmod(frame, self._track.segment_frames)
        segment = self._segment(number, place + 1)
        if place >= len(segment.index):
            raise FrameIndexError(
                f"{segment.name} has {len(segment.index)} frames in its index, so its frame "
                f"{place} is out of range. If the reference was not altered, the index was cut "
                "short or damaged, as by a power failure or an unfinished copy. Restore it."
            )
        return segment

    def length(self, at_least: int = 0) -> int:
        if at_least > self._known:
            self._holding(at_least - 1)
        return max(self._known, at_least)

    def resolve(self, frames: Ints) -> Ints:
        if frames.min(initial=0) < 0:
            raise FrameIndexError(
                f"{self.name} may still grow, so frames can't be counted from its end. "
                "Use the frame_index that the recorder gave."
            )
        return super().resolve(frames)

    def _by_segment(self, frames: Ints) -> Iterator[slice]:
        numbers = frames // self._track.segment_frames
        cuts = (numbers[1:] != numbers[:-1]).nonzero()[0] + 1
        edges = [0, *cuts.tolist(), len(frames)]
        return map(slice, edges, edges[1:])

    def split(self, frames: Ints) -> list[tuple[Video, Ints]]:
        places = frames % self._track.segment_frames
        return [
            (self._holding(int(frames[part.stop - 1])), places[part])
            for part in self._by_segment(frames)
        ]

    def seconds(self, frames: Ints) -> NDArray[np.float64]:
        return frames.astype(np.float64) / self._track.fps

    def episode_stops(self, frames: Ints) -> Ints:
        """The next episode's first frame, or the count of frames recorded so far."""
        full = self._track.segment_frames
        order = np.argsort(frames)
        ordered, stops, stop = frames[order], np.empty_like(frames), -1
        for part in self._by_segment(ordered):
            number, last = int(ordered[part.start]) // full, int(ordered[part.stop - 1])
            if last >= stop:
                stop = self._stop_after(last)
            starts = self._holding(last).episode_starts
            ends = np.append(starts + number * full, stop)
            stops[order[part]] = ends[ends[:-1].searchsorted(ordered[part], "right")]
        return stops

    def _stop_after(self, frame: int) -> int:
        full = self._track.segment_frames
        number, segment, fresh = frame // full, self._holding(frame), False
        while True:
            later = segment.episode_starts[segment.episode_starts > frame - number * full]
            if len(later):
                return number * full + int(later[0])
            if len(segment.index) == full:
                number, fresh = number + 1, False
                try:
                    segment = self._segment(number, 0)
                except (VideoNotFoundError, segment_index.Unwritten):
                    return number * full
            elif fresh:
                return number * full + len(segment.index)
            else:
                try:
                    segment, fresh = self._segment(number, full), True
                except VideoNotFoundError:  # Pruned since it was read, so no row's window has it.
                    fresh = True
