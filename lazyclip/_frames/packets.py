"""A frame as a packet: whole, or as the words in which it differs from a keyframe.

A packet is a stored format. Its first byte is `keyframe << 7 | compressed << 6 | table`, and the
rest is its body, as one LZ4 block if it is compressed.

With table 0 a frame is its samples. With another it is a byte for each sample, which is its place
in that table. A keyframe's body is the frame. For a change, frames are padded with zeros to whole
words of 8 bytes. Its body has a bit for each word, lowest bit first and padded to whole words too,
and then the new value of each word whose bit is set. It has its keyframe's table.

So any frame takes at most two packets to decode. packets.h and heap.c do the same in C.
"""

from __future__ import annotations

import functools

import lz4.block
import numpy as np

KEY, _LZ4, TABLE = 0x80, 0x40, 0x3F
_WORD = 8


class BadPacket(Exception):
    """It does not hold a frame of the expected size."""


@functools.cache
def tables(dtype: np.dtype | str) -> np.ndarray:
    """What bytes become: over 255, times 1/255, as they are, over 255 in bfloat16 and float32."""
    dtype = np.dtype(dtype)
    if dtype.kind != "f" or dtype.itemsize > 8:
        return np.empty((0, 256), dtype)
    levels = np.arange(256, dtype=np.promote_types(dtype, np.float32))
    single = np.arange(256, dtype=np.float32) / 255
    bits = single.view(np.uint32)
    to_even = bits + np.uint32(0x7FFF) + (bits >> 16 & 1)
    rounded = (to_even & np.uint32(0xFFFF0000)).view(np.float32)
    return np.array([levels / 255, levels * (1 / 255), levels, rounded, single], dtype)


def _words(data: bytes) -> np.ndarray:
    return np.frombuffer(data + bytes(-len(data) % _WORD), np.uint64)


def packet_of(head: int, body: bytes, compress: bool = True) -> bytes:
    block = lz4.block.compress(body, store_size=False) if compress else body
    if compress and len(block) <= len(body) - len(body) // 8:
        return bytes([head | _LZ4]) + block
    return bytes([head]) + body


def change_of(frame: bytes, key: bytes) -> bytes | None:
    """The body of a change, or None if over half of the words differ."""
    words = _words(frame)
    differs = words != _words(key)
    changed = words[differs].tobytes()
    mask = np.packbits(differs, bitorder="little").tobytes()
    return None if len(changed) > len(frame) // 2 else mask + bytes(-len(mask) % _WORD) + changed


def _body(packet: bytes | memoryview, longest: int) -> bytes:
    if not packet[0] & _LZ4:
        return bytes(packet[1:])
    try:
        return lz4.block.decompress(packet[1:], uncompressed_size=longest)
    except lz4.block.LZ4BlockError as error:
        raise BadPacket("LZ4 can't decompress a packet") from error


def unpack_key(packet: bytes | memoryview, size: int) -> bytes:
    frame = _body(packet, size)
    if len(frame) != size:
        raise BadPacket("a packet holds a frame of another size")
    return frame


def unpack_change(packet: bytes | memoryview, key: bytes) -> bytes:
    words = _words(key).copy()
    mask_bytes = -(-len(words) // 64) * _WORD
    body = _body(packet, mask_bytes + len(key) + _WORD)
    bits = np.unpackbits(np.frombuffer(body[:mask_bytes], np.uint8), bitorder="little")
    (changed,) = bits.nonzero()
    if bits[len(words) :].any() or len(body) != mask_bytes + _WORD * len(changed):
        raise BadPacket("a packet does not hold the changes that it lists")
    words[changed] = np.frombuffer(body[mask_bytes:], np.uint64)
    return words.tobytes()[: len(key)]
