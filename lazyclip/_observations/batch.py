"""A batch of steps on its way to be recorded, as NumPy arrays and plain flags."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lazyclip._observations.episodes import StepFlags

Key = str | tuple[str, ...]


class Kind(NamedTuple):
    """What all the observations under one key have in common."""

    shape: tuple[int, ...]
    dtype: str  # As torch names it. The arrays of "bfloat16" hold float32.
    has_next: bool

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}, {'with' if self.has_next else 'without'} a next"


class CameraArrays(NamedTuple):
    """A key, or one agent's share of it where it lies in a tensordict of agents."""

    key: Key
    agent: int
    kind: Kind
    seen: np.ndarray  # `[rows, *shape]`
    following: np.ndarray | None


class IncomingBatch(NamedTuple):
    cameras: list[CameraArrays]
    flags: StepFlags
    # How many steps on each row's next observation is, after n-step returns.
    ahead: Sequence[int] | None = None

    def neighbours(self, camera: CameraArrays) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Pairs of observations of which the second may be one step after the first."""
        seen, following, starts = camera.seen, camera.following, self.flags.starts
        for start, stop in itertools.pairwise(starts):
            for row in range(start, stop):
                if following is not None and (self.ahead is None or self.ahead[row] == 1):
                    yield seen[row], following[row]
                if row + 1 < stop and not self.flags.ends[row]:
                    yield seen[row], seen[row + 1]


@dataclass
class WriteContext:
    """What the recorder knows of a batch beside its contents."""

    # For each key with `offsets`: how many frames they look back.
    history: Mapping[Key, int] = field(default_factory=dict)
    resized: bool = False
    capacity: int | None = None  # How many steps the storage holds when it is full.
    # What the storage holds under a key already.
    stored: Callable[[Key], Kind | None] = lambda key: None
    # The steps after these, which an n-step transform has seen and not yet passed on.
    held_back: Callable[[], IncomingBatch | None] = lambda: None
