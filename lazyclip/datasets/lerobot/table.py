"""Reads the data files into one array per column, in the order of episodes and frames."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._io.progress import for_each_file
from lazyclip.datasets.lerobot.layout import Layout
from lazyclip.datasets.metadata import parquet_files, positions_of
from lazyclip.errors import InvalidVideoError, VideoNotFoundError

_BATCH_ROWS = 1 << 15
_PLACE = ("episode_index", "frame_index")


def is_numeric(feature: dict[str, Any]) -> bool:
    try:
        return np.dtype(feature["dtype"]).kind in "biuf"
    except TypeError:
        return False


class StepTable:
    """The chosen episodes' rows.

    Rows are placed by their own `episode_index` and `frame_index`. Converters have got the
    metadata's row ranges and file numbers wrong, so the first are unused and the second a hint.
    """

    def __init__(self, layout: Layout, names: Sequence[str]) -> None:
        self._layout = layout
        self._names = [name for name in names if name not in _PLACE]
        self._lock = threading.Lock()
        self._starts = np.cumsum(layout.lengths) - layout.lengths
        self._listed = np.array(layout.metadata.episodes)
        self._count = int(layout.lengths.sum())
        self._found = np.zeros(len(layout.episodes), np.int64)
        self.columns: dict[str, np.ndarray] = {}
        self.paths: list[str] = []
        # For each step: which of `paths` holds it, and in which row.
        self.file = np.full(self._count, -1, np.int32)
        self.row = np.empty(self._count, np.int64)
        self._read_all()
        self.columns["episode_index"] = np.repeat(layout.episodes, layout.lengths)
        self.frames = np.arange(self._count) - np.repeat(self._starts, layout.lengths)
        self.columns["frame_index"] = self.frames

    def _read_all(self) -> None:
        layout, metadata = self._layout, self._layout.metadata
        everywhere = metadata._paths("data_path", "data")
        named = [everywhere[at] for at in positions_of(layout.episodes, self._listed).tolist()]
        self._owners = {} if metadata._packed else dict(zip(named, layout.episodes, strict=True))
        absent = self._read_files(named)
        if metadata._packed and (self._found < layout.lengths).any():
            folder = metadata.info["data_path"].partition("{")[0].rpartition("/")[0]
            others = [*everywhere, *parquet_files(metadata._path(folder).rstrip("/"))]
            seen = set(self.paths)
            self._read_files([path for path in others if path not in seen])
        for position in np.flatnonzero(self._found != layout.lengths)[:1]:
            path, episode = named[position], layout.episodes[position]
            if path in absent:
                raise VideoNotFoundError(
                    f"{files.missing(path)} It holds episode {episode}; to read the rest, pass "
                    "episodes=."
                )
            rows, length = self._found[position], layout.lengths[position]
            raise _bad_episode(path, episode, f"it has {rows} rows but its length is {length}")
        for step in np.flatnonzero(self.file < 0)[:1]:
            position = self._starts.searchsorted(step, "right") - 1
            cause = f"no row has the frame_index {step - self._starts[position]}"
            raise _bad_episode(named[position], layout.episodes[position], cause)

    def _read_files(self, paths: list[str]) -> set[str]:
        """Returns those that do not exist."""
        first = len(self.paths)
        self.paths += dict.fromkeys(paths)
        absent = set()

        def read(number: int) -> None:
            try:
                self._read_file(number)
            except VideoNotFoundError:
                absent.add(self.paths[number])

        numbers = range(first, len(self.paths))
        for_each_file("Reading steps", read, numbers, under=self._layout.metadata.root)
        return absent

    def _read_file(self, number: int) -> None:
        path, names = self.paths[number], [*_PLACE, *self._names]
        with files.open_parquet(open_source(path)) as parquet:
            present = set(parquet.schema_arrow.names)
            images = [name for name in self._layout.cameras if name not in self._layout.clips]
            if lacking := [name for name in names + images if name not in present]:
                raise InvalidVideoError(
                    f"{path} has no column {lacking[0]!r}. Restore the file, or leave that out "
                    "with columns= or cameras=."
                )
            done = 0
            for batch in parquet.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                self._place(batch, number, done)
                done += len(batch)

    def _place(self, batch: Any, number: int, first_row: int) -> None:
        layout, path = self._layout, self.paths[number]
        with files.expecting(path):
            episodes, frames = (
                _numbers(batch[name], name, path).reshape(len(batch)).astype(np.int64)
                for name in _PLACE
            )
        if path in self._owners and (others := episodes[episodes != self._owners[path]]).size:
            cause = f"its rows have the episode_index {others[0]}"
            raise _bad_episode(path, self._owners[path], cause)
        positions = positions_of(episodes, layout.episodes)
        counts = np.bincount(positions[positions >= 0], minlength=len(self._found))
        rows = np.flatnonzero(
            (positions >= 0) & (frames >= 0) & (frames < layout.lengths[positions])
        )
        steps = self._starts[positions[rows]] + frames[rows]
        if len(rows) < len(batch):
            batch = batch.take(rows)
        values = {name: self._values(batch[name], name, path) for name in self._names if len(rows)}
        with self._lock:
            self._found += counts
            self.file[steps], self.row[steps] = number, first_row + rows
            for name, array in values.items():
                self._column(name, array, path)[steps] = array

    def _values(self, column: Any, name: str, path: str) -> np.ndarray:
        feature = self._layout.metadata.features[name]
        if not is_numeric(feature):
            return np.fromiter(column.to_pylist(), object, len(column))
        array = _numbers(column, name, path)
        # Writers disagree on whether a feature of shape [1] is a list.
        return array[:, 0] if array.shape[1:] == (1,) else array

    def _column(self, name: str, array: np.ndarray, path: str) -> np.ndarray:
        """Where `array` goes."""
        if name not in self.columns:
            self.columns[name] = np.empty((self._count, *array.shape[1:]), array.dtype)
        column = self.columns[name]
        if column.shape[1:] != array.shape[1:]:
            cause = f"has the shape {array.shape[1:]} here and {column.shape[1:]} elsewhere"
            raise _bad_column(path, name, cause)
        if not np.can_cast(array.dtype, column.dtype):
            self.columns[name] = column.astype(np.result_type(column, array))
        return self.columns[name]

    def first_rows(self) -> tuple[Ints, Ints]:
        """Each episode's file and first row, for columns that are read in place."""
        layout = self._layout
        file, row = self.file[self._starts], self.row[self._starts]
        apart = self.file != np.repeat(file, layout.lengths)
        apart |= self.row - self.frames != np.repeat(row, layout.lengths)
        for step in np.flatnonzero(apart)[:1]:
            path, episode = self.paths[self.file[step]], self.columns["episode_index"][step]
            raise _bad_episode(path, episode, "its images are not in consecutive rows of one file")
        return file, row


def _numbers(column: Any, name: str, path: str) -> np.ndarray:
    """A column of numbers, or of evenly nested lists of them, as an array."""
    types, shape = files.arrow().types, [len(column)]
    column = getattr(column, "storage", column)  # `datasets` wraps matrices in its own type.
    while hasattr(column, "value_lengths") and not column.null_count:
        sizes = column.value_lengths().to_numpy()
        if len(sizes) and sizes.min() != sizes.max():
            raise _bad_column(path, name, f"has lists of {sizes.min()} and of {sizes.max()} values")
        shape.append(int(sizes.max(initial=0)))
        column = column.flatten()
    if column.null_count and not types.is_floating(column.type):
        raise _bad_column(path, name, "has empty cells")
    array = column.to_numpy(zero_copy_only=False)
    if array.dtype.kind not in "biuf" or array.size != math.prod(shape):
        raise _bad_column(path, name, f"holds {column.type}, not numbers")
    return array.reshape(shape)


def _bad_column(path: str, name: str, cause: str) -> InvalidVideoError:
    return InvalidVideoError(
        f"{path}: the column {name!r} {cause}. Restore the file, or leave that out with columns=."
    )


def _bad_episode(path: str, episode: int, cause: str) -> InvalidVideoError:
    return InvalidVideoError(
        f"{path}, episode {episode}: {cause}, so its rows can't be matched to frames. Restore "
        "the dataset, or leave the episode out with episodes=."
    )
