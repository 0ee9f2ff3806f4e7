"""One pass of the demuxer: where each packet is, and what the container says of it."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from lazyclip._codec import compat
from lazyclip._codec.base import Preamble
from lazyclip._codec.demux import open_container
from lazyclip._index.bitstream import Inspector
from lazyclip._index.index import DAMAGED, KEY, Ints
from lazyclip._io.source import Source
from lazyclip._runtime.settings import (
    MAX_FRAMES,
)

HIDDEN = 1 << 11  # Decoded but not shown, by an edit list.
_SUSPECT = 1 << 12  # The demuxer saw something amiss.
NO_TIME = np.iinfo(np.int64).min

# How far after the position that a demuxer reports the packet's bytes may start.
_HEADER_BYTES = 32
_WITH_SIDE_DATA = ("h264", "hevc", "av1")


@dataclass
class PacketTable:
    """Packets in decoding order, from the first keyframe on."""

    offsets: Ints
    sizes: Ints
    checksums: Ints
    flags: Ints
    pts: Ints
    dts: Ints
    contiguous: bool
    preambles: dict[int, Preamble]
    stopped_early: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    def drop_last(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(self, name, value[:-1])


def _from_first_keyframe(
    container: InputContainer, stream: int, keyed: bool
) -> Iterator[av.Packet]:
    started = not keyed
    packets = container.demux(container.streams[stream])
    with suppress(IndexError):  # PyAV trips at the very end if a stream appeared midway.
        for number, packet in enumerate(packets):
            if not number and not packet.is_keyframe:
                # The parser unflags a damaged keyframe. Skipping its group would renumber the rest.
                packet.is_keyframe = any(
                    entry.is_keyframe and entry.timestamp in (packet.dts, packet.pts)
                    for entry in compat.index_entries(packet.stream)[:1]
                )
            started = started or packet.is_keyframe
            if started and packet.size:
                yield packet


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
    source: Source, container: InputContainer, stream: VideoStream, inspector: Inspector | None
) -> PacketTable:
    rows = array("q")
    contiguous, stopped_early = True, False
    preamble, preambles = Preamble(), {}
    most = MAX_FRAMES.value
    context = stream.codec_context
    side_names: list[Any] = ["palette"] if context.pix_fmt == "pal8" else []
    side_names += ["new_extradata"] if context.codec.canonical_name in _WITH_SIDE_DATA else []
    with source.open() as file:
        packets = _from_first_keyframe(container, stream.index, keyed=inspector is not None)
        try:
            for number, packet in enumerate(packets):
                if number >= most:
                    MAX_FRAMES.check(number + 1, source.name)
                data, key, position = bytes(packet), packet.is_keyframe, packet.pos
                flags = KEY * key | HIDDEN * packet.is_discard | _SUSPECT * packet.is_corrupt
                state = preamble
                if inspector is not None:
                    # The first packet of a run needs only what came before it.
                    if key and inspector.headers != state.headers:
                        state = state._replace(headers=inspector.headers)
                    flags |= inspector.flags(data, key)
                for name in side_names:
                    if compat.HAS_SIDE_DATA and packet.has_sidedata(name):
                        state = state._replace(**{name: bytes(packet.get_sidedata(name))})
                if state != preamble:
                    preamble = preambles[number] = state
                offset = _locate(file, position, data) if contiguous else -1
                if offset < 0:
                    contiguous, offset = False, position or (rows[-6] if rows else 0)
                pts, dts = packet.pts, packet.dts
                rows.extend(
                    (
                        offset,
                        len(data),
                        zlib.crc32(data),
                        flags,
                        NO_TIME if pts is None else pts,
                        NO_TIME if dts is None else dts,
                    )
                )
        except av.FFmpegError as error:
            if isinstance(error, OSError) and not rows:
                raise
            stopped_early = True
    offsets, sizes, checksums, flag, pts_, dts_ = np.array(rows, np.int64).reshape(-1, 6).T.copy()
    for suspect in np.flatnonzero(flag & _SUSPECT):
        # Joining transport streams upsets a counter, and the blame falls just before the keyframe.
        if not (
            container.format.name == "mpegts" and (flag[suspect + 1 : suspect + 3] & KEY).any()
        ):
            flag[suspect : suspect + (1 if contiguous else 2)] |= DAMAGED
    return PacketTable(
        offsets, sizes, checksums, flag, pts_, dts_, contiguous, preambles, stopped_early
    )


class Numbered(NamedTuple):
    """A decoder's `Packet`, with its own number where the rank goes."""

    data: memoryview
    number: int
    key: int
    preamble: Preamble | None


def replay(
    source: Source, stream: int, table: PacketTable, keyed: bool, first: int = 0
) -> Iterator[Numbered]:
    """The table's packets from `first` on."""
    from_table = zip(range(first, len(table)), _payloads(source, stream, table, keyed, first))  # noqa: B905
    for number, data in from_table:
        preamble = table.preambles.get(number)
        padded = memoryview(data + bytes(64))[: len(data)]
        key = bool(table.flags[number] & KEY)
        yield Numbered(padded, number, key, preamble and preamble._replace(headers=b""))


def _payloads(
    source: Source, stream: int, table: PacketTable, keyed: bool, first: int
) -> Iterator[bytes]:
    if table.contiguous:
        with source.open() as file:
            for number in range(first, len(table)):
                file.seek(int(table.offsets[number]))
                yield file.read(int(table.sizes[number]))
    else:
        with open_container(source) as container:
            for number, packet in enumerate(_from_first_keyframe(container, stream, keyed)):
                if number >= first:
                    yield bytes(packet)
