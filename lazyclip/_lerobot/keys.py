"""Where each of LeRobot's columns goes in a tensordict. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._lerobot.transitions import Key
from lazyclip.errors import UsageError

_RENAMED = {"episode_index": "episode", "frame_index": "frame", "task": "language_instruction"}
_CAMERAS = "observation.images."
ASIDE = "lerobot"  # A dataset's own columns go under this where a saved buffer had their key.


def all_names(metadata: LeRobotMetadata) -> list[str]:
    return list(dict.fromkeys([*metadata.features, "episode_index", "frame_index", "task"]))


def _default(name: str) -> Key:
    if name.startswith(_CAMERAS):
        return ("observation", "image", name.removeprefix(_CAMERAS))
    return tuple(_RENAMED.get(name, name).split("."))


def _flat(key: Any) -> Key:
    if isinstance(key, str):
        return (key,)
    if not (isinstance(key, tuple) and key):
        raise UsageError(f"A key in key_map must be a string or a tuple of strings, got {key!r}.")
    return tuple(name for part in key for name in _flat(part))


def beside(key: Key, suffix: str) -> Key:
    return (*key[:-1], f"{key[-1]}_{suffix}")


def keys_for(names: Sequence[str], key_map: Mapping[str, Any]) -> dict[str, Key]:
    """The key of each name.

    A tensor can't hold other keys, so beside `action`, `action.gripper` keeps its dot.
    """
    keys = {name: _flat(key_map.get(name, _default(name))) for name in names}
    leaves = set(keys.values())
    for name, key in keys.items():
        depth = next((n for n in range(1, len(key)) if key[:n] in leaves), None)
        if depth is not None and name not in key_map:
            keys[name] = (*key[: depth - 1], ".".join(key[depth - 1 :]))
    return keys


def usual_keys(metadata: LeRobotMetadata, key_map: Mapping[str, Any]) -> dict[str, Key]:
    """From all the names, so that a column's key does not depend on which others are chosen."""
    saved = dict(metadata._extension.keys)
    # The writer may have joined these from the buffer's own, such as ("action", "arm").
    for name in {"observation.state", "action"} - saved.keys():
        usual = _default(name)
        if any(key[: len(usual)] == usual for key in saved.values()):
            saved[name] = (ASIDE, name)
    return keys_for(all_names(metadata), {**saved, **key_map})


def refuse_clashes(keys: Mapping[str, Key]) -> None:
    owners = {key: name for name, key in keys.items()}
    for name, key in keys.items():
        for depth in range(1, len(key) + 1):
            other = owners.get(key[:depth], name)
            if other != name:
                raise UsageError(
                    f"The columns {name!r} and {other!r} both need the key {key[:depth]}. "
                    "Move one with key_map=."
                )
