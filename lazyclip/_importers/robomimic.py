"""robomimic, and LIBERO and Isaac Lab, which have its layout: a group `data/demo_N` per episode."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import LazyArray, text
from lazyclip._importers.episode import FLIP, LEFT_OUT, ROTATE, SHIFT, SourceEpisode
from lazyclip._importers.source import Reading, SourceDataset, stamp
from lazyclip._io.names import natural_key
from lazyclip._writing.episode import Entry

_RENAMED = {"actions": "action", "rewards": "next.reward", "dones": "next.done"}
_STATE = [f"observation.robot?_{part}" for part in ("eef_pos", "eef_quat", "gripper_qpos")]
_LIBERO_STATE = ["observation.ee_states", "observation.gripper_states"]
_TURNED = (
    "Frames are turned by 180 degrees, as the LIBERO evaluators of LeRobot, openpi and OpenVLA "
    "turn the simulator's. That shows the scene mirrored, and --flip shows it as it is."
)
_FLIPPED_BACK = "These LIBERO files were flipped when they were made, so that is undone first."
_LATE = (
    "LIBERO takes each row's observation after that row's action. The rows are paired as stored, "
    "as in its own loader. --shift-rows pairs each observation with the action that followed it."
)
_REPLAYED = (
    "These LIBERO files have no attributes, so they are taken for replayed ones, whose frames are "
    "usually turned already. If the contact sheet is upside down, convert with --rotate-180."
)


def find(path: Path, choices: Reading) -> SourceDataset | None:
    files = hdf5.candidates(path)
    first = hdf5.first_readable(files)
    if not hdf5.has_groups(first, "data") or not _demos(first["data"]):
        return None
    mapping: dict[str, str] = {}
    entries = hdf5.entries_of(path, files, partial(_listed, choices, mapping))
    is_libero = _is_libero(first["data"], first["data"][_demos(first["data"])[0]])
    name = "LIBERO" if is_libero else "robomimic"
    return SourceDataset(name, entries, files, usual_fps=20, mapping=mapping)


def _demos(data: Any) -> list[str]:
    return sorted((name for name in data if name.startswith("demo")), key=natural_key)


def _is_libero(data: Any, demo: Any) -> bool:
    has_its_keys = all(f"obs/{key}" in demo for key in ("ee_states", "gripper_states"))
    return "problem_info" in data.attrs or has_its_keys


def _listed(choices: Reading, mapping: dict[str, str], path: Path, name: str) -> list[Entry]:
    """It also adds what the file has beside its episodes to `mapping`."""
    file, mark = hdf5.open_file(path), stamp(path)
    data, demos = file["data"], _demos(file["data"])
    masks = {}
    for split, listed in hdf5.arrays(file.get("mask", {})).items():
        if listed.gap:
            raise ValueError(listed.gap)
        masks[split], mapping[f"/mask/{split}"] = set(map(text, listed.whole())), "a split"
    others = [f"/{key}" for key in file if key not in ("data", "mask")]
    others += [f"/data/{key}" for key in data.keys() - set(demos)]
    others += [f"/@{key}" for key in file.attrs] + [f"/data@{key}" for key in data.attrs]
    mapping |= dict.fromkeys(others, f"{LEFT_OUT}, as it belongs to no episode")
    for key in data.attrs.keys() & {"env_args", "problem_info", "macros_image_convention"}:
        mapping[f"/data@{key}"] = "used to read the episodes"
    fps = (hdf5.json_attribute(data, "env_args").get("env_kwargs") or {}).get("control_freq")
    entries = []
    for demo in demos:
        splits = tuple(split for split, members in masks.items() if demo in members)
        load = partial(_load, choices, path, demo)
        entries.append(Entry(f"{name}:{demo}", mark, load, splits, fps=fps and float(fps)))
    return entries


def _follow_libero(episode: SourceEpisode, data: Any, path: Path) -> None:
    episode.state = _LIBERO_STATE
    if "problem_info" not in data.attrs:
        episode.advice[ROTATE] = _REPLAYED
        words = re.sub(r".*SCENE\d+_", "", path.stem.removesuffix("_demo"))
        episode.tasks = episode.tasks or words.replace("_", " ")
        return
    episode.needs[ROTATE], episode.advice[SHIFT] = _TURNED, _LATE
    if text(data.attrs.get("macros_image_convention")) == "opencv":
        episode.needs[FLIP] = _FLIPPED_BACK


def _load(choices: Reading, path: Path, name: str) -> SourceEpisode:
    data = hdf5.open_file(path)["data"]
    demo = data[name]
    found, is_libero = hdf5.arrays(demo), _is_libero(data, demo)
    observed = {key[4:]: found.pop(key) for key in list(found) if key.startswith("obs.")}
    following = {key[9:]: found.pop(key) for key in list(found) if key.startswith("next_obs.")}
    if is_libero and "robot_states" in found:
        observed["robot_states"] = found.pop("robot_states")  # It is taken with the observation.
    if not observed and "states" in found:
        observed["states"] = found.pop("states")  # A raw download has nothing else.
    counted = found.get("actions") or next(iter(observed.values()), None) or found["actions"]
    has_final = bool(following) and observed.keys() <= following.keys()
    episode = SourceEpisode(choices, counted.shape[0], has_final)
    episode.state = _STATE
    said = hdf5.json_attribute(data, "problem_info").get("language_instruction")
    # LIBERO can leave it in pieces, and in quotes.
    episode.tasks = "".join(said or "").strip('"')
    episode.tasks = episode.tasks or hdf5.json_attribute(demo, "ep_meta").get("lang") or ""
    _add_observations(episode, observed, following)
    for key, rows in found.items():
        if key in _RENAMED:
            episode.add_column(_RENAMED[key], rows)
        else:
            episode.add_extra(key, rows)
    hdf5.add_attributes(episode, demo, used=["@num_samples"])
    if is_libero:
        _follow_libero(episode, data, path)
    episode.tasks = episode.tasks or hdf5.json_attribute(data, "env_args").get("env_name", "")
    return episode


def _add_observations(
    episode: SourceEpisode, observed: dict[str, LazyArray], following: dict[str, LazyArray]
) -> None:
    for key, rows in following.items():
        if not (episode.has_final and key in observed):
            episode.leave_out(rows.origin, "obs and next_obs have different keys")
        elif rows.shape[0] != observed[key].shape[0]:
            raise ValueError(f"{rows.origin} and {observed[key].origin} differ in length")
        else:
            episode.mapping[rows.origin] = "its last row is the final observation"
            if not _follows(observed[key], rows):
                episode.notes.append(
                    "next_obs differs from the next row of obs. Only its last is kept."
                )
    for key, rows in observed.items():
        episode.add_observation(
            key, rows.then_last_of(following[key]) if episode.has_final else rows
        )


def _follows(rows: LazyArray, following: LazyArray) -> bool:
    """Vectors are compared in every row, and frames in the first."""
    count = rows.shape[0] if len(rows.shape) <= 2 and rows.dtype.kind == "f" else 2
    if rows.shape[0] < 2 or rows.dtype.kind not in "biuf" or rows.shape != following.shape:
        return True
    if rows.gap or following.gap:
        return True
    return np.array_equal(rows.read(1, count), following.read(0, count - 1), equal_nan=True)
