"""Assignments that TorchRL makes past a buffer's transforms: to a key, a cell, or in place.

Each public function stands in for one of TorchRL's methods, which it is given to call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensor_collection, lazy_stack

from lazyclip._torchrl import reads, torchrl_private, views
from lazyclip._torchrl.entries import next_key, pad_key
from lazyclip._torchrl.recorder import attaching, rewriting, writes
from lazyclip._torchrl.recorder.writes import Write
from lazyclip.errors import UsageError

Method = Callable[..., Any]
_ALL = slice(None)


@contextlib.contextmanager
def _editing(buffer: Any, index: Any, *, time_first: bool = False) -> Iterator[tuple[Any, Any]]:
    """A tensordict to write into, and where the rows at `index` are in it.

    With `time_first`, it has the storage's order of axes and not the buffer's.
    """
    storage = buffer.storage
    with torchrl_private.replay_lock(buffer):
        if torchrl_private.allocated_rows(storage) is not None:
            yield storage[:] if time_first else torchrl_private.buffer_rows(buffer), index
            torchrl_private.note_change(storage)
            return
        slots = range(len(storage))
        if _is_whole_number(index):
            slots, index = range(slots[index], slots[index] + 1), 0
        rows = lazy_stack([storage[slot] for slot in slots]).contiguous()
        yield rows, index
        for slot, row in zip(slots, rows.unbind(0), strict=True):
            storage[slot] = row


def _like_stored(value: torch.Tensor, kind: Any, batch: torch.Size) -> torch.Tensor:
    """Broadcast and cast as a raw buffer would, where that loses nothing."""
    if kind is None:
        return value
    dtype = getattr(torch, kind.dtype)
    if value.dtype != dtype and torch.equal(value.to(dtype).to(value.dtype), value):
        value = value.to(dtype)
    with contextlib.suppress(RuntimeError):
        value = value.expand(*batch, *kind.shape)
    return value


def _store_frames(buffer: Any, index: Any, values: Any, *, time_first: bool = False) -> Any:
    """Record the frames among `values` for the rows at `index`, and return the rest."""
    for transform in attaching.recording_transforms(buffer):
        names = [name for key in transform.in_keys for name in (key, next_key(key))]
        given = [name for name in names if isinstance(values.get(name, None), torch.Tensor)]
        if not given:
            continue
        editing = _editing(buffer, index, time_first=time_first)
        with writes.writing(Write(buffer, index=index)), editing as (rows, at):
            try:
                stored = rows[at]
            except IndexError as error:
                raise UsageError(
                    f"The frames at {given} can only be assigned whole, to rows that the buffer "
                    f"has: {error}. Read those rows, edit them, and assign them back."
                ) from error
            if time_first and stored.ndim == buffer.storage.ndim > 1:
                stored = stored.clone(recurse=False).refine_names("time", ...)
            edited = stored.exclude(*names).clone(recurse=False)
            for key in transform.in_keys:
                kind = rewriting.stored_kind(buffer.storage, key)
                for name in {key, next_key(key)}.intersection(given):
                    batch = stored.get(key).shape
                    edited.set(name, _like_stored(values.get(name), kind, batch))
            edited = transform._record_changed(edited, stored)
            for key in transform.in_keys:
                rewriting.assign(rows.get(key), at, edited.get(key))
        values = values.exclude(*given, *map(pad_key, given))
    return values


def _before_assigning(buffer: Any) -> None:
    """Store the edits of views, and prune what earlier assignments have replaced."""
    with writes.writing(Write(buffer)):
        for transform in attaching.recording_transforms(buffer):
            transform._tick_before_writing()


def _as_entries(values: Any) -> TensorDictBase:
    return values if is_tensor_collection(values) else TensorDict(values, [])


def _leaves(values: TensorDictBase) -> dict[NestedKey, Any]:
    return dict(values.items(include_nested=True, leaves_only=True))


def _assign_key(buffer: Any, key: NestedKey, value: Any) -> None:
    rest = _store_frames(buffer, _ALL, TensorDict({key: value}, []))
    storage = buffer.storage
    for name, entry in _leaves(rest).items():
        with _editing(buffer, _ALL) as (rows, _):
            old, allocated = rows.get(name, None), torchrl_private.allocated_rows(storage)
            if old is not None and (old.shape, old.dtype) == (entry.shape, entry.dtype):
                rows.set_(name, entry)
                continue
            rows.set(name, entry)  # This checks its shape.
            if allocated is not None and rows is not allocated:
                entry = entry.transpose(0, buffer.dim_extend)
                whole = entry.new_zeros((len(allocated), *entry.shape[1:]))
                whole[: len(entry)] = entry
                allocated.set(name, whole)


def setitem(method: Method, buffer: Any, /, index: Any, value: Any) -> None:
    key = reads.key_of(index)
    is_cell = key is None and isinstance(index, tuple) and len(index) > 1
    if not (key or is_cell) or not attaching.recording_transforms(buffer):
        with writes.writing(Write(buffer, value, index)):
            method(buffer, index, value)
        return
    _before_assigning(buffer)
    if key is not None:
        _assign_key(buffer, key, value)
        return
    rest = _store_frames(buffer, index, _as_entries(value))
    with _editing(buffer, index) as (rows, _):
        rows[index] = rest.to_dict() if isinstance(value, dict) else rest


def set_at_(method: Method, buffer: Any, /, key: NestedKey, value: Any, index: Any) -> Any:
    if not attaching.recording_transforms(buffer):
        return method(buffer, key, value, index)
    for name, entry in _rest_of(buffer, index, {key: value}).items():
        method(buffer, name, entry, index)
    return buffer


def set_(method: Method, buffer: Any, /, key: NestedKey, value: Any) -> Any:
    if not attaching.recording_transforms(buffer):
        return method(buffer, key, value)
    for name, entry in _rest_of(buffer, _ALL, {key: value}).items():
        method(buffer, name, entry)
    return buffer


def update_(
    method: Method, buffer: Any, /, input_dict_or_td: Any, *args: Any, **kwargs: Any
) -> Any:
    if not attaching.recording_transforms(buffer):
        return method(buffer, input_dict_or_td, *args, **kwargs)
    values, only = _as_entries(input_dict_or_td), kwargs.pop("keys_to_update", None)
    if only is not None:
        values = values.select(*only, strict=False)
    rest = _rest_of(buffer, _ALL, values)
    return method(buffer, rest, *args, **kwargs) if rest else buffer


def _rest_of(buffer: Any, index: Any, values: Any) -> dict[NestedKey, Any]:
    _before_assigning(buffer)
    return _leaves(_store_frames(buffer, index, _as_entries(values), time_first=True))


def view_index(buffer: Any, index: Any) -> Any:
    """If a raw buffer gives a view for `index`: an index that will keep meaning the same rows."""
    parts = index if isinstance(index, tuple) else (_ALL if index is Ellipsis else index,)
    storage = buffer.storage
    if not all(isinstance(part, slice) or _is_whole_number(part) for part in parts):
        return None
    if torchrl_private.allocated_rows(storage) is not None:
        sizes = list(storage.shape[: storage.ndim] if storage.ndim > 1 else [len(storage)])
        sizes[0], sizes[buffer.dim_extend] = sizes[buffer.dim_extend], sizes[0]
    elif isinstance(parts[0], slice) and isinstance(storage[:1], list):
        return None  # A plain list storage stacks its rows into a copy.
    else:
        sizes = [len(storage)]
    fixed = []
    for part, size in zip(parts, sizes, strict=False):
        fixed.append(slice(*part.indices(size)) if isinstance(part, slice) else int(part) % size)
    fixed += map(lambda size: slice(0, size), sizes[len(parts) :])
    fixed += parts[len(sizes) :]
    return tuple(fixed) if len(fixed) > 1 else fixed[0]


def _is_whole_number(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


class ViewStore:
    """Stores the edits of frames that were read at `index`, while the rows are still the same."""

    def __init__(self, index: Any, rows: TensorDictBase, keys: list[NestedKey]) -> None:
        self._index, self._keys = index, keys
        self._records = self._records_in(rows)

    def _records_in(self, rows: TensorDictBase) -> list[torch.Tensor]:
        return [rows.get(key).get("record").clone() for key in self._keys]

    def _now(self, buffer: Any) -> list[torch.Tensor]:
        with contextlib.suppress(IndexError):
            if isinstance(self._index, tuple):
                return self._records_in(torchrl_private.buffer_rows(buffer)[self._index])
            return self._records_in(torchrl_private.buffer_rows(buffer, self._index))
        return []

    def __call__(self, buffer: Any, frames: dict[NestedKey, torch.Tensor]) -> None:
        views.store_edits(buffer)  # Another view may have some of the same rows.
        now = self._now(buffer)
        if not now or not all(map(torch.equal, now, self._records)):
            raise UsageError(
                f"The frames at {list(frames)} of buffer[{self._index}] were edited in place, but "
                "those rows have changed since they were read, so the edit was not stored. Read "
                "them again to edit the buffer, or edit a clone() to leave it alone."
            )
        _store_frames(buffer, self._index, TensorDict(frames, []))
        self._records = self._now(buffer)
