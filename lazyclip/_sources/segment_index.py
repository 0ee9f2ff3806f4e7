"""The file beside each segment that says where its packets are. It only ever grows.

    magic (8) | version (4) | length of the JSON (4) | its crc32 (4) | JSON | entries

An entry is 20 bytes, little-endian: `offset << 8 | flags` (8), size (4), the packet's crc32 (4)
and a check on the entry itself (4). The index ends at the first entry that fails its check.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from lazyclip._codec.base import Codec, Picture
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources.track import INDEX, VERSION, VIDEO
from lazyclip.errors import DamagedVideoError

KEYFRAME, EPISODE_START = 1, 2
ENTRY = np.dtype([("place", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("check", "<u4")])

# The fields of `Codec` that the JSON holds as they are.
_PLAIN = ("width", "height", "pixel_format", "color_range")
_MAGIC = b"lazyclip"
_HEAD = struct.Struct("<8sIII")
_WEIGHTS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)


class Unwritten(DamagedVideoError):
    """The index is empty, as it is for a moment when a segment begins."""


def signature(path: str) -> bytes:
    """Both files of a segment hold this, so that a copy or a stranger can be told from them."""
    return hashlib.blake2b(os.path.basename(path).encode(), digest_size=16).digest()


def is_ours(path: str) -> bool:
    """Whether the segment's files are the ones that a recorder wrote under this name."""
    mark = signature(path)
    for name, expected in ((path + INDEX, mark.hex().encode()), (path + VIDEO, mark)):
        if os.path.islink(name):
            return False
        try:
            with open(name, "rb") as file:
                head = file.read(512)
        except FileNotFoundError:
            head = b""
        except OSError:
            return False
        # A crash can leave an index whose video was never begun, or was deleted already.
        if expected not in head and (head or name.endswith(INDEX)):
            return False
    return True


def pack_header(path: str, codec: Codec, picture: Picture) -> bytes:
    fields = {
        "signature": signature(path).hex(),
        "codec": codec.name,
        **{name: getattr(codec, name) for name in _PLAIN},
        "extradata": codec.extradata.hex(),
        "channels": picture.channels,
        "dtype": picture.dtype,
    }
    text = json.dumps(fields).encode()
    return _HEAD.pack(_MAGIC, VERSION, len(text), zlib.crc32(text)) + text


def _checks(entries: np.ndarray, first: int) -> np.ndarray:
    words = entries.view("<u4").reshape(-1, 5)[:, :4]
    return words @ _WEIGHTS + np.arange(first + 1, first + 1 + len(entries), dtype=np.uint32)


def pack_entries(
    first: int, offsets: Sequence[int], packets: Sequence[bytes], flags: Sequence[int]
) -> bytes:
    """Entries for a segment's frames from number `first` on."""
    rows = zip(offsets, packets, flags, strict=True)
    entries = np.array([(at << 8 | flag, len(p), zlib.crc32(p), 0) for at, p, flag in rows], ENTRY)
    entries["check"] = _checks(entries, first)
    return entries.tobytes()


def parse(data: bytes, path: str) -> tuple[Codec, Picture, np.ndarray]:
    if not data:
        raise Unwritten(f"{path}{INDEX} is empty, as after an unfinished copy. Restore the file.")
    magic, version, length, crc = _HEAD.unpack_from(data.ljust(_HEAD.size, b"\0"))
    text = data[_HEAD.size : _HEAD.size + length]
    if magic == _MAGIC:
        refuse_newer(path + INDEX, version, VERSION)
    whole = magic == _MAGIC and length and zlib.crc32(text) == crc
    fields = json.loads(text) if whole else {}
    if fields.get("signature") != signature(path).hex():
        raise DamagedVideoError(
            f"{path}{INDEX} is damaged, or is not this segment's index. Restore the file."
        )
    start = _HEAD.size + length
    entries = np.frombuffer(data, ENTRY, (len(data) - start) // ENTRY.itemsize, start)
    failed = np.flatnonzero(entries["check"] != _checks(entries, 0))
    plain = {name: fields[name] for name in _PLAIN}
    codec = Codec(fields["codec"], extradata=bytes.fromhex(fields["extradata"]), **plain)
    picture = Picture(codec.height, codec.width, fields["channels"], fields["dtype"])
    return codec, picture, entries[: failed[0]] if len(failed) else entries
