"""Applies the user's choices to each episode of a source, as it is read."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lazyclip._importers.source import SourceDataset, reading
from lazyclip._io.names import natural_key
from lazyclip._writing import columns, pixels
from lazyclip._writing.episode import ACTION, OBSERVATION, STATE, Entry, Episode, FrameReader
from lazyclip.errors import InvalidVideoError, UsageError


class Conversion(NamedTuple):
    cameras: list[str] | None
    state: list[str]
    action: list[str]
    task: str | None
    fallback_task: str
    flip: bool
    swap_red_blue: bool
    shift_rows: bool

    def applied(self, entry: Entry) -> Entry:
        return entry._replace(load=partial(self._load, entry))

    def _load(self, entry: Entry) -> Episode:
        with reading():
            episode = entry.load()
        if self.cameras is not None:
            if lacking := [name for name in self.cameras if name not in episode.cameras]:
                raise InvalidVideoError(f"it lacks {lacking[0]}")
            episode.cameras = {name: episode.cameras[name] for name in self.cameras}
        episode.check()
        columns.join(episode, ACTION, self.action)
        columns.join(episode, STATE, self.state)
        episode.tasks = self.task or [task or self.fallback_task for task in episode.step_tasks()]
        if self.shift_rows:
            _shift(episode)
        for name, frames in episode.cameras.items():
            episode.cameras[name] = FrameReader(frames.length, partial(self._read, name, frames))
        return episode

    def _read(self, name: str, frames: FrameReader, start: int, stop: int) -> np.ndarray:
        with reading():
            block = frames.read(start, stop)
        if self.swap_red_blue and block.shape[3] == 3 and not pixels.is_depth(name):
            block = np.stack([block[..., channel] for channel in (2, 1, 0)], -1)
        return np.ascontiguousarray(block[:, ::-1]) if self.flip else block


def _shift(episode: Episode) -> None:
    """Pair each observation with the following row's action. The last one becomes the final."""
    rows = episode.length
    episode.length, episode.has_final = rows - 1, True
    for name, values in episode.columns.items():
        episode.columns[name] = values[:rows] if name.startswith(OBSERVATION) else values[1:]
    episode.cameras = {name: f._replace(length=rows) for name, f in episode.cameras.items()}
    if not isinstance(episode.tasks, str):
        episode.tasks = episode.tasks[1:]


def _matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for p in patterns for name in fnmatch.filter(names, OBSERVATION + p)]


def state_columns(source: SourceDataset, sample: Episode, asked: Sequence[str] | None) -> list[str]:
    choices = columns.observed_numbers(sample)
    if asked is not None:
        return columns.chosen("state", asked, choices)
    return _matching(source.state, choices) or columns.usual_state(sample)


def action_columns(
    source: SourceDataset, sample: Episode, asked: Sequence[str] | None
) -> list[str]:
    choices = [name for name, values in sample.columns.items() if values.dtype != object]
    if asked:
        return columns.chosen("action", asked, choices)
    parts = sorted((name for name in choices if name.startswith("action.")), key=natural_key)
    if found := [ACTION] if ACTION in choices else parts or _matching(source.action, choices):
        return found
    raise UsageError(
        f"The source has no action. Name its columns with --action, from: {', '.join(choices)}."
    )
