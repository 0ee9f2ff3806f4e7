"""Indexes an MP4 from its sample tables and its first frame, without reading the rest.

Such an index has no checksums, and assumes what `inspection` then checks of each fetched packet.
"""

from __future__ import annotations

import math
import struct
from fractions import Fraction
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, CodecError
from lazyclip._codec.demux import open_container
from lazyclip._index import decoding_scan, inspection, mp4, order, streams
from lazyclip._index.bitstream import RECOVERY, inspector_for
from lazyclip._index.index import KEY, Index, Ints
from lazyclip._index.mp4 import NeedsFullScan
from lazyclip._index.packets import HIDDEN, Numbered, PacketTable
from lazyclip._io.remote import RemoteFile, RemoteSource
from lazyclip._io.source import Source, Stamp
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.settings import (
    MAX_FRAME_PIXELS,
    MAX_FRAMES,
)
from lazyclip.errors import InvalidVideoError, LazyClipError

# Packets cut from another file at the wrong places don't parse as these. That is the only guard
# left where a server gives neither an ETag nor a date.
_SELF_CHECKING = ("h264", "hevc", "av1")
_MALFORMED = (av.FFmpegError, CodecError, InvalidVideoError, LookupError, ValueError, struct.error)


class _Frugal(Source):
    """Gives FFmpeg short reads, so that filling its buffer causes no request."""

    def __init__(self, source: RemoteSource) -> None:
        self.name, self._source = source.name, source
        self.error: LazyClipError | None = None

    def stamp(self) -> Stamp:
        return self._source.stamp()

    def read_into(self, start: int, buffer: memoryview) -> int:
        try:
            if self.error is None and not self._source.kept_at(start):
                self._source.keep(start, len(buffer))
        except LazyClipError as error:  # FFmpeg would take it for the end of the file.
            self.error = error
        part = self._source.kept_at(start)[: len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def open(self) -> BinaryIO:
        file: Any = RemoteFile(self)
        return file


def index_from_tables(source: RemoteSource, wanted: int | None) -> Index | None:
    """None if the video needs a full scan, which also says what is wrong with a bad file."""
    frugal = _Frugal(source)
    try:
        movie = mp4.movie_box(source)
        with no_fork(), open_container(frugal, "mov", probesize="32") as container:
            if wanted is None and len(container.streams.video) > 1:
                # Which is best depends on how much FFmpeg has read, so read as a scan does.
                with open_container(frugal) as probed:
                    wanted = streams.choose(source, probed, None).index
            index = _index(source, movie, container, streams.choose(source, container, wanted))
    except (NeedsFullScan, *_MALFORMED):
        index = None
    if frugal.error is not None:
        raise frugal.error
    return index


def _table(source: RemoteSource, movie: memoryview, stream: VideoStream) -> PacketTable:
    """FFmpeg's list, which has the edit list applied, with the presentation times it lacks."""
    samples = mp4.samples(movie, stream.index, MAX_FRAMES.value)
    rows = [
        (entry.pos, entry.size, entry.timestamp, entry.is_keyframe, entry.is_discard)
        for entry in compat.index_entries(stream)
    ]
    offsets, sizes, dts, keys, hidden = np.array(rows, np.int64).reshape(-1, 5).T.copy()
    first = int(np.flatnonzero(samples.offsets == offsets[0])[0])
    listed = slice(first, first + len(rows))
    if (
        not np.array_equal(samples.offsets[listed], offsets)
        or not keys[0]
        or sizes.min() <= 0
        or (np.diff(dts) <= 0).any()
        or (offsets + sizes).max() > source.stamp().size
    ):
        raise NeedsFullScan
    flags = KEY * keys | HIDDEN * hidden
    return PacketTable(
        offsets, sizes, sizes[:0], flags, dts + samples.delays[listed], dts, True, {}
    )


def _order(codec: Codec, table: PacketTable) -> order.Order:
    may_reorder = codec.name in inspection.REORDERING
    found = order.from_timestamps(table, may_reorder)
    if found is not None and inspection.has_open_groups(codec, found.flags):
        table.flags |= RECOVERY * (table.flags & KEY != 0)
        found = order.from_timestamps(table, may_reorder)
    if found is None or (codec.name == "vp9" and not _is_even(table.pts)):
        raise NeedsFullScan  # A hidden VP9 frame with a sample of its own would take no time.
    return found


def _is_even(times: Ints) -> bool:
    steps = np.diff(times)
    return not len(steps) or bool(steps.min() > np.median(steps) / 2)


def _index(
    source: RemoteSource, movie: memoryview, container: InputContainer, stream: VideoStream
) -> Index:
    codec = streams.codec_of(stream)
    MAX_FRAME_PIXELS.check(codec.width * codec.height, source.name)
    if (
        inspector_for(codec, stream.codec_context.codec.intra_only) is None
        or codec.name == "vp8"
        or streams.may_split_fields(stream)
        or not (source.stamp().version or codec.name in _SELF_CHECKING)
    ):
        raise NeedsFullScan
    table = _table(source, movie, stream)
    found = _order(codec, table)
    shown = np.flatnonzero(found.flags & HIDDEN == 0)
    shown = shown[np.argsort(found.ranks[shown])]

    source.keep(int(table.offsets[0]), int(table.sizes[0]))
    data = source.read(int(table.offsets[0]), int(table.sizes[0]))
    first = Numbered(memoryview(data + bytes(64))[: len(data)], 0, KEY, None)
    frame = next((frame for _, frame in decoding_scan.play(codec, [first]) if frame), None)
    if frame is None or not len(shown) or frame.format.name == "pal8":
        raise NeedsFullScan
    if codec.name == "h264" and frame.interlaced_frame:
        raise NeedsFullScan

    time_base = stream.time_base or Fraction(1, 90_000)
    rate = stream.average_rate or stream.guessed_rate
    period = max(1, math.floor(1 / ((rate or 25) * time_base) + 0.5))
    entry_packets, entry_frames = order.entries(found, found.ranks[shown])
    flags = found.flags.astype(np.uint8)
    if inspection.has_parameter_sets(codec, data):
        flags[flags & KEY != 0] |= inspection.REPEATS_SETS
    index = Index(
        codec._replace(
            pixel_format=codec.pixel_format or frame.format.name,
            reorder_depth=max(codec.reorder_depth, order.reorder_depth(found.ranks)),
        ),
        streams.picture_of(frame, stream, [first]),
        Fraction(time_base),
        offsets=table.offsets,
        sizes=table.sizes.astype(np.int32),
        checksums=np.empty(0, np.uint32),
        flags=flags,
        ranks=found.ranks.astype(np.int32),
        packets=shown.astype(np.int32),
        ticks=order.ticks(table, shown, period),
        entry_packets=entry_packets.astype(np.int32),
        entry_frames=entry_frames,
        stream=stream.index,
        container=container.format.name,
        rate=float(rate or 0),
        verified=False,
    )
    inspection.Inspection(index).check({0: first.data}, [0])
    return index
