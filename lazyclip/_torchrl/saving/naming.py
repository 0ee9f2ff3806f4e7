"""Gives a tensordict's keys LeRobot's names. Pure."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from lazyclip._torchrl.saving.stored import Key
from lazyclip._writing.episode import OBSERVATION, STATE, Keys, camera_name, column_name
from lazyclip.errors import UsageError

# The keys at which `load_lerobot` puts the dataset's own columns.
OWN_KEYS = {
    ("episode",): "episode_index",
    ("frame",): "frame_index",
    ("index",): "index",
    ("timestamp",): "timestamp",
    ("task_index",): "task_index",
}
_ASIDE = "lerobot"  # They go under this where the saved steps had such a key.


def own_keys(keys: Collection[Key]) -> dict[str, Key]:
    """Where a dataset's own columns are among these, by name. Empty unless all are there."""
    found: dict[str, Key] = {}
    for key, name in OWN_KEYS.items():
        found[name] = (_ASIDE, name) if (_ASIDE, name) in keys else key
    return found if all(key in keys for key in found.values()) else {}


def shared_names(saved_keys: Sequence[Keys]) -> dict[Key, str]:
    """The names that keys had in all the datasets that steps were loaded from."""
    shared = set.intersection(*(set(each.items()) for each in saved_keys)) if saved_keys else ()
    return {key: name for name, key in shared}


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
    return found | {name: (_ASIDE, name) for key, name in OWN_KEYS.items() if key in taken}
