"""RoboTwin: a file for each episode, with JPEG strings under `observation/CAMERA/rgb`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import add_observation
from lazyclip._importers.source import OPENCV_JPEG, SHIFT, SWAP, Reading, SourceDataset, stamp
from lazyclip._io.files import read_json
from lazyclip._writing.episode import Entry, Episode

_JOINTS = [
    f"joint_action.{side}_{part}" for side in ("left", "right") for part in ("arm", "gripper")
]
_SAME_ROW = (
    "RoboTwin's joint_action gives both the state and the action, so in each row the two are "
    "equal. Its own policies learn the following row's, which --shift-rows gives."
)


def find(path: Path, _: Reading) -> SourceDataset | None:
    first = hdf5.first_readable(files := hdf5.candidates(path))
    if first is None or not all(
        hasattr(first.get(k), "keys") for k in ("joint_action", "observation")
    ):
        return None
    entries = hdf5.entries_of(path, files, _listed)
    notices = [(SWAP, OPENCV_JPEG.format("RoboTwin")), (SHIFT, _SAME_ROW)]
    return SourceDataset("RoboTwin", entries, files, state=_JOINTS, action=_JOINTS, notices=notices)


def _instructions(path: Path) -> Path:
    return path.parent.parent / "instructions" / f"{path.stem}.json"


def _listed(path: Path, name: str) -> list[Entry]:
    hdf5.open_file(path)
    return [Entry(name, stamp(path, _instructions(path)), partial(_load, path))]


def _load(path: Path) -> Episode:
    file = hdf5.open_file(path)
    episode = Episode(max(rows.shape[0] for rows in hdf5.arrays(file["joint_action"]).values()))
    if _instructions(path).exists():  # It has many wordings of one instruction.
        episode.tasks = (read_json(str(_instructions(path))).get("seen") or [""])[0]
    for key, rows in hdf5.arrays(file).items():
        name = key.removeprefix("observation.")
        add_observation(episode, name, rows, camera=name.removesuffix(".rgb").replace(".", "_"))
    return episode
