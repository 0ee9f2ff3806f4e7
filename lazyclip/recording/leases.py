"""What a storage needs, as stated by each process that serves it, in each folder that it names.

A run is the recording of one storage. Its segments are its own until it ends, so a lease lists
only the others that its rows name, and those of rows on their way in.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

from lazyclip._sources import folder_lock
from lazyclip._sources.track import WRITER_DIGITS, Segment
from lazyclip.recording import holds
from lazyclip.recording.holds import Needs
from lazyclip.recording.places import Place

if sys.platform != "win32":
    import fcntl

LEASE, LOCK = ".lease", ".lock"


class Lease(NamedTuple):
    run: str
    in_buffer: bool  # False for a recorder that only sends its references on.
    tracks: dict[str, int]  # The first segment held of each track. All later ones are held too.
    segments: frozenset[Segment] = frozenset()
    home: str | None = None  # The folder that the run records in.
    place: Place | None = None  # Of a memmap storage, which outlasts its processes.
    saving: bool = False  # A save is reading rows that other processes may be writing.
    prunes: bool = False
    # If it prunes: the runs that it resumed, those that sent it rows, and the folders it prunes.
    adopted: frozenset[str] = frozenset()
    senders: frozenset[str] = frozenset()
    folders: frozenset[str] = frozenset()

    def covers(self, segment: Segment) -> bool:
        first = self.tracks.get(segment.track)
        return (
            self.saving or segment in self.segments or (first is not None and segment[1] >= first)
        )


def _build(fields: dict[str, Any]) -> Lease:
    del fields["version"]
    sets = {name: frozenset(fields.get(name, ())) for name in ("adopted", "senders", "folders")}
    segments, place = holds.as_segments(fields["segments"]), Place.parse(fields.get("place"))
    fields.update(sets, segments=segments, place=place)
    return Lease(**fields)


@functools.lru_cache(maxsize=256)
def parse(file: str, text: bytes) -> Lease:
    return holds.fields_of(file, text, _build)


def is_locked(folder: str, holder: str) -> bool:
    """Whether the lease's process is alive."""
    try:
        with open(holds.path(folder, holder + LOCK)) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except FileNotFoundError:
        return False
    except OSError:
        return True  # Also where the file system has no locks to ask.
    return False


def remove(folder: str, holder: str) -> None:
    holds.remove(folder, holder + LEASE)
    holds.remove(folder, holder + LOCK)


class _Lock:
    """Held for as long as its file is open, here or in a process forked from here."""

    def __init__(self, folder: str, holder: str) -> None:
        self.folder, self.holder, self.pid = folder, holder, os.getpid()
        self.file: Any = None
        self.outlasts = False  # The lease still says something once its process has ended.

    def take(self) -> None:
        name = holds.path(self.folder, self.holder + LOCK)
        if self.file is None or not os.path.exists(name):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            folder_lock.enter(self.folder, create=True)
            file = open(name, "ab", buffering=0)  # noqa: SIM115
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            self.file = file

    def release(self) -> None:
        file, self.file = self.file, None
        if file is not None:
            file.close()
            mine = self.pid == os.getpid() and not self.outlasts
            if mine and not is_locked(self.folder, self.holder):
                remove(self.folder, self.holder)


class LeaseHolder:
    """One lease, which is live for as long as this object."""

    def __init__(self, folder: str, lease: Lease) -> None:
        self.folder, self.run, self.lease = folder, lease.run, lease
        self.id = secrets.token_hex(WRITER_DIGITS // 2)
        self._published: Lease | None = None
        self._turn, self._lock = threading.Lock(), _Lock(folder, self.id)
        self.release = weakref.finalize(self, self._lock.release)

    def update(self, **changes: Any) -> None:
        with self._turn:
            self.lease = lease = self.lease._replace(**changes)
            if lease == self._published:
                return
            self._published = None
            self._lock.take()
            self._lock.outlasts = lease.in_buffer and bool(
                lease.prunes or lease.place or lease.segments
            )
            holds.store(self.folder, self.id + LEASE, lease._asdict())
            self._published = lease

    def announce(self, **changes: Any) -> bool:
        """Like `update`, but a folder that can't be written to can still be sampled."""
        try:
            self.update(**changes)
        except OSError:
            return False
        return True


class Statement:
    """The leases of one process for one storage. They never say less than its rows need."""

    def __init__(self, home: str, run: str, in_buffer: bool) -> None:
        self.home = LeaseHolder(home, Lease(run, in_buffer, {}, home=home))
        self.holders = {home: self.home}
        self._turn = threading.Lock()
        self._arriving: dict[threading.Thread, Needs] = {}
        self._unseen: Needs = {}  # What the scan under way may miss.

    def needs(self) -> Needs:
        listed = self.holders.items()
        return {folder: holder.lease.segments for folder, holder in listed if holder.lease.segments}

    def _publish(self, needs: Needs, folders: Collection[str], /, **changes: Any) -> bool:
        home = self.home.folder
        stated = self.home.announce(segments=needs.get(home, frozenset()), **changes)
        shared = self.home.lease._replace(tracks={})._asdict()
        place = shared.pop("place")
        holders = {home: self.home}
        for folder in filter(os.path.isdir, {*needs, *folders} - {home}):
            holder = holders[folder] = self.holders.get(folder) or LeaseHolder(
                folder, self.home.lease
            )
            here = {"segments": needs.get(folder, frozenset())}
            done = holder.announce(**shared | here, place=place and place._replace(folder=folder))
            stated &= done or not holds.writable(folder)
        left, self.holders = self.holders, holders
        for folder in left.keys() - holders.keys():
            left[folder].release()
            remove(folder, left[folder].id)
        return stated

    def announce(self, **changes: Any) -> None:
        with self._turn:
            self._publish(self.needs(), self.holders, **changes)

    def add(self, needs: Needs) -> None:
        """State what the calling thread is about to store."""
        with self._turn:
            thread, before = threading.current_thread(), self.needs()
            self._arriving[thread] = holds.merged(self._arriving.get(thread, {}), needs)
            self._unseen = holds.merged(self._unseen, needs)
            self._publish(holds.merged(before, needs), self.holders)
        for folder, segments in needs.items():
            if not segments <= before.get(folder, frozenset()):
                holds.await_deleters(folder)

    def stored(self) -> None:
        """Note that the calling thread has no rows on their way to the storage."""
        self._arriving.pop(threading.current_thread(), None)

    def scan_begins(self) -> None:
        with self._turn:
            for thread in list(self._arriving):
                if not thread.is_alive():
                    del self._arriving[thread]
            self._unseen = holds.merged(*self._arriving.copy().values())

    def replace(self, needs: Needs, **changes: Any) -> bool:
        """State what the scan found, and say whether that could be written."""
        with self._turn:
            folders = changes.get("folders", ())
            return self._publish(holds.merged(needs, self._unseen), folders, **changes)

    def release(self) -> None:
        for holder in self.holders.values():
            holder.release()
