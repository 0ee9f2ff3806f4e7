"""The small JSON files in a folder's `holds/`, in which owners state what they need."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from lazyclip._io import paths
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources import folder_lock
from lazyclip._sources.track import FAMILY_DIGITS, Segment
from lazyclip.errors import DamagedVideoError

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

VERSION = 2
_MUTEX = "deleting"

# Segments, by the real path of their folder.
Needs = Mapping[str, frozenset[Segment]]


def merged(*needs: Needs) -> Needs:
    found: dict[str, frozenset[Segment]] = {}
    for folder, segments in (item for one in needs for item in one.items()):
        found[folder] = found[folder] | segments if folder in found else segments
    return found


def as_segments(pairs: Iterable[Any]) -> frozenset[Segment]:
    return frozenset(map(Segment._make, pairs))


def new_run(relative: str = "") -> str:
    family = relative[:FAMILY_DIGITS]
    return family + secrets.token_hex(8)[len(family) :]


def located(folder: str) -> str:
    """Where a folder is now, by one name however it is reached."""
    return os.path.realpath(next(filter(os.path.isdir, paths.candidates(folder)), folder))


def is_read_only(folder: str, error: OSError) -> bool:
    return error.errno in (errno.EROFS, errno.EACCES, errno.EPERM) and not writable(folder)


def writable(folder: str) -> bool:
    return os.access(path(folder, "") if names(folder) else folder, os.W_OK)


def path(folder: str, name: str) -> str:
    return os.path.join(folder, folder_lock.LEASES, name)


def names(folder: str) -> list[str]:
    try:
        # A leading dot marks the files that macOS adds to a copy.
        return [name for name in os.listdir(path(folder, "")) if not name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return []


def store(folder: str, name: str, fields: dict[str, Any]) -> None:
    target = path(folder, name)
    draft = f"{target}.{secrets.token_hex(4)}.draft"
    try:
        with open(draft, "w") as file:
            file.write(json.dumps({"version": VERSION, **fields}, default=sorted))
        os.replace(draft, target)
    except BaseException:
        remove(folder, os.path.basename(draft))
        raise


def remove(folder: str, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path(folder, name))


def load(folder: str, name: str, parse: Callable[[str, bytes], T]) -> T | None:
    try:
        with open(path(folder, name), "rb") as file:
            return parse(path(folder, name), file.read())
    except FileNotFoundError:
        return None


def fields_of(file: str, text: bytes, build: Callable[[dict[str, Any]], T]) -> T:
    try:
        fields = json.loads(text)
        if (version := fields["version"]) <= VERSION:
            return build(fields)
    except (ValueError, KeyError, TypeError):
        raise DamagedVideoError(
            f"{file} is damaged, so there is no telling which segments it keeps, and none were "
            "pruned. Restore it, or delete it if what it stands for is no longer needed."
        ) from None
    refuse_newer(file, version, VERSION)
    raise AssertionError


def deleting(folder: str, action: Callable[[], T]) -> T:
    """Run `action`, which reads the holds and deletes by them, apart from any `await_deleters`."""
    # A forked child would share the lock, and keep it if this process were killed.
    with no_fork(), open(path(folder, _MUTEX), "a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        return action()


def await_deleters(folder: str) -> None:
    """Once this returns, whoever deletes has read the holds that were stored before it."""
    with no_fork(), contextlib.suppress(OSError), open(path(folder, _MUTEX)) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
