"""What a LeRobot dataset's `meta` folder says."""

from __future__ import annotations

import functools
import hashlib
import math
import re
import string
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import Ints
from lazyclip._io import files, paths
from lazyclip._io.locate import exists, list_files, open_source
from lazyclip._io.progress import for_each_file
from lazyclip._lerobot import depth, hub, stated_stats
from lazyclip._lerobot.counts import whole, whole_numbers
from lazyclip._lerobot.extension import HAS_FINAL, Extension
from lazyclip._lerobot.stated_stats import Stats
from lazyclip._runtime.settings import MAX_EPISODES, MAX_FRAMES
from lazyclip.errors import InvalidVideoError, LazyClipWarning, UsageError, VideoNotFoundError

VERSIONS = ("v2.0", "v2.1", "v3.0")
_EPISODES_PATH = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"
_LONGEST_TEMPLATE, _PADDING = 1024, re.compile(r"(.?[<>^=])?0?\d{0,2}[ds]?")
_VIDEO_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class Files(NamedTuple):
    """Episode i is in `paths[which[i]]`, in the order of `episodes`."""

    paths: list[str]
    which: Ints


class Claims(NamedTuple):
    """Where the metadata puts each episode of a camera, in the order of `episodes`."""

    files: Files
    start_seconds: NDArray[np.float64]
    stop_seconds: NDArray[np.float64]  # Infinite where the episode has the file to itself.


class LeRobotMetadata:
    """The description of a LeRobot dataset. It reads no video, and needs only `meta/`.

    Args:
        root: The dataset's folder or URL, which holds `meta/info.json`; or its id on the Hub.

    Attributes:
        root: The folder as an absolute path, or the URL.
        info: The contents of `meta/info.json`.
        version: Such as "v2.1" or "v3.0".
        fps: Steps per second.
        features: The dtype, shape and names of each column and camera.
        cameras: The names of the features that are videos or images.
    """

    # The gaps in `tasks`, once that has been read.
    _unlisted_tasks: Sequence[int] = ()

    def __init__(self, root: paths.PathLike) -> None:
        self.root = hub.locate(root)
        path = self._path("meta/info.json")
        try:
            self.info = files.read_json(path)
        except VideoNotFoundError:
            raise VideoNotFoundError(
                f"{path} does not exist. Give the folder of a LeRobot dataset, which holds meta/ "
                "and data/. For one on the Hugging Face Hub, give USER/NAME."
            ) from None
        with files.expecting(path):
            storage = self.info.get("storage_format") or "parquet"
            self.version = "v" + str(self.info["codebase_version"]).removeprefix("v")
            in_files = storage in ("parquet", "lerobot")
            if not (re.fullmatch(r"v[23]\.\d+", self.version) and in_files):
                raise InvalidVideoError(
                    f"{path} describes a {self.version} dataset stored as {storage}. lazyclip "
                    f"reads {', '.join(VERSIONS)} in parquet and MP4. Convert it with LeRobot."
                )
            if self.version not in VERSIONS:
                warnings.warn(
                    f"{path} describes a {self.version} dataset, which is newer than lazyclip. It "
                    "is read as the versions before it are, so check a few frames.",
                    LazyClipWarning,
                    stacklevel=2,
                )
            self.fps = float(self.info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features: dict[str, dict[str, Any]] = self.info["features"]
            if not self.features:
                raise ValueError("it lists no features")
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

    @property
    def splits(self) -> dict[str, list[int]]:
        """The episodes of each split that the dataset names."""
        numbers, found = self._episodes["episode_index"], {}
        with files.expecting(f"{self._path('meta/info.json')} (splits)"):
            for name, span in (self.info.get("splits") or {}).items():
                first, stop = map(whole, span.split(":"))
                found[name] = numbers[(first <= numbers) & (numbers < stop)].tolist()
        return found | {name: list(held) for name, held in self._extension.splits.items()}

    def split_episodes(self, fraction: float, seed: int = 0) -> tuple[list[int], list[int]]:
        """Hold out `fraction` of the episodes at random: the rest, and those held out.

        The result depends on the episodes' numbers and `seed` alone, so all ranks agree.
        """
        episodes = self._with_steps()
        if not 0 < fraction < 1 or len(episodes) < 2:
            raise UsageError(
                f"A split needs a fraction between 0 and 1, and two episodes or more; got "
                f"{fraction}, and {self.root} has {len(episodes)}."
            )
        episodes.sort(key=lambda number: hashlib.blake2b(f"{seed} {number}".encode()).digest())
        count = min(max(1, round(fraction * len(episodes))), len(episodes) - 1)
        return sorted(episodes[count:]), sorted(episodes[:count])

    @functools.cached_property
    def tasks(self) -> list[str]:
        """The text of each task, at its `task_index`."""
        path = self._path("meta/tasks.parquet" if self._packed else "meta/tasks.jsonl")
        with files.expecting(path):
            if self._packed:
                with files.open_parquet(open_source(path)) as parquet:
                    MAX_EPISODES.check(parquet.metadata.num_rows, path)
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
            MAX_EPISODES.check(count, path)
            self._unlisted_tasks = [number for number in range(count) if number not in known]
            return [known.get(number, "") for number in range(count)]

    @functools.cached_property
    def stats(self) -> Stats:
        """`stats[column][name]` over the whole dataset: min, max, mean, std and any others.

        Depth is in metres, as it is decoded. Colour is on LeRobot's scale, from 0 to 1.
        """
        names = ["meta/stats.json", "meta/episodes_stats.jsonl"]
        # A conversion to v2.1 can leave the older file behind, and nothing updates it.
        for name in reversed(names) if not self._packed and self.version != "v2.0" else names:
            path = self._path(name)
            if exists(path):
                with files.expecting(path):
                    if name.endswith(".json"):
                        return self._in_metres(stated_stats.of_dataset(path))
                    return self._in_metres(stated_stats.of_episodes(path, self._with_steps()))
        return {}

    def _in_metres(self, stats: Stats) -> Stats:
        for camera in self.cameras:
            feature = self.features[camera]
            if camera in stats and depth.is_depth(feature):
                table = self._files("data_path", "data").paths[0]
                if depth.unit_of_statistics(feature, camera, stats[camera], table) == "mm":
                    for name in stats[camera].keys() - {"count"}:
                        stats[camera][name] /= 1000
        return stats

    def _with_steps(self) -> list[int]:
        return self._episodes["episode_index"][self._episodes["length"] > 0].tolist()

    @property
    def _packed(self) -> bool:
        """Whether episodes share files."""
        return self.version.startswith("v3.")

    def _path(self, relative: str) -> str:
        return f"{self.root}/{relative}"

    def _fill(self, template: str, **fields: Any) -> str:
        with files.expecting(f"{self._path('meta/info.json')} ({template})"):
            _check_template(self.info[template])
            relative = self.info[template].format(**fields).replace("\\", "/")
            if ".." in relative.split("/"):
                raise ValueError(f"{relative} lies outside the dataset")
        return self._path(relative)

    @functools.cached_property
    def _extension(self) -> Extension:
        return Extension(self.root)

    @property
    def _has_final(self) -> NDArray[np.bool_]:
        """For each episode, whether the dataset holds the observation after its last action."""
        if not self._extension.has_finals:
            return np.zeros(len(self._episodes["length"]), bool)
        with files.expecting(self._path("meta/episodes")):
            return self._episodes[HAS_FINAL].astype(bool)

    def _files(self, template: str, prefix: str, **fields: str) -> Files:
        """The file that `template` gives for each episode."""
        if not self._packed:
            with files.expecting(self._path("meta/info.json")):
                size = whole(self.info.get("chunks_size") or 1000)
            places = [{"episode_chunk": n // size, "episode_index": n} for n in self.episodes]
            which: Ints = np.arange(len(places))
        else:
            with files.expecting(self._path("meta/episodes")):
                chunk, file = (
                    whole_numbers(self._episodes[f"{prefix}/{name}"]) for name in _VIDEO_FIELDS[:2]
                )
            _, firsts, which = np.unique(chunk * (file.max() + 1) + file, True, True)
            places = [{"chunk_index": int(chunk[n]), "file_index": int(file[n])} for n in firsts]
        # A template can give several places one path.
        named: dict[str, int] = {}
        filled = (self._fill(template, **place, **fields) for place in places)
        numbers = np.array([named.setdefault(path, len(named)) for path in filled])
        return Files(list(named), numbers[which])

    def _claims(self, camera: str) -> Claims:
        names = self._files("video_path", f"videos/{camera}", video_key=camera)
        if not self._packed:
            return Claims(names, np.zeros(len(names.which)), np.full(len(names.which), np.inf))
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
                table[name] = whole_numbers(table[name])
            MAX_FRAMES.check(int(table["length"].max(initial=0)), path)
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
        wanted.append(HAS_FINAL)
        counts: list[int] = []

        def read(path: str) -> dict[str, Any]:
            with files.open_parquet(open_source(path)) as parquet:
                counts.append(parquet.metadata.num_rows)
                MAX_EPISODES.check(sum(counts), path)
                present = set(parquet.schema_arrow.names)
                table = parquet.read([n for n in wanted if n in present], use_threads=False)
            return {name: table[name].to_numpy() for name in table.column_names}

        tables = for_each_file("Reading episodes", read, self._episode_files())
        if any(HAS_FINAL in table for table in tables):  # Episodes that LeRobot adds lack it.
            for table in tables:
                table.setdefault(HAS_FINAL, np.zeros(len(table["length"]), bool))
        return tables

    def _episode_files(self) -> list[str]:
        return parquet_files(self._path("meta/episodes")) or self._numbered_episode_tables()

    def _numbered_episode_tables(self) -> list[str]:
        """Count upwards, for servers that can't list a folder."""
        found = [self._path(_EPISODES_PATH.format(0, 0))]  # Reading it says why, if it is absent.
        chunk, file = 0, 1
        while True:
            path = self._path(_EPISODES_PATH.format(chunk, file))
            if exists(path):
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


def positions_of(numbers: Ints, among: Ints, order: Ints | None = None) -> Ints:
    """Where each of `numbers` is in `among`, or -1. `order` sorts `among`."""
    order = np.argsort(among) if order is None else order
    found = order[np.minimum(among.searchsorted(numbers, sorter=order), len(among) - 1)]
    return np.where(among[found] == numbers, found, -1)


def chosen(argument: str, asked: Sequence[str], available: Sequence[str], root: str) -> list[str]:
    names = list(dict.fromkeys([asked] if isinstance(asked, str) else asked))
    unknown = [name for name in names if name not in available]
    if unknown:
        raise UsageError(
            f"{argument} names {unknown}, which is not among those of {root}: {list(available)}."
        )
    return names


@functools.lru_cache(64)
def _check_template(template: str) -> None:
    """Python's formats can pad to any width, and reach into objects."""
    if len(template) > _LONGEST_TEMPLATE:
        raise ValueError(f"it is over {_LONGEST_TEMPLATE} characters long")
    for _, name, spec, _ in string.Formatter().parse(template):
        if name is not None and not (name.isidentifier() and _PADDING.fullmatch(spec or "")):
            raise ValueError(f"{{{name}:{spec}}} is not a name that is padded to under 100 digits")


def _episode(row: dict[str, Any]) -> dict[str, Any]:
    return {name: [whole(row[name])] for name in ("episode_index", "length")}


def _task(number: Any, text: Any) -> tuple[int, str]:
    if not isinstance(text, str):
        raise ValueError(f"expected the text of task {number}, found {text!r}")
    return whole(number), text


LeRobotMetadata.__module__ = "lazyclip"  # So that pickles hold the public name.
