"""Tells CUDA's allocator which stream uses a batch that a prefetch thread has decoded.

Frames are allocated on a side stream. Once freed, their memory goes to that stream's next batch
at once, unless the allocator knows of a stream that may still be reading them. Only the thread
that takes the batch knows which that is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import is_tensor_collection

from lazyclip._torchrl import torchrl_private


def watch() -> None:
    torchrl_private.wrap_buffers(sample=_sampled)


def record_on_current_stream(batch: Any) -> None:
    if isinstance(batch, torch.Tensor):
        if batch.is_cuda and not batch.is_nested:
            batch.record_stream(torch.cuda.current_stream(batch.device))
    elif isinstance(batch, tuple):  # With `return_info`.
        record_on_current_stream(batch[0])
    elif is_tensor_collection(batch):
        for entry in (torchrl_private.entries_of(batch) or {}).values():
            record_on_current_stream(entry)


def _has_our_transform(buffer: Any) -> bool:
    transforms = torchrl_private.transforms_of(buffer)
    kinds = (kind for transform in transforms for kind in type(transform).__mro__)
    return any(kind.__module__.startswith("lazyclip") for kind in kinds)


@torch.compiler.disable(recursive=False)
def _sampled(method: Callable[..., Any], buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    batch = method(buffer, *args, **kwargs)
    if torch.cuda.is_initialized() and _has_our_transform(buffer):
        record_on_current_stream(batch)
    return batch
