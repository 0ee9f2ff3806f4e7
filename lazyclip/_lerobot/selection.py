"""One dataset as its user chose it: the steps that are offered, under TorchRL's keys."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, NonTensorData, NonTensorStack, TensorDict

from lazyclip._index.index import Ints
from lazyclip._lerobot import layout
from lazyclip._lerobot.dataset import Dataset, DatasetRows, Entry
from lazyclip._lerobot.filters import StepRanges, runs_of
from lazyclip._lerobot.keys import all_names, keys_for, refuse_clashes
from lazyclip._lerobot.metadata import LeRobotMetadata, chosen
from lazyclip._lerobot.table import is_numeric
from lazyclip._lerobot.transitions import OUTCOMES, Key, drops_last, observed, outcomes
from lazyclip._runtime.arguments import whole_number
from lazyclip.errors import LazyClipWarning, UsageError
from lazyclip.ref import from_fields

# Small, and needed to tell steps apart, so `columns=` does not remove them.
BOOKKEEPING = ("index", "timestamp", "task_index")


class Selection:
    """`last_step` is None unless the steps are transitions."""

    def __init__(
        self,
        metadata: LeRobotMetadata,
        last_step: str | None,
        *,
        shared: bool,
        episodes: Iterable[int] | None = None,
        split: str | None = None,
        cameras: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        key_map: Mapping[str, NestedKey] | None = None,
        tasks: Iterable[str | int] | None = None,
        step_mask: Any = None,
        drop_n_last_frames: int = 0,
    ) -> None:
        features, root, everything = metadata.features, metadata.root, all_names(metadata)
        chosen("key_map", list(key_map or {}), everything, root)
        if columns is None:
            columns = [name for name, feature in features.items() if is_numeric(feature)]
        others = [name for name in everything if name not in metadata.cameras]
        names = chosen("columns", columns, others, root)
        names += [name for name in BOOKKEEPING if name in features and name not in names]
        cameras = layout.choose_cameras(metadata, cameras)
        selected = layout.select(metadata, episodes, split)
        unwanted = whole_number("drop_n_last_frames", drop_n_last_frames, lowest=0)
        # From all the names, so that a column's key does not depend on which others are chosen.
        keys = keys_for(everything, {**metadata._saved_keys, **(key_map or {})})
        self.stored = list(dict.fromkeys([*cameras, *names, "episode_index", "frame_index"]))
        # By LeRobot's name. It has "task" even where that is not stored.
        self.keys = {name: keys[name] for name in (*self.stored, "task")}
        refuse_clashes(self.keys)
        self.last_step = last_step
        read = [name for name in names if name in features]
        self.steps = Dataset(metadata, selected, cameras, read, shared=shared)
        self._find_ends()
        if last_step and not {("next", "reward"), ("next", "success")} & set(self.keys.values()):
            warnings.warn(
                f"No next.reward or next.success was loaded from {root}, so every reward is 0. If "
                'another column holds it, pass key_map={column: ("next", "reward")}.',
                LazyClipWarning,
                stacklevel=3,
            )
        if not (self.steps.lengths - self._dropped).any():
            raise UsageError(f"The episodes chosen from {root} have one step each: no transitions.")
        limits = self.steps.lengths - np.maximum(self._dropped, unwanted)
        self.runs = runs_of(self.steps, limits, tasks, step_mask)
        if not self.runs.total:
            raise UsageError(
                f"No steps of {root} are left. Loosen tasks=, step_mask= or drop_n_last_frames=."
            )

    def _find_ends(self) -> None:
        steps = self.steps
        self.names = {key: name for name, key in self.keys.items()}
        self.following = observed(self.keys, steps.cameras) if self.last_step else []
        self._dropped = np.zeros(len(steps.lengths), bool)
        if self.last_step:
            if self.last_step != "drop":
                steps.load_finals([self.names[key] for key in self.following])
            last = steps.at(np.arange(len(steps.lengths)), steps.lengths - 1)
            flags = {k: self.entry(last, k) for k in OUTCOMES if k in self.names}
            self._dropped = drops_last(flags, steps.has_final, self.last_step)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("steps", "stored", "keys", "last_step")
        runs = self.runs.to_bytes(self.steps.lengths)
        return {name: vars(self)[name] for name in kept} | {"runs": runs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, runs=StepRanges.from_bytes(state["runs"], state["steps"].lengths))
        self._find_ends()

    def entry(self, at: DatasetRows, key: Key) -> Any:
        """What the dataset has under `key`."""
        name = self.names[key]
        # TorchRL gives rewards and flags a last dimension of 1.
        is_vector = key[0] == "next" or name in self.steps.metadata._vectors
        if not is_vector or name in self.steps.cameras:
            return at.entry(name)
        values = at.column(name)
        return values[..., None] if values.ndim == at.ndim and values.dtype != object else values

    def rows(self, episode: Ints, row: Ints) -> dict[Key, Entry]:
        """What a storage holds for these steps."""
        at = self.steps.at(episode, row)
        entries = {self.keys[name]: self.entry(at, self.keys[name]) for name in self.stored}
        if self.last_step:
            left = self.steps.lengths[episode] - 1 - row
            entries |= outcomes(entries, left == 0, left == self._dropped[episode], self.last_step)
        return entries

    def next_stops(self, episode: Ints) -> Ints:
        """Where the rows that next observations come from stop."""
        return self.steps.lengths[episode] + self.steps.has_final[episode]

    def everything(self) -> TensorDict:
        """All the steps, with their next observations."""
        episode, row = self.runs.locate(np.arange(self.runs.total))
        entries = self.rows(episode, row)
        if self.following:
            at = self.steps.at(episode, np.minimum(row + 1, self.next_stops(episode) - 1))
            entries |= {("next", *key): self.entry(at, key) for key in self.following}
        return TensorDict({key: as_value(entry) for key, entry in entries.items()}, [len(row)])


def as_value(entry: Entry, shape: tuple[int, ...] | None = None) -> Any:
    """An entry as a tensordict holds it, with `shape` in place of its first dimension."""
    if isinstance(entry, dict):
        return from_fields({name: as_value(values, shape) for name, values in entry.items()})
    if shape is not None:
        entry = entry.reshape((*shape, *entry.shape[1:]))
    if entry.dtype != object:
        return torch.from_numpy(entry)
    if not entry.ndim or not entry.size:
        return NonTensorData(entry.item() if entry.size else None, batch_size=entry.shape)
    return NonTensorStack(*(entry if entry.ndim == 1 else map(as_value, entry)))
