"""Deletes the segments that no storage needs.

The order of a pass matters. A segment goes only if it was listed, then in no lease, then in no
row, and then, with the folder locked, still in no lease. A writer's lease covers its rows until
they are stored, so nothing slips by.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from lazyclip._pruning import holds, leases
from lazyclip._pruning.holds import Needs
from lazyclip._pruning.leases import Lease, Leases
from lazyclip._pruning.listing import FolderListing
from lazyclip._pruning.usage import Usage
from lazyclip._sources import folder_lock
from lazyclip._sources.track import Segment

DEFAULT_GRACE_SECONDS = 30.0


class Scan(NamedTuple):
    """What a look at all of a storage's rows found."""

    needs: Needs
    borrowed: Needs  # The part that other runs recorded.
    in_flight: Lease  # This process's lease from just before the scan.


class _Unused(NamedTuple):
    """A segment waits for the batches that were drawn before the pass that found it unused."""

    reads: frozenset[Hashable]
    since: float


class Pruner:
    """Of one storage, in one process.

    Args:
        family: How the runs begin of the recorder's copies, which may send their rows here.
        decodes: Whether samples leave the buffer as pixels, and so need their files no longer.
        reads: Gives the calls, on other threads, that have drawn rows and not yet decoded them.
    """

    def __init__(
        self, own: Leases, family: str, decodes: bool, reads: Callable[[], Collection[Hashable]]
    ) -> None:
        self._leases, self._run, self._home = own, own.run, own.home.folder
        self._family, self._decodes, self._reads = family, decodes, reads
        self.grace_seconds: float | None = None
        # For each track of a sender, whose rows come in order: the first and last segment of
        # the latest rows.
        self._delivered: dict[str, tuple[int, int]] = {}
        self._senders: frozenset[str] = frozenset()
        self._waiting: dict[Segment, _Unused] = {}
        self._other_hosts = False  # Whether the latest pass saw a lease of one.

    def received(self, usage: Usage) -> None:
        for track, spans in usage.spans.items():
            if track.run.startswith(self._family):
                first, last = spans[0, 0], spans[-1, 1]
                full = track.segment_frames
                self._delivered[track.id] = int(first // full), int(last // full)
                self._senders |= {track.run}

    def _expired(self) -> Callable[[_Unused], bool]:
        grace = self.grace_seconds
        if grace is None:
            alone = not self._other_hosts and folder_lock.alone(self._home)
            grace = 0.0 if self._decodes and alone else DEFAULT_GRACE_SECONDS
        under_way, now = self._reads(), time.monotonic()
        return lambda unused: now - unused.since >= grace and unused.reads.isdisjoint(under_way)

    def has_waited(self) -> bool:
        """Whether the segment that fell unused first may go now."""
        return bool(self._waiting) and self._expired()(next(iter(self._waiting.values())))

    def _superseded(self, listing: FolderListing) -> set[str]:
        """The leases of ended processes that served this very storage. The scan replaces them."""
        return {holder for holder in listing.dead if listing.leases[holder].run == self._run}

    def _may_delete(self, listing: FolderListing, segment: Segment) -> bool:
        run = listing.listed[segment].run
        if run == self._run:
            return True
        if run in self._senders:
            first, last = self._delivered.get(segment.track, (0, -1))
            return segment.number < first if run in listing.running else segment.number <= last
        return listing.folder == self._home and run in listing.abandoned

    def _unused(self, listing: FolderListing, scan: Scan, superseded: set[str]) -> set[Segment]:
        own = self._leases.holders.get(listing.folder, self._leases.home)
        skipped = {own.id, *superseded}
        others = [lease for holder, lease in listing.standing.items() if holder not in skipped]
        spare = listing.listed.keys() - scan.needs.get(listing.folder, frozenset())
        deletable = [segment for segment in spare if self._may_delete(listing, segment)]
        return listing.unheld(deletable, [*others, own.lease, scan.in_flight])

    def prune(self, scan_rows: Callable[[], Scan], *, only_waiting: bool = False) -> int:
        """Make one pass, and return the bytes freed."""
        listings = [FolderListing(f) for f in list(self._leases.holders) if holds.writable(f)]
        hosts = {lease.host for listing in listings for lease in listing.leases.values()}
        self._other_hosts = bool(hosts - {None, holds.this_host()})
        superseded = set().union(*map(self._superseded, listings))
        scan = scan_rows()
        stated = self._restate(listings, scan)
        unused = [self._unused(listing, scan, superseded) for listing in listings]
        due = self._due(set().union(*unused), only_waiting)
        freed = 0
        for listing, segments in zip(listings, unused, strict=True):
            if segments & due:
                with holds.deleting(listing.folder):
                    listed = {segment: listing.listed[segment] for segment in segments & due}
                    now = FolderListing(listing.folder, listed)
                    freed += listing.delete(self._unused(now, scan, superseded))
            if stated:
                for holder in superseded & listing.leases.keys():
                    leases.remove(listing.folder, holder)
                listing.tidy()
        return freed

    def _due(self, unused: set[Segment], only_waiting: bool) -> set[Segment]:
        """Start the wait of the segments that are newly unused, and give those that have waited."""
        waiting = {segment: one for segment, one in self._waiting.items() if segment in unused}
        if not only_waiting:
            now = _Unused(frozenset(self._reads()), time.monotonic())
            waiting |= dict.fromkeys(unused - waiting.keys(), now)
        expired = self._expired() if waiting else bool
        due = {segment for segment, one in waiting.items() if expired(one)}
        self._waiting = {segment: one for segment, one in waiting.items() if segment not in due}
        return due

    def _restate(self, listings: list[FolderListing], scan: Scan) -> bool:
        """State what is needed, and stay in the folders that have something left to prune."""
        recorded, folders = set(), set()
        for listing in listings:
            runs = {listed.run for listed in listing.listed.values()}
            recorded |= runs
            if not runs.isdisjoint({self._run, *self._senders}):
                folders.add(listing.folder)
        return self._leases.replace(scan.borrowed, folders, senders=self._senders & recorded)
