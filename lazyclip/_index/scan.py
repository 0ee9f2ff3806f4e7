"""Builds the index of a video stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, CodecError
from lazyclip._codec.demux import open_container
from lazyclip._index import containers, decoding_scan, losses, order, streams
from lazyclip._index.bitstream import inspector_for
from lazyclip._index.index import DAMAGED, KEY, Index, preamble_at
from lazyclip._index.packets import HIDDEN, NO_TIME, Numbered, PacketTable, read_table, replay
from lazyclip._io.source import Source
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.settings import (
    MAX_FRAME_PIXELS,
    MAX_FRAMES,
)
from lazyclip.errors import InvalidVideoError

_Replay = Callable[..., Iterator[Numbered]]


def scan(source: Source, stream: int | None = None) -> Index:
    """Read the whole stream once. Most are not decoded, beyond a first frame."""
    size = source.stamp().size
    containers.refuse_non_video(source, size)
    try:
        with no_fork(), open_container(source) as container:
            return _scan(source, size, container, streams.choose(source, container, stream))
    except av.FFmpegError as error:
        raise containers.unreadable(source, size, error.strerror or "unknown error") from error
    except CodecError as error:
        raise InvalidVideoError(
            f"{source.name} can't be indexed: {error}. Restore the file, or re-encode it."
        ) from error


def _scan(source: Source, size: int, container: InputContainer, stream: VideoStream) -> Index:
    codec = streams.codec_of(stream)
    MAX_FRAME_PIXELS.check(codec.width * codec.height, source.name)
    MAX_FRAMES.check(stream.frames, source.name)
    inspector = inspector_for(codec, stream.codec_context.codec.intra_only)
    table = read_table(source, container, stream, inspector)

    def packets(first: int = 0) -> Iterator[Numbered]:
        return replay(source, stream.index, table, inspector is not None, first)

    truncated = len(table) > 0 and _trim(source, size, container, stream, codec, table, packets)
    if not len(table):
        raise CodecError("it has no whole keyframe")
    lost_after = losses.find(source, container.format.name, stream, table)
    found = None
    if inspector is not None and not streams.may_split_fields(stream):
        found = order.from_timestamps(table, may_reorder=codec.name in ("h264", "hevc"))
    regular = found is not None and not (inspector and inspector.headers) and not table.preambles
    found = found or decoding_scan.by_decoding(codec, table, packets)

    shown = np.flatnonzero((found.ranks >= 0) & (found.flags & HIDDEN == 0))
    shown = shown[np.argsort(found.ranks[shown])]
    if not len(shown):
        raise CodecError("it shows no frame")
    time_base = stream.time_base or Fraction(1, 90_000)
    # A raw stream's average rate is FFmpeg's default, not the one in its headers.
    rate = (stream.average_rate if table.dts.max() > NO_TIME else None) or stream.guessed_rate
    depth = max(codec.reorder_depth, order.reorder_depth(found.ranks))
    ticks = order.ticks(table, shown, max(1, math.floor(1 / ((rate or 25) * time_base) + 0.5)))
    count = order.before_first_hole(table, shown, ticks, depth) if truncated else len(shown)
    entry_packets, entry_frames = order.entries(found, found.ranks[shown[:count]])
    shown, ticks = shown[:count], ticks[:count]
    if lost_after:
        places, ticks = losses.fill(found.flags, lost_after, shown, ticks)
        shown, entry_frames = shown.repeat(places), (np.cumsum(places) - places)[entry_frames]

    first_frame = next((frame for _, frame in decoding_scan.play(codec, packets()) if frame), None)
    if first_frame is None:
        raise CodecError("none of its frames decodes")
    seek_ticks = np.where(table.dts == NO_TIME, table.pts, table.dts)
    return Index(
        codec._replace(reorder_depth=depth),
        streams.picture_of(first_frame, stream, packets()),
        Fraction(time_base),
        offsets=table.offsets,
        sizes=table.sizes.astype(np.int32),
        checksums=table.checksums.astype(np.uint32),
        flags=found.flags.astype(np.uint8),
        ranks=found.ranks.astype(np.int32),
        packets=shown.astype(np.int32),
        ticks=ticks,
        entry_packets=entry_packets.astype(np.int32),
        entry_frames=entry_frames,
        stream=stream.index,
        container=container.format.name,
        rate=float(rate or 0),
        truncated=truncated,
        reusable=regular,
        preambles=table.preambles,
        seek_ticks=seek_ticks[:0] if table.contiguous else seek_ticks,
    )


def _trim(
    source: Source,
    size: int,
    container: InputContainer,
    stream: VideoStream,
    codec: Codec,
    table: PacketTable,
    packets: _Replay,
) -> bool:
    """Drop a last packet that the end of the file cuts. Returns whether the file is cut off."""
    name = container.format.name
    partial = bool(table.flags[-1] & DAMAGED) and table.offsets[-1] + table.sizes[-1] >= size
    if name.startswith("mov"):
        listed = compat.index_entries(stream)
        beyond = len(listed) > 0 and listed[-1].pos + listed[-1].size > size
        cut = beyond or containers.mp4_is_cut(source, size)
    elif name.startswith("matroska"):
        cut = containers.matroska_is_cut(source, size)
    elif name == "avi":
        declared = int.from_bytes(source.read(4, 4), "little")
        cut = declared + 8 > size
    else:
        # With no lengths to go by, the last packet is whole if it decodes.
        cut = False
        if name == "mpegts":
            cut, partial = containers.transport_stream_ending(source, size, stream.id)
        start = int(np.flatnonzero(table.flags & KEY).max(initial=0))
        group = list(packets(start))
        group[0] = group[0]._replace(preamble=preamble_at(table.preambles, start))
        partial = partial or decoding_scan.ends_midway(codec, group)
    if partial:
        table.drop_last()
    return bool(cut or partial or table.stopped_early)
