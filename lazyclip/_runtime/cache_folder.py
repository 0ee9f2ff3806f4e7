"""The folder that `LAZYCLIP_CACHE` names. A failure in it is a cache miss."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

from lazyclip._runtime import files
from lazyclip._runtime.settings import cache_root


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
        path.parent.mkdir(parents=True, exist_ok=True)
        _publish(path, data)
        if alias is not None:
            _publish(cache_root() / alias, data, same_as=path)
    except OSError:
        return False
    return True


def _publish(target: Path, data: bytes, same_as: Path | None = None) -> None:
    """Leave an equal file in place: on NFS, replacing it would take it from under its mappings."""
    with suppress(OSError):
        if target.read_bytes() == data:
            return
    with files.replacing(target, durable=False) as draft:
        if same_as is not None:
            with suppress(OSError):
                os.link(same_as, draft)
        if not draft.exists():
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
