"""Decodes with torchcodec: on the system's FFmpeg, or on NVDEC."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from importlib import import_module, metadata
from itertools import chain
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
def obstacle() -> str:
    """Why torchcodec can't decode packets here, or nothing."""
    try:
        version = metadata.version("torchcodec")
        if version.startswith("0."):
            return f"torchcodec {version} has no packet decoder (pip install 'torchcodec>=1.0')"
        # Recent wheels import without FFmpeg, and fail only when it is first needed.
        import_module("torchcodec.decoders").ColorConverter(device="cpu")
    except metadata.PackageNotFoundError:
        return "torchcodec is not installed (pip install torch torchcodec)"
    except Exception as error:  # A missing library surfaces as any of several types.
        return (
            f"torchcodec does not load ({type(error).__name__}). It needs FFmpeg's shared "
            "libraries (apt install ffmpeg) and a build that matches torch "
            "(pip install torch torchcodec)"
        )
    return ""


def is_available() -> bool:
    return not obstacle()


def library() -> Any:
    if obstacle():
        raise BackendError(f'{obstacle()}. Or pass backend="pyav", which does not need it.')
    return import_module("torchcodec.decoders")


@contextmanager
def _explained(kind: type[Exception], message: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # No fact about the stream.
        raise
    except (RuntimeError, ValueError) as error:
        raise kind(f"{message} ({error})") from error


class TorchCodecDecoder:
    reports_damage = False  # It does not expose FFmpeg's flag for concealed frames.

    def __init__(self, codec: Codec, device: torch.device | str) -> None:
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
        self._on_gpu = device != "cpu"
        refusal = f'torchcodec has no working decoder for {codec.name}. Pass backend="pyav".'
        # A GPU may be out of decoding sessions. After a `CodecError`, the CPU takes over.
        failure = (CodecError, "it did not start") if self._on_gpu else (BackendError, refusal)
        with _explained(*failure):
            self._decoder = decoders.VideoPacketDecoder(parameters, device)
            self._converter = decoders.ColorConverter(device)

    def _packet(self, packet: Packet) -> Any:
        data, rank, flags, preamble = packet
        side_data = {}
        if preamble is not None:
            data = memoryview(preamble.headers + data)
            side_data = {"Palette": preamble.palette, "New Extradata": preamble.new_extradata}
        return self._library.Packet.from_bytes(
            data,
            pts=rank if rank >= 0 else None,
            flags=flags,
            side_data={name: value for name, value in side_data.items() if value},
        )

    def decode(self, packets: Iterable[Packet]) -> Iterator[tuple[int | None, Any]]:
        with _explained(CodecError, "torchcodec failed"):
            self._decoder.reset()
        for packet in chain(packets, [None]):
            with _explained(CodecError, "torchcodec failed"):
                decoder = self._decoder
                frames = decoder.decode(self._packet(packet)) if packet else decoder.drain()
            for frame in frames:
                yield frame.pts, frame

    def planes(self, frame: Any, picture: Picture, interleaved: bool) -> Any:
        if picture.channels == 1:
            return frame.planes[0].numpy()[None]
        if not interleaved and frame.pixel_format == "gbrp":
            return [plane.numpy() for plane in frame.planes]
        with _explained(CodecError, "torchcodec failed to convert its colours"):
            rgb = self._converter.convert(frame).data
        return rgb if self._on_gpu else rgb.numpy()
