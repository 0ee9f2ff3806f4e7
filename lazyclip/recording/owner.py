"""A storage as the owner of segments, within one process."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing.util import Finalize
from typing import Any

from lazyclip._runtime.process import warn_once
from lazyclip._sources.track import VIDEO, Segment, list_segments
from lazyclip.errors import VideoAccessError
from lazyclip.recording import buffer_usage, holds, recovery
from lazyclip.recording.buffer_usage import Usage, by_folder
from lazyclip.recording.checkpoints import Checkpoints, Saved
from lazyclip.recording.holds import Needs
from lazyclip.recording.leases import Lease, Statement
from lazyclip.recording.ledger import Ledger
from lazyclip.recording.places import Place
from lazyclip.recording.pruning import Policy, Pruner, Scan
from lazyclip.recording.steps import Steps
from lazyclip.recording.writer import Options, Writer, Written
from lazyclip.transforms import torchrl_private

# A survey reads every row of a tensor storage, so it waits until this part of them is written.
_SURVEY_SHARE = 8
_PILE = 10  # Of checkpoints, beyond those that were asked for.


class Owner:
    """With no `buffer`, it stands for the rows that a recorder returns to its caller."""

    def __init__(self, options: Options, run: str, buffer: Any = None) -> None:
        self.options, self.home = options, holds.located(options.folder)
        self._buffer = None if buffer is None else weakref.ref(buffer)
        self._storage = None if buffer is None else weakref.ref(buffer.storage)
        self.siblings: weakref.WeakSet[Owner] = weakref.WeakSet()  # Other recorders of the storage.
        self._scanner = buffer_usage.Scanner(options.reach)
        self._begin(Statement(self.home, run, buffer is not None), {})

    def _begin(self, statement: Statement, ancestors: Mapping[str, int]) -> None:
        self.statement, self.run = statement, statement.home.run
        self.writer = Writer(self.options, statement.home)
        self.checkpoints = Checkpoints(self.home, self.run, ancestors)
        self.pruner = Pruner(statement, self.checkpoints)
        self.saved: Saved | None = None  # What the latest save put in its checkpoint.
        self._saver: int | None = None  # The thread that is inside a save.
        self._pickling: Any = None  # A weak reference to the token of that save's pickle.
        self._turn = threading.Lock()
        self._finalizer: Finalize | None = None
        self._due, self._warned = True, False
        # Since the last survey: the rows written or dropped here, and the buffer's own count then.
        self._changed = self._count = 0
        self._loaded_count = 0  # Rows that wrapped round before a load are not this run's doing.
        self._emptied: set[str] = set()  # The tracks whose episodes may go on after `empty`.

    @property
    def storage(self) -> Any:
        return self._storage and self._storage()

    @property
    def buffer(self) -> Any:
        return self._buffer and self._buffer()

    def _locked(self) -> Any:
        return torchrl_private.replay_lock(self.buffer) or contextlib.nullcontext()

    def _place(self) -> Place | None:
        path = torchrl_private.memmap_file(self.storage)
        return Place.of(os.path.realpath(path), self.home) if path else None

    def opened(self, *, joins: bool) -> None:
        """Take charge of the storage. It `joins` a run if another process had it first."""
        self.statement.announce(place=self._place())
        if not joins and len(self.storage):
            needs = self.take_stock(None)
            for lease, _ in (before := self._others_here(needs)):
                self.checkpoints.descend_from(lease.adopted | {lease.run}, {})
                self.pruner.folders |= {holds.located(lease.home or self.home)}
            if self.statement.home.lease.place and not before:  # Version 1 left no lease.
                self.pruner.inherited = set().union(*needs.values())

    def _finish_at_exit(self) -> None:
        if self._finalizer is None:
            # Unlike `atexit`, this also runs when a forked worker ends.
            lasts = self if self._storage is None else self.storage
            self._finalizer = Finalize(lasts, _end, (self.writer, self.checkpoints), exitpriority=0)

    def write(self, steps: Steps) -> Written:
        self._finish_at_exit()
        self._changed += sum(len(lane.ends) for lane in steps.lanes)
        try:
            return self.writer.write(steps)
        except VideoAccessError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.prune():
                raise
        return self.writer.write(steps)

    def receive(self, references: list[Any]) -> None:
        """Take note of rows that come recorded, on their way to the storage."""
        if self._storage is not None:
            self._changed += max(ref.batch_size.numel() for ref in references)
            usage = buffer_usage.usage_of(references, self.options.reach)
            self.statement.add(by_folder(usage))
            self.pruner.received(usage)

    def _usage(self) -> Usage:
        with self._locked():
            if self._saver is None and self.statement.home.lease.saving:
                self.statement.announce(saving=False)  # Ctrl-C came as a save ended.
            usage = self._scanner.scan(self.storage)
        theirs = {owner.run for owner in self.siblings}
        return {segment: track for segment, track in usage.items() if track.run not in theirs}

    def _scan(self) -> Scan:
        self.statement.scan_begins()
        while True:
            in_flight = self.statement.home.lease._replace(segments=frozenset())
            usage = self._usage()
            tracks = {segment.track for segment in usage} | self._emptied
            if not (self.pruner.policy and self.writer.close_unused(tracks)):
                break
        borrowed = {segment: track for segment, track in usage.items() if track.run != self.run}
        has_rows = torchrl_private.allocated_rows(self.storage) is not None
        return Scan(by_folder(usage), by_folder(borrowed), in_flight, has_rows)

    def prune_by(self, policy: Policy) -> None:
        self.pruner.policy, self._due = policy, True
        folders = frozenset(self.statement.holders)
        # After a fork, its lease may come to replace the only one that names the memmap files.
        self.statement.announce(prunes=True, folders=folders, place=self._place())
        self.checkpoints.note_resumed()

    def tick(self) -> None:
        """Survey if enough rows have changed since the last time. Cheap otherwise."""
        self.checkpoints.moved_on()
        self.statement.stored()
        storage, prunes = self.storage, self.pruner.policy is not None
        if storage is None or self._turn.locked():
            return
        count = torchrl_private.write_count(self.buffer)
        wraps = self._changed and count > max(storage.max_size, self._loaded_count)
        if wraps and not (prunes or self._warned):
            self._warn_of_wrapping()
        if not (prunes or self.statement.needs() or self.statement.home.lease.saving):
            return
        changed = max(self._changed, abs(count - self._count))
        period = max(self.options.segment_frames, len(storage) // _SURVEY_SHARE)
        if self._due or changed >= period:
            self._survey(condemn=True)
        elif prunes and self.pruner.has_waited():
            self._survey(condemn=False)

    def prune(self) -> int:
        return self._survey(condemn=True) if self.pruner.policy and self.storage is not None else 0

    def _survey(self, *, condemn: bool) -> int:
        with self._turn:
            self.writer.rows_stored()
            changed, count, freed = self._changed, torchrl_private.write_count(self.buffer), 0
            if self.pruner.policy is None:
                self.statement.replace(self._scan().borrowed)
            else:
                self.checkpoints.note_resumed()
                freed = self.pruner.survey(self._scan, condemn=condemn)
            if condemn:
                if len(self.storage) >= self.options.segment_frames:
                    self._emptied = set()
                self._due, self._changed, self._count = False, self._changed - changed, count
            return freed

    def _warn_of_wrapping(self) -> None:
        self._warned = True
        others = (v for k, v in Ledger(self.home).leases.items() if k != self.statement.home.id)
        if not any(lease.prunes and lease.run == self.run for lease in others):
            warn_once(
                (self.run, "wraps"),
                f"The buffer is writing over old rows, but their videos stay in {self.home}, which "
                "will keep growing. Call recorder.prune_with(buffer) to delete them.",
            )

    def emptying(self) -> None:
        if self.pruner.policy and (rows := len(self.storage)):
            self._emptied = {segment.track for segment in self._usage()}
            self._changed += rows

    def take_stock(self, saved: Saved | None) -> Needs:
        """State the needs of rows that were loaded, and mend those that are torn."""
        self._due, self._loaded_count = True, torchrl_private.write_count(self.buffer)
        self.statement.announce(place=self._place())
        with self._locked():
            needs = by_folder(self._usage())
            if not any(live for _, live in self._others_here(needs)):
                keep_assigned = saved is None or saved.assigned
                if recovery.mend_rows(self.storage, keep_assigned=keep_assigned):
                    needs = by_folder(self._usage())
            self.statement.add(needs)
            self.statement.stored()
        if saved is not None:
            self.checkpoints.resume(saved, needs)
            self.pruner.folders |= saved.needs.keys()
            if self.pruner.policy:
                self.checkpoints.note_resumed()
        return needs

    def _others_here(self, needs: Needs) -> list[tuple[Lease, bool]]:
        """The leases of other runs on the same memmap files, and whether each is live."""
        if (place := self.statement.home.lease.place) is None:
            return []
        return [
            (lease, holder in ledger.live)
            for ledger in map(Ledger, {self.home, *needs})
            for holder, lease in ledger.leases.items()
            if lease.run != self.run and lease.place and lease.place.is_at(place.path)
        ]

    def _recorded(self, but: Any = ()) -> Needs:
        """The run's segments, with those that the windows of open episodes will come to see."""
        ahead = range(math.ceil(self.options.reach / self.options.segment_frames) + 1)
        listed = list_segments(self.home).items()
        found = (segment for segment, one in listed if one.run == self.run and segment not in but)
        return {self.home: frozenset(Segment(t, n + step) for t, n in found for step in ahead)}

    def _needs(self, beside: Any = None) -> Needs:
        if self._storage is None:
            return holds.merged(self._recorded(), self.statement.needs())
        return by_folder(self._usage() | buffer_usage.usage_of(beside, self.options.reach))

    def is_saving(self) -> bool:
        return self._saver == threading.get_ident()

    def is_pickled_in(self, token: object) -> bool:
        return token is not None and self._pickling is not None and self._pickling() is token

    @contextlib.contextmanager
    def saving(self, beside: Any = None, *, pickling: object = None) -> Iterator[None]:
        """Hold what the rows, and the batches `beside` them, name while the block reads them.

        Blocks with one `pickling` token are parts of one save.
        """
        self._finish_at_exit()
        shared = self._storage is not None and buffer_usage.is_shared(self.storage)
        with self._locked():
            try:
                self._saver = threading.get_ident()
                if shared:
                    self.statement.announce(saving=True)
                    before = Ledger(self.home)
                needs = {folder: one for folder, one in self._needs(beside).items() if one}
                again = self.is_pickled_in(pickling)
                (self.checkpoints.extend if again else self.checkpoints.begin)(needs)
                self._pickling = None if pickling is None else weakref.ref(pickling)
                self._describe(needs)
                try:
                    yield
                except BaseException:
                    self.checkpoints.failed()
                    raise
                if shared:
                    self._cover_other_writers(before)
            finally:
                self._saver = None
                if shared:
                    self.statement.announce(saving=False)
        self._warn_of_pile()

    def _cover_other_writers(self, before: Ledger) -> None:
        """Add to the latest save what other processes may have stored while it was read."""
        writers = [
            before.leases[holder]._replace(saving=False)
            for holder in before.live - {self.statement.home.id}
            if before.leases[holder].run == self.run
        ]
        new = self._recorded(but=before.uncovered(before.listed, writers))
        self.checkpoints.extend(holds.merged(self._needs(), new))

    def _describe(self, needs: Needs) -> None:
        assert self.checkpoints.latest
        self.saved = Saved(
            frozenset({self.run, *self.checkpoints.ancestors}),
            self.checkpoints.latest.name,
            {folder: _on_disk(folder, one) for folder, one in needs.items()},
            buffer_usage.has_assigned_numbers(self.storage),
            self.checkpoints.ancestors,
        )

    def _warn_of_pile(self) -> None:
        if (policy := self.pruner.policy) is None:
            return
        ledger = Ledger(self.home)
        others = ledger.running - {self.run}
        untied = {s.time for s in ledger.saves.values() if not s.place and s.run not in others}
        if len(untied) >= _PILE + (policy.keep_checkpoints or 0):
            warn_once(
                (self.run, "checkpoints"),
                f"{len(untied)} checkpoints keep their videos in {self.home}. Pass "
                "keep_checkpoints= to prune_with, or call recorder.keep_checkpoint(path) after "
                "each save. `lazyclip prune` releases those of ended runs.",
            )

    def for_child(self) -> Statement:
        """The leases of a process that is about to be forked, so that no moment goes unstated."""
        storage = self.storage
        if storage is not None and buffer_usage.is_shared(storage):
            statement = Statement(self.home, self.run, True)
            statement.announce()
            return statement
        statement = Statement(self.home, holds.new_run(self.run), storage is not None)
        if storage is not None:  # The child's copy of the rows is a storage of its own.
            statement.add(holds.merged(self._recorded(), self.statement.needs()))
            statement.stored()
            # What it records for a pruned buffer may go once it has ended.
            statement.announce(place=self._place(), prunes=self.statement.home.lease.prunes)
        return statement

    def forked(self, statement: Statement | None) -> None:
        """Start afresh in a child, where the parent's leases must not outlast the parent."""
        self.statement.release()
        statement = statement or Statement(self.home, holds.new_run(), self._storage is not None)
        self._begin(statement, self.checkpoints.ancestors)


def _on_disk(folder: str, segments: frozenset[Segment]) -> frozenset[Segment]:
    """A process that is killed as it begins or deletes a segment leaves an index with no video."""
    listed = list_segments(folder)
    return frozenset(s for s in segments if s in listed and os.path.exists(listed[s].path + VIDEO))


def _end(writer: Writer, checkpoints: Checkpoints) -> None:
    writer.close()
    checkpoints.moved_on(any_thread=True)
