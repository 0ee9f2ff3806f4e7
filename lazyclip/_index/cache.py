"""Indexes in the cache folder."""

from __future__ import annotations

import hashlib
from fractions import Fraction

from lazyclip._codec.base import Codec, Picture, Preamble
from lazyclip._index import arrays
from lazyclip._index.index import Index
from lazyclip._runtime import cache_folder

# Raise this whenever a scan would give another index. Older entries are then ignored.
_FOLDER = "index-4"
_PLAIN_FIELDS = ("stream", "container", "rate", "truncated", "verified", "reusable", "ruled_out")

Key = tuple[object, ...]


def _name(key: Key, verified: bool) -> str:
    digest = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
    return f"{_FOLDER}/{digest}{'' if verified else '.tables'}"


def to_bytes(index: Index) -> bytes:
    header = {name: getattr(index, name) for name in _PLAIN_FIELDS} | {
        "codec": index.codec._asdict() | {"extradata": index.codec.extradata.hex()},
        "picture": index.picture,
        "time_base": str(index.time_base),
        "digest": index.digest.hex(),
        "preambles": {at: [part.hex() for part in parts] for at, parts in index.preambles.items()},
    }
    return arrays.to_bytes(header, index.arrays)


def from_bytes(data: bytes | memoryview, *, checked: bool = False) -> Index | None:
    """An index that views `data`, or None if that is not exactly what `to_bytes` wrote."""
    try:
        header, fields = arrays.from_bytes(data, checked=checked)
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
            **{name: header[name] for name in _PLAIN_FIELDS} | fields,
        )
    except (ValueError, KeyError, TypeError):
        return None


def load(key: Key) -> Index | None:
    found = arrays.load(_name(key, True), from_bytes)
    return found or arrays.load(_name(key, False), from_bytes)


def store(index: Index, key: Key, alias: Key | None) -> None:
    second = None if alias is None else _name(alias, index.verified)
    cache_folder.store(_name(key, index.verified), to_bytes(index), second)
