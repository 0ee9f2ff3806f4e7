"""Chooses a container's video stream, and describes its codec and its pictures."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, Packet, Picture
from lazyclip._codec.pyav import to_av_packet
from lazyclip._codec.shortage import raise_if_short
from lazyclip._index import mp4
from lazyclip._io.source import ByteSource
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip.errors import InvalidVideoError

# FFmpeg plays text files as terminal art.
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
# FFmpeg cuts the samples of these into packets anew.
_REPARSED = ("mpeg1video", "mpeg2video", "vc1")


def choose(
    source: ByteSource, container: InputContainer, wanted: int | None
) -> tuple[VideoStream, Codec]:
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
    codec = _codec_of(videos[wanted])
    MAX_FRAME_PIXELS.check(codec.width * codec.height, source.name)
    # FFmpeg probed it by decoding. Short of memory, it leaves facts out and says nothing.
    raise_if_short(None, codec.width, codec.height)
    return videos[wanted], codec


def _codec_of(stream: VideoStream) -> Codec:
    context = stream.codec_context
    context.thread_count = 1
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


def track_of(source: ByteSource, stream: VideoStream) -> mp4.TrackFacts:
    """The stream as an MP4 track. It lists packets if they are all that a decoder needs."""
    track, context = mp4.track(source, stream.id), stream.codec_context
    # A still image in the same file can have the track's id.
    same = track.samples == stream.frames and stream.time_base == Fraction(1, track.timescale or 1)
    plain = same and context.name not in _REPARSED and context.pix_fmt != "pal8"
    return track if plain else track._replace(packets=None)


def _display_matrix(stream: VideoStream, packets: Iterable[Packet]) -> np.ndarray | None:
    """PyAV shows the container's matrix only on frames from the stream's own decoder."""
    context = stream.codec_context
    for packet in packets:
        context.flush_buffers()
        try:
            for frame in context.decode(to_av_packet(packet)) + context.decode(None):
                side_data = frame.side_data.get("DISPLAYMATRIX")
                return None if side_data is None else np.frombuffer(bytes(side_data), np.int32)
        except av.FFmpegError as error:
            raise_if_short(error, context.width, context.height)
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
