"""Encodes video, and checks by decoding that it shows the source's frames.

The source is read only once, so the check goes by `SourceSamples` taken while encoding.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType

from lazyclip._codec.encoder import LOSSY_FPS, EncoderSetup
from lazyclip._decode.reader import Reader, Request
from lazyclip._index.scan import scan
from lazyclip._io.source import LocalFile
from lazyclip._sources.frame_source import Video
from lazyclip._writing.pixels import block_length
from lazyclip.errors import DamagedVideoError

FEWEST_PROBES_PER_FRAME, _PROBES_PER_CLIP = 32, 8192
_PROBES_PER_VERDICT = 2048
_FEWEST_COMPARED = 16
# The ticks to a second of the videos that LeRobot's tools cut. They can join only those that agree.
_CUT_TIMESCALE = 90_000
_OWN, _BEFORE, _AFTER = range(3)
_SIDES = np.array([0, -1, 1])
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

# The bytes of a frame, and whether it is a keyframe.
Packet = tuple[bytes, bool]


def _configure(context: Any, setup: EncoderSetup, threads: int) -> None:
    setup.apply(context)
    context.framerate, context.time_base = Fraction(LOSSY_FPS), Fraction(1, LOSSY_FPS)
    context.thread_count, context.thread_type = threads, "FRAME"
    context.flags |= av.codec.context.Flags.global_header


class ClipEncoder:
    """Starts with a keyframe, so clips can be joined. Packets come in the order of the frames."""

    def __init__(self, setup: EncoderSetup, threads: int, keyframes: Collection[int] = ()) -> None:
        self._setup, self._keyframes, self._count = setup, keyframes, 0
        self._context: Any = av.CodecContext.create(setup.encoder, "w")
        _configure(self._context, setup, threads)

    def encode(self, block: np.ndarray, is_last: bool) -> list[Packet]:
        """`block` is `[N, H, W, C]`."""
        packets = []
        for pixels in block:
            frame = self._setup.frame(pixels.transpose(2, 0, 1))
            frame.pts = self._count
            if self._count in self._keyframes:
                frame.pict_type = PictureType.I
            self._count += 1
            packets += self._context.encode(frame)
        if is_last:
            packets += self._context.encode(None)
        return [(bytes(packet), packet.is_keyframe) for packet in packets]


class Muxer:
    """Appends the packets of `ClipEncoder`s to a file."""

    def __init__(self, output: Any, setup: EncoderSetup, rate: Fraction, tick: Fraction) -> None:
        # The stream's own encoder gets no frame. Set up alike, it gives the file its headers.
        self._output, self._stream = output, output.add_stream(setup.encoder, rate)
        _configure(self._stream.codec_context, setup, 1)
        self._stream.time_base = self._tick = tick
        self._time = 0

    def append(self, data: bytes, is_keyframe: bool, ticks: int = 1) -> None:
        packet = av.Packet(data)
        packet.stream, packet.time_base = self._stream, self._tick
        packet.pts = packet.dts = self._time
        packet.duration, packet.is_keyframe = ticks, is_keyframe
        self._output.mux_one(packet)
        self._time += ticks


def fits_cut_timescale(rate: Fraction) -> bool:
    return (_CUT_TIMESCALE / rate).denominator == 1


@contextmanager
def muxing(
    path: Path,
    setup: EncoderSetup,
    rate: Fraction,
    tick: Fraction,
    container: str = "mp4",
    in_dataset: bool = True,
) -> Iterator[Muxer]:
    # With its tables in front, a reader over HTTP finds them in its first request.
    options = {"movflags": "+faststart"} if container in ("mp4", "mov") else {}
    if container == "mp4" and fits_cut_timescale(rate) and in_dataset:
        options["video_track_timescale"] = str(_CUT_TIMESCALE)
    with av.open(f"file:{path}", "w", container, options=options) as output:
        yield Muxer(output, setup, rate, tick)


def checksums(block: np.ndarray) -> list[int]:
    """Of each `[H, W, C]` frame, plane by plane, which is how frames are decoded."""
    return [zlib.crc32(np.ascontiguousarray(frame.transpose(2, 0, 1)).data) for frame in block]


def _places(frames: int, area: int) -> np.ndarray:
    """Random pixels for each frame, and for the frames before the first and after the last."""
    count = max(FEWEST_PROBES_PER_FRAME, _PROBES_PER_CLIP // frames)
    return np.random.default_rng(frames).integers(area, size=(frames + 2, count), dtype=np.int32)


def _probe(block: np.ndarray, rows: np.ndarray, places: np.ndarray, sides: int) -> np.ndarray:
    """The `[N, sides, P, C]` values of the `[N, H, W, C]` frames at `rows` of a clip."""
    down, across = np.divmod(places[1 + rows[:, None] + _SIDES[:sides]], block.shape[2])
    return block[np.arange(len(block))[:, None, None], down, across]


class SourceSamples(NamedTuple):
    """What is remembered of a clip's source frames."""

    # `[frames, sides, P, C]`: each frame at its own places, and if lossy at its neighbours' too.
    probes: np.ndarray
    checksums: list[int]  # Of each frame, if the clip must be exact.


class Sampler:
    def __init__(self, frames: int, shape: tuple[int, ...], dtype: Any, exact: bool) -> None:
        height, width, channels = shape
        self._places, self._exact, self._count = _places(frames, height * width), exact, 0
        self._sides = 1 if exact else len(_SIDES)
        probes = np.empty((frames, self._sides, self._places.shape[1], channels), dtype)
        self.samples = SourceSamples(probes, [])

    def take(self, block: np.ndarray) -> None:
        rows = self._count + np.arange(len(block))
        self.samples.probes[rows] = _probe(block, rows, self._places, self._sides)
        if self._exact:
            self.samples.checksums.extend(checksums(block))
        self._count += len(block)


def refusal(what: str, cause: str) -> DamagedVideoError:
    return DamagedVideoError(
        f"{what} {cause} once written, so it was discarded. If the disk is sound, please report "
        "this."
    )


def open_written(name: str, path: Path, seconds: np.ndarray, tick: float = 0) -> Video:
    """The file must have a frame at each of `seconds`, to within its own tick or the source's."""
    source = LocalFile(str(path))
    video = Video(source, scan(source))
    if video.length() != len(seconds):
        raise refusal(name, f"has {video.length()} frames in place of {len(seconds)}")
    slack = max(tick, float(video.index.time_base)) if tick else 0
    if np.abs(video.index.seconds() - seconds).max() > slack + 1e-6:
        raise refusal(name, "has other timestamps")
    return video


def read_frames(video: Video, frames: np.ndarray) -> np.ndarray:
    """As `[N, H, W, C]`."""
    (decoded,) = Reader().read([Request([video], np.zeros_like(frames), frames)])
    return decoded.numpy().transpose(0, 2, 3, 1)


def _blocks(video: Video, first: int, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of `rows` at a time, with their frames."""
    picture = video.index.picture
    # A multiple of the usual keyframe interval, so that no frame is decoded twice.
    step = 8 * -(-block_length(3 * picture.height * picture.width) // 8)
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        yield some, read_frames(video, first + some)


def compared_rows(count: int, keyframes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a lossy clip to compare, and how many rows each stands for.

    Turning a frame into RGB costs more than decoding it. The last frame of a group depends on all
    the others, so with each of those and a sample of the rest, every frame is still decoded.
    """
    chance = np.full(count, min(1, max(1 / 16, _FEWEST_COMPARED / count)))
    chance[keyframes[(keyframes > 0) & (keyframes < count)] - 1] = chance[-1] = 1
    rows = np.flatnonzero(np.random.default_rng(count).random(count) < chance)
    return rows, 1 / chance[rows]


def check(name: str, video: Video, first: int, samples: SourceSamples) -> float:
    """Refuse a clip, from frame `first` on, that is not its source's. Returns its squared error."""
    count, sides, per_frame, channels = samples.probes.shape
    if samples.checksums:
        for rows, block in _blocks(video, first, np.arange(count)):
            if checksums(block[..., :channels]) != samples.checksums[rows[0] : rows[-1] + 1]:
                raise refusal(name, "is not exact")
        return 0.0
    picture = video.index.picture
    places = _places(count, picture.height * picture.width)
    rows, weights = compared_rows(count, video.index.entry_frames.astype(np.int64) - first)
    blocks = _blocks(video, first, rows)
    found = np.concatenate([_probe(block, some, places, sides) for some, block in blocks])
    # Judged a stretch at a time, so that a fault in one part of a long video is not averaged away.
    stretches = max(1, len(rows) * per_frame // _PROBES_PER_VERDICT)
    errors = []
    for stretch in np.array_split(np.arange(len(rows)), min(stretches, len(rows))):
        errors.append(
            _judge(name, found[stretch].astype(np.float32), rows[stretch], samples.probes)
        )
    return float(np.average(np.concatenate(errors), weights=weights))


def _judge(name: str, found: np.ndarray, rows: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Returns each row's mean squared error. Luma decides, as fine colour is lost by design."""

    def distance(source: np.ndarray) -> np.ndarray:
        # Capped, so that a few specks which the encoder dropped can't decide.
        return (((found[:, _OWN] - source) @ _LUMA) ** 2).clip(max=64**2).mean(1)

    last = len(probes) - 1
    before = np.where(rows > 0, distance(probes[rows - 1, _AFTER]), np.inf)
    after = np.where(rows < last, distance(probes[(rows + 1).clip(max=last), _BEFORE]), np.inf)
    if distance(probes[rows, _OWN]).mean() > max(40, 4 * np.minimum(before, after).mean()):
        raise refusal(name, "is a frame out of step")
    given = np.broadcast_to(probes[rows], found.shape)
    if (((found - given) @ _LUMA) ** 2).mean() > 400 + (given @ _LUMA).var():
        raise refusal(name, "does not show the source's frames")
    return ((found - given) ** 2).mean((1, 2, 3))
