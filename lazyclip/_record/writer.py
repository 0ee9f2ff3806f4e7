"""Writes batches of steps to streams: all of a batch, or none of it."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from lazyclip._codec.encoder import Coding
from lazyclip._observations.batch import IncomingBatch, Key, WriteContext
from lazyclip._observations.cameras import Cameras
from lazyclip._observations.episodes import EpisodeFinder
from lazyclip._observations.formats import Format
from lazyclip._observations.placement import BatchPlacement
from lazyclip._pruning.leases import LeaseHolder
from lazyclip._record.segments import TrackWriter
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.threads import run_all
from lazyclip._sources.address import Address
from lazyclip._sources.track import Next, Track, label_of
from lazyclip.errors import VideoAccessError

# Below this many bytes, a batch is encoded before a second thread would have started.
_WORTH_THREADS = 1 << 20
_TRACK_IDS = 1 << 24
# With more streams than this, a video encoder stays open only once so many batches in a row have
# carried its stream on, which rows in no order seldom do by chance.
_FEW_STREAMS, _BATCHES_IN_ORDER = 4, 5

# Frames kept on either side of a step and its next, whatever `offsets` is, for other readers.
LEAST_REACH = 16 + 1
LONGEST_SEGMENT, SHORTEST_SEGMENT = 1024, 16
# The tracks of a pruned buffer are cut into about this many segments.
SEGMENTS_PER_BUFFER = 8

# By the number of a stream: a track for each camera.
Tracks = dict[int, list[TrackWriter]]
# For each track: the frames to append, the numbers of those that begin an episode, and whether to
# free the encoder afterwards.
Work = dict[TrackWriter, tuple[list[bytes], set[int], bool]]
# Addresses, and `[4, agents, rows]`: the place among those, the frame, and its episode.
Recorded = tuple[list[Address], np.ndarray]


class RecorderOptions(NamedTuple):
    folder: str | None  # None for one that belongs to the buffer.
    coding: Coding
    segment_frames: int | None  # None to suit the buffer.
    max_streams: int
    num_threads: int | None
    reach: int  # How many frames on either side of a step are kept with it.


class Written(NamedTuple):
    references: dict[Key, Recorded]
    splits: set[str]  # The causes, if episodes in progress were split.
    # To call if the rows were not stored after all, so that no later row takes them for history.
    disown: Callable[[], None]


class Writer:
    """Belongs to one process. Its threads take turns."""

    def __init__(self, options: RecorderOptions, holder: LeaseHolder) -> None:
        self.options, self.holder, self.folder = options, holder, holder.folder
        self._lock = threading.Lock()
        self._episodes = EpisodeFinder()
        self._tracks: Tracks = {}
        self._track_numbers = itertools.count()
        self._cameras = Cameras(self.folder, options.coding)
        self._formats: list[Format] = []
        # Per thread and track: the first segment of the rows that may not be stored yet.
        self._unstored: dict[threading.Thread, dict[str, int]] = {}
        self._leased: dict[str, int] = {}

    def append(self, batch: IncomingBatch, given: WriteContext) -> Written:
        with self._lock:
            formats = self._cameras.formats(batch, given)
            if formats != self._formats:
                for stream in list(self._tracks):
                    self._close(stream)
                self._formats = formats
            most = max(self.options.max_streams, 2 * (len(batch.flags.starts) - 1) - 1)
            plan = BatchPlacement(batch, formats, given)
            splits = self._episodes.find(batch.flags, plan, most, bool(given.history))
            length = self._segment_frames(given.capacity, len(self._episodes.slots))
            tracks = {n: self._tracks.get(n) or self._new_tracks(formats, length) for n in plan.fed}
            try:
                self._store(plan, tracks)
            except OSError as error:
                raise self._explain(error) from error
            self._cameras.settle()
        disown = functools.partial(self._end_episodes, tracks)
        return Written(_references(batch, plan, tracks), splits | plan.splits, disown)

    def _end_episodes(self, numbers: Iterable[int]) -> None:
        with self._lock:
            for number in numbers:
                self._episodes.end(number)

    def _segment_frames(self, capacity: int | None, streams: int) -> int:
        """Pruning deletes whole segments, so each must be a small part of its stream's rows."""
        if self.options.segment_frames is not None:
            return self.options.segment_frames
        if capacity is None or not self.holder.lease.prunes:
            return LONGEST_SEGMENT
        share = capacity // (SEGMENTS_PER_BUFFER * streams)
        return min(max(share, SHORTEST_SEGMENT), LONGEST_SEGMENT)

    def _new_id(self) -> str:
        return f"{self.holder.id}{next(self._track_numbers) % _TRACK_IDS:06x}"

    def own_track(self, like: Track) -> Track:
        """A new track of this run, for a copy of another's frames."""
        return like._replace(folder=self.folder, run=self.holder.run, id=self._new_id())

    def _new_tracks(self, formats: list[Format], segment_frames: int) -> list[TrackWriter]:
        made = []
        for form in formats:
            names = self.folder, label_of(form.key), self.holder.run, self._new_id()
            timing = segment_frames, self.options.coding.fps
            track = Track(*names, *timing, form.layout, form.has_next, form.margin)
            made.append(TrackWriter(track, form.picture, form.packed, form.coding))
        return made

    def _store(self, plan: BatchPlacement, tracks: Tracks) -> None:
        work: Work = {}
        many = len(self._episodes.slots) > _FEW_STREAMS
        for number, stream in plan.fed.items():
            rests = many and stream.batches_in_order < _BATCHES_IN_ORDER
            for writer, line in zip(tracks[number], stream.contents, strict=True):
                work[writer], line.appended = (line.appended, line.starts, rests), []
        firsts = {writer.track.id: self._first_needed(writer) for writer in work}
        self._unstored[threading.current_thread()] = firsts
        if not firsts.items() <= self._leased.items():
            self._renew_lease()
        size = sum(len(frames) * len(frames[0]) for frames, *_ in work.values() if frames)
        try:
            _stage(work, self.options.num_threads if size >= _WORTH_THREADS else 1)
        except BaseException:
            stuck = {writer for writer in work if not writer.abort()}
            self._abandon(stream for stream in tracks if not stuck.isdisjoint(tracks[stream]))
            raise
        try:
            for writer in work:
                writer.commit()
            self._episodes.commit()
            self._tracks |= tracks
        except BaseException:
            # Readers may have seen some of these frames, so their numbers can't be used again.
            self._abandon(tracks)
            raise

    def _abandon(self, numbers: Iterable[int]) -> None:
        for stream in numbers:
            self._episodes.end(stream, remove=True)
            self._tracks.pop(stream, None)

    def _first_needed(self, writer: TrackWriter) -> int:
        first = writer.length - 1 - self.options.reach - 2 * writer.track.margin
        return max(first, 0) // writer.track.segment_frames

    def _renew_lease(self) -> None:
        """Keep pruning away from open segments, and from rows on their way to the storage."""
        writers = itertools.chain.from_iterable(self._tracks.values())
        held = {writer.track.id: self._first_needed(writer) for writer in writers}
        self._unstored = {thread: t for thread, t in self._unstored.items() if thread.is_alive()}
        held, self._leased = _earliest(held, *self._unstored.values()), {}
        self.holder.update(tracks=held)
        self._leased = held

    def _explain(self, error: OSError) -> VideoAccessError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space" if full else "Check the folder"
        if full:
            pruned = self.holder.lease.prunes
            remedy += ", or name a larger folder" if pruned else ", or call prune_with(buffer)"
        if error.errno == errno.ENOENT:
            remedy = "The folder or a file in it was deleted or moved, so earlier rows may have "
            remedy += "lost their frames. Restore it or empty the buffer"
        explained = VideoAccessError(
            f"Recording to {self.folder} failed: {error.strerror or error}. No row of "
            f"this batch was stored. {remedy}, then add it again."
        )
        explained.errno = error.errno
        return explained

    def rows_stored(self) -> None:
        """Note that the calling thread has no rows on their way to the storage."""
        with self._lock, contextlib.suppress(OSError):
            self._unstored.pop(threading.current_thread(), None)
            self._renew_lease()

    def close_unused(self, live_tracks: Collection[str]) -> bool:
        """Close the streams that no row points into, and say whether there were any."""
        with self._lock:
            used = set(live_tracks).union(*self._unstored.values())
            idle = [n for n, ws in self._tracks.items() if used.isdisjoint(w.track.id for w in ws)]
            for stream in idle:
                self._close(stream)
            with contextlib.suppress(OSError):
                self._renew_lease()
        return bool(idle)

    def _close(self, stream: int) -> None:
        self._episodes.end(stream, remove=True)
        for writer in self._tracks.pop(stream):
            writer.finish()

    def close(self) -> None:
        with self._lock:
            for stream in list(self._tracks):
                self._close(stream)

    def start_afresh(self) -> None:
        """The storage holds other rows now, which may be of another kind."""
        self.close()
        with self._lock:
            self._cameras, self._formats = Cameras(self.folder, self.options.coding), []
            self._episodes = EpisodeFinder()


def _earliest(*leased: dict[str, int]) -> dict[str, int]:
    earliest: dict[str, int] = {}
    for held in leased:
        for track, segment in held.items():
            earliest[track] = min(segment, earliest.get(track, segment))
    return earliest


def _stage(work: Work, threads: int | None) -> None:
    """No thread is still writing when an error or Ctrl-C comes out of this."""
    if threads == 1:
        with no_fork():
            for writer, job in work.items():
                writer.stage(*job)
        return
    locks = {writer: threading.RLock() for writer in work}

    def stage(writer: TrackWriter) -> None:
        if locks[writer].acquire(blocking=False):
            try:
                with no_fork():
                    writer.stage(*work[writer])
            finally:
                locks[writer].release()

    try:
        run_all(stage, list(work), threads)
    finally:
        for lock in locks.values():
            lock.acquire()


def _references(batch: IncomingBatch, plan: BatchPlacement, tracks: Tracks) -> dict[Key, Recorded]:
    found = {}
    for key in dict.fromkeys(camera.key for camera in batch.cameras):
        places: dict[tuple[int, int, Next], int] = {}
        rows = []
        for number, camera in enumerate(batch.cameras):
            for slot, frame, episode, following in plan.placements[number] * (camera.key == key):
                place = places.setdefault((slot, number, following), len(places))
                rows.append((place, frame, *episode))
        addresses = [tracks[slot][number].address(at) for slot, number, at in places]
        found[key] = addresses, np.array(rows, np.int64).T.reshape(4, -1, len(batch.flags.ends))
    return found
