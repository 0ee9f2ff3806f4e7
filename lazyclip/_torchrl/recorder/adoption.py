"""Records the raw pixels that a storage or a checkpoint holds already."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from torchrl.data import LazyMemmapStorage

from lazyclip._torchrl import storage as storages
from lazyclip._torchrl import torchrl_private as buffers
from lazyclip._torchrl.entries import next_key
from lazyclip._torchrl.recorder import torchrl_private, writes
from lazyclip._torchrl.recorder.writes import Write

_CHUNK_BYTES = 64 << 20


def raw_keys(transform: Any, rows: Any) -> list[NestedKey]:
    """Those of a recorder's keys at which `rows` hold pixels."""
    if not is_tensor_collection(rows):
        return []
    return [key for key in transform.in_keys if isinstance(rows.get(key, None), torch.Tensor)]


def holds_raw(transform: Any, storage: Any) -> bool:
    rows = buffers.allocated_rows(storage)
    if rows is None and len(storage):
        rows = storage[0]
    return bool(raw_keys(transform, rows))


def _oldest_first(count: int, cursor: int | None, row_bytes: int) -> Iterator[slice]:
    step = max(_CHUNK_BYTES // max(row_bytes, 1), 1)
    seam = cursor if cursor is not None and cursor < count else 0
    for first, stop in (seam, count), (0, seam):
        for start in range(first, stop, step):
            yield slice(start, min(start + step, stop))


def _record(transform: Any, buffer: Any, rows: Any, in_order: bool) -> Any:
    # Rows in no known order are taken as if they were assigned here and there.
    with writes.writing(Write(buffer, index=None if in_order else [], replaces_all=True)):
        return transform._record_anew(rows)


def recorded(transform: Any, buffer: Any, rows: Any, length: int, cursor: int | None) -> Any:
    """All of a tensor storage's `rows`, with references in place of the written ones' pixels."""
    keys, ndim = raw_keys(transform, rows), buffer.storage.ndim
    result = rows.exclude(*keys, *map(next_key, keys)).clone(recurse=False)
    count = -(length // -rows.shape[1:ndim].numel())
    references: dict[NestedKey, Any] = {}
    for part in _oldest_first(count, cursor, rows[0].bytes()):
        chunk = rows[part].transpose(0, ndim - 1)  # A storage keeps time first.
        chunk = _record(transform, buffer, chunk, cursor is not None).transpose(0, ndim - 1)
        for key in keys:
            if key not in references:
                first = chunk.get(key)[0]
                references[key] = torch.zeros_like(first.expand(len(rows), *first.shape).clone())
            references[key][part] = chunk.get(key)
    for key, reference in references.items():
        result.set(key, reference)
    return result


def take_over(transform: Any, buffer: Any, cursor: int | None) -> None:
    """Put references in place of a storage's pixels. If that fails, the rows are as they were."""
    storage = buffer.storage
    rows = buffers.allocated_rows(storage)
    if rows is None:
        items = storages.all_rows(storage)
        for part in _oldest_first(len(items), cursor, items[0].bytes()):
            items[part] = _record(transform, buffer, items[part], cursor is not None)
        for slot, item in enumerate(items):
            storage[slot] = item
        return
    keys = raw_keys(transform, rows)
    # An emptied storage still has its rows, and one of them shows what a reference is like.
    length = len(storage) or rows.shape[1 : storage.ndim].numel()
    torchrl_private.replace_rows(storage, recorded(transform, buffer, rows, length, cursor))
    file = buffers.memmap_file(storage)
    if file is not None and isinstance(storage, LazyMemmapStorage):
        remove_raw_files(Path(os.path.dirname(file)), keys, buffers.allocated_rows(storage))


def remove_raw_files(folder: Path, keys: list[NestedKey], rows: TensorDictBase) -> None:
    """Delete the pixels that were saved in `folder` before `rows` were saved over them."""
    for key in keys:
        if not isinstance(rows.get(key, None), torch.Tensor | None):
            for name in key, next_key(key):
                parts = (name,) if isinstance(name, str) else name
                folder.joinpath(*parts[:-1], f"{parts[-1]}.memmap").unlink(missing_ok=True)
