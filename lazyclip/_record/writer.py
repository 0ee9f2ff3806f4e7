"""Writes batches of steps to tracks: all of a batch, or none of it."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from lazyclip._codec import delta
from lazyclip._codec.encoder import Coding
from lazyclip._frames.heap import ID, FrameHeap, new_heap
from lazyclip._observations.batch import IncomingBatch, Key, WriteContext
from lazyclip._observations.cameras import Cameras
from lazyclip._observations.episodes import EpisodeFinder, StepFlags
from lazyclip._observations.formats import Format
from lazyclip._observations.placement import BatchPlacement
from lazyclip._pruning.leases import LeaseHolder
from lazyclip._record.groups import Lane, TrackGroup
from lazyclip._record.segments import NewFrame, TrackWriter
from lazyclip._reference.rows import OPEN_END
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.threads import run_all
from lazyclip._sources.track import MOST_LANES, Track, label_of
from lazyclip.errors import VideoAccessError

# Below this many bytes, a batch is encoded before a second thread would have started.
_WORTH_THREADS = 1 << 20
_TRACK_IDS = 1 << 24
_SPARE_BYTES = 1 << 20  # Of frames that are no longer needed, and are not worth a sweep yet.
# With more slots than this, a video encoder stays open only once so many batches in a row have
# carried its slot on, which rows in no order seldom do by chance.
_FEW_SLOTS, _BATCHES_IN_ORDER = 4, 5
# Without `max_streams`, there is room for twice the episodes that a batch shows. Beyond that,
# episodes that may never go on are remembered up to these limits.
_FEWEST_SLOTS, _MOST_SLOTS, _BYTES_OF_SLOTS = 256, 1 << 14, 256 << 20

_LAGGING = "Environments that never reset have advanced at very different rates"

# Frames kept on either side of a step and its next, whatever `offsets` is, for other readers.
LEAST_REACH = 16 + 1
LONGEST_SEGMENT, SHORTEST_SEGMENT = 1024, 16
# The tracks of a pruned buffer are cut into about this many segments.
SEGMENTS_PER_BUFFER = 8

# For each track: the frames to append, and whether to free its encoder afterwards.
Work = dict[TrackWriter, tuple[list[NewFrame], bool]]
# For each row of each agent: the address, and the frame with its episode's start and stop.
Recorded = tuple[list[bytes], list[tuple[int, int, int]]]


class RecorderOptions(NamedTuple):
    folder: str | None  # None for one that belongs to the buffer.
    coding: Coding
    segment_frames: int | None  # None to suit the buffer.
    max_streams: int | None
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
        self._lanes: dict[int, Lane] = {}  # By the number of their slot.
        self._tracks_made = 0
        self._cameras = Cameras(self.folder, options.coding)
        self._formats: list[Format] = []
        self._heaps: list[FrameHeap] = []  # For each camera, the latest frames of its episodes.
        self._sweep_at = 0
        self._all_delta = False
        # Per thread and track: the first segment of the rows that may not be stored yet.
        self._unstored: dict[threading.Thread, dict[str, int]] = {}
        self._leased: dict[str, int] = {}

    def append(self, batch: IncomingBatch, given: WriteContext) -> Written:
        with self._lock:
            formats = self._cameras.formats(batch, given)
            if formats != self._formats:
                self._begin(formats)
            plan = BatchPlacement(batch, formats, self._heaps, given)
            most = self._most_slots(batch.flags)
            splits = self._episodes.find(batch.flags, plan, most, bool(given.history))
            lanes = self._lanes_for(plan, given.capacity)
            try:
                groups = self._store(plan, lanes)
            except OSError as error:
                raise self._explain(error) from error
            self._cameras.settle()
            if self._close_laggards(groups, given.capacity):
                splits.add(_LAGGING)
            self._sweep()
        disown = functools.partial(self._end_episodes, lanes)
        return Written(_references(batch, plan, lanes), splits | plan.splits, disown)

    def _begin(self, formats: list[Format]) -> None:
        self._close(list(self._lanes))
        self._formats = []  # Until all of this is done.
        dtypes = [np.dtype(form.picture.dtype) for form in formats]
        self._heaps = [
            new_heap(form.frame_bytes, dtype, compresses=False)
            for form, dtype in zip(formats, dtypes, strict=True)
        ]
        self._all_delta = all(form.coding.codec == delta.NAME for form in formats)
        self._formats, self._sweep_at = formats, 0

    def _most_slots(self, flags: StepFlags) -> int:
        sequences = len(flags.starts) - 1
        if self.options.max_streams is not None:
            return max(self.options.max_streams, 2 * sequences * (sequences > 1))
        most = max(_FEWEST_SLOTS, 2 * sequences, 2 * len(set(flags.trajectories or ())))
        if len(self._episodes.slots) + len(flags.ends) < most or not self._all_delta:
            return most
        slot_bytes = sum(form.frame_bytes * (form.layout.depth + 1) for form in self._formats)
        affordable = min(_BYTES_OF_SLOTS // slot_bytes, _MOST_SLOTS)
        if flags.flat and not flags.trajectories:  # Each row may be from another environment.
            return max(most, min(2 * len(flags.ends), affordable))
        return max(most, affordable) if flags.trajectories else most

    def _end_episodes(self, numbers: Iterable[int]) -> None:
        with self._lock:
            for number in numbers:
                self._episodes.end(number)

    def _segment_frames(self, capacity: int | None) -> int:
        """Pruning deletes whole segments, so each must be a small part of its lanes' rows."""
        if self.options.segment_frames is not None:
            return self.options.segment_frames
        if capacity is None or not self.holder.lease.prunes:
            return LONGEST_SEGMENT
        share = capacity // (SEGMENTS_PER_BUFFER * len(self._episodes.slots))
        return min(max(share, SHORTEST_SEGMENT), LONGEST_SEGMENT)

    def _new_id(self, lanes: int) -> str:
        """The first of so many consecutive ones."""
        first = self._tracks_made if self._tracks_made + lanes <= _TRACK_IDS else 0
        self._tracks_made = first + lanes
        return f"{self.holder.id}{first:06x}"

    def own_track(self, like: Track, lanes: int = 1) -> Track:
        """A new track of this run, for a copy of another's frames, with room for `lanes`."""
        with self._lock:
            new_id = self._new_id(lanes)
        return like._replace(folder=self.folder, run=self.holder.run, id=new_id, lane=0)

    def _new_group(self, capacity: int | None) -> TrackGroup:
        # Rows that are sent to a buffer arrive in order only within each track.
        shares = self._all_delta and self.holder.lease.in_buffer
        width, writers = MOST_LANES if shares else 1, []
        for form, heap in zip(self._formats, self._heaps, strict=True):
            names = self.folder, label_of(form.key), self.holder.run, self._new_id(width)
            timing = self._segment_frames(capacity), self.options.coding.fps
            track = Track(*names, *timing, form.layout, form.has_next, form.margin)
            writers.append(TrackWriter(track, form, heap))
        return TrackGroup(writers, width)

    def _lanes_for(self, plan: BatchPlacement, capacity: int | None) -> dict[int, Lane]:
        """A new slot shares files only with those that come in the same batch."""
        lanes = {number: self._lanes[number] for number in plan.fed if number in self._lanes}
        if len(lanes) < len(plan.fed):
            groups = list(dict.fromkeys(lane.group for lane in lanes.values() if lane.group.room))
            for number in sorted(plan.fed.keys() - lanes.keys()):
                if not groups:
                    groups.append(self._new_group(capacity))
                lanes[number] = groups[-1].new_lane(plan.fed[number])
                if not groups[-1].room:
                    groups.pop()
        return lanes

    def _store(self, plan: BatchPlacement, lanes: dict[int, Lane]) -> list[TrackGroup]:
        groups = list(dict.fromkeys(lane.group for lane in lanes.values()))
        work = _work(lanes, rests=len(self._episodes.slots) > _FEW_SLOTS)
        firsts = self._unstored[threading.current_thread()] = self._first_needed(groups)
        if not firsts.items() <= self._leased.items():
            self._renew_lease()
        try:
            self._stage(work, len(plan.placements[0]))
        except BaseException:
            stuck = {writer for writer in work if not writer.abort()}
            self._abandon([group for group in groups if not stuck.isdisjoint(group.writers)])
            raise
        try:
            for writer in work:
                writer.commit()
            self._lanes |= lanes
            for number, lane in lanes.items():
                lane.group.lanes[number] = lane
            self._episodes.commit()
            self._close(self._episodes.retired, also=groups)
        except BaseException:
            # Readers may have seen some of these frames, so their numbers can't be used again.
            self._abandon(groups, lanes)
            raise
        return groups

    def _stage(self, work: Work, rows: int) -> None:
        if self._all_delta:  # It keeps the GIL, so threads gain nothing and a fork does no harm.
            for writer, job in work.items():
                writer.stage(*job)
        else:
            is_large = rows * sum(form.frame_bytes for form in self._formats) >= _WORTH_THREADS
            _stage_video(work, self.options.num_threads if is_large else 1)

    def _abandon(self, groups: list[TrackGroup], slots: Iterable[int] = ()) -> None:
        for number in {*slots, *(number for group in groups for number in group.lanes)}:
            self._episodes.end(number, remove=True)
            self._lanes.pop(number, None)

    def _close_laggards(self, groups: list[TrackGroup], capacity: int | None) -> bool:
        """A lane keeps all later segments of its group. Says whether an episode was split."""
        prunes, slots, splits = capacity is not None and self.holder.lease.prunes, [], False
        for group in filter(TrackGroup.has_drifted, groups):
            # A lane leaves its group as its episode ends, which may be never.
            most = max(2 * (capacity or 0) // len(group.lanes), LONGEST_SEGMENT)
            for lane in group.slowest():
                if not lane.slot.step or (prunes and group.spread > most):
                    slots.append(lane.slot.number)
                    splits |= lane.slot.step > 0
        if slots:
            self._close(slots)
        return splits

    def _sweep(self) -> None:
        """Free the frames that no later step can be compared with, or be a change of."""
        if sum(heap.frame_count() for heap in self._heaps) < self._sweep_at:
            return
        groups = {lane.group for lane in self._lanes.values()}
        for camera, heap in enumerate(self._heaps):
            known = (lane.slot.contents[camera].known.values() for lane in self._lanes.values())
            kept = [np.fromiter(itertools.chain.from_iterable(known), ID)]
            for group in groups:
                kept += group.writers[camera].keyframes()
            heap.keep_only(kept)
        spare = max(_SPARE_BYTES // max(form.frame_bytes for form in self._formats), 1)
        self._sweep_at = sum(heap.frame_count() for heap in self._heaps) * 3 // 2 + min(spare, 64)

    def _first_needed(self, groups: Iterable[TrackGroup]) -> dict[str, int]:
        firsts = {}
        for group in groups:
            for writer, oldest in zip(group.writers, group.oldest_row, strict=True):
                track = writer.track
                first = oldest + 1 - max(self.options.reach, track.layout.depth)
                firsts[track.id] = max(first, 0) // track.segment_frames
        return firsts

    def _renew_lease(self) -> None:
        """Keep pruning away from open segments, and from rows on their way to the storage."""
        held = self._first_needed({lane.group for lane in self._lanes.values()})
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
        """Close the lanes that no row points into, and say whether there were any."""
        with self._lock:
            used, arriving = set(live_tracks), set[str]().union(*self._unstored.values())
            idle = []
            for number, lane in self._lanes.items():
                awaited = lane.group.writers[0].track.id in arriving
                if not awaited and used.isdisjoint(lane.track_ids()):
                    idle.append(number)
            self._close(idle)
            with contextlib.suppress(OSError):
                self._renew_lease()
        return bool(idle)

    def _close(self, slots: list[int], also: Iterable[TrackGroup] = ()) -> None:
        """Close the slots' lanes. Their groups, and the others, finish what no lane will add to."""
        self._episodes.roll_back()
        groups = set(also)
        for number in slots:
            self._episodes.end(number, remove=True)
            lane = self._lanes.pop(number, None)
            if lane is not None:
                del lane.group.lanes[number]
                groups.add(lane.group)
        for group in groups:
            group.advance()

    def close(self) -> None:
        with self._lock:
            self._close(list(self._lanes))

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


def _work(lanes: dict[int, Lane], rests: bool) -> Work:
    """What the lanes' histories have appended in this batch."""
    work: Work = {}
    for lane in lanes.values():
        slot = lane.slot
        for writer, first, history in zip(
            lane.group.writers, lane.firsts, slot.contents, strict=True
        ):
            if writer not in work:
                work[writer] = [], rests and slot.batches_in_order < _BATCHES_IN_ORDER
            frames, start = work[writer][0], history.length - len(history.appended)
            for number, frame in enumerate(history.appended, start):
                frames.append((lane.number, first + number, frame, number in history.starts))
    return work


def _stage_video(work: Work, threads: int | None) -> None:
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


def _references(
    batch: IncomingBatch, plan: BatchPlacement, lanes: dict[int, Lane]
) -> dict[Key, Recorded]:
    found: dict[Key, Recorded] = {}
    for camera, (key, *_) in enumerate(batch.cameras):
        addresses, numbers = found.setdefault(key, ([], []))
        for slot, frame, (start, stop), following in plan.placements[camera]:
            lane = lanes[slot]
            first = lane.firsts[camera]
            addresses.append(lane.address(camera, following))
            numbers.append(
                (first + frame, first + start, stop if stop == OPEN_END else first + stop)
            )
    return found
