"""The two ways in which LeRobot counts rows: in the whole dataset, and in the chosen episodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import Dataset

_BOUNDS = ("dataset_from_index", "dataset_to_index")


class AbsoluteToRelative(Mapping[int, int]):
    """From the rows of episodes that begin at the ascending `starts`, to places among them."""

    def __init__(self, starts: Ints, lengths: Ints) -> None:
        self._stops, self._lengths = starts + lengths, lengths
        self._relative_stops = np.cumsum(lengths)

    def __getitem__(self, row: int) -> int:
        episode = self._stops.searchsorted(row, "right")
        if episode == len(self._stops) or self._stops[episode] - row > self._lengths[episode]:
            raise KeyError(row)
        return int(self._relative_stops[episode] - (self._stops[episode] - row))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(map(range, self._stops - self._lengths, self._stops))

    def __len__(self) -> int:
        return int(self._relative_stops[-1])


def repair_bounds(meta: Any, steps: Dataset, filtered: bool) -> Ints:
    """Correct, in memory, the ranges of rows that the trainer's sampler draws from.

    Returns where each chosen episode starts.
    """

    def column(name: str) -> Ints:
        return meta.episodes.with_format("arrow")[:][name].to_numpy()

    numbers = column("episode_index")
    if (np.diff(numbers) < 0).any():
        meta.episodes = meta.episodes.select(np.argsort(numbers), keep_in_memory=True)
    lengths, chosen = steps.metadata._episodes["length"], steps.selected
    starts, stops = map(column, _BOUNDS)
    true_stops = np.cumsum(lengths)
    sound = np.array_equal(stops, true_stops)
    if filtered and not sound and "index" in steps.names:
        # With `episodes=`, ranges go through a mapping, so they may follow an `index` with gaps.
        first = steps.column("index", np.arange(len(chosen)), np.zeros_like(chosen))
        sound = np.array_equal(first, starts[chosen]) and all(starts[1:] >= stops[:-1])
    if not (sound and np.array_equal(stops - starts, lengths)):
        starts, table = true_stops - lengths, meta.episodes.remove_columns(list(_BOUNDS))
        meta.episodes = table.add_column(_BOUNDS[0], starts).add_column(_BOUNDS[1], true_stops)
    return starts[chosen]


def table_order(table: Any, steps: Dataset) -> Ints | None:
    """For each relative row, its place in LeRobot's table. None if that is the same."""
    episodes, frames = (table.data[name].to_numpy() for name in ("episode_index", "frame_index"))
    keys = (episodes.astype(np.int64) << 32) + frames
    if len(keys) == steps.lengths.sum() and (keys[1:] > keys[:-1]).all():
        return None
    order = np.argsort(keys)
    wanted = [(steps.episodes[episode] << 32) + row for episode, row in steps.chunks()]
    return order[keys.searchsorted(np.concatenate(wanted), sorter=order)]
