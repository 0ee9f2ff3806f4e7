"""When a video shows each frame: from an MP4's header where that settles it, else by a scan.

FFmpeg gives display times only by reading every packet, and takes milliseconds to open a file.
The header's sample tables have the same times, for a few small reads.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip.video import catalog, limits
from lazyclip.video.address import Address
from lazyclip.video.index import Ints
from lazyclip.video.source import Source, open_source

_MAX_HEADER_BYTES = 256 << 20
_MAX_TOP_LEVEL_BOXES = 16


class Timeline(NamedTuple):
    seconds: NDArray[np.float64]  # Ascending from 0.
    keyframes: Ints
    truncated: bool = False


def look(path: str) -> tuple[Address, Timeline]:
    address, video = catalog.identify(path, None, may_scan=False)
    if video is None:
        if (timeline := from_header(open_source(path))) is not None:
            return address, timeline
        address, video = catalog.describe(path)
    return address, Timeline(video.index.seconds(), video.index.entry_frames, video.index.truncated)


def from_header(source: Source) -> Timeline | None:
    """None unless this is a whole MP4 with one video track, which shows all its samples."""
    movie = _movie(source)
    try:
        return None if movie is None else _timeline(movie)
    except (IndexError, KeyError, ValueError, ZeroDivisionError, struct.error):
        return None  # The scan says what is wrong.


def _movie(source: Source) -> memoryview | None:
    size, position, movie = source.stamp().size, 0, None
    for _ in range(_MAX_TOP_LEVEL_BOXES):
        if position == size:
            return movie
        head = source.read(position, 16)
        length, kind, start = int.from_bytes(head[:4]), head[4:8], 8
        if length == 1:
            length, start = int.from_bytes(head[8:]), 16
        if not start <= length <= size - position or kind == b"moof":
            return None
        if kind == b"moov":
            if movie is not None or length > _MAX_HEADER_BYTES:
                return None
            movie = memoryview(source.read(position + start, length - start))
        position += length
    return None


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        length, kind = struct.unpack_from(">I4s", data)
        if not 8 <= length <= len(data):
            raise ValueError
        yield kind, data[8:length]
        data = data[length:]


def _inside(data: memoryview, *path: bytes) -> dict[bytes, memoryview]:
    children = dict(_boxes(data))
    return _inside(children[path[0]], *path[1:]) if path else children


def _timescale(header: memoryview) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _entries(box: memoryview, width: int) -> Ints:
    count = int.from_bytes(box[4:8])
    return np.frombuffer(box, ">i4", count * width, 8).astype(np.int64).reshape(count, width)


def _per_sample(box: memoryview, samples: int) -> Ints:
    counts, values = _entries(box, 2).T
    if counts.sum() != samples:
        raise ValueError
    return np.repeat(values, counts)


def _timeline(movie: memoryview) -> Timeline | None:
    tracks = [box for kind, box in _boxes(movie) if kind == b"trak"]
    (track,) = (box for box in tracks if _inside(box, b"mdia")[b"hdlr"][8:12] == b"vide")
    tables = _inside(track, b"mdia", b"minf", b"stbl")
    samples = int.from_bytes(tables[b"stsz"][8:12])
    if not 0 < samples <= limits.FRAMES.value:
        return None
    durations = _per_sample(tables[b"stts"], samples)
    ticks = np.cumsum(durations) - durations
    if b"ctts" in tables:
        ticks += _per_sample(tables[b"ctts"], samples)
    keys = _entries(tables[b"stss"], 1)[:, 0] - 1 if b"stss" in tables else np.arange(samples)
    shown = np.sort(ticks)
    if keys[0] or ticks[0] != shown[0] or not np.diff(shown).all():
        return None
    scale = _timescale(_inside(track, b"mdia")[b"mdhd"])
    if b"edts" in _inside(track):
        edits = _inside(track, b"edts")[b"elst"]
        layout = ">Qqi" if edits[0] else ">Iii"
        # Edits that start at -1 only delay the video.
        ((duration, start, _),) = (e for e in struct.iter_unpack(layout, edits[8:]) if e[1] != -1)
        stop = start + duration * scale / _timescale(_inside(movie)[b"mvhd"])
        if start > shown[0] or stop < shown[-1] + 1:
            return None
    return Timeline((shown - shown[0]) * (1 / scale), shown.searchsorted(np.sort(ticks[keys])))
