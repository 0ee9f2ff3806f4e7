"""ALOHA, ACT and Mobile ALOHA: a file for each episode, with raw or JPEG frames."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from lazyclip._importers import hdf5
from lazyclip._importers.arrays import add_column, add_extra, add_observation, holds_images
from lazyclip._importers.source import OPENCV_JPEG, SWAP, Reading, SourceDataset, stamp
from lazyclip._writing.episode import ACTION, Entry, Episode


def find(path: Path, _: Reading) -> SourceDataset | None:
    first = hdf5.first_readable(files := hdf5.candidates(path))
    if first is None or "action" not in first or not hasattr(first.get("observations"), "keys"):
        return None
    entries = hdf5.entries_of(path, files, _listed)
    is_jpeg = any(map(holds_images, hdf5.arrays(first["observations"]).values()))
    notices = [(SWAP, OPENCV_JPEG.format("ALOHA"))] * is_jpeg
    return SourceDataset("ALOHA", entries, files, state=["qpos"], notices=notices, usual_fps=50)


def _listed(path: Path, name: str) -> list[Entry]:
    hdf5.open_file(path)
    return [Entry(name, stamp(path), partial(_load, path))]


def _load(path: Path) -> Episode:
    found = hdf5.arrays(hdf5.open_file(path))
    found.pop("compress_len", None)  # Its order of cameras is not stored, and JPEGs end themselves.
    episode = Episode(found["action"].shape[0])
    add_column(episode, ACTION, found.pop("action"))
    for key, rows in found.items():
        if (name := key.removeprefix("observations.")) != key:
            add_observation(episode, name, rows, camera=name.removeprefix("images."))
        else:
            add_extra(episode, key, rows)
    return episode
