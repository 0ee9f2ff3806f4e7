"""Tells whether other processes use a folder, through a lock that ends with its process."""

from __future__ import annotations

import contextlib
import os
import sys

from lazyclip._runtime.process import per_process

if sys.platform != "win32":
    import fcntl

LEASES = "holds"  # The subfolder's name is a stored format.
_FILE = os.path.join(LEASES, "present")


def _lock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_SH)


class _Descriptors(dict[tuple[int, int], int]):
    """By inode, and never closed: closing any descriptor of a file drops the locks on it."""

    def after_fork_in_child(self) -> None:
        for descriptor in self.values():
            _lock(descriptor)


_descriptors = per_process(_Descriptors, inherited=True)


def enter(folder: str, *, create: bool = False) -> int | None:
    """Count this process among the folder's users, if the folder allows it."""
    if sys.platform == "win32":
        return None
    path = os.path.join(folder, _FILE)
    with contextlib.suppress(OSError):
        info = os.stat(path)
        known = _descriptors().get((info.st_dev, info.st_ino))
        if known is not None:
            return known
    for flags in (os.O_RDWR | (os.O_CREAT if create else 0), os.O_RDONLY):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, flags, 0o666)
            _close_deleted()
            info = os.fstat(descriptor)
            _lock(descriptor)
            return _descriptors().setdefault((info.st_dev, info.st_ino), descriptor)
    return None


def _close_deleted() -> None:
    for inode, descriptor in list(_descriptors().items()):
        if not os.fstat(descriptor).st_nlink and _descriptors().pop(inode, None) is not None:
            os.close(descriptor)


def alone(folder: str) -> bool:
    """True only if no other process has entered the folder and is still alive."""
    descriptor = enter(folder)
    if descriptor is None:
        return False
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    _lock(descriptor)
    return True
