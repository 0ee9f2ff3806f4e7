"""Re-encodes one video for random access, and checks the result against the original."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType

from lazyclip._codec import geometry
from lazyclip._decode.playback import play
from lazyclip._index.index import Index
from lazyclip._index.scan import scan
from lazyclip._io.source import LocalFile
from lazyclip._sources.frame_source import Video
from lazyclip.errors import DamagedVideoError

# Any other extension gets MP4 inside: the rest lose timestamps, or need a demuxer to read.
_CONTAINERS = {".mkv": "matroska", ".webm": "webm", ".mov": "mov"}
_BT601, _LIMITED_RANGE = 6, 1


class Settings(NamedTuple):
    """The defaults come from examples/benchmarks/optimize.py."""

    size: tuple[int, int] | None = None
    keyframe_interval: int = 4
    crf: int = 20


class Recipe(NamedTuple):
    encoder: str
    pixel_format: str
    options: dict[str, str]
    lossless: bool


def _recipe(index: Index, container: str, size: tuple[int, int], settings: Settings) -> Recipe:
    interval, source_format = str(settings.keyframe_interval), index.codec.pixel_format
    if source_format.startswith("gray12"):  # What LeRobot stores depth as.
        params = f"lossless=1:keyint={interval}:bframes=0:open-gop=0:scenecut=0:log-level=none"
        return Recipe("libx265", "gray12le", {"x265-params": params, "forced-idr": "1"}, True)
    if index.picture.channels == 1:
        return Recipe("ffv1", "gray16le", {"g": "1", "level": "3"}, True)
    chroma = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
    if container == "webm":
        options = {"g": interval, "crf": str(settings.crf), "b": "0", "cpu-used": "5"}
        return Recipe("libvpx-vp9", chroma, options | {"lag-in-frames": "0"}, False)
    options = {"g": interval, "bf": "0", "sc_threshold": "0", "forced-idr": "1"}
    options |= {"preset": "veryfast", "tune": "fastdecode"}
    if source_format and av.VideoFormat(source_format).is_rgb:
        return Recipe("libx264rgb", "rgb24", options | {"qp": "0"}, True)
    return Recipe("libx264", chroma, options | {"crf": str(settings.crf)}, False)


def _frames(video: Video, size: tuple[int, int]) -> Iterator[Any]:
    for planes in play(video, 0, video.length(), interleaved=True):
        yield geometry.resize(geometry.upright(planes, video.index.picture), size)


def _to_av(frame: Any, recipe: Recipe) -> av.VideoFrame:
    if len(frame) == 1:
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(frame[0]), recipe.pixel_format)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(frame.transpose(1, 2, 0)), "rgb24")


def reencode(
    video: Video,
    path: Path,
    suffix: str,
    settings: Settings,
    *,
    keyframes: Collection[int] = (),
    threads: int = 1,
    advance: Callable[[int], object] = lambda frames: None,
) -> float:
    """Write `video` to `path`, and return the mean squared error of its frames.

    `keyframes` are forced in addition to the regular ones. `advance` counts each frame twice.
    """
    index, picture = video.index, video.index.picture
    size = settings.size or (picture.height, picture.width)
    container = _CONTAINERS.get(suffix.lower(), "mp4")
    recipe = _recipe(index, container, size, settings)
    rate = Fraction(index.fps or 30).limit_denominator(1001)
    # Muxers refuse equal timestamps, so move repeats one tick on.
    steps = np.arange(len(index))
    ticks = (np.maximum.accumulate(index.ticks - steps) + steps).tolist()
    last_duration = ticks[-1] - ticks[-2] if len(ticks) > 1 else 1 / (rate * index.time_base)
    durations = iter([*np.diff(ticks).tolist(), max(1, round(last_duration))])
    with av.open(f"file:{path}", "w", container) as output:
        stream: Any = output.add_stream(recipe.encoder, rate, recipe.options)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = size, recipe.pixel_format
        stream.time_base = context.time_base = index.time_base
        context.thread_count, context.thread_type = threads, "FRAME"
        if recipe.pixel_format.startswith("yuv"):
            context.colorspace, context.color_range = _BT601, _LIMITED_RANGE

        def write(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = next(durations)
                output.mux(packet)

        for number, pixels in enumerate(_frames(video, size)):
            frame = _to_av(pixels, recipe)
            frame.pts, frame.time_base = ticks[number], index.time_base
            if number in keyframes:
                frame.pict_type = PictureType.I
            write(frame)
            advance(1)
        write(None)
    source = LocalFile(str(path))
    return _compare(video, Video(source, scan(source)), size, recipe.lossless, advance)


def _squared_error(one: Any, other: Any) -> float:
    difference = one.astype(np.float32).ravel() - other.ravel()
    return float(np.einsum("i,i", difference, difference)) / len(difference)


def _compare(
    original: Video,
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
    wanted = chain(_frames(original, size), [None])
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
