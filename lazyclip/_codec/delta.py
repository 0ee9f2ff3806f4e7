"""The delta codec: each frame is XORed with the one before it, and compressed with zstd.

A packet is a stored format: one byte, `keyframe << 7 | table`, and then one zstd frame. With table
0 that holds the samples themselves, little-endian. With another it holds a byte for each sample,
which is its place in that table. Only a keyframe can change the table.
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
_LEVEL = 3
# For each table, what turns its values back into their places.
_SCALES = (255, 255, 1, 255)
_SAMPLES_TRIED_FIRST = 61

_threads = per_process(threading.local)


@functools.cache
def tables(dtype: str) -> np.ndarray:
    """The floats that pixels become: over 255, times 1/255, as they are, over 255 in bfloat16."""
    if np.dtype(dtype).kind != "f":
        return np.empty((0, 256), dtype)
    levels = np.arange(256, dtype=np.promote_types(dtype, np.float32))
    rounded = torch.from_numpy(levels / 255).bfloat16().float().numpy()
    return np.array([levels / 255, levels * (1 / 255), levels, rounded], dtype)


def _compress(data: Any) -> bytes:
    # A context takes a megabyte, so it belongs to the thread and not to the stream.
    mine = _threads()
    if not hasattr(mine, "compressor"):
        import zstandard

        mine.compressor = zstandard.ZstdCompressor(_LEVEL)
    return mine.compressor.compress(data)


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


class DeltaEncoder:
    """Starts with a keyframe. Its whole state is the last frame."""

    def __init__(self, picture: Picture, packed: bool, keyframe_interval: int) -> None:
        self.codec = Codec(NAME, picture.width, picture.height, PACKED if packed else PLANAR)
        self._dtype, self._interval = np.dtype(picture.dtype), keyframe_interval
        self._tables = len(tables(picture.dtype))
        self._last: np.ndarray | None = None
        self._table = self._since_keyframe = 0

    def _narrowed(self, frame: bytes, keyframe: bool) -> tuple[int, np.ndarray]:
        if self._tables and (self._table or keyframe):
            samples = np.frombuffer(frame, self._dtype)
            for table in sorted(range(1, self._tables + 1), key=lambda t: t != self._table):
                if (places := _places(samples, table)) is not None:
                    return table, places
        return 0, np.frombuffer(frame, np.uint8)

    def encode(self, frame: bytes) -> tuple[bytes, bool]:
        """The packet of a frame's bytes, and whether it is a keyframe."""
        last = self._last if self._since_keyframe < self._interval else None
        table, data = self._narrowed(frame, last is None)
        if last is None or table != self._table:
            packet, self._since_keyframe = bytes([_KEYFRAME | table]) + _compress(data), 1
        else:
            packet = bytes([table]) + _compress(data ^ last)
            self._since_keyframe += 1
        self._last, self._table = data, table
        return packet, self._since_keyframe == 1


class DeltaDecoder:
    """The reference for the native loop, and its fallback."""

    reports_damage = True

    def __init__(self, codec: Codec, picture: Picture) -> None:
        import zstandard

        self._zstd, self._context = zstandard, zstandard.ZstdDecompressor()
        self._packed, self._dtype = codec.pixel_format == PACKED, np.dtype(picture.dtype)
        self._tables = tables(picture.dtype)
        self._samples = picture.channels * picture.height * picture.width

    def _inflated(self, data: memoryview, size: int) -> np.ndarray:
        try:
            if self._zstd.frame_content_size(data) != size:
                raise CodecError("a packet holds a frame of another size")
            return np.frombuffer(self._context.decompress(data, allow_extra_data=False), np.uint8)
        except self._zstd.ZstdError as error:
            raise CodecError(f"zstd reports: {error}") from error

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, Any]]:
        last, known = np.empty(0, np.uint8), -1
        for data, rank, *_ in packets:
            keyframe, table = divmod(data[0], _KEYFRAME) if len(data) else (0, _KEYFRAME)
            if table > len(self._tables) or not (keyframe or table == known):
                raise CodecError("a packet does not follow the one before it")
            found = self._inflated(data[1:], self._samples * (1 if table else self._dtype.itemsize))
            last, known = found if keyframe else found ^ last, table
            yield rank, (table, last)

    def planes(self, frame: Any, picture: Picture, interleaved: bool) -> np.ndarray:
        table, data = frame
        samples = self._tables[table - 1].take(data) if table else data.view(self._dtype)
        if self._packed:
            return samples.reshape(picture.height, picture.width, -1).transpose(2, 0, 1)
        return samples.reshape(-1, picture.height, picture.width)
