"""Makes torch's default collation of items cheaper, with the same result.

It would copy frames that were decoded as one batch. In a worker, it would then hand over each
tensor in shared memory of its own, and with a warm frame cache that takes longer than all the rest.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

_BY_VALUE_BYTES = 64 << 10
_DTYPES = (torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64)


class Item(dict[str, Any]):
    """A dict that `default_collate` hands to `_collate`. Its copies and pickles are plain dicts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _already_stacked(values: Sequence[Any]) -> torch.Tensor | None:
    """The tensor that `values` are the rows of, in order, if they are frames and there is one."""
    first = values[0]
    if type(first) is not torch.Tensor or first.ndim < 3 or first._base is None:
        return None
    base = first._base
    if not (base.is_contiguous() and base.numel() == len(values) * first.numel()):
        return None
    batch = base.view(len(values), *first.shape)
    same = (
        type(value) is torch.Tensor and value._base is base and value.is_set_to(row)
        for value, row in zip(values, batch, strict=True)
    )
    return batch if all(same) else None


class _WorkerBatch(dict[str, Any]):
    """A dict that leaves its worker by `_send`. Its copies and pickles are plain dicts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and value.is_cpu and value.dtype in _DTYPES and not value.requires_grad


def _send(batch: _WorkerBatch) -> tuple[Any, ...]:
    """Small tensors go inside the pickle, and all the large ones in one file in memory.

    Writing that file costs less than filling a new mapping, whose every page is a fault.
    """
    arrays = {key: value.contiguous().numpy() for key, value in batch.items() if _is_plain(value)}
    small, large = {}, {}
    with open(os.memfd_create("lazyclip-batch"), "wb") as file:
        for key, array in arrays.items():
            if array.nbytes <= _BY_VALUE_BYTES:
                small[key] = array
            else:
                large[key] = array.shape, array.dtype, file.seek(-file.tell() % 64, os.SEEK_CUR)
                file.write(array.data)
        file.flush()
        passed = reduction.DupFd(file.fileno()) if large else None
    return _receive, (dict(batch) | dict.fromkeys(arrays), small, large, passed)


def _receive(batch: dict[str, Any], small: Any, large: Any, passed: Any) -> dict[str, Any]:
    for key, array in small.items():
        batch[key] = torch.from_numpy(array.copy())
    if large:
        with open(passed.detach(), "r+b") as file:
            pages = mmap.mmap(file.fileno(), 0)
        for key, (shape, dtype, offset) in large.items():
            batch[key] = torch.from_numpy(np.ndarray(shape, dtype, pages, offset))
    return batch


def _collate(items: Sequence[Any], *, collate_fn_map: Any = None) -> dict[str, Any]:
    in_worker = get_worker_info() is not None
    sends = in_worker and hasattr(os, "memfd_create")
    batch: dict[str, Any] = _WorkerBatch() if sends else {}
    for key in items[0]:
        values = [item[key] for item in items]
        stacked = None if in_worker and not sends else _already_stacked(values)
        if stacked is None and sends and _is_plain(values[0]):
            stacked = torch.stack(values)  # `collate` would put it in shared memory.
        batch[key] = collate(values, collate_fn_map=collate_fn_map) if stacked is None else stacked
    return batch


default_collate_fn_map[Item] = _collate
reduction.ForkingPickler.register(_WorkerBatch, _send)
