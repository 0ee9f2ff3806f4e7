"""Indexes on disk: a checksum, a JSON header, then aligned raw arrays. Nothing is unpickled."""

from __future__ import annotations

import hashlib
import json
import os
import struct
import zlib
from contextlib import suppress
from fractions import Fraction

import numpy as np

from lazyclip._codec.base import Codec, Picture, Preamble
from lazyclip._index.index import MAPPED_BYTES, Index
from lazyclip._runtime import cache_folder
from lazyclip._runtime.settings import cache_root

# Raise this whenever a scan would give another index. Older entries are then ignored.
_FOLDER = "index-3"
_PLAIN_FIELDS = ("stream", "container", "rate", "truncated", "verified", "reusable", "ruled_out")
_ALIGNMENT = 8

Key = tuple[object, ...]


def _name(key: Key, verified: bool) -> str:
    digest = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
    return f"{_FOLDER}/{digest}{'' if verified else '.tables'}"


def to_bytes(index: Index) -> bytes:
    arrays = index.arrays
    header = {name: getattr(index, name) for name in _PLAIN_FIELDS} | {
        "codec": index.codec._asdict() | {"extradata": index.codec.extradata.hex()},
        "picture": index.picture,
        "time_base": str(index.time_base),
        "digest": index.digest.hex(),
        "preambles": {at: [part.hex() for part in parts] for at, parts in index.preambles.items()},
        "arrays": [(name, array.dtype.str, len(array)) for name, array in arrays.items()],
    }
    parts = [json.dumps(header).encode(), *(array.tobytes() for array in arrays.values())]
    parts = [part + b" " * (-len(part) % _ALIGNMENT) for part in parts]
    body = b"".join([struct.pack("<I", len(parts[0])), *parts])
    return struct.pack("<I", zlib.crc32(body)) + body


def from_bytes(data: bytes | memoryview, *, checked: bool = False) -> Index | None:
    """An index that views `data`, or None if that is not exactly what `to_bytes` wrote."""
    try:
        checksum, length = struct.unpack_from("<II", data)
        if not checked and checksum != zlib.crc32(memoryview(data)[4:]):
            return None
        header = json.loads(bytes(data[8 : 8 + length]))
        position, fields = 8 + length, {name: header[name] for name in _PLAIN_FIELDS}
        for name, dtype, count in header["arrays"]:
            fields[name] = array = np.frombuffer(data, dtype, count, position)
            position += array.nbytes + -array.nbytes % _ALIGNMENT
        codec = header["codec"]
        return Index(
            Codec(**codec | {"extradata": bytes.fromhex(codec["extradata"])}),
            Picture(*header["picture"]),
            Fraction(header["time_base"]),
            digest=bytes.fromhex(header["digest"]),
            mapped=isinstance(data, memoryview),
            preambles={
                int(at): Preamble(*map(bytes.fromhex, parts))
                for at, parts in header["preambles"].items()
            },
            **fields,
        )
    except (struct.error, ValueError, KeyError, TypeError):
        return None


def _load(name: str) -> Index | None:
    try:
        with open(cache_root() / name, "rb", 0) as file:
            info = os.fstat(file.fileno())
            large = info.st_size >= MAPPED_BYTES
            pages = cache_folder.map_file(file.fileno(), info.st_size) if large else None
            if pages is None:
                return from_bytes(file.read())
            # The checksum reads all of the file. So note which state of it passed, for any process.
            state = f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}".encode()
            checked = cache_folder.load(f"{name}.checked") == state
            index = from_bytes(pages, checked=checked)
            if index is not None and not checked:
                with suppress(OSError):
                    os.fsync(file.fileno())  # Or after a crash the note could outlive the bytes.
                    cache_folder.store(f"{name}.checked", state)
            return index
    except OSError:
        return None


def load(key: Key) -> Index | None:
    return _load(_name(key, True)) or _load(_name(key, False))


def store(index: Index, key: Key, alias: Key | None) -> None:
    second = None if alias is None else _name(alias, index.verified)
    cache_folder.store(_name(key, index.verified), to_bytes(index), second)
