"""The bytes of a frame cache, which any number of processes read and fill at once.

A file of data is cut into *segments*, and a small table has a row for each. Frames fill a segment
from its front, and their records from its back. Each process keeps its own dict of the records.

Every read is compared with a checksum that is seeded by the frame's identity, and that alone makes
it right. A killed writer, a power failure, a lost lock or an eviction under a reader costs only a
miss. The data is never mapped, so a full disk or a shortened file can't raise `SIGBUS`.

Training comes back to every frame equally often, so a full cache keeps what it has. It gives up a
segment only if no process has had a hit in it since the caller's `horizon`.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from lazyclip._runtime.process import per_process
from lazyclip._runtime.sharing import OpenFile

if sys.platform != "win32":
    import fcntl

# `front` is the count of bytes that frames take, and `used` the time of a recent hit.
_SEGMENT = np.dtype(
    [(name, "<i8") for name in ("start", "size", "generation", "front", "count", "used")]
)
_RECORD = np.dtype(
    [("key", "<u8"), ("checksum", "<u8"), ("offset", "<i8"), ("size", "<u4"), ("frame", "<i4")]
)
_SEGMENT_BYTES, _MOST_SEGMENTS = 64 << 20, 1024
_MOST_BUFFERS = 1024  # That one `pwritev` takes.
_SECOND, _HOUR = 10**9, 3600 * 10**9
_LOCK_WAIT_SECONDS = 2.0
# xxhash lets go of the GIL for longer pieces. See `_pread` for why it must not.
_HASHED_AT_ONCE = 60 << 10

# Threads that read wait only for the second, and so never for frames to be written.
_one_writer, _one_learner = per_process(threading.Lock), per_process(threading.Lock)


class Blob(NamedTuple):
    key: int
    seed: int
    frame: int
    data: memoryview


@functools.cache
def _pread() -> Any:
    """Unlike `os.preadv`, it keeps the GIL, which takes 5 ms to get back from a busy thread."""
    pread = ctypes.PyDLL(None).pread
    pread.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64]
    return pread


def _checksum(data: memoryview, seed: int) -> int:
    for start in range(0, len(data), _HASHED_AT_ONCE):
        seed = xxh3_64_intdigest(data[start : start + _HASHED_AT_ONCE], seed)
    return seed


def _write(file: OpenFile, buffers: Sequence[Any], offset: int) -> None:
    if os.pwritev(file.descriptor, buffers, offset) != sum(map(len, buffers)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class FrameFile:
    """Both files together stay within `capacity` bytes."""

    def __init__(self, table: OpenFile, data: OpenFile, capacity: int) -> None:
        self.table, self._data, self.capacity = table, data, capacity
        self._segment_bytes = max(_SEGMENT_BYTES, capacity // _MOST_SEGMENTS)
        self._segments = np.zeros(0, _SEGMENT)
        self._places: dict[int, int] = {}  # From a key to `offset << 64 | checksum`.
        self._marked: dict[int, int] = {}  # When this process last noted a hit in each segment.
        self._patient = True

    def _read_table(self) -> np.ndarray:
        """The rows up to the first that makes no sense, or that lies past the capacity."""
        data = os.pread(self.table.descriptor, 2 * _MOST_SEGMENTS * _SEGMENT.itemsize, 0)
        rows = np.frombuffer(data, _SEGMENT, len(data) // _SEGMENT.itemsize).copy()
        sizes, fronts, counts = rows["size"], rows["front"], rows["count"]
        stops = sizes.cumsum()
        sound = (sizes > 0) & (sizes <= self.capacity) & (rows["start"] == stops - sizes)
        sound &= stops + _SEGMENT.itemsize * np.arange(1, len(rows) + 1) <= self.capacity
        sound &= (fronts >= 0) & (fronts <= sizes) & (counts >= 0)
        sound &= counts <= (sizes - fronts) // _RECORD.itemsize
        return rows[np.logical_and.accumulate(sound)]

    def _records(self, segment: Any, skipped: int = 0) -> np.ndarray:
        start, stop, count = segment["start"], segment["start"] + segment["size"], segment["count"]
        nbytes = (count - skipped) * _RECORD.itemsize
        data = os.pread(self._data.descriptor, nbytes, stop - count * _RECORD.itemsize)
        records = np.frombuffer(data, _RECORD, len(data) // _RECORD.itemsize)[::-1]
        inside = (records["offset"] >= start) & (records["offset"] <= stop - records["size"])
        return records[inside & (records["size"] > 0)]

    def _catch_up(self) -> None:
        """Learn what all processes have added and evicted."""
        with _one_learner():
            old, new = self._segments, self._read_table()
            both = min(len(old), len(new))
            kept = old["generation"][:both] == new["generation"][:both]
            known = np.zeros(len(new), np.int64)
            known[:both] = np.where(kept, old["count"][:both], 0)
            if kept.sum() < len(old):
                self._forget(old["start"], np.append(kept, np.zeros(len(old) - both, bool)))
            for number in np.flatnonzero(new["count"] > known):
                for key, checksum, offset, *_ in self._records(new[number], known[number]).tolist():
                    self._places[key] = offset << 64 | checksum
            self._segments = new

    def _forget(self, starts: np.ndarray, kept: np.ndarray) -> None:
        offsets = [place >> 64 for place in self._places.values()]
        stays = kept[starts.searchsorted(offsets, "right") - 1].tolist()
        pairs = zip(self._places.items(), stays, strict=True)
        self._places = dict(entry for entry, is_kept in pairs if is_kept)

    def read(self, keys: list[int], seeds: list[int], rows: list[int], out: np.ndarray) -> Any:
        """Fill `rows` of a contiguous array. Returns a mask of the keys that were found whole."""
        places = list(map(self._places.get, keys))
        if None in places:
            self._catch_up()
            places = list(map(self._places.get, keys))
        pread, descriptor = _pread(), self._data.descriptor
        view, address, size = out.data.cast("B"), out.ctypes.data, out[0].nbytes
        found = np.full(len(keys), -1)
        for at, (place, seed, row) in enumerate(zip(places, seeds, rows, strict=True)):
            if place is not None:
                offset, checksum = divmod(place, 1 << 64)
                target = view[row * size : (row + 1) * size]
                pread(descriptor, address + row * size, len(target), offset)
                if _checksum(target, seed) == checksum:
                    found[at] = offset
        self._note_hits(found[found >= 0])
        return found >= 0

    def _note_hits(self, offsets: np.ndarray) -> None:
        now = time.time_ns()
        for number in set((self._segments["start"].searchsorted(offsets, "right") - 1).tolist()):
            if number >= 0 and now - self._marked.get(number, 0) > _SECOND:
                self._marked[number] = now
                offset = (number + 1) * _SEGMENT.itemsize - 8
                with suppress(OSError):
                    os.pwrite(self.table.descriptor, now.to_bytes(8, "little"), offset)

    def note_hits_anew(self) -> None:
        """Have the next hit in each segment written down, however recent the last one is."""
        self._marked = {}

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Yields false if the holder seems stopped. `flock` would not tell workers apart."""
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS * self._patient
        while True:
            try:
                fcntl.lockf(self.table.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                if time.monotonic() < deadline:
                    time.sleep(0.001)
                    continue
                self._patient = False
                yield False
                return
            except OSError:
                pass  # Without locks, writers may spoil some of each other's frames.
            break
        self._patient = True
        try:
            yield True
        finally:
            with suppress(OSError):
                fcntl.lockf(self.table.descriptor, fcntl.LOCK_UN)

    def shrink(self) -> None:
        """Free what an earlier run with a larger capacity left."""
        with _one_writer(), self._locked() as mine:
            rows = self._read_table()
            for file, size in (self.table, rows.nbytes), (self._data, int(rows["size"].sum())):
                if mine and os.fstat(file.descriptor).st_size > size:
                    os.ftruncate(file.descriptor, size)

    def _room_for(self, nbytes: int, horizon: int) -> tuple[int, Any] | None:
        """The number and the row of a segment with room: an old one, a new one or a stale one."""
        rows, now = self._segments, time.time_ns()
        nbytes += _RECORD.itemsize
        free = rows["size"] - rows["front"] - rows["count"] * _RECORD.itemsize
        if (free >= nbytes).any():
            number = int((free >= nbytes).argmax())
            return number, rows[number].copy()
        number, start = len(rows), int(rows["size"].sum())
        left = self.capacity - start - (len(rows) + 1) * _SEGMENT.itemsize
        size = min(max(self._segment_bytes, nbytes), left)
        if size < nbytes or number == 2 * _MOST_SEGMENTS:
            stale = (rows["used"] < horizon) | (rows["used"] > now + _HOUR)
            candidates = np.flatnonzero(stale & (rows["size"] >= nbytes))
            if not len(candidates):
                return None
            number = int(candidates[rows["used"][candidates].argmin()])
            start, size = rows["start"][number], rows["size"][number]
        return number, np.array([(start, size, secrets.randbits(63), 0, 0, now)], _SEGMENT)[0]

    def write(self, blobs: list[Blob], horizon: int) -> None:
        """Keep as many as there is room for. A write that fails raises its `OSError`."""
        with _one_writer():
            self._catch_up()
            smallest = min(len(blob.data) for blob in blobs)
            listed = any(blob.key in self._places for blob in blobs)
            if not (listed or self._room_for(smallest, horizon)):
                return
            with self._locked() as mine:
                if mine:
                    self._write_locked(blobs, horizon)

    def _write_locked(self, blobs: list[Blob], horizon: int) -> None:
        self._catch_up()
        waiting: deque[tuple[Blob, int]] = deque()
        for blob in blobs:
            checksum = _checksum(blob.data, blob.seed)
            offset, listed = divmod(self._places.get(blob.key, 0), 1 << 64)
            if listed == checksum:  # It was damaged, or another process has only just added it.
                _write(self._data, [blob.data], offset)
            else:
                waiting.append((blob, checksum))
        while waiting:
            room = self._room_for(len(waiting[0][0].data), horizon)
            if room is None:
                waiting.popleft()
            else:
                self._append(*room, waiting)
                self._catch_up()

    def _append(self, number: int, segment: Any, waiting: deque[tuple[Blob, int]]) -> None:
        """Move blobs from `waiting` to the segment, until it is full."""
        first = front = int(segment["start"] + segment["front"])
        back = int(segment["start"] + segment["size"] - segment["count"] * _RECORD.itemsize)
        buffers: list[memoryview] = []
        records = []
        while waiting and len(buffers) < _MOST_BUFFERS:
            blob, checksum = waiting[0]
            if front + len(blob.data) > back - _RECORD.itemsize:
                break
            waiting.popleft()
            buffers.append(blob.data)
            records.append((blob.key, checksum, front, len(blob.data), blob.frame))
            front, back = front + len(blob.data), back - _RECORD.itemsize
        segment["front"] += front - first
        segment["count"] += len(records)
        _write(self._data, buffers, first)
        _write(self._data, [np.array(records[::-1], _RECORD).tobytes()], back)
        _write(self.table, [segment.tobytes()], number * _SEGMENT.itemsize)

    def lists(self, key: int) -> bool:
        return key in self._places

    def nbytes(self) -> int:
        return int(self._read_table()["front"].sum())

    def records(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, _RECORD), *map(self._records, self._read_table())])
