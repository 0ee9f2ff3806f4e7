"""Tells which of the frames that are assigned to rows differ from those that the rows have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase

from lazyclip._reference.rows import FIELDS
from lazyclip.ref import from_fields


def _bits(frames: torch.Tensor, rows: int) -> torch.Tensor:
    """So that a NaN equals itself, and -0.0 differs from 0.0."""
    return frames.detach().cpu().contiguous().view(torch.uint8).reshape(rows, -1)


def changed_rows(
    rows: TensorDictBase, shown: Mapping[NestedKey, torch.Tensor], names: list[NestedKey]
) -> torch.Tensor:
    """A mask of the `rows` whose frames at `names` are not those that are `shown`."""
    count = rows.batch_size.numel()
    changed = torch.zeros(count, dtype=torch.bool)
    for name in names:
        new, old = rows.get(name), shown.get(name)
        if old is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            return torch.ones(rows.batch_size, dtype=torch.bool)
        changed |= (_bits(new, count) != _bits(old, count)).any(1)
    return changed.view(rows.batch_size)


def copy_of(references: Any) -> Any:
    """As one plain reference, whatever kind of stack they came in."""
    fields = {name: references.get(name).clone() for name in FIELDS}
    return from_fields(fields, device=references.device)


def assign(references: Any, index: Any, values: Any) -> None:
    for name in FIELDS:
        field = references.get(name)
        field[index] = values.get(name).to(field)
