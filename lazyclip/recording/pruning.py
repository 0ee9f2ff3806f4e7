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
from typing import Any, NamedTuple

from lazyclip._sources import folder_lock, segment_index
from lazyclip._sources.track import INDEX, VIDEO, WRITER_DIGITS, Segment, list_segments
from lazyclip.errors import UsageError, VideoAccessError
from lazyclip.recording import buffer_usage, leases
from lazyclip.recording.writer import Writer
from lazyclip.transforms.torchrl_private import Read, reads_under_way

DEFAULT_GRACE_SECONDS = 30.0


class _Condemned(NamedTuple):
    """Segments that wait for the batches that were drawn before the survey."""

    paths: dict[Segment, str]
    reads: set[Read]
    since: float


class Pruner:
    """Acts only in the process that made it."""

    def __init__(
        self, writer: Writer, runs: set[str], containers: weakref.WeakSet[Any], decodes: bool
    ) -> None:
        self._writer, self._holder, self._options = writer, writer.holder, writer.options
        self._runs, self._containers, self._decodes = runs, containers, decodes
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.keep_checkpoints: int | None = None
        self.grace_seconds: float | None = None
        self.unneeded: frozenset[Segment] = frozenset()  # By the rows, at the last survey.
        # Per track of a copy that sends its rows here: the segment that they have reached.
        self.delivered: dict[str, int] = {}
        self._seen: set[Segment] = set()
        self._waiting: list[_Condemned] = []
        self._surveyed_at: int | None = None
        self._lock = threading.Lock()

    def needed(self) -> set[Segment]:
        reach = self._options.reach
        return set().union(*(buffer_usage.needed_by(one, reach) for one in list(self.buffers)))

    def rows_replaced(self) -> None:
        self.unneeded, self._surveyed_at = frozenset(), None

    def sees_forked_rows(self) -> bool:
        """A forked process writes to a storage of its own, unless that is shared."""
        buffers = list(self.buffers)
        return bool(buffers) and all(map(buffer_usage.is_shared, buffers))

    def tick(self) -> None:
        """Prune if enough has been written since the last time. Cheap otherwise."""
        buffers = list(self.buffers)
        if not buffers or not self._lock.acquire(blocking=False):
            return
        try:
            written = sum(buffer.write_count for buffer in buffers)
            # A survey reads every row, so larger buffers have them less often.
            period = max(self._options.segment_frames, sum(map(len, buffers)) // 16)
            if self._surveyed_at is None or abs(written - self._surveyed_at) >= period:
                self._survey()
                self._surveyed_at = written
            if self._waiting:
                self._sweep()
        finally:
            self._lock.release()

    def prune(self) -> int:
        with self._lock:
            if not self.buffers:
                return 0
            self._survey()
            return self._sweep()

    def _survey(self) -> None:
        folder, run = self._options.folder, self._holder.run
        known = {id(part) for buffer in self.buffers for part in buffer.transform.modules()}
        if any(id(container) not in known for container in self._containers):
            raise UsageError(
                f"The recorder for {folder} is also in a buffer or a Compose that "
                "prune_with() was not given, whose rows pruning would lose. Call prune_with() on "
                "each of its buffers, or give each buffer its own recorder."
            )
        self._writer.rows_stored()
        if self.keep_checkpoints is not None:
            # A run that is still going elsewhere decides on its own checkpoints.
            going = {lease.run for lease in leases.in_force(folder).values() if lease.in_buffer}
            leases.release_checkpoints(folder, self._runs - going | {run}, self.keep_checkpoints)
        while True:
            listed = list_segments(folder)
            mine, others = self._holder.lease, leases.in_force(folder)
            delivered = dict(self.delivered)
            needed = self.needed()
            if not self._writer.close_unused({segment.track for segment in needed}):
                break
        others.pop(self._holder.id, None)
        self._seen = (self._seen | needed) & listed.keys()
        lent, shared = leases.lent(folder), self.sees_forked_rows()

        def owned(segment: Segment, its_run: str) -> bool:
            """Whether it is this buffer's to delete. Others' rows can't be seen from here."""
            if its_run == run:
                return shared or segment.track[:WRITER_DIGITS] not in others
            running = [lease for lease in others.values() if lease.run == its_run]
            if any(lease.in_buffer for lease in running):
                return False
            if segment.track in delivered:
                # From a copy of this recorder that sends its rows here, in order.
                return not running or segment.number < delivered[segment.track]
            taken_over = its_run in self._runs or segment in self._seen
            return taken_over and not running and its_run not in lent

        in_use = [mine._replace(segments=frozenset()), *others.values()]
        spare = {s for s in listed.keys() - needed if not any(lease.covers(s) for lease in in_use)}
        self.unneeded = frozenset(spare)
        free = {s for s in spare - leases.checkpointed(folder) if owned(s, listed[s].run)}
        for condemned in self._waiting:
            for segment in condemned.paths.keys() - free:
                del condemned.paths[segment]
            free -= condemned.paths.keys()
        if free:
            paths = {segment: listed[segment].path for segment in free}
            reads = reads_under_way(on_this_thread=False)
            self._waiting.append(_Condemned(paths, reads, time.monotonic()))
        borrowed = frozenset(s for s in needed if s in listed and listed[s].run != run)
        self._holder.announce(segments=borrowed)

    def _sweep(self) -> int:
        """Delete what has waited long enough, and return the bytes that this freed."""
        folder, grace = self._options.folder, self.grace_seconds
        if grace is None:
            grace = 0.0 if self._decodes and folder_lock.alone(folder) else DEFAULT_GRACE_SECONDS
        under_way, now = reads_under_way(on_this_thread=False), time.monotonic()
        due = [c for c in self._waiting if not c.reads & under_way and now - c.since >= grace]
        if not due:
            return 0
        self._waiting = [c for c in self._waiting if c not in due]
        paths = {segment: path for c in due for segment, path in c.paths.items()}
        # Rows may have come back since the survey, from a checkpoint or from the caller's hands.
        in_force = leases.in_force(folder) | {self._holder.id: self._holder.lease}
        kept = self.needed() | leases.checkpointed(folder)
        return sum(
            _delete(path)
            for segment, path in paths.items()
            if segment not in kept and not any(lease.covers(segment) for lease in in_force.values())
        )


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
