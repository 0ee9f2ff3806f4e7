"""Statistics of a buffer's episodes, as its batches give them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.mixture import Mixture
from lazyclip._lerobot.selection import BOOKKEEPING, Selection, as_value
from lazyclip._reference.rows import References

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NAMES = ("min", "max", "mean", "std", *_QUANTILES)
_FRAMES, _FRAMES_AT_ONCE, _SAMPLES_ACROSS = 512, 16, 64
_VALUES_AT_ONCE = 1 << 26


def statistics_of(mixture: Mixture, selection: Selection) -> TensorDict:
    steps, found = selection.steps, TensorDict()
    episodes = np.unique(selection.runs.episode)
    for name in selection.stored:
        key = selection.keys[name]
        if name in steps.cameras:
            values, count = _of_camera(steps, episodes, name)
        elif name in (*BOOKKEEPING, "episode_index", "frame_index", "task"):
            continue
        else:
            first = selection.entry(steps.at(episodes[:1], np.zeros(1, np.int64)), key)
            if first.dtype == object:
                continue
            count, shape = int(steps.lengths[episodes].sum()), first.shape[1:]
            values = _of_column(steps, episodes, name, count, math.prod(shape))
            if (widest := mixture.shape_of(key)) not in (None, shape):
                # Padding is zeros, and normalising must not divide by its spread.
                shape, width = widest, values.shape[1]
                values = np.pad(values, [(0, 0), (0, shape[0] - width)])
                values[_NAMES.index("std"), width:] = 1
            values = values.reshape(-1, *shape)
        entry = dict(zip(_NAMES, torch.from_numpy(values.astype(np.float32)), strict=True))
        found.set(key, TensorDict(entry | {"count": torch.tensor([count])}))
    return found


def _summary(values: np.ndarray) -> list[Any]:
    values = values.astype(np.float64)
    moments = [values.min(), values.max(), values.mean(), values.std()]
    return [*moments, *np.quantile(values, list(_QUANTILES.values()), overwrite_input=True)]


def _of_column(steps: Dataset, episodes: Ints, name: str, count: int, width: int) -> np.ndarray:
    summaries = []
    stride = max(1, _VALUES_AT_ONCE // count)
    for start in range(0, width, stride):
        pieces = [
            steps.at(*chunk).column(name).reshape(-1, width)[:, start : start + stride].T.copy()
            for chunk in steps.chunks(episodes)
        ]
        summaries += [_summary(values) for values in np.concatenate(pieces, 1)]
    return np.array(summaries).T.reshape(len(_NAMES), width)


def _of_camera(steps: Dataset, episodes: Ints, camera: str) -> tuple[np.ndarray, int]:
    """From a grid of samples in evenly spaced frames, so that they are in the frames' own unit."""
    stops = np.cumsum(steps.lengths[episodes])
    positions = np.linspace(0, stops[-1] - 1, min(_FRAMES, stops[-1])).round().astype(np.int64)
    places = stops.searchsorted(positions, "right")
    rows = positions - stops[places] + steps.lengths[episodes[places]]
    references = as_value(steps.at(episodes[places], rows).references(camera))
    reader, samples = Reader(), []
    for some in references.split(_FRAMES_AT_ONCE):
        # A request for each frame, since files may differ in size.
        for frame in reader.read(
            [References.of(one).request(torch.float32) for one in some.split(1)]
        ):
            stride = max(1, max(frame.shape[2:]) // _SAMPLES_ACROSS)
            samples.append(frame[0, :, ::stride, ::stride].flatten(1).clone())
    summaries = [_summary(channel) for channel in torch.cat(samples, 1).numpy()]
    return np.array(summaries).T[..., None, None], len(positions)
