"""Rows that were read, saved or killed as they were being written.

A storage writes a row one tensor at a time, so a reference can be part old and part new. Its
record then says which frame it shows. See `_reference/seal.py`.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from lazyclip._reference import mend
from lazyclip._reference import record as records
from lazyclip._reference.display import frame_ranges
from lazyclip._reference.mend import Fields
from lazyclip._reference.rows import FIELDS
from lazyclip._torchrl import storage as storages
from lazyclip._torchrl import torchrl_private
from lazyclip._torchrl.reads import Read
from lazyclip.errors import LazyClipWarning, UsageError
from lazyclip.ref import from_fields

_RANGES_LISTED = 20


def whole(ref: Any, read: Read, transform: Any) -> Any:
    """`ref` as a buffer drew it or, if it is to a recording, a copy that no write can tear.

    A reader that overtakes a writer gets new numbers between the old record and guard. That looks
    like an assignment to `frame_index`, but only an assignment is still there on a second look.
    """
    record = ref.get("record")
    if not record.is_cpu or record.dtype != torch.uint8:
        return ref
    if records.SEALED not in record.numpy()[..., records.VERSION_AT].tobytes():
        return ref
    tensors = {name: ref.get(name) for name in FIELDS}
    if any(tensor.is_floating_point() for tensor in tensors.values()):
        return ref
    copies = {name: torch.from_numpy(tensor.numpy().copy()) for name, tensor in tensors.items()}
    fields = Fields.of(copies)
    odd = fields.assigned()
    buffer: Any = read.member_with(transform) if len(odd) else None
    rows = None if buffer is None else torchrl_private.written_rows(buffer.storage)
    if rows is not None:
        lasting = storages.assigned_rows(rows)
        torn = odd[[mark not in lasting for mark in fields.take(odd).marks()]]
        if torchrl_private.transforms_of(buffer)[0] is transform:
            mend.put(copies, torn, fields.record[torn])
        elif len(torn) and storages.is_shared(buffer.storage):
            raise UsageError(
                "A reference's frame number was changed after it was stored: by a transform before "
                f"{type(transform).__name__}, or by another process that was writing its row. Put "
                "that transform first in the buffer, and use offsets= or window() to move frames."
            )
    return from_fields(copies, device=ref.device)


def mend_storage(storage: Any, *, keep_assigned: bool) -> None:
    """Make a tensor storage's torn rows whole, with a warning."""
    mended: set[int] = set()
    lost: set[int] = set()
    for reference in storages.references_in(torchrl_private.written_rows(storage)):
        shape = reference["frame_index"].shape
        flat_mended, flat_lost = mend.mend(reference, keep_assigned=keep_assigned)
        mended.update(np.unravel_index(flat_mended, shape)[0].tolist())
        lost.update(np.unravel_index(flat_lost, shape)[0].tolist())
    for rows, result in (
        (mended - lost, "Each shows its old or its new frame, but its other entries may be mixed"),
        (lost, "They point at no frame, so sampling them raises an error"),
    ):
        if rows:
            warnings.warn(
                f"Rows {frame_ranges(np.array(sorted(rows)), _RANGES_LISTED)} of the storage were "
                f"being written as it was saved, or as its process was killed. {result}. "
                "To replace them: buffer.storage[rows] = buffer.storage[other_rows].",
                LazyClipWarning,
                stacklevel=2,
            )
