"""All that leans on the private names of TorchRL. A test of the same name holds it to them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection, is_tensorclass
from torchrl import data as rl
from torchrl import envs
from torchrl.data.replay_buffers.sample_units import Sequence

from lazyclip.ref import VideoClipRef

# Called in place of a method, with that method and then its arguments.
Around = Callable[..., Any]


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


def note_change(storage: Any) -> None:
    """Tell those who cache what a storage holds that its rows were changed through a view."""
    storage._bump_mutation_revision()


def edit_count(tensor: Any) -> int:
    """Torch raises it with each in-place operation on the tensor, or on a view of it."""
    return int(tensor._version)


def members(buffer: Any) -> list[Any]:
    """The buffers that hold the rows: an ensemble's, or else this one."""
    inner = vars(buffer).get("_rbs")
    return [leaf for member in inner for leaf in members(member)] if inner else [buffer]


def buffers_of(storage: Any) -> list[Any]:
    attached = vars(storage).get("_attached_entities_list") or ()
    return [entity for entity in attached if isinstance(entity, rl.ReplayBuffer)]


def buffer_rows(buffer: Any, index: Any = slice(None)) -> Any:
    """What `buffer[index]` gives its transforms."""
    if buffer.dim_extend:
        return buffer._transpose(buffer.storage[:])[index]
    rows = buffer.storage[index]
    return buffer._collate_fn(rows) if isinstance(rows, list) else rows


def pinned(buffer: Any, value: Any) -> Any:
    return value.pin_memory() if buffer._pin_memory and hasattr(value, "pin_memory") else value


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
    if getattr(storage, "_scratch_dir_is_temp", False) or type(storage) is rl.LazyTensorStorage:
        return None
    rows = allocated_rows(storage)
    if rows is None:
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


def flattened(transform: Any) -> list[Any]:
    """The transforms inside any `Compose`, in the order of sampling."""
    if not isinstance(transform, envs.Compose):
        return [transform]
    found = []
    # By private names, which are quicker: each write asks several times.
    for each in transform._modules["transforms"]._modules.values():
        found += flattened(each)
    return found


def is_whole(buffer: Any) -> bool:
    """Not if the buffer is remote, or is still being built or unpickled."""
    transform, storage = vars(buffer).get("_transform"), vars(buffer).get("_storage")
    return hasattr(transform, "_modules") and hasattr(storage, "max_size")


def transforms_of(buffer: Any) -> list[Any]:
    return flattened(buffer._transform) if is_whole(buffer) else []


def pickled_container(state: dict[str, Any]) -> Any:
    """The `Compose`, if any, that a pickled transform was in."""
    return state["_container"]


def applies_to_each_key(transform: Any) -> bool:
    """Whether it leaves `forward` to TorchRL, which maps each of `in_keys` to an out key."""
    return type(transform).forward is envs.Transform.forward


def _family(base: type) -> list[type]:
    classes = [base]
    for one in classes:
        classes += one.__subclasses__()  # Ray's actors too, which have copies of the methods.
    return classes


# TorchRL's own buffers that get their work done by a base class, a member or an actor.
_DELEGATING = {"RayReplayBuffer", "RemoteTensorDictReplayBuffer", "ReplayBufferEnsemble"}
# The methods that its other buffers override without calling their base.
_OVERRIDDEN = {"add", "extend", "_sample"}


def _is_torchrls(owner: type) -> bool:
    module = sys.modules.get(owner.__module__)
    return owner.__module__.startswith("torchrl.") and getattr(module, owner.__name__, 0) is owner


def _wrap(owner: type, name: str, around: Around) -> None:
    method = vars(owner).get(name)
    if method is not None and not hasattr(method, "watched_by_lazyclip"):
        setattr(owner, name, _watched(method, around))


def wrap_buffers(**wrappers: Around) -> None:
    """Wrap methods of all kinds of buffer. TorchRL has no hooks that could serve instead."""
    for owner in _family(rl.ReplayBuffer):
        names: Iterable[str] = wrappers
        if owner is not rl.ReplayBuffer and _is_torchrls(owner):
            names = () if owner.__name__ in _DELEGATING else _OVERRIDDEN & wrappers.keys()
        for name in names:
            _wrap(owner, name, wrappers[name])


def wrap_storage(kind: type, **wrappers: Around) -> None:
    """Wrap the methods that one kind of storage has, wherever it inherits them from."""
    for name, around in wrappers.items():
        _wrap(next(owner for owner in kind.__mro__ if name in vars(owner)), name, around)


def watch_reads(*, sampled: Around, indexed: Around, other: Around) -> None:
    _wrap(rl.OfflineToOnlineReplayBuffer, "sample", other)
    wrap_buffers(_sample=sampled, __getitem__=indexed, query=other)


def watch_building(built: Around) -> None:
    wrap_buffers(_init=built, append_transform=built, insert_transform=built, __setstate__=built)


def _watched(method: Callable[..., Any], around: Around) -> Callable[..., Any]:
    # Ray pickles this closure by value, so it must reach the process's state only through a name.
    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    vars(watched)["watched_by_lazyclip"] = True
    return watched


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


def sequence_length(buffer: Any) -> int | None:
    """How many consecutive steps the buffer's `sample_unit` makes of each row, if it does."""
    unit = buffer._sample_unit
    if not isinstance(unit, Sequence):
        return None
    return int(unit.burn_in + unit.length + unit.bootstrap)


def revision(storage: Any) -> int:
    """A count that every write through the storage raises."""
    return int(storage._mutation_revision)


def trajectories(sampler: Any, storage: Any) -> tuple[Any, Any]:
    """The first index and the length of each trajectory, as a `SliceSampler` finds them."""
    starts, _, lengths = sampler._get_stop_and_length(storage)
    return starts.numpy(force=True), lengths.numpy(force=True)
