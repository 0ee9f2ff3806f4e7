"""A shorter way through `buffer.add`, for the usual buffer and row.

Around any transform, TorchRL adds a dimension to each entry and removes it twice, and a storage
takes a reference through several layers of tensordict. Together that costs more than recording.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from tensordict import TensorDict

from lazyclip._record.writer import Recorded
from lazyclip._reference import seal
from lazyclip._reference.rows import FIELDS
from lazyclip._torchrl import torchrl_private as buffers
from lazyclip._torchrl.recorder import torchrl_private
from lazyclip._torchrl.recorder.writes import Write
from lazyclip.ref import VideoClipRef


def sole_recorder(method: Any, buffer: Any, row: Any) -> Any:
    """The transform that alone changes this row, if the row can take the shorter way."""
    if not torchrl_private.adds_plainly(method, buffer, row):
        return None
    changing = list(filter(torchrl_private.has_an_inverse, buffers.transforms_of(buffer)))
    if len(changing) != 1 or "_recipe" not in vars(changing[0]):
        return None
    stored = _stored(buffer)
    for key in changing[0].in_keys:
        if type(stored.get(key)) is not VideoClipRef:
            return None
        guard = _entries(stored[key])["guard"]
        # Another process must never see a row without its reference.
        if guard.ndim != 1 or not guard.is_cpu or guard.is_shared() or guard.is_floating_point():
            return None
    return changing[0]


def _entries(data: Any) -> Any:
    return buffers.entries_of(data)


def _stored(buffer: Any) -> Any:
    return _entries(buffers.allocated_rows(buffers.storage_of(buffer)))


def without_frames(row: TensorDict, keys: list[Any]) -> TensorDict:
    entries = {name: value for name, value in _entries(row).items() if name not in keys}
    following = entries.get("next")
    if type(following) is TensorDict:
        entries["next"] = without_frames(following, keys)
    elif following is not None and hasattr(following, "exclude"):
        entries["next"] = following.exclude(*keys)
    return torchrl_private.unchecked(entries, row)


def add(transform: Any, write: Write) -> Any:
    """Store the row's other entries as TorchRL does, and its references beside them."""
    references: dict[Any, Recorded] = {}
    write.references = references
    row = transform._inv_call(write.value)
    with buffers.replay_lock(write.buffer):
        index = torchrl_private.add_as_it_is(write.buffer, row)
        for key, ((record,), (numbers,)) in references.items():
            record, guard = seal.close_one(record, *numbers)
            values = np.frombuffer(record, np.uint8), numbers[0], numbers[1:], guard
            fields = _entries(_stored(write.buffer)[key])
            for name, value in zip(FIELDS, values, strict=True):
                fields[name].numpy()[index] = value
    return index
