"""Applies the user's choices, and the corrections that a format needs, to each episode."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazyclip._importers.episode import FLIP, LEFT_OUT, ROTATE, SHIFT, SWAP, SourceEpisode
from lazyclip._importers.source import reading
from lazyclip._io.names import natural_key
from lazyclip._writing import columns, kinds
from lazyclip._writing.episode import ACTION, OBSERVATION, STATE, Entry, Episode, FrameReader
from lazyclip.errors import InvalidVideoError, UsageError

CORRECTIONS = (FLIP, ROTATE, SWAP, SHIFT)
_CALIBRATION = (
    "The frames are turned, flipped or resized, but the cameras' intrinsics are kept as stored."
)


@contextmanager
def _reading(entry: Entry) -> Iterator[None]:
    """A refusal ends the whole conversion, so it must name its episode."""
    try:
        with reading():
            yield
    except UsageError as error:
        raise UsageError(f"{entry.name}: {error}") from error


def loaded(entry: Entry) -> SourceEpisode:
    with _reading(entry):
        episode = entry.load()
    assert isinstance(episode, SourceEpisode)
    return episode


class Conversion(NamedTuple):
    """An option that is None is left to the format."""

    cameras: list[str] | None
    state: list[str]
    action: list[str] | None
    task: str | None
    fallback_task: str
    corrections: Mapping[str, bool | None]
    given: tuple[str, ...]  # The options that the user gave.

    def applied(self, entry: Entry) -> Entry:
        return entry._replace(load=partial(self._load, entry))

    def _load(self, entry: Entry) -> Episode:
        episode = loaded(entry)
        self._choose_cameras(episode)
        episode.check()
        for name, frames in episode.cameras.items():
            episode.cameras[name] = frames._replace(read=partial(_read, entry, frames))
        _refuse_unfilled_rows(episode)
        action = self.action or action_columns(episode, None)
        columns.join(episode, ACTION, action)
        columns.join(episode, STATE, self.state)
        _describe(episode, {ACTION: action, STATE: self.state})
        if "the task" in episode.mapping.values() and not (self.task or all(episode.step_tasks())):
            episode.notes.append(f'Steps with an empty instruction get "{self.fallback_task}".')
        episode.tasks = self.task or [task or self.fallback_task for task in episode.step_tasks()]
        self._correct(episode)
        return episode

    def _choose_cameras(self, episode: SourceEpisode) -> None:
        wanted = list(episode.cameras) if self.cameras is None else self.cameras
        lacking = [name for name in wanted if name not in episode.cameras]
        if lacking:
            raise InvalidVideoError(f"it lacks {lacking[0]}")
        for origin, name in episode.mapping.items():
            if name in episode.cameras and name not in wanted:
                episode.mapping[origin] = f"{LEFT_OUT}, as --cameras does not name it"
        episode.cameras = {name: episode.cameras[name] for name in wanted}
        episode.notes += [note for name, note in episode.camera_notes.items() if name in wanted]

    def _correct(self, episode: SourceEpisode) -> None:
        asked = dict(self.corrections)
        if asked[FLIP] or asked[ROTATE] is not None:  # Then they start from the stored frames.
            asked[FLIP], asked[ROTATE] = bool(asked[FLIP]), bool(asked[ROTATE])
        else:
            asked[FLIP] = None
        colour = {name for name, frames in episode.cameras.items() if frames.kind == kinds.COLOUR}
        exchanged = colour if asked[SWAP] else colour & episode.exchanged
        for name in CORRECTIONS:
            if asked[name] is None and name in episode.needs and (name != SWAP or exchanged):
                option = (ROTATE if name == FLIP else name).replace("_", "-")
                episode.notes.append(f"{episode.needs[name]} --no-{option} turns this off.")
                asked[name] = True
        episode.notes += [
            text for option, text in episode.advice.items() if option not in self.given
        ]
        if asked[SHIFT]:
            _shift(episode)
        _mirror(
            episode, vertically=bool(asked[FLIP]) != bool(asked[ROTATE]), sideways=asked[ROTATE]
        )
        for name in exchanged if asked[SWAP] else ():
            episode.cameras[name] = episode.cameras[name].mapped(_swapped)
        is_moved = asked[FLIP] or asked[ROTATE] or "size" in self.given
        if is_moved and any("intrinsic" in name for name in episode.columns):
            episode.notes.append(_CALIBRATION)


def _read(entry: Entry, frames: FrameReader, start: int, stop: int) -> np.ndarray:
    with _reading(entry):
        return frames.read(start, stop)


def _swapped(block: np.ndarray) -> np.ndarray:
    """Stacking is several times faster than copying a reversed view."""
    return np.stack([block[..., channel] for channel in reversed(range(block.shape[3]))], -1)


def _mirror(episode: Episode, vertically: bool, sideways: Any) -> None:
    """Of every camera, and of the columns that have a value for each pixel."""
    axes = np.flatnonzero([vertically, bool(sideways)])
    if not len(axes):
        return

    def mirrored(rows: np.ndarray, height: int = 0) -> np.ndarray:
        return np.ascontiguousarray(np.flip(rows, tuple(1 + height + axes)))

    episode.cameras = {name: frames.mapped(mirrored) for name, frames in episode.cameras.items()}
    for name, values in episode.columns.items():
        height = kinds.height_axis(values.shape[1:], episode.sizes)
        if height is not None:
            episode.columns[name] = mirrored(values, height)


def _shift(episode: Episode) -> None:
    """Pair each observation with the following row's action. The last one becomes the final."""
    rows = episode.length
    episode.length, episode.has_final = rows - 1, True
    for name, values in episode.columns.items():
        episode.columns[name] = values[:rows] if name.startswith(OBSERVATION) else values[1:]
    episode.cameras = {name: f._replace(length=rows) for name, f in episode.cameras.items()}
    if not isinstance(episode.tasks, str):
        episode.tasks = episode.tasks[1:]


def _refuse_unfilled_rows(episode: Episode) -> None:
    """A recorder that sets aside room for a whole episode leaves zeros if it is stopped."""
    names = [*columns.observed_numbers(episode), *({ACTION} & episode.columns.keys())]
    readers = [frames.read for frames in episode.cameras.values()]

    def is_blank(row: int) -> bool:
        if any(np.any(episode.columns[name][row]) for name in names):
            return False
        return not any(read(row, row + 1).any() for read in readers)

    if readers and len(names) > 1 and is_blank(episode.length - 1) and not is_blank(0):
        raise InvalidVideoError("its last frames and numbers are all zeros, as if never written")


def _describe(episode: Episode, joined: Mapping[str, list[str]]) -> None:
    """Add to the mapping what kind each camera is, and which columns were joined."""
    for origin, name in episode.mapping.items():
        fate = name
        if name in episode.cameras:
            frames = episode.cameras[name]
            fate += f" ({frames.kind} in {frames.unit})" if frames.unit else f" ({frames.kind})"
        if joined.get(name) and joined[name] != [name]:
            fate = columns.displaced(name)
        for target, parts in joined.items():
            if name in parts and parts != [target]:
                fate += f", and part of {target}"
        episode.mapping[origin] = fate


def _matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]


def state_columns(sample: SourceEpisode, asked: Sequence[str] | None) -> list[str]:
    choices = columns.observed_numbers(sample)
    if asked is not None:
        return columns.chosen("state", asked, choices)
    return _matching(sample.state, choices) or columns.usual_state(sample)


def action_columns(sample: SourceEpisode, asked: Sequence[str] | None) -> list[str]:
    choices = [name for name, values in sample.columns.items() if values.dtype != object]
    if asked:
        return columns.chosen("action", asked, choices)
    parts = sorted((name for name in choices if name.startswith("action.")), key=natural_key)
    found = _matching(sample.action, choices) or _matching([ACTION], choices) or parts
    if not found:
        raise UsageError(
            f"The source has no action. Name its columns with --action, from: {', '.join(choices)}."
        )
    return found
