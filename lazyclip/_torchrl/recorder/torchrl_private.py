"""What adding to, saving, loading and converting a storage need of TorchRL's private names."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection
from torchrl import data as rl
from torchrl.envs import Transform

from lazyclip._torchrl import torchrl_private as shared

# What a load may replace in a storage, beside the values of its rows.
_STORAGE_STATE = ("_storage", "_metadata", "initialized", "max_size", "_total_shape_value")
_STORAGE_METADATA = "storage_metadata.json"


def has_an_inverse(transform: Any) -> bool:
    """Whether it may change the rows that are added."""
    return type(transform)._inv_call is not Transform._inv_call or bool(transform.in_keys_inv)


def adds_plainly(method: Any, buffer: Any, row: Any) -> bool:
    """Whether `method` would only pass `row` through the transforms and then to `add_as_it_is`."""
    storage = shared.storage_of(buffer)
    return (
        method is getattr(rl.ReplayBuffer.add, "__wrapped__", None)
        and type(row) is TensorDict
        and not row.batch_size
        and type(storage) is rl.LazyTensorStorage
        and type(buffer._writer) is rl.RoundRobinWriter
        and type(shared.allocated_rows(storage)) is TensorDict
    )


def add_as_it_is(buffer: Any, row: Any) -> Any:
    return buffer._add(row)


def unchecked(entries: dict[str, Any], like: Any) -> Any:
    """A tensordict of some of the entries of `like`."""
    return TensorDict._new_unsafe(entries, like.batch_size, like.device, nested=False)


def _written(storage: Any, rows: Any, length: int) -> Any:
    """The first of `rows`, of which `length` counts the steps of all environments."""
    return rows[: -(length // -rows.shape[1 : storage.ndim].numel())]


def holds_checkpoint(path: Path) -> bool:
    return (path / _STORAGE_METADATA).exists()


def dumped_length(path: Path) -> int:
    return int(json.loads((path / _STORAGE_METADATA).read_bytes())["len"])


def dumped_rows(storage: Any, path: Path) -> Any:
    """The written rows that `dumps` saved, if it saved them as they are."""
    checkpointer = storage.checkpointer
    if type(checkpointer) is not rl.TensorStorageCheckpointer or checkpointer._save_hooks:
        return None
    return _written(storage, TensorDict.load_memmap(path, allow_pickle=True), dumped_length(path))


def rows_in_state(storage: Any, state: Mapping[str, Any]) -> tuple[Any, int] | None:
    """A view of all the rows in a tensor storage's state dict, and the storage's length."""
    rows = state.get("_storage")
    if not isinstance(storage, rl.TensorStorage) or not isinstance(rows, dict) or not rows:
        return None
    return TensorDict().load_state_dict(rows, strict=False), int(state["_len"])


def written_in_state(storage: Any, state: Mapping[str, Any]) -> Any:
    found = rows_in_state(storage, state)
    return None if found is None else _written(storage, *found)


def with_rows(state: Mapping[str, Any], rows: Any) -> dict[str, Any]:
    return {**state, "_storage": rows.state_dict()}


def storage_state(buffer_state: Mapping[str, Any]) -> Mapping[str, Any]:
    return buffer_state.get("_storage", {})


def detach_state_dict(storage: Any, state: dict[str, Any]) -> None:
    """Copy the rows in a storage's state dict, which are otherwise its own tensors."""
    if isinstance(storage, rl.CompressedListStorage):
        state.update({name: list(state[name]) for name in ("_storage", "_metadata")})
    elif isinstance(storage, rl.TensorStorage):
        _copied(state["_storage"])


def _copied(value: Any) -> Any:
    if isinstance(value, dict):  # In place, as the dict has attributes.
        value.update({key: _copied(entry) for key, entry in value.items()})
    return value.clone() if isinstance(value, torch.Tensor) else value


def detach_pickled_rows(storage: Any, state: dict[str, Any]) -> Any:
    """The same for a storage's pickled state. Returns the written ones of a tensor storage."""
    rows: Any = state.get("_storage")
    if isinstance(rows, list):
        state.update({k: list(state[k]) for k in ("_storage", "_metadata") if k in state})
    if not is_tensor_collection(rows):
        return None
    state["_storage"] = rows.clone()  # A memmap would be pickled as the names of its files.
    if isinstance(storage, rl.LazyMemmapStorage):
        state.update(scratch_dir=None, _cleaned_up=True)  # The files are not the copy's to delete.
    return _written(storage, state["_storage"], state["len__context"])


@contextlib.contextmanager
def converting_on_load(storage: Any, convert: Callable[[Any], Any]) -> Iterator[None]:
    """Have `loads` pass all the rows that it reads through `convert`, before it stores them."""
    checkpointer = storage.checkpointer
    if not isinstance(checkpointer, rl.TensorStorageCheckpointer) or checkpointer._load_hooks:
        yield
        return
    checkpointer._load_hooks = [lambda rows, out=None: convert(rows)]
    try:
        yield
    finally:
        checkpointer._load_hooks = []


def replace_rows(storage: Any, rows: Any) -> None:
    """Give a tensor storage other entries. Files that it did not make itself are left alone."""
    old = storage._storage
    if isinstance(storage, rl.LazyMemmapStorage):
        file = shared.memmap_file(storage)
        rows.memmap_(file and os.path.dirname(file), existsok=True)
    elif shared.memmap_file(storage) or old.is_memmap():
        rows = rows.clone().share_memory_()
    elif old.is_shared():
        rows.share_memory_()
    storage._storage, storage._storage_keys = rows, None
    shared.note_change(storage)


def storage_restorer(storage: Any) -> Callable[[], None]:
    """A function that puts a storage back as it is now."""
    before = {name: vars(storage)[name] for name in _STORAGE_STATE if name in vars(storage)}
    length, rows = len(storage), shared.written_rows(storage)
    rows = rows.clone() if is_tensor_collection(rows) else None
    file = shared.memmap_file(storage)
    had_no_files = file is not None and not os.path.exists(file)

    def restore() -> None:
        for name in _STORAGE_STATE:
            vars(storage).pop(name, None)
        vars(storage).update(before)
        if isinstance(storage, rl.TensorStorage):
            storage._len, storage._storage_keys = length, None
        if rows is not None:
            storage._storage[: len(rows)].update_(rows)
        if had_no_files:
            storage.existsok = True  # What the load has made there is of no use.
        shared.note_change(storage)

    return restore


def buffer_restorer(buffer: Any) -> Callable[[], None]:
    """The same for all else that a load changes in a buffer."""
    saved = []
    for part in buffer.sampler, buffer.writer, buffer.transform:
        with contextlib.suppress(NotImplementedError):
            saved.append((part, copy.deepcopy(part.state_dict())))
    plain = {name: vars(buffer).get(name) for name in ("_batch_size", "_consume_after_n_samples")}
    generator = buffer._rng

    def restore() -> None:
        for part, state in saved:
            part.load_state_dict(state)
        vars(buffer).update(plain)
        buffer.set_rng(generator)

    return restore


def saved_cursor(checkpoint: Mapping[str, Any] | Path) -> int | None:
    """The row that the buffer in a state dict or a folder was to write next."""
    if not isinstance(checkpoint, Path):
        return checkpoint.get("_writer", {}).get("_cursor")
    with contextlib.suppress(OSError, ValueError):
        return json.loads((checkpoint / "writer" / "metadata.json").read_bytes()).get("cursor")
    return None


def saved_transforms(checkpoint: Mapping[str, Any] | Path) -> Mapping[str, Any]:
    if not isinstance(checkpoint, Path):
        return checkpoint.get("_transforms", {})
    file = checkpoint / "transform.t"
    return torch.load(file, weights_only=True) if file.exists() else {}


def drop_prefetched(buffer: Any, unwanted: Callable[[Any], Any]) -> None:
    """Have the batches that a buffer has prefetched drawn again, if any is `unwanted`."""
    with buffer._futures_lock:
        if any(unwanted(future.result()[0]) for future in buffer._prefetch_queue):
            buffer._clear_prefetch_queue_locked()
