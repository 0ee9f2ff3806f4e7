"""Writes batches of steps to streams: all of a batch, or none of it."""

from __future__ import annotations

import contextlib
import errno
import itertools
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tensordict import NestedKey

from lazyclip._codec.encoder import Coding
from lazyclip._reference import rows as _rows
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.threads import run_all
from lazyclip._sources.track import Segment, Track, label_of
from lazyclip.errors import UsageError, VideoAccessError
from lazyclip.recording import streams
from lazyclip.recording.leases import LeaseHolder
from lazyclip.recording.segments import TrackWriter
from lazyclip.recording.steps import Format, Steps

# Below this many pixels, a batch is encoded before a second thread would have started.
_WORTH_THREADS = 1 << 20
_TRACK_IDS = 1 << 24

# By the number of a stream: a track for each camera.
Tracks = dict[int, list[TrackWriter]]
# For each track, the frames to append and the numbers of those that begin an episode.
Work = dict[TrackWriter, tuple[list[np.ndarray], set[int]]]


@dataclass(frozen=True)
class Options:
    folder: str
    coding: Coding
    segment_frames: int
    max_streams: int
    num_threads: int | None
    reach: int  # How many frames on either side of a step are kept with it.


class Written(NamedTuple):
    references: dict[NestedKey, dict[str, torch.Tensor]]
    splits: list[str]  # The causes, if episodes in progress were split.


class Writer:
    """Belongs to one process. Its threads take turns."""

    def __init__(self, options: Options, holder: LeaseHolder) -> None:
        self.options, self.holder = options, holder
        self._lock = threading.Lock()
        self._streams: dict[int, streams.Stream] = {}
        self._tracks: Tracks = {}
        self._numbers, self._track_numbers = itertools.count(), itertools.count()
        self._formats: list[Format] | None = None
        # Per thread and track: the first segment of the rows that may not be stored yet.
        self._unstored: dict[threading.Thread, dict[str, int]] = {}
        self._arriving: dict[threading.Thread, dict[str, int]] = {}

    def write(self, steps: Steps) -> Written:
        formats = [camera.format for camera in steps.cameras]
        stretches, jumps = steps.stretches()
        with self._lock:
            if self._formats is not None and self._formats != formats:
                before, now = ("; ".join(map(str, kinds)) for kinds in (self._formats, formats))
                raise UsageError(
                    f"{self.options.folder} is recording {before}, but this batch has {now}. "
                    "One sample could not hold both. Convert the data, or give it a buffer and a "
                    "recorder of its own."
                )
            most = self.options.max_streams
            plan = streams.plan(self._streams, steps, stretches, self._numbers, most)
            tracks = {
                stream: self._tracks.get(stream) or self._new_tracks(formats)
                for stream in dict.fromkeys(placement.stream for placement in plan.placements)
            }
            try:
                self._store(steps, plan, tracks)
            except OSError as error:
                raise self._explain(error) from error
            self._formats = formats
        splits = ["A step's next frame is not the frame of the step after it"] * jumps
        splits += ["More episodes are in progress than max_streams"] * plan.cut_short
        return Written(_references(steps, plan, tracks), splits)

    def _new_tracks(self, formats: list[Format]) -> list[TrackWriter]:
        options, holder, made = self.options, self.holder, []
        for key, picture, layout, has_next in formats:
            name = f"{holder.id}{next(self._track_numbers) % _TRACK_IDS:06x}"
            timing = options.segment_frames, options.coding.fps
            track = Track(
                options.folder, label_of(key), holder.run, name, *timing, layout, has_next
            )
            made.append(TrackWriter(track, picture, options.coding))
        return made

    def _store(self, steps: Steps, plan: streams.StreamPlan, tracks: Tracks) -> None:
        work = _frames_per_track(steps, plan, tracks)
        self._unstored[threading.current_thread()] = {
            writer.track.id: self._first_needed(writer) for writer in work
        }
        self._renew_lease()
        big = sum(camera.frames.size for camera in steps.cameras) >= _WORTH_THREADS
        try:
            _stage(work, self.options.num_threads if big else 1)
        except BaseException:
            stuck = {writer for writer in work if not writer.abort()}
            self._abandon(stream for stream in tracks if not stuck.isdisjoint(tracks[stream]))
            raise
        try:
            for writer in work:
                writer.commit()
            self._streams = plan.streams
            self._tracks |= tracks
        except BaseException:
            # Readers may have seen some of these frames, so their numbers can't be used again.
            self._abandon(tracks)
            raise

    def _abandon(self, numbers: Iterable[int]) -> None:
        for stream in numbers:
            self._streams.pop(stream, None)
            self._tracks.pop(stream, None)

    def _first_needed(self, writer: TrackWriter) -> int:
        return max(writer.length - 1 - self.options.reach, 0) // self.options.segment_frames

    def _renew_lease(self) -> None:
        """Keep pruning away from open segments, and from rows on their way to the storage."""
        writers = itertools.chain.from_iterable(self._tracks.values())
        held = {writer.track.id: self._first_needed(writer) for writer in writers}
        self._unstored = {thread: t for thread, t in self._unstored.items() if thread.is_alive()}
        self.holder.update(
            tracks=_earliest(held, *self._unstored.values(), *self._arriving.values())
        )

    def _explain(self, error: OSError) -> VideoAccessError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or call prune_with(buffer)" if full else "Check the folder"
        explained = VideoAccessError(
            f"Recording to {self.options.folder} failed: {error.strerror or error}. No row of "
            f"this batch was stored, and earlier rows are intact. {remedy}, then add it again."
        )
        explained.errno = error.errno
        return explained

    @contextlib.contextmanager
    def rows_under_way(self, segments: Collection[Segment]) -> Iterator[None]:
        """Lease what rows recorded earlier need, until the calling thread has stored them.

        The thread may prune or write inside the block, which otherwise ends that lease.
        """
        thread, firsts = threading.current_thread(), dict(sorted(segments, reverse=True))
        with self._lock, contextlib.suppress(OSError):
            self._unstored.pop(thread, None)
            self._arriving[thread] = firsts
            self._renew_lease()
        try:
            yield
        finally:
            with self._lock:
                del self._arriving[thread]
                self._unstored[thread] = _earliest(firsts, self._unstored.get(thread, {}))

    def rows_stored(self) -> None:
        """Note that the calling thread has no rows on their way to the storage."""
        with self._lock, contextlib.suppress(OSError):
            self._unstored.pop(threading.current_thread(), None)
            self._renew_lease()

    def close_unused(self, live_tracks: Collection[str]) -> bool:
        """Close the streams that no row points into, and say whether there were any."""
        with self._lock:
            used = set(live_tracks).union(*self._unstored.values(), *self._arriving.values())
            idle = [n for n, ws in self._tracks.items() if used.isdisjoint(w.track.id for w in ws)]
            for stream in idle:
                self._close(stream)
            with contextlib.suppress(OSError):
                self._renew_lease()
        return bool(idle)

    def _close(self, stream: int) -> None:
        self._streams.pop(stream, None)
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


def _frames_per_track(steps: Steps, plan: streams.StreamPlan, tracks: Tracks) -> Work:
    work: Work = {}
    for placement in plan.placements:
        row, start, stop, *_ = placement.stretch
        for camera, writer in zip(steps.cameras, tracks[placement.stream], strict=True):
            frames, starts = work.setdefault(writer, ([], set()))
            episode_start, first, _ = placement.frames(camera.next is not None)
            starts.add(episode_start)
            if camera.next is None:
                frames.extend(camera.frames[row, start:stop])
                continue
            if first == episode_start:  # Otherwise it was written as the step before's next.
                frames.append(camera.frames[row, start])
            frames.extend(camera.next[row, start:stop])
    return work


def _references(
    steps: Steps, plan: streams.StreamPlan, tracks: Tracks
) -> dict[NestedKey, dict[str, torch.Tensor]]:
    places = {stream: place for place, stream in enumerate(tracks)}
    found = {}
    for position, camera in enumerate(steps.cameras):
        which, frames, starts, stops = columns = np.empty((4, *steps.shape), np.int64)
        for placement in plan.placements:
            stretch = placement.stretch
            mine = stretch.row, slice(stretch.start, stretch.stop)
            starts[mine], first, stop = placement.frames(camera.next is not None)
            which[mine] = places[placement.stream]
            stops[mine] = stop if stretch.ends else _rows.OPEN_END
            frames[mine] = np.arange(first, first + stretch.stop - stretch.start)
        addresses = [writers[position].address for writers in tracks.values()]
        which, frames, starts, stops = map(steps.as_given, columns)
        found[camera.format.key] = _rows.build(addresses, which, frames, starts, stops)
    return found
