"""Gets the bytes of planned packets, and checks that they are the ones that were indexed."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Generator, Iterator

import av
import numpy as np

from lazyclip._codec.demux import open_container
from lazyclip._decode.plan import MAX_READ_BYTES, SKIPPED, WANTED, DecodePlan, Table
from lazyclip._index.index import Ints
from lazyclip._index.inspection import Inspection
from lazyclip._index.mp4 import NeedsFullScan
from lazyclip._io.source import InMemory
from lazyclip._runtime.process import no_fork
from lazyclip._sources.frame_source import Video
from lazyclip.errors import VideoChangedError

# FFmpeg's bit readers may look this far past the end of a packet.
PADDING = 64

_SEEKS_BY_BYTE = ("mpegts", "mpeg")
# How many other packets may pass before a seek counts as having missed.
_PATIENCE = 2000

_Packets = Generator[av.Packet, None, None]


class PacketChanged(Exception):
    """A packet's bytes are not those that the scan saw."""


class Fetch:
    """The bytes of one read. The first thread to ask loads them."""

    def __init__(self, videos: list[Video], plan: DecodePlan, read: int) -> None:
        self.number, _, self.length, first_run, stop_run = plan.reads[read].tolist()
        self.video = videos[self.number]
        self.runs = range(first_run, stop_run)
        runs = plan.runs[first_run:stop_run]
        self._rows = plan.packets[runs["first_packet"][0] : runs["stop_packet"][-1]]
        self._starts = plan.packets["number"][runs["first_packet"]]
        # One enormous group of pictures is never held whole.
        self.in_pieces = self.length > 2 * MAX_READ_BYTES
        self._lock = threading.Lock()
        self._loaded: tuple[memoryview, int] | Exception | None = None

    def load(self) -> tuple[memoryview, int]:
        """The bytes, and the offset that the plan gives to the first of them.

        Raises `NeedsFullScan` if they are not what an unverified index assumed.
        """
        with self._lock:
            if self._loaded is None:
                try:
                    verified = self.video.index.verified
                    self._loaded = self._load(self._rows) if verified else self._load_and_inspect()
                except Exception as error:
                    self._loaded = error
        if isinstance(self._loaded, Exception):
            raise self._loaded
        return self._loaded

    def _load(self, rows: Table) -> tuple[memoryview, int]:
        if self.video.index.contiguous:
            return self._read(rows["offset"], rows["offset"] + rows["size"])
        # The demuxer's packets are laid end to end, and the plan is told where.
        packets = _demux(self.video, rows["number"].tolist())
        rows["offset"] = rows["size"].cumsum() - rows["size"]
        return memoryview(b"".join([*packets, bytes(PADDING)]))[:-PADDING], 0

    def _read(self, starts: Ints, stops: Ints) -> tuple[memoryview, int]:
        offset = int(starts.min())
        buffer = np.empty(int(stops.max()) - offset + PADDING, np.uint8).data
        buffer[-PADDING:] = bytes(PADDING)
        return buffer[: self.video.source.read_into(offset, buffer[:-PADDING])], offset

    def _load_and_inspect(self) -> tuple[memoryview, int]:
        video, rows = self.video, self._rows
        inspection = Inspection(video.index)
        numbers = np.arange(self._starts[0], inspection.through(int(rows["number"].max())) + 1)
        starts = video.index.offsets[numbers].astype(np.int64)
        stops = starts + video.index.sizes[numbers]
        data, offset = self._read(starts, stops)
        if offset + len(data) < stops.max():
            raise VideoChangedError(
                f"{video.name} is shorter than when it was indexed. Restore the original file, "
                "or rebuild the references."
            )
        places = zip(
            numbers.tolist(), (starts - offset).tolist(), (stops - offset).tolist(), strict=True
        )
        found = inspection.check({n: data[a:b] for n, a, b in places}, self._starts.tolist())
        disposable = set(found).difference(self._starts.tolist())
        if disposable:
            unneeded = np.isin(rows["number"], list(disposable))
            rows["flags"][unneeded & (rows["flags"] & WANTED == 0)] |= SKIPPED
        return data, offset

    def packets(self, rows: Table) -> Iterator[memoryview]:
        """The data of some of the read's packets, checked against the index."""
        pieces = [rows]
        if self.in_pieces:
            if not self.video.index.verified:
                raise NeedsFullScan
            pieces = np.split(rows, np.flatnonzero(np.diff(rows["offset"] // MAX_READ_BYTES)) + 1)
        for piece in pieces:
            data, base = self._load(piece) if self.in_pieces else self.load()
            for _, offset, size, crc, _, _ in piece.tolist():
                packet = data[offset - base :][:size]
                if len(packet) != size or crc not in (-1, zlib.crc32(packet)):
                    raise PacketChanged
                yield packet


def _demux(video: Video, numbers: list[int]) -> list[bytes]:
    """The slower route, for containers that scatter or rewrite packets.

    Packets are recognised by size and checksum, so a seek need only land before them.
    """
    index = video.index
    marks = list(zip(index.sizes[numbers].tolist(), index.checksums[numbers].tolist(), strict=True))
    missing = set(marks)
    found: dict[tuple[int, int], bytes] = {}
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
                    found[mark] = bytes(packet)
                    if not missing:
                        break
        except (av.FFmpegError, IndexError):
            continue
        finally:
            route.close()
        if not missing:
            return [found[mark] for mark in marks]
    raise PacketChanged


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
