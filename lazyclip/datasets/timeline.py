"""When a video shows each frame: from an MP4's header where that settles it, else by a scan.

FFmpeg gives display times only by reading every packet, and takes milliseconds to open a file.
The header's sample tables have the same times, for a few small reads.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import Ints
from lazyclip._index.mp4 import NeedsFullScan, children, inside, movie_box, rows
from lazyclip._io.locate import open_source
from lazyclip._io.source import Source
from lazyclip._runtime.settings import (
    MAX_FRAMES,
)
from lazyclip._sources import catalog
from lazyclip._sources.address import Address
from lazyclip.errors import LazyClipError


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
    try:
        return _timeline(movie_box(source))
    except LazyClipError:
        raise
    except (NeedsFullScan, IndexError, KeyError, ValueError, ZeroDivisionError, struct.error):
        return None  # The scan says what is wrong.


def _timescale(header: memoryview) -> int:
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _per_sample(box: memoryview, samples: int) -> Ints:
    counts, values = rows(box, ">i4", 2).T
    if counts.sum() != samples:
        raise NeedsFullScan
    return np.repeat(values, counts)


def _timeline(movie: memoryview) -> Timeline | None:
    tracks = [box for kind, box in children(movie) if kind == b"trak"]
    (track,) = (box for box in tracks if inside(box, b"mdia")[b"hdlr"][8:12] == b"vide")
    tables = inside(track, b"mdia", b"minf", b"stbl")
    samples = int.from_bytes(tables[b"stsz"][8:12])
    if not 0 < samples <= MAX_FRAMES.value:
        return None
    durations = _per_sample(tables[b"stts"], samples)
    ticks = np.cumsum(durations) - durations
    if b"ctts" in tables:
        ticks += _per_sample(tables[b"ctts"], samples)
    keys = rows(tables[b"stss"], ">u4", 1)[:, 0] - 1 if b"stss" in tables else np.arange(samples)
    shown = np.sort(ticks)
    if keys[0] or ticks[0] != shown[0] or not np.diff(shown).all():
        return None
    scale = _timescale(inside(track, b"mdia")[b"mdhd"])
    if b"edts" in inside(track):
        edits = inside(track, b"edts")[b"elst"]
        layout = ">Qqi" if edits[0] else ">Iii"
        # Edits that start at -1 only delay the video.
        ((duration, start, _),) = (e for e in struct.iter_unpack(layout, edits[8:]) if e[1] != -1)
        stop = start + duration * scale / _timescale(inside(movie)[b"mvhd"])
        if start > shown[0] or stop < shown[-1] + 1:
            return None
    return Timeline((shown - shown[0]) * (1 / scale), shown.searchsorted(np.sort(ticks[keys])))
