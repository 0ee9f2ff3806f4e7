"""Gets the bytes of planned packets, and checks that they are the ones that were indexed."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Generator, Iterator

import av
import numpy as np

from lazyclip._codec.demux import open_container
from lazyclip._decode.plan import MAX_READ_BYTES, Read
from lazyclip._index.index import pick
from lazyclip._io.source import InMemory
from lazyclip._runtime.process import no_fork
from lazyclip._sources.frame_source import Video

# FFmpeg's bit readers may look this far past the end of a packet.
PADDING = 64

_SEEKS_BY_BYTE = ("mpegts", "mpeg")
# How many other packets may pass before a seek counts as having missed.
_PATIENCE = 2000

_Packets = Generator[av.Packet, None, None]


class PacketChanged(Exception):
    """A packet's bytes are not those that the scan saw."""


class Fetch:
    """The packets of one read. The first run to ask fetches them, and the last frees them."""

    def __init__(self, video: Video, read: Read) -> None:
        self._video = video
        self._read = read
        self._runs_left = len(read.runs)
        self._lock = threading.Lock()
        self._packets: dict[int, memoryview] | None = None

    def packets(self, numbers: list[int]) -> Iterator[memoryview]:
        """Yield the data of one run's packets."""
        video, read = self._video, self._read
        if read.last - read.first > 1 and self._too_large():
            return _in_pieces(video, numbers)
        with self._lock:
            packets = self._packets
            if packets is None:
                alone = len(read.runs) == 1
                packets = _load(video, numbers if alone else [*range(read.first, read.last + 1)])
            self._runs_left -= 1
            self._packets = packets if self._runs_left else None
        return _verified(video, numbers, packets)

    def preload(self, last: int) -> dict[int, memoryview] | None:
        """Fetch ahead of the runs, up to packet `last`. None if that is too much to hold."""
        if self._read.last - self._read.first <= 1 or not self._too_large():
            self._packets = _load(self._video, [*range(self._read.first, last + 1)])
        return self._packets

    @property
    def nbytes(self) -> int:
        index, read = self._video.index, self._read
        span = abs(int(index.offsets[read.last] - index.offsets[read.first]))
        return span + int(index.sizes[read.last])

    def _too_large(self) -> bool:
        offsets = self._video.index.offsets
        return abs(int(offsets[self._read.last] - offsets[self._read.first])) > 2 * MAX_READ_BYTES


def _in_pieces(video: Video, numbers: list[int]) -> Iterator[memoryview]:
    """Bound the memory that one enormous group of pictures takes."""
    pieces = video.index.offsets[numbers] // MAX_READ_BYTES
    for piece in np.split(np.array(numbers), np.flatnonzero(np.diff(pieces)) + 1):
        yield from _verified(video, piece.tolist(), _load(video, piece.tolist()))


def _verified(
    video: Video, numbers: list[int], packets: dict[int, memoryview]
) -> Iterator[memoryview]:
    checksums = video.index.checksums
    found = [packets[number] for number in numbers if number in packets]
    if len(found) != len(numbers) or (
        len(checksums) and list(map(zlib.crc32, found)) != pick(checksums, numbers)
    ):
        raise PacketChanged
    return iter(found)


def _load(video: Video, numbers: list[int]) -> dict[int, memoryview]:
    """The packets among `numbers` that are still in the file."""
    index = video.index
    if not index.contiguous:
        return _demux(video, numbers)
    starts = pick(index.offsets, numbers)
    stops = [start + size for start, size in zip(starts, pick(index.sizes, numbers), strict=True)]
    base, count = min(starts), max(stops) - min(starts)
    buffer = np.empty(count + PADDING, np.uint8).data
    buffer[count:] = bytes(PADDING)
    end = base + video.source.read_into(base, buffer[:count])
    return {
        number: buffer[start - base : stop - base]
        for number, start, stop in zip(numbers, starts, stops, strict=True)
        if stop <= end
    }


def _demux(video: Video, numbers: list[int]) -> dict[int, memoryview]:
    """The slower route, for containers that scatter or rewrite packets.

    Packets are recognised by size and checksum, so a seek need only land before them.
    """
    index = video.index
    marks = list(zip(pick(index.sizes, numbers), pick(index.checksums, numbers), strict=True))
    missing = set(marks)
    found: dict[tuple[int, int], memoryview] = {}
    # One entry early, because a parser may cut the first packet after a seek differently.
    entry = int(index.entry_packets.searchsorted(numbers[0], "right")) - 2
    starts = (int(index.entry_packets[entry]), None) if entry >= 0 else (None,)
    routes = [_packets_from(video, start, numbers[-1] + _PATIENCE) for start in starts]
    if video.source.remote and index.container in _SEEKS_BY_BYTE:
        routes.insert(0, _packets_of_excerpt(video, starts[0], numbers[-1]))
    for route in routes:
        try:
            for packet in route:
                mark = (packet.size, zlib.crc32(packet))
                if mark in missing:
                    missing.remove(mark)
                    found[mark] = memoryview(bytes(packet) + bytes(PADDING))[: packet.size]
                    if not missing:
                        break
        except (av.FFmpegError, IndexError):
            continue
        finally:
            route.close()
        if not missing:
            break
    return {n: found[mark] for n, mark in zip(numbers, marks, strict=True) if mark in found}


def _packets_of_excerpt(video: Video, start: int | None, last: int) -> _Packets:
    """Demux one ranged read, which these containers allow, in place of several requests."""
    index = video.index
    begin = 0 if start is None else int(index.offsets[start])
    # A packet is known to be over only once the next ones have begun.
    end = int(index.offsets[last + 3]) if last + 3 < len(index.offsets) else None
    data = video.source.read(begin, max(0, (end or video.source.stamp().size) - begin))
    with no_fork(), open_container(InMemory(data), index.container) as container:
        yield from container.demux()


def _packets_from(video: Video, start: int | None, stop: int) -> _Packets:
    index = video.index
    with no_fork(), open_container(video.source) as container:
        stream = container.streams[index.stream]
        if start is not None:
            if index.container in _SEEKS_BY_BYTE:
                container.seek(int(index.offsets[start]), unsupported_byte_offset=True)
            else:
                container.seek(int(index.seek_ticks[start]), stream=stream)
        for passed, packet in enumerate(container.demux(stream), start or 0):
            if start is not None and passed > stop:
                return
            yield packet
