"""How transforms name the entries of a tensordict, and set them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDictBase, unravel_key

from lazyclip._index.index import Ints
from lazyclip._reference.rows import window_offsets
from lazyclip._torchrl import reads
from lazyclip.errors import UsageError

TRAJECTORY_KEYS = (("collector", "traj_ids"), "traj_ids", "episode")


def key_list(keys: Any) -> list[NestedKey]:
    return [unravel_key(key) for key in ([keys] if isinstance(keys, str) else keys)]


def next_key(key: NestedKey) -> NestedKey:
    return unravel_key(("next", key))


def pad_key(key: NestedKey) -> NestedKey:
    """Where the padding mask of `key` goes."""
    return f"{key}_is_pad" if isinstance(key, str) else (*key[:-1], f"{key[-1]}_is_pad")


def offsets_per_key(offsets: Any, keys: Sequence[NestedKey]) -> list[Ints | None]:
    """Accept one list for all keys, a list of lists in their order, or a dict."""
    if offsets is None:
        return [None] * len(keys)
    if isinstance(offsets, Mapping):
        named = {unravel_key(key): value for key, value in offsets.items()}
        unknown = [key for key in named if key not in keys]
        if unknown:
            raise UsageError(f"offsets names {unknown}, which is not among in_keys {list(keys)}.")
        offsets = [named.get(key) for key in keys]
    elif not isinstance(offsets, Sequence) or not any(
        item is None or isinstance(item, Sequence) or getattr(item, "ndim", 0) for item in offsets
    ):
        offsets = [offsets] * len(keys)
    if len(offsets) != len(keys):
        raise UsageError(f"offsets has {len(offsets)} lists for {len(keys)} in_keys.")
    return [None if item is None else window_offsets(item) for item in offsets]


def put(data: TensorDictBase, entries: Mapping[NestedKey, Any]) -> TensorDictBase:
    """Set `entries` in place, where frames may replace references or the reverse."""
    for key, value in entries.items():
        if isinstance(data, LazyStackedTensorDict) and key in data.keys(True):
            data.del_(key)  # A lazy stack would write into the entry that is there.
        data.set(key, value)
    return data


def put_frames(sample: TensorDictBase, frames: Mapping[NestedKey, torch.Tensor]) -> TensorDictBase:
    if any(sample.device not in (None, tensor.device) for tensor in frames.values()):
        # A sample from a CPU storage would pull the frames back to the CPU.
        sample.clear_device_()
    return put(sample, frames)


def writable(data: TensorDictBase) -> TensorDictBase:
    """What a transform may set keys in: `data`, or a shallow copy if it comes from a buffer.

    `buffer[:]` hands out a full storage's own tensordict, and a list storage its own rows.
    """
    return data.clone(recurse=False) if reads.current() else data
