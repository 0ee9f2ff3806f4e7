"""The MP4 parser: a file's boxes, and the packets that a track's sample tables list."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from lazyclip._index.index import KEY, Ints
from lazyclip._index.packets import HIDDEN, PacketTable
from lazyclip._io.source import END_BYTES, ByteSource
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip.errors import LazyClipError

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MOST_PLAIN_BOXES = 32  # At the top level, where each may cost a request.
_LARGEST_MOVIE_BYTES, _LARGEST_SAMPLE_BYTES = 512 << 20, 1 << 30


class NeedsFullScan(Exception):
    """The sample tables alone can't vouch for this video, so it needs a full scan."""


class TrackFacts(NamedTuple):
    timescale: int = 0  # Ticks per second.
    descriptions: int = 0  # Sets of codec parameters.
    samples: int = 0
    # None where FFmpeg must find them: in fragments, across several edits, or by guesswork.
    packets: PacketTable | None = None


def _header(data: bytes | memoryview, room: int) -> tuple[bytes, int, int]:
    """A box's type, and where its content starts and stops."""
    length, kind = struct.unpack_from(">I4s", data)
    start, stop = (16, int.from_bytes(data[8:16], "big")) if length == 1 else (8, length)
    return kind, start, stop if stop >= start else room


def boxes(source: ByteSource) -> Iterator[tuple[bytes, int, int]]:
    """The same for each top-level box. The last may stop past the end of the file."""
    size, position = source.stamp().size, 0
    while size - position >= 8 and (position or source.read(4, 4) in _FIRST_BOXES):
        if len(source.kept_at(position)) < min(16, size - position):
            source.keep(position, END_BYTES)
        kind, start, stop = _header(source.read(position, 16).ljust(8), size - position)
        if kind == b"moov" and stop <= _LARGEST_MOVIE_BYTES:
            source.keep(position, stop + 32)  # With the headers of the boxes that follow.
        yield kind, position + start, position + stop
        position += stop


def movie_span(source: ByteSource) -> tuple[int, int] | None:
    """Where the content of the moov box is, if the file has all of it."""
    for kind, start, stop in islice(boxes(source), _MOST_PLAIN_BOXES):
        if kind == b"moov" and stop <= min(source.stamp().size, start + _LARGEST_MOVIE_BYTES):
            return start, stop
    return None


def is_cut(top_level: Iterable[tuple[bytes, int, int]], size: int) -> bool:
    # A fragment's header must be followed by its data.
    stops = {b"mdat": size, b"moof": size - 8}
    return any(stop > stops.get(kind, stop) for kind, _, stop in top_level)


def _children(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        kind, start, stop = _header(data, len(data))
        yield kind, data[start:stop]
        data = data[stop:]


def _inside(data: memoryview, *path: bytes) -> dict[bytes, memoryview]:
    found = dict(_children(data))
    return _inside(found[path[0]], *path[1:]) if path else found


def _after_dates(header: memoryview) -> int:
    """The timescale of a movie or of media, or the id of a track."""
    return struct.unpack_from(">I", header, 20 if header[0] else 12)[0]


def _columns(box: memoryview, dtype: str, count: int = 1) -> Ints:
    rows = int.from_bytes(box[4:8], "big")
    return np.frombuffer(box, dtype, rows * count, 8).astype(np.int64).reshape(-1, count).T


def _spread(values: Ints, counts: Ints, total: int) -> Ints:
    if counts.sum() != total:
        raise NeedsFullScan
    return np.repeat(values, counts)


def track(
    source: ByteSource, track_id: int | None = None, *, times_only: bool = False
) -> TrackFacts:
    """The video track with this id, or the only one. All is empty if there is no such track.

    `times_only` leaves out the packets' offsets and sizes, which are most of the work.
    """
    found = TrackFacts()
    try:
        start, stop = movie_span(source) or (0, 0)
        movie = memoryview(source.read(start, stop - start))
        (box,) = (
            box
            for kind, box in _children(movie)
            if kind == b"trak"
            and _inside(box, b"mdia")[b"hdlr"][8:12] == b"vide"
            and track_id in (None, _after_dates(_inside(box)[b"tkhd"]))
        )
        tables = _inside(box, b"mdia", b"minf", b"stbl")
        timescale = _after_dates(_inside(box, b"mdia")[b"mdhd"])
        descriptions, samples = tables[b"stsd"][4:8], tables[b"stsz"][8:12]
        found = TrackFacts(
            timescale, int.from_bytes(descriptions, "big"), int.from_bytes(samples, "big")
        )
        if b"mvex" in _inside(movie) or found.descriptions != 1 or not timescale:
            return found
        top_level, size = list(islice(boxes(source), _MOST_PLAIN_BOXES)), source.stamp().size
        most = min(MAX_FRAMES.value, size)  # A small file must not make us allocate much.
        if not 0 < found.samples <= most or len(top_level) == _MOST_PLAIN_BOXES:
            return found
        table = _timed(tables, found.samples, _edit(movie, box, timescale))
        table.truncated = is_cut(top_level, size)
        return found._replace(packets=table if times_only else _placed(tables, table, size))
    except LazyClipError:
        raise
    except (NeedsFullScan, LookupError, ValueError, ArithmeticError, struct.error):
        return found  # FFmpeg reads it, or says what is wrong.


def _edit(movie: memoryview, track: memoryview, timescale: int) -> tuple[float, float]:
    """The one stretch of the track's time that its edit list shows."""
    if b"edts" not in _inside(track):
        return -np.inf, np.inf
    box = _inside(track, b"edts")[b"elst"]
    edits = list(struct.iter_unpack(">Qqi" if box[0] else ">Iii", box[8:]))
    duration, start, _ = edits.pop()
    # Edits that start at -1 only delay the video.
    if start < 0 or not duration or any(edit[1] != -1 for edit in edits):
        raise NeedsFullScan
    scale = _after_dates(_inside(movie)[b"mvhd"])
    return start, start + (duration * timescale + scale // 2) // scale


def _timed(tables: dict[bytes, memoryview], count: int, edit: tuple[float, float]) -> PacketTable:
    """Every sample, even far from the edit: keyframes may not be where the table says."""
    repeats, values = _columns(tables[b"stts"], ">i4", 2)
    durations = _spread(values, repeats, count)
    if (durations[:-1] <= 0).any():
        raise NeedsFullScan
    pts = dts = np.cumsum(durations) - durations
    if b"ctts" in tables:
        repeats, values = _columns(tables[b"ctts"], ">i4", 2)
        pts = dts + _spread(values, repeats, count)
    flags = HIDDEN * ((pts < edit[0]) | (pts >= edit[1]))
    flags[_columns(tables[b"stss"], ">u4")[0] - 1 if b"stss" in tables else slice(None)] |= KEY
    return PacketTable(dts[:0], dts[:0], flags, pts, dts)


def _placed(tables: dict[bytes, memoryview], timed: PacketTable, size: int) -> PacketTable:
    """Those of the samples that hold something, up to the first that the file lacks."""
    one_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    sizes = np.full(count, one_size) if one_size else _columns(tables[b"stsz"][4:], ">u4")[0]
    wide = b"co64" in tables
    (chunks,) = _columns(tables[b"co64" if wide else b"stco"], ">i8" if wide else ">u4")
    firsts, lengths, _ = _columns(tables[b"stsc"], ">u4", 3)
    per_chunk = lengths[firsts.searchsorted(np.arange(1, len(chunks) + 1), "right") - 1]
    heads = _spread(np.cumsum(per_chunk) - per_chunk, per_chunk, count)
    before = np.cumsum(sizes) - sizes
    offsets = np.repeat(chunks, per_chunk) + before - before[heads]
    cut = np.logical_or.accumulate((offsets < 0) | (offsets > size - sizes))
    kept = ~cut & (sizes > 0)
    if not 0 < sizes[kept].max(initial=0) <= _LARGEST_SAMPLE_BYTES:
        raise NeedsFullScan
    columns = (offsets, sizes, timed.flags, timed.pts, timed.dts)
    table = PacketTable(*(column[kept] for column in columns))  # type: ignore[arg-type]
    table.truncated = timed.truncated or bool(cut[-1])
    return table
