"""Rules that choose frames from a count alone. Pure: they open no video.

Models were trained on the picks of particular float64 formulas, so those are kept as they are
even where integer arithmetic would be tidier.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
import torch

from lazyclip._index.index import Ints
from lazyclip._runtime.arguments import whole_number
from lazyclip.errors import FrameIndexError, UsageError
from lazyclip.sampling import _checks
from lazyclip.sampling.results import VideoMetadata

Generator = torch.Generator | np.random.Generator

# Taken off a walk's period, so that 29.97 fps and float error don't add a frame to each step.
_WALK_SLACK_SECONDS = 1e-4


def _rng(seed: int | Generator | None, generator: Generator | None) -> np.random.Generator:
    if seed is not None and generator is not None:
        raise UsageError("Pass seed or generator, not both.")
    given = generator if seed is None else seed
    if given is None or isinstance(given, torch.Generator):
        # torch's global generator is the one that DataLoader seeds apart in each worker.
        device = "cpu" if given is None else given.device
        return np.random.default_rng(int(torch.randint(2**62, (), generator=given, device=device)))
    if isinstance(given, np.random.Generator):
        return given
    return np.random.default_rng(whole_number("seed", given, lowest=0))


def _spread(first: int, last: int, count: int, rounding: str = "round") -> Ints:
    positions = np.linspace(first, last, count)
    return (np.rint if rounding == "round" else np.floor)(positions).astype(np.int64)


def bin_starts(length: int, count: int) -> Ints:
    """The first frame of each of `count` equal parts."""
    return np.arange(count, dtype=np.int64) * length // count


def dense_indices(num_frames: int, clip_len: int, stride: int = 1, start: int = 0) -> torch.Tensor:
    """`clip_len` frames, `stride` apart, from `start`. Past the end, the last frame repeats.

    >>> dense_indices(10, 4, stride=3, start=4).tolist()
    [4, 7, 9, 9]
    """
    last = whole_number("num_frames", num_frames) - 1
    steps = torch.arange(_checks.count("clip_len", clip_len))
    offsets = steps * min(whole_number("stride", stride), last)
    return (offsets + min(whole_number("start", start, lowest=0), last)).clamp_(max=last)


def uniform_indices(num_frames: int, clip_len: int) -> torch.Tensor:
    """`clip_len` frames, evenly spaced from the first to the last. A short video repeats some.

    >>> uniform_indices(300, 8).tolist()
    [0, 43, 85, 128, 171, 214, 256, 299]
    """
    last = whole_number("num_frames", num_frames) - 1
    return torch.from_numpy(_spread(0, last, _checks.count("clip_len", clip_len)))


def segment_indices(
    num_frames: int,
    clip_len: int,
    train: bool = True,
    *,
    seed: int | None = None,
    generator: Generator | None = None,
) -> torch.Tensor:
    """One frame from each of `clip_len` equal segments: at random if `train`, else the middle.

    Without `seed` or `generator` (torch's or NumPy's), it follows `torch.manual_seed`.

    >>> segment_indices(10, 4, train=False).tolist()
    [1, 3, 6, 8]
    """
    length = whole_number("num_frames", num_frames)
    bounds = _spread(0, length, _checks.count("clip_len", clip_len) + 1, "floor")
    starts = bounds[:-1]
    stops = np.maximum(bounds[1:], starts + 1)
    picks = _rng(seed, generator).integers(starts, stops) if train else (starts + stops) // 2
    return torch.from_numpy(picks)


def fixed_rate_indices(num_frames: int, fps: float, target_fps: float) -> torch.Tensor:
    """The frame nearest to each tick of a `target_fps` clock. No frame is taken twice.

    The step is never rounded, so the picks don't drift at rates such as 29.97.

    >>> fixed_rate_indices(100, 29.97, 1).tolist()
    [0, 30, 60, 90]
    """
    length = whole_number("num_frames", num_frames)
    step = min(max(1.0, _checks.rate("fps", fps) / _checks.rate("target_fps", target_fps)), length)
    ticks = np.arange(_checks.count("num_frames", math.ceil(length / step)))
    picks = np.rint(ticks * step).astype(np.int64)
    return torch.from_numpy(picks[picks < length])


def sample_frames(
    num_total: int,
    num_samples: int,
    mode: Literal["uniform", "random"] = "uniform",
    seed: int | None = None,
    *,
    generator: Generator | None = None,
) -> list[int]:
    """`num_samples` distinct frames in time order, or all of them if there are no more.

    "uniform" includes both ends and rounds down. "random" is seeded as `segment_indices` is.

    >>> sample_frames(100, 8)
    [0, 14, 28, 42, 56, 70, 84, 99]
    """
    _checks.one_of("mode", mode, "uniform", "random")
    length = whole_number("num_total", num_total)
    wanted = _checks.count("num_samples", min(whole_number("num_samples", num_samples), length))
    if wanted == length:
        return list(range(length))
    if mode == "uniform":
        return _spread(0, length - 1, wanted, "floor").tolist()
    return np.sort(_rng(seed, generator).choice(length, wanted, replace=False)).tolist()


def default_sample_indices_fn(
    metadata: VideoMetadata, num_frames: int | None = None, fps: float | None = None, **kwargs: Any
) -> np.ndarray:
    """The rule of `load_video`: frame `floor(k * N / n)` for each k below n.

    n is `num_frames`, else the duration times `fps` (rounded down, and at least 1), else N.
    Other arguments are ignored, so that a wrapper can pass on all of its own.

    >>> default_sample_indices_fn(VideoMetadata(100), num_frames=8).tolist()
    [0, 12, 25, 37, 50, 62, 75, 87]
    """
    length = wanted = whole_number("total_num_frames", metadata.total_num_frames)
    if num_frames is not None:
        wanted = num_frames
    elif fps is not None:
        if not metadata.fps:
            raise UsageError("These frames have no frame rate to resample. Pass num_frames.")
        # In floats, 123 / 30 * 30 is just under 123.
        exact = length / metadata.fps * _checks.rate("fps", fps) + 1e-9
        if exact >= length + 1:
            raise UsageError(
                f"fps={fps} is above the video's own {metadata.fps:g}. Lower it, or pass "
                "num_frames, which repeats frames as needed."
            )
        wanted = max(1, int(exact))
    return bin_starts(length, _checks.count("num_frames", wanted))


def plan_frame_indices(
    total_frames: int,
    fps: float,
    *,
    num_frames: int | None = None,
    target_fps: float | None = None,
    sampling: Literal["uniform", "walk"] = "uniform",
    start_frame: int | None = None,
    end_frame: int | None = None,
    min_frames: int = 1,
    max_frames: int | None = None,
    rounding: Literal["round", "floor"] = "round",
) -> list[int]:
    """The frames that `decode_video_frames` takes, given the same arguments.

    >>> plan_frame_indices(30, 30, target_fps=4, sampling="walk")
    [0, 8, 16, 24, 29]
    """
    _checks.one_of("sampling", sampling, "uniform", "walk")
    _checks.one_of("rounding", rounding, "round", "floor")
    if num_frames is not None and target_fps is not None:
        raise UsageError("num_frames and target_fps are mutually exclusive. Pass one of them.")
    first, last = _frame_range(whole_number("total_frames", total_frames), start_frame, end_frame)
    wanted = length = last - first + 1
    fewest = max(1, whole_number("min_frames", min_frames, lowest=0))
    most = length if max_frames is None else min(length, whole_number("max_frames", max_frames))
    if num_frames is not None:
        wanted = whole_number("num_frames", num_frames)
    elif target_fps is not None:
        fps, target_fps = _checks.rate("fps", fps), _checks.rate("target_fps", target_fps)
        if sampling == "walk":
            step = math.ceil(min((1 / target_fps - _WALK_SLACK_SECONDS) * fps, length))
            walk = np.append(np.arange(first, last, max(1, step)), last)
            return walk[_spread(0, len(walk) - 1, min(len(walk), most))].tolist()
        wanted = round(length * min(target_fps, fps) / fps)
    return _spread(first, last, min(max(wanted, fewest), most), rounding).tolist()


def _frame_range(length: int, start: int | None, end: int | None) -> tuple[int, int]:
    first = 0 if start is None else max(0, whole_number("start_frame", start, -math.inf))
    if first >= length:
        raise FrameIndexError(
            f"start_frame={first} is out of range for {length} frames. Keep it below {length}."
        )
    last = length - 1 if end is None else whole_number("end_frame", end, lowest=0)
    return first, max(first, min(last, length - 1))
