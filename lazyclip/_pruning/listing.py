"""One reading of a folder: its segments, and the holds on them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable
from functools import cached_property

from lazyclip._pruning import holds, leases
from lazyclip._pruning.leases import Lease
from lazyclip._runtime.files import DRAFT
from lazyclip._sources import segment_index
from lazyclip._sources.track import INDEX, VIDEO, Listed, Segment, list_segments
from lazyclip.errors import VideoAccessError

# Before version 3, checkpoints borrowed their frames from the folder, and left these files there.
CHECKPOINT, LENT = ".checkpoint", ".lent"
# After this long, a file that was being made in `holds/` is taken for a killed process's.
_LITTER_SECONDS = 3600


class FolderListing:
    """Segments are listed before holds are read, and a hold is stated before its segments exist."""

    def __init__(self, folder: str, listed: dict[Segment, Listed] | None = None) -> None:
        self.folder = folder
        self.listed = list_segments(folder) if listed is None else listed
        self.leases: dict[str, Lease] = {}
        self.locked: set[str] = set()  # The leases whose process is known to be alive.
        self.dead: set[str] = set()  # Those whose process is known to have ended.
        self.checkpoints: dict[str, frozenset[Segment]] = {}
        self.lent: set[str] = set()  # Runs whose rows another buffer took.
        self._litter: list[str] = []
        for name in holds.names(folder):
            stem, suffix = os.path.splitext(name)
            if suffix == leases.LEASE:
                self._read_lease(stem)
            elif suffix == CHECKPOINT:
                self.checkpoints[stem] = holds.load(folder, name, holds.segments_in) or frozenset()
            elif suffix == LENT:
                self.lent.add(stem)
            elif suffix in (leases.LOCK, DRAFT):
                self._litter.append(name)

    def _read_lease(self, holder: str) -> None:
        # Asked first, so that the lease of an ended process is its last word.
        locked = leases.is_locked(self.folder, holder)
        lease = holds.load(self.folder, holder + leases.LEASE, Lease.parse)
        if lease is None:
            return
        if locked:
            self.locked.add(holder)
        elif lease.host == holds.this_host():  # On some mounts, locks don't reach other hosts.
            self.dead.add(holder)
            lease = lease._replace(saving=False)
        self.leases[holder] = lease

    @cached_property
    def running(self) -> set[str]:
        """The runs that have a process which may be alive."""
        return {lease.run for holder, lease in self.leases.items() if holder not in self.dead}

    @cached_property
    def _lasting(self) -> set[str]:
        ended = (lease for lease in self.leases.values() if lease.run not in self.running)
        return self.running | {lease.run for lease in ended if lease.has_memmap(self.folder)}

    @cached_property
    def standing(self) -> dict[str, Lease]:
        """The leases of storages that may still exist, in a process or in memmap files."""
        lasting = set(self._lasting)
        for lease in self.leases.values():
            # An ended worker may have been the only one to name this folder so far.
            if lease.run not in lasting and lease.home and lease.home != lease.folder:
                at_home = FolderListing(holds.located(lease.home), {})
                lasting |= at_home._lasting & {lease.run}
        return {holder: lease for holder, lease in self.leases.items() if lease.run in lasting}

    @cached_property
    def abandoned(self) -> set[str]:
        """The runs that keep nothing: they pruned, or sent their rows to one that did, and died."""
        runs: set[str] = set()
        for holder, lease in self.leases.items():
            if lease.prunes and holder not in self.standing:
                runs |= {lease.run, *lease.senders}
        return runs - {lease.run for lease in self.standing.values()}

    def covered(self, segments: Iterable[Segment], among: Collection[Lease]) -> set[Segment]:
        """Those of `segments` that one of the leases `among` holds."""
        return {
            segment
            for segment in segments
            if any(lease.covers(segment, self.listed[segment].run) for lease in among)
        }

    def unheld(self, segments: Iterable[Segment], among: Collection[Lease]) -> set[Segment]:
        """Those of `segments` that no old checkpoint and none of the leases `among` holds."""
        free = {segment for segment in segments if self.listed[segment].run not in self.lent}
        free = free.difference(*self.checkpoints.values())
        return free - self.covered(free, among)

    def delete(self, segments: Iterable[Segment]) -> int:
        """Returns the bytes freed."""
        return sum(_delete(self.listed.pop(segment).path) for segment in segments)

    def tidy(self) -> None:
        """Remove the holds that no longer say anything."""
        recorded = {listed.run for listed in self.listed.values()}
        for holder in self.leases.keys() - self.standing.keys():
            lease = self.leases[holder]
            if not lease.prunes or recorded.isdisjoint({lease.run, *lease.senders}):
                leases.remove(self.folder, holder)
        for name in self._litter:
            holder = name.removesuffix(leases.LOCK)
            if holder not in self.leases:
                with contextlib.suppress(OSError):
                    age = time.time() - os.path.getmtime(holds.path(self.folder, name))
                    if age > _LITTER_SECONDS and not leases.is_locked(self.folder, holder):
                        holds.remove(self.folder, name)


def size_of(path: str) -> int:
    """Of a segment's files."""
    size = 0
    for suffix in (VIDEO, INDEX):
        with contextlib.suppress(FileNotFoundError):
            size += os.path.getsize(path + suffix)
    return size


def _delete(path: str) -> int:
    size = size_of(path)
    # An empty index alone is a segment whose writer was killed as it began.
    if size and not segment_index.is_ours(path):
        return 0
    # The index last, so that a crash here leaves something for the next pass to find.
    for name in (path + VIDEO, path + INDEX):
        try:
            os.unlink(name)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise VideoAccessError(
                f"{name} can't be pruned: {error.strerror}. Check the folder's permissions."
            ) from error
    return size
