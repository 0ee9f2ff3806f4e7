"""What a storage needs, as stated by each process that serves it, in each folder that it names.

A run is the recording of one storage. Its segments are its own until it ends, so a lease lists
only the others that its rows name, and those of rows on their way in.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, NamedTuple

from lazyclip._io import paths
from lazyclip._pruning import holds
from lazyclip._pruning.holds import Needs
from lazyclip._runtime import files
from lazyclip._sources import folder_lock
from lazyclip._sources.track import WRITER_DIGITS, Segment

LEASE, LOCK = ".lease", ".lock"


class Lease(NamedTuple):
    run: str
    in_buffer: bool  # False for a recorder that only sends its references on.
    tracks: dict[str, int]  # The first segment held of each track. All later ones are held too.
    segments: frozenset[Segment] = frozenset()
    host: str | None = None  # None before version 3.
    home: str | None = None  # The folder that the run records in.
    folder: str | None = None  # The folder that this was written in, which may since have moved.
    memmap: str | None = None  # A file of a memmap storage, which outlasts its processes.
    saving: bool = False  # A save or a load is under way, so the run keeps all its segments.
    prunes: bool = False
    senders: frozenset[str] = frozenset()  # The runs that sent it rows, which it prunes too.

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Lease:
        known = {name: fields[name] for name in cls._fields if name in fields}
        known["segments"] = holds.segments_in(fields)
        known["senders"] = frozenset(fields.get("senders", ()))
        if fields.get("place"):  # Version 2.
            known["memmap"], _, known["folder"], _ = fields["place"]
        return cls(**known)

    def covers(self, segment: Segment, run: str) -> bool:
        """Whether it holds a segment that `run` recorded."""
        if segment in self.segments or (self.saving and run == self.run):
            return True
        return segment.track in self.tracks and segment.number >= self.tracks[segment.track]

    def has_memmap(self, folder: str) -> bool:
        """Whether its memmap storage is still there. In doubt, it is."""
        if self.memmap is None or self.folder is None:
            return False
        if folder not in map(os.path.realpath, paths.candidates(self.folder)):
            return True  # The storage may have moved with the videos.
        return not all(map(_is_gone, paths.candidates(self.memmap)))


def _is_gone(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def is_locked(folder: str, holder: str) -> bool:
    """Whether a process that this host can see has the lease. True if there are no locks to ask."""
    try:
        with files.locked(holds.path(folder, holder + LOCK), shared=True, wait=False) as lock:
            return lock is not files.Lock.TAKEN
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def remove(folder: str, holder: str) -> None:
    holds.remove(folder, holder + LEASE)
    holds.remove(folder, holder + LOCK)


class _LeaseLock:
    """Held for as long as its file is open, here or in a process forked from here."""

    def __init__(self, folder: str, holder: str) -> None:
        self._folder, self._holder, self._pid = folder, holder, os.getpid()
        self._file: BinaryIO | None = None
        self.outlasts = False  # The lease still says something once its process has ended.

    def take(self) -> None:
        name = holds.path(self._folder, self._holder + LOCK)
        if self._file is None or not os.path.exists(name):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            folder_lock.enter(self._folder, create=True)
            file = open(name, "ab", buffering=0)  # noqa: SIM115
            files.lock(file.fileno())
            self._file = file

    def release(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
            mine = self._pid == os.getpid() and not self.outlasts
            if mine and not is_locked(self._folder, self._holder):
                remove(self._folder, self._holder)


class LeaseHolder:
    """One lease, which is live for as long as this object."""

    def __init__(self, folder: str, lease: Lease) -> None:
        self.folder, self.run = folder, lease.run
        self.lease = lease._replace(folder=folder)
        self.id = secrets.token_hex(WRITER_DIGITS // 2)
        self._published: Lease | None = None
        self._turn = threading.Lock()
        self._lock = _LeaseLock(folder, self.id)
        self.release = weakref.finalize(self, self._lock.release)

    def update(self, **changes: Any) -> None:
        with self._turn:
            self.lease = lease = self.lease._replace(**changes)
            if lease == self._published:
                return
            self._published = None
            self._lock.take()
            says_more = lease.prunes or lease.memmap or lease.segments
            self._lock.outlasts = lease.in_buffer and bool(says_more)
            holds.store(self.folder, self.id + LEASE, lease._asdict())
            self._published = lease

    def announce(self, **changes: Any) -> bool:
        """Like `update`, but a folder that can't be written to can still be sampled."""
        try:
            self.update(**changes)
        except OSError:
            return False
        return True


class Leases:
    """The leases of one process for one storage. They never say less than its rows need."""

    def __init__(self, home: str, run: str, *, in_buffer: bool) -> None:
        self.run = run
        self.home = LeaseHolder(home, Lease(run, in_buffer, {}, host=holds.this_host(), home=home))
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
        holders = {home: self.home}
        for folder in filter(os.path.isdir, {*needs, *folders} - {home}):
            segments = needs.get(folder, frozenset())
            lease = self.home.lease._replace(tracks={}, segments=segments, folder=folder)
            holders[folder] = self.holders.get(folder) or LeaseHolder(folder, lease)
            stated &= holders[folder].announce(**lease._asdict()) or not holds.writable(folder)
        before, self.holders = self.holders, holders
        for folder in before.keys() - holders.keys():
            before[folder].release()
            remove(folder, before[folder].id)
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

    def replace(self, needs: Needs, folders: Collection[str] = (), **changes: Any) -> bool:
        """State what the scan found, stay in `folders`, and say whether that could be written."""
        with self._turn:
            return self._publish(holds.merged(needs, self._unseen), folders, **changes)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Keep every process from pruning the run while the block saves or loads its rows."""
        try:
            self.announce(saving=True)
            holds.await_deleters(self.home.folder)
            yield
        finally:
            self.announce(saving=False)

    def release(self) -> None:
        for holder in self.holders.values():
            holder.release()
