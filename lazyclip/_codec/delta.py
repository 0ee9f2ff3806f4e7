"""The delta codec, which stores the words in which a frame differs from an earlier one.

`_frames/packets.py` describes the packets that are written now. Those of format 2 are a stored
format too: one byte, `keyframe << 7 | table`, and then one zstd frame. A keyframe's holds the
frame. Any other has a bit for each word as now, and then the XOR of each marked word with that of
the frame before.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lazyclip._codec.base import Codec, CodecError, Packet, Picture
from lazyclip._frames import packets as coding

NAME = "delta"
# As a pixel format: whether samples are in the order `[C, H, W]` or `[H, W, C]`.
PLANAR, PACKED = "planar", "packed"

# As extradata, it marks the packets of format 3.
FORMAT_3 = b"\3"

_WORD = 8


def codec_of(picture: Picture, packed: bool) -> Codec:
    return Codec(NAME, picture.width, picture.height, PACKED if packed else PLANAR, FORMAT_3)


def _words(data: bytes) -> np.ndarray:
    return np.frombuffer(data + bytes(-len(data) % _WORD), np.uint64)


class DeltaDecoder:
    """The reference for the native loop, and its fallback."""

    reports_damage = True

    def __init__(self, codec: Codec, picture: Picture) -> None:
        import zstandard

        self._zstd, self._context = zstandard, zstandard.ZstdDecompressor()
        self._packed, self._dtype = codec.pixel_format == PACKED, np.dtype(picture.dtype)
        self._tables, self._is_format_3 = coding.tables(picture.dtype), codec.extradata == FORMAT_3
        self._samples = picture.channels * picture.height * picture.width

    def _inflated(self, data: memoryview, least: int, most: int) -> bytes:
        try:
            if not least <= self._zstd.frame_content_size(data) <= most:
                raise CodecError("a packet holds a frame of another size")
            return self._context.decompress(data, allow_extra_data=False)
        except self._zstd.ZstdError as error:
            raise CodecError(f"zstd reports: {error}") from error

    def _changed(self, last: np.ndarray, data: memoryview) -> np.ndarray:
        bit_bytes = -(-len(last) // 64) * _WORD
        change = self._inflated(data, bit_bytes, bit_bytes + last.nbytes)
        bits = np.unpackbits(np.frombuffer(change, np.uint8, bit_bytes), bitorder="little")
        (at,) = bits.nonzero()
        if bits[len(last) :].any() or len(change) != bit_bytes + _WORD * len(at):
            raise CodecError("a packet does not hold the changes that it lists")
        words = last.copy()
        words[at] ^= np.frombuffer(change, np.uint64)[bit_bytes // _WORD :]
        return words

    def _size(self, table: int) -> int:
        return self._samples * (1 if table else self._dtype.itemsize)

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, Any]]:
        words, key, known = _words(b""), b"", -1
        table_bits = coding.TABLE if self._is_format_3 else ~coding.KEY
        for data, rank, *_ in packets:
            head = data[0] if len(data) else coding.TABLE
            keyframe, table = head & coding.KEY, head & table_bits
            if table > len(self._tables) or not (keyframe or table == known):
                raise CodecError("a packet does not follow the one before it")
            size, known = self._size(table), table
            try:
                if self._is_format_3 and keyframe:
                    key = coding.unpack_key(data, size)
                    words = _words(key)
                elif self._is_format_3:
                    words = _words(coding.unpack_change(data, key))
                elif keyframe:
                    words = _words(self._inflated(data[1:], size, size))
                else:
                    words = self._changed(words, data[1:])
            except coding.BadPacket as error:
                raise CodecError(str(error)) from error
            yield rank, (table, words.view(np.uint8)[:size])

    def planes(self, frame: Any, picture: Picture, interleaved: bool) -> np.ndarray:
        table, data = frame
        samples = self._tables[table - 1].take(data) if table else data.view(self._dtype)
        if self._packed:
            return samples.reshape(picture.height, picture.width, -1).transpose(2, 0, 1)
        return samples.reshape(-1, picture.height, picture.width)
