"""Minari: T + 1 observations for T actions, in one HDF5 file or in a table for each episode."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import (
    LazyArray,
    add_column,
    add_extra,
    add_observation,
    holds_images,
)
from lazyclip._importers.source import Reading, SourceDataset, files_under, reading, stamp
from lazyclip._io import files
from lazyclip._writing import pixels
from lazyclip._writing.episode import Entry, Episode
from lazyclip.errors import InvalidVideoError

_RENAMED = {
    "actions": "action",
    "rewards": "next.reward",
    "terminations": "next.terminated",
    "truncations": "next.truncated",
}


def find(path: Path, _: Reading) -> SourceDataset | None:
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
        numbers = range(metadata["total_episodes"])
    if metadata.get("data_format", "hdf5") == "hdf5":
        with reading(file := folder / "main_data.hdf5"):
            hdf5.open_file(file)
        reads = [(stamp(file), partial(_from_hdf5, file, n)) for n in numbers]
    else:
        tables = [folder / str(n) / f"part-0.{metadata['data_format']}" for n in numbers]
        reads = [(stamp(table), partial(_from_table, table, metadata)) for table in tables]
    entries = [
        Entry(f"episode_{number}", mark, partial(_load, read, name))
        for number, (mark, read) in enumerate(reads)
    ]
    return SourceDataset("Minari", entries, files_under(folder))


def _from_hdf5(path: Path, number: int) -> dict[str, LazyArray]:
    found = hdf5.arrays(hdf5.open_file(path)[f"episode_{number}"])
    return {re.sub(r"\._index_(\d+)", r".\1", key): rows for key, rows in found.items()}


def _from_table(path: Path, metadata: dict[str, Any]) -> dict[str, LazyArray]:
    if not path.exists():
        raise InvalidVideoError(f"{path} does not exist")
    pa = files.arrow()
    if path.suffix == ".parquet":
        table = pa.parquet.ParquetFile(path).read(use_threads=False)
    else:
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    found: dict[str, LazyArray] = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        space = metadata.get(f"{name.removesuffix('s')}_space", {})
        # Every column is as long as the observations, so the others end in padding.
        found |= _leaves(name, column[:-1] if name in _RENAMED else column, space)
    return found


def _leaves(name: str, column: Any, space: dict[str, Any]) -> dict[str, LazyArray]:
    if not files.arrow().types.is_struct(column.type):
        count, shape = len(column), space.get("shape", [-1])
        if not hasattr(column, "value_lengths") or np.ptp(column.value_lengths().to_numpy()):
            return {name: LazyArray.of(column.to_numpy(zero_copy_only=False))}
        return {name: LazyArray.of(column.flatten().to_numpy(False).reshape(count, *shape))}
    found: dict[str, LazyArray] = {}
    subspaces = space.get("subspaces", {})
    if isinstance(subspaces, list):
        subspaces = {str(position): subspace for position, subspace in enumerate(subspaces)}
    for field, child in zip(column.type, column.flatten(), strict=True):
        subspace = subspaces.get(field.name, {})
        if shape := (field.metadata or {}).get(b"shape"):  # Of an info, which has no space.
            subspace = {"shape": [int(size) for size in shape.split(b",")]}
        found |= _leaves(f"{name}.{field.name}", child, subspace)
    return found


def _load(read: Any, task: str) -> Episode:
    found: dict[str, LazyArray] = read()
    length = found["rewards"].shape[0]
    episode = Episode(length, has_final=True, tasks=task)
    for key, rows in found.items():
        group, dot, name = key.partition(".")
        is_frames = holds_images(rows) or pixels.is_camera(name, rows.shape[1:], rows.dtype)
        if key in ("observations.mission", "observations.instruction") and rows.dtype == object:
            add_column(episode, "task", rows)
            episode.tasks = episode.columns.pop("source.task").tolist()
        elif group == "observations":
            add_observation(episode, name or "state", rows, camera=name or "pixels")
        elif group in _RENAMED:
            add_column(episode, _RENAMED[group] + dot + name, rows)
        elif group == "infos" and rows.shape[0] == length + 1 and is_frames:
            add_observation(episode, f"info.{name}", rows)
        elif group == "infos" and rows.shape[0] == length + 1:  # The first is the reset's.
            values = rows.read(0, length + 1)
            add_column(episode, f"info.{name}", LazyArray.of(values[:-1]))
            add_column(episode, f"next.info.{name}", LazyArray.of(values[1:]))
        else:
            add_extra(episode, f"next.info.{name}" if group == "infos" else key, rows)
    ended = episode.columns["next.terminated"], episode.columns["next.truncated"]
    episode.columns["next.done"] = np.logical_or(*ended)
    return episode
