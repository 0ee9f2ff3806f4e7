"""Which steps a buffer offers, as runs of consecutive steps. No step is copied."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import Dataset
from lazyclip._reference.rows import integers
from lazyclip.errors import UsageError


class StepRanges(NamedTuple):
    episode: Ints
    first: Ints  # The row at which each starts.
    stops: Ints  # Of the positions in the buffer.

    @classmethod
    def of(cls, episode: Ints, first: Ints, lengths: Ints) -> StepRanges:
        kept = lengths > 0
        stops = np.cumsum(lengths[kept], dtype=np.int64)
        return cls(episode[kept].astype(np.int32), first[kept].astype(np.int32), stops)

    @property
    def lengths(self) -> Ints:
        return np.diff(self.stops, prepend=0)

    @property
    def total(self) -> int:
        return int(self.stops[-1]) if len(self.stops) else 0

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The episode and the row at each position."""
        run = self.stops.searchsorted(positions, "right")
        heads = np.where(run > 0, self.stops[run - 1], 0)
        return self.episode[run], self.first[run] + (positions - heads)

    def to_bytes(self, episode_lengths: Ints) -> bytes:
        """Pickles hold this: a bit for each step and a 0 after each episode, deflated."""
        starts = _heads(episode_lengths)[self.episode] + self.first
        edges = np.stack([starts, starts + self.lengths], 1).ravel()
        counts = np.diff(edges, prepend=0, append=edges[-1] + 1)
        return zlib.compress(np.packbits((np.arange(len(counts)) % 2 == 1).repeat(counts)).data)

    @classmethod
    def from_bytes(cls, data: bytes, episode_lengths: Ints) -> StepRanges:
        bits = np.unpackbits(np.frombuffer(zlib.decompress(data), np.uint8)).view(bool)
        starts, stops = np.flatnonzero(np.diff(bits, prepend=False)).reshape(-1, 2).T
        heads = _heads(episode_lengths)
        episode = heads.searchsorted(starts, "right") - 1
        return cls.of(episode, starts - heads[episode], stops - starts)


def _heads(episode_lengths: Ints) -> Ints:
    return np.cumsum(episode_lengths + 1) - episode_lengths - 1


def runs_of(
    steps: Dataset, limits: Ints, tasks: Iterable[str | int] | None, step_mask: Any
) -> StepRanges:
    """Of each episode's first `limits` rows, those that have one of `tasks` and a true mask."""
    if tasks is None and step_mask is None:
        return StepRanges.of(np.arange(len(limits)), np.zeros_like(limits), limits)
    wanted = None if tasks is None else _task_numbers(steps, tasks)
    lengths = steps.metadata._episodes["length"]
    heads = (np.cumsum(lengths) - lengths)[steps.selected]
    if step_mask is not None:
        is_tensor = isinstance(step_mask, torch.Tensor)
        step_mask = step_mask.numpy(force=True) if is_tensor else np.asarray(step_mask)
        if step_mask.dtype != bool or step_mask.shape != (lengths.sum(),):
            raise UsageError(
                f"step_mask needs a bool for each of the {lengths.sum():,} steps of "
                f"{steps.metadata.root}, whichever episodes are chosen; got {step_mask.dtype} of "
                f"shape {step_mask.shape}."
            )
    found = []
    for episode, row in steps.chunks():
        kept = row < limits[episode]
        if wanted is not None:
            kept &= np.isin(steps.column("task_index", episode, row), wanted)
        if step_mask is not None:
            kept &= step_mask[heads[episode] + row]
        joined = kept & np.roll(kept, 1) & (row > 0)
        first, last = np.flatnonzero(kept & ~joined), np.flatnonzero(kept & ~np.roll(joined, -1))
        found.append(np.array([episode[first], row[first], last + 1 - first], np.int32))
    return StepRanges.of(*np.concatenate(found, 1))


def _task_numbers(steps: Dataset, tasks: Iterable[str | int]) -> Ints:
    listed, root = steps.metadata.tasks, steps.metadata.root
    if "task_index" not in steps.names:
        raise UsageError(f"{root} has no task_index, so tasks= can't choose among its steps.")
    asked = [tasks] if isinstance(tasks, str) else list(tasks)
    texts = {task for task in asked if isinstance(task, str)}
    numbers = integers([task for task in asked if not isinstance(task, str)], "tasks").tolist()
    unknown = [*texts - set(listed), *(n for n in numbers if not 0 <= n < len(listed))]
    if unknown:
        raise UsageError(
            f"{root} has no task {unknown[0]!r}. Give texts from LeRobotMetadata(root).tasks, or "
            "positions in that list."
        )
    return np.array(numbers + [n for n, text in enumerate(listed) if text in texts], np.int64)
