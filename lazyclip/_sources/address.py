"""Which video a reference means."""

from __future__ import annotations

from typing import NamedTuple

UNKNOWN = bytes(8)

# What an address points at. Records hold these values, and `kinds` says how each one opens.
FILE, RECORDING, DEPTH_FILE, TABLE_IMAGES = range(4)


class Address(NamedTuple):
    """A video stream, and what it held when the reference was built."""

    path: str
    stream: int | None = None
    fingerprint: bytes = UNKNOWN  # Of the file's size and both ends.
    digest: bytes = UNKNOWN  # Of every packet; known only if the file had been scanned.
    kind: int = FILE
    extra: bytes = b""  # For the kind's own use.
