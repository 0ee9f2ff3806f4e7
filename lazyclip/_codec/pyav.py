"""Decodes with the FFmpeg that PyAV's wheel carries."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, cast

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from lazyclip._codec.base import Codec, CodecError, Packet, Picture, UnknownColours
from lazyclip._codec.libav import pointers_of
from lazyclip._codec.swscale import BICUBIC, SUBSAMPLED, Converter, Kind, converter_for, noise_frame
from lazyclip._runtime.settings import (
    MAX_FRAME_PIXELS,
)

_SMALL_PLANE = 32 << 10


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
    context.reorder_depth = codec.reorder_depth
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
                side = PacketSideData(packet_sidedata_type_from_literal(name), len(value))  # type: ignore[call-arg,arg-type]
                side.update(value)
                made.set_sidedata(side, move=True)
    if rank >= 0:
        made.pts = rank
    if key:
        made.is_keyframe = True
    return made


def _view(plane: Any, dtype: str = "uint8") -> NDArray[Any]:
    item = np.dtype(dtype).itemsize
    if plane.line_size < 0:  # Stored bottom-up.
        return plane_rows(plane)[:, : plane.width * item].view(dtype)
    return np.ndarray((plane.height, plane.width), dtype, plane, 0, (plane.line_size, item))


def plane_rows(plane: Any) -> NDArray[np.uint8]:
    """A plane's bytes, a row per line, padding included."""
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
    return rows[::-1] if plane.line_size < 0 else rows


def _plain_copy(frame: av.VideoFrame) -> av.VideoFrame:
    """Drop the chroma siting and interlacing tags. torchcodec ignores them; so must we."""
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    for source, target in zip(frame.planes, copy.planes, strict=True):
        width = min(abs(source.line_size), target.line_size)
        plane_rows(target)[:, :width] = plane_rows(source)[:, :width]
    return copy


@functools.lru_cache(maxsize=256)
def _planar_shortcut_is_exact(name: str, width: int, height: int) -> bool:
    """Whether converting straight to planes, which saves a transpose, gives the same RGB.

    That depends on which routines FFmpeg has for this processor, so try it on noise.
    """
    if name not in SUBSAMPLED or width % 2 or height % 2:
        return False
    frame = noise_frame(width, min(height, 16), name)
    planar, packed = (
        VideoReformatter().reformat(frame, format=target, interpolation=BICUBIC, threads=1)
        for target in ("gbrp", "rgb24")
    )
    return np.array_equal(planar.to_ndarray(), packed.to_ndarray())


class Colours:
    """Turns PyAV's frames into arrays."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def _convert(self, frame: av.VideoFrame, name: str) -> av.VideoFrame:
        try:
            return self._reformatter.reformat(frame, format=name, interpolation=BICUBIC, threads=1)
        except av.FFmpegError as error:
            raise UnknownColours(
                f"{frame.format.name}, colour matrix {frame.colorspace}"
            ) from error

    def planes(self, frame: av.VideoFrame, picture: Picture, interleaved: bool) -> Any:
        name = frame.format.name
        if picture.channels == 1:
            samples = _view(frame.planes[0], picture.dtype)
            return (samples.byteswap() if name.endswith("be") else samples)[None]
        shortcut = name == "gbrp" or (
            _planar_shortcut_is_exact(name, frame.width, frame.height)
            and not frame.interlaced_frame
        )
        if shortcut and not interleaved:
            green, blue, red = (frame if name == "gbrp" else self._convert(frame, "gbrp")).planes
            step = red.line_size
            if 0 < step * red.height <= _SMALL_PLANE and step == green.line_size == blue.line_size:
                # Copying so little costs less than handling three arrays.
                joined = b"".join((red, green, blue))  # type: ignore[arg-type]
                shape = (3, frame.height, frame.width)
                return np.ndarray(shape, np.uint8, joined, 0, (len(joined) // 3, step, 1))
            return _view(red), _view(green), _view(blue)
        if not shortcut and name.startswith(("yuv", "nv", "p0")):
            frame = _plain_copy(frame)
        return self._convert(frame, "rgb24").to_ndarray().transpose(2, 0, 1)


class PyAVDecoder(Colours):
    reports_damage = True

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self._context = open_context(codec)
        self._kind: tuple[Any, ...] = ()
        self._converter: Converter | None = None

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

    def fill(self, frame: av.VideoFrame, row: NDArray[Any]) -> bool:
        kind = (frame.format.name, frame.width, frame.height, frame.colorspace, frame.color_range)
        if kind != self._kind:
            self._converter, self._kind = converter_for(Kind(*kind)), kind
        if self._converter is None or frame.interlaced_frame:
            return False
        return self._converter.convert(*pointers_of(frame), row)
