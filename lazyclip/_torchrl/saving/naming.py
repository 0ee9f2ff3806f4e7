"""Gives a tensordict's keys LeRobot's names."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from lazyclip._lerobot import loaded
from lazyclip._lerobot.keys import ASIDE
from lazyclip._lerobot.mixture import Mixture
from lazyclip._torchrl.saving.stored import Key
from lazyclip._writing.episode import (
    BOOKKEEPING,
    OBSERVATION,
    STATE,
    Keys,
    camera_name,
    column_name,
)
from lazyclip.errors import UsageError

# The keys at which `load_lerobot` puts the dataset's own columns.
OWN_KEYS = {
    ("episode",): "episode_index",
    ("frame",): "frame_index",
    ("index",): "index",
    ("timestamp",): "timestamp",
    ("task_index",): "task_index",
}
_NEEDED = {"episode_index", "frame_index", "task_index"}


def own_keys(keys: Collection[Key], mixture: Mixture | None) -> dict[str, Key]:
    """Where a dataset's own columns are among these, by name. Empty if they are no dataset's."""
    usual: dict[str, Key] = {}
    for key, name in OWN_KEYS.items():
        usual[name] = (ASIDE, name) if (ASIDE, name) in keys else key
    if mixture is not None:
        layouts = [mixture.selections[0].keys]
    elif all(key in keys for key in usual.values()):
        layouts = [usual]
    else:
        layouts = [{name: key for key, name in load.names} for load in reversed(loaded.loads())]
    for layout in layouts:
        found = {name: key for name, key in layout.items() if name in usual and key in keys}
        if found.keys() >= _NEEDED:
            return found
    return {}


def shared_names(each: Sequence[Mapping[Key, str]]) -> dict[Key, str]:
    """The names that keys had in all the datasets that steps were loaded from."""
    shared = set.intersection(*(set(names.items()) for names in each)) if each else ()
    return {key: name for key, name in shared if name not in BOOKKEEPING}


def names_for(
    cameras: Collection[Key],
    columns: Mapping[Key, np.ndarray],
    observed: Collection[Key],
    known: Mapping[Key, str],
) -> dict[Key, str]:
    names = {}
    for key in cameras:
        name = ".".join(key).removeprefix(OBSERVATION)
        names[key] = camera_name(name.removeprefix("images.").removeprefix("image."))
        if re.fullmatch(r"\w[\w.-]*", known.get(key, "")):  # It also names a folder.
            names[key] = known[key]
    for key, values in columns.items():
        name = ".".join(key)
        if key in known:
            name = known[key]
        elif key == ("observation",) and ("state",) not in columns and values.dtype != object:
            name = STATE
        elif key in observed:
            name = OBSERVATION + name.removeprefix(OBSERVATION)
        elif key in OWN_KEYS:
            name = f"source.{name}"
        names[key] = column_name(name, values.dtype == object)
    owners: dict[str, Key] = {}
    for key, name in names.items():
        other = owners.setdefault(name, key)
        if other != key:
            raise UsageError(f"{other} and {key} would both be saved as {name}. Rename one.")
    return names


def keys_of(names: Mapping[Key, str]) -> Keys:
    """What makes `load_lerobot` undo `names`. The dataset's own columns make way."""
    found = {name: key for key, name in names.items()}
    taken = {key[:1] for key in names}
    return found | {name: (ASIDE, name) for key, name in OWN_KEYS.items() if key in taken}
