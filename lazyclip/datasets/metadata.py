"""What a LeRobot dataset's `meta` folder says."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lazyclip._index.index import Ints
from lazyclip._io import files, paths
from lazyclip._io.locate import exists, list_files, open_source
from lazyclip._io.progress import for_each_file
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip.errors import InvalidVideoError, LazyClipWarning, UsageError, VideoNotFoundError

VERSIONS = ("v2.0", "v2.1", "v3.0")
_EPISODES_PATH = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"
_VIDEO_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")

Stats = dict[str, dict[str, torch.Tensor]]


class Claims(NamedTuple):
    """Where the metadata puts each episode of a camera, in the order of `episodes`."""

    paths: list[str]
    start_seconds: NDArray[np.float64]
    stop_seconds: NDArray[np.float64]  # Infinite where the episode has the file to itself.


class LeRobotMetadata:
    """The description of a LeRobot dataset. It reads `meta/` alone: no data and no video.

    Args:
        root: The dataset's folder or URL, which holds `meta/info.json`.

    Attributes:
        root: The folder as an absolute path, or the URL.
        info: The contents of `meta/info.json`.
        version: "v2.0", "v2.1" or "v3.0".
        fps: Steps per second.
        features: The dtype, shape and names of each column and camera.
        cameras: The names of the features that are videos or images.
    """

    # The gaps in `tasks`, once that has been read.
    _unlisted_tasks: Sequence[int] = ()

    def __init__(self, root: paths.PathLike) -> None:
        self.root = paths.absolute(root).rstrip("/")
        path = self._path("meta/info.json")
        try:
            self.info = files.read_json(path)
        except VideoNotFoundError:
            raise VideoNotFoundError(
                f"{path} does not exist. Give the folder of a LeRobot dataset, which holds meta/ "
                "and data/. For one on the Hugging Face Hub, give hf://datasets/USER/NAME."
            ) from None
        with files.expecting(path):
            storage = self.info.get("storage_format") or "parquet"
            self.version = "v" + str(self.info["codebase_version"]).removeprefix("v")
            if self.version not in VERSIONS or storage not in ("parquet", "lerobot"):
                raise InvalidVideoError(
                    f"{path} describes a {self.version} dataset stored as {storage}. lazyclip "
                    f"reads {', '.join(VERSIONS)} in parquet and MP4. Convert it with LeRobot."
                )
            self.fps = float(self.info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features: dict[str, dict[str, Any]] = self.info["features"]
            self.cameras = [n for n, f in self.features.items() if f["dtype"] in ("video", "image")]

    def __repr__(self) -> str:
        return f"LeRobotMetadata({self.root!r})"

    @property
    def episodes(self) -> list[int]:
        """The number of each episode, ascending."""
        return self._episodes["episode_index"].tolist()

    @property
    def episode_lengths(self) -> list[int]:
        """The count of steps in each of `episodes`."""
        return self._episodes["length"].tolist()

    @functools.cached_property
    def tasks(self) -> list[str]:
        """The text of each task, at its `task_index`."""
        path = self._path("meta/tasks.parquet" if self._packed else "meta/tasks.jsonl")
        with files.expecting(path):
            if self._packed:
                with files.open_parquet(open_source(path)) as parquet:
                    table = parquet.read(use_threads=False).to_pydict()
                texts = table["__index_level_0__" if "task" not in table else "task"]
                pairs = [_task(*pair) for pair in zip(table["task_index"], texts, strict=True)]
            else:
                pairs = files.read_json_lines(path, lambda r: _task(r["task_index"], r["task"]))
            known: dict[int, str] = {}
            for number, text in pairs:
                if known.setdefault(number, text) != text:
                    raise ValueError(f"task_index {number} has two texts")
            count = max(known, default=-1) + 1
            MAX_FRAMES.check(count, path)
            self._unlisted_tasks = [number for number in range(count) if number not in known]
            return [known.get(number, "") for number in range(count)]

    @functools.cached_property
    def stats(self) -> Stats:
        """`stats[column][name]` over the whole dataset: min, max, mean, std and any others."""
        names = ["meta/stats.json", "meta/episodes_stats.jsonl"]
        # A conversion to v2.1 can leave the older file behind, and nothing updates it.
        for name in reversed(names) if self.version == "v2.1" else names:
            if exists(path := self._path(name)):
                with files.expecting(path):
                    whole = name.endswith(".json")
                    found = files.read_json(path) if whole else _pooled(self._episode_stats(path))
                    return _tensors(found, path)
        return {}

    def _episode_stats(self, path: str) -> list[dict[str, Any]]:
        """One entry for each episode. Pooling any other set would give plausible, wrong figures."""
        found = dict(
            files.read_json_lines(path, lambda row: (_whole(row["episode_index"]), row["stats"]))
        )
        episodes = self._episodes["episode_index"][self._episodes["length"] > 0].tolist()
        if lacking := [episode for episode in episodes if episode not in found]:
            raise InvalidVideoError(
                f"{path} has no line for episode {lacking[0]}, so the dataset's statistics are "
                "unknown. Restore the file, or compute them from the steps."
            )
        return [found[episode] for episode in episodes]

    @property
    def _packed(self) -> bool:
        """Whether episodes share files."""
        return self.version == "v3.0"

    def _path(self, relative: str) -> str:
        return f"{self.root}/{relative}"

    def _fill(self, template: str, **fields: Any) -> str:
        with files.expecting(f"{self._path('meta/info.json')} ({template})"):
            relative = self.info[template].format(**fields).replace("\\", "/")
            if ".." in relative.split("/"):
                raise ValueError(f"{relative} lies outside the dataset")
        return self._path(relative)

    def _paths(self, template: str, prefix: str, **fields: str) -> list[str]:
        """The file that `template` gives for each episode."""
        if not self._packed:
            with files.expecting(self._path("meta/info.json")):
                size = _whole(self.info.get("chunks_size") or 1000)
            return [
                self._fill(template, episode_chunk=number // size, episode_index=number, **fields)
                for number in self.episodes
            ]
        with files.expecting(self._path("meta/episodes")):
            columns = (self._episodes[f"{prefix}/{name}"] for name in _VIDEO_FIELDS[:2])
            places = list(zip(*(map(_whole, column.tolist()) for column in columns), strict=True))
        named = {
            (chunk, file): self._fill(template, chunk_index=chunk, file_index=file, **fields)
            for chunk, file in set(places)
        }
        return [named[place] for place in places]

    def _claims(self, camera: str) -> Claims:
        names = self._paths("video_path", f"videos/{camera}", video_key=camera)
        if not self._packed:
            return Claims(names, np.zeros(len(names)), np.full(len(names), np.inf))
        with files.expecting(self._path("meta/episodes")):
            start, stop = (
                self._episodes[f"videos/{camera}/{name}"].astype(np.float64)
                for name in _VIDEO_FIELDS[2:]
            )
        return Claims(names, start, stop)

    @functools.cached_property
    def _episodes(self) -> dict[str, np.ndarray]:
        """The columns of the episode table, sorted by episode."""
        path = self._path("meta/episodes" if self._packed else "meta/episodes.jsonl")
        with files.expecting(path):
            rows = self._episode_tables() if self._packed else files.read_json_lines(path, _episode)
            if not rows:
                raise InvalidVideoError(f"{path} lists no episodes. Restore it, or record some.")
            table = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
            for name in ("episode_index", "length"):
                table[name] = np.array([_whole(value) for value in table[name].tolist()], np.int64)
            numbers, first, counts = np.unique(
                table["episode_index"], return_index=True, return_counts=True
            )
            if (counts > 1).any():
                raise ValueError(f"it lists episode {numbers[counts > 1][0]} twice")
        total = self.info.get("total_episodes")
        if isinstance(total, int) and total > len(numbers):
            warnings.warn(
                f"{path} lists {len(numbers)} episodes, but info.json counts {total}. Those listed "
                "are used. Check that the copy is complete.",
                LazyClipWarning,
                stacklevel=2,
            )
        return {name: column[first] for name, column in table.items()}

    def _episode_tables(self) -> list[dict[str, Any]]:
        wanted = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        wanted += [f"videos/{camera}/{name}" for camera in self.cameras for name in _VIDEO_FIELDS]

        def read(path: str) -> dict[str, Any]:
            with files.open_parquet(open_source(path)) as parquet:
                present = set(parquet.schema_arrow.names)
                table = parquet.read([n for n in wanted if n in present], use_threads=False)
            return {name: table[name].to_numpy() for name in table.column_names}

        found = parquet_files(self._path("meta/episodes")) or self._numbered_episode_tables()
        return for_each_file("Reading episodes", read, found)

    def _numbered_episode_tables(self) -> list[str]:
        """Count upwards, for servers that can't list a folder."""
        found = [self._path(_EPISODES_PATH.format(0, 0))]  # Reading it says why, if it is absent.
        chunk, file = 0, 1
        while True:
            if exists(path := self._path(_EPISODES_PATH.format(chunk, file))):
                found.append(path)
                file += 1
            elif file:
                chunk, file = chunk + 1, 0
            else:
                return found


def parquet_files(folder: str) -> list[str]:
    """Those under `folder`, less hidden ones such as the `._` files that macOS adds."""
    names = (path for path in list_files(folder) if path.endswith(".parquet"))
    return [path for path in names if "/." not in path[len(folder) :]]


def positions_of(numbers: Ints, among: Ints) -> Ints:
    """Where each of `numbers` is in `among`, or -1."""
    order = np.argsort(among)
    found = order[np.minimum(among.searchsorted(numbers, sorter=order), len(among) - 1)]
    return np.where(among[found] == numbers, found, -1)


def chosen(argument: str, asked: Sequence[str], available: Sequence[str], root: str) -> list[str]:
    names = list(dict.fromkeys([asked] if isinstance(asked, str) else asked))
    if unknown := [name for name in names if name not in available]:
        raise UsageError(
            f"{argument} names {unknown}, which is not among those of {root}: {list(available)}."
        )
    return names


def _whole(value: Any) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if number < 0 or not number.is_integer():
        raise ValueError(f"expected a whole number of 0 or more, found {value!r}")
    return int(number)


def _episode(row: dict[str, Any]) -> dict[str, Any]:
    return {name: [_whole(row[name])] for name in ("episode_index", "length")}


def _task(number: Any, text: Any) -> tuple[int, str]:
    if not isinstance(text, str):
        raise ValueError(f"expected the text of task {number}, found {text!r}")
    return _whole(number), text


def _tensors(stats: dict[str, Any], path: str) -> Stats:
    tensors = {
        column: {
            name: torch.from_numpy(np.array(value, np.int64 if name == "count" else np.float32))
            for name, value in entry.items()
        }
        for column, entry in stats.items()
    }
    if spoilt := [c for c, e in tensors.items() if not all(v.isfinite().all() for v in e.values())]:
        warnings.warn(
            f"{path} has null, NaN or infinite statistics for {spoilt}. Compute those from the "
            "steps before normalizing with them.",
            LazyClipWarning,
            stacklevel=4,
        )
    return tensors


def _pooled(episodes: list[dict[str, Any]]) -> dict[str, Any]:
    """The statistics of all steps, from those of each episode."""
    pooled = {}
    for column in dict.fromkeys(column for episode in episodes for column in episode):
        entries = [episode[column] for episode in episodes if column in episode]
        low, high, mean, std, count = (
            np.array([entry[name] for entry in entries], np.float64)
            for name in ("min", "max", "mean", "std", "count")
        )
        centre = np.average(mean, 0, count.ravel())
        pooled[column] = {
            "min": low.min(0),
            "max": high.max(0),
            "mean": centre,
            "std": np.sqrt(np.average(std**2 + (mean - centre) ** 2, 0, count.ravel())),
            "count": count.sum(0),
        }
    return pooled
