"""The storage and samplers of a `LeRobotReplayBuffer`, which lean on TorchRL's private names."""

from __future__ import annotations

import functools
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import RandomSampler, SliceSampler, Storage

from lazyclip._lerobot.mixture import Mixture
from lazyclip._runtime.versions import refuse_newer
from lazyclip._torchrl.lerobot.samples import as_tensordict
from lazyclip.errors import UsageError

_FORMAT = 1
_CHECKPOINT = "lazyclip.json"
_READ_ONLY = "This dataset doesn't allow writing. To change its steps, use load_lerobot."


def as_it_is(batch: Any) -> Any:
    return batch


class DatasetStorage(Storage):
    """Makes the rows that it is asked for.

    TorchRL's samplers read `storage[:]` for every batch, so once that is made it is kept, and
    stands for the storage from then on.
    """

    device = None

    def __init__(self, mixture: Mixture, whole: TensorDict | None = None) -> None:
        super().__init__(len(mixture))
        self.mixture = mixture
        self._whole = whole
        _end_slices_with_runs()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _end_slices_with_runs()

    @functools.cached_property
    def last_of_runs(self) -> torch.Tensor:
        """The positions after which an episode or a dataset ends, or steps are left out."""
        lengths = np.concatenate([selection.runs.lengths for selection in self.mixture.selections])
        return torch.from_numpy(lengths.cumsum() - 1)

    def __len__(self) -> int:
        return self.max_size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} steps)"

    def get(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 1:
            index = index[0]
        if index is Ellipsis or (isinstance(index, slice) and index == slice(None)):
            if self._whole is None:
                self._whole = self._rows(np.arange(len(self)))
            return self._whole
        if isinstance(index, slice):
            positions = np.arange(*index.indices(len(self)))
        elif isinstance(index, str | tuple) or self._whole is not None:
            return self[:][index]
        else:
            positions = index.numpy(force=True) if torch.is_tensor(index) else np.asarray(index)
        if positions.dtype == bool and positions.shape == (len(self),):
            positions = np.flatnonzero(positions)
        if positions.size and (
            positions.dtype.kind not in "iu"
            or not -len(self) <= positions.min() <= positions.max() < len(self)
        ):
            raise IndexError(f"The buffer has {len(self)} steps, so {index!r:.80} is out of range.")
        if self._whole is not None:
            return self._whole[index]
        return self._rows(positions.astype(np.int64) % len(self))

    def _rows(self, positions: Any) -> TensorDict:
        flat = np.reshape(positions, -1)
        # TorchRL's samples have positions under "index", so all other reads do too.
        return as_tensordict(self.mixture.rows(flat) | {("index",): flat}, np.shape(positions))

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise UsageError(_READ_ONLY)

    def _empty(self) -> None:
        raise UsageError(_READ_ONLY)

    def contains(self, item: Any) -> Any:
        return (-len(self) <= item) & (item < len(self))

    @functools.cached_property
    def _choice(self) -> str:
        """Stands for which step is at each position."""
        digest = hashlib.blake2b(digest_size=16)
        for selection in self.mixture.selections:
            runs = selection.runs
            for column in (selection.steps.episodes[runs.episode], runs.first, runs.stops):
                digest.update(column.astype("<i8").tobytes())
        return digest.hexdigest()

    def state_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "steps": len(self), "choice": self._choice}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "_storage" in state_dict:
            self._compare(TensorDict().load_state_dict(state_dict["_storage"], strict=False))
            return
        refuse_newer("This checkpoint", state_dict["format"], _FORMAT)
        if state_dict["choice"] != self._choice:
            raise self._other_steps(state_dict["steps"])

    def dumps(self, path: Any) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, _CHECKPOINT).write_text(json.dumps(self.state_dict()))

    def loads(self, path: Any) -> None:
        if Path(path, _CHECKPOINT).exists():
            self.load_state_dict(json.loads(Path(path, _CHECKPOINT).read_text()))
        else:
            self._compare(TensorDict.load_memmap(path))

    def _compare(self, saved: TensorDict) -> None:
        """Checkpoints of the first release hold every row. The dataset has them all too."""
        theirs = [saved.get(key, None) for key in self.mixture.place_keys]
        if any(column is None or len(column) != len(self) for column in theirs):
            raise self._other_steps(0 if theirs[0] is None else len(theirs[0]))
        for start in range(0, len(self), 1 << 16):
            rows = slice(start, start + (1 << 16))
            ours = self[rows]
            for key, column in zip(self.mixture.place_keys, theirs, strict=True):
                if not torch.equal(ours[key], column[rows]):
                    raise self._other_steps(len(self))

    def _other_steps(self, count: int) -> UsageError:
        return UsageError(
            f"The checkpoint is of a buffer over {count:,} other steps than this one's "
            f"{len(self):,}. Make the buffer with the episodes and filters that it had then."
        )


@functools.cache
def _end_slices_with_runs() -> None:
    """Have every `SliceSampler` end its trajectories wherever a dataset's steps do not follow on.

    By itself it sees only ids or flags. Two datasets can each have an episode 0, and a filter
    leaves no mark on the rows that remain.
    """
    find = SliceSampler._find_start_stop_traj

    @functools.wraps(find)
    def within_runs(sampler: Any, **given: Any) -> Any:
        storage = given.get("storage")
        if isinstance(storage, DatasetStorage):
            ids, flags = given.pop("trajectory", None), given.get("end")
            ends = flags.bool() if ids is None else ids != ids.roll(-1, 0)  # type: ignore[union-attr]
            ends = ends.reshape(len(storage), -1).any(1)
            given["end"] = ends.index_fill(0, storage.last_of_runs, True)
        return find(sampler, **given)

    SliceSampler._find_start_stop_traj = within_runs


def _draw(weights: list[float], stops: torch.Tensor, count: int, generator: Any) -> torch.Tensor:
    """Choose a dataset by weight, and then one of its items, which end at `stops`."""
    chances = torch.tensor(weights, dtype=torch.float64)
    dataset = torch.multinomial(chances, count, replacement=True, generator=generator)
    sizes = stops.diff(prepend=stops.new_zeros(1))[dataset]
    within = torch.rand(count, dtype=torch.float64, generator=generator) * sizes
    return stops[dataset] - sizes + within.long()


class WeightedSampler(RandomSampler):
    def __init__(self, weights: list[float]) -> None:
        super().__init__()
        self.weights = weights

    def arguments(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def sample(self, storage: Any, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        stops = torch.from_numpy(storage.mixture.stops)
        return _draw(self.weights, stops, batch_size, self._rng), {}


class RunSampler(SliceSampler):
    """Takes its trajectories from the storage's runs, so that it never reads every row."""

    def __init__(self, weights: list[float] | None, **options: Any) -> None:
        super().__init__(**options)
        self.weights = weights

    def arguments(self) -> dict[str, Any]:
        names = ("weights", "slice_len", "traj_key", "truncated_key")
        return {name: getattr(self, name) for name in names}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_runs"}

    def _get_stop_and_length(self, storage: Any, fallback: bool = True) -> Any:
        if "_runs" not in vars(self):
            each = [torch.from_numpy(s.runs.lengths) for s in storage.mixture.selections]
            lengths = torch.cat(each)
            stops, long = lengths.cumsum(0), lengths >= self.slice_len
            counts = torch.stack([(own >= self.slice_len).sum() for own in each])
            bounds = (stops - lengths)[long, None], stops[long, None] - 1, lengths[long]
            self._runs = bounds, counts.cumsum(0)
        return self._runs[0]

    def _sample_slices(self, *args: Any, **kwargs: Any) -> Any:
        if self.weights is not None:
            kwargs["traj_idx"] = _draw(self.weights, self._runs[1], args[4], self._rng)
        return super()._sample_slices(*args, **kwargs)


def generator_of(buffer: Any) -> torch.Generator | None:
    return buffer._rng


def prefetch_in_order(buffer: Any) -> None:
    """Have one thread draw all prefetched batches, so that they don't race for the generator."""
    if getattr(buffer, "_prefetch_executor", None) is not None:
        buffer._prefetch_executor = ThreadPoolExecutor(max_workers=1)
