"""Reads the frames that stored rows have, and tells which of those assigned to them differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase

from lazyclip._decode.reader import Reader
from lazyclip._observations.batch import Kind
from lazyclip._record import playback
from lazyclip._reference.rows import FIELDS, References
from lazyclip._sources.address import RECORDING
from lazyclip._sources.track import track_at
from lazyclip._torchrl.entries import next_key
from lazyclip._torchrl.recorder.steps import kind_of
from lazyclip.errors import LazyClipError
from lazyclip.ref import from_fields, holds_references


def exact(rows: TensorDictBase, keys: list[NestedKey]) -> dict[NestedKey, torch.Tensor]:
    """The observations at `keys` and their next ones, as they were recorded."""
    wanted: list[tuple[NestedKey, References]] = []
    for key in keys:
        both = playback.with_next(key, References.of(rows.get(key)), None)
        wanted += zip((key, next_key(key)), both, strict=False)
    decoded = zip(wanted, playback.read(Reader(), wanted, None, "cpu"), strict=True)
    return {name: references.shaped(frames) for (name, references), frames in decoded}


def stored_kind(storage: Any, key: NestedKey) -> Kind | None:
    """What a storage's rows hold under `key`, if it has a recorded one that can be read."""
    row = storage[0] if len(storage) else None
    value: Any = row.get(key, None) if isinstance(row, TensorDictBase) else None
    if not holds_references(value):
        return None
    try:
        rows = References.of(value.reshape(-1)[:1])
        if not rows.addresses or rows.addresses[0].kind != RECORDING:
            return None
        (seen,) = playback.read(Reader(num_threads=1), [(key, rows)], None, "cpu")
    except LazyClipError:
        return None  # Sampling it will say what is wrong. New rows need not wait for that.
    return kind_of(seen.shape[1:], seen.dtype, track_at(rows.addresses[0]).has_next)


def _bits(frames: torch.Tensor, rows: int) -> torch.Tensor:
    """So that a NaN equals itself, and -0.0 differs from 0.0."""
    return frames.detach().cpu().contiguous().view(-1).view(torch.uint8).reshape(rows, -1)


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
