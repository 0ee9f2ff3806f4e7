"""Reads tensordicts as the arrays and flags that a `Writer` takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensor_collection

from lazyclip._observations.batch import CameraArrays, IncomingBatch, Kind
from lazyclip._observations.episodes import END_FLAGS, StepFlags, ends_of
from lazyclip._torchrl.entries import TRAJECTORY_KEYS, next_key
from lazyclip._torchrl.torchrl_private import entries_of
from lazyclip.errors import UsageError

_MOST_DIMENSIONS = 8


def kind_of(shape: Sequence[int], dtype: torch.dtype, has_next: bool) -> Kind:
    return Kind(tuple(shape), str(dtype).removeprefix("torch."), has_next)


def _entry(data: Any, key: NestedKey) -> Any:
    """Like `data.get(key, None)`, but quick enough for the dozen keys that each `add` asks for."""
    for name in (key,) if isinstance(key, str) else key:
        if type(data) is TensorDict:
            data = entries_of(data).get(name)  # type: ignore[union-attr]
        else:
            data = data.get(name, None) if is_tensor_collection(data) else None
        if data is None:
            break
    return data


class StepGrid:
    """Sees a batch as sequences of steps. Time is the dimension named "time", or else the last."""

    def __init__(self, data: TensorDictBase) -> None:
        self._data, self._batch = data, tuple(data.batch_size)
        batch, names = self._batch or (1,), data.names if len(self._batch) > 1 else ()
        self._last = len(batch) - 1
        self._time = names.index("time") if "time" in names else self._last
        self._others = (*batch[: self._time], *batch[self._time + 1 :])
        self._length, self.rows = batch[self._time], math.prod(batch)
        self._next = _entry(data, "next")

    def _array(self, tensor: torch.Tensor) -> np.ndarray:
        """`[rows, ...]`, sequence after sequence."""
        plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_complex())
        array = tensor.numpy(force=not plain)  # Forcing it takes three times as long.
        inner = array.shape[len(self._batch) :]
        if self._time != self._last:
            array = np.moveaxis(array, self._time, self._last)
        return array.reshape(self.rows, *inner)

    def as_given(self, key: NestedKey, values: np.ndarray) -> np.ndarray:
        """From `[agents, rows, size]` to `[*batch, *agents, size]`."""
        size, agents = values.shape[-1], self._agents(key)
        if agents:
            values = values.transpose(1, 0, 2)
        if self._time != self._last:
            values = np.moveaxis(values.reshape(*self._others, self._length, -1), -2, self._time)
        return np.ascontiguousarray(values).reshape(*self._batch, *agents, size)

    def _agents(self, key: NestedKey) -> tuple[int, ...]:
        """The dimensions that the tensordict around `key` has beyond the batch."""
        return () if isinstance(key, str) else self._data.get(key[:-1]).shape[len(self._batch) :]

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
        return kind_of(shape, pixels.dtype, has_next)

    def _samples(self, key: NestedKey, pixels: torch.Tensor) -> np.ndarray:
        if pixels.dtype == torch.bfloat16:  # NumPy lacks it. A cast would not keep a NaN's bits.
            pixels = (pixels.view(torch.int16).int() << 16).view(torch.float32)
        try:
            return self._array(pixels)
        except TypeError as error:
            raise UsageError(f"{key!r} can't be recorded: {error}. Convert it first.") from error

    def _cameras(self, key: NestedKey) -> list[CameraArrays]:
        pixels, agents = _entry(self._data, key), self._agents(key)
        following = _entry(self._next, key)
        leading = len(self._batch) + len(agents)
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
            return [CameraArrays(key, 0, kind, seen, after)]
        places = [(slice(None), *agent) for agent in np.ndindex(agents)]
        return [
            CameraArrays(key, agent, kind, seen[at], None if after is None else after[at])
            for agent, at in enumerate(places)
        ]

    def _column(self, data: Any, key: NestedKey, is_flag: bool = False) -> list[Any] | None:
        """A number or flag for each row, if the data has one."""
        values = _entry(data, key)
        if values is None or not isinstance(values, torch.Tensor):
            return None
        if values.numel() == self.rows:
            return [values.item()] if self.rows == 1 else self._array(values).ravel().tolist()
        if not is_flag:
            return None
        # With a flag for each agent, the episode goes on until all of them are done.
        return np.ravel(self._array(values).reshape(self.rows, -1).all(-1)).tolist()

    def _ends(self) -> list[int]:
        for data in self._next, self._data:
            flags = [self._column(data, key, True) for key in END_FLAGS]
            if any(flags):
                return ends_of(self.rows, *flags)
        return ends_of(self.rows, None, None, None)

    def _trajectories(self, traj_key: NestedKey | None) -> list[Any] | None:
        for key in TRAJECTORY_KEYS if traj_key is None else [traj_key]:
            ids = self._column(self._data, key)
            if ids is not None:
                return ids
        if traj_key is not None:
            raise UsageError(f"traj_key={traj_key!r} must name a tensor with one id for each step.")
        return None

    def batch(self, keys: Sequence[NestedKey], traj_key: NestedKey | None) -> IncomingBatch:
        cameras = [camera for key in keys for camera in self._cameras(key)]
        flags = StepFlags(
            starts=range(0, self.rows + 1, self._length),
            ends=self._ends(),
            begins=self._column(self._data, "is_init", True),
            trajectories=self._trajectories(traj_key),
            counts=self._column(self._data, "step_count"),
            flat=len(self._batch) <= 1,
        )
        return IncomingBatch(cameras, flags, self._column(self._data, "steps_to_next_obs"))


def _alike(pixels: torch.Tensor, other: Any) -> bool:
    if not isinstance(other, torch.Tensor) or other.is_nested:
        return False
    return other.shape == pixels.shape and other.dtype == pixels.dtype


def _refuse_unlike(first: IncomingBatch, other: IncomingBatch) -> None:
    for key in dict.fromkeys(camera.key for camera in first.cameras):
        kinds = [camera.kind for camera in first.cameras if camera.key == key]
        others = [camera.kind for camera in other.cameras if camera.key == key]
        if kinds != others:
            raise UsageError(
                f"{key!r} is {len(kinds)} x {kinds[0]} in one trajectory and {len(others)} x "
                f"{others[0]} in another. One sample could not hold both. Convert the data."
            )


def _chained(columns: Sequence[Any]) -> Any:
    return None if None in columns else list(itertools.chain(*columns))


def joined(parts: list[IncomingBatch]) -> IncomingBatch:
    """One batch of trajectories that are too unequal to stack."""
    if len(parts) == 1:
        return parts[0]
    starts = [0]
    for part in parts:
        _refuse_unlike(parts[0], part)
        starts += [starts[-1] + start for start in part.flags.starts[1:]]
    cameras = []
    for same in zip(*(part.cameras for part in parts), strict=True):
        camera = same[0]._replace(seen=np.concatenate([one.seen for one in same]))
        if camera.kind.has_next:
            camera = camera._replace(following=np.concatenate([one.following for one in same]))
        cameras.append(camera)
    names = "ends", "begins", "trajectories", "counts"
    columns = {name: _chained([getattr(part.flags, name) for part in parts]) for name in names}
    flags = StepFlags(starts, **columns, flat=False, ragged=True)
    return IncomingBatch(cameras, flags, _chained([part.ahead for part in parts]))
