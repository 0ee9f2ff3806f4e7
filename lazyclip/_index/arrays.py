"""Arrays on disk: a checksum, a JSON header, then aligned raw arrays. Nothing is unpickled."""

from __future__ import annotations

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from lazyclip._index.index import MAPPED_BYTES
from lazyclip._runtime import cache_folder
from lazyclip._runtime.settings import cache_root

T = TypeVar("T")

_ALIGNMENT = 8


def to_bytes(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    listed = [(name, array.dtype.str, *array.shape) for name, array in arrays.items()]
    text = json.dumps(header | {"arrays": listed}).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    parts: list[Any] = [struct.pack("<I", len(text)), text]
    for array in arrays.values():
        parts += [np.ascontiguousarray(array), b" " * (-array.nbytes % _ALIGNMENT)]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([struct.pack("<I", checksum), *parts])


def from_bytes(
    data: bytes | memoryview, *, checked: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header, and arrays that view `data`. A `ValueError` unless `to_bytes` wrote just that."""
    checksum, length = np.frombuffer(data, "<u4", 2).tolist()
    if not checked and checksum != zlib.crc32(memoryview(data)[4:]):
        raise ValueError("the checksum differs")
    header = json.loads(bytes(data[8 : 8 + length]))
    position, arrays = 8 + length, {}
    for name, dtype, *shape in header.pop("arrays"):
        arrays[name] = array = np.frombuffer(data, dtype, math.prod(shape), position).reshape(shape)
        position += array.nbytes + -array.nbytes % _ALIGNMENT
    return header, arrays


def load(name: str, parse: Callable[..., T | None]) -> T | None:
    """What `parse(data, checked=...)` makes of a file in the cache folder, mapped if large."""
    try:
        with open(cache_root() / name, "rb", 0) as file:
            info = os.fstat(file.fileno())
            large = info.st_size >= MAPPED_BYTES
            pages = cache_folder.map_file(file.fileno(), info.st_size) if large else None
            if pages is None:
                return parse(file.read())
            # The checksum reads all of the file. So note which state of it passed, for any process.
            state = f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}".encode()
            checked = cache_folder.load(f"{name}.checked") == state
            found = parse(pages, checked=checked)
            if found is not None and not checked:
                with suppress(OSError):
                    os.fsync(file.fileno())  # Or after a crash the note could outlive the bytes.
                    cache_folder.store(f"{name}.checked", state)
            return found
    except OSError:
        return None
