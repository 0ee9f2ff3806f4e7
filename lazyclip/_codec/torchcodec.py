"""Decodes with torchcodec: on the system's FFmpeg, or on NVDEC."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from types import ModuleType
from typing import Any

import torch

from lazyclip._codec.base import Codec, CodecError, Packet, Picture
from lazyclip.errors import BackendError

# FFmpeg's names for the values of its AVColorRange and AVColorSpace.
_RANGES = {1: "tv", 2: "pc"}
_SPACES = {
    0: "gbr",
    1: "bt709",
    4: "fcc",
    5: "bt470bg",
    6: "smpte170m",
    7: "smpte240m",
    9: "bt2020nc",
    10: "bt2020c",
}


@functools.cache
def _import() -> ModuleType | Exception:
    try:
        from torchcodec import decoders

        # Recent wheels import without FFmpeg, and fail only when it is first needed.
        decoders.ColorConverter(device="cpu")
    except Exception as error:  # A missing library surfaces as any of several types.
        return error
    return decoders


def is_available() -> bool:
    return not isinstance(_import(), Exception)


def library() -> Any:
    found = _import()
    if isinstance(found, Exception):
        raise BackendError(
            "torchcodec does not load. It needs FFmpeg's shared libraries (apt install ffmpeg) "
            "and a build that matches torch (pip install torch torchcodec). Or pass "
            'backend="pyav", which needs neither.'
        ) from found
    return found


class TorchCodecDecoder:
    reports_damage = False  # It does not expose FFmpeg's flag for concealed frames.

    def __init__(self, codec: Codec, device: torch.device) -> None:
        self._library = decoders = library()
        parameters = decoders.VideoCodecParameters(
            codec.name,
            time_base=Fraction(1, 30),  # Packets carry ranks, so any unit will do.
            r_frame_rate=Fraction(30),
            extradata=codec.extradata or None,
            codec_tag=int.from_bytes(codec.tag.encode(), "little"),
            bits_per_coded_sample=codec.bits_per_sample,
            width=codec.width,
            height=codec.height,
            pixel_format=codec.pixel_format,
            color_range=_RANGES.get(codec.color_range),
            color_space=_SPACES.get(codec.color_space),
            video_delay=codec.reorder_depth,
        )
        try:
            self._decoder = decoders.VideoPacketDecoder(parameters, device)
        except (RuntimeError, ValueError) as error:
            raise BackendError(
                f'torchcodec has no working decoder for {codec.name}. Pass backend="pyav".'
            ) from error
        self._converter = decoders.ColorConverter(device)

    def _packet(self, packet: Packet) -> Any:
        data, rank, key, preamble = packet
        side_data = {}
        if preamble is not None:
            data = memoryview(preamble.headers + data)
            side_data = {"Palette": preamble.palette, "New Extradata": preamble.new_extradata}
        return self._library.Packet.from_bytes(
            data,
            pts=rank if rank >= 0 else None,
            flags=int(key),
            side_data={name: value for name, value in side_data.items() if value},
        )

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, Any]]:
        self._decoder.reset()
        for packet in packets:
            try:
                frames = self._decoder.decode(self._packet(packet))
            except RuntimeError as error:
                raise CodecError(f"the codec reports: {error}") from error
            for frame in frames:
                yield frame.pts, frame
        for frame in self._decoder.drain():
            yield frame.pts, frame

    def fill(self, frame: Any, row: Any) -> bool:
        return False

    def planes(self, frame: Any, picture: Picture, interleaved: bool) -> Any:
        if picture.channels == 1:
            if picture.dtype == "float32":
                raise CodecError("torchcodec can't expose float samples")  # PyAV takes over.
            return frame.planes[0].numpy()[None]
        if not interleaved and frame.pixel_format == "gbrp":
            return [plane.numpy() for plane in frame.planes]
        rgb = self._converter.convert(frame).data
        return rgb if rgb.is_cuda else rgb.numpy()
