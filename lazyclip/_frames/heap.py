"""`FrameHeap`: frames of one size, each distinct one once, under ids that count their references.

`FrameArray` keeps its compressed frames in one. A recorder keeps the latest frames of its episodes
in one, and has it pack them for the segment files. heap.c is the class that normally runs. This
one is its reference and its fallback.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import struct
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyclip._frames import packets
from lazyclip._frames.packets import KEY, TABLE
from lazyclip._runtime.process import no_fork, per_process, warn_once
from lazyclip.errors import DamagedVideoError

LONGEST_FRAME = 1 << 30
ID = np.dtype(np.uint32)  # Id 0 is the frame of zeros, and is not stored.
# What `pack` remembers of a sequence: its keyframe, and the count and bytes of packets since.
SEQUENCE = np.dtype([("key", ID), ("count", np.uint32), ("bytes", np.float32)])

_KEYFRAME_INTERVAL, _OUTGROWN = 128, 2**32 - 1
_BYTES_PER_FRAME = 400  # Of the Python objects around a packet.
_DAMAGED = "A compressed frame is damaged. Load another copy."

_turn = per_process(threading.RLock)


@functools.cache
def lz4_functions() -> bytes:
    """The addresses of LZ4's two functions. Nothing if this build of lz4 hides them."""
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL(importlib.import_module("lz4.block._block").__file__)
        functions = library.LZ4_compress_fast, library.LZ4_decompress_safe
        return struct.pack("2P", *(ctypes.cast(one, ctypes.c_void_p).value for one in functions))
    return b""


@functools.cache
def _native() -> Any:
    """The class in heap.c, or else why it can't be used."""
    try:
        module = importlib.import_module("lazyclip._frames._heap")
    except ImportError:
        return "was not built. Install a C compiler, and then lazyclip again"
    if not lz4_functions():
        return "can't call this build of lz4. Install lz4's wheel from PyPI"
    module.bind(lz4_functions(), DamagedVideoError)
    return module.FrameHeap


def new_heap(frame_bytes: int, dtype: np.dtype, *, compresses: bool) -> FrameHeap:
    kind = _native()
    if isinstance(kind, str):
        warn_once(
            "heap", f"Frames are compressed slowly, in Python: lazyclip's C extension {kind}."
        )
        kind = FrameHeap
    return kind(frame_bytes, dtype.itemsize, packets.tables(dtype).tobytes(), compresses)


@dataclass(slots=True)
class _StoredFrame:
    packet: bytes
    key: int = 0  # The keyframe that it is a change of.
    checksum: int = -1  # A frame that was loaded has none, and is not found by its content.
    references: int = 0
    spent: tuple[int, float] = (_OUTGROWN, 0)  # Of a keyframe: as in `SEQUENCE`.


@contextlib.contextmanager
def _atomic() -> Iterator[None]:
    try:
        with no_fork(), _turn():
            yield
    except packets.BadPacket as error:
        raise DamagedVideoError(_DAMAGED) from error


class FrameHeap:
    """A table is a contiguous array of ids, `depth` to a row. Stacks are contiguous too.

    In a stack, frames lie one after another, or interleaved, each in so many `pieces`.
    """

    def __init__(self, size: int, item: int, tables: bytes, compresses: bool) -> None:
        self._size, self._item, self._compresses = size, item, compresses
        self._tables = np.frombuffer(tables, f"u{item}" if tables else "u1").reshape(-1, 256)
        self._frames: list[_StoredFrame | None] = [None]
        self._free: list[int] = []
        self._by_checksum: dict[int, list[int]] = {}

    def _frame(self, number: int) -> _StoredFrame:
        frame = self._frames[number] if number < len(self._frames) else None
        if frame is None:
            raise DamagedVideoError(_DAMAGED)
        return frame

    def _stored(self, number: int) -> tuple[int, bytes]:
        """A frame's table, and its bytes under that table."""
        frame = self._frame(number)
        table = frame.packet[0] & TABLE
        if frame.key:
            return table, packets.unpack_change(frame.packet, self._stored(frame.key)[1])
        return table, packets.unpack_key(frame.packet, self._size // (self._item if table else 1))

    def _read(self, number: int) -> bytes:
        table, data = self._stored(number) if number else (0, bytes(self._size))
        return self._tables[table - 1][np.frombuffer(data, np.uint8)].tobytes() if table else data

    def _narrowed(self, data: bytes) -> tuple[int, bytes]:
        for table, values in enumerate(self._tables, 1):
            samples, order = np.frombuffer(data, values.dtype), values.argsort()
            for part in samples[:: len(samples) // 64 + 1], samples:
                places = order[values.searchsorted(part, sorter=order).clip(0, 255)]
                if (values[places] != part).any():
                    break
            else:
                return table, places.astype(np.uint8).tobytes()
        return 0, data

    def _encode(
        self, table: int, data: bytes, key: int, spent: tuple[int, float], interval: int
    ) -> tuple[bytes, tuple[int, float]]:
        """A change of `key` if that pays, or else a keyframe. Also what has then been spent."""
        (count, total), change = spent, None
        if key and count < interval and self._frame(key).packet[0] & TABLE == table:
            change = packets.change_of(data, self._stored(key)[1])
        if change is None:
            packet = packets.packet_of(KEY | table, data)
            return packet, (1, len(packet))
        packet = packets.packet_of(table, change)
        # Once a change is larger than the average so far, a new keyframe lowers that average.
        outgrown = len(packet) * count > total
        return packet, (_OUTGROWN if outgrown else count + 1, total + len(packet))

    def _key_of(self, number: int) -> int:
        """The keyframe that a frame is or depends on, if that can take more changes."""
        frame = self._frames[number] if number < len(self._frames) else None
        key = 0 if frame is None else frame.key or number
        return key if key and self._frame(key).spent[0] < _KEYFRAME_INTERVAL else 0

    def _add(self, data: bytes, checksum: int, key: int) -> int:
        table, data = self._narrowed(data)
        frame = _StoredFrame(packets.packet_of(KEY | table, data, False), checksum=checksum)
        if self._compresses:
            spent = self._frame(key).spent if key else frame.spent
            frame.packet, spent = self._encode(table, data, key, spent, _KEYFRAME_INTERVAL)
            frame.key = 0 if frame.packet[0] & KEY else key
            keyframe = self._frame(key) if frame.key else frame
            keyframe.spent = spent
            keyframe.references += bool(frame.key)
        if not self._free:
            self._free.append(len(self._frames))
            self._frames.append(None)
        number = self._free.pop()
        self._frames[number] = frame
        self._by_checksum.setdefault(checksum, []).append(number)
        return number

    def _remove(self, number: int) -> None:
        checksum = self._frame(number).checksum
        if checksum >= 0:
            self._by_checksum[checksum].remove(number)
            if not self._by_checksum[checksum]:
                del self._by_checksum[checksum]
        self._frames[number] = None
        self._free.append(number)

    def _release(self, number: int) -> None:
        if number:
            frame = self._frame(number)
            frame.references -= 1
            if not frame.references:
                self._remove(number)
                self._release(frame.key)

    def put(
        self,
        stacks: np.ndarray,
        table: np.ndarray,
        positions: np.ndarray | None,
        depth: int,
        pieces: int,
        latest: np.ndarray,
    ) -> None:
        """Put the ids of the stacks' frames in the table's rows at `positions`, or in all.

        Equal frames get equal ids, and the ids that were there are released. `latest` remembers
        a keyframe for each environment, of which row r has number `r % len(latest)`.
        """
        rows, cut = table.reshape(-1, depth), (-1, pieces, depth, self._size // pieces)
        stacks = stacks.reshape(-1).view(np.uint8).reshape(cut)
        with _atomic():
            for at, stack in enumerate(stacks):
                row = at if positions is None else positions.flat[at]
                column, ids = row % len(latest), [0]
                for frame in range(depth):
                    data = stack[:, frame].tobytes()
                    checksum = zlib.crc32(data)
                    alike = self._by_checksum.get(checksum, ())
                    number = next((one for one in alike if self._read(one) == data), 0)
                    if not number:
                        key = self._key_of(ids[-1]) or self._key_of(int(latest[column]))
                        number = latest[column] = self._add(data, checksum, key)
                    self._frame(number).references += 1
                    ids.append(number)
                old = rows[row].tolist()
                rows[row] = ids[1:]
                for number in old:
                    self._release(number)

    def get(
        self,
        pairs: list[tuple[np.ndarray, np.ndarray]],
        positions: np.ndarray | None,
        depth: int,
        pieces: int,
    ) -> None:
        """For each pair of stacks and a table, fill the stacks from the rows at `positions`."""
        read = functools.lru_cache(2 * depth)(self._read)
        with _atomic():
            for stacks, table in pairs:
                rows, cut = table.reshape(-1, depth), (-1, pieces, depth, self._size // pieces)
                rows = rows if positions is None else rows[positions.ravel()]
                stacks = stacks.reshape(-1).view(np.uint8).reshape(cut)
                for (row, frame), number in np.ndenumerate(rows):
                    data = np.frombuffer(read(int(number)), np.uint8)
                    stacks[row, :, frame] = data.reshape(pieces, -1)

    def pack(
        self, ids: list[int], lanes: list[int], sequences: np.ndarray, interval: int
    ) -> list[bytes]:
        """A packet for each frame, as the next of `sequences[lane]`."""
        made = []
        with _atomic():
            for number, lane in zip(ids, lanes, strict=True):
                key, count, total = sequences[lane].tolist()
                packet, spent = self._encode(*self._stored(number), key, (count, total), interval)
                sequences[lane] = (number if packet[0] & KEY else key, *spent)
                made.append(packet)
        return made

    def keep_only(self, tables: list[np.ndarray]) -> None:
        """Count the references anew, as those in `tables`, and free the other frames."""
        with _atomic():
            ids = np.concatenate([np.zeros(1, ID), *(table.ravel() for table in tables)])
            used, times = np.unique(ids, return_counts=True)
            counts = dict(zip(used[1:].tolist(), times[1:].tolist(), strict=True))
            for key in filter(None, [self._frame(number).key for number in counts]):
                counts[key] = counts.get(key, 0) + 1
            for number, frame in enumerate(self._frames):
                if frame is not None:
                    frame.references = counts.get(number, 0)
                    if not frame.references:
                        self._remove(number)

    def dump(self) -> tuple[bytes, bytes]:
        """From id 1 on: each packet's length and keyframe, as uint32; and the packets."""
        with _atomic():
            frames = [frame or _StoredFrame(b"") for frame in self._frames[1:]]
        index = np.array([(len(frame.packet), frame.key) for frame in frames], "<u4")
        return index.tobytes(), b"".join(frame.packet for frame in frames)

    def load(self, index: bytes, data: bytes) -> None:
        """Fill an empty heap with what `dump` gave. Call `keep_only` next."""
        start, frames = 0, list[_StoredFrame | None]([None])
        for length, key in np.frombuffer(index, "<u4", len(index) // 8 * 2).reshape(-1, 2).tolist():
            frames.append(_StoredFrame(data[start : start + length], key) if length else None)
            start += length
        if start != len(data):
            raise DamagedVideoError(_DAMAGED)
        for frame in filter(None, frames):
            keyframe = frame if not frame.key else frames[frame.key % len(frames)]
            table, is_key = frame.packet[0] & TABLE, bool(frame.packet[0] & KEY)
            sound = keyframe is not None and keyframe.packet[0] & (KEY | TABLE) == KEY | table
            if not sound or frame.key >= len(frames) or is_key == bool(frame.key):
                raise DamagedVideoError(_DAMAGED)
            if table > len(self._tables):
                raise DamagedVideoError(_DAMAGED)
        self._frames = frames
        self._free = [number for number, frame in enumerate(frames) if number and frame is None]

    def checksum(self, number: int) -> int:
        """Equal for equal frames, also once one of them has been freed."""
        return self._frame(number).checksum

    def nbytes(self) -> int:
        return sum(len(frame.packet) + _BYTES_PER_FRAME for frame in filter(None, self._frames))

    def frame_count(self) -> int:
        return len(self._frames) - 1 - len(self._free)
