"""Decodes with the FFmpeg that PyAV's wheel carries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, cast

import av

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, CodecError, Packet
from lazyclip._codec.colour import Colours
from lazyclip._runtime.settings import MAX_FRAME_PIXELS


def safety_options(codec: Codec) -> dict[str, Any]:
    # H.264 flags each frame it conceals, and "explode" would also reject harmless metadata.
    # Other decoders keep quiet about damage without it.
    return {
        "err_detect": "crccheck" if codec.name == "h264" else "crccheck+explode",
        "max_pixels": str(min(2 * MAX_FRAME_PIXELS.value + (1 << 16), 2**31 - 1)),
    }


def open_context(codec: Codec) -> av.VideoCodecContext:
    # FFmpeg's own "av1" decoder only drives hardware.
    name = "libdav1d" if codec.name == "av1" else codec.name
    context = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
    context.thread_count = 1
    context.width, context.height = codec.width, codec.height
    if codec.pixel_format:
        context.pix_fmt = codec.pixel_format
    if codec.tag:
        context.codec_tag = codec.tag
    context.extradata = codec.extradata or None
    context.bits_per_coded_sample = codec.bits_per_sample
    context.color_range, context.colorspace = codec.color_range, codec.color_space
    compat.set_reorder_depth(context, codec.reorder_depth)
    context.options = safety_options(codec)
    return context


def to_av_packet(packet: Packet) -> av.Packet:
    data, rank, key, preamble = packet
    if preamble is None:
        made = av.Packet(data)  # type: ignore[arg-type]
    else:
        made = av.Packet(len(preamble.headers) + len(data))
        made.update(preamble.headers + data)
        for name in ("palette", "new_extradata"):
            if value := getattr(preamble, name):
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
        self._context = open_context(codec)

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, av.VideoFrame]]:
        context = self._context
        try:
            if context.is_open:
                context.flush_buffers()
            for packet in chain(packets, [None]):
                for frame in context.decode(packet and to_av_packet(packet)):
                    if frame.is_corrupt:
                        raise CodecError("the codec had to conceal part of a picture")
                    yield frame.pts, frame
        except av.FFmpegError as error:
            raise CodecError(f"the codec reports: {error.strerror}") from error
