"""Writes batches of steps to streams: all of a batch, or none of it."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import NestedKey

from lazyclip._codec.encoder import Coding
from lazyclip._reference import rows as _rows
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.threads import run_all
from lazyclip._sources.track import Next, Track, label_of
from lazyclip.errors import VideoAccessError
from lazyclip.recording import streams
from lazyclip.recording.cameras import Cameras
from lazyclip.recording.formats import Format
from lazyclip.recording.leases import LeaseHolder
from lazyclip.recording.segments import TrackWriter
from lazyclip.recording.steps import Steps

# Below this many bytes, a batch is encoded before a second thread would have started.
_WORTH_THREADS = 1 << 20
_TRACK_IDS = 1 << 24
# With more streams than this, a video encoder stays open only once so many batches in a row have
# carried its stream on, which rows in no order seldom do by chance.
_FEW_STREAMS, _BATCHES_IN_ORDER = 4, 5

# By the number of a stream: a track for each camera.
Tracks = dict[int, list[TrackWriter]]
# For each track: the frames to append, the numbers of those that begin an episode, and whether to
# free the encoder afterwards.
Work = dict[TrackWriter, tuple[list[bytes], set[int], bool]]
Fields = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Options:
    folder: str
    coding: Coding
    segment_frames: int
    max_streams: int
    num_threads: int | None
    reach: int  # How many frames on either side of a step are kept with it.


class Written(NamedTuple):
    references: list[dict[NestedKey, Fields]]  # For each part of the batch.
    splits: set[str]  # The causes, if episodes in progress were split.
    # To call if the rows were not stored after all, so that no later row takes them for history.
    disown: Callable[[], None]


class Writer:
    """Belongs to one process. Its threads take turns."""

    def __init__(self, options: Options, holder: LeaseHolder) -> None:
        self.options, self.holder = options, holder
        self._lock = threading.Lock()
        self._streams = streams.Streams({})
        self._tracks: Tracks = {}
        self._numbers, self._track_numbers = itertools.count(), itertools.count()
        self._cameras = Cameras(options.folder, options.coding)
        self._formats: list[Format] = []
        self._loads = 0
        # Per thread and track: the first segment of the rows that may not be stored yet.
        self._unstored: dict[threading.Thread, dict[str, int]] = {}
        self._leased: dict[str, int] = {}

    def write(self, steps: Steps) -> Written:
        with self._lock:
            if steps.given.loads != self._loads:  # The buffer holds other rows now.
                self._cameras = Cameras(self.options.folder, self.options.coding)
                self._formats, self._loads = [], steps.given.loads
            formats = self._cameras.formats(steps)
            if formats != self._formats:
                for stream in list(self._tracks):
                    self._close(stream)
                self._formats = formats
            most = self.options.max_streams
            plan = streams.Plan(self._streams, steps, formats, self._numbers, most)
            tracks = {n: self._tracks.get(n) or self._new_tracks(formats) for n in plan.fed}
            try:
                self._store(plan, tracks)
            except OSError as error:
                raise self._explain(error) from error
            self._cameras.settle()
        disown = functools.partial(self._end_episodes, tracks)
        return Written(_references(steps, plan, tracks), plan.splits, disown)

    def _end_episodes(self, numbers: Iterable[int]) -> None:
        with self._lock:
            for number in self._streams.by_number.keys() & numbers:
                self._streams.by_number[number].forget()

    def _new_tracks(self, formats: list[Format]) -> list[TrackWriter]:
        options, holder, made = self.options, self.holder, []
        for form in formats:
            name = f"{holder.id}{next(self._track_numbers) % _TRACK_IDS:06x}"
            names = options.folder, label_of(form.key), holder.run, name
            timing = options.segment_frames, options.coding.fps
            track = Track(*names, *timing, form.layout, form.has_next, form.margin)
            made.append(TrackWriter(track, form.picture, form.packed, form.coding))
        return made

    def _store(self, plan: streams.Plan, tracks: Tracks) -> None:
        work: Work = {}
        many = len(plan.after.by_number) > _FEW_STREAMS
        for number, stream in plan.fed.items():
            rests = many and stream.batches_in_order < _BATCHES_IN_ORDER
            for writer, line in zip(tracks[number], stream.timelines, strict=True):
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
            self._streams = plan.after
            self._tracks |= tracks
        except BaseException:
            # Readers may have seen some of these frames, so their numbers can't be used again.
            self._abandon(tracks)
            raise

    def _abandon(self, numbers: Iterable[int]) -> None:
        for stream in numbers:
            self._streams.by_number.pop(stream, None)
            self._tracks.pop(stream, None)

    def _first_needed(self, writer: TrackWriter) -> int:
        first = writer.length - 1 - self.options.reach - 2 * writer.track.margin
        return max(first, 0) // self.options.segment_frames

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
        remedy = "Free some space, or call prune_with(buffer)" if full else "Check the folder"
        if error.errno == errno.ENOENT:
            remedy = "The folder or a file in it was deleted or moved, so earlier rows may have "
            remedy += "lost their frames. Restore it or empty the buffer"
        explained = VideoAccessError(
            f"Recording to {self.options.folder} failed: {error.strerror or error}. No row of "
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
        self._streams.by_number.pop(stream, None)
        for writer in self._tracks.pop(stream):
            writer.finish()

    def close(self) -> None:
        with self._lock:
            for stream in list(self._tracks):
                self._close(stream)


def _earliest(*leased: dict[str, int]) -> dict[str, int]:
    return dict(sorted((pair for held in leased for pair in held.items()), reverse=True))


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


def _references(steps: Steps, plan: streams.Plan, tracks: Tracks) -> list[dict[NestedKey, Fields]]:
    found: list[dict[NestedKey, Fields]] = []
    for key in steps.keys:
        places: dict[tuple[int, int, Next], int] = {}
        rows = [
            (places.setdefault((stream, number, following), len(places)), frame, *episode)
            for number, camera in enumerate(steps.cameras)
            if camera.key == key
            for stream, frame, episode, following in plan.placements[number]
        ]
        addresses = [tracks[stream][number].address(at) for stream, number, at in places]
        parts = steps.as_given(key, rows)
        found = found or [{} for _ in parts]
        for part, columns in zip(found, parts, strict=True):
            which, frames = columns[0, ...], columns[1, ...]
            part[key] = _rows.build(addresses, which, frames, columns[2], columns[3])
    return found
