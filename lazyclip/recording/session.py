"""One recorder's part in a folder, within one process, and what becomes of it on `fork`."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.util import Finalize
from typing import Any

from lazyclip._runtime.process import per_process
from lazyclip._sources.track import FAMILY_DIGITS, Segment, list_segments
from lazyclip.errors import VideoAccessError
from lazyclip.recording import buffer_usage, leases
from lazyclip.recording.pruning import Pruner
from lazyclip.recording.steps import Steps
from lazyclip.recording.writer import Options, Writer, Written


class Session:
    def __init__(self, options: Options, run: str, decodes: bool) -> None:
        self.options, self.run, self.decodes = options, run, decodes
        self.runs = {run}  # With those of the checkpoints that it has loaded.
        self.containers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._begin(run)
        self.holder.announce()
        _sessions().add(self)

    def _begin(self, run: str) -> None:
        self.holder = leases.LeaseHolder(self.options.folder, run, bool(self.containers))
        self.writer = Writer(self.options, self.holder)
        self.pruner = Pruner(self.writer, self.runs, self.containers, self.decodes)
        self._lent: set[str] = set()
        self._finalizer: Finalize | None = None

    def joined(self, container: Any) -> None:
        self.containers.add(container)
        self.holder.announce(in_buffer=True)

    def tick(self) -> None:
        self.pruner.tick()

    def write(self, steps: Steps) -> Written:
        if self._finalizer is None:
            # Unlike `atexit`, this also runs when a forked worker ends.
            self._finalizer = Finalize(self, self.writer.close, exitpriority=0)
        try:
            return self.writer.write(steps)
        except VideoAccessError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.pruner.prune():
                raise
        return self.writer.write(steps)

    @contextlib.contextmanager
    def receiving(self, references: Any) -> Iterator[None]:
        """Take note of references that were recorded elsewhere, on their way to the storage."""
        run, arrived = self.holder.run, buffer_usage.segments_of(references, self.options.reach)
        reached: dict[str, int] = {}
        for segment, track in arrived.items():
            if track.run == run or track.folder != self.options.folder:
                continue
            if track.run[:FAMILY_DIGITS] == run[:FAMILY_DIGITS]:
                reached[track.id] = min(segment.number, reached.get(track.id, segment.number))
            elif track.run not in self.runs | self._lent:
                leases.mark_lent(self.options.folder, track.run)
                self._lent.add(track.run)
        with self.writer.rows_under_way(arrived):
            yield
        self.keep(s for s, track in arrived.items() if track.run != run)
        self.pruner.delivered |= reached

    def keep(self, segments: Iterable[Segment]) -> None:
        """Keep other recorders from pruning these, for as long as this one lives or needs them."""
        self.holder.announce(segments=self.holder.lease.segments.union(segments))

    def _in_use(self) -> frozenset[Segment]:
        """All that the buffer's rows may point at, now or a moment ago.

        That includes segments not yet begun: the window of a row in an open episode will see them.
        """
        options, unneeded = self.options, self.pruner.unneeded
        ahead = range(math.ceil(options.reach / options.segment_frames) + 1)
        present = list_segments(options.folder).keys() - unneeded
        return frozenset(Segment(t, n + step) for t, n in present for step in ahead) - unneeded

    def checkpoint(self) -> dict[str, Any]:
        segments = self._in_use()
        if self.pruner.unneeded:
            segments |= self.pruner.needed() & self.pruner.unneeded
        folder = self.options.folder
        try:
            leases.add_checkpoint(folder, self.holder.run, segments)
        except OSError as error:
            if error.errno != errno.EROFS and os.access(folder, os.W_OK):
                raise VideoAccessError(
                    f"Noting a checkpoint in {folder} failed: {error.strerror}. Pruning could "
                    "delete its frames. Free some space, and save it again."
                ) from error
        return {"runs": sorted(self.runs), "segments": [list(s) for s in sorted(segments)]}

    def restore(self, state: dict[str, Any]) -> None:
        self.runs.update(state["runs"])
        self.keep(Segment(*pair) for pair in state["segments"])
        self.pruner.rows_replaced()

    def snapshot(self) -> leases.LeaseHolder | None:
        """A lease for a forked process, whose copy of a private storage will not change."""
        if not self.containers or self.pruner.sees_forked_rows() or not (held := self._in_use()):
            return None
        holder = leases.LeaseHolder(self.options.folder, self.holder.run)
        holder.update(segments=held)
        return holder

    def forked(self) -> None:
        """Start afresh in a child, where the parent's lease must not outlast the parent."""
        if self.holder.release is not None:
            self.holder.release()
        self._begin(self.holder.run)


class _Sessions(weakref.WeakSet[Session]):
    def __init__(self) -> None:
        super().__init__()
        self._snapshots: list[leases.LeaseHolder | None] = []
        # In a child: its snapshots, and the parent's encoders, which it must never use or free.
        self._kept: list[object] = []

    def before_fork(self) -> None:
        for session in list(self):
            with contextlib.suppress(OSError):
                self._snapshots.append(session.snapshot())

    def after_fork_in_parent(self) -> None:
        self._snapshots.clear()

    def after_fork_in_child(self) -> None:
        self._kept += [*self._snapshots, *(session.writer for session in self)]
        self._snapshots.clear()
        for session in list(self):
            session.forked()


_sessions = per_process(_Sessions, inherited=True)
