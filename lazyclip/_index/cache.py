"""Indexes on disk: a checksum, a JSON header, then raw arrays. Nothing is unpickled."""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from fractions import Fraction

import numpy as np

from lazyclip._codec.base import Codec, Picture, Preamble
from lazyclip._index.index import Index
from lazyclip._runtime import cache_folder

# Raise this whenever a scan would give another index. Older entries are then ignored.
_FOLDER = "index-2"
_PLAIN_FIELDS = ("stream", "container", "rate", "truncated", "verified", "reusable")

Key = tuple[object, ...]


def _name(key: Key) -> str:
    return f"{_FOLDER}/{hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()}"


def to_bytes(index: Index) -> bytes:
    arrays = index.arrays
    header = {name: getattr(index, name) for name in _PLAIN_FIELDS} | {
        "codec": index.codec._asdict() | {"extradata": index.codec.extradata.hex()},
        "picture": index.picture,
        "time_base": str(index.time_base),
        "preambles": {at: [part.hex() for part in parts] for at, parts in index.preambles.items()},
        "arrays": [(name, array.dtype.str, len(array)) for name, array in arrays.items()],
    }
    text = json.dumps(header).encode()
    body = b"".join([struct.pack("<I", len(text)), text, *(a.tobytes() for a in arrays.values())])
    return struct.pack("<I", zlib.crc32(body)) + body


def from_bytes(data: bytes) -> Index | None:
    """The index, or None if the bytes are not exactly what `to_bytes` wrote."""
    try:
        checksum, length = struct.unpack_from("<II", data)
        if checksum != zlib.crc32(memoryview(data)[4:]):
            return None
        header = json.loads(data[8 : 8 + length])
        position, fields = 8 + length, {name: header[name] for name in _PLAIN_FIELDS}
        for name, dtype, count in header["arrays"]:
            fields[name] = np.frombuffer(data, dtype, count, position).copy()
            position += fields[name].nbytes
        codec = header["codec"]
        return Index(
            Codec(**codec | {"extradata": bytes.fromhex(codec["extradata"])}),
            Picture(*header["picture"]),
            Fraction(header["time_base"]),
            preambles={
                int(at): Preamble(*map(bytes.fromhex, parts))
                for at, parts in header["preambles"].items()
            },
            **fields,
        )
    except (struct.error, ValueError, KeyError, TypeError):
        return None


def load(key: Key) -> Index | None:
    data = cache_folder.load(_name(key))
    return from_bytes(data) if data else None


def store(index: Index, key: Key, alias: Key | None) -> None:
    cache_folder.store(_name(key), to_bytes(index), None if alias is None else _name(alias))
