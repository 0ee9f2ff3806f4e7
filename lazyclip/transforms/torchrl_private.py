"""All that leans on TorchRL's private names. tests/test_torchrl_private.py holds it to them."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection, is_tensorclass
from torchrl import data as rl
from torchrl import envs

from lazyclip._runtime.process import per_process
from lazyclip.ref import VideoClipRef

# A call that reads rows from a buffer: its thread, and a token of its own.
Read = tuple[int, object]

# Called in place of a method, with that method and then its arguments.
Around = Callable[..., Any]

_reads = per_process(set[Read])


def replay_lock(buffer: Any) -> Any:
    """What `dumps` holds while it saves. None unless this is a buffer in this process."""
    return getattr(buffer, "_replay_lock", None) if isinstance(buffer, rl.ReplayBuffer) else None


def storage_of(buffer: Any) -> Any:
    """Quicker than `buffer.storage`. The buffer itself, if it is remote or has none yet."""
    storage = vars(buffer).get("_storage")
    return buffer if storage is None else storage


def allocated_rows(storage: Any) -> Any:
    """All of a tensor storage's rows, written or not. None if it has none, or is another kind."""
    return getattr(storage, "_storage", None) if isinstance(storage, rl.TensorStorage) else None


def next_row(writer: Any) -> int | None:
    """The row that a ring's writer fills next. None for another kind of writer."""
    return int(writer._cursor) if isinstance(writer, rl.RoundRobinWriter) else None


def written_rows(storage: Any) -> Any:
    """A view of the rows that a tensor storage holds. None for another kind."""
    if not isinstance(storage, rl.TensorStorage):
        return None
    if not len(storage):
        return []
    # With `shared_init`, this waits until another process has made the rows.
    return storage[:] if storage.initialized or getattr(storage, "shared_init", False) else []


def listed_items(storage: Any) -> list[Any] | None:
    """An object for each row of a list storage, which is replaced when the row is."""
    return list(storage._storage) if isinstance(storage, rl.ListStorage) else None


def item_reader(storage: Any) -> Callable[[int], Any]:
    return storage._get_item


def member_storages(storage: Any) -> Iterable[Any]:
    return storage._storages if isinstance(storage, rl.StorageEnsemble) else ()


def entries_of(data: Any) -> Mapping[str, Any] | None:
    """The entries of a tensordict, tensorclass or dict, got quickly enough to ask of each row."""
    if type(data) is VideoClipRef:
        data = data.__dict__["_tensordict"]
    if type(data) is TensorDict:
        return data._tensordict
    if isinstance(data, dict):
        return data
    if is_tensorclass(data):
        return entries_of(data._tensordict)
    if isinstance(data, LazyStackedTensorDict):  # Its members may differ in shape.
        return {str(place): member for place, member in enumerate(data.tensordicts)}
    return dict(data.items()) if is_tensor_collection(data) else None


def memmap_file(storage: Any) -> str | None:
    """A file that exists while a storage's rows do, if they can outlast its processes."""
    if getattr(storage, "_scratch_dir_is_temp", False):
        return None
    if (rows := allocated_rows(storage)) is None:
        folder = getattr(storage, "scratch_dir", None)
    else:  # A deep copy keeps its `scratch_dir`, though its rows are not there.
        folder = getattr(rows, "_memmap_prefix", None) or _folder_of(rows)
    return os.path.join(folder, "meta.json") if folder else None


def _folder_of(rows: Any) -> str | None:
    """`load_state_dict` makes a tensordict forget its folder, though its tensors stay there."""
    leaf = next(iter(rows.values(True, True)), None) if is_tensor_collection(rows) else None
    file = getattr(leaf, "_filename", None)
    if not file or not os.path.exists(file) or os.path.getsize(file) != leaf.nbytes:  # type: ignore[union-attr]
        return None  # A slice of the rows does not speak for the rest.
    parents = Path(file).parents  # The folder of each nested tensordict has such a file too.
    return next((str(f) for f in parents if not (f.parent / "meta.json").exists()), None)


def write_count(buffer: Any) -> int:
    return int(getattr(getattr(buffer, "_writer", None), "_write_count", 0))


def transforms_of(buffer: Any) -> Iterable[Any]:
    """All in a buffer, at any depth. Nothing if it is remote, or is not yet whole."""
    transform, storage = (vars(buffer).get(name) for name in ("_transform", "_storage"))
    whole = hasattr(transform, "_modules") and hasattr(storage, "max_size")
    return transform.modules() if whole else ()  # type: ignore[union-attr]


@contextlib.contextmanager
def paused(buffer: Any) -> Iterator[Any]:
    """Keep this process's threads off a buffer, as its saves do. Gives its prefetched batches."""
    with buffer._capture_prefetch_state(clone_queue=False) as state:
        yield state["queue"]


def detach_state_dict(storage: Any, state: dict[str, Any]) -> None:
    """Copy the rows in a storage's state dict, which are otherwise its own tensors."""
    if isinstance(storage, rl.TensorStorage):
        _copied(state["_storage"])


def _copied(value: Any) -> Any:
    if isinstance(value, dict):  # In place, as the dict has attributes.
        value.update({key: _copied(entry) for key, entry in value.items()})
    return value.clone() if isinstance(value, torch.Tensor) else value


def detach_pickled_rows(state: dict[str, Any]) -> None:
    """The same for a storage's pickled state. A memmap is pickled as the names of its files."""
    rows = state["_storage"]
    if isinstance(rows, list):
        state.update({k: list(state[k]) for k in ("_storage", "_metadata") if k in state})
    elif is_tensor_collection(rows) and not rows.is_memmap():
        state["_storage"] = rows.clone()


def pickled_container(state: dict[str, Any]) -> Any:
    """The `Compose`, if any, that a pickled transform was in."""
    return state["_container"]


def reads_under_way(*, on_this_thread: bool) -> set[Read]:
    """The calls that may have drawn rows and not yet returned them, here or on other threads."""
    me = threading.get_ident()
    return {read for read in _reads().copy() if (read[0] == me) == on_this_thread}


def _family(base: type) -> list[type]:
    classes = [base]
    for one in classes:
        classes += one.__subclasses__()  # Ray's actors too, which have copies of the methods.
    return classes


def _wrap(classes: Iterable[type], names: Iterable[str], around: Around) -> None:
    for owner in classes:
        for name in vars(owner).keys() & names:
            if not hasattr(vars(owner)[name], "watched_by_lazyclip"):
                setattr(owner, name, _watched(vars(owner)[name], around))


def watch_reads() -> None:
    """Wrap the methods that draw rows and transform them, so that each call is on record.

    TorchRL has no hook for this: a buffer tells its transforms neither that it has drawn rows,
    nor that those may be the storage's own. The wrappers change no argument and no result.
    """
    _wrap([rl.OfflineToOnlineReplayBuffer], ["sample"], _read)
    _wrap([rl.StorageEnsemble], ["get"], _read)
    _wrap(_family(rl.ReplayBuffer), ["_sample", "__getitem__", "query"], _read)


def watch_writes(*, added: Around, assigned: Around) -> None:
    """Wrap the methods that transform rows and store them."""
    _wrap(_family(rl.ReplayBuffer), ["add", "extend"], added)
    _wrap(_family(rl.ReplayBuffer), ["__setitem__"], assigned)


def watch_buffers(*, built: Around, saved: Around, loaded: Around, emptied: Around) -> None:
    buffers = _family(rl.ReplayBuffer)
    _wrap(buffers, ["_init", "append_transform", "insert_transform", "__setstate__"], built)
    _wrap(buffers, ["dumps", "state_dict"], saved)
    _wrap(buffers, ["loads", "load_state_dict"], loaded)
    _wrap(buffers, ["empty"], emptied)


def watch_storages(*, saved: Around, pickled: Around, unpickled: Around) -> None:
    _wrap(_family(rl.Storage), ["dumps", "state_dict"], saved)
    _wrap([rl.TensorStorage, rl.ListStorage], ["__getstate__"], pickled)
    _wrap([rl.Storage], ["__setstate__"], unpickled)


def _watched(method: Callable[..., Any], around: Around) -> Callable[..., Any]:
    # Ray pickles this closure by value, so it must reach the process's state only through a name.
    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    vars(watched)["watched_by_lazyclip"] = True
    return watched


@torch.compiler.disable(recursive=False)
def _read(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
