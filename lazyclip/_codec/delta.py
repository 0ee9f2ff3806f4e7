"""The delta codec: each frame is XORed with the one before it, and compressed with zstd.

A packet is a stored format: one byte, `keyframe << 7 | table`, and then one zstd frame. With table
0 a frame is its samples, little-endian. With another it is a byte for each sample, which is its
place in that table. Only a keyframe can change the table.

A keyframe's zstd frame holds the frame. For any other, frames are padded with zeros to whole words
of 8 bytes. It holds a bit for each word, lowest bit first and padded with zeros to whole words too,
and then the XOR of each word whose bit is set. So decoding it costs only as much as has changed.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lazyclip._codec.base import Codec, CodecError, Packet, Picture
from lazyclip._runtime.process import per_process

NAME = "delta"
# As a pixel format: whether samples are in the order `[C, H, W]` or `[H, W, C]`.
PLANAR, PACKED = "planar", "packed"

_KEYFRAME = 0x80
# For a small change, building Huffman tables takes most of the time and saves next to nothing.
_LEVEL, _LEVEL_WITHOUT_HUFFMAN, _FEW_WORDS = 3, -1, 256
_WORD = 8
_WORTH_A_DELTA = 0.9  # Of the last keyframe's size.
# For each table, what turns its values back into their places.
_SCALES = (255, 255, 1, 255, 255)
_SAMPLES_TRIED_FIRST = 61

_threads = per_process(threading.local)


@functools.cache
def tables(dtype: str) -> np.ndarray:
    """What bytes become: over 255, times 1/255, as they are, over 255 in bfloat16 and float32."""
    if np.dtype(dtype).kind != "f":
        return np.empty((0, 256), dtype)
    levels = np.arange(256, dtype=np.promote_types(dtype, np.float32))
    single = np.arange(256, dtype=np.float32) / 255
    rounded = torch.from_numpy(single).bfloat16().float().numpy()
    return np.array([levels / 255, levels * (1 / 255), levels, rounded, single], dtype)


def _compress(data: bytes, level: int = _LEVEL) -> bytes:
    # A context takes a megabyte, so it belongs to the thread and not to the stream.
    mine, name = vars(_threads()), f"level {level}"
    if name not in mine:
        import zstandard

        mine[name] = zstandard.ZstdCompressor(level)
    return mine[name].compress(data)


def _places(samples: np.ndarray, table: int) -> np.ndarray | None:
    """Each sample's place in a table, if that gives back every bit."""
    values = tables(samples.dtype.name)[table - 1]
    for part in samples[:: len(samples) // _SAMPLES_TRIED_FIRST | 1], samples:
        with np.errstate(all="ignore"):
            scaled = np.multiply(part, _SCALES[table - 1], dtype=np.float32)
            places = np.rint(scaled, out=scaled).astype(np.uint8)
        if values.take(places).tobytes() != part.tobytes():
            return None
    return places


def _words(data: bytes) -> np.ndarray:
    return np.frombuffer(data + bytes(-len(data) % _WORD), np.uint64)


class DeltaEncoder:
    """Starts with a keyframe. It holds the last frame, and no other memory."""

    def __init__(self, picture: Picture, packed: bool, keyframe_interval: int) -> None:
        self.codec = Codec(NAME, picture.width, picture.height, PACKED if packed else PLANAR)
        self._dtype, self._interval = np.dtype(picture.dtype), keyframe_interval
        self._tables = len(tables(picture.dtype))
        self._last: np.ndarray | None = None
        self._table = self._since_keyframe = self._keyframe_bytes = 0
        # A change of this many words did not pay, so for that many frames none as large is tried.
        self._too_many = self._not_tried_for = 0

    def _narrowed(self, frame: bytes, keyframe: bool) -> tuple[int, bytes]:
        if self._tables and (self._table or keyframe):
            samples = np.frombuffer(frame, self._dtype)
            for table in sorted(range(1, self._tables + 1), key=lambda t: t != self._table):
                places = _places(samples, table)
                if places is not None:
                    return table, places.tobytes()
        return 0, frame

    def _change(self, words: np.ndarray, last: np.ndarray) -> bytes | None:
        """None if a keyframe would be about as small, since that is quicker to sample."""
        change = words ^ last
        changed = change.astype(bool)
        change = change[changed]
        self._not_tried_for -= 1
        if self._not_tried_for > 0 and len(change) >= self._too_many:
            return None
        bits = np.packbits(changed, bitorder="little").tobytes()
        level = _LEVEL_WITHOUT_HUFFMAN if len(change) < _FEW_WORDS else _LEVEL
        packet = _compress(bits + bytes(-len(bits) % _WORD) + change.tobytes(), level)
        if len(packet) < _WORTH_A_DELTA * self._keyframe_bytes:
            return packet
        self._too_many, self._not_tried_for = len(change), self._interval
        return None

    def encode(self, frame: bytes) -> tuple[bytes, bool]:
        """The packet of a frame's bytes, and whether it is a keyframe."""
        last = self._last if self._since_keyframe < self._interval else None
        table, data = self._narrowed(frame, last is None)
        words = _words(data)
        packet = None if last is None or table != self._table else self._change(words, last)
        self._last, self._table = words, table
        if packet is not None:
            self._since_keyframe += 1
            return bytes([table]) + packet, False
        packet = _compress(data)
        self._since_keyframe, self._keyframe_bytes = 1, len(packet)
        return bytes([_KEYFRAME | table]) + packet, True


class DeltaDecoder:
    """The reference for the native loop, and its fallback."""

    reports_damage = True

    def __init__(self, codec: Codec, picture: Picture) -> None:
        import zstandard

        self._zstd, self._context = zstandard, zstandard.ZstdDecompressor()
        self._packed, self._dtype = codec.pixel_format == PACKED, np.dtype(picture.dtype)
        self._tables = tables(picture.dtype)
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

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, Any]]:
        words, known = _words(b""), -1
        for data, rank, *_ in packets:
            keyframe, table = divmod(data[0], _KEYFRAME) if len(data) else (0, _KEYFRAME)
            if table > len(self._tables) or not (keyframe or table == known):
                raise CodecError("a packet does not follow the one before it")
            size, known = self._samples * (1 if table else self._dtype.itemsize), table
            if keyframe:
                words = _words(self._inflated(data[1:], size, size))
            else:
                words = self._changed(words, data[1:])
            yield rank, (table, words.view(np.uint8)[:size])

    def planes(self, frame: Any, picture: Picture, interleaved: bool) -> np.ndarray:
        table, data = frame
        samples = self._tables[table - 1].take(data) if table else data.view(self._dtype)
        if self._packed:
            return samples.reshape(picture.height, picture.width, -1).transpose(2, 0, 1)
        return samples.reshape(-1, picture.height, picture.width)
