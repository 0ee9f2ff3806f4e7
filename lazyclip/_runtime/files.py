"""File locks and atomic writes."""

from __future__ import annotations

import enum
import hashlib
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

DRAFT = ".draft"


class Lock(enum.Enum):
    TAKEN = enum.auto()
    BUSY = enum.auto()
    UNSUPPORTED = enum.auto()  # The file system can't say who else holds it.


def lock(descriptor: int, *, shared: bool = False, wait: bool = True) -> Lock:
    """Lock an open file or folder until it is closed, here and in all forked children."""
    if sys.platform == "win32":
        return Lock.UNSUPPORTED
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return Lock.BUSY
    except OSError:
        return Lock.UNSUPPORTED
    return Lock.TAKEN


@contextmanager
def locked(path: str | Path, *, shared: bool = False, wait: bool = True) -> Iterator[Lock]:
    """Hold a lock for a block. An exclusive lock creates its file, and a shared one needs it."""
    with open(path, "rb" if shared else "ab") as file:
        result = lock(file.fileno(), shared=shared, wait=wait)
        try:
            yield result
        finally:
            if result is Lock.TAKEN:  # Closing is not enough, as a forked child shares the lock.
                fcntl.flock(file, fcntl.LOCK_UN)


def flush(path: str | Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    is_folder = os.path.isdir(path)
    if is_folder and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not is_folder:  # Some network mounts can't sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(target: str | Path, *, durable: bool, tag: str | None = None) -> Iterator[Path]:
    """Yield a path to write, which becomes `target` only once it is whole.

    Args:
        durable: Whether it must be on the disk by then, so that a power failure can't empty it.
        tag: Names the draft. Where only one writer can be at work, a fixed tag lets each run
            clear up what a killed one left.
    """
    draft = Path(target).with_name(f".lazyclip-{tag or secrets.token_hex(8)}{DRAFT}")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        if durable:
            flush(draft)
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def drafting(target: Path) -> AbstractContextManager[Path]:
    """`replacing`, for a job that resumes. Each run clears up the draft that a killed one left."""
    target.parent.mkdir(parents=True, exist_ok=True)
    tag = hashlib.blake2b(os.fsencode(target.name), digest_size=8).hexdigest()
    return replacing(target, durable=True, tag=tag)
