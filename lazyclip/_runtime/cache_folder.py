"""The folder that `LAZYCLIP_CACHE` names. A failure in it is a cache miss.

Only its user can read it. Indexes and datasets' columns are trimmed to a bound, the least recently
read first. The ranges of remote files have a bound of their own, and the list of long paths stays,
since references depend on it.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from lazyclip._runtime import files
from lazyclip._runtime.process import per_process
from lazyclip._runtime.settings import CACHE_FOLDER_BYTES, cache_root

_TRIMMED = ("index-*", "datasets-*")

# For each cache folder: how much this process may still add before it trims again.
_allowances = per_process(dict[Path, int], inherited=True)


def load(name: str) -> bytes | None:
    try:
        return (cache_root() / name).read_bytes()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise  # The entry may well be there.
        return None


def store(name: str, data: bytes, alias: str | None = None) -> bool:
    """Write atomically, under a second name too if one is given. False if it failed."""
    path = cache_root() / name
    try:
        make_folder(path.parent)
        _make_room(len(data))
        _publish(path, data)
        if alias is not None:
            _publish(cache_root() / alias, data, same_as=path)
    except OSError:
        return False
    return True


def make_folder(folder: Path) -> None:
    for each in cache_root(), folder:
        each.mkdir(0o700, parents=True, exist_ok=True)


def _make_room(nbytes: int) -> None:
    root, limit = cache_root(), CACHE_FOLDER_BYTES.value
    left = _allowances().get(root, -1) - nbytes
    if left < 0:
        left = limit // 16
        _trim(limit - left - nbytes)
    _allowances()[root] = left


def entries() -> list[tuple[Path, os.stat_result]]:
    """The files that are subject to the bound, each under all of its names."""
    found = []
    for pattern in _TRIMMED:
        for path in cache_root().glob(f"{pattern}/*"):
            with suppress(OSError):
                found.append((path, path.stat()))
    return found


def _trim(limit: int) -> None:
    """Deleting an entry does no harm to the processes that have it mapped."""
    kept = 0
    for path, info in sorted(entries(), key=lambda entry: -_last_use(entry[1])):
        with suppress(OSError):
            if path.suffix == files.DRAFT:
                with open(path, "rb") as draft:  # Its writer holds a lock for as long as it lives.
                    if files.lock(draft.fileno(), shared=True, wait=False) is files.Lock.TAKEN:
                        path.unlink()
                continue
            kept += info.st_size // info.st_nlink
            if kept > limit and path.suffix != ".lock":
                path.unlink()
            elif info.st_mode & 0o077:  # An earlier release wrote it.
                path.chmod(0o600)


def _last_use(info: os.stat_result) -> float:
    return max(info.st_atime, info.st_mtime)


def _publish(target: Path, data: bytes, same_as: Path | None = None) -> None:
    """Leave an equal file in place: on NFS, replacing it would take it from under its mappings."""
    with suppress(OSError):
        if target.stat().st_size == len(data) and target.read_bytes() == data:
            return
    with ExitStack() as held, files.replacing(target, durable=False) as draft:
        if same_as is not None:
            with suppress(OSError):
                os.link(same_as, draft)
        if not draft.exists():
            draft.touch(0o600)
            held.enter_context(files.locked(draft))  # Until it has its name.
            draft.write_bytes(data)


def map_file(descriptor: int, size: int) -> memoryview | None:
    """A read-only mapping, if the system grants one. `mmap.mmap` would hold a descriptor open."""
    if os.name != "posix":
        return None
    libc, length = ctypes.CDLL(None), ctypes.c_size_t(size)
    libc.mmap.restype = ctypes.c_ssize_t
    start = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_int64(0))
    if start == -1:
        return None
    pages = (ctypes.c_char * size).from_address(start)
    weakref.finalize(pages, libc.munmap, ctypes.c_void_p(start), length).atexit = False
    return memoryview(pages).cast("B").toreadonly()
