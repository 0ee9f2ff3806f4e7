"""Rules that look at the frames. Each makes one pass, and keeps one number per frame."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lazyclip._decode.reader import Reader
from lazyclip._io.progress import progress
from lazyclip._runtime.arguments import whole_number
from lazyclip.errors import UsageError
from lazyclip.sampling._inputs import Pixels, VideoInput, open_frames
from lazyclip.sampling.rules import bin_starts

Scores = NDArray[np.float64]

# Enough to fill 256 bins. Shrinking also averages away sensor noise, which is not motion.
_THUMBNAIL_PIXELS = 128 * 96


def _batches(frames: VideoInput, reader: Reader, batch_size: int) -> Iterator[Pixels]:
    with progress("Scoring", frames.length, "frame") as advance:
        for batch in frames.batches(reader, batch_size):
            yield batch
            advance(len(batch))


def _thumbnails(frames: VideoInput, size: Sequence[int] | None, backend: str) -> Iterator[Pixels]:
    if size is None:
        scale = min(1.0, math.sqrt(_THUMBNAIL_PIXELS / math.prod(frames.size)))
        size = [max(1, round(side * scale)) for side in frames.size]
    return chain.from_iterable(_batches(frames, Reader(size=size, backend=backend), 16))


def _root_histograms(frame: Pixels, bins: int) -> Scores:
    counts = np.stack([np.bincount(plane.ravel(), minlength=256) for plane in frame])
    return np.sqrt(np.add.reduceat(counts, bin_starts(256, bins), axis=1) / frame[0].size)


def _scene_bounds(
    video: Any, threshold: float, bins: int, min_scene_len: int, backend: str
) -> list[int]:
    """The first frame of each scene, then the length of the video."""
    if not 0 < threshold < 1:
        raise UsageError(f"threshold is a distance between 0 and 1, got {threshold}.")
    bins = whole_number("bins", bins, lowest=2)
    if bins > 256:
        raise UsageError(f"bins can be at most 256, one per level; got {bins}.")
    shortest = whole_number("min_scene_len", min_scene_len)
    frames = open_frames(video)
    roots = (_root_histograms(frame, bins) for frame in _thumbnails(frames, None, backend))
    starts = [0]
    for frame, (before, after) in enumerate(pairwise(roots), 1):
        # The square of the Bhattacharyya distance, in the channel that changed most.
        squared = 1 - (before * after).sum(axis=1).min()
        if squared > threshold**2 and frame - starts[-1] >= shortest:
            starts.append(frame)
    return [*starts, frames.length]


def scene_starts(
    video: Any,
    *,
    threshold: float = 0.4,
    bins: int = 256,
    min_scene_len: int = 1,
    backend: str = "auto",
) -> torch.Tensor:
    """The first frame of each scene, from 0 on.

    Args:
        video: Anything that `load_video` takes.
        threshold: A frame starts a scene if its red, green or blue histogram is further than this
            from that of the frame before. The Bhattacharyya distance runs from 0 to 1.
        bins: Per histogram. Fewer are less sensitive to fades and flicker.
        min_scene_len: Ignore a cut until the scene has this many frames.
        backend: "pyav", "torchcodec" or "auto".
    """
    return torch.tensor(_scene_bounds(video, threshold, bins, min_scene_len, backend)[:-1])


def scene_indices(
    video: Any,
    frames_per_scene: int = 2,
    *,
    threshold: float = 0.4,
    bins: int = 256,
    min_scene_len: int = 1,
    backend: str = "auto",
) -> torch.Tensor:
    """`frames_per_scene` frames from each scene, evenly spaced from its first frame.

    A shorter scene gives each of its frames once. The options are those of `scene_starts`.
    """
    wanted = whole_number("frames_per_scene", frames_per_scene)
    scenes = pairwise(_scene_bounds(video, threshold, bins, min_scene_len, backend))
    picks = [start + bin_starts(stop - start, min(wanted, stop - start)) for start, stop in scenes]
    return torch.from_numpy(np.concatenate(picks))


def importance_indices(
    video: Any,
    max_frames: int = 16,
    *,
    score: Callable[[torch.Tensor], Any] | None = None,
    model: torch.nn.Module | None = None,
    size: Sequence[int] | None = None,
    batch_size: int = 16,
    backend: str = "auto",
) -> torch.Tensor:
    """The `max_frames` frames that score highest, in time order. Ties go to the earlier frame.

    The default score is motion: the mean absolute difference from the frame before.

    Args:
        video: Anything that `load_video` takes.
        score: Called with each uint8 `[B, 3, H, W]` batch in turn. It returns B scores.
        model: Gets the batches scaled to 0..1, on its device and in eval mode, through
            `forward_features` if it has that. One output per frame is its score. With more,
            the score is their variance.
        size: `(height, width)` at which frames are scored. By default `score` and `model` get
            them whole, and motion is measured on thumbnails.
        batch_size: The largest B.
        backend: "pyav", "torchcodec" or "auto".
    """
    wanted = whole_number("max_frames", max_frames)
    batch_size = whole_number("batch_size", batch_size)
    if score is not None and model is not None:
        raise UsageError("Pass score or model, not both. A score function can call the model.")
    frames = open_frames(video)
    if score is None and model is None:
        scores = _motion(_thumbnails(frames, size, backend))
    else:
        batches = _batches(frames, Reader(size=size, backend=backend), batch_size)
        with torch.no_grad(), nullcontext(score) if model is None else _scorer(model) as scorer:
            scores = np.concatenate([_scored(scorer, batch, frames.name) for batch in batches])
    if np.isnan(scores).any():
        raise UsageError(
            f"Frame {np.isnan(scores).argmax()} of {frames.name} scored NaN, which has no rank. "
            "Return -inf for a frame that should come last."
        )
    return torch.from_numpy(np.sort(np.argsort(-scores, kind="stable")[:wanted]))


def _motion(frames: Iterable[Pixels]) -> Scores:
    changes = (np.abs(after.astype(np.int16) - before).mean() for before, after in pairwise(frames))
    return np.fromiter(chain([0.0], changes), np.float64)


def _scored(score: Any, batch: Pixels, name: str) -> Scores:
    returned = score(torch.from_numpy(batch))
    try:
        scores = torch.as_tensor(returned, dtype=torch.float64, device="cpu").numpy(force=True)
    except (TypeError, ValueError, RuntimeError):
        scores = None
    if scores is None or scores.size != len(batch):
        raise UsageError(
            f"score was given {len(batch)} frames of {name}, and returned "
            f"{getattr(returned, 'shape', returned)!r:.80}. Return one number per frame."
        )
    return scores.flatten()  # A copy, in case `score` reuses its output.


@contextmanager
def _scorer(model: torch.nn.Module) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, got {model!r:.80}. Pass it as score=.")
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    forward = getattr(model, "forward_features", model)

    def score(frames: torch.Tensor) -> torch.Tensor:
        features = forward(frames.to(like.device, like.dtype) / 255)
        if not isinstance(features, torch.Tensor) or features.shape[:1] != frames.shape[:1]:
            raise UsageError(
                "model must return a tensor with a row per frame, but returned "
                f"{getattr(features, 'shape', type(features))}. Pass score= to pick out the scores."
            )
        if features.numel() == len(frames):
            return features
        features = features.float().squeeze(tuple(range(1, features.ndim)))
        if features.ndim == 2:
            return features.var(dim=1)
        return features.flatten(1, -2).var(dim=1).mean(dim=1)

    # In training mode, batch norm would learn from the video.
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield score
    finally:
        for module, training in modes.items():
            module.training = training
