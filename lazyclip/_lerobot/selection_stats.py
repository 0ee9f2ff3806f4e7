"""Statistics of a buffer's episodes, as its batches give them."""

from __future__ import annotations

import math

import numpy as np
import torch

from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.mixture import Mixture
from lazyclip._lerobot.selection import BOOKKEEPING, Selection
from lazyclip._lerobot.statistics import QUANTILES, Statistics, describe
from lazyclip._lerobot.transitions import Key

_NAMES = ("min", "max", "mean", "std", *QUANTILES)
_FRAMES, _FRAMES_AT_ONCE, _SAMPLES_ACROSS = 512, 16, 64
_VALUES_AT_ONCE = 1 << 26


def statistics_of(mixture: Mixture, selection: Selection) -> dict[Key, Statistics]:
    steps, found = selection.steps, {}
    episodes = np.unique(selection.runs.episode)
    for name in selection.stored:
        key = selection.keys[name]
        if name in steps.cameras:
            values, count = _of_camera(steps, episodes, name)
        elif name in (*BOOKKEEPING, "episode_index", "frame_index", "task"):
            continue
        else:
            first = selection.read([key], episodes[:1], np.zeros(1, np.int64))[key]
            if first.dtype == object:
                continue
            count, shape = int(steps.lengths[episodes].sum()), first.shape[1:]
            values = _of_column(steps, episodes, name, count, math.prod(shape))
            widest = mixture.shape_of(key)
            if widest is not None and widest != shape:
                # Padding is zeros, and normalising must not divide by its spread.
                shape, width = widest, values.shape[1]
                values = np.pad(values, [(0, 0), (0, shape[0] - width)])
                values[_NAMES.index("std"), width:] = 1
            values = values.reshape(-1, *shape)
        found[key] = {name: np.array(values[at], np.float32) for at, name in enumerate(_NAMES)}
        found[key]["count"] = np.array([count])
    return found


def _table(values: np.ndarray) -> np.ndarray:
    """A row for each of `_NAMES`. One column at a time, as describing makes several copies."""
    each = [describe(column[:, None]) for column in values.T]
    return np.array([[found[name][0] for found in each] for name in _NAMES])


def _of_column(steps: Dataset, episodes: Ints, name: str, count: int, width: int) -> np.ndarray:
    tables = [np.empty((len(_NAMES), 0))]
    stride = max(1, _VALUES_AT_ONCE // count)
    for start in range(0, width, stride):
        pieces = [
            steps.column(name, *chunk).reshape(-1, width)[:, start : start + stride].T.copy()
            for chunk in steps.chunks(episodes)
        ]
        tables.append(_table(np.concatenate(pieces, 1).T))
    return np.concatenate(tables, 1)


def _of_camera(steps: Dataset, episodes: Ints, camera: str) -> tuple[np.ndarray, int]:
    """From a grid of samples in evenly spaced frames, so that they are in the frames' own unit."""
    stops = np.cumsum(steps.lengths[episodes])
    positions = np.linspace(0, stops[-1] - 1, min(_FRAMES, stops[-1])).round().astype(np.int64)
    places = stops.searchsorted(positions, "right")
    rows = positions - stops[places] + steps.lengths[episodes[places]]
    # A request for each frame, since files may differ in size.
    pairs = zip(episodes[places, None], rows[:, None], strict=True)
    requests = [steps.request(camera, *pair)._replace(dtype=torch.float32) for pair in pairs]
    reader, samples = Reader(), []
    for first in range(0, len(requests), _FRAMES_AT_ONCE):
        for frame in reader.read(requests[first : first + _FRAMES_AT_ONCE]):
            stride = max(1, max(frame.shape[2:]) // _SAMPLES_ACROSS)
            samples.append(frame[0, :, ::stride, ::stride].flatten(1).clone())
    return _table(torch.cat(samples, 1).numpy().T)[..., None, None], len(positions)
