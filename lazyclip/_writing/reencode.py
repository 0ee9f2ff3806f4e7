"""Re-encodes one video for random access, and checks the result against the original."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType

from lazyclip._codec import geometry
from lazyclip._codec.encoder import EncoderSetup
from lazyclip._decode.driver import play
from lazyclip._index.index import Index
from lazyclip._index.scan import scan
from lazyclip._io.source import LocalFile
from lazyclip._sources.frame_source import Video
from lazyclip.errors import DamagedVideoError

# Any other extension gets MP4 inside: the rest lose timestamps, or need a demuxer to read.
_CONTAINERS = {".mkv": "matroska", ".webm": "webm", ".mov": "mov"}


class Recipe(NamedTuple):
    """The defaults come from benchmarks/optimize.py."""

    size: tuple[int, int] | None = None
    keyframe_interval: int = 4
    crf: int = 20


def _codec(index: Index, container: str) -> tuple[str, bool]:
    """The copy's codec, and whether it is lossless."""
    source = index.codec.pixel_format
    if index.picture.channels == 1:
        return "hevc" if source.startswith("gray12") else "ffv1", True
    return "vp9" if container == "webm" else "h264", bool(source) and av.VideoFormat(source).is_rgb


def _frames(video: Video, size: tuple[int, int], labels: bool = False) -> Iterator[Any]:
    for planes in play(video, 0, video.length(), interleaved=True):
        planes = geometry.upright(planes, video.index.picture)
        if labels:  # Of 16 bits, `resize` takes the nearest sample.
            yield geometry.resize(planes.astype(np.uint16), size).astype(planes.dtype)
        else:
            yield geometry.resize(planes, size)


def reencode(
    video: Video,
    path: Path,
    suffix: str,
    options: Recipe,
    *,
    keyframes: Collection[int] = (),
    labels: bool = False,
    threads: int = 1,
    advance: Callable[[int], object] = lambda frames: None,
) -> float:
    """Write `video` to `path`, and return the mean squared error of its frames.

    `keyframes` are forced in addition to the regular ones. `advance` counts each frame twice.
    With `labels`, lossless video is resized without blending.
    """
    index, picture = video.index, video.index.picture
    size = options.size or (picture.height, picture.width)
    container = _CONTAINERS.get(suffix.lower(), "mp4")
    codec, lossless = _codec(index, container)
    frames = partial(_frames, video, size, labels and lossless)
    crf, resized = (
        None if lossless else options.crf,
        picture._replace(height=size[0], width=size[1]),
    )
    setup = EncoderSetup(codec, crf, options.keyframe_interval, resized, live=False)
    rate = Fraction(index.fps or 30).limit_denominator(1001)
    # Muxers refuse equal timestamps, so move repeats one tick on.
    steps = np.arange(len(index))
    ticks = (np.maximum.accumulate(index.ticks - steps) + steps).tolist()
    last_duration = ticks[-1] - ticks[-2] if len(ticks) > 1 else 1 / (rate * index.time_base)
    durations = iter([*np.diff(ticks).tolist(), max(1, round(last_duration))])
    with av.open(f"file:{path}", "w", container) as output:
        stream: Any = output.add_stream(setup.encoder, rate)
        setup.apply(stream.codec_context)
        stream.time_base = stream.codec_context.time_base = index.time_base
        stream.codec_context.thread_count, stream.codec_context.thread_type = threads, "FRAME"

        def write(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = next(durations)
                output.mux(packet)

        for number, pixels in enumerate(frames()):
            frame = setup.frame(pixels)
            frame.pts, frame.time_base = ticks[number], index.time_base
            if number in keyframes:
                frame.pict_type = PictureType.I
            write(frame)
            advance(1)
        write(None)
    source = LocalFile(str(path))
    return _compare(video, frames(), Video(source, scan(source)), size, lossless, advance)


def _squared_error(one: Any, other: Any) -> float:
    difference = one.astype(np.float32).ravel() - other.ravel()
    return float(np.einsum("i,i", difference, difference)) / len(difference)


def _compare(
    original: Video,
    frames: Iterator[Any],
    copy: Video,
    size: tuple[int, int],
    exact: bool,
    advance: Callable[[int], object],
) -> float:
    def refuse(what: str) -> DamagedVideoError:
        return DamagedVideoError(
            f"The copy of {original.name} {what}, so it was discarded. Please report this."
        )

    if copy.length() != original.length():
        raise refuse(f"has {copy.length()} frames in place of {original.length()}")
    slack = max(copy.index.time_base, original.index.time_base)
    if np.abs(copy.index.seconds() - original.index.seconds()).max() > float(slack) + 1e-9:
        raise refuse("has other timestamps")
    total, before = 0.0, None
    wanted = chain(frames, [None])
    frame: Any = next(wanted)
    for number, (got, after) in enumerate(zip(_frames(copy, size), wanted, strict=True)):
        error = _squared_error(got, frame)
        if exact and error:
            raise refuse(f"is not exact at frame {number}")
        # A frame far closer to a neighbour than to its original is out of place.
        rivals = (_squared_error(got, near) for near in (before, after) if near is not None)
        if error > 40 and error > 4 * min(rivals, default=math.inf):
            raise refuse(f"is out of order at frame {number}")
        total, before, frame = total + error, frame, after
        advance(1)
    return total / copy.length()
