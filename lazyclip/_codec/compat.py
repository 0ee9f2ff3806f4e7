"""What differs between the versions of PyAV, from 15 to 19."""

from __future__ import annotations

from typing import Any

import av
from av.video.reformatter import VideoReformatter

from lazyclip._codec.base import UnknownColours

VERSION = tuple(int(part) for part in av.__version__.split(".")[:2])
HAS_SIDE_DATA = VERSION >= (16, 1)  # 16.0 has the class, but no way to its bytes.
# For `av.open`. From 19 on, a tag that is not UTF-8 is no error.
IGNORE_BAD_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if VERSION < (19, 0) else {}

# Of FFmpeg's AVColorSpace and AVColorRange.
_UNSPECIFIED, _BT470BG, _SMPTE170M, _FULL_RANGE = 2, 5, 6, 2
_CONVERTIBLE = (0, 1, 2, 4, 5, 6, 7, 9)


def reformat(
    reformatter: VideoReformatter, frame: av.VideoFrame, name: str, interpolation: Any = None
) -> av.VideoFrame:
    """Convert to pixel format `name` on this thread, by the frame's colour matrix and range."""
    if VERSION[0] == 17:  # It refuses some values of these tags, which change no pixel.
        frame.color_trc = frame.color_primaries = _UNSPECIFIED
    if VERSION >= (17, 0):
        return reformatter.reformat(frame, format=name, interpolation=interpolation, threads=1)
    source = frame.format.name
    yuv = len(frame.format.components) > 2 and not frame.format.is_rgb
    matrix = frame.colorspace if yuv else _BT470BG
    if matrix not in _CONVERTIBLE or source.startswith("xyz"):
        raise UnknownColours(f"{source}, colour matrix {matrix}")
    # These versions heed the tags only if the target's differ, and take 5 for "as last time".
    return reformatter.reformat(
        frame,
        format=name,
        interpolation=interpolation,
        src_colorspace=_SMPTE170M if matrix == _BT470BG else matrix,
        dst_colorspace=_BT470BG,
        src_color_range=frame.color_range if yuv and "yuvj" not in source else _FULL_RANGE,
    )


def set_side_data(packet: av.Packet, name: Any, value: bytes) -> None:
    kind = av.packet.packet_sidedata_type_from_literal(name)
    side = av.packet.PacketSideData(kind, len(value))  # type: ignore[call-arg,arg-type]
    side.update(value)
    packet.set_sidedata(side, move=True)


def reorder_depth(context: av.VideoCodecContext) -> int:
    return context.reorder_depth if VERSION >= (17, 0) else int(context.has_b_frames)


def side_data(packet: av.Packet, names: tuple[Any, ...]) -> dict[str, bytes]:
    """What a demuxed packet carries under these names. Before 16.1, only its palette is known."""
    if HAS_SIDE_DATA:
        return {
            name: bytes(packet.get_sidedata(name)) for name in names if packet.has_sidedata(name)
        }
    # The stream's own decoder is handed the palette, and shows it on each frame.
    frames: Any = packet.decode() if "palette" in names else []
    palettes = [bytes(frame.planes[1]) for frame in frames if frame.format.name == "pal8"]
    return {"palette": palettes[-1]} if palettes else {}
