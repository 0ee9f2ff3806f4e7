"""Any step of the chosen episodes, by LeRobot's names, with no private memory per step."""

from __future__ import annotations

import functools
import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyclip._decode.request import Request
from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._io.locate import exists
from lazyclip._lerobot import layout
from lazyclip._lerobot.depth import is_depth, scale_of
from lazyclip._lerobot.finals import Finals, read_finals
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._lerobot.parts import (
    PART_STEPS,
    PartReader,
    checksums,
    deserialised,
    image_address,
    record_of,
)
from lazyclip._reference import record as records
from lazyclip._reference.rows import GUARD, group_rows
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip._runtime.sharing import for_workers
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources import catalog, depth, images
from lazyclip.errors import InvalidVideoError, LazyClipWarning, VideoChangedError

_FORMAT = 2  # Format 1 has a mark that depends on which columns were read together.
_COMPUTED = ("episode_index", "frame_index")

# A column's values, or the fields of a camera's references.
Entry = np.ndarray | dict[str, np.ndarray]


class _CameraFiles(NamedTuple):
    records: np.ndarray  # Of each file.
    # For each episode:
    file: Ints
    first: Ints
    final_file: Ints
    final_frame: Ints


class _Rows(NamedTuple):
    """Some steps, flattened."""

    episode: Ints
    row: Ints  # A final observation has its episode's last row here.
    final: Ints  # Which of them are final observations.
    # For each part that holds any: its number, which of the steps, and their offsets in it.
    pieces: list[tuple[int, Any, Ints]]


class Dataset:
    """A step is named by `episode`, its episode's place among the chosen ones, and by its `row`.

    The row after an episode's last is its final observation, once `load_finals` has read those.

    Args:
        selected: The positions of the chosen episodes in the metadata.
        shared: Whether to map the columns from the cache folder.
        depth_codes: Whether depth videos give their 12-bit codes in place of metres.
        allow_misplaced: Whether rows that may be misplaced give a warning, and not an error.
    """

    def __init__(
        self,
        metadata: LeRobotMetadata,
        selected: Ints,
        cameras: Sequence[str],
        names: Sequence[str],
        *,
        shared: bool,
        depth_codes: bool = False,
        allow_misplaced: bool = False,
    ) -> None:
        self.metadata, self.selected, self.cameras = metadata, selected, list(cameras)
        self.names = [name for name in names if name not in _COMPUTED]
        self._depth_codes = depth_codes
        self.episodes = metadata._episodes["episode_index"][selected]
        lengths = metadata._episodes["length"]
        self.lengths = lengths[selected]
        self.stops = np.cumsum(self.lengths)
        if not shared:
            MAX_FRAMES.check(sum(self.lengths.tolist()), metadata.root)
        self.has_final = np.zeros(len(selected), bool)
        self._finals: Finals | None = None
        reader = PartReader(metadata, self.cameras, self.names)
        self._stamps = reader.local_video_stamps(selected)
        catalog.expect(self._stamps)
        self._parts = reader.read(selected, shared=shared)
        remarks = [r for part in self._parts for r in part.remarks if r.camera in self.cameras]
        layout.warn_of(remarks, self.episodes, refuse_doubts=not allow_misplaced)

        held = [part.arrays["positions"] for part in self._parts]
        places = np.empty(len(lengths), np.int64)
        places[np.concatenate(held)] = np.arange(sum(map(len, held)))
        self._places = places[selected]
        self._part = self._per_episode([np.full(len(p), n) for n, p in enumerate(held)])
        self._head = self._per_episode([np.cumsum(lengths[p]) - lengths[p] for p in held])
        self._cameras = {camera: self._camera(camera) for camera in self.cameras}
        self._columns = {name: self._column(name) for name in self.names}

    def _per_episode(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays)[self._places]

    def _camera(self, camera: str) -> _CameraFiles:
        tables = [part.arrays[f"records/{camera}"] for part in self._parts]
        file, first, stop = self._per_episode([p.arrays[f"clips/{camera}"] for p in self._parts]).T
        file = file + np.cumsum([0, *map(len, tables)])[self._part]
        table, feature = np.concatenate(tables), self.metadata.features[camera]
        if feature["dtype"] == "video" and is_depth(feature) and not self._depth_codes:
            addresses = [records.unpack(record.tobytes())[0] for record in table]
            scale = scale_of(self.metadata.root, camera, feature, addresses[file[0]].path)
            if scale:
                table = np.stack([record_of(depth.address_of(a, scale)) for a in addresses])
        return _CameraFiles(table, file, first, file, stop)

    def _column(self, name: str) -> tuple[list[Any], np.dtype, tuple[int, ...]]:
        if f"objects/{name}" in self._parts[0].arrays:
            arrays = [deserialised(part.arrays[f"objects/{name}"]) for part in self._parts]
            return arrays, np.dtype(object), ()
        arrays = [part.arrays[f"numbers/{name}"] for part in self._parts]
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) > 1:
            raise InvalidVideoError(
                f"{self.metadata.root}: the column {name!r} has the shapes {sorted(shapes)} in "
                "different files. Restore them, or leave that out with columns=."
            )
        return arrays, np.result_type(*{array.dtype for array in arrays}), shapes.pop()

    def load_finals(self, names: Sequence[str]) -> None:
        self.has_final = self.metadata._has_final[self.selected]
        others = [n for n in names if self.metadata.features[n]["dtype"] != "video"]
        if not (self.has_final.any() and others):
            return
        self._finals = read_finals(self.metadata, self.episodes, self.has_final, others)
        for camera in self._cameras.keys() & others:
            column, files = images.FINAL + camera, self._cameras[camera]
            added = [image_address(self.metadata, camera, p, column) for p in self._finals.paths]
            self._cameras[camera] = files._replace(
                records=np.vstack([files.records, *map(record_of, added)]),
                final_file=len(files.records) + self._finals.file,
                final_frame=self._finals.row,
            )

    def check_tasks(self) -> None:
        """Raise now what a step whose task is not listed would raise when it is read."""
        tasks = {task for part in self._parts for task in part.header["tasks"]}
        try:
            task_texts(self.metadata, np.array(list(tasks), np.int64))
        except InvalidVideoError:
            for episode, row in self.chunks():  # Parts may hold other episodes too.
                task_texts(self.metadata, np.unique(self.column("task_index", episode, row)))

    def read(self, names: Iterable[str], episode: Ints, row: Ints) -> dict[str, Any]:
        """Columns and references, with the shape of `row` in front. `episode` is broadcast."""
        rows = self._locate(episode, row)

        def shaped(values: np.ndarray) -> np.ndarray:
            return values.reshape((*row.shape, *values.shape[1:]))

        entries: dict[str, Entry] = {}
        for name in names:
            if name in self._cameras:
                fields = self._references(name, rows)
                entries[name] = {field: shaped(values) for field, values in fields.items()}
            else:
                entries[name] = shaped(self._values(name, rows))
        return entries

    def column(self, name: str, episode: Ints, row: Ints) -> Any:
        return self.read([name], episode, row)[name]

    def request(self, camera: str, episode: Ints, row: Ints) -> Request:
        """What a reader needs to decode these steps' frames, flattened."""
        file, frames, _ = self._frames(camera, self._locate(episode, row))
        used, which = np.unique(file, return_inverse=True)
        table = self._cameras[camera].records
        return Request([records.unpack(table[n].tobytes())[0] for n in used], which, frames)

    def _locate(self, episode: Ints, row: Ints) -> _Rows:
        if np.shape(episode) != row.shape:
            episode = np.broadcast_to(episode, row.shape)
        episode, row = np.ravel(episode), row.reshape(-1)
        last = self.lengths[episode] - 1
        final, row = np.flatnonzero(row > last), np.minimum(row, last)
        offsets = self._head[episode] + row
        if len(self._parts) == 1:
            return _Rows(episode, row, final, [(0, slice(None), offsets)])
        pieces = [(part, where, offsets[where]) for part, where in group_rows(self._part[episode])]
        return _Rows(episode, row, final, pieces)

    def _values(self, name: str, rows: _Rows) -> np.ndarray:
        if name in _COMPUTED:
            return rows.row.copy() if name == "frame_index" else self.episodes[rows.episode]
        if name == "task" and name not in self.names:
            return task_texts(self.metadata, self._values("task_index", rows))
        arrays, dtype, shape = self._columns[name]
        values = np.empty((len(rows.row), *shape), dtype)
        for part, where, offsets in rows.pieces:
            if dtype.hasobject:
                found = arrays[part].take(offsets).to_pylist()
                values[where] = np.fromiter(found, object, len(found))
            else:
                values[where] = arrays[part].take(offsets, axis=0)
        if len(rows.final):
            assert self._finals is not None
            values[rows.final] = self._finals.values[name][rows.episode[rows.final]]
        return values

    def _frames(self, camera: str, rows: _Rows) -> tuple[Ints, Ints, Ints]:
        """Each step's file and frame, and the first frame and the stop of its episode."""
        files, episode = self._cameras[camera], rows.episode
        file, first = files.file[episode], files.first[episode]
        frames, bounds = first + rows.row, np.stack([first, first + self.lengths[episode]], 1)
        for part, where, offsets in rows.pieces:
            listed = self._parts[part].arrays.get(f"frames/{camera}")
            if listed is not None:
                heads = offsets - rows.row[where]
                frames[where] = listed[offsets]
                bounds[where, 0] = listed[heads]
                bounds[where, 1] = listed[heads + self.lengths[episode[where]] - 1] + 1
        if len(rows.final):
            final, ended = rows.final, episode[rows.final]
            file[final], frames[final] = files.final_file[ended], files.final_frame[ended]
            bounds[final, 1] = frames[final] + 1
            if self.metadata.features[camera]["dtype"] != "video":
                bounds[final, 0] = frames[final]
        return file, frames, bounds

    def _references(self, camera: str, rows: _Rows) -> dict[str, np.ndarray]:
        file, frames, bounds = self._frames(camera, rows)
        return {
            "record": self._cameras[camera].records.take(file, axis=0),
            "frame_index": frames,
            "episode": bounds,
            "guard": np.full(len(frames), GUARD, np.int64),
        }

    def chunks(self, among: Ints | None = None) -> Iterator[tuple[Ints, Ints]]:
        """The episode and row of every step, in pieces of whole episodes."""
        among = np.arange(len(self.lengths)) if among is None else among
        for _, places in group_rows(np.cumsum(self.lengths[among]) // PART_STEPS):
            lengths = self.lengths[among[places]]
            heads = np.cumsum(lengths) - lengths
            yield among[places].repeat(lengths), np.arange(lengths.sum()) - heads.repeat(lengths)

    @functools.cached_property
    def mark(self) -> bytes:
        """Stands for the numbers and frames of every step, wherever the dataset is."""
        digest = hashlib.blake2b(digest_size=16)
        for name in sorted(self._numeric_names()) + self.cameras:
            digest.update(self._marks(name).astype("<u4").data)
        return digest.digest()

    def _numeric_names(self) -> list[str]:
        return [name for name in self.names if not self._columns[name][1].hasobject]

    def _marks(self, name: str) -> np.ndarray:
        return self._per_episode([part.arrays[f"marks/{name}"] for part in self._parts])

    def _mark_of_format_1(self) -> bytes:
        lengths, names, each = self.metadata._episodes["length"], sorted(self._numeric_names()), []
        for part in self._parts:
            columns = [part.arrays[f"numbers/{name}"] for name in names]
            each.append(checksums(lengths[part.arrays["positions"]], columns))
        marks = self._per_episode(each)
        for camera in self.cameras:
            marks = marks * np.uint32(31) + self._marks(camera)
        return hashlib.blake2b(marks.astype("<u4").tobytes(), digest_size=16).digest()

    def __getstate__(self) -> dict[str, Any]:
        # A stored format, inside the pickles of buffers. It holds plain values.
        return {
            "format": _FORMAT,
            "root": self.metadata.root,
            "episodes": self.episodes,
            "cameras": self.cameras,
            "names": self.names,
            "depth_codes": self._depth_codes,
            "mark": self.mark,
            "stamps": for_workers(self._stamps),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        refuse_newer("This dataset", state["format"], _FORMAT)
        places = paths.candidates(state["root"])
        root = next((p for p in places[:-1] if exists(f"{p}/meta/info.json")), places[-1])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LazyClipWarning)  # Opening it first gave those.
            metadata = LeRobotMetadata(root)
            arguments = layout.select(metadata, state["episodes"]), state["cameras"], state["names"]
            options = {"depth_codes": state["depth_codes"], "allow_misplaced": True}
            Dataset.__init__(self, metadata, *arguments, shared=True, **options)
        catalog.expect(state.get("stamps") or {})
        mark = self._mark_of_format_1() if state["format"] == 1 else self.mark
        if mark != state["mark"]:
            raise VideoChangedError(
                f"{root} has changed since it was opened, so its steps may be other ones. Restore "
                "the dataset, or open it again."
            )


def task_texts(metadata: LeRobotMetadata, numbers: Ints) -> np.ndarray:
    tasks = metadata.tasks
    unlisted = (numbers < 0) | (numbers >= len(tasks)) | np.isin(numbers, metadata._unlisted_tasks)
    unknown = numbers[unlisted]
    if unknown.size:
        raise InvalidVideoError(
            f"{metadata.root} has steps with the task_index {unknown[0]}, but meta/ lists no "
            "such task. Restore the file of tasks."
        )
    return np.fromiter((tasks[number] for number in numbers.tolist()), object, len(numbers))
