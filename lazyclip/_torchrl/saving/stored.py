"""Reads the steps of a buffer or a tensordict in the order of their writing, with their frames."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase, is_tensor_collection
from torchrl.data import ListStorage, ReplayBuffer

from lazyclip._index.index import Ints
from lazyclip._observations.stacking import Stacking
from lazyclip._reference.rows import References
from lazyclip._sources.address import RECORDING
from lazyclip._sources.track import track_at
from lazyclip._torchrl import torchrl_private, torchrl_refs
from lazyclip._torchrl.augment import AugmentClipTransform
from lazyclip._torchrl.base import BufferTransform, DecodingTransform
from lazyclip._torchrl.decode import DecodeVideoTransform
from lazyclip._torchrl.entries import put_frames
from lazyclip._torchrl.lerobot.restore import RestoreFrames
from lazyclip._torchrl.storage import StorageView
from lazyclip.errors import UsageError
from lazyclip.ref import holds_references

Key = tuple[str, ...]

_MASKS = ("collector", "mask"), ("mask",)
_ROWS_READ = 256


def _completing(buffer: ReplayBuffer) -> list[Any]:
    """The transforms up to the last that adds frames or neighbours. The rest serve training."""
    transforms = torchrl_private.transforms_of(buffer)
    # A dataset's frames are saved as they are stored, and the copy restores them as it does.
    chain = [one for one in transforms if not isinstance(one, AugmentClipTransform | RestoreFrames)]
    while chain and not isinstance(chain[-1], BufferTransform):
        chain.pop()
    return chain


def _leaves(data: Any, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name in data.keys():  # noqa: SIM118  A tensordict iterates over its rows.
        value = torchrl_refs.convert(data.get(name))
        is_text = isinstance(value, NonTensorData | NonTensorStack)
        if is_tensor_collection(value) and not is_text and not holds_references(value):
            yield from _leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _recorded_stacks(data: Any) -> Iterator[tuple[Key, Stacking]]:
    for key, value in _leaves(data):
        addresses = References.of(value).addresses if holds_references(value) else []
        if addresses and addresses[0].kind == RECORDING:
            layout = track_at(addresses[0]).layout
            if layout.depth > 1:
                yield key, Stacking(layout.depth, layout.axis)


def _array(value: Any, count: int) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    items = value.tolist() if isinstance(value, NonTensorStack) else [value.data] * count
    return np.fromiter(items, object, count)


class StoredSteps:
    """Steps are numbered in the order of writing, environment by environment where that is known.

    Attributes:
        streams: For each step, the row of the batch that it came in.
        streams_are_environments: If not, one environment's steps may be in several streams.
        wrapped: Whether the oldest steps have been written over.
        decoded: The keys that held references.
        dtypes: Of each key, as torch names it.
        mixture: The datasets of a `LeRobotReplayBuffer`, or None.
        stackings: For the keys of recorded stacks, how the first step read was cut into frames.
    """

    def __init__(self, source: Any) -> None:
        self._source, self._chain, self.wrapped = source, [], False
        self.decoded: set[Key] = set()
        self.stackings: dict[Key, Stacking] = {}
        self.dtypes: dict[Key, str] = {}
        self.mixture: Any = (
            vars(source).get("_mixture") if isinstance(source, ReplayBuffer) else None
        )
        self._sizes: Ints | None = None
        if isinstance(source, ReplayBuffer):
            self._storage, self._chain = source.storage, _completing(source)
            numbers, time = self._buffer_numbers()
        elif is_tensor_collection(source) and source.ndim:
            self._storage = source
            numbers = np.arange(source.numel()).reshape(source.shape)
            time = source.names.index("time") if "time" in source.names else None
        else:
            raise UsageError(
                "Expected a replay buffer, or a tensordict with a batch size, got "
                f"{type(source).__name__}."
            )
        if not numbers.size:
            raise UsageError("There are no steps to save.")
        self.streams_are_environments = time is not None
        numbers = np.moveaxis(numbers, -1 if time is None else time, -1)
        real = np.flatnonzero(~self._padding(numbers.ravel()))
        if not len(real):
            raise UsageError("There are no steps to save, as every row is marked as padding.")
        self._numbers, self.streams = numbers.ravel()[real], real // numbers.shape[-1]
        self._writes = self._writer_state()

    def _padding(self, numbers: Ints) -> np.ndarray:
        """Which rows only fill a batch of trajectories out to one length.

        TorchRL marks the others in ("collector", "mask") or in "mask". As that could be anyone's
        key, it counts only if the rows that it excludes hold nothing but zeros.
        """
        nothing = np.zeros(len(numbers), bool)
        first = dict(_leaves(self._rows(numbers[:1])))
        keys = [k for k in _MASKS if getattr(first.get(k), "dtype", None) == torch.bool]
        if not keys or first[keys[0]].numel() != 1:
            return nothing
        found = []
        for start in range(0, len(numbers), _ROWS_READ):
            rows = dict(_leaves(self._rows(numbers[start : start + _ROWS_READ])))
            found.append(~rows[keys[0]].reshape(-1).cpu())
            if keys[0] == ("mask",):
                tensors = [value for value in rows.values() if isinstance(value, torch.Tensor)]
                if any(value.cpu()[found[-1]].bool().any() for value in tensors):
                    return nothing
        return torch.cat(found).numpy()

    def _buffer_numbers(self) -> tuple[Ints, int | None]:
        """Each step's flat position in the storage, oldest first; and any known axis of time."""
        storage, count = self._storage, len(self._storage)
        if not count:
            return np.arange(0), None
        row = storage[0]
        if not is_tensor_collection(row):
            raise UsageError(f"The buffer holds {type(row).__name__}, not tensordicts of steps.")
        cursor, writes = self._writer_state()
        self.wrapped = count >= storage.max_size and (cursor > 0 or writes > count)
        if isinstance(storage, ListStorage):  # Its rows may be trajectories of any lengths.
            self._sizes = np.array([storage[n].numel() for n in range(count)])
            return np.roll(np.arange(self._sizes.sum()), -self._sizes[:cursor].sum()), None
        view = self._view = StorageView(storage)
        self._row_shape = row.shape[storage.ndim - 1 :]
        positions = view.later(np.arange(view.count), cursor)
        steps = self._row_shape.numel()
        numbers = positions[:, None] * steps + np.arange(steps)
        if storage.ndim == 1:
            return numbers.reshape(-1, *self._row_shape), None
        return numbers.reshape(-1, view.shape[0], *self._row_shape), 1

    def _writer_state(self) -> tuple[int, int]:
        """The next row to be written, and how many steps have been."""
        row = torchrl_private.next_row(getattr(self._source, "writer", None))
        return (0, 0) if row is None else (row, int(self._source.write_count))

    def refuse_change(self) -> None:
        if self._writer_state() != self._writes:
            raise UsageError(
                "Steps were added to the buffer while it was being saved, so frames and numbers "
                "might not match. Pause the collector, and save again."
            )

    def __len__(self) -> int:
        return len(self._numbers)

    def _rows(self, numbers: Ints) -> TensorDictBase:
        if is_tensor_collection(self._storage):
            index = np.unravel_index(numbers, self._storage.shape)
            return self._storage[tuple(map(torch.from_numpy, index))]
        if self._sizes is None:
            positions, steps = np.divmod(numbers, self._row_shape.numel())
            within = np.unravel_index(steps, self._row_shape) if self._row_shape else ()
            return self._view.take(positions, within)
        stops = self._sizes.cumsum()
        rows = stops.searchsorted(numbers, "right")
        held = {row: self._storage[row].reshape(-1) for row in set(rows.tolist())}
        places = zip(rows.tolist(), (numbers - (stops - self._sizes)[rows]).tolist(), strict=True)
        return torch.stack([held[row][step] for row, step in places])

    def read(self, steps: Ints) -> dict[Key, np.ndarray]:
        """Each entry of these steps. References are decoded, and text has the dtype object."""
        data = self._rows(self._numbers[steps])
        data = (data if isinstance(data, TensorDictBase) else data.to_tensordict()).clone(False)
        if not self.decoded and self.mixture is None:
            self.stackings = dict(_recorded_stacks(data))
        for transform in self._chain:
            if isinstance(transform, DecodingTransform):  # Also one that leaves samples undecoded.
                frames = transform._decode(data)
                self.decoded.update((key,) if isinstance(key, str) else key for key in frames)
                data = put_frames(data, frames)
            else:
                data = transform(data)
        keys = [key for key, value in _leaves(data) if holds_references(value)]
        if keys:
            self.decoded.update(keys)
            data = DecodeVideoTransform(in_keys=keys, device="cpu")(data)
        leaves = dict(_leaves(data))
        for key, value in leaves.items():
            self.dtypes[key] = (
                str(value.dtype).removeprefix("torch.") if torch.is_tensor(value) else ""
            )
            if self.dtypes[key].startswith("float8"):
                raise UsageError(f"{key} is {value.dtype}, which LeRobot lacks. Cast it first.")
        return {key: _array(value, len(steps)) for key, value in leaves.items()}

    def stored(self, step: int) -> dict[Key, Any]:
        """A step as the storage has it, with nothing decoded or added."""
        return dict(_leaves(self._rows(self._numbers[step : step + 1])))
