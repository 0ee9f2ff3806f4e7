"""Where the slices lie in a flat batch. A sampler marks them only after the transforms have run."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import SliceSampler

from lazyclip._torchrl import torchrl_private
from lazyclip._torchrl.entries import TRAJECTORY_KEYS
from lazyclip._torchrl.reads import Read
from lazyclip.errors import UsageError


def _fixed_length(read: Read, buffer: Any, rows: int) -> int | None:
    """That of every slice, or None if they may differ."""
    sampler, of_unit = buffer.sampler, torchrl_private.sequence_length(buffer)
    if of_unit is not None:
        return of_unit
    if any(sampler.span) or not (sampler.strict_length or sampler.pad_output):
        return None
    # The last batch of an epoch has fewer slices, and an ensemble's member fills only a part.
    asked = read.batch_size if buffer is read.buffer else rows
    return int(sampler.slice_len or asked // sampler.num_slices)


def slice_lengths(read: Read, transform: Any, batch: TensorDictBase) -> list[int] | None:
    """The rows in each slice, if the buffer that has `transform` drew slices and joined them."""
    buffer = read.member_with(transform)
    if buffer is None:
        return None
    sampler, rows = buffer.sampler, len(batch)
    draws_slices = isinstance(sampler, SliceSampler) and sampler.output_layout == "flat"
    if not (draws_slices or torchrl_private.sequence_length(buffer)):
        return None
    length = _fixed_length(read, buffer, rows)
    if length and rows % length == 0:
        return [length] * (rows // length)
    for key in getattr(sampler, "traj_key", None), *TRAJECTORY_KEYS:
        ids = None if key is None else batch.get(key, None)
        if isinstance(ids, torch.Tensor):
            # Two slices of one trajectory that lie side by side pass for one, which does no harm.
            ids = ids.reshape(rows, -1)[:, 0].numpy(force=True)
            starts = np.flatnonzero(ids[1:] != ids[:-1]) + 1
            return np.diff([0, *starts, rows]).tolist()
    raise UsageError(
        f"The slices in this batch may differ in length, and it has no trajectory ids, so "
        f"{type(transform).__name__} can't tell where each ends. Give the SliceSampler traj_key, "
        'strict_length=True or output_layout="batch_time".'
    )
