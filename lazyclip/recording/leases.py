"""What keeps a segment from being pruned, as small JSON files in the folder's `holds/`.

    <id>.lease + <id>.lock   What a live recorder needs. Void once nothing holds the lock.
    <run>-<time>.checkpoint  What a checkpoint needs. It stands until it is released.
    <run>.lent               Another buffer took rows from this run, so no one inherits it.

A run is one buffer's recording: the workers that write to the buffer share it.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources import folder_lock
from lazyclip._sources.track import FAMILY_DIGITS, VERSION, WRITER_DIGITS, Segment
from lazyclip.errors import DamagedVideoError

if sys.platform != "win32":
    import fcntl


def new_run(relative: str = "") -> str:
    family = relative[:FAMILY_DIGITS]
    return family + secrets.token_hex(8)[len(family) :]


def _folder(folder: str) -> str:
    return os.path.join(folder, folder_lock.LEASES)


def _files(folder: str, suffix: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(_folder(folder)), f"[0-9a-f]*{suffix}"))


def _store(path: str, **fields: Any) -> None:
    draft = f"{path}.{secrets.token_hex(4)}.draft"
    try:
        with open(draft, "w") as file:
            json.dump({"version": VERSION, **fields}, file)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _load(path: str) -> dict[str, Any] | None:
    try:
        with open(path) as file:
            fields = json.load(file)
        version = fields["version"]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise DamagedVideoError(
            f"{path} is damaged, so there is no telling which segments it keeps, and none were "
            "pruned. Restore it, or delete it if its checkpoint is no longer needed."
        ) from None
    refuse_newer(path, version, VERSION)
    return fields


def _segments(fields: dict[str, Any]) -> frozenset[Segment]:
    return frozenset(Segment(*pair) for pair in fields["segments"])


class Lease(NamedTuple):
    run: str
    in_buffer: bool  # False for a recorder that only sends its references on.
    tracks: dict[str, int]  # The first segment held of each track. All later ones are held too.
    segments: frozenset[Segment]

    def covers(self, segment: Segment) -> bool:
        first = self.tracks.get(segment.track)
        return segment in self.segments or (first is not None and segment.number >= first)


def _release(stem: str, descriptor: int, pid: int) -> None:
    os.close(descriptor)
    if pid == os.getpid():
        _alive(stem)


def _alive(stem: str) -> bool:
    """Whether a lease is in force. Removes it if not."""
    try:
        with open(stem + ".lock") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        pass
    except OSError:
        return True  # Also where the file system has no locks to ask.
    for suffix in (".lease", ".lock"):
        with contextlib.suppress(OSError):
            os.unlink(stem + suffix)
    return False


class LeaseHolder:
    """A lease that lasts as long as this object, here or in a process forked from here."""

    def __init__(self, folder: str, run: str, in_buffer: bool = False) -> None:
        self.folder, self.run = folder, run
        self.id = secrets.token_hex(WRITER_DIGITS // 2)
        self.lease = Lease(run, in_buffer, {}, frozenset())
        self._published: Lease | None = None
        self._lock = threading.Lock()
        self.release: Any = None

    def announce(self, **changes: Any) -> None:
        # A folder that can't be written to can still be sampled, and no one here can prune it.
        with contextlib.suppress(OSError):
            self.update(**changes)

    def update(self, **changes: Any) -> None:
        with self._lock:
            self.lease = lease = self.lease._replace(**changes)
            if lease == self._published:
                return
            stem = os.path.join(_folder(self.folder), self.id)
            if self.release is None:
                os.makedirs(_folder(self.folder), exist_ok=True)
                folder_lock.enter(self.folder, create=True)
                descriptor = os.open(stem + ".lock", os.O_RDWR | os.O_CREAT, 0o666)
                self.release = weakref.finalize(self, _release, stem, descriptor, os.getpid())
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            _store(stem + ".lease", **lease._replace(segments=sorted(lease.segments))._asdict())  # type: ignore[arg-type]
            self._published = lease


def in_force(folder: str) -> dict[str, Lease]:
    """The leases in force, by the id of their holder."""
    found = {}
    for path in _files(folder, ".lease"):
        stem = path.removesuffix(".lease")
        if _alive(stem) and (fields := _load(path)):
            lease = Lease(fields["run"], fields["in_buffer"], fields["tracks"], _segments(fields))
            found[os.path.basename(stem)] = lease
    return found


def _checkpoints(folder: str, runs: Iterable[str]) -> list[str]:
    """Those of `runs`, oldest first."""
    names = tuple(f"{run}-" for run in runs)
    mine = [p for p in _files(folder, ".checkpoint") if os.path.basename(p).startswith(names)]
    return sorted(mine, key=lambda path: path.rpartition("-")[2])


def add_checkpoint(folder: str, run: str, segments: frozenset[Segment]) -> None:
    latest = _checkpoints(folder, [run])[-1:]
    if not segments or any((f := _load(p)) and _segments(f) == segments for p in latest):
        return
    os.makedirs(_folder(folder), exist_ok=True)
    path = os.path.join(_folder(folder), f"{run}-{time.time_ns():020}.checkpoint")
    _store(path, segments=sorted(segments))


def release_checkpoints(folder: str, runs: Iterable[str], keep: int) -> None:
    mine = _checkpoints(folder, runs)
    for path in mine[: max(len(mine) - keep, 0)]:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def checkpointed(folder: str) -> set[Segment]:
    loaded = map(_load, _files(folder, ".checkpoint"))
    return set().union(*(_segments(fields) for fields in loaded if fields))


def mark_lent(folder: str, run: str) -> None:
    _store(os.path.join(_folder(folder), f"{run}.lent"))


def lent(folder: str) -> set[str]:
    return {os.path.basename(path).removesuffix(".lent") for path in _files(folder, ".lent")}
