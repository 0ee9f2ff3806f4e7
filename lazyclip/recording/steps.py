"""Reads a batch of steps as lanes: sequences in which each step may follow the one before."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from lazyclip.errors import UsageError
from lazyclip.transforms.entries import TRAJECTORY_KEYS, next_key

# What a step's flags say of its episode. TorchRL's trainers mark the end of each batch as
# truncated but not done, so such an episode goes on if the next frame shows that it does.
GOES_ON, MAY_END, ENDS = range(3)

_END_FLAGS = ("done", "terminated", "truncated")
_MOST_DIMENSIONS = 8


class Kind(NamedTuple):
    """What all the observations under one key have in common."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    has_next: bool

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype} {list(self.shape)}, {'with' if self.has_next else 'without'} a next"


class Lane(NamedTuple):
    """Each field has an entry for each step. The first two have such a list for each key."""

    seen: list[np.ndarray]
    next: list[np.ndarray | None]
    ends: list[int]
    begins: list[bool] | None
    trajectories: list[Any] | None
    ahead: list[int] | None  # How many steps on the next observation is, after n-step returns.
    counts: list[int] | None  # Of steps, since the reset.


@dataclass
class Circumstances:
    """What the recorder knows of a batch beside its contents."""

    traj_key: NestedKey | None = None
    # For each key with `offsets`: how many frames they look back.
    history: Mapping[NestedKey, int] = field(default_factory=dict)
    resized: bool = False
    loads: int = 0  # How many checkpoints have been loaded.
    assigned: bool = False  # The rows replace others, so they may be from any time.
    scattered: bool = False  # They go to places that need not be neighbours.
    # What the storage holds under a key already.
    stored: Callable[[NestedKey], Kind | None] = lambda key: None
    # The steps after these, which an n-step transform has seen and not yet passed on.
    held_back: Callable[[], TensorDictBase | None] = lambda: None


class _Grid:
    """Sees any batch as `[B, T]`. Time is the dimension named "time", or else the last."""

    def __init__(self, data: TensorDictBase) -> None:
        self.data, self.batch = data, tuple(data.batch_size)
        batch, names = self.batch or (1,), data.names if len(self.batch) > 1 else ()
        self._last = len(batch) - 1
        self._time = names.index("time") if "time" in names else self._last
        self._others = (*batch[: self._time], *batch[self._time + 1 :])
        self.shape = (math.prod(self._others), batch[self._time])
        self._next = data.get("next", None)

    def _array(self, tensor: torch.Tensor) -> np.ndarray:
        array = tensor.numpy(force=True)
        inner = array.shape[len(self.batch) :]
        if self._time != self._last:
            array = np.moveaxis(array, self._time, self._last)
        return array.reshape(self.shape + inner)

    def as_given(self, values: np.ndarray) -> np.ndarray:
        """From a value for each step of each lane back to the shape of the batch."""
        if self._time != self._last:
            values = np.moveaxis(values.reshape(*self._others, -1), -1, self._time).copy()
        return values.reshape(self.batch)

    def _kind(self, key: NestedKey, pixels: Any, has_next: bool) -> Kind:
        if not isinstance(pixels, torch.Tensor) or pixels.is_nested:
            raise UsageError(
                f"{key!r} holds {type(pixels).__name__}, not a tensor of frames. Check in_keys."
            )
        shape = tuple(pixels.shape[len(self.batch) :])
        if not 2 <= len(shape) <= _MOST_DIMENSIONS or 0 in shape:
            raise UsageError(
                f"{key!r} is {list(shape)} for each step of a batch {list(self.batch)}. A frame is "
                f"at least [H, W], in at most {_MOST_DIMENSIONS} dimensions. Leave this key out of "
                "in_keys, or check the batch size."
            )
        return Kind(shape, pixels.dtype, has_next)

    def _samples(self, key: NestedKey, pixels: torch.Tensor) -> np.ndarray:
        if pixels.dtype == torch.bfloat16:  # NumPy lacks it. A cast would not keep a NaN's bits.
            pixels = (pixels.view(torch.int16).int() << 16).view(torch.float32)
        try:
            return self._array(pixels)
        except TypeError as error:
            raise UsageError(f"{key!r} can't be recorded: {error}. Convert it first.") from error

    def camera(self, key: NestedKey) -> tuple[Kind, np.ndarray, np.ndarray | None]:
        pixels = self.data.get(key)
        following = None if self._next is None else self.data.get(next_key(key), None)
        kind = self._kind(key, pixels, following is not None)
        if following is None:
            return kind, self._samples(key, pixels), None
        if self._kind(next_key(key), following, True) != kind:
            raise UsageError(
                f"{key!r} is {pixels.dtype} {list(pixels.shape)} but {next_key(key)!r} is "
                f"{following.dtype} {list(following.shape)}. Apply the same transforms to both."
            )
        return kind, self._samples(key, pixels), self._samples(key, following)

    def _flag(self, data: Any, key: str) -> list[list[bool]] | None:
        flag = data.get(key, None)
        if not isinstance(flag, torch.Tensor):
            return None
        grid: Any = self._array(flag)
        # With a flag for each agent, the episode goes on until all of them are done.
        if grid.size != self.shape[0] * self.shape[1]:
            grid = grid.reshape(*self.shape, -1).all(-1)
        return grid.reshape(self.shape).tolist()

    def _numbers(self, key: NestedKey) -> list[list[Any]] | None:
        values = self.data.get(key, None)
        if isinstance(values, torch.Tensor) and values.numel() == self.shape[0] * self.shape[1]:
            return self._array(values).reshape(self.shape).tolist()
        return None

    def _ends(self) -> list[list[int]]:
        ends = [[GOES_ON] * self.shape[1] for _ in range(self.shape[0])]
        for data in self._next, self.data:
            flags = [self._flag(data, key) for key in _END_FLAGS] if hasattr(data, "keys") else []
            if not any(flags):
                continue
            done, terminated, truncated = flags
            for grid, end in (
                (truncated, MAY_END if done else ENDS),
                (terminated, ENDS),
                (done, ENDS),
            ):
                for lane, marks in enumerate(grid or ()):
                    if any(marks):
                        ends[lane] = [
                            end if m else e for m, e in zip(marks, ends[lane], strict=True)
                        ]
            break
        return ends

    def _trajectories(self, traj_key: NestedKey | None) -> list[list[Any]] | None:
        for key in TRAJECTORY_KEYS if traj_key is None else [traj_key]:
            if (ids := self._numbers(key)) is not None:
                return ids
        if traj_key is not None:
            raise UsageError(f"traj_key={traj_key!r} must name a tensor with one id for each step.")
        return None

    def lanes(
        self, keys: Sequence[NestedKey], traj_key: NestedKey | None
    ) -> tuple[list[Kind], list[Lane]]:
        kinds, seen, following = zip(*map(self.camera, keys), strict=True)
        columns = (
            self._flag(self.data, "is_init"),
            self._trajectories(traj_key),
            self._numbers("steps_to_next_obs"),
            None if any(kind.has_next for kind in kinds) else self._numbers("step_count"),
        )
        return list(kinds), [
            Lane(
                [grid[lane] for grid in seen],
                [None if grid is None else grid[lane] for grid in following],
                ends,
                *(column and column[lane] for column in columns),  # type: ignore[arg-type]
            )
            for lane, ends in enumerate(self._ends())
        ]


class Steps:
    """The steps of one write. It has several `parts` if they are too unequal to stack."""

    def __init__(
        self, parts: Sequence[TensorDictBase], keys: Sequence[NestedKey], given: Circumstances
    ) -> None:
        self.keys, self.given = keys, given
        self._grids = [_Grid(part) for part in parts]
        self.ragged = len(parts) > 1
        self.kinds, self.lanes = self._grids[0].lanes(keys, given.traj_key)
        for grid in self._grids[1:]:
            kinds, lanes = grid.lanes(keys, given.traj_key)
            self.lanes += lanes
            for key, first, other in zip(keys, self.kinds, kinds, strict=True):
                if first != other:
                    raise UsageError(
                        f"{key!r} is {first} in one trajectory and {other} in another. One sample "
                        "could not hold both. Convert the data."
                    )

    @functools.cached_property
    def held_back(self) -> list[Lane] | None:
        """What follows each lane, if that is known. Its frames are only a guess until checked."""
        data = self.given.held_back()
        if data is None or any(data.get(key, None) is None for key in self.keys):
            return None
        kinds, lanes = _Grid(data).lanes(self.keys, None)
        return lanes if (kinds, len(lanes)) == (self.kinds, len(self.lanes)) else None

    def as_given(self, columns: np.ndarray) -> list[list[np.ndarray]]:
        """Cut `[columns, steps]` into those columns for each part, in the part's shape."""
        parts, at = [], 0
        for grid in self._grids:
            stop = at + grid.shape[0] * grid.shape[1]
            parts.append([grid.as_given(column) for column in columns[:, at:stop]])
            at = stop
        return parts
