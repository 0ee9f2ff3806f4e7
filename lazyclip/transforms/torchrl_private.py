"""All that leans on TorchRL's private names. tests/test_torchrl_private.py holds it to them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torchrl import data as rl
from torchrl import envs

from lazyclip._runtime.process import per_process

# A call that reads rows from a buffer: its thread, and a token of its own.
Read = tuple[int, object]

_reads = per_process(set[Read])


def replay_lock(buffer: Any) -> Any:
    """What `dumps` holds while it saves. None unless this is a buffer in this process."""
    return getattr(buffer, "_replay_lock", None) if isinstance(buffer, rl.ReplayBuffer) else None


def allocated_rows(storage: Any) -> Any:
    """All of a tensor storage's rows, written or not. None if it has none, or is another kind."""
    return getattr(storage, "_storage", None) if isinstance(storage, rl.TensorStorage) else None


def pickled_container(state: dict[str, Any]) -> Any:
    """The `Compose`, if any, that a pickled transform was in."""
    return state["_container"]


def reads_under_way(*, on_this_thread: bool) -> set[Read]:
    """The calls that may have drawn rows and not yet returned them, here or on other threads."""
    me = threading.get_ident()
    return {read for read in _reads().copy() if (read[0] == me) == on_this_thread}


def watch_reads() -> None:
    """Wrap the methods that draw rows and transform them, so that each call is on record.

    TorchRL has no hook for this: a buffer tells its transforms neither that it has drawn rows,
    nor that those may be the storage's own. The wrappers change no argument and no result.
    """
    methods = [(rl.OfflineToOnlineReplayBuffer, "sample"), (rl.StorageEnsemble, "get")]
    buffers = [rl.ReplayBuffer]
    for buffer in buffers:
        buffers += buffer.__subclasses__()  # Ray's actors too, which have copies of the methods.
        methods += [(buffer, name) for name in ("_sample", "__getitem__", "query")]
    for owner, name in methods:
        if name in vars(owner) and not hasattr(vars(owner)[name], "watched_by_lazyclip"):
            setattr(owner, name, _watched(vars(owner)[name]))


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    # Ray pickles this closure by value, so it must reach the process's state only through a name.
    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return _read(method, args, kwargs)

    vars(watched)["watched_by_lazyclip"] = True
    return watched


@torch.compiler.disable(recursive=False)
def _read(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    reads, read = _reads(), (threading.get_ident(), object())
    try:
        reads.add(read)
        return method(*args, **kwargs)
    finally:
        reads.discard(read)


def rows_held_back(transform: Any) -> Any:
    """The latest steps, which a `MultiStepTransform` keeps until it has seen their returns."""
    return transform._buffer


def computes_on_tensors(transform: Any) -> bool:
    """Whether it works on the values at its `in_keys`, as opposed to moving or dropping them."""
    own = type(transform)._apply_transform is not envs.Transform._apply_transform
    return own or isinstance(transform, envs.ObservationTransform | envs.VecNorm | envs.VecNormV2)


def decode_hindsight_goals() -> None:
    """Have `HERReplayBuffer` decode the goals that it reads from its storage, past its transforms.

    A transform takes part by having `_with_goals(rows, key)`.
    """
    method = rl.HERReplayBuffer._sample
    if hasattr(method, "goals_decoded_by_lazyclip"):
        return

    @functools.wraps(method)
    def sample(buffer: Any, batch_size: int) -> Any:
        return _sample_with_goals(method, buffer, batch_size)

    vars(sample)["goals_decoded_by_lazyclip"] = True
    rl.HERReplayBuffer._sample = sample


def _sample_with_goals(method: Callable[..., Any], buffer: Any, batch_size: int) -> Any:
    decoders = [each for each in buffer.transform.modules() if hasattr(each, "_with_goals")]
    if not decoders:
        return method(buffer, batch_size)
    # Other threads sample too, so only a twin of the buffer has its storage swapped.
    twin = object.__new__(type(buffer))
    vars(twin).update(vars(buffer))

    def goals(index: Any) -> Any:
        rows = buffer.storage.get(index)
        for decoder in decoders:
            rows = decoder._with_goals(rows, buffer.achieved_goal_key)
        return rows

    def draw_goals(*args: Any) -> Any:
        vars(twin)["_storage"] = SimpleNamespace(get=goals)  # Reading them is all that is left.
        return buffer._sample_goal_indices(*args)

    vars(twin).update(
        _sample_goal_indices=draw_goals,
        _validate_storage_keys=buffer._validate_storage_keys,
        _get_episode_ends=buffer._get_episode_ends,
    )
    return method(twin, batch_size)


def collated(buffer: Any, rows: Any) -> Any:
    """What a storage returned, as the buffer's transforms get it."""
    return buffer._collate_fn(rows)


def expands_samples(buffer: Any) -> bool:
    """Whether the buffer has a `sample_unit`, which adds rows to those that its sampler draws."""
    return buffer._sample_unit is not None


def revision(storage: Any) -> int:
    """A count that every write through the storage raises."""
    return int(storage._mutation_revision)


def trajectories(sampler: Any, storage: Any) -> tuple[Any, Any]:
    """The first index and the length of each trajectory, as a `SliceSampler` finds them."""
    starts, _, lengths = sampler._get_stop_and_length(storage)
    return starts.numpy(force=True), lengths.numpy(force=True)
