"""Asks a replay buffer which segments its rows need."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import MemoryMappedTensor, is_tensor_collection
from torchrl.data import TensorStorage

from lazyclip._reference import record as records
from lazyclip._reference.rows import group_rows
from lazyclip._sources.address import RECORDING
from lazyclip._sources.track import Segment, Track, track_at
from lazyclip.ref import holds_references
from lazyclip.transforms.torchrl_private import allocated_rows, replay_lock

# Where a record holds its fingerprint, which is the id of a track.
_TRACK = slice(12, 20)


def references_in(data: Any) -> Iterator[Any]:
    if holds_references(data):
        yield data
    elif is_tensor_collection(data) or isinstance(data, dict):
        for value in data.values():
            yield from references_in(value)
    elif isinstance(data, list | tuple):
        for value in data:
            yield from references_in(value)


def segments_of(data: Any, reach: int) -> dict[Segment, Track]:
    """The segments within `reach` frames of each recorded reference, inside its episode."""
    found: dict[Segment, Track] = {}
    for ref in references_in(data):
        record = ref.get("record").reshape(-1, records.RECORD_BYTES)
        # Eight bytes of each record tell tracks apart, so a million rows take milliseconds.
        ids = record[:, _TRACK].to(torch.uint8).contiguous().numpy(force=True).view("<u8")[:, 0]
        frames = ref.get("frame_index").long().numpy(force=True).reshape(-1)
        starts, stops = ref.get("episode").long().numpy(force=True).reshape(-1, 2).T
        lows = np.maximum(frames - reach, starts)
        highs = np.where(stops > 0, np.minimum(frames + reach, stops - 1), frames + reach)
        for track_id, rows in group_rows(ids):
            track = _track_of(record, rows, track_id) if track_id else None
            if track is None:
                continue
            low, high = lows[rows], highs[rows]
            if track.margin:
                low = np.maximum(np.minimum(low, frames[rows] - track.margin), 0)
                high = frames[rows] + track.margin + reach
            low, high = low // track.segment_frames, high // track.segment_frames
            spans = range(int((high - low).max()) + 1)
            numbers = np.unique([np.minimum(low + step, high) for step in spans])
            found |= {Segment(track.id, number): track for number in numbers.tolist()}
    return found


def _track_of(record: torch.Tensor, rows: np.ndarray, track_id: int) -> Track | None:
    """Another process may be writing over any of these rows, so look for one that is whole."""
    for row in rows:
        try:
            address, _ = records.unpack(record[row].to(torch.uint8).numpy(force=True).tobytes())
        except ValueError:
            continue
        if address.fingerprint == track_id.to_bytes(8, "little"):
            return track_at(address) if address.kind == RECORDING else None
    return None


def needed_by(buffer: Any, reach: int) -> dict[Segment, Track]:
    # `dumps` holds this lock from before it saves the rows until after it has pinned them.
    with replay_lock(buffer):
        storage = buffer.storage
        if len(storage) and isinstance(storage, TensorStorage):
            return segments_of(storage[:], reach)
        return segments_of([storage[row] for row in range(len(storage))], reach)


def is_shared(buffer: Any) -> bool:
    """Whether a row that another process writes shows up in this one."""
    if (rows := allocated_rows(buffer.storage)) is None:
        return bool(getattr(buffer.storage, "shared_init", False))
    record = next((ref.get("record") for ref in references_in(rows)), None)
    return record is not None and (isinstance(record, MemoryMappedTensor) or record.is_shared())
