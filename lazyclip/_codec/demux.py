"""Opens FFmpeg's demuxer on a source, and on nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from lazyclip._codec import compat
from lazyclip._io.source import ByteSource, LocalFile


@contextmanager
def open_container(
    source: ByteSource, container: str | None = None, **options: str
) -> Iterator[InputContainer]:
    # Playlists and concat scripts name other files and URLs, which no index could vouch for.
    options["protocol_whitelist"] = "file" if isinstance(source, LocalFile) else "none"
    with source.open() as file:
        # By name, FFmpeg reads without the GIL. But it expands "%d" in the names of images.
        path = source.path if isinstance(source, LocalFile) else None
        target = f"file:{path}" if path and "%" not in path else file
        with av.open(
            target, "r", container, container_options=options, **compat.IGNORE_BAD_TAGS
        ) as opened:
            yield opened
