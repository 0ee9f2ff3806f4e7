"""One reading of a folder: its segments, and the owners that hold them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable
from functools import cached_property

from lazyclip._sources import segment_index
from lazyclip._sources.track import INDEX, VIDEO, Listed, Segment, list_segments
from lazyclip.errors import VideoAccessError
from lazyclip.recording import holds, leases, saves
from lazyclip.recording.leases import Lease
from lazyclip.recording.saves import Save

# After this long, a file that was being made in `holds/` is taken for a killed process's.
_LITTER_SECONDS = 3600


class Ledger:
    """Segments are listed before holds are read, and a hold is stated before its segments exist."""

    def __init__(self, folder: str, listed: dict[Segment, Listed] | None = None) -> None:
        self.folder, self.listed = folder, list_segments(folder) if listed is None else listed
        self.leases: dict[str, Lease] = {}
        self.live: set[str] = set()  # The leases whose process is alive.
        self.saves: dict[str, Save] = {}
        self.lent: set[str] = set()  # Version 1: runs whose rows another buffer took.
        self._others: list[str] = []
        for name in holds.names(folder):
            stem, suffix = os.path.splitext(name)
            if suffix == leases.LEASE:
                # Asked first, so that the lease of an ended process is its last word.
                locked = leases.is_locked(folder, stem)
                if lease := holds.load(folder, name, leases.parse):
                    self.leases[stem] = lease._replace(saving=lease.saving and locked)
                    self.live |= {stem} if locked else set()
            elif suffix == saves.SUFFIX and (save := holds.load(folder, name, saves.parse)):
                self.saves[stem] = save
            elif suffix == ".lent":
                self.lent.add(stem)
            elif suffix in (leases.LOCK, ".draft"):
                self._others.append(name)

    @cached_property
    def running(self) -> set[str]:
        return {self.leases[holder].run for holder in self.live}

    @cached_property
    def _lasting(self) -> set[str]:
        stored = (one for one in self.leases.values() if one.run not in self.running)
        return self.running | {s.run for s in stored if s.place and s.place.is_there(self.folder)}

    @cached_property
    def standing(self) -> dict[str, Lease]:
        """The leases of storages that still exist, in a process or in memmap files."""
        lasting = set(self._lasting)
        for lease in self.leases.values():
            # An ended worker may have been the only one to name this folder so far.
            if lease.run not in lasting and lease.segments and lease.home and not lease.prunes:
                lasting |= Ledger(holds.located(lease.home))._lasting & {lease.run}
        return {holder: one for holder, one in self.leases.items() if one.run in lasting}

    def given_up(self, lease: Lease, holder: str) -> frozenset[str]:
        """The runs that, by this lease, keep nothing once they have ended."""
        if not lease.prunes:
            return frozenset()
        senders = frozenset() if holder in self.standing else lease.senders
        return ((lease.adopted | senders) - self.lent) | {lease.run}

    @cached_property
    def prunable_runs(self) -> set[str]:
        return set().union(*(self.given_up(one, holder) for holder, one in self.leases.items()))

    @cached_property
    def kept_saves(self) -> dict[str, Save]:
        found = self.saves.items()
        return {n: s for n, s in found if s.place is None or s.place.is_there(self.folder)}

    def release(self, names: Collection[str]) -> None:
        for name in self.saves.keys() & names:
            holds.remove(self.folder, name + saves.SUFFIX)
            self.kept_saves.pop(name, None)
            del self.saves[name]

    @staticmethod
    def uncovered(segments: Iterable[Segment], among: Collection[Lease]) -> set[Segment]:
        return {segment for segment in segments if not any(one.covers(segment) for one in among)}

    def unstated(self, segments: Iterable[Segment], among: Collection[Lease]) -> set[Segment]:
        """Those of `segments` that no checkpoint and none of the leases `among` names."""
        saved = (save.segments for save in self.kept_saves.values())
        return self.uncovered(set(segments).difference(*saved), among)

    def linked(self) -> set[str]:
        """The folders that ended runs pruned from here, and that now fall to whoever prunes it."""
        ended = (one for holder, one in self.leases.items() if holder not in self.live)
        return {holds.located(folder) for lease in ended for folder in lease.folders}

    def delete(self, segments: Iterable[Segment]) -> int:
        """Returns the bytes freed."""
        return sum(_delete(self.listed.pop(segment).path) for segment in segments)

    def tidy(self) -> None:
        """Remove the holds that no longer say anything."""
        self.release(self.saves.keys() - self.kept_saves.keys())
        if ended := self.leases.keys() - self.standing.keys():
            runs = {listed.run for listed in self.listed.values()}
            for holder in ended:
                if runs.isdisjoint(self.given_up(self.leases[holder], holder)):
                    leases.remove(self.folder, holder)
        for name in self._others:
            if (stem := name.removesuffix(leases.LOCK)) not in self.leases:
                with contextlib.suppress(OSError):
                    age = time.time() - os.path.getmtime(holds.path(self.folder, name))
                    if age > _LITTER_SECONDS and not leases.is_locked(self.folder, stem):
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
    # The index last, so that a crash here leaves something for the next survey to find.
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
