"""One dataset as its user chose it: the steps that are offered, under TorchRL's keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._lerobot import layout
from lazyclip._lerobot.dataset import Dataset, Entry
from lazyclip._lerobot.filters import StepRanges, runs_of
from lazyclip._lerobot.keys import all_names, beside, refuse_clashes, usual_keys
from lazyclip._lerobot.metadata import LeRobotMetadata, chosen
from lazyclip._lerobot.table import is_numeric
from lazyclip._lerobot.transitions import (
    FLAGS_AND_REWARD,
    OUTCOMES,
    REWARD,
    Key,
    check_flag_shapes,
    check_reward,
    drops_last,
    observed,
    outcomes,
    refuse_nan_flags,
)
from lazyclip._reference.rows import window_at
from lazyclip._runtime.arguments import whole_number
from lazyclip.errors import UsageError

# Small, and needed to tell steps apart, so `columns=` does not remove them.
BOOKKEEPING = ("index", "timestamp", "task_index")
# The dataset's own `index`. TorchRL's samples have the buffer's positions under that name.
ABSOLUTE_INDEX: Key = ("absolute_index",)

Entries = dict[Key, Entry]


class Selection:
    """`last_step` is None unless the steps are transitions."""

    _zero_rewards = False  # Earlier releases made these up, and their pickles keep them.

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
        key_map: Mapping[str, Any] | None = None,
        tasks: Iterable[str | int] | None = None,
        step_mask: Any = None,
        drop_n_last_frames: int = 0,
        allow_misplaced_rows: bool = False,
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
        keys = usual_keys(metadata, key_map or {})
        self.stored = list(dict.fromkeys([*cameras, *names, "episode_index", "frame_index"]))
        # By LeRobot's name. It has "task" even where that is not stored.
        self.keys = {name: keys[name] for name in (*self.stored, "task")}
        refuse_clashes(self.keys)
        self.last_step = last_step
        read = [name for name in names if name in features]
        self.steps = Dataset(
            metadata, selected, cameras, read, shared=shared, allow_misplaced=allow_misplaced_rows
        )
        self._find_ends()
        if last_step:
            check_reward(self.keys, root)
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
            stated = [key for key in OUTCOMES if key in self.names]
            flags = self.read(stated, np.arange(len(steps.lengths)), steps.lengths - 1)
            refuse_nan_flags(flags, steps.metadata.root)
            check_flag_shapes(flags, steps.metadata.root)
            self._dropped = drops_last(flags, steps.has_final, self.last_step)

    def __getstate__(self) -> dict[str, Any]:
        # A stored format, inside the pickles of buffers. It holds plain values.
        return {
            "steps": self.steps.__getstate__(),
            "stored": self.stored,
            "keys": self.keys,
            "last_step": self.last_step,
            "_zero_rewards": self._zero_rewards,
            "runs": self.runs.to_bytes(self.steps.lengths),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        steps = state["steps"]
        if not isinstance(steps, Dataset):  # It is one in a buffer of format 2.
            steps = Dataset.__new__(Dataset)
            steps.__setstate__(state["steps"])
        runs = StepRanges.from_bytes(state["runs"], steps.lengths)
        vars(self).update({"_zero_rewards": True} | state, steps=steps, runs=runs)
        self._find_ends()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Selection:
        selection = cls.__new__(cls)
        selection.__setstate__(state)
        return selection

    def read(self, keys: Sequence[Key], episode: Ints, row: Ints) -> dict[Key, Any]:
        """What the dataset has under these keys."""
        found, entries = self.steps.read([self.names[key] for key in keys], episode, row), {}
        extension = self.steps.metadata._extension
        for key, (name, entry) in zip(keys, found.items(), strict=True):
            # TorchRL gives rewards and flags a last dimension of 1.
            is_outcome = key in FLAGS_AND_REWARD or name not in extension.keys
            is_vector = (key[0] == "next" and is_outcome) or name in extension.vectors
            if name in extension.booleans:
                entry = entry.astype(bool)
            if is_vector and name not in self.steps.cameras:
                is_scalar = entry.ndim == row.ndim and entry.dtype != object
                entry = entry[..., None] if is_scalar else entry
            entries[key] = entry
        return entries

    def rows(self, episode: Ints, row: Ints) -> Entries:
        """What a storage holds for these steps."""
        entries = self.read([self.keys[name] for name in self.stored], episode, row)
        if self.last_step:
            left = self.steps.lengths[episode] - 1 - row
            reward = entries.get(REWARD)
            refuse_nan_flags(entries, self.steps.metadata.root)
            entries |= outcomes(entries, left == 0, left == self._dropped[episode], self.last_step)
            if self._zero_rewards:
                entries.setdefault(REWARD, np.zeros((len(row), 1), np.float32))
            if reward is not None and self.names[REWARD] in self.steps.metadata._extension.keys:
                entries[REWARD] = reward  # In its own dtype.
        return entries

    def labels(self, episode: Ints, row: Ints) -> Entries:
        """The task's text and the dataset's own index, which a buffer adds to its samples."""
        names = {}
        if "task" not in self.stored and "task_index" in self.stored:
            names["task"] = self.keys["task"]
        if "index" in self.stored and ABSOLUTE_INDEX not in self.names:
            names["index"] = ABSOLUTE_INDEX
        return {names[name]: entry for name, entry in self.steps.read(names, episode, row).items()}

    def neighbours(self, episode: Ints, row: Ints, windows: Mapping[Key, Ints]) -> Entries:
        """Windows, with their masks, and next observations. `windows` has offsets in steps."""
        lengths = self.steps.lengths[episode]
        entries = self._windows(windows, episode, row, lengths)
        if self.following:
            stops = lengths + self.steps.has_final[episode]
            row = np.minimum(row + 1, stops - 1)
            windowed = {key: windows[key] for key in self.following if key in windows}
            after = self.read([key for key in self.following if key not in windows], episode, row)
            after |= self._windows(windowed, episode, row, stops)
            entries |= {("next", *key): entry for key, entry in after.items()}
        return entries

    def _windows(
        self, windows: Mapping[Key, Ints], episode: Ints, row: Ints, stops: Ints
    ) -> Entries:
        entries: Entries = {}
        for key, offsets in windows.items():
            taken, is_pad = window_at(row, offsets, np.zeros_like(stops), stops)
            entries[beside(key, "is_pad")] = is_pad
            entries |= self.read([key], episode[:, None], taken)
        return entries
