"""The datasets that this process has loaded, and which of them some steps are from.

Steps that hold no references have nothing but their numbers to lead back to their dataset.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.metadata import LeRobotMetadata, positions_of
from lazyclip._lerobot.selection import BOOKKEEPING, Selection
from lazyclip._lerobot.table import is_numeric
from lazyclip._lerobot.transitions import OUTCOMES, Key
from lazyclip._runtime.process import per_process
from lazyclip.errors import LazyClipError, LazyClipWarning, UsageError


class DatasetLoad(NamedTuple):
    root: str
    names: tuple[tuple[Key, str], ...]  # LeRobot's name for each key.


class Match(NamedTuple):
    """A dataset that has an episode's steps."""

    load: DatasetLoad
    equal_columns: int
    additions: tuple[Any, ...]  # What it knows of the episode, beyond those steps.


_loads = per_process(dict[DatasetLoad, None], inherited=True)  # A set that keeps its order.


def remember(selection: Selection) -> None:
    _loads()[DatasetLoad(selection.steps.metadata.root, tuple(selection.names.items()))] = None


def recognise(
    columns: Mapping[Key, np.ndarray], episodes: Sequence[Ints]
) -> list[DatasetLoad | None]:
    """Where each of `episodes`, which are rows of `columns`, was loaded from."""
    matches: list[list[Match]] = [[] for _ in episodes]
    for load in list(_loads()) if episodes else ():
        # Loading it gave its warnings, and it may have been deleted since.
        with warnings.catch_warnings(), suppress(LazyClipError):
            warnings.simplefilter("ignore", LazyClipWarning)
            for number, match in _matches(load, columns, episodes):
                matches[number].append(match)
    return [_best(found, rows) for found, rows in zip(matches, episodes, strict=True)]


def _best(matches: list[Match], rows: Ints) -> DatasetLoad | None:
    if not matches:
        return None
    most = max(match.equal_columns for match in matches)
    *rivals, best = (match for match in matches if match.equal_columns == most)
    for rival in rivals:
        if rival.additions != best.additions:
            raise UsageError(
                f"The episode at step {rows[0]:,} is in both {rival.load.root} and "
                f"{best.load.root}, with other tasks, names, splits, rates or final observations. "
                "Save a LeRobotReplayBuffer of the datasets that you mean."
            )
    return best.load


def _matches(
    load: DatasetLoad, columns: Mapping[Key, np.ndarray], episodes: Sequence[Ints]
) -> Iterator[tuple[int, Match]]:
    # Transitions change the flags, so those tell nothing.
    own = {name: columns[key] for key, name in load.names if key in columns and key not in OUTCOMES}
    if not own.keys() >= {"episode_index", "frame_index", *BOOKKEEPING}:
        return
    metadata = LeRobotMetadata(load.root)
    numbers, frames = own.pop("episode_index"), own.pop("frame_index").astype(np.int64)
    firsts = numbers[[rows[0] for rows in episodes]]
    positions = positions_of(firsts, metadata._episodes["episode_index"])
    lengths = np.where(positions < 0, 0, metadata._episodes["length"][positions])
    fits = np.array([frames[rows].max() for rows in episodes]) < lengths
    names = [n for n in own if n in metadata.features and is_numeric(metadata.features[n])]
    if not fits.any() or not set(names) > set(BOOKKEEPING):
        return
    selected = np.unique(positions[fits])
    dataset = Dataset(metadata, selected, [], names, shared=False)
    observations = [name for name in names if name.startswith("observation")]
    dataset.load_finals(observations)
    splits = {name: set(held) for name, held in metadata.splits.items()}
    labels = [metadata.features[name].get("names") for name in sorted(names)]
    general = (metadata.fps, metadata.info.get("robot_type"), list(filter(None, labels)))

    for number in np.flatnonzero(fits).tolist():
        rows, episode = episodes[number], selected.searchsorted(positions[number])
        theirs = dataset.read([*names, "task"], episode, frames[rows])
        equal = [name for name in names if _equal(theirs[name], own[name][rows])]
        if not _is_proof(equal, names, theirs):
            continue
        finals = {}
        if dataset.has_final[episode]:
            finals = dataset.read(observations, episode, lengths[[number]])
        additions = (
            general,
            theirs["task"].tolist(),
            [name for name, held in splits.items() if firsts[number] in held],
            {name: values.tobytes() for name, values in finals.items()},
        )
        yield number, Match(load, len(equal), additions)


def _equal(theirs: np.ndarray, ours: np.ndarray) -> bool:
    return ours.dtype != object and np.array_equal(theirs.ravel(), ours.ravel(), equal_nan=True)


def _is_proof(equal: list[str], names: list[str], theirs: dict[str, Any]) -> bool:
    """Actions and rewards may have been changed, if the observations show where they are from.

    Counters and constants show nothing, as many datasets share those.
    """
    if equal == names:
        return True
    observations = [name for name in names if name.startswith("observation")]
    if not {*BOOKKEEPING, *observations} <= set(equal):
        return False
    floats = [theirs[name] for name in observations if theirs[name].dtype.kind == "f"]
    return any((values != values[0]).any() for values in floats)
