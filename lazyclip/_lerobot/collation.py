"""Spares torch's default collation from copying frames that were decoded as one batch.

Without workers, that copy runs on one core while the others wait, and takes a quarter of the time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map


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


def _collate(items: Sequence[Any], *, collate_fn_map: Any = None) -> dict[str, Any]:
    batch = {}
    for key in items[0]:
        values = [item[key] for item in items]
        # A worker has to copy them to shared memory anyway.
        stacked = None if get_worker_info() else _already_stacked(values)
        batch[key] = collate(values, collate_fn_map=collate_fn_map) if stacked is None else stacked
    return batch


default_collate_fn_map[Item] = _collate
