"""Re-encodes one video for random access."""

from __future__ import annotations

from collections.abc import Callable, Collection
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from lazyclip._codec import geometry
from lazyclip._codec.encoder import EncoderSetup
from lazyclip._decode.driver import play
from lazyclip._index.index import Index
from lazyclip._sources.frame_source import Video
from lazyclip._writing import pixels, video
from lazyclip._writing.coding import CRF, KEYFRAME_INTERVAL

# Any other extension gets MP4 inside: the rest lose timestamps, or need a demuxer to read.
_CONTAINERS = {".mkv": "matroska", ".webm": "webm", ".mov": "mov"}
_LOSSLESS_PROFILE = bytes([1, 244])  # How an MP4 or Matroska header for High 4:4:4 starts.


class Recipe(NamedTuple):
    size: tuple[int, int] | None = None
    keyframe_interval: int = KEYFRAME_INTERVAL
    crf: int = CRF


def _is_lossless(index: Index) -> bool:
    """Video that was coded in RGB, or in the profile that H.264 needs to lose nothing."""
    source, header = index.codec.pixel_format, index.codec.extradata
    if index.codec.name == "h264" and header[:2] == _LOSSLESS_PROFILE and "444" not in source:
        return True
    return bool(source) and av.VideoFormat(source).is_rgb


def stays_exact(index: Index, labels: bool) -> bool:
    return labels or index.picture.channels == 1 or _is_lossless(index)


def _codec(index: Index, container: str) -> str:
    if index.picture.channels == 1:
        return "hevc" if index.codec.pixel_format.startswith("gray12") else "ffv1"
    return "vp9" if container == "webm" else "h264"


def _durations(index: Index, rate: Fraction) -> list[int]:
    """Of each frame, in ticks. Muxers refuse equal timestamps, so repeats move one tick on."""
    steps = np.arange(len(index))
    durations = np.diff(np.maximum.accumulate(index.ticks - steps) + steps).tolist()
    last = durations[-1] if durations else max(1, round(1 / (rate * index.time_base)))
    return [*durations, last]


def reencode(
    source: Video,
    path: Path,
    suffix: str,
    options: Recipe,
    *,
    keyframes: Collection[int] = (),
    labels: bool = False,
    threads: int = 1,
    advance: Callable[[int], object] = lambda frames: None,
) -> float:
    """Write `source` to `path`, check it, and return the mean squared error of its frames.

    `keyframes` are the bounds of a dataset's episodes, and are forced beside the regular ones.
    With `labels`, the copy is exact, and is resized without blending.
    """
    index, picture, count = source.index, source.index.picture, source.length()
    size = options.size or (picture.height, picture.width)
    container = _CONTAINERS.get(suffix.lower(), "mp4")
    codec, lossless = _codec(index, container), stays_exact(index, labels)
    crf = None if lossless else options.crf
    resized = picture._replace(height=size[0], width=size[1])
    setup = EncoderSetup(codec, crf, options.keyframe_interval, resized, live=False)
    encoder = video.ClipEncoder(setup, threads, keyframes)
    sampler = video.Sampler(count, (*size, picture.channels), picture.dtype, lossless)
    rate = Fraction(index.fps or 30).limit_denominator(1001)
    durations = iter(_durations(index, rate))
    with video.muxing(path, setup, rate, index.time_base, container, bool(keyframes)) as muxer:
        for number, planes in enumerate(play(source, 0, count, interleaved=True)):
            block = geometry.upright(planes, picture).transpose(1, 2, 0)[None]
            block = pixels.resized(block, size, blend=not labels)
            sampler.take(block)
            for data, is_keyframe in encoder.encode(block, number == count - 1):
                muxer.append(data, is_keyframe, next(durations))
            advance(1)
    name = f"The copy of {source.name}"
    copy = video.open_written(name, path, index.seconds(), float(index.time_base))
    return video.check(name, copy, 0, sampler.samples)
