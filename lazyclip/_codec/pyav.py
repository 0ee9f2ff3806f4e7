"""Decodes with the FFmpeg that PyAV's wheel carries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, cast

import av

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, CodecError, Packet
from lazyclip._codec.colour import Colours
from lazyclip._codec.shortage import raise_if_short
from lazyclip._runtime.settings import MAX_FRAME_PIXELS


def safety_options(codec: Codec) -> dict[str, Any]:
    # H.264 flags each frame it conceals, and "explode" would also reject harmless metadata.
    # Other decoders keep quiet about damage without it.
    return {
        "err_detect": "crccheck" if codec.name == "h264" else "crccheck+explode",
        "max_pixels": str(min(2 * MAX_FRAME_PIXELS.value + (1 << 16), 2**31 - 1)),
    }


def decoder_name(codec: Codec) -> str:
    # FFmpeg's own "av1" decoder only drives hardware.
    return "libdav1d" if codec.name == "av1" else codec.name


def open_context(codec: Codec) -> av.VideoCodecContext:
    context = cast(av.VideoCodecContext, av.CodecContext.create(decoder_name(codec), "r"))
    context.thread_count = 1
    context.width, context.height = codec.width, codec.height
    if codec.pixel_format:
        context.pix_fmt = codec.pixel_format
    if codec.tag:
        context.codec_tag = codec.tag
    context.extradata = codec.extradata or None
    context.bits_per_coded_sample = codec.bits_per_sample
    context.color_range, context.colorspace = codec.color_range, codec.color_space
    context.options = safety_options(codec) | {"has_b_frames": str(codec.reorder_depth)}
    return context


def to_av_packet(packet: Packet) -> av.Packet:
    """Before PyAV 16.1 it has no side data. `PyAVDecoder.feed` makes up for that."""
    data, rank, key, preamble = packet
    if preamble is None:
        made = av.Packet(data)  # type: ignore[arg-type]
    else:
        made = av.Packet(len(preamble.headers) + len(data))
        made.update(preamble.headers + data)
        for name in ("palette", "new_extradata"):
            value = getattr(preamble, name)
            if compat.HAS_SIDE_DATA and value:
                compat.set_side_data(made, name, value)
    if rank >= 0:
        made.pts = rank
    if key:
        made.is_keyframe = True
    return made


class PyAVDecoder(Colours):
    reports_damage = True

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self._codec, self._context, self._palette = codec, open_context(codec), b""

    def feed(self, packet: Packet | None) -> list[av.VideoFrame]:
        """The frames that this packet lets out, concealed ones too. None ends the stream."""
        frames = []
        try:
            if packet and packet[3] and not compat.HAS_SIDE_DATA:
                self._palette = packet[3].palette or self._palette
                if packet[3].new_extradata not in (b"", self._codec.extradata):
                    # It comes with a keyframe, where another decoder can take over.
                    frames = self._context.decode(None) if self._context.is_open else []
                    self._codec = self._codec._replace(extradata=packet[3].new_extradata)
                    self._context = open_context(self._codec)
            frames += self._context.decode(packet and to_av_packet(packet))
        except av.FFmpegError as error:
            raise_if_short(error, self._codec.width, self._codec.height)
            raise CodecError(f"the codec reports: {error.strerror}") from error
        for frame in frames:
            if frame.is_corrupt:
                raise_if_short(None, frame.width, frame.height)
            if self._palette and frame.format.name == "pal8":
                frame.planes[1].update(self._palette)
        return frames

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, av.VideoFrame]]:
        if self._context.is_open:
            self._context.flush_buffers()
        for packet in chain(packets, [None]):
            for frame in self.feed(packet):
                if frame.is_corrupt:
                    raise CodecError("the codec had to conceal part of a picture")
                yield frame.pts, frame
