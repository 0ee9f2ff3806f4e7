"""Finds an MP4's sample tables, and reads the parts of them that PyAV does not show."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._io.remote import RemoteSource
from lazyclip._io.source import END_BYTES, Source

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MOST_TOP_LEVEL_BOXES = 32
_LARGEST_MOVIE_BYTES = 512 << 20


class NeedsFullScan(Exception):
    """The sample tables alone can't vouch for this video, so it needs a full scan."""


class Samples(NamedTuple):
    offsets: Ints
    delays: Ints  # From decoding time to presentation time.


def _header(data: bytes | memoryview, room: int) -> tuple[bytes, int, int]:
    """A box's type, and where its content starts and stops."""
    length, kind = struct.unpack_from(">I4s", data)
    start, stop = (16, int.from_bytes(data[8:16])) if length == 1 else (8, length or room)
    if not start <= stop <= room:
        raise NeedsFullScan
    return kind, start, stop


def movie_box(source: Source) -> memoryview:
    """The content of the moov box, which a remote source then has at hand."""
    size, position = source.stamp().size, 0
    remote = source if isinstance(source, RemoteSource) else None
    movies: list[bytes] = []
    if source.read(4, 4) not in _FIRST_BOXES:
        raise NeedsFullScan
    for _ in range(_MOST_TOP_LEVEL_BOXES):
        if size - position < 8:
            if len(movies) != 1:
                break
            return memoryview(movies[0])
        if remote and len(remote.kept_at(position)) < min(16, size - position):
            remote.keep(position, END_BYTES)
        kind, start, stop = _header(source.read(position, 16), size - position)
        if kind == b"moof" or (kind == b"moov" and stop > _LARGEST_MOVIE_BYTES):
            break
        if kind == b"moov":
            if remote:
                remote.keep(position, stop + 32)  # With the headers of the boxes that follow.
            movies.append(source.read(position + start, stop - start))
        position += stop
    raise NeedsFullScan


def children(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        kind, start, stop = _header(data, len(data))
        yield kind, data[start:stop]
        data = data[stop:]


def inside(data: memoryview, *path: bytes) -> dict[bytes, memoryview]:
    boxes = dict(children(data))
    return inside(boxes[path[0]], *path[1:]) if path else boxes


def rows(box: memoryview, dtype: str, columns: int) -> Ints:
    count = int.from_bytes(box[4:8])
    return np.frombuffer(box, dtype, count * columns, 8).astype(np.int64).reshape(-1, columns)


def _is_spliced(track: memoryview) -> bool:
    """Whether an edit list shows several stretches of the track."""
    if b"edts" not in inside(track):
        return False
    edits = inside(track, b"edts")[b"elst"]
    layout = ">u8,>i8,>u4" if edits[0] else ">u4,>i4,>u4"
    return int((np.frombuffer(edits, layout, int.from_bytes(edits[4:8]), 8)["f1"] >= 0).sum()) > 1


def samples(movie: memoryview, track_number: int, most: int) -> Samples:
    """Every sample of a track, whatever its edit list hides."""
    track = [box for kind, box in children(movie) if kind == b"trak"][track_number]
    tables = inside(track, b"mdia", b"minf", b"stbl")
    one_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    descriptions = int.from_bytes(tables[b"stsd"][4:8])
    if b"mvex" in inside(movie) or descriptions != 1 or _is_spliced(track) or count > most:
        raise NeedsFullScan
    sizes = np.full(count, one_size) if one_size else rows(tables[b"stsz"][4:], ">u4", 1)[:, 0]
    wide = b"co64" in tables
    chunks = rows(tables[b"co64" if wide else b"stco"], ">u8" if wide else ">u4", 1)[:, 0]
    firsts, lengths, _ = rows(tables[b"stsc"], ">u4", 3).T
    per_chunk = lengths[firsts.searchsorted(np.arange(1, len(chunks) + 1), "right") - 1]
    runs = rows(tables[b"ctts"], ">i4", 2) if b"ctts" in tables else np.array([[count, 0]])
    if per_chunk.sum() != count or runs[:, 0].sum() != count or runs[:, 0].min() < 0:
        raise NeedsFullScan
    before = np.cumsum(sizes) - sizes
    chunk_heads = np.repeat(np.cumsum(per_chunk) - per_chunk, per_chunk)
    offsets = np.repeat(chunks, per_chunk) + before - before[chunk_heads]
    return Samples(offsets, np.repeat(runs[:, 1], runs[:, 0]))
