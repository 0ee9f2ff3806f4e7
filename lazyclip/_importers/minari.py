"""Minari: T + 1 observations for T actions, in one HDF5 file or in a table for each episode."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import LazyArray, holds_images
from lazyclip._importers.episode import INSTRUCTIONS, SourceEpisode
from lazyclip._importers.limits import MAX_ARRAY_BYTES, MAX_EPISODES
from lazyclip._importers.source import (
    Reading,
    SourceDataset,
    files_under,
    reading,
    stamp,
    unreadable,
)
from lazyclip._io import files
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip._writing import kinds
from lazyclip._writing.episode import Entry
from lazyclip.errors import InvalidVideoError

# Attributes that follow from an episode's rows.
_COUNTS = ["id", "total_steps", *(f"rewards_{s}" for s in ("sum", "mean", "std", "min", "max"))]
_RENAMED = {
    "actions": "action",
    "rewards": "next.reward",
    "terminations": "next.terminated",
    "truncations": "next.truncated",
}


def find(path: Path, choices: Reading) -> SourceDataset | None:
    near = (
        [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else [path / "data", path]
    )
    folder = next((folder for folder in near if (folder / "metadata.json").is_file()), None)
    if folder is None:
        return None
    metadata = files.read_json(str(folder / "metadata.json"))
    if not {"total_episodes", "total_steps"} <= metadata.keys():
        return None
    for key in ("env_spec", "observation_space", "action_space"):  # Each is JSON inside a string.
        with files.expecting(f"{folder / 'metadata.json'} ({key})"):
            metadata[key] = json.loads(metadata.get(key) or "{}")
    name = metadata["env_spec"].get("id") or metadata.get("dataset_id", "")
    with files.expecting(f"{folder / 'metadata.json'} (total_episodes)"):
        declared = len(range(metadata["total_episodes"]))
    MAX_EPISODES.check(declared, str(folder / "metadata.json"))
    entries = {}
    if metadata.get("data_format", "hdf5") == "hdf5":
        file = folder / "main_data.hdf5"
        with reading(file):
            numbers = [int(key.removeprefix("episode_")) for key in hdf5.open_file(file)]
        mark = stamp(file)
        for n in numbers:
            entries[n] = Entry(f"episode_{n}", mark, partial(_from_hdf5, choices, file, n))
    else:
        for n in [int(inner.name) for inner in folder.iterdir() if inner.name.isdecimal()]:
            table = folder / str(n) / f"part-0.{metadata['data_format']}"
            load = partial(_from_table, choices, table, metadata)
            entries[n] = Entry(f"episode_{n}", stamp(table, table.with_name("metadata.json")), load)
    # The count is stale if a collector was stopped, and then episodes go on past it.
    fault = f"it is missing from {folder}"
    numbers = sorted({*range(declared), *entries})
    listed = [entries.get(n) or unreadable(f"episode_{n}", fault) for n in numbers]
    return SourceDataset("Minari", listed, files_under(folder), str(name))


def _from_hdf5(choices: Reading, path: Path, number: int) -> SourceEpisode:
    group = hdf5.open_file(path)[f"episode_{number}"]
    found = {re.sub(r"\._index_(\d+)", r".\1", k): rows for k, rows in hdf5.arrays(group).items()}
    episode = _episode(choices, found)
    used = [f"@{name}" for name in _COUNTS]
    hdf5.add_attributes(
        episode, group, used + [f"rewards{name.replace('rewards_', '')}" for name in used]
    )
    return episode


def _from_table(choices: Reading, path: Path, metadata: dict[str, Any]) -> SourceEpisode:
    if not path.exists():
        raise InvalidVideoError(f"{path} does not exist")
    pa = files.arrow()
    if path.suffix == ".parquet":
        parquet = pa.parquet.ParquetFile(path)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        MAX_ARRAY_BYTES.check(sum(group.total_byte_size for group in groups), str(path))
        MAX_FRAMES.check(parquet.metadata.num_rows, str(path))
        table = parquet.read(use_threads=False)
    else:
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    table.validate(full=True)  # Arrow trusts a file's offsets.
    found: dict[str, LazyArray] = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        space = metadata.get(f"{name.removesuffix('s')}_space", {})
        # Every column is as long as the observations, so the others end in padding.
        found |= _leaves(name, column[:-1] if name in _RENAMED else column, space)
    episode, about = _episode(choices, found), path.with_name("metadata.json")
    for name, value in files.read_json(str(about)).items() if about.exists() else ():
        if name in _COUNTS:
            episode.mapping[f"@{name}"] = hdf5.USED
        else:
            episode.add_attribute(f"@{name}", name, value)
    return episode


def _leaves(name: str, column: Any, space: dict[str, Any]) -> dict[str, LazyArray]:
    if not files.arrow().types.is_struct(column.type):
        count, shape = len(column), space.get("shape", [-1])
        if not hasattr(column, "value_lengths") or np.ptp(column.value_lengths().to_numpy()):
            return {name: LazyArray.of(name, column.to_numpy(zero_copy_only=False))}
        return {name: LazyArray.of(name, column.flatten().to_numpy(False).reshape(count, *shape))}
    found: dict[str, LazyArray] = {}
    subspaces = space.get("subspaces", {})
    if isinstance(subspaces, list):
        subspaces = {str(position): subspace for position, subspace in enumerate(subspaces)}
    for field, child in zip(column.type, column.flatten(), strict=True):
        subspace = subspaces.get(field.name, {})
        shape = (field.metadata or {}).get(b"shape")  # Of an info, which has no space.
        if shape:
            subspace = {"shape": [int(size) for size in shape.split(b",")]}
        found |= _leaves(f"{name}.{field.name}", child, subspace)
    return found


def _episode(choices: Reading, found: dict[str, LazyArray]) -> SourceEpisode:
    length = found["rewards"].shape[0]
    episode = SourceEpisode(choices, length, has_final=True)
    for key, rows in found.items():
        group, dot, name = key.partition(".")
        is_text = rows.dtype == object and name in ("mission", *INSTRUCTIONS)
        if is_text and episode.add_instruction(rows.origin, episode.checked(rows).whole()):
            continue
        if group == "observations":
            episode.add_observation(name or "state", rows, camera=name or "pixels")
        elif group in _RENAMED:
            episode.add_column(_RENAMED[group] + dot + name, rows)
        elif group != "infos" or rows.shape[0] != length + 1:
            episode.add_extra(f"next.info.{name}" if group == "infos" else key, rows)
        elif holds_images(rows) or kinds.kind_of(name, rows.shape[1:], rows.dtype):
            episode.add_observation(f"info.{name}", rows)
        else:  # The first is the reset's.
            values = episode.checked(rows).whole()
            episode.add_column(f"info.{name}", LazyArray.of(rows.origin, values[:-1]))
            episode.add_column(f"next.info.{name}", LazyArray.of(rows.origin, values[1:]))
    ended = episode.columns["next.terminated"], episode.columns["next.truncated"]
    episode.columns["next.done"] = np.logical_or(*ended)
    return episode
