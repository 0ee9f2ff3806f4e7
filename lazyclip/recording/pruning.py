"""Deletes the segments that no owner needs.

The order of a survey matters. A segment goes only if it was listed, then in no lease, then in no
row, and then, with the folder locked, in no lease or checkpoint. A writer's lease covers its rows
until they are stored, and a checkpoint is noted before its rows can change, so nothing slips by.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lazyclip._sources import folder_lock
from lazyclip._sources.track import FAMILY_DIGITS, Segment
from lazyclip.recording import holds, leases
from lazyclip.recording.buffer_usage import Usage
from lazyclip.recording.checkpoints import Checkpoints
from lazyclip.recording.holds import Needs
from lazyclip.recording.leases import Lease, Statement
from lazyclip.recording.ledger import Ledger
from lazyclip.transforms.torchrl_private import Read, reads_under_way

DEFAULT_GRACE_SECONDS = 30.0


class Policy(NamedTuple):
    keep_checkpoints: int | None
    grace_seconds: float | None
    decodes: bool


class Scan(NamedTuple):
    needs: Needs
    borrowed: Needs  # The part that other runs recorded.
    in_flight: Lease  # This process's lease from just before the scan.
    has_rows: bool  # False for a lazy storage that has yet to make its files.


class _Condemned(NamedTuple):
    """A segment waits for the batches that were drawn before the survey that found it unneeded."""

    reads: frozenset[Read]
    since: float


class Pruner:
    """Of one storage, in one process."""

    def __init__(self, statement: Statement, checkpoints: Checkpoints) -> None:
        self._statement, self._checkpoints = statement, checkpoints
        self._run, self._home = statement.home.run, statement.home.folder
        self.policy: Policy | None = None
        self.folders: set[str] = set()  # To look into, beside those that the leases name.
        self.inherited: set[Segment] = set()  # What a memmap storage named when it was opened.
        # Per track of a copy of the recorder that sends its rows here, in order: the first and
        # last segment of the latest rows.
        self._delivered: dict[str, tuple[int, int]] = {}
        self._senders: set[str] = set()
        self._waiting: dict[Segment, _Condemned] = {}

    def received(self, usage: Usage) -> None:
        reached: dict[str, tuple[int, int]] = {}
        for (name, number), track in sorted(usage.items()):
            if track.run != self._run and track.run[:FAMILY_DIGITS] == self._run[:FAMILY_DIGITS]:
                reached[name] = reached.get(name, (number,))[0], number
                self._senders.add(track.run)
        self._delivered.update(reached)

    def _ripe(self) -> Callable[[_Condemned], bool]:
        assert self.policy
        grace = self.policy.grace_seconds
        if grace is None:
            alone = self.policy.decodes and folder_lock.alone(self._home)
            grace = 0.0 if alone else DEFAULT_GRACE_SECONDS
        under_way, now = reads_under_way(on_this_thread=False), time.monotonic()
        return lambda one: now - one.since >= grace and one.reads.isdisjoint(under_way)

    def has_waited(self) -> bool:
        """Whether the segment that was condemned first may go now."""
        return bool(self._waiting) and self._ripe()(next(iter(self._waiting.values())))

    def _read(self, folders: Iterable[str], ledgers: dict[str, Ledger]) -> None:
        """Add the ledgers of `folders`, and of those that they lead to."""
        line, unread = {self._run, *self._checkpoints.ancestors}, set(folders)
        while unread := unread - ledgers.keys():
            folder = unread.pop()
            ledger = ledgers[folder] = Ledger(folder)
            named = {f for save in ledger.saves.values() if save.run in line for f in save.folders}
            unread |= ledger.linked() | set(map(holds.located, named - ledgers.keys()))

    def _superseded(self, ledgers: dict[str, Ledger], has_rows: bool) -> dict[str, Lease]:
        """The leases of ended processes that served this very storage. The scan replaces them."""
        place = self._statement.home.lease.place
        found = {h: one for x in ledgers.values() for h, one in x.leases.items() if h not in x.live}
        going = set().union(*(ledger.running for ledger in ledgers.values()))
        runs = {self._run}
        if place and has_rows:
            here = (one for one in found.values() if one.place and one.run not in going)
            runs |= {one.run for one in here if one.place and one.place.is_at(place.path)}
        return {holder: lease for holder, lease in found.items() if lease.run in runs}

    def _free(self, ledger: Ledger, scan: Scan, superseded: dict[str, Lease]) -> set[Segment]:
        holder = self._statement.holders.get(ledger.folder, self._statement.home)
        others = [v for k, v in ledger.standing.items() if k != holder.id and k not in superseded]
        stored = {lease.run for lease in others if lease.in_buffer}
        going = {lease.run for lease in others}
        prunable = ledger.prunable_runs | (self._statement.home.lease.adopted - ledger.lent)

        def is_mine(segment: Segment, run: str) -> bool:
            if run == self._run:
                return True
            if run in stored or run in ledger.lent:
                return False
            first, last = self._delivered.get(segment.track, (0, -1))
            if run in going:
                return segment.number < first
            return run in prunable or segment.number <= last or segment in self.inherited

        spare = ledger.listed.keys() - scan.needs.get(ledger.folder, frozenset())
        mine = [segment for segment in spare if is_mine(segment, ledger.listed[segment].run)]
        return ledger.unstated(mine, [*others, holder.lease, scan.in_flight])

    def survey(self, scan_rows: Callable[[], Scan], *, condemn: bool = True) -> int:
        """Returns the bytes freed. Without `condemn`, only those that are waiting may go."""
        assert self.policy
        asked, ledgers = set(self.folders), dict[str, Ledger]()
        self._read({*self._statement.holders, *asked}, ledgers)
        scan = scan_rows()
        superseded = self._superseded(ledgers, scan.has_rows)
        self._read(scan.needs, ledgers)
        ledgers = {f: one for f, one in ledgers.items() if holds.writable(f)}
        if self.policy.keep_checkpoints is not None:
            self._checkpoints.release(ledgers.values(), self.policy.keep_checkpoints)
        stated = self._restate(ledgers, scan, superseded)
        free = {folder: self._free(one, scan, superseded) for folder, one in ledgers.items()}
        unneeded = set().union(*free.values())
        waiting = {segment: one for segment, one in self._waiting.items() if segment in unneeded}
        if condemn:
            now = _Condemned(frozenset(reads_under_way(on_this_thread=False)), time.monotonic())
            waiting |= dict.fromkeys(unneeded - waiting.keys(), now)
        ripe = self._ripe() if waiting else bool
        due = {segment for segment, one in waiting.items() if ripe(one)}
        self._waiting = {segment: one for segment, one in waiting.items() if segment not in due}
        freed = 0
        for folder, ledger in ledgers.items():
            if doomed := free[folder] & due:
                freed += self._delete(ledger, doomed, scan, superseded)
            if stated:
                for holder in superseded.keys() & ledger.leases.keys():
                    leases.remove(folder, holder)
                ledger.tidy()
        if stated:
            self.folders -= asked
        return freed

    def _restate(
        self, ledgers: dict[str, Ledger], scan: Scan, superseded: dict[str, Lease]
    ) -> bool:
        """State what is needed, and what is left to prune if this process is killed."""
        runs = {listed.run for ledger in ledgers.values() for listed in ledger.listed.values()}
        runs |= {save.run for ledger in ledgers.values() for save in ledger.saves.values()}
        adopted, senders = set(self._checkpoints.ancestors), set(self._senders)
        for lease in (self._statement.home.lease, *superseded.values()):
            adopted |= lease.adopted | {lease.run}
            senders |= lease.senders
        line = adopted | senders

        def matters(ledger: Ledger) -> bool:
            runs = {listed.run for listed in ledger.listed.values()}
            left = runs & (line | ledger.prunable_runs - ledger.running)
            return bool(left) or any(save.run in line for save in ledger.saves.values())

        return self._statement.replace(
            scan.borrowed,
            prunes=True,
            adopted=frozenset(adopted & runs - {self._run}),
            senders=frozenset(senders & runs),
            folders=frozenset(f for f, one in ledgers.items() if f == self._home or matters(one)),
        )

    def _delete(
        self, ledger: Ledger, doomed: set[Segment], scan: Scan, superseded: dict[str, Lease]
    ) -> int:
        def delete() -> int:
            now = Ledger(ledger.folder, {s: ledger.listed[s] for s in doomed})
            return ledger.delete(self._free(now, scan, superseded))

        return holds.deleting(ledger.folder, delete)
