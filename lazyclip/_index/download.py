"""Scans a remote video in full, from a temporary copy."""

from __future__ import annotations

import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

from lazyclip._index import containers
from lazyclip._index.index import Index
from lazyclip._index.scan import scan
from lazyclip._io.progress import progress
from lazyclip._io.remote import RemoteSource
from lazyclip._io.source import LocalFile
from lazyclip._runtime.process import per_process
from lazyclip.errors import LazyClipError, VideoAccessError

PIECE_BYTES = 8 << 20
_PIECES_AT_ONCE = 4
_COPIES_AT_ONCE = 8

_turns = per_process(lambda: threading.Semaphore(_COPIES_AT_ONCE))


def scan_copy(source: RemoteSource, stream: int | None) -> Index:
    size = source.stamp().size
    containers.refuse_non_video(source, size)
    # FFmpeg tells some formats by their extension.
    extension = os.path.splitext(source.name.partition("?")[0])[1]
    name = "video" + (extension if extension[1:].isalnum() else "")
    with _turns():
        try:
            with tempfile.TemporaryDirectory(prefix="lazyclip-") as folder:
                path = os.path.join(folder, name)
                _copy(source, size, path)
                return scan(LocalFile(path, name=source.name), stream)
        except LazyClipError:
            raise
        except OSError as error:
            raise VideoAccessError(
                f"{source.name} must be scanned once, from a temporary copy of {size:,} bytes, "
                f"which failed: {error.strerror}. Point TMPDIR at a folder with room."
            ) from error


def _copy(source: RemoteSource, size: int, path: str) -> None:
    starts = range(0, size, PIECE_BYTES)
    with (
        open(path, "wb") as file,
        progress(f"Scanning {source.name.rpartition('/')[2]}", size, "B") as advance,
        ThreadPoolExecutor(_PIECES_AT_ONCE) as pool,
    ):
        for at in range(0, len(starts), _PIECES_AT_ONCE):
            group = starts[at : at + _PIECES_AT_ONCE]
            for piece in pool.map(lambda start: source.read(start, PIECE_BYTES), group):
                file.write(piece)
                advance(len(piece))
