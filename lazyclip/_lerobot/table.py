"""Reads the data files into one array per column, in the order of episodes and frames."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._io.progress import for_each_file
from lazyclip._lerobot.metadata import Files, LeRobotMetadata, parquet_files, positions_of
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip.errors import InvalidVideoError, VideoNotFoundError

_BATCH_ROWS = 1 << 15
_TAKEN_ON_TRUST = 1 << 21  # Room for more steps is made only once files are seen to hold them.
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

    def __init__(
        self,
        metadata: LeRobotMetadata,
        selected: Ints,
        named: Files,
        names: Sequence[str],
        images: Sequence[str],
    ) -> None:
        self._metadata, self._images = metadata, list(images)
        self._episodes = metadata._episodes["episode_index"][selected]
        self._lengths = metadata._episodes["length"][selected]
        self._names = [name for name in names if name not in _PLACE]
        self._lock = threading.Lock()
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._count = int(self._lengths.sum())
        if self._count > _TAKEN_ON_TRUST:
            self._check_count(named.paths)
        self._found = np.zeros(len(self._episodes), np.int64)
        self.columns: dict[str, np.ndarray] = {}
        self._pieces: dict[str, list[tuple[Ints, Any]]] = {}
        self.paths: list[str] = []
        # For each step: which of `paths` holds it, and in which row.
        self.file = np.full(self._count, -1, np.int32)
        self.row = np.empty(self._count, np.int64)
        self._read_all([named.paths[at] for at in named.which[selected].tolist()], named.paths)
        # The columns that hold anything but numbers, as Arrow arrays.
        self.objects = {name: self._joined(name) for name in list(self._pieces)}

    def _check_count(self, named: list[str]) -> None:
        rows = 0
        for path in self._with_unnamed(named):
            with suppress(VideoNotFoundError), files.open_parquet(open_source(path)) as parquet:
                rows += parquet.metadata.num_rows
            if rows >= self._count:
                return
        raise InvalidVideoError(
            f"{self._metadata.root}: meta/ gives episode {self._episodes[self._lengths.argmax()]} "
            f"a length of {self._lengths.max():,}, but the data files hold only {rows:,} rows in "
            "all. Restore the dataset."
        )

    def _with_unnamed(self, named: list[str]) -> list[str]:
        """The data files that the metadata names, and then any others beside them."""
        folder = self._metadata.info["data_path"].partition("{")[0].rpartition("/")[0]
        found = parquet_files(self._metadata._path(folder).rstrip("/"))
        return list(dict.fromkeys([*named, *found]))

    def _read_all(self, named: list[str], everywhere: list[str]) -> None:
        metadata = self._metadata
        self._owners = {} if metadata._packed else dict(zip(named, self._episodes, strict=True))
        absent = self._read_files(named)
        if metadata._packed and (self._found < self._lengths).any():
            others = self._with_unnamed(everywhere)
            seen = set(self.paths)
            self._read_files([path for path in others if path not in seen])
        for position in np.flatnonzero(self._found != self._lengths)[:1]:
            path, episode = named[position], self._episodes[position]
            if path in absent:
                raise VideoNotFoundError(
                    f"{files.missing(path)} It holds episode {episode}; to read the rest, pass "
                    "episodes=."
                )
            rows, length = self._found[position], self._lengths[position]
            raise _bad_episode(path, episode, f"it has {rows} rows but its length is {length}")
        for step in np.flatnonzero(self.file < 0)[:1]:
            position = self._starts.searchsorted(step, "right") - 1
            cause = f"no row has the frame_index {step - self._starts[position]}"
            raise _bad_episode(named[position], self._episodes[position], cause)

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
        for_each_file("Reading steps", read, numbers, under=self._metadata.root)
        return absent

    def _read_file(self, number: int) -> None:
        path, names = self.paths[number], [*_PLACE, *self._names]
        with files.open_parquet(open_source(path)) as parquet:
            MAX_FRAMES.check(parquet.metadata.num_rows, path)
            present = set(parquet.schema_arrow.names)
            lacking = [name for name in names + self._images if name not in present]
            if lacking:
                raise InvalidVideoError(
                    f"{path} has no column {lacking[0]!r}. Restore the file, or leave that out "
                    "with columns= or cameras=."
                )
            done = 0
            for batch in parquet.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                self._place(batch, number, done)
                done += len(batch)

    def _place(self, batch: Any, number: int, first_row: int) -> None:
        path = self.paths[number]
        with files.expecting(path):
            episodes, frames = (
                _numbers(batch[name], name, path).reshape(len(batch)).astype(np.int64)
                for name in _PLACE
            )
        others = episodes[episodes != self._owners.get(path, episodes)]
        if others.size:
            cause = f"its rows have the episode_index {others[0]}"
            raise _bad_episode(path, self._owners[path], cause)
        positions = positions_of(episodes, self._episodes)
        counts = np.bincount(positions[positions >= 0], minlength=len(self._found))
        rows = np.flatnonzero(
            (positions >= 0) & (frames >= 0) & (frames < self._lengths[positions])
        )
        steps = self._starts[positions[rows]] + frames[rows]
        if len(rows) < len(batch):
            batch = batch.take(rows)
        values = {name: self._values(batch[name], name, path) for name in self._names if len(rows)}
        with self._lock:
            self._found += counts
            self.file[steps], self.row[steps] = number, first_row + rows
            for name, array in values.items():
                if isinstance(array, np.ndarray):
                    self._column(name, array, path)[steps] = array
                else:
                    self._pieces.setdefault(name, []).append((steps, array))

    def _values(self, column: Any, name: str, path: str) -> Any:
        return (
            numbers_of(column, name, path) if is_numeric(self._metadata.features[name]) else column
        )

    def _joined(self, name: str) -> Any:
        pa, (steps, arrays) = files.arrow(), zip(*self._pieces.pop(name), strict=True)
        try:
            tables = [pa.table({name: array}) for array in arrays]
            column = pa.concat_tables(tables, promote_options="permissive")[0]
        except pa.ArrowException as error:
            cause = f"changes its type between files ({error})"
            raise _bad_column(self._metadata.root, name, cause) from error
        if pa.types.is_string(column.type):
            column = column.dictionary_encode()
        return column.combine_chunks().take(np.argsort(np.concatenate(steps)))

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
        frames = np.arange(self._count) - np.repeat(self._starts, self._lengths)
        file, row = self.file[self._starts], self.row[self._starts]
        apart = self.file != np.repeat(file, self._lengths)
        apart |= self.row - frames != np.repeat(row, self._lengths)
        for step in np.flatnonzero(apart)[:1]:
            path = self.paths[self.file[step]]
            episode = self._episodes[self._starts.searchsorted(step, "right") - 1]
            raise _bad_episode(path, episode, "its images are not in consecutive rows of one file")
        return file, row


def numbers_of(column: Any, name: str, path: str) -> np.ndarray:
    array = _numbers(column, name, path)
    # Writers disagree on whether a feature of shape [1] is a list.
    return array[:, 0] if array.shape[1:] == (1,) else array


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
