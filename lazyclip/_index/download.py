"""Scans a remote video in full, from a temporary copy."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from lazyclip._index import containers
from lazyclip._index.index import Index
from lazyclip._index.scan import scan
from lazyclip._io.progress import progress
from lazyclip._io.source import ByteSource, LocalFile, is_shortage
from lazyclip._runtime.process import per_process
from lazyclip._runtime.threads import Pool
from lazyclip.errors import LazyClipError, VideoAccessError

T = TypeVar("T")
R = TypeVar("R")

PIECE_BYTES = 8 << 20
_PIECES_AT_ONCE = 4
_COPIES_AT_ONCE = 8

_turns = per_process(lambda: threading.Semaphore(_COPIES_AT_ONCE))
# Not the network's pool: files are opened on that, and its threads can't wait for one another.
_pool = per_process(lambda: Pool("lazyclip-scan"))


def in_parallel(read: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return _pool().map(read, items, _PIECES_AT_ONCE * _COPIES_AT_ONCE)


def scan_copy(source: ByteSource, stream: int | None) -> Index:
    size = source.stamp().size
    containers.refuse_non_video(source)
    # FFmpeg tells some formats by their extension.
    extension = os.path.splitext(source.name.partition("?")[0])[1]
    name = "video" + (extension if extension[1:].isalnum() else "")
    with _turns():
        try:
            with tempfile.TemporaryDirectory(prefix="lazyclip-") as folder:
                path = os.path.join(folder, name)
                _copy(source, size, path)
                return scan(LocalFile(path, name=source.name), stream)
        except OSError as error:
            if isinstance(error, LazyClipError) or is_shortage(error):
                raise
            raise VideoAccessError(
                f"{source.name} must be scanned once, from a temporary copy of {size:,} bytes, "
                f"which failed: {error.strerror}. Point TMPDIR at a folder with room."
            ) from error


def _copy(source: ByteSource, size: int, path: str) -> None:
    starts = range(0, size, PIECE_BYTES)
    with (
        open(path, "wb") as file,
        progress(f"Scanning {source.name.rpartition('/')[2]}", size, "B") as advance,
    ):
        for at in range(0, len(starts), _PIECES_AT_ONCE):
            group = starts[at : at + _PIECES_AT_ONCE]
            for piece in in_parallel(lambda start: source.read(start, PIECE_BYTES), group):
                file.write(piece)
                advance(len(piece))
