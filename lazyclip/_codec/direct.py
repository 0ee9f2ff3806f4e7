"""Decodes small H.264 frames with PyAV's FFmpeg, but without PyAV's objects.

PyAV gives up the GIL eight times per packet. A small frame takes less time to decode than those
hand-overs do, so threads gain nothing. Here the GIL is given up once, for the decoding itself.
"""

from __future__ import annotations

import ctypes
import errno
import weakref
from collections.abc import Iterable, Iterator
from ctypes import byref, c_void_p
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from lazyclip._codec import libav
from lazyclip._codec.base import Codec, CodecError, Packet, Picture
from lazyclip._codec.libav import AVCodecParameters, AVFrame, AVPacket
from lazyclip._codec.pyav import Colours, safety_options
from lazyclip._codec.swscale import Converter, Kind, converter_for
from lazyclip._index.index import Index

_MOST_PIXELS = 320 * 320
_NO_PTS = -(2**63)
_NOTHING_MORE = (-errno.EAGAIN, -int.from_bytes(b"EOF ", "little"))
_CORRUPT = 1


def takes(index: Index) -> bool:
    codec = index.codec
    small = codec.name == "h264" and codec.width * codec.height <= _MOST_PIXELS
    return small and not index.preambles and libav.structs_are_known()


def _check(status: int) -> None:
    if status < 0:
        text = ctypes.create_string_buffer(128)
        libav.library(True).av_strerror(status, text, len(text))
        raise CodecError(f"the codec reports: {text.value.decode()}")


class DirectDecoder:
    """Each frame that `decode` yields is valid until the next is asked for."""

    reports_damage = True

    def __init__(self, codec: Codec) -> None:
        self._library = library = libav.library(True)
        self._send = libav.library(False).avcodec_send_packet
        found = library.avcodec_find_decoder_by_name(codec.name.encode())
        self._context = self._own(library.avcodec_alloc_context3(found), "avcodec_free_context")
        self._packet = self._own(library.av_packet_alloc(), "av_packet_free")
        self._frame = self._own(library.av_frame_alloc(), "av_frame_free")
        self._configure(codec)
        _check(library.avcodec_open2(self._context, found, None))
        self._colours = Colours()
        self._kind: tuple[int, ...] = ()
        self._converter: Converter | None = None

    def _own(self, address: int | None, free: str) -> int:
        if not address:
            raise MemoryError("FFmpeg could not allocate a decoder.")
        release = getattr(self._library, free)
        weakref.finalize(self, release, byref(c_void_p(address))).atexit = False
        return address

    def _configure(self, codec: Codec) -> None:
        library = self._library
        address = self._own(library.avcodec_parameters_alloc(), "avcodec_parameters_free")
        _check(library.avcodec_parameters_from_context(address, self._context))
        parameters = AVCodecParameters.from_address(address)
        try:
            parameters.extradata = codec.extradata or None
            parameters.extradata_size = len(codec.extradata)
            _check(library.avcodec_parameters_to_context(self._context, address))
        finally:
            parameters.extradata = None  # It is Python's memory, not FFmpeg's to free.
        options = safety_options(codec) | {
            "threads": 1,
            "has_b_frames": codec.reorder_depth,
            "color_range": codec.color_range,
            "colorspace": codec.color_space,
            "video_size": f"{codec.width}x{codec.height}",
        }
        for name, value in options.items():
            _check(library.av_opt_set(self._context, name.encode(), str(value).encode(), 0))

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, AVFrame]]:
        context, receive = self._context, self._library.avcodec_receive_frame
        packet, frame = AVPacket.from_address(self._packet), AVFrame.from_address(self._frame)

        def frames(status: int) -> Iterator[tuple[int | None, AVFrame]]:
            _check(status)
            while (status := receive(context, self._frame)) not in _NOTHING_MORE:
                _check(status)
                if frame.decode_error_flags or frame.flags & _CORRUPT:
                    raise CodecError("the codec had to conceal part of a picture")
                yield None if frame.pts == _NO_PTS else frame.pts, frame

        self._library.avcodec_flush_buffers(context)
        for data, rank, key, _ in packets:
            # The packet owns no buffer, so FFmpeg copies what it needs.
            packet.data, packet.size = data.tobytes(), len(data)
            packet.pts, packet.flags = rank if rank >= 0 else _NO_PTS, key
            yield from frames(self._send(context, self._packet))
        yield from frames(self._library.avcodec_send_packet(context, None))

    def _format(self, frame: AVFrame) -> str:
        return self._library.av_get_pix_fmt_name(frame.format).decode()

    def fill(self, frame: AVFrame, row: NDArray[Any]) -> bool:
        kind = (frame.format, frame.width, frame.height, frame.colorspace, frame.color_range)
        if kind != self._kind:
            self._converter, self._kind = converter_for(Kind(self._format(frame), *kind[1:])), kind
        converter = self._converter
        return converter is not None and converter.convert(frame.data, frame.linesize, row)

    def planes(self, frame: AVFrame, picture: Picture, interleaved: bool) -> Any:
        width, height = frame.width, frame.height
        if picture.channels == 1 and picture.dtype == "uint8":
            step = frame.linesize[0]
            luma = ctypes.string_at(frame.data[0], step * (height - 1) + width)
            return np.ndarray((1, height, width), np.uint8, luma, 0, (0, step, 1))
        copy = av.VideoFrame(width, height, self._format(frame))
        copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
        self._library.av_image_copy(
            *libav.pointers_of(copy), frame.data, frame.linesize, frame.format, width, height
        )
        return self._colours.planes(copy, picture, interleaved)
