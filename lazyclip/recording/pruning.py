"""Deletes the segments that nothing needs any more.

The order of a survey matters. A segment is condemned only if it was listed, then in no lease, then
in no row, then in no checkpoint. Rows are covered by their writer's lease until they are stored,
and a checkpoint pins its rows before they can be counted as gone, so nothing slips between.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from lazyclip._sources import folder_lock, segment_index
from lazyclip._sources.track import INDEX, VIDEO, WRITER_DIGITS, Listed, Segment, list_segments
from lazyclip.errors import VideoAccessError
from lazyclip.recording import buffer_usage, leases

if TYPE_CHECKING:
    from lazyclip.recording.session import Session

DEFAULT_GRACE_SECONDS = 30.0


@dataclass(eq=False)
class _Condemned:
    """Waits for the batches that were drawn before the survey."""

    paths: dict[Segment, str]
    samples: list[FrameType]
    since: float = field(default_factory=time.monotonic)


class Pruner:
    """Acts only in the process that made it."""

    def __init__(self) -> None:
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.keep_checkpoints: int | None = None
        self.grace_seconds: float | None = None
        self.unneeded: frozenset[Segment] = frozenset()  # By the rows, at the last survey.
        self._seen: set[Segment] = set()
        self._waiting: list[_Condemned] = []
        self._surveyed_at: int | None = None
        self._lock = threading.Lock()

    def needed(self, session: Session) -> set[Segment]:
        reach = session.options.reach
        return set().union(
            *(buffer_usage.needed_by(buffer, reach) for buffer in list(self.buffers))
        )

    def rows_replaced(self) -> None:
        self.unneeded, self._surveyed_at = frozenset(), None

    def tick(self, session: Session) -> None:
        """Prune if enough has been written since the last time. Cheap otherwise."""
        buffers = list(self.buffers)
        if not buffers or not self._lock.acquire(blocking=False):
            return
        try:
            written = sum(buffer.write_count for buffer in buffers)
            # A survey reads every row, so larger buffers have them less often.
            period = max(session.options.segment_frames, sum(map(len, buffers)) // 16)
            if self._surveyed_at is None or abs(written - self._surveyed_at) >= period:
                self._survey(session)
                self._surveyed_at = written
            if self._waiting:
                self._sweep(session)
        finally:
            self._lock.release()

    def prune(self, session: Session) -> int:
        with self._lock:
            if not self.buffers:
                return 0
            self._survey(session)
            return self._sweep(session)

    def _survey(self, session: Session) -> None:
        session.check_buffers(self.buffers)
        folder = session.options.folder
        session.writer.rows_stored()
        if self.keep_checkpoints is not None:
            # A run that is still going elsewhere decides on its own checkpoints.
            going = {lease.run for lease in leases.in_force(folder).values() if lease.in_buffer}
            runs = session.runs - going | {session.holder.run}
            leases.release_checkpoints(folder, runs, self.keep_checkpoints)
        while True:
            listed = list_segments(folder)
            mine, others = session.holder.lease, leases.in_force(folder)
            delivered = dict(session.delivered)
            needed = self.needed(session)
            if not session.writer.close_unused({segment.track for segment in needed}):
                break
        others.pop(session.holder.id, None)
        self._seen = (self._seen | needed) & listed.keys()
        claim = _Claim(session, others, self._seen, delivered, leases.lent(folder), self._shared())
        in_use = [mine._replace(segments=frozenset()), *others.values()]
        spare = {s for s in listed.keys() - needed if not any(lease.covers(s) for lease in in_use)}
        self.unneeded = frozenset(spare)
        free = {s for s in spare - leases.checkpointed(folder) if claim.covers(s, listed[s])}
        for condemned in self._waiting:
            condemned.paths = {s: path for s, path in condemned.paths.items() if s in free}
            free -= condemned.paths.keys()
        if free:
            paths = {segment: listed[segment].path for segment in free}
            self._waiting.append(_Condemned(paths, buffer_usage.samples_under_way()))
        session.keep_only(frozenset(s for s in needed if s in listed and listed[s].run != mine.run))

    def _shared(self) -> bool:
        return all(map(buffer_usage.is_shared, self.buffers))

    def _sweep(self, session: Session) -> int:
        """Delete what has waited long enough, and return the bytes that this freed."""
        folder, grace = session.options.folder, self.grace_seconds
        if grace is None:
            grace = 0.0 if session.decodes and folder_lock.alone(folder) else DEFAULT_GRACE_SECONDS
        under_way, now = buffer_usage.samples_under_way(), time.monotonic()
        for condemned in self._waiting:
            condemned.samples = [call for call in condemned.samples if call in under_way]
        due = [c for c in self._waiting if not c.samples and now - c.since >= grace]
        if not due:
            return 0
        self._waiting = [c for c in self._waiting if c not in due]
        paths = {segment: path for c in due for segment, path in c.paths.items()}
        # Rows may have come back since the survey, from a checkpoint or from the caller's hands.
        standing = leases.in_force(folder) | {session.holder.id: session.holder.lease}
        kept = self.needed(session) | leases.checkpointed(folder)
        return sum(
            _delete(path)
            for segment, path in paths.items()
            if segment not in kept and not any(lease.covers(segment) for lease in standing.values())
        )


@dataclass
class _Claim:
    """Which segments are this buffer's to delete. Others' rows can't be seen from here."""

    session: Session
    others: dict[str, leases.Lease]
    seen: set[Segment]
    delivered: dict[str, int]
    lent: set[str]
    shared: bool

    def covers(self, segment: Segment, listed: Listed) -> bool:
        writer = self.others.get(segment.track[:WRITER_DIGITS])
        if listed.run == self.session.holder.run:
            # A forked process writes to a storage of its own, unless that is shared.
            return writer is None or self.shared
        running = [lease for lease in self.others.values() if lease.run == listed.run]
        if any(lease.in_buffer for lease in running):
            return False
        if segment.track in self.delivered:
            # From a copy of this recorder that sends its rows here, in order.
            return not running or segment.number < self.delivered[segment.track]
        taken_over = listed.run in self.session.runs or segment in self.seen
        return taken_over and not running and listed.run not in self.lent


def _delete(path: str) -> int:
    freed = 0
    if segment_index.is_ours(path):
        # The index last, so that a crash here leaves something for the next survey to find.
        for name in (path + VIDEO, path + INDEX):
            try:
                size = os.path.getsize(name)
                os.unlink(name)
                freed += size
            except FileNotFoundError:
                continue
            except OSError as error:
                raise VideoAccessError(
                    f"{name} can't be pruned: {error.strerror}. Check the folder's permissions."
                ) from error
    return freed
