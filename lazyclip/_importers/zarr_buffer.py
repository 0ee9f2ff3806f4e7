"""The Zarr replay buffers of Diffusion Policy and UMI: arrays of all episodes, end to end."""

from __future__ import annotations

import sys
import zipfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers.arrays import LazyArray, add_camera, add_column, add_observation
from lazyclip._importers.source import (
    SHIFT,
    Reading,
    SourceDataset,
    files_under,
    library,
    only,
    stamp,
)
from lazyclip._io.names import natural_key
from lazyclip._reference.build import nearest_frames
from lazyclip._sources import catalog
from lazyclip._writing import pixels
from lazyclip._writing.episode import Entry, Episode
from lazyclip._writing.video import read_frames
from lazyclip.errors import BackendError, InvalidVideoError, LazyClipError

_ENDS = "meta/episode_ends/"
_NOT_OBSERVED = {"action": "action", "timestamp": "timestamp", "stage": "stage"}
_NOT_OBSERVED |= {"reward": "next.reward", "done": "next.done"}
_UMI = [
    f"robot{n}_{part}"
    for n in (0, 1)
    for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")
]
_NO_ACTION = (
    "UMI stores no action. As in its own loader, each row's action is that row's pose and gripper "
    "width. --shift-rows makes it the following row's, and --action names other columns."
)


def _zarr() -> Any:
    if sys.version_info < (3, 11) or library("zarr").__version__.startswith("2."):
        raise BackendError(
            "Reading Zarr needs zarr 3, and so Python 3.11 or later. Convert in an environment "
            'of its own, with `pip install ".[convert]"`. The result opens in this one.'
        )
    return library("zarr")


def _open(path: Path) -> tuple[Any, Callable[[str], bool]] | None:
    """The root group, and a test of whether the store has a key."""
    if path.is_dir():
        if not (path / _ENDS).is_dir():
            return None
        store = _zarr().storage.LocalStore(path, read_only=True)
        return _zarr().open_group(store, mode="r"), lambda key: (path / key).exists()
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
    # The archive may be of the store's folder, and not of its contents.
    tops = sorted({name.partition(_ENDS)[0] for name in names if _ENDS in name}, key=len)
    if not tops:
        return None
    store = _zarr().storage.ZipStore(path, mode="r")
    return _zarr().open_group(store, mode="r", path=tops[0]), names.__contains__


def find(path: Path, _: Reading) -> SourceDataset | None:
    if path.is_dir() and not (path / _ENDS).is_dir():
        path = only([*path.glob("*.zarr"), *path.glob("*.zarr.zip")], "Zarr stores") or path
    if (opened := _open(path)) is None:
        return None
    root, has = opened
    codecs = ["imagecodecs_jpeg2k", "imagecodecs_jpegxl"]
    library("imagecodecs.numcodecs").register_codecs(codecs, verbose=False)
    members = sorted(root["data"].members(max_depth=None), key=lambda pair: natural_key(pair[0]))
    arrays = {name.replace("/", "."): m for name, m in members if getattr(m, "shape", None)}
    bounds = [0, *root["meta/episode_ends"][:].tolist()]
    for name, array in arrays.items():
        if array.shape[0] != bounds[-1] or bounds != sorted(bounds):
            raise InvalidVideoError(
                f"{path}: data/{name} has {array.shape[0]} rows, but meta/episode_ends does not "
                "rise to that number. Restore the dataset."
            )
    stored = files_under(path) if path.is_dir() else [path]
    mark = ascii((len(stored), max(file.stat().st_mtime_ns for file in stored), str(path)))
    # On a real robot, the frames are videos beside the store.
    beside = path.parent / "videos"
    has_videos = path.name == "replay_buffer.zarr" and beside.is_dir() and "timestamp" in arrays
    entries = []
    for number, (start, stop) in enumerate(pairwise(bounds)):
        videos = files_under(beside / str(number), "*.mp4") if has_videos else []
        load = partial(_load, arrays, has, start, stop, videos)
        entries.append(Entry(f"episode {number}", mark + stamp(*videos), load))
        stored += videos
    fps = None
    if "timestamp" in arrays and bounds[-1] > 1:
        period = float(np.median(np.diff(arrays["timestamp"][:1000].ravel())))
        fps = round(1 / period, 2) if 0.001 <= period <= 1 else None
    if "action" not in arrays and _UMI[0] in arrays:
        return SourceDataset("UMI Zarr", entries, stored, fps, _UMI, _UMI, [(SHIFT, _NO_ACTION)])
    return SourceDataset(
        "Diffusion Policy Zarr", entries, stored, fps, ["state", "robot_eef_pose", *_UMI]
    )


def _load(
    arrays: dict[str, Any], has: Callable[[str], bool], start: int, stop: int, videos: list[Path]
) -> Episode:
    episode = Episode(stop - start)
    for name, array in arrays.items():
        # Zarr does not tell a lost chunk from one that it skipped for holding only zeros.
        rows, absent = LazyArray.of(array, start, stop), _absent_chunk(array, has, start, stop)
        if absent and pixels.is_camera(name, array.shape[1:], array.dtype):
            rows.read = partial(_refuse, absent)  # Not now: the user may leave the camera out.
        elif absent:
            episode.notes.append(
                f"Chunks of data/{name} are absent, and are read as {array.fill_value or 0}. If "
                "the dataset was copied only in part, those values are wrong."
            )
        if name in _NOT_OBSERVED:
            add_column(episode, _NOT_OBSERVED[name], rows)
        else:
            add_observation(episode, name, rows)
    for path in videos:
        _add_video(episode, path, arrays["timestamp"][start:stop].ravel())
    return episode


def _refuse(chunk: str, *_: int) -> np.ndarray:
    raise InvalidVideoError(f"the chunk {chunk} is missing, so frames would be blank")


def _absent_chunk(array: Any, has: Callable[[str], bool], start: int, stop: int) -> str | None:
    sizes = array.shards or array.chunks
    others = [-(-whole // size) for whole, size in zip(array.shape[1:], sizes[1:], strict=True)]
    for first in range(start // sizes[0], -(-stop // sizes[0])):
        keys = [array.metadata.encode_chunk_key((first, *rest)) for rest in np.ndindex(*others)]
        if keys and not any(has(f"{array.path}/{key}") for key in keys):
            return f"{array.path}/{keys[0]}"
    return None


def _add_video(episode: Episode, path: Path, times: np.ndarray) -> None:
    """A video starts with its episode. Each row takes the frame nearest to its time."""
    try:
        _, video = catalog.describe(path)
        frames = nearest_frames(video.index.seconds(), times - times[0], None, str(path))
    except LazyClipError as error:
        raise InvalidVideoError(str(error)) from error
    add_camera(
        episode, f"camera_{path.stem}", len(times), lambda a, b: read_frames(video, frames[a:b])
    )
