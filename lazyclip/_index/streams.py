"""Chooses a container's video stream, and describes its codec and its pictures."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, Packet, Picture
from lazyclip._codec.pyav import to_av_packet
from lazyclip._io.source import Source
from lazyclip.errors import InvalidVideoError

# FFmpeg plays text files as terminal art.
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
_PROGRESSIVE = (0, 1)  # AV_FIELD_UNKNOWN and AV_FIELD_PROGRESSIVE


def choose(source: Source, container: InputContainer, wanted: int | None) -> VideoStream:
    """Stream `wanted`, counted over all streams, or else the one FFmpeg thinks best."""
    videos = {
        stream.index: stream
        for stream in container.streams.video
        if not stream.disposition & Disposition.attached_pic
    }
    if not videos or container.format.name in _TEXT_FORMATS:
        held = "only audio" if container.streams.audio else "no pictures"
        raise InvalidVideoError(
            f"{source.name} has no video stream: it holds {held}. Give the path of a video."
        )
    if wanted is None:
        best = container.streams.best("video")
        wanted = best.index if best is not None and best.index in videos else min(videos)
    if wanted not in videos:
        raise InvalidVideoError(
            f"{source.name} has no video stream {wanted}. Pass stream= one of {list(videos)}."
        )
    if videos[wanted].codec_context is None:
        raise InvalidVideoError(
            f"{source.name} uses a codec that PyAV's FFmpeg lacks. Re-encode it, say as H.264."
        )
    return videos[wanted]


def codec_of(stream: VideoStream) -> Codec:
    context = stream.codec_context
    try:
        tag = context.codec_tag
    except UnicodeDecodeError:
        tag = ""
    return Codec(
        context.codec.canonical_name,
        context.width,
        context.height,
        context.pix_fmt or "",
        context.extradata or b"",
        tag if tag.strip("\0") else "",
        context.bits_per_coded_sample,
        int(context.color_range),
        int(context.colorspace),
        compat.reorder_depth(context),
    )


def may_split_fields(stream: VideoStream) -> bool:
    """Interlaced H.264 may give each field a packet of its own."""
    context = stream.codec_context
    return context.name == "h264" and compat.field_order(context) not in _PROGRESSIVE


def _display_matrix(stream: VideoStream, packets: Iterable[Packet]) -> np.ndarray | None:
    """PyAV shows the container's matrix only on frames from the stream's own decoder."""
    context = stream.codec_context
    context.thread_count = 1
    for packet in packets:
        context.flush_buffers()
        with suppress(av.FFmpegError):
            for frame in context.decode(to_av_packet(packet)) + context.decode(None):
                side_data = frame.side_data.get("DISPLAYMATRIX")
                return None if side_data is None else np.frombuffer(bytes(side_data), np.int32)
    return None


def picture_of(frame: av.VideoFrame, stream: VideoStream, packets: Iterable[Packet]) -> Picture:
    """Describe the stream by its first frame: headers can be stale."""
    turns, mirrored = 0, False
    matrix = _display_matrix(stream, packets)
    if matrix is not None:
        a, b, _, c, d = matrix[:5].tolist()
        mirrored = a * d - b * c < 0
        if mirrored:
            a, b = -a, -b
        turns = round(-math.atan2(b, a) / (math.pi / 2)) % 4
    height, width = (frame.width, frame.height) if turns % 2 else (frame.height, frame.width)
    components = frame.format.components
    depth = frame.format.name.startswith("gray") and 8 < components[0].bits <= 16
    depth = depth and not frame.format.name.startswith("grayf")
    return Picture(
        height, width, 1 if depth else 3, "uint16" if depth else "uint8", turns, mirrored
    )
