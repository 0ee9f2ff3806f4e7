"""A track is one camera's numbered frames, cut into segments of equal length. This names both.

A reference's address holds the folder as its path, the track's id as its fingerprint, and as its
extra, little-endian:

    version (1) | layout (1) | has next (1) | frames per segment (4) | fps (4) | run (8) | label

Version 2 is written only where version 1 won't do. Its second byte says whether frames are
bfloat16, and before the label it has:

    distance (4) | apart (1) | margin (4) | depth (1) | axis (1) | how many dimensions come before
    the height (1) | how many before and after (1) | those dimensions (4 each)

Version 3 is for a track that shares the files of another. It adds its lane (1), and the other's id
is its own less that lane.
"""

from __future__ import annotations

import functools
import os
import re
import struct
from typing import NamedTuple

from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources.address import RECORDING, Address

VIDEO, INDEX = ".mkv", ".idx"
CARRIED = "lazyclip-frames"  # The subfolder in which a checkpoint carries its segments.

# In hex digits. Outside a buffer, copies of one transform share the start of their runs. A
# track's id starts with that of the process that wrote it.
FAMILY_DIGITS, WRITER_DIGITS = 8, 10

MOST_LANES = 64

_EXTRA_VERSION = 3
_EXTRA, _MORE = struct.Struct("<BB?If8s"), struct.Struct("<I?IBBBB")
_LABEL_LENGTH = 24
_NAME = re.compile(r"(\w+)-([0-9a-f]{16})-([0-9a-f]{16})-(\d{6,})\.idx", re.ASCII)


def label_of(key: str | tuple[str, ...]) -> str:
    text = key if isinstance(key, str) else "_".join(key)
    return re.sub(r"\W", "_", text, flags=re.ASCII)[-_LABEL_LENGTH:] or "_"


class Segment(NamedTuple):
    """Identifies a video file and its index, wherever their folder is."""

    track: str  # The id of the one in lane 0.
    number: int


class ObservationLayout(NamedTuple):
    """How an observation is made of a track's frames."""

    # One frame's dimensions before its height and after its width. A sole one is -1: the channels.
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    # An observation is this many consecutive frames, joined along `axis`.
    depth: int = 1
    axis: int = 0
    bfloat16: bool = False  # Its frames are stored as float32.


CHANNELS_FIRST = ObservationLayout(before=(-1,))
_PLAIN_LAYOUTS = (CHANNELS_FIRST, ObservationLayout(after=(-1,)), ObservationLayout())


class Next(NamedTuple):
    """Where a row's next observation is."""

    distance: int = 1  # In frames of the track.
    apart: bool = False  # It lies outside the row's episode, and has no history of its own.


class Track(NamedTuple):
    folder: str
    label: str
    run: str
    id: str
    segment_frames: int
    fps: float
    layout: ObservationLayout
    has_next: bool
    margin: int = 0  # A row's stacks lie within this many frames of its own. 0: its next is next.
    lane: int = 0  # Its place among the tracks that share their files. Those have lane 0's name.

    def in_lane(self, lane: int) -> Track:
        return self if lane == self.lane else _in_lane(self, lane)

    def address(self, following: Next = Next()) -> Address:  # noqa: B008
        layout, run = self.layout, bytes.fromhex(self.run)
        common = self.has_next, self.segment_frames, self.fps, run
        if layout in _PLAIN_LAYOUTS and not self.margin and not self.lane:
            assert following == Next()
            extra = _EXTRA.pack(1, _PLAIN_LAYOUTS.index(layout), *common)
        else:
            sides = (*layout.before, *layout.after)
            extra = _EXTRA.pack(3 if self.lane else 2, layout.bfloat16, *common)
            counts = layout.depth, layout.axis, len(layout.before), len(sides)
            extra += _MORE.pack(*following, self.margin, *counts)
            extra += struct.pack(f"<{len(sides)}i", *sides)
            extra += bytes([self.lane] if self.lane else [])
        extra += self.label.encode()
        return Address(self.folder, None, bytes.fromhex(self.id), kind=RECORDING, extra=extra)

    def path(self, number: int) -> str:
        """Of a segment, without the suffix."""
        return os.path.join(
            self.folder, f"{self.label}-{self.run}-{self.in_lane(0).id}-{number:06}"
        )


@functools.lru_cache(maxsize=1 << 15)
def _in_lane(track: Track, lane: int) -> Track:
    return track._replace(id=f"{int(track.id, 16) - track.lane + lane:016x}", lane=lane)


@functools.lru_cache(maxsize=1 << 15)
def unpack(address: Address) -> tuple[Track, Next]:
    extra, at = address.extra, _EXTRA.size
    refuse_newer(f"The recording in {address.path}", extra[0], _EXTRA_VERSION)
    version, form, has_next, segment_frames, fps, run = _EXTRA.unpack_from(extra)
    if version == 1:
        layout, following, margin = _PLAIN_LAYOUTS[form], Next(), 0
    else:
        distance, apart, margin, depth, axis, before, count = _MORE.unpack_from(extra, at)
        sides = struct.unpack_from(f"<{count}i", extra, at + _MORE.size)
        layout = ObservationLayout(sides[:before], sides[before:], depth, axis, bool(form))
        following, at = Next(distance, apart), at + _MORE.size + 4 * count
    lane, at = (extra[at], at + 1) if version == 3 else (0, at)
    names = address.path, extra[at:].decode(), run.hex(), address.fingerprint.hex()
    return Track(*names, segment_frames, fps, layout, has_next, margin, lane), following


def track_at(address: Address) -> Track:
    return unpack(address)[0]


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
        Segment(match[3], int(match[4])): Listed(match[2], os.path.join(folder, match[0][:-4]))
        for match in filter(None, map(_NAME.fullmatch, names))
    }
