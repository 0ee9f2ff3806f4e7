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

from lazyclip._torchrl.entries import TRAJECTORY_KEYS, next_key
from lazyclip.errors import UsageError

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


class Camera(NamedTuple):
    """A key, or one agent's share of it where it lies in a tensordict of agents."""

    key: NestedKey
    kind: Kind
    agent: int = 0


class StepSequence(NamedTuple):
    """Each field has an entry for each step. The first two have such a list for each camera."""

    seen: list[np.ndarray]
    next: list[np.ndarray | None]
    ends: list[int]
    begins: list[bool] | None
    trajectories: list[Any] | None
    ahead: list[int] | None  # How many steps on the next observation is, after n-step returns.
    counts: list[int] | None  # Of steps, since the reset.


@dataclass
class WriteContext:
    """What the recorder knows of a batch beside its contents."""

    traj_key: NestedKey | None = None
    # For each key with `offsets`: how many frames they look back.
    history: Mapping[NestedKey, int] = field(default_factory=dict)
    resized: bool = False
    capacity: int | None = None  # How many steps the storage holds when it is full.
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
        plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_complex())
        array = tensor.numpy(force=not plain)  # Forcing it takes three times as long.
        inner = array.shape[len(self.batch) :]
        if self._time != self._last:
            array = np.moveaxis(array, self._time, self._last)
        return array.reshape(self.shape + inner)

    def as_given(self, columns: np.ndarray, agents: tuple[int, ...]) -> np.ndarray:
        """From `[columns, agents, steps]`, lane after lane, to `[columns, *batch, *agents]`."""
        if agents:
            columns = columns.transpose(0, 2, 1)
        if self._time != self._last:
            lanes = columns.reshape(len(columns), *self._others, self.shape[1], -1)
            columns = np.moveaxis(lanes, -2, 1 + self._time)
        return np.ascontiguousarray(columns).reshape(-1, *self.batch, *agents)

    def agents(self, key: NestedKey) -> tuple[int, ...]:
        """The dimensions that the tensordict around `key` has beyond the batch."""
        return () if isinstance(key, str) else self.data.get(key[:-1]).shape[len(self.batch) :]

    def _kind(self, key: NestedKey, pixels: Any, leading: int, has_next: bool) -> Kind:
        if not isinstance(pixels, torch.Tensor) or pixels.is_nested:
            raise UsageError(
                f"{key!r} holds {type(pixels).__name__}, not a tensor of frames. Check in_keys."
            )
        whole = tuple(pixels.shape)
        shape = whole[leading:]
        if not 2 <= len(shape) <= _MOST_DIMENSIONS or 0 in whole:
            raise UsageError(
                f"{key!r} is {list(shape)} for each step of a batch {list(whole[:leading])}. A "
                f"frame is at least [H, W], in at most {_MOST_DIMENSIONS} dimensions. Leave this "
                "key out of in_keys, or check the batch size."
            )
        return Kind(shape, pixels.dtype, has_next)

    def _samples(self, key: NestedKey, pixels: torch.Tensor) -> np.ndarray:
        if pixels.dtype == torch.bfloat16:  # NumPy lacks it. A cast would not keep a NaN's bits.
            pixels = (pixels.view(torch.int16).int() << 16).view(torch.float32)
        try:
            return self._array(pixels)
        except TypeError as error:
            raise UsageError(f"{key!r} can't be recorded: {error}. Convert it first.") from error

    def cameras(self, key: NestedKey) -> list[tuple[Camera, np.ndarray, np.ndarray | None]]:
        """Each with its observations and their next ones, as `[B, T, *shape]`."""
        pixels, agents = self.data.get(key), self.agents(key)
        following = self._next.get(key, None) if isinstance(self._next, TensorDictBase) else None
        leading = len(self.batch) + len(agents)
        kind = self._kind(key, pixels, leading, following is not None)
        if following is not None and not _alike(pixels, following):
            self._kind(next_key(key), following, leading, True)
            raise UsageError(
                f"{key!r} is {pixels.dtype} {list(pixels.shape)} but {next_key(key)!r} is "
                f"{following.dtype} {list(following.shape)}. Apply the same transforms to both."
            )
        seen = self._samples(key, pixels)
        after = None if following is None else self._samples(key, following)
        if not agents:
            return [(Camera(key, kind), seen, after)]
        places = [(slice(None), slice(None), *agent) for agent in np.ndindex(agents)]
        return [
            (Camera(key, kind, number), seen[at], None if after is None else after[at])
            for number, at in enumerate(places)
        ]

    def _column(self, data: Any, key: NestedKey, is_flag: bool = False) -> list[list[Any]] | None:
        """A number or flag for each step of each lane, if the data has one."""
        values = data.get(key, None)
        if values is None or not isinstance(values, torch.Tensor):
            return None
        count = values.numel()
        if count == self.shape[0] * self.shape[1]:
            if count == 1:
                return [[values.item()]]
            return self._array(values).reshape(self.shape).tolist()
        if not is_flag:
            return None
        # With a flag for each agent, the episode goes on until all of them are done.
        return self._array(values).reshape(*self.shape, -1).all(-1).tolist()  # type: ignore[return-value]

    def _ends(self) -> list[list[int]]:
        ends = [[GOES_ON] * self.shape[1] for _ in range(self.shape[0])]
        for data in self._next, self.data:
            if not isinstance(data, TensorDictBase):
                continue
            done, terminated, truncated = [self._column(data, key, True) for key in _END_FLAGS]
            # Where there is no `done`, `truncated` stands in for it.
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
            if done or terminated or truncated:
                break
        return ends

    def _trajectories(self, traj_key: NestedKey | None) -> list[list[Any]] | None:
        for key in TRAJECTORY_KEYS if traj_key is None else [traj_key]:
            if (ids := self._column(self.data, key)) is not None:
                return ids
        if traj_key is not None:
            raise UsageError(f"traj_key={traj_key!r} must name a tensor with one id for each step.")
        return None

    def lanes(
        self, keys: Sequence[NestedKey], traj_key: NestedKey | None
    ) -> tuple[list[Camera], list[StepSequence]]:
        cameras, seen, following = zip(*[c for key in keys for c in self.cameras(key)], strict=True)
        begins, ids = self._column(self.data, "is_init", True), self._trajectories(traj_key)
        ahead = self._column(self.data, "steps_to_next_obs")
        counts = self._column(self.data, "step_count")
        return list(cameras), [
            StepSequence(
                [grid[lane] for grid in seen],
                [None if grid is None else grid[lane] for grid in following],
                ends,
                begins[lane] if begins else None,
                ids[lane] if ids else None,
                ahead[lane] if ahead else None,
                counts[lane] if counts else None,
            )
            for lane, ends in enumerate(self._ends())
        ]


def _alike(pixels: torch.Tensor, other: Any) -> bool:
    if not isinstance(other, torch.Tensor) or other.is_nested:
        return False
    return other.shape == pixels.shape and other.dtype == pixels.dtype


class IncomingBatch:
    """The steps of one write. It has several `parts` if they are too unequal to stack."""

    def __init__(
        self, parts: Sequence[TensorDictBase], keys: Sequence[NestedKey], given: WriteContext
    ) -> None:
        self.keys, self.given = keys, given
        self._grids = [_Grid(part) for part in parts]
        self.ragged = len(parts) > 1
        # Nothing in the batch's shape says which environment a step is from.
        self.flat = not self.ragged and parts[0].ndim <= 1
        self.cameras, self.lanes = self._grids[0].lanes(keys, given.traj_key)
        for grid in self._grids[1:]:
            cameras, lanes = grid.lanes(keys, given.traj_key)
            self.lanes += lanes
            for key in keys if cameras != self.cameras else ():
                first, other = ([c for c in of if c.key == key] for of in (self.cameras, cameras))
                if first != other:
                    raise UsageError(
                        f"{key!r} is {len(first)} x {first[0].kind} in one trajectory and "
                        f"{len(other)} x {other[0].kind} in another. One sample could not hold "
                        "both. Convert the data."
                    )

    @functools.cached_property
    def held_back(self) -> list[StepSequence] | None:
        """What follows each lane, if that is known. Its frames are only a guess until checked."""
        data = self.given.held_back()
        if data is None or any(data.get(key, None) is None for key in self.keys):
            return None
        cameras, lanes = _Grid(data).lanes(self.keys, self.given.traj_key)
        return lanes if (cameras, len(lanes)) == (self.cameras, len(self.lanes)) else None

    def as_given(self, key: NestedKey, rows: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        """From a row for each step of each of a key's cameras, to columns in each part's shape."""
        agents, columns = self._grids[0].agents(key), np.array(rows, np.int64).T
        columns = columns.reshape(len(columns), math.prod(agents), -1)
        parts, at = [], 0
        for grid in self._grids:
            stop = at + grid.shape[0] * grid.shape[1]
            parts.append(grid.as_given(columns[..., at:stop], agents))
            at = stop
        return parts
