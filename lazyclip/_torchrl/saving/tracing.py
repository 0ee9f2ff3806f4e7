"""Traces episodes back to the datasets that they were loaded from."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

from lazyclip._index.index import Ints
from lazyclip._io.locate import exists
from lazyclip._lerobot import loaded
from lazyclip._lerobot.keys import usual_keys
from lazyclip._lerobot.loaded import DatasetLoad
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._lerobot.mixture import DATASET, Mixture
from lazyclip._reference.rows import References
from lazyclip._sources import catalog
from lazyclip._torchrl.saving.matching import Match, StoredEpisode, frame_id, matches
from lazyclip._torchrl.saving.origins import LoadedDataset, Origin
from lazyclip._torchrl.saving.stored import Key, StoredSteps
from lazyclip._torchrl.saving.survey import BufferContents
from lazyclip.errors import LazyClipError, LazyClipWarning, UsageError
from lazyclip.ref import holds_references

_MOST_FOLDERS_DOWN = 6


def _root_of(path: str) -> str | None:
    for _ in range(_MOST_FOLDERS_DOWN):
        path = path.rpartition("/")[0]
        if path.rstrip("/").endswith(":"):  # Only a URL's scheme is left.
            break
        if exists(f"{path}/meta/info.json"):
            return path
    return None


def _stored_episode(
    steps: StoredSteps, rows: Ints, root_of: Callable[[str], str | None]
) -> StoredEpisode:
    episode = StoredEpisode(rows, set(), {})
    for key, value in steps.stored(int(rows[0])).items():
        if not holds_references(value) or not value.get("guard").all():
            continue
        found = References.of(value)
        root = root_of(catalog.whereabouts(found.addresses[0]))
        if root is not None and key[0] != "next":
            episode.roots.add(root)
            pairs = zip(found.which.tolist(), found.frames.tolist(), strict=True)
            episode.frames[key] = {frame_id(found.addresses[at], frame) for at, frame in pairs}
    return episode


def _usual_load(
    root: str, metadata: LeRobotMetadata, present: set[Key], referring: set[Key]
) -> DatasetLoad:
    """What another process is taken to have loaded."""
    keys = usual_keys(metadata, {})
    wanted = present | referring
    if not referring <= set(keys.values()):  # References under another key may be any camera's.
        wanted |= {keys[camera] for camera in metadata.cameras}
    names = tuple((key, name) for name, key in keys.items() if key in wanted)
    return DatasetLoad(root, names)


def _best(found: list[Match], rows: Ints, needs_tasks: bool) -> Match | None:
    if not found:
        return None
    strongest = max(match.strength for match in found)
    *rivals, best = (match for match in found if match.strength == strongest)
    for rival in rivals:
        if rival.load.root == best.load.root:
            continue
        if rival.facts != best.facts or (needs_tasks and rival.tasks != best.tasks):
            raise UsageError(
                f"The episode at step {rows[0]:,} is in both {rival.load.root} and "
                f"{best.load.root}, with other tasks, names, splits, rates or final observations. "
                "Save a LeRobotReplayBuffer of the datasets that you mean."
            )
    return best


def _recognised(
    steps: StoredSteps, survey: BufferContents, episodes: Sequence[Ints], needs_tasks: bool
) -> list[LoadedDataset | None]:
    """The candidates are the datasets that references lead to, and those that were loaded here."""
    present, root_of = {*survey.columns, *survey.cameras}, functools.cache(_root_of)
    stored = [_stored_episode(steps, rows, root_of) for rows in episodes]
    roots = sorted({root for episode in stored for root in episode.roots})
    referring = {key for episode in stored for key in episode.frames}
    metadata_at = functools.cache(LeRobotMetadata)
    usual = [_usual_load(root, metadata_at(root), present, referring) for root in roots]
    loads = loaded.loads()
    if all(episode.roots for episode in stored):
        loads = [load for load in loads if load.root in roots]
    found: list[list[Match]] = [[] for _ in episodes]
    for load in usual + loads:
        # Loading it gave its warnings, and it may have been deleted since.
        with warnings.catch_warnings(), suppress(LazyClipError):
            warnings.simplefilter("ignore", LazyClipWarning)
            for place, match in matches(load, metadata_at(load.root), survey, stored):
                found[place].append(match)

    @functools.cache
    def dataset_of(load: DatasetLoad) -> LoadedDataset:
        return LoadedDataset(metadata_at(load.root), dict(load.names), present)

    datasets: list[LoadedDataset | None] = []
    for candidates, rows in zip(found, episodes, strict=True):
        best = _best(candidates, rows, needs_tasks)
        if best is None:
            datasets.append(None)
            continue
        dataset = dataset_of(best.load)
        for key, camera in best.cameras.items():  # The user may have moved it to another key.
            if key in present and camera not in dataset.names.values():
                dataset.names.setdefault(key, camera)
        datasets.append(dataset)
    return datasets


def _of_mixture(
    mixture: Mixture, survey: BufferContents, episodes: Sequence[Ints]
) -> list[LoadedDataset | None]:
    present = {*survey.columns, *survey.cameras}
    each = [LoadedDataset(one.steps.metadata, one.names, present) for one in mixture.selections]
    numbers = [survey.columns[DATASET][rows[0]] if mixture.several else 0 for rows in episodes]
    return [each[number] for number in numbers]


def find_origins(
    steps: StoredSteps, survey: BufferContents, episodes: Sequence[Ints], needs_tasks: bool
) -> list[Origin | None]:
    if not survey.own:
        return [None] * len(episodes)
    if steps.mixture is None:
        datasets = _recognised(steps, survey, episodes, needs_tasks)
    else:
        datasets = _of_mixture(steps.mixture, survey, episodes)
    origins: list[Origin | None] = []
    for rows, dataset in zip(episodes, datasets, strict=True):
        episode = int(survey.columns[survey.own["episode_index"]][rows[0]])
        first, last = map(int, survey.columns[survey.own["frame_index"]][rows[[0, -1]]])
        position = dataset.position_of(episode) if dataset else -1
        if dataset is None or position < 0:
            origins.append(None)
        else:
            dataset.positions.setdefault(position, len(dataset.positions))
            origins.append(Origin(dataset, episode, position, first, last + 1))
    return origins
