"""ALOHA, ACT and Mobile ALOHA: a file for each episode, with raw or JPEG frames."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import JPEG, first_image
from lazyclip._importers.episode import SHIFT, SWAP, SourceEpisode
from lazyclip._importers.source import Reading, SourceDataset, stamp
from lazyclip._writing.episode import ACTION, Entry, camera_name

_OPENCV = (
    "Red and blue are exchanged, on the assumption that the JPEGs were written through OpenCV, as "
    "ALOHA's are. The files can't tell, so check the contact sheet."
)
_AS_RECORDED = (
    "Observations and actions are paired as they were recorded. On a real robot's data, ACT's own "
    "loader starts each chunk of actions one row earlier."
)
_BASE = (
    "base_action is appended to the action, as in Mobile ALOHA's trainer, but is not smoothed. "
    "--action action leaves it out."
)


def find(path: Path, choices: Reading) -> SourceDataset | None:
    files = hdf5.candidates(path)
    first = hdf5.first_readable(files)
    if not hdf5.has_groups(first, "observations") or "action" not in first:
        return None

    def listed(path: Path, name: str) -> list[Entry]:
        hdf5.open_file(path)
        return [Entry(name, stamp(path), partial(_load, choices, path))]

    return SourceDataset("ALOHA", hdf5.entries_of(path, files, listed), files, usual_fps=50)


def _load(choices: Reading, path: Path) -> SourceEpisode:
    file = hdf5.open_file(path)
    found = hdf5.arrays(file)
    episode = SourceEpisode(choices, found["action"].shape[0])
    episode.state, episode.action = ["observation.qpos"], [ACTION, "base_action"]
    if "base_action" in found:
        episode.advice["action"] = _BASE
    if not file.attrs.get("sim", True):
        episode.advice[SHIFT] = _AS_RECORDED
    for key, rows in found.items():
        name = key.removeprefix("observations.")
        if key == "compress_len":  # Its order of cameras is not stored.
            episode.leave_out(key, "a JPEG shows where it ends", warn=False)
        elif key == ACTION:
            episode.add_column(ACTION, rows)
        elif name == key:
            episode.add_extra(key, rows)
        else:
            camera = name.removeprefix("images.")
            episode.add_observation(name, rows, camera)
            if first_image(rows).startswith(JPEG):
                episode.exchanged.add(camera_name(camera))
                episode.needs[SWAP] = _OPENCV
    hdf5.add_attributes(episode, file, used=["@compress"])
    return episode
