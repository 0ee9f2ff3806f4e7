"""Indexes an MP4 from its sample tables and a few packets, without reading the rest.

Such an index has no checksums, and assumes what `inspection` then checks of each fetched packet.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.stream import VideoStream

from lazyclip._codec.base import Codec, CodecError
from lazyclip._codec.demux import open_container
from lazyclip._index import inspection, mp4, order, streams
from lazyclip._index.bitstream import BIDIRECTIONAL, RECOVERY, REORDERING, inspector_for
from lazyclip._index.build import build
from lazyclip._index.download import in_parallel
from lazyclip._index.index import KEY, LEADING, Index
from lazyclip._index.mp4 import NeedsFullScan
from lazyclip._index.packets import Numbered
from lazyclip._io.remote import RemoteFile
from lazyclip._io.source import ByteSource, Stamp
from lazyclip._runtime.process import no_fork
from lazyclip.errors import InvalidVideoError

# Packets cut from another file at the wrong places don't parse as these. That is the only guard
# left where a server gives neither an ETag nor a date.
_SELF_CHECKING = ("h264", "hevc", "av1")
# No H.264 or HEVC picture fits in the first size. Headers or metadata alone often take the second.
_NO_PICTURE_BYTES, _HEADERS_BYTES = 8, 64
_SMALLEST_INSPECTED = 4


class _Frugal(ByteSource):
    """Gives FFmpeg short reads, so that filling its buffer causes no request."""

    def __init__(self, source: ByteSource) -> None:
        self.name, self._source = source.name, source
        self.error: Exception | None = None

    def stamp(self) -> Stamp:
        return self._source.stamp()

    def read_into(self, start: int, buffer: memoryview) -> int:
        try:
            if self.error is None and not self._source.kept_at(start):
                self._source.keep(start, len(buffer))
        except Exception as error:  # FFmpeg would take it for the end of the file.
            self.error = error
        part = self._source.kept_at(start)[: len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def open(self) -> BinaryIO:
        file: Any = RemoteFile(self)
        return file


def index_from_tables(source: ByteSource, wanted: int | None) -> Index | None:
    """None if the video needs a full scan, which also says what is wrong with a bad file."""
    if mp4.movie_span(source) is None:
        return None
    frugal = _Frugal(source)
    read = frugal if source.remote else source
    try:
        with no_fork(), open_container(read, "mov", probesize="32") as container:
            if wanted is None and len(container.streams.video) > 1:
                # Which is best depends on how much FFmpeg has read, so read as a scan does.
                with open_container(read) as probed:
                    wanted = streams.choose(source, probed, None)[0].index
            index = _index(source, *streams.choose(source, container, wanted))
        in_parallel(lambda span: _inspect(source, index, *span), _in_doubt(source, index))
        return index
    except (NeedsFullScan, av.FFmpegError, CodecError, InvalidVideoError):
        return None  # If memory was short, the scan says that too.
    finally:
        if frugal.error is not None:
            raise frugal.error


def _index(source: ByteSource, stream: VideoStream, codec: Codec) -> Index:
    table, may_reorder = streams.track_of(source, stream).packets, codec.name in REORDERING
    if (
        table is None
        or table.truncated
        or not table.flags[0] & KEY  # Only a digest can tell how a stored reference counted.
        or inspector_for(codec, stream.codec_context.codec.intra_only) is None
        # A hidden frame of these may have a sample of its own, which nothing in the tables shows.
        or codec.name in ("vp8", "vp9")
        or not (source.stamp().version or codec.name in _SELF_CHECKING)
    ):
        raise NeedsFullScan
    source.keep(int(table.offsets[0]), int(table.sizes[0]))
    data = source.read(int(table.offsets[0]), int(table.sizes[0]))
    first = Numbered(memoryview(data + bytes(64))[: len(data)], 0, KEY, None)
    if inspection.has_parameter_sets(codec, data):
        table.flags[table.flags & KEY != 0] |= inspection.REPEATS_SETS
    found, ruled_out = order.from_timestamps(table, may_reorder), RECOVERY
    if found is not None and codec.name == "h264" and (found.flags & LEADING).any():
        # One keyframe is visibly no IDR, so rely on none being one.
        table.flags[table.flags & KEY != 0] |= RECOVERY
        found, ruled_out = order.from_timestamps(table, may_reorder), 0
    if found is None:
        raise NeedsFullScan
    # If the tables show no reordering, a B-frame means that they were written carelessly.
    if may_reorder and (np.diff(found.ranks) > 0).all():
        ruled_out |= BIDIRECTIONAL
    index = replace(build(stream, codec, table, found, lambda: [first]), ruled_out=ruled_out)
    if index.codec.pixel_format == "pal8":
        raise NeedsFullScan
    inspection.Inspection(index).check({0: first.data}, [0])
    return index


def _in_doubt(source: ByteSource, index: Index) -> list[tuple[int, int]]:
    """Spans of packets that may show fewer pictures than they list, and so shift later frames."""
    if index.codec.name not in REORDERING:
        return []
    sizes = index.sizes
    smallest = np.argsort(sizes)[:_SMALLEST_INSPECTED]
    odd = smallest[sizes[smallest] < min(_HEADERS_BYTES, np.median(sizes) / 4)]
    suspects = {*odd.tolist(), *np.flatnonzero(sizes <= _NO_PICTURE_BYTES).tolist()}
    # A sample of headers alone takes no time, or is squeezed in beside the picture that follows.
    steps = np.diff(index.ticks)
    for frame in np.flatnonzero(steps <= np.median(steps) / 4).tolist() if len(steps) else ():
        suspects.update(index.packets[frame : frame + 2].tolist())
    spans = [(at, at + 1) for at in suspects]
    if (index.flags & LEADING).any():
        # With open GOPs any keyframe may be a splice. It says so, or the packet before it does.
        spans += [(at - 1, at + 1) for at in np.flatnonzero(index.flags & KEY)[1:].tolist()]
    cost = sum(int(sizes[start:stop].sum()) + source.gap_bytes for start, stop in spans)
    if cost > max(source.stamp().size / 2, 2 * _SMALLEST_INSPECTED * source.gap_bytes):
        raise NeedsFullScan  # That is no dearer.
    return spans


def _inspect(source: ByteSource, index: Index, start: int, stop: int) -> None:
    begins = index.offsets[start:stop]
    ends, base = begins + index.sizes[start:stop], int(begins.min())
    data = memoryview(source.read(base, int(ends.max()) - base))
    spans = enumerate(zip(begins - base, ends - base, strict=True), start)
    inspection.Inspection(index).check({at: data[begin:end] for at, (begin, end) in spans}, [])
