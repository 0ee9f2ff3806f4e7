"""How a stream is coded, and the interface that PyAV and torchcodec both sit behind."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol


class Codec(NamedTuple):
    """What a decoder is opened with. Streams with equal values can share decoders."""

    name: str
    width: int
    height: int
    pixel_format: str
    extradata: bytes = b""
    tag: str = ""
    bits_per_sample: int = 0
    color_range: int = 0
    color_space: int = 2  # Unspecified.
    reorder_depth: int = 0


class Picture(NamedTuple):
    """The frames that a caller gets: their size after rotation, and their samples."""

    height: int
    width: int
    channels: int = 3  # 1 means the first plane as it is, with no conversion.
    dtype: str = "uint8"
    quarter_turns: int = 0  # Anticlockwise.
    mirrored: bool = False  # Left to right, before turning.


class Preamble(NamedTuple):
    """State set by earlier packets, which a decoder that starts midway has not seen."""

    headers: bytes = b""
    palette: bytes = b""
    new_extradata: bytes = b""


# The data; the rank, which travels through the decoder as the pts (-1 for none); FFmpeg's
# flags, where 1 is a keyframe; and what must come with it.
Packet = tuple[memoryview, int, int, Preamble | None]


class CodecError(Exception):
    """The codec rejected a packet, or had to conceal part of a frame."""


class UnknownColours(Exception):
    """The frame is whole, but FFmpeg can't convert it to RGB."""


class Decoder(Protocol):
    """Held by one thread at a time."""

    reports_damage: bool

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, Any]]:
        """Start afresh, take all the packets, and yield each raw frame with its rank."""

    def planes(self, frame: Any, picture: Picture, interleaved: bool) -> Any:
        """Convert a raw frame to a sequence of `[H, W]` planes, not yet rotated or resized.

        With `interleaved`, they are one `[C, H, W]` array, if possible with channels last in
        memory. They may share the decoder's memory, so callers must not write to them.
        """
