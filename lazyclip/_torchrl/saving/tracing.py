"""Traces episodes back to the datasets that they were loaded from."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lazyclip._index.index import Ints
from lazyclip._io.locate import exists
from lazyclip._lerobot import loaded
from lazyclip._lerobot.keys import all_names, keys_for
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._lerobot.mixture import DATASET
from lazyclip._reference.rows import References
from lazyclip._sources import catalog
from lazyclip._torchrl.saving import naming
from lazyclip._torchrl.saving.origins import LoadedDataset, Origin
from lazyclip._torchrl.saving.stored import StoredSteps
from lazyclip._torchrl.saving.survey import BufferContents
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


def find_origins(
    steps: StoredSteps, survey: BufferContents, episodes: Sequence[Ints]
) -> list[Origin | None]:
    """A buffer knows its datasets. In a tensordict, references or else numbers lead to them."""
    own = naming.own_keys(survey.columns)
    if not own:
        return [None] * len(episodes)
    present = {*survey.columns, *survey.cameras}
    root_of = functools.cache(_root_of)

    @functools.cache
    def of_buffer(number: int) -> LoadedDataset:
        selection = steps.mixture.selections[number]
        names = {key: name for key, name in selection.names.items() if key in present}
        return LoadedDataset(selection.steps.metadata, names)

    @functools.cache
    def at_root(root: str) -> LoadedDataset:
        metadata = LeRobotMetadata(root)
        keys = keys_for(all_names(metadata), metadata._extension.keys)
        return LoadedDataset(metadata, {key: name for name, key in keys.items() if key in present})

    @functools.cache
    def of_load(load: loaded.DatasetLoad) -> LoadedDataset:
        names = {key: name for key, name in load.names if key in present}
        return LoadedDataset(LeRobotMetadata(load.root), names)

    def dataset_of(step: int) -> LoadedDataset | None:
        if steps.mixture is not None:
            return of_buffer(int(survey.columns[DATASET][step]) if steps.mixture.several else 0)
        found = None
        for key, value in steps.stored(step).items():
            if not holds_references(value) or not value.get("guard").all():
                continue
            address = References.of(value).addresses[0]
            root = root_of(catalog.whereabouts(address))
            if root is None:
                continue
            found = at_root(root)
            for camera in found.metadata.cameras if key in present else ():
                # The user may have loaded it under another key.
                if f"/{camera}/" in address.path or address.extra.endswith(camera.encode()):
                    found.names.setdefault(key, camera)
        return found

    datasets = [dataset_of(int(rows[0])) for rows in episodes]
    untraced = [number for number, dataset in enumerate(datasets) if dataset is None]
    loads = loaded.recognise(survey.columns, [episodes[number] for number in untraced])
    for number, load in zip(untraced, loads, strict=True):
        datasets[number] = of_load(load) if load else None

    origins: list[Origin | None] = []
    for rows, dataset in zip(episodes, datasets, strict=True):
        episode = int(survey.columns[own["episode_index"]][rows[0]])
        first, last = map(int, survey.columns[own["frame_index"]][rows[[0, -1]]])
        position = dataset.position_of(episode) if dataset else -1
        if dataset is None or position < 0:
            origins.append(None)
        else:
            dataset.positions.setdefault(position, len(dataset.positions))
            origins.append(Origin(dataset, episode, position, first, last + 1))
    return origins
