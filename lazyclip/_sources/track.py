"""A track is one camera's numbered frames, cut into segments of equal length. This names both.

A reference's address holds the folder as its path, the track's id as its fingerprint, and as its
extra, little-endian:

    version (1) | layout (1) | has next (1) | frames per segment (4) | fps (4) | run (8) | label
"""

from __future__ import annotations

import functools
import os
import re
import struct
from typing import NamedTuple

from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources.address import RECORDING, Address

VERSION = 1
VIDEO, INDEX = ".mkv", ".idx"

# How the caller laid out a frame. References hold these values.
CHANNELS_FIRST, CHANNELS_LAST, NO_CHANNELS = range(3)

# In hex digits. Copies of one transform share the start of their run, and a track's id starts
# with that of the process that wrote it.
FAMILY_DIGITS, WRITER_DIGITS = 8, 10

_EXTRA = struct.Struct("<BB?If8s")
_LABEL_LENGTH = 24
_NAME = re.compile(r"(\w+)-([0-9a-f]{16})-([0-9a-f]{16})-(\d{6,})\.idx", re.ASCII)


def label_of(key: str | tuple[str, ...]) -> str:
    text = key if isinstance(key, str) else "_".join(key)
    return re.sub(r"\W", "_", text, flags=re.ASCII)[-_LABEL_LENGTH:] or "_"


class Segment(NamedTuple):
    """Identifies a video file and its index, wherever their folder is."""

    track: str
    number: int


class Track(NamedTuple):
    folder: str
    label: str
    run: str
    id: str
    segment_frames: int
    fps: float
    layout: int
    has_next: bool

    def address(self) -> Address:
        run = bytes.fromhex(self.run)
        extra = _EXTRA.pack(VERSION, self.layout, self.has_next, self.segment_frames, self.fps, run)
        extra += self.label.encode()
        return Address(self.folder, None, bytes.fromhex(self.id), kind=RECORDING, extra=extra)

    def path(self, number: int) -> str:
        """Of a segment, without the suffix."""
        return os.path.join(self.folder, f"{self.label}-{self.run}-{self.id}-{number:06}")


@functools.lru_cache(maxsize=1 << 12)
def track_at(address: Address) -> Track:
    refuse_newer(f"The recording in {address.path}", address.extra[0], VERSION)
    _, layout, has_next, segment_frames, fps, run = _EXTRA.unpack_from(address.extra)
    label, track = address.extra[_EXTRA.size :].decode(), address.fingerprint.hex()
    return Track(address.path, label, run.hex(), track, segment_frames, fps, layout, has_next)


class Listed(NamedTuple):
    run: str
    path: str  # Without the suffix.


def list_segments(folder: str) -> dict[Segment, Listed]:
    """The segments in a folder, going by the names of their index files."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {
        Segment(match[3], int(match[4])): Listed(match[2], os.path.join(folder, name[:-4]))
        for name in names
        if (match := _NAME.fullmatch(name))
    }
