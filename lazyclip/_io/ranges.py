"""The optional disk cache of fetched bytes: one file, whose size is its bound.

A block may sit in any slot of one set, which its key picks. A set starts with its slots' keys.
Each slot carries a checksum of key and data, so processes share the file without locks: a torn
or overwritten slot is a miss.
"""

from __future__ import annotations

import hashlib
import os
import random
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from lazyclip._runtime.settings import RANGE_CACHE_BYTES, range_cache_folder

BLOCK_BYTES = 64 << 10

_KEY_BYTES = 16
_MOST_WAYS = 32
_SLOT_HEAD = struct.Struct("<II")  # The checksum, and the length of the data.
_SLOT_BYTES = _SLOT_HEAD.size + BLOCK_BYTES

_random = random.SystemRandom()  # Leaves the user's seeded generator alone.


class RangeCache:
    def __init__(self, path: Path, capacity: int) -> None:
        self._path = path
        slots = capacity // (_KEY_BYTES + _SLOT_BYTES)
        self._sets = -(-slots // _MOST_WAYS)
        self._ways = slots // self._sets
        self._set_bytes = self._ways * (_KEY_BYTES + _SLOT_BYTES)

    @classmethod
    def configured(cls) -> RangeCache | None:
        capacity = RANGE_CACHE_BYTES.value
        if capacity < _KEY_BYTES + _SLOT_BYTES:
            return None
        return cls(range_cache_folder() / "ranges-1", capacity)

    def _find(self, file: BinaryIO, name: object) -> tuple[bytes, int, list[bytes]]:
        """The block's key, where its set starts, and the keys that the set holds."""
        key = hashlib.blake2b(ascii(name).encode(), digest_size=_KEY_BYTES).digest()
        base = int.from_bytes(key[:8], "big") % self._sets * self._set_bytes
        file.seek(base)
        keys = file.read(self._ways * _KEY_BYTES).ljust(self._ways * _KEY_BYTES, b"\0")
        return key, base, [keys[at : at + _KEY_BYTES] for at in range(0, len(keys), _KEY_BYTES)]

    def _slot(self, base: int, way: int) -> int:
        return base + self._ways * _KEY_BYTES + way * _SLOT_BYTES

    def get(self, name: object) -> bytes | None:
        with suppress(OSError, ValueError, struct.error), open(self._path, "rb", 0) as file:
            key, base, keys = self._find(file, name)
            file.seek(self._slot(base, keys.index(key)))
            slot = file.read(_SLOT_BYTES)
            checksum, length = _SLOT_HEAD.unpack_from(slot)
            data = slot[_SLOT_HEAD.size : _SLOT_HEAD.size + length]
            if checksum == zlib.crc32(data, zlib.crc32(key)):
                return data
        return None

    def put(self, name: object, data: bytes) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
            with open(os.open(self._path, flags, 0o600), "r+b", 0) as file:
                if file.seek(0, os.SEEK_END) > self._sets * self._set_bytes:
                    file.truncate(self._sets * self._set_bytes)  # The bound was lowered.
                key, base, keys = self._find(file, name)
                free = [keys.index(mark) for mark in (key, bytes(_KEY_BYTES)) if mark in keys]
                # Replay samples at random, so recency would predict nothing.
                way = free[0] if free else _random.randrange(self._ways)
                file.seek(self._slot(base, way))
                file.write(_SLOT_HEAD.pack(zlib.crc32(data, zlib.crc32(key)), len(data)) + data)
                file.seek(base + way * _KEY_BYTES)
                file.write(key)
