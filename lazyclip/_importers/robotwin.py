"""RoboTwin: a file for each episode, in either of its two layouts.

The older has `observation/CAMERA/rgb` and `joint_action/`. The newer has `vision/CAMERA/colors`,
`state/` and `action/`.
"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import JPEG, LazyArray, first_image, text
from lazyclip._importers.episode import SHIFT, SWAP, SourceEpisode
from lazyclip._importers.source import Reading, SourceDataset, stamp
from lazyclip._io.files import read_json
from lazyclip._writing.episode import OBSERVATION, Entry, camera_name
from lazyclip._writing.kinds import DEPTH
from lazyclip.errors import InvalidVideoError

_SIDES = ("left", "right")
_OLDER_JOINTS = [f"joint_action.{side}_{part}" for side in _SIDES for part in ("arm", "gripper")]
_NEWER_JOINTS = [f"{side}_{part}_joint_states" for side in _SIDES for part in ("arm", "ee")]
_RATE = "additional_info/frequency"
_TRUE_COLOURS = b"XPL-RGB1"  # A JPEG's comment.
_OPENCV = "Red and blue are exchanged, as RoboTwin writes its JPEGs through OpenCV."
_SAME_ROW = (
    "Each row's action is the following row's joint_action, as in RoboTwin's own loader, and the "
    "last row is the final observation."
)
_WORDINGS = "the task: the first of its wordings"


def _is_newer(file: Any) -> bool:
    return hdf5.has_groups(file, "vision", "state", "action")


def find(path: Path, choices: Reading) -> SourceDataset | None:
    files = hdf5.candidates(path)
    first = hdf5.first_readable(files)
    if not (hdf5.has_groups(first, "joint_action", "observation") or _is_newer(first)):
        return None

    def listed(path: Path, name: str) -> list[Entry]:
        file, mark = hdf5.open_file(path), stamp(path, _instructions(path))
        fps = float(hdf5.scalar(file[_RATE])) if _RATE in file else None
        load = _load_newer if _is_newer(file) else _load_older
        return [Entry(name, mark, partial(load, choices, path), fps=fps)]

    return SourceDataset("RoboTwin", hdf5.entries_of(path, files, listed), files)


def _instructions(path: Path) -> Path:
    return path.parent.parent / "instructions" / f"{path.stem}.json"


def _add_observation(episode: SourceEpisode, name: str, rows: LazyArray) -> None:
    owner, _, part = name.rpartition(".")
    if part in ("depth", "depths"):
        episode.add_observation(name, rows, f"{owner}_depth", kind=DEPTH, unit="mm")
        return
    camera = (owner if part in ("rgb", "colors") else name).replace(".", "_")
    episode.add_observation(name, rows, camera)
    image = first_image(rows)
    if image.startswith(JPEG) and _TRUE_COLOURS not in image.partition(b"\xff\xda")[0]:
        episode.exchanged.add(camera_name(camera))
        episode.needs[SWAP] = _OPENCV


def _take_wording(episode: SourceEpisode, origin: str, wordings: Any) -> None:
    if not isinstance(wordings, list) or not all(isinstance(one, str) for one in wordings):
        raise ValueError(f"{origin} is not a list of texts")
    if wordings:
        episode.tasks, episode.mapping[origin] = wordings[0], _WORDINGS
    else:
        episode.leave_out(origin, "it lists no wording where RoboTwin does")


def _load_older(choices: Reading, path: Path) -> SourceEpisode:
    file = hdf5.open_file(path)
    found = hdf5.arrays(file)
    lengths = [rows.shape[0] for key, rows in found.items() if key.startswith("joint_action.")]
    episode = SourceEpisode(choices, max(lengths))
    episode.state = episode.action = [OBSERVATION + name for name in _OLDER_JOINTS]
    episode.needs[SHIFT] = _SAME_ROW
    if _instructions(path).exists():
        said = read_json(str(_instructions(path)))
        _take_wording(episode, "instructions/*.json", said.get("seen") or said.get("unseen") or [])
    elif _instructions(path).parent.is_dir():
        raise InvalidVideoError(f"{_instructions(path)} is missing")
    for key, rows in found.items():
        _add_observation(episode, key.removeprefix("observation."), rows)
    hdf5.add_attributes(episode, file)
    return episode


def _load_newer(choices: Reading, path: Path) -> SourceEpisode:
    file = hdf5.open_file(path)
    found = hdf5.arrays(file)
    lengths = [rows.shape[0] for key, rows in found.items() if key.startswith("action.")]
    episode = SourceEpisode(choices, max(lengths))
    episode.state = [f"observation.state.{name}" for name in _NEWER_JOINTS]
    episode.action = [f"action.{name}" for name in _NEWER_JOINTS]
    if "instructions" in file:
        _take_wording(episode, "instructions", json.loads(text(hdf5.scalar(file["instructions"]))))
    for key, rows in found.items():
        group, _, name = key.partition(".")
        is_matrix = key.endswith("_matrix") and len(rows.shape) == 2
        if group == "vision" and (key.endswith(".shape") or is_matrix):  # These have no rows.
            episode.add_attribute(rows.origin, name, episode.checked(rows).whole())
        elif group == "vision":
            _add_observation(episode, name, rows)
        elif group == "state":
            episode.add_observation(key, rows)
        elif group == "action":
            episode.add_column(key, rows)
        else:
            episode.add_extra(key, rows)
    hdf5.add_attributes(
        episode, file, ["instructions", _RATE, "data_format_version", "@source_format"]
    )
    return episode
