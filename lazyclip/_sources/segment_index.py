"""The file beside each segment that says where its packets are. It only ever grows.

    magic (8) | version (4) | length of the JSON (4) | its crc32 (4) | JSON | entries

An entry is 20 bytes, little-endian: `offset << 8 | flags` (8), size (4), the packet's crc32 (4)
and a check on the entry itself (4). The index ends at the first entry that fails its check.

The flags are `lane << 2 | begins an episode << 1 | keyframe`. Lanes came with version 3.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import re
import struct
import zlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lazyclip._codec import delta
from lazyclip._codec.base import Codec, Picture
from lazyclip._index.index import KEY, Index, Ints, digest_of
from lazyclip._io.locate import open_source
from lazyclip._io.source import ByteSource
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources.track import INDEX, MOST_LANES, VIDEO
from lazyclip.errors import DamagedVideoError, VideoNotFoundError

# Version 1 is still written for video. Versions 2 and 3 are for the delta codec's formats.
_VERSION = 3
# Matroska's name for the delta codec. Like the signature, it lies in a file's first bytes.
DELTA_ID, _HEAD_BYTES = b"V_LAZYCLIP/DELTA", 512
_FRAME_DURATION = re.compile(rb"\x23\xe3\x83[\x81-\x88](.{1,8})\x86\x90" + DELTA_ID, re.DOTALL)

KEYFRAME, EPISODE_START, LANE_SHIFT = 1, 2, 2
ENTRY = np.dtype([("place", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("check", "<u4")])

# The fields of `Codec` that the JSON holds as they are.
_PLAIN = ("width", "height", "pixel_format", "color_range")
_MAGIC = b"lazyclip"
_HEAD = struct.Struct("<8sIII")
_ENTRY = struct.Struct("<QIII")
_WEIGHTS = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)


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
                head = file.read(_HEAD_BYTES)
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
    version = 1 if codec.name != delta.NAME else 3 if codec.extradata == delta.FORMAT_3 else 2
    return _HEAD.pack(_MAGIC, version, len(text), zlib.crc32(text)) + text


def _checks(entries: np.ndarray) -> np.ndarray:
    words = entries.view("<u4").reshape(-1, 5)[:, :4]
    return words @ np.array(_WEIGHTS, np.uint32) + np.arange(1, len(entries) + 1, dtype=np.uint32)


def pack_entries(
    first: int, offsets: Sequence[int], packets: Sequence[bytes], flags: Sequence[int]
) -> bytes:
    """Entries for a segment's frames from number `first` on."""
    a, b, c, d = _WEIGHTS
    entries = []
    for number, (at, packet, flag) in enumerate(zip(offsets, packets, flags, strict=True), first):
        place, size, crc = at << 8 | flag, len(packet), zlib.crc32(packet)
        check = place * a + (place >> 32) * b + size * c + crc * d + number + 1
        entries.append(_ENTRY.pack(place, size, crc, check & 0xFFFFFFFF))
    return b"".join(entries)


def parse(data: bytes, path: str) -> tuple[Codec, Picture, np.ndarray]:
    if not data:
        raise Unwritten(f"{path}{INDEX} is empty, as after an unfinished copy. Restore the file.")
    magic, version, length, crc = _HEAD.unpack_from(data.ljust(_HEAD.size, b"\0"))
    text = data[_HEAD.size : _HEAD.size + length]
    if magic == _MAGIC:
        refuse_newer(path + INDEX, version, _VERSION)
    whole = magic == _MAGIC and length and zlib.crc32(text) == crc
    fields = json.loads(text) if whole else {}
    if fields.get("signature") != signature(path).hex():
        raise DamagedVideoError(
            f"{path}{INDEX} is damaged, or is not this segment's index. Restore the file."
        )
    start = _HEAD.size + length
    entries = np.frombuffer(data, ENTRY, (len(data) - start) // ENTRY.itemsize, start)
    failed = np.flatnonzero(entries["check"] != _checks(entries))
    plain = {name: fields[name] for name in _PLAIN}
    codec = Codec(fields["codec"], extradata=bytes.fromhex(fields["extradata"]), **plain)
    picture = Picture(codec.height, codec.width, fields["channels"], fields["dtype"])
    return codec, picture, entries[: failed[0]] if len(failed) else entries


@functools.lru_cache(maxsize=8)
def _counting(below: int) -> Ints:
    return np.arange(below)


def count_entries(path: str) -> int:
    """By the size of a local index, without checking them. 0 if it can't be read."""
    try:
        with open(path + INDEX, "rb", buffering=0) as file:
            _, _, length, _ = _HEAD.unpack(file.read(_HEAD.size))
            return max(file.seek(0, os.SEEK_END) - _HEAD.size - length, 0) // ENTRY.itemsize
    except (OSError, struct.error):
        return 0


def by_lane(entries: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The entries lane after lane, and where among them each lane starts and the last stops."""
    lanes = entries["place"].astype(np.uint8) >> LANE_SHIFT
    if not lanes.any():
        return entries, [0] + [len(entries)] * MOST_LANES
    order = lanes.argsort(kind="stable")
    return entries.take(order), lanes[order].searchsorted(np.arange(MOST_LANES + 1)).tolist()


def read(path: str) -> tuple[Codec, Picture, np.ndarray]:
    source = open_source(path + INDEX)
    return parse(source.read(0, source.stamp().size), path)


def index_of(codec: Codec, picture: Picture, entries: np.ndarray, fps: float) -> tuple[Index, Ints]:
    """An index of these entries, and the first frames of their episodes."""
    flags = entries["place"].astype(np.uint8)
    keys = np.flatnonzero(flags & KEYFRAME)
    numbers = _counting(1 << len(entries).bit_length())[: len(entries)]
    index = Index(
        codec,
        picture,
        1 / Fraction(fps),
        offsets=(entries["place"] >> 8).astype(np.int64),
        sizes=entries["size"].astype(np.uint32),
        checksums=entries["crc"].astype(np.uint32),
        flags=(flags & KEYFRAME) * np.uint8(KEY),
        ranks=numbers,
        packets=numbers,
        ticks=numbers,
        entry_packets=keys,
        entry_frames=keys,
        container="matroska",
        rate=fps,
    )
    starts = np.flatnonzero(flags & EPISODE_START)
    return index, starts


def of_delta_file(source: ByteSource) -> Index | None:
    """The index of a delta segment that is opened as a video, which FFmpeg could not scan."""
    found = source.name.endswith(VIDEO) and _FRAME_DURATION.search(source.read(0, _HEAD_BYTES))
    if not found:
        return None
    path = source.name.removesuffix(VIDEO)
    try:
        codec, picture, entries = read(path)
    except VideoNotFoundError:
        raise VideoNotFoundError(
            f"{source.name} is a delta segment, which can't be read without {path}{INDEX}. "
            "Keep the two together, under the names that they were recorded with."
        ) from None
    fps = round(1e9 / int.from_bytes(found[1], "big"), 4)
    index, _ = index_of(codec, picture, by_lane(entries)[0], fps)
    if not len(index):
        raise Unwritten(f"{path}{INDEX} lists no frame, as after a crash. Restore the file.")
    return dataclasses.replace(index, digest=digest_of(index.checksums))
