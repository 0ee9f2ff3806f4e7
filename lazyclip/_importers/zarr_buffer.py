"""The Zarr replay buffers of Diffusion Policy and UMI: arrays of all episodes, end to end."""

from __future__ import annotations

import itertools
import math
import os
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers.arrays import LazyArray
from lazyclip._importers.episode import LEFT_OUT, SHIFT, SourceEpisode
from lazyclip._importers.limits import MAX_ARRAY_BYTES, MAX_EPISODES
from lazyclip._importers.source import (
    Reading,
    SourceDataset,
    files_under,
    library,
    only,
    stamp,
    unreadable,
)
from lazyclip._io.names import natural_key
from lazyclip._reference.build import nearest_frames
from lazyclip._sources import catalog
from lazyclip._writing.episode import STATE, Entry
from lazyclip._writing.kinds import COLOUR
from lazyclip._writing.video import read_frames
from lazyclip.errors import BackendError, InvalidVideoError, LazyClipError

_ENDS, _TIMES = "meta/episode_ends", "data/timestamp"
_NOT_OBSERVED = {"action": "action", "timestamp": "timestamp", "stage": "stage"}
_NOT_OBSERVED |= {"reward": "next.reward", "done": "next.done"}
_UMI = [
    f"observation.robot{n}_{part}"
    for n in (0, 1)
    for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")
]
_MOST_STEPS_PAST_VIDEO = 10  # As in Diffusion Policy's own reader.
_NO_ACTION = (
    "UMI stores no action. As in its own loader, each row's action is that row's pose and gripper "
    "width. --shift-rows makes it the following row's, and --action names other columns."
)
_PUSHT = (
    "observation.state is the agent's position alone, as PushT's image policies get it. The "
    "block's pose is in observation.source_state, and --state state gives both."
)
_SHORT_VIDEO = (
    "A video ends a few steps before its rows. As in Diffusion Policy's own reader, those rows "
    "get its last frame."
)


def _zarr() -> Any:
    if sys.version_info < (3, 11) or library("zarr").__version__.startswith("2."):
        raise BackendError(
            "Reading Zarr needs zarr 3, and so Python 3.11 or later. Convert in an environment "
            'of its own, with `pip install ".[convert]"`. The result opens in this one.'
        )
    return library("zarr")


class _ZarrStore:
    """Its arrays, by their paths. `keys` are its files, and `top` is where the root group is."""

    def __init__(self, path: Path, store: Any, top: str, keys: set[str]) -> None:
        library("imagecodecs.numcodecs").register_codecs(verbose=False)
        root = _zarr().open_group(store, mode="r", path=top)
        self._keys, self.attributes = keys, list(root.attrs)
        members = sorted(root.members(max_depth=None), key=lambda pair: natural_key(pair[0]))
        self.arrays = {name: member for name, member in members if hasattr(member, "shape")}
        # A copy that skips hidden files keeps the chunks, and loses the `.zarray` beside them.
        known = tuple(f"{top}{name}/" for name in self.arrays)
        for key in keys:
            is_chunk = key.startswith(f"{top}data/") and key.rpartition("/")[2][:1].isdigit()
            if is_chunk and not key.startswith(known):
                raise InvalidVideoError(
                    f"{path}: {key} belongs to an array whose description is missing. Copy the "
                    "dataset again, with its hidden files."
                )

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> LazyArray:
        """Zarr does not tell a lost chunk from one that it skipped for holding only zeros."""
        array = self.arrays[name]
        rows, sizes = LazyArray.of(name, array, start, stop), array.shards or array.chunks
        counts = [-(-side // size) for side, size in zip(array.shape, sizes, strict=True)]
        first = start // sizes[0]
        counts[0] = -(-(start + rows.shape[0]) // sizes[0]) - first
        for number in range(math.prod(counts)):
            time, *others = map(int, np.unravel_index(number, counts))
            key = array.metadata.encode_chunk_key((first + time, *others))
            if f"{array.path}/{key}" not in self._keys:
                return rows._replace(gap=f"the chunk {name}/{key} is missing")
        return rows


def _open(path: Path) -> tuple[_ZarrStore, list[Path]] | None:
    """The store, and its files."""
    if (path / _ENDS).is_dir():
        store = _zarr().storage.LocalStore(path, read_only=True)
        # Chunks that are links to one file, as in a download cache, each count.
        files = [
            Path(top, name) for top, _, names in os.walk(path, followlinks=True) for name in names
        ]
        files = sorted(filter(Path.exists, files))
        return _ZarrStore(
            path, store, "", {file.relative_to(path).as_posix() for file in files}
        ), files
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        for member in archive.infolist():
            MAX_ARRAY_BYTES.check(member.file_size, f"{path}: {member.filename}")
    # The archive may be of the store's folder, and not of its contents.
    tops = sorted({name.partition(_ENDS)[0] for name in names if f"{_ENDS}/" in name}, key=len)
    if not tops:
        return None
    return _ZarrStore(path, _zarr().storage.ZipStore(path, mode="r"), tops[0], names), [path]


def _bounds(path: Path, store: _ZarrStore, data: list[str]) -> list[int]:
    MAX_EPISODES.check(math.prod(store.arrays[_ENDS].shape), f"{path}: {_ENDS}")
    ends = store.rows(_ENDS)
    if ends.gap:
        raise InvalidVideoError(f"{path}: {ends.gap}. Restore the dataset.")
    bounds = [0, *map(int, ends.whole())]
    for name in data:
        count = store.arrays[name].shape[0]
        if count != bounds[-1] or bounds != sorted(bounds):
            raise InvalidVideoError(
                f"{path}: {name} has {count} rows, but {_ENDS} does not rise to that number. "
                "Restore the dataset."
            )
    return bounds


def _rate(times: np.ndarray) -> float | None:
    period = float(np.median(np.diff(times.ravel()))) if times.size > 1 else 0
    return round(1 / period, 2) if 0.001 <= period <= 1 else None


def find(path: Path, choices: Reading) -> SourceDataset | None:
    if path.is_dir() and not (path / _ENDS).is_dir():
        path = only([*path.glob("*.zarr"), *path.glob("*.zarr.zip")], "Zarr stores") or path
    opened = _open(path)
    if opened is None:
        return None
    store, files = opened
    data = [name for name, a in store.arrays.items() if name.startswith("data/") and a.shape]
    bounds, mark = _bounds(path, store, data), stamp(*files)
    each = (len(bounds) - 1,)
    attributes = [
        n for n, a in store.arrays.items() if n.startswith("meta/") and a.shape[:1] == each
    ]
    attributes.remove(_ENDS)
    others = [*(store.arrays.keys() - {*data, *attributes}), *(f"@{n}" for n in store.attributes)]
    mapping = dict.fromkeys(sorted(others), f"{LEFT_OUT}, as it belongs to no episode")
    mapping[_ENDS] = "used to read the episodes"
    times = store.rows(_TIMES).whole() if _TIMES in data else np.empty(0)
    # On a real robot, the frames are videos beside the store.
    beside = path.parent / "videos"
    has_videos = path.name == "replay_buffer.zarr" and beside.is_dir() and _TIMES in data
    entries = []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        name, folder = f"episode {number}", beside / str(number)
        videos = [f for f in files_under(folder) if f.suffix == ".mp4"] if has_videos else []
        files += videos
        load = partial(_load, choices, store, data, attributes, number, start, stop, videos)
        if has_videos and not videos:
            entries.append(unreadable(name, f"{folder} has no videos"))
        else:
            entries.append(Entry(name, mark + stamp(*videos), load, fps=_rate(times[start:stop])))
    name = "UMI Zarr" if _is_umi(data) else "Diffusion Policy Zarr"
    return SourceDataset(name, entries, files, mapping=mapping)


def _is_umi(data: list[str]) -> bool:
    return "data/action" not in data and "data/robot0_eef_pos" in data


def _load(
    choices: Reading,
    store: _ZarrStore,
    data: list[str],
    attributes: list[str],
    number: int,
    start: int,
    stop: int,
    videos: list[Path],
) -> SourceEpisode:
    episode = SourceEpisode(choices, stop - start)
    episode.state = [STATE, "observation.robot_eef_pose", *_UMI]
    for origin in data:
        name, rows = origin.removeprefix("data/").replace("/", "."), store.rows(origin, start, stop)
        if name in _NOT_OBSERVED:
            episode.add_column(_NOT_OBSERVED[name], rows)
        else:
            episode.add_observation(name, rows)
    for origin in attributes:
        value = episode.checked(store.rows(origin, number, number + 1)).whole()[0]
        episode.add_attribute(origin, origin.removeprefix("meta/").replace("/", "."), value)
    for path in videos:
        _add_video(episode, path, episode.columns["source.timestamp"].ravel())
    if _is_umi(data):
        episode.action, episode.advice[SHIFT] = _UMI, _NO_ACTION
    state = episode.columns.get(STATE, np.empty(0))
    if (
        state.shape[1:] == (5,)
        and "data/img" in data
        and {"data/keypoint", "data/n_contacts"} & {*data}
    ):
        episode.columns["observation.agent_pos"] = state[:, :2]
        episode.state, episode.advice["state"] = ["observation.agent_pos"], _PUSHT
    return episode


def _add_video(episode: SourceEpisode, path: Path, times: np.ndarray) -> None:
    """A video starts with its episode. Each row takes the frame nearest to its time."""
    times = times - times[0]
    try:
        _, video = catalog.describe(path)
        if video.index.truncated:
            raise InvalidVideoError(f"{path} is cut short")
        shown = video.index.seconds()
        late = times > shown[-1] + 1 / (video.index.fps or 30)
        if late.sum() > _MOST_STEPS_PAST_VIDEO:
            raise InvalidVideoError(f"{path} ends {late.sum()} steps before its rows do")
        frames = nearest_frames(shown, times.clip(max=shown[-1]), None, str(path))
    except LazyClipError as error:
        raise InvalidVideoError(str(error)) from error
    if late.any():
        episode.notes.append(_SHORT_VIDEO)

    def read(start: int, stop: int) -> np.ndarray:
        return read_frames(video, frames[start:stop])

    picture = video.index.picture
    shape = (len(times), picture.height, picture.width, picture.channels)
    rows = LazyArray(f"videos/*/{path.name}", shape, np.dtype(picture.dtype), read)
    episode.add_observation(f"camera_{path.stem}", rows, kind=COLOUR)
