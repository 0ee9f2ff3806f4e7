"""One dataset or several, end to end, under one set of keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._lerobot.keys import beside, refuse_clashes
from lazyclip._lerobot.metadata import positions_of
from lazyclip._lerobot.selection import ABSOLUTE_INDEX as ABSOLUTE_INDEX
from lazyclip._lerobot.selection import Entries, Selection
from lazyclip._lerobot.transitions import Key
from lazyclip._reference.rows import group_rows
from lazyclip.errors import UsageError

DATASET: Key = ("dataset_index",)

# For each dataset, the offsets in steps of each key that is a window.
Windows = Sequence[Mapping[Key, Ints]]


class Mixture:
    """Where datasets differ, a row gets zeros for what its own lacks, and a mask that says so."""

    def __init__(self, selections: list[Selection], several: bool) -> None:
        self.selections, self.several = selections, several
        self.stops = np.cumsum([selection.runs.total for selection in selections])
        self._orders = [np.argsort(selection.steps.episodes) for selection in selections]
        self.cameras = list(
            dict.fromkeys(s.keys[camera] for s in selections for camera in s.steps.cameras)
        )
        self.following = list(dict.fromkeys(key for s in selections for key in s.following))
        self.place_keys = [selections[0].keys[name] for name in ("episode_index", "frame_index")]
        # The widest shape and dtype of each column, and the masks that each dataset's rows get.
        self._kinds: dict[Key, tuple[tuple[int, ...], np.dtype]] = {}
        self._masks: list[dict[Key, np.ndarray]] = []
        self.missing: set[Key] = set()
        if several:
            self._reconcile()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self.selections, self.several)

    def __len__(self) -> int:
        return int(self.stops[-1])

    def _reconcile(self) -> None:
        for name in ("episode_index", "frame_index", "task"):
            if len({selection.keys[name] for selection in self.selections}) > 1:
                raise UsageError(f"key_map must give {name!r} the same key in every dataset.")
        first = np.zeros(1, np.int64)
        samples = [selection.rows(first, first) for selection in self.selections]
        keys = list(dict.fromkeys(key for sample in samples for key in sample))
        refuse_clashes({".".join(key): key for key in keys} | {"the dataset's number": DATASET})
        self._masks = [{} for _ in samples]
        for key in keys:
            found: list[Any] = [sample[key] for sample in samples if key in sample]
            if len(found) < len(samples):
                self.missing.add(key)
                for masks, sample in zip(self._masks, samples, strict=True):
                    masks[beside(key, "is_missing")] = np.array(key not in sample)
            if all(isinstance(entry, dict) for entry in found):
                continue
            shapes = {entry.shape[1:] if hasattr(entry, "shape") else None for entry in found}
            padded = len(shapes) > 1
            if padded and any(shape is None or len(shape) > 1 for shape in shapes):
                raise UsageError(
                    f"The datasets have different kinds of value at {key}, and only vectors can be "
                    "padded. Move one with key_map=, or leave it out with columns= or cameras=."
                )
            widest = max(shape for shape in shapes if shape is not None)
            self._kinds[key] = (widest, np.result_type(*{entry.dtype for entry in found}))
            for masks, sample in zip(self._masks, samples, strict=True) if padded else ():
                width = np.size(sample.get(key, ()))  # type: ignore[arg-type]
                masks[beside(key, "dim_is_pad")] = np.arange(widest[0]) >= width

    def shape_of(self, key: Key) -> tuple[int, ...] | None:
        """Of a column whose datasets may differ in it."""
        return self._kinds[key][0] if key in self._kinds else None

    def _join(self, dataset: Ints, make: Callable[[int, Any], Entries]) -> Entries:
        """What `make(number, where)` gives for each dataset's rows, in one set of arrays."""
        if not self.several:
            return make(0, slice(None))
        joined: dict[Key, Any] = {}
        groups = dict(group_rows(dataset))
        for number in range(len(self.selections)):
            # A dataset with no rows here still adds its keys.
            where = groups.get(number, dataset[:0])
            for key, entry in make(number, where).items():
                if isinstance(entry, dict):
                    for field, values in entry.items():
                        _scatter(joined.setdefault(key, {}), field, values, where, len(dataset))
                else:
                    _scatter(joined, key, entry, where, len(dataset))
        return joined

    def _widened(self, key: Key, entry: Any, ndim: int) -> Any:
        if key not in self._kinds:
            return entry
        shape, dtype = self._kinds[key]
        if entry.shape[ndim:] != shape:
            entry = entry if entry.ndim > ndim else entry[..., None]
            entry = np.pad(entry, [(0, 0)] * ndim + [(0, shape[0] - entry.shape[-1])])
        return entry.astype(dtype, copy=False)

    def rows(self, positions: Ints) -> Entries:
        dataset = self.stops.searchsorted(positions, "right")

        def make(number: int, where: Any) -> Entries:
            selection = self.selections[number]
            head = self.stops[number] - selection.runs.total
            found = selection.rows(*selection.runs.locate(positions[where] - head))
            found = {key: self._widened(key, entry, 1) for key, entry in found.items()}
            for key, mask in self._masks[number].items() if self.several else ():
                found[key] = np.broadcast_to(mask, (len(where), *mask.shape))
            return found

        return self._join(dataset, make) | ({DATASET: dataset} if self.several else {})

    def neighbours(self, dataset: Ints, numbers: Ints, rows: Ints, windows: Windows) -> Entries:
        """What samples have beyond a storage's rows: the task, windows and next observations."""

        def make(number: int, where: Any) -> Entries:
            selection = self.selections[number]
            steps, row = selection.steps, rows[where]
            episode = positions_of(numbers[where], steps.episodes, self._orders[number])
            if ((episode < 0) | (row < 0) | (row >= steps.lengths[episode])).any():
                raise UsageError(
                    f"The entries at {self.place_keys} name no step of {steps.metadata.root}. "
                    "Change them only in a transform that comes after the buffer's own."
                )
            found = selection.neighbours(episode, row, windows[number])
            for key in found if self.several else ():
                source = key[1:] if key[0] == "next" and key not in selection.names else key
                found[key] = self._widened(source, found[key], 1 + (source in windows[number]))
            return selection.labels(episode, row) | found

        return self._join(dataset, make)


def _scatter(arrays: dict[Any, Any], key: Any, values: np.ndarray, where: Ints, count: int) -> None:
    """Write some rows of `arrays[key]`, which starts as `count` empty rows."""
    if key not in arrays:
        empty = None if values.dtype == object else 0
        arrays[key] = np.full((count, *values.shape[1:]), empty, values.dtype)
    arrays[key][where] = values
