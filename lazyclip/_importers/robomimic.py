"""robomimic, and LIBERO, which has its layout: a group `data/demo_N` for each episode."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import LazyArray, add_column, add_extra, add_observation, text
from lazyclip._importers.source import FLIP, SHIFT, Reading, SourceDataset, stamp
from lazyclip._io.names import natural_key
from lazyclip._writing.episode import Entry, Episode

_RENAMED = {"actions": "action", "rewards": "next.reward", "dones": "next.done"}
_STATE = ("robot?_eef_pos", "robot?_eef_quat", "robot?_gripper_qpos")
_LIBERO_STATE = ("ee_states", "gripper_states")
_UPSIDE_DOWN = (
    "LIBERO's frames are usually upside down. They are kept as stored. If the contact sheet shows "
    "that, convert with --flip."
)
_LATE = (
    "LIBERO takes each row's observation after that row's action. The rows are kept as stored. "
    "--shift-rows pairs each observation with the action that followed it."
)


def find(path: Path, _: Reading) -> SourceDataset | None:
    first = hdf5.first_readable(files := hdf5.candidates(path))
    if first is None or not hasattr(first.get("data"), "keys") or not _demos(first["data"]):
        return None
    entries = hdf5.entries_of(path, files, _listed)
    settings = hdf5.json_attribute(first["data"], "env_args").get("env_kwargs") or {}
    fps = settings.get("control_freq")
    if not _is_libero(first["data"]):
        return SourceDataset("robomimic", entries, files, fps, _STATE, usual_fps=20)
    notices = [(FLIP, _UPSIDE_DOWN), (SHIFT, _LATE)]
    return SourceDataset(
        "LIBERO", entries, files, fps, _LIBERO_STATE, notices=notices, usual_fps=20
    )


def _demos(data: Any) -> list[str]:
    return sorted((name for name in data if name.startswith("demo")), key=natural_key)


def _is_libero(data: Any) -> bool:
    return "problem_info" in data.attrs


def _listed(path: Path, name: str) -> list[Entry]:
    file, mark = hdf5.open_file(path), stamp(path)
    masks = {split: set(map(text, demos[()])) for split, demos in file.get("mask", {}).items()}
    return [
        Entry(
            f"{name}:{demo}",
            mark,
            partial(_load, path, demo),
            tuple(split for split, demos in masks.items() if demo in demos),
        )
        for demo in _demos(file["data"])
    ]


def _task(data: Any, demo: Any) -> str:
    said = hdf5.json_attribute(data, "problem_info").get("language_instruction")
    return (
        "".join(said or "").strip('"')  # LIBERO can leave it in pieces, and in quotes.
        or hdf5.json_attribute(demo, "ep_meta").get("lang")
        or hdf5.json_attribute(data, "env_args").get("env_name", "")
    )


def _load(path: Path, name: str) -> Episode:
    data = hdf5.open_file(path)["data"]
    found = hdf5.arrays(demo := data[name])
    observed = {key[4:]: found.pop(key) for key in list(found) if key.startswith("obs.")}
    following = {key[9:]: found.pop(key) for key in list(found) if key.startswith("next_obs.")}
    if _is_libero(data) and "robot_states" in found:
        observed["robot_states"] = found.pop("robot_states")  # It is taken with the observation.
    if not observed and "states" in found:
        observed["states"] = found.pop("states")  # A raw download has nothing else.
    episode = Episode(found["actions"].shape[0], tasks=_task(data, demo))
    episode.has_final = bool(following) and observed.keys() <= following.keys()
    if following and not episode.has_final:
        episode.notes.append("next_obs is left out, as it lacks some of the keys of obs.")
    elif following and not all(_follows(rows, following[key]) for key, rows in observed.items()):
        episode.notes.append("next_obs differs from the next row of obs. Only its last is kept.")
    for key, rows in observed.items():
        if episode.has_final:
            rows = rows.then(LazyArray.of(following[key].read(episode.length - 1, episode.length)))
        add_observation(episode, key, rows)
    for key, rows in found.items():
        if key in _RENAMED:
            add_column(episode, _RENAMED[key], rows)
        else:
            add_extra(episode, key, rows)
    return episode


def _follows(rows: LazyArray, following: LazyArray) -> bool:
    """Vectors are compared in every row, and frames in the first."""
    count = rows.shape[0] if len(rows.shape) <= 2 and rows.dtype.kind == "f" else 2
    if rows.shape[0] < 2 or rows.dtype.kind not in "biuf" or rows.shape != following.shape:
        return True
    return np.array_equal(rows.read(1, count), following.read(0, count - 1), equal_nan=True)
