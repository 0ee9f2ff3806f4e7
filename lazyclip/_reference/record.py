"""The fixed-width record in which a reference holds its address.

The record is a stored format. Version 1, little-endian:

    crc32 of the rest | version | kind | flags | dtype | device type | device index |
    stream | fingerprint | digest | length of extra | length of path | extra | path | zeros

Version 2, for recordings, keeps its last 32 bytes for `seal`. The crc32 takes them as zeros.
"""

from __future__ import annotations

import functools
import os
import struct
import zlib
from typing import NamedTuple

import numpy as np
import torch

from lazyclip._io import paths
from lazyclip._sources.address import RECORDING, Address
from lazyclip.errors import UsageError

RECORD_BYTES = 264
ADDRESS_BYTES = RECORD_BYTES - 32  # Of a sealed record.
PLAIN, SEALED = 1, 2
VERSION_AT, KIND_AT = 4, 5

_HEAD = struct.Struct("<BBBBBbh8s8sBB")
_ROOM = RECORD_BYTES - 4 - _HEAD.size
_AUTO_DECODE, _DEFLATED, _DIGESTED = 1, 2, 4

# Records hold positions in these two tables: only ever append to them.
_DTYPES = (
    *(None, torch.uint8, torch.uint16, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
)
_DEVICES = (None, "cpu", "cuda", "mps", "xpu", "meta")

ALTERED = (
    "A reference's bytes were altered, by arithmetic or a lossy cast on the tensordict that holds "
    "it, or by a write to its row that was cut short. Decode first, or exclude the reference from "
    "that operation; or write that row again."
)


class Defaults(NamedTuple):
    """How a reference decodes when the caller does not say."""

    auto_decode: bool = False
    device: torch.device | None = None
    dtype: torch.dtype | None = None


def _fit(path: bytes, room: int) -> tuple[bytes, int]:
    if len(path) <= room:
        return path, 0
    deflater = zlib.compressobj(9, wbits=-15)
    deflated = deflater.compress(path) + deflater.flush()
    if len(deflated) <= room:
        return deflated, _DEFLATED
    return paths.shorten(path) + path[paths.DIGEST_BYTES - room :], _DIGESTED


def pack(address: Address, defaults: Defaults) -> bytes:
    device = defaults.device
    device_type = device.type if device else None
    if defaults.dtype not in _DTYPES or device_type not in _DEVICES:
        raise UsageError(
            f"{address.path}: a reference can't hold dtype={defaults.dtype!r} with "
            f"device={device}. Pass them to decode() or to the transform."
        )
    sealed = address.kind == RECORDING
    room = _ROOM - sealed * (RECORD_BYTES - ADDRESS_BYTES)
    path, flags = _fit(os.fsencode(address.path), room - len(address.extra))
    head = _HEAD.pack(
        SEALED if sealed else PLAIN,
        address.kind,
        flags | (_AUTO_DECODE if defaults.auto_decode else 0),
        _DTYPES.index(defaults.dtype),
        _DEVICES.index(device_type),
        -1 if device is None or device.index is None else device.index,
        -1 if address.stream is None else address.stream,
        address.fingerprint,
        address.digest,
        len(address.extra),
        len(path),
    )
    body = (head + address.extra + path).ljust(RECORD_BYTES - 4, b"\0")
    return struct.pack("<I", zlib.crc32(body)) + body


def without_numbers(records: np.ndarray) -> np.ndarray:
    """`records`, or a copy, as `pack` made them: equal for all frames of one address."""
    # Every batch comes by here, and a search of bytes is quicker than any NumPy call.
    versions = records[:, VERSION_AT].tobytes() if records.shape[1] == RECORD_BYTES else b""
    if SEALED not in versions:
        return records
    sealed = records[:, VERSION_AT] == SEALED if PLAIN in versions else slice(None)
    records = records.copy()
    records[sealed, ADDRESS_BYTES:] = 0
    return records


def wants_auto_decode(record: torch.Tensor) -> bool:
    """Read the one flag from a record, without validating it."""
    return bool(int(record[6]) & _AUTO_DECODE)


@functools.lru_cache(maxsize=1 << 15)
def unpack(record: bytes) -> tuple[Address, Defaults]:
    if not any(record):
        raise UsageError(
            "A reference is all zeros, so it points at no video. It is padding, or a row of "
            "the storage that was never written. Leave such rows out before decoding."
        )
    if len(record) != RECORD_BYTES or record[:4] != struct.pack("<I", zlib.crc32(record[4:])):
        raise UsageError(ALTERED)
    version, kind, flags, dtype, device, ordinal, stream, fingerprint, digest, extras, length = (
        _HEAD.unpack_from(record, 4)
    )
    if version not in (PLAIN, SEALED) or dtype >= len(_DTYPES) or device >= len(_DEVICES):
        raise UsageError(
            f"A reference (format {version}) was written by a newer lazyclip. Upgrade lazyclip."
        )
    tail = record[-_ROOM:]
    path = tail[extras : extras + length]
    if flags & _DEFLATED:
        try:
            path = zlib.decompress(path, wbits=-15)
        except zlib.error:
            path = b""
    elif flags & _DIGESTED:
        path = paths.lengthen(path[: paths.DIGEST_BYTES], path[paths.DIGEST_BYTES :])
    if not path or b"\0" in path:
        raise UsageError("A reference holds no valid path. Build it again from its video.")
    named = _DEVICES[device]
    where = torch.device(named + f":{ordinal}" * (ordinal >= 0)) if named else None
    stream = None if stream < 0 else stream
    address = Address(os.fsdecode(path), stream, fingerprint, digest, kind, tail[:extras])
    return address, Defaults(bool(flags & _AUTO_DECODE), where, _DTYPES[dtype])
