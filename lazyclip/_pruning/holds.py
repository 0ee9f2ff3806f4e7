"""The small files in a folder's `holds/`, and the lock that orders them against deletions."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from lazyclip._io import paths
from lazyclip._runtime import files
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources import folder_lock
from lazyclip._sources.track import Segment
from lazyclip.errors import DamagedVideoError

T = TypeVar("T")

VERSION = 3
_MUTEX = "deleting"

# Segments, by the real path of their folder.
Needs = Mapping[str, frozenset[Segment]]


def merged(*needs: Needs) -> Needs:
    found: dict[str, frozenset[Segment]] = {}
    for one in needs:
        for folder, segments in one.items():
            found[folder] = found.get(folder, frozenset()) | segments
    return found


def segments_in(fields: dict[str, Any]) -> frozenset[Segment]:
    return frozenset(map(Segment._make, fields["segments"]))


def this_host() -> str:
    """Equal only for processes of one running kernel, which see each other's locks."""
    return f"{socket.gethostname()} {_boot_id()}"


@functools.cache
def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def located(folder: str) -> str:
    """Where a folder is now, by one name however it is reached."""
    return os.path.realpath(next(filter(os.path.isdir, paths.candidates(folder)), folder))


def writable(folder: str) -> bool:
    return os.access(path(folder, "") if names(folder) else folder, os.W_OK)


def path(folder: str, name: str) -> str:
    return os.path.join(folder, folder_lock.LEASES, name)


def names(folder: str) -> list[str]:
    try:
        # This leaves out the files that macOS adds to a copy.
        return [name for name in os.listdir(path(folder, "")) if not name.startswith("._")]
    except (FileNotFoundError, NotADirectoryError):
        return []


def store(folder: str, name: str, fields: dict[str, Any]) -> None:
    with files.replacing(path(folder, name), durable=True) as draft:
        draft.write_text(json.dumps({"version": VERSION, **fields}, default=sorted))


def remove(folder: str, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path(folder, name))


def load(folder: str, name: str, build: Callable[[dict[str, Any]], T]) -> T | None:
    """What `build` makes of a hold's JSON, unless the hold has just been removed."""
    file = path(folder, name)
    try:
        fields = json.loads(Path(file).read_bytes())
        version = fields["version"]
        if version <= VERSION:
            return build(fields)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise DamagedVideoError(
            f"{file} is damaged, so there is no telling which segments it keeps, and none were "
            "pruned. Restore it, or delete it if what it stands for is no longer needed."
        ) from None
    refuse_newer(file, version, VERSION)
    raise AssertionError


@contextlib.contextmanager
def deleting(folder: str) -> Iterator[None]:
    """For a block that reads the holds and deletes by them, apart from any `await_deleters`."""
    # A forked child would share the lock, and keep it if this process were killed.
    with no_fork(), files.locked(path(folder, _MUTEX)):
        yield


def await_deleters(folder: str) -> None:
    """Once this returns, whoever deletes has read the holds that were stored before it."""
    with no_fork(), contextlib.suppress(OSError), files.locked(path(folder, _MUTEX), shared=True):
        pass
