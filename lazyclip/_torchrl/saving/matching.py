"""Checks whether a dataset has an episode's steps, at the episode and frames that they state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.loaded import DatasetLoad
from lazyclip._lerobot.metadata import LeRobotMetadata, positions_of
from lazyclip._lerobot.selection import BOOKKEEPING
from lazyclip._lerobot.table import is_numeric
from lazyclip._lerobot.transitions import OUTCOMES, Key
from lazyclip._sources.address import Address
from lazyclip._torchrl.saving.survey import BufferContents

_PLACE = ("episode_index", "frame_index")

# A frame, wherever its file is: the file's fingerprint, what is read of it, and the frame's number.
FrameId = tuple[bytes, bytes, int]


def frame_id(address: Address, frame: int) -> FrameId:
    return address.fingerprint, address.extra, frame


class StoredEpisode(NamedTuple):
    rows: Ints
    # Of its first step's references: the datasets that they lead to, and each key's frames.
    roots: set[str]
    frames: dict[Key, set[FrameId]]


class Match(NamedTuple):
    load: DatasetLoad
    cameras: dict[Key, str]  # The keys whose references are to the dataset's frames.
    equal_columns: int
    # What the dataset knows of the episode, beyond the steps.
    tasks: list[str]
    facts: tuple[Any, ...]

    @property
    def strength(self) -> tuple[bool, int]:
        return bool(self.cameras), self.equal_columns


def matches(
    load: DatasetLoad,
    metadata: LeRobotMetadata,
    survey: BufferContents,
    episodes: Sequence[StoredEpisode],
) -> Iterator[tuple[int, Match]]:
    """Each of `episodes` that the dataset is shown to have, by its place among them."""
    numbers, frames = (survey.columns[survey.own[name]].ravel() for name in _PLACE)
    numbers = numbers[[episode.rows[0] for episode in episodes]]
    positions = positions_of(numbers, metadata._episodes["episode_index"])
    lengths = np.where(positions < 0, 0, metadata._episodes["length"][positions])
    fits = np.array([frames[episode.rows].max() for episode in episodes]) < lengths
    if not fits.any() or "task_index" not in metadata.features:
        return
    ours = _numbers(load, metadata, survey)
    is_referred_to = any(load.root in episode.roots for episode in episodes)
    cameras = [name for _, name in load.names if is_referred_to and name in metadata.cameras]
    selected = np.unique(positions[fits])
    dataset = Dataset(metadata, selected, cameras, list(ours), shared=False, allow_misplaced=True)
    observations = [name for name in ours if name.startswith("observation")]
    dataset.load_finals(observations)
    splits = {name: set(held) for name, held in metadata.splits.items()}
    labels = [metadata.features[name].get("names") for name in sorted(ours)]
    general = (metadata.fps, metadata.info.get("robot_type"), list(filter(None, labels)))

    for place in np.flatnonzero(fits).tolist():
        stored, episode = episodes[place], selected.searchsorted(positions[place])
        rows = frames[stored.rows].astype(np.int64)
        theirs = dataset.read([*ours, "task"], episode, rows)
        equal = {name for name in ours if _equal(theirs[name], ours[name][stored.rows])}
        shown = _cameras_shown(dataset, episode, rows, stored) if load.root in stored.roots else {}
        if not (shown or _is_proof(equal, set(ours), theirs)):
            continue
        finals = {}
        if dataset.has_final[episode]:
            finals = dataset.read(observations, episode, lengths[[place]])
        facts = (
            general,
            [name for name, held in splits.items() if numbers[place] in held],
            {name: values.tobytes() for name, values in finals.items()},
        )
        yield place, Match(load, shown, len(equal), theirs["task"].tolist(), facts)


def _numbers(
    load: DatasetLoad, metadata: LeRobotMetadata, survey: BufferContents
) -> dict[str, np.ndarray]:
    """The steps' columns that the dataset has too, by name. Transitions change the flags."""
    keys = {name: key for key, name in load.names if name not in _PLACE and key not in OUTCOMES}
    keys["task_index"] = survey.own["task_index"]
    return {
        name: survey.columns[key]
        for name, key in keys.items()
        if key in survey.columns and name in metadata.features
        if is_numeric(metadata.features[name])
    }


def _cameras_shown(
    dataset: Dataset, episode: Ints, rows: Ints, stored: StoredEpisode
) -> dict[Key, str]:
    found: dict[Key, str] = {}
    for camera in dataset.cameras:
        request = dataset.request(camera, episode, rows[:1])
        first = frame_id(cast(Address, request.videos[0]), int(request.frames[0]))
        found |= {key: camera for key, frames in stored.frames.items() if first in frames}
    return found


def _equal(theirs: np.ndarray, ours: np.ndarray) -> bool:
    return ours.dtype != object and np.array_equal(theirs.ravel(), ours.ravel(), equal_nan=True)


def _is_proof(equal: set[str], names: set[str], theirs: dict[str, Any]) -> bool:
    """Actions and rewards may have been changed, if the observations show where they are from.

    Counters and constants show nothing, as many datasets share those.
    """
    names = names.difference(BOOKKEEPING)
    if "task_index" not in equal or not names:
        return False
    if names <= equal:
        return True
    observations = {name for name in names if name.startswith("observation")}
    floats = [theirs[name] for name in observations if theirs[name].dtype.kind == "f"]
    return observations <= equal and any((values != values[0]).any() for values in floats)
