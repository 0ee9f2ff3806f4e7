"""Indexes a video stream by reading all of it."""

from __future__ import annotations

from functools import partial

import av
import numpy as np
from av.video.stream import VideoStream

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, CodecError, UnknownColours
from lazyclip._codec.demux import open_container
from lazyclip._codec.shortage import raise_if_short
from lazyclip._index import containers, decoding_scan, losses, mp4, order, streams
from lazyclip._index.bitstream import REORDERING, inspector_for
from lazyclip._index.build import build
from lazyclip._index.index import DAMAGED, KEY, Index, preamble_at
from lazyclip._index.packets import PacketTable, read_table, replay
from lazyclip._io.source import ByteSource, naming_shortages
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip.errors import BackendError, InvalidVideoError


def scan(source: ByteSource, stream: int | None = None) -> Index:
    """Read the whole stream once. Most are not decoded, beyond a first frame."""
    containers.refuse_non_video(source)
    with naming_shortages(source.name):
        raise_if_short(None, 0, 0)  # PyAV loads a library on opening, and can't say why it failed.
        try:
            with no_fork(), open_container(source) as container:
                return _scan(source, *streams.choose(source, container, stream))
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                # A demuxer also says so of a size past its own limit. With this much room, it was.
                np.empty(1 << 31, np.uint8)
            else:
                raise_if_short(error, 0, 0)
            raise containers.unreadable(source, error.strerror or "unknown error") from error
        except (CodecError, UnknownColours) as error:
            raise InvalidVideoError(
                f"{source.name} can't be indexed: {error}. Restore the file, or re-encode it."
            ) from error


def _scan(source: ByteSource, stream: VideoStream, codec: Codec) -> Index:
    MAX_FRAMES.check(stream.frames, source.name)
    track = streams.track_of(source, stream)
    if not compat.HAS_SIDE_DATA and (
        track.descriptions > 1 or containers.flv_descriptions(source) > 1
    ):
        raise BackendError(
            f"{source.name} changes its codec's parameters midway, which PyAV {av.__version__} "
            "does not report. Index it once under PyAV 16.1 or later, or re-encode it."
        )
    inspector = inspector_for(codec, stream.codec_context.codec.intra_only)
    table = read_table(source, stream, inspector, track.packets)
    if len(table) and track.packets is None:
        _trim(source, stream, codec, table)
    if not len(table):
        raise CodecError("it has no whole keyframe")
    lost_after = losses.find(source, stream, table)
    packets = partial(replay, source, stream.index, table)
    found = inspector and order.from_timestamps(table, codec.name in REORDERING)
    regular = found is not None and not (inspector and inspector.headers) and not table.preambles
    found = found or decoding_scan.by_decoding(codec, table, packets, not lost_after)
    return build(stream, codec, table, found, packets, lost_after=lost_after, reusable=regular)


def _trim(source: ByteSource, stream: VideoStream, codec: Codec, table: PacketTable) -> None:
    """Note whether the file is cut off, and drop a last packet that its end cuts."""
    name, size = stream.container.format.name, source.stamp().size
    midway = bool(table.flags[-1] & DAMAGED) and table.offsets[-1] + table.sizes[-1] >= size
    if name.startswith("mov"):
        cut = mp4.is_cut(mp4.boxes(source), size)
    elif name.startswith("matroska"):
        cut = containers.matroska_is_cut(source, size)
    elif name == "avi":
        cut = int.from_bytes(source.read(4, 4), "little") + 8 > size
    else:
        # With no lengths to go by, the last packet is whole if it decodes.
        cut = False
        if name == "mpegts":
            cut, midway = containers.transport_stream_ending(source, size, stream.id)
        start = int(np.flatnonzero(table.flags & KEY).max(initial=0))
        group = list(replay(source, stream.index, table, start))
        group[0] = group[0]._replace(preamble=preamble_at(table.preambles, start))
        midway = midway or decoding_scan.ends_midway(codec, group)
    if midway:
        table.drop_last()
    table.truncated |= bool(cut or midway)
