"""One pass over a stream: where each packet is, and what its container and its bytes say of it."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.video.stream import VideoStream

from lazyclip._codec import compat
from lazyclip._codec.base import CodecError, Preamble
from lazyclip._codec.demux import open_container
from lazyclip._codec.shortage import raise_if_short
from lazyclip._index.bitstream import H264, IRREGULAR, Inspector
from lazyclip._index.index import DAMAGED, KEY, Ints
from lazyclip._io.source import ByteSource, is_shortage
from lazyclip._runtime.settings import MAX_FRAMES

HIDDEN = 1 << 11  # Decoded but not shown, by an edit list.
_SUSPECT = 1 << 12  # The demuxer saw something amiss.
NO_TIME = np.iinfo(np.int64).min

# How far after the position that a demuxer reports the packet's bytes may start.
_HEADER_BYTES = 32
_WITH_NEW_EXTRADATA = ("h264", "hevc", "av1")

# A packet's bytes, position, flags, pts, dts and side data, as its container has them.
_Claims = Iterator[tuple[bytes, int | None, int, int | None, int | None, dict[str, bytes]]]


@dataclass
class PacketTable:
    """Packets in decoding order."""

    offsets: Ints
    sizes: Ints
    flags: Ints
    pts: Ints
    dts: Ints
    checksums: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # Once they are read.
    preambles: dict[int, Preamble] = field(default_factory=dict)
    contiguous: bool = True
    truncated: bool = False
    skipped: int = 0  # Packets before the first keyframe, which are left out.

    def __len__(self) -> int:
        return len(self.sizes)

    def drop_last(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(self, name, value[:-1])


def demux(container: Any, stream: int) -> Iterator[av.Packet]:
    with suppress(IndexError):  # PyAV trips at the very end if a stream appeared midway.
        yield from (packet for packet in container.demux(container.streams[stream]) if packet.size)


def _demuxed(source: ByteSource, stream: VideoStream) -> _Claims:
    context = stream.codec_context
    names = ("palette",) * (context.pix_fmt == "pal8")
    names += ("new_extradata",) * (context.codec.canonical_name in _WITH_NEW_EXTRADATA)
    for number, packet in enumerate(demux(stream.container, stream.index)):
        key = packet.is_keyframe
        if not number and not key:
            # The parser unflags a damaged keyframe. Skipping its group would renumber the rest.
            with open_container(source, fflags="+noparse+nofillin") as unparsed:
                key = any(first.is_keyframe for first in islice(demux(unparsed, stream.index), 1))
        flags = KEY * key | HIDDEN * packet.is_discard | _SUSPECT * packet.is_corrupt
        try:
            side = compat.side_data(packet, names)
        except av.FFmpegError as error:
            raise_if_short(error, context.width, context.height)
            raise CodecError("a damaged packet hides its palette from this PyAV") from error
        yield bytes(packet), packet.pos, flags, packet.pts, packet.dts, side


def _listed(source: ByteSource, table: PacketTable) -> _Claims:
    columns = (column.data for column in (table.offsets, table.flags, table.pts, table.dts))
    return zip(_payloads(source, 0, table, 0), *columns, repeat({}))


def _locate(file: BinaryIO, position: int | None, data: bytes) -> int:
    """Where `data` is in the file, at or just after `position`. -1 if it is not there."""
    if position is None:
        return -1
    file.seek(position)
    window = file.read(len(data) + _HEADER_BYTES)
    for shift in (0, 4):  # MP4 and Matroska, without a search.
        if window.startswith(data, shift):
            return position + shift
    shift = window.find(data)
    return position + shift if shift >= 0 else -1


def read_table(
    source: ByteSource, stream: VideoStream, inspector: Inspector | None, listed: PacketTable | None
) -> PacketTable:
    """Read the `listed` packets, or else those that the demuxer finds."""
    rows = array("q")
    contiguous, truncated, skipped = True, listed is not None and listed.truncated, 0
    preamble = state = Preamble()
    preambles, most = {}, MAX_FRAMES.value
    with source.open() as file:
        claims = _demuxed(source, stream) if listed is None else _listed(source, listed)
        try:
            for number, (data, position, flags, pts, dts, side) in enumerate(claims):
                if number >= most:
                    MAX_FRAMES.check(number + 1, source.name)
                if side:
                    state = state._replace(**side)
                if inspector is not None:
                    # The first packet of a run needs only what came before it.
                    headers, claimed = inspector.headers, flags & KEY
                    flags = flags & ~KEY | inspector.flags(data, bool(claimed))
                    if claimed and not number and not flags & KEY:
                        # It may be damaged, and must keep its number. H.264 may do without it.
                        flags |= KEY | IRREGULAR * isinstance(inspector, H264)
                    if not rows and not flags & KEY:
                        skipped += 1
                        continue
                    if flags & KEY and headers != state.headers:
                        state = state._replace(headers=headers)
                if state != preamble:
                    preamble = preambles[number - skipped] = state
                offset = position or 0
                if listed is None and contiguous:
                    offset = _locate(file, position, data)
                    contiguous = offset >= 0
                if not contiguous:
                    offset = position or (rows[-6] if rows else 0)
                pts, dts = NO_TIME if pts is None else pts, NO_TIME if dts is None else dts
                rows.extend((offset, len(data), flags, pts, dts, zlib.crc32(data)))
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                _rule_out_shortage(source, stream.index, len(rows) // 6 + skipped)
            elif is_shortage(error) or (isinstance(error, OSError) and not rows):
                raise
            if isinstance(error, OSError):
                source.read(rows[-6], rows[-5] + (8 << 20))  # Raises if the disk is to blame.
            truncated = True
    table = PacketTable(*np.array(rows, np.int64).reshape(-1, 6).T.copy())
    table.preambles, table.contiguous = preambles, contiguous
    table.truncated, table.skipped = truncated, skipped
    transport = stream.container.format.name == "mpegts"
    for suspect in np.flatnonzero(table.flags & _SUSPECT):
        # Joining transport streams upsets a counter, and the blame falls just before the keyframe.
        if not (transport and (table.flags[suspect + 1 : suspect + 3] & KEY).any()):
            table.flags[suspect : suspect + (1 if contiguous else 2)] |= DAMAGED
    return table


def _rule_out_shortage(source: ByteSource, stream: int, count: int) -> None:
    """A demuxer also reports no memory for a damaged size, past the 2 GiB that it ever asks for."""
    np.empty(1 << 31, np.uint8)
    with suppress(av.FFmpegError), open_container(source) as container:
        if any(True for _ in islice(demux(container, stream), count, None)):
            raise MemoryError  # This time it got further.


class Numbered(NamedTuple):
    """A decoder's `Packet`, with its own number where the rank goes."""

    data: memoryview
    number: int
    key: int
    preamble: Preamble | None


def replay(
    source: ByteSource, stream: int, table: PacketTable, first: int = 0
) -> Iterator[Numbered]:
    """The table's packets from `first` on."""
    payloads = _payloads(source, stream, table, first)
    for number, data in zip(range(first, len(table)), payloads, strict=False):
        preamble = table.preambles.get(number)
        padded = memoryview(data + bytes(64))[: len(data)]
        key = bool(table.flags[number] & KEY)
        yield Numbered(padded, number, key, preamble and preamble._replace(headers=b""))


def _payloads(source: ByteSource, stream: int, table: PacketTable, first: int) -> Iterator[bytes]:
    if table.contiguous:
        with source.open() as file:
            for offset, size in zip(
                table.offsets.data[first:], table.sizes.data[first:], strict=True
            ):
                file.seek(offset)
                yield file.read(size)
    else:
        with open_container(source) as container:
            yield from map(bytes, islice(demux(container, stream), table.skipped + first, None))
