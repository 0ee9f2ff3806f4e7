"""Tells transforms which call on a buffer they are serving, which TorchRL does not."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import NestedKey, is_tensor_collection, unravel_key

from lazyclip._runtime.process import per_process
from lazyclip._torchrl import torchrl_private, views


@dataclass(eq=False)
class Read:
    """A call that draws rows from a buffer, and runs its transforms on them."""

    buffer: Any
    batch_size: int | None = None  # If the buffer's sampler chose the rows.
    index: Any = None  # If the caller did.
    keys: set[NestedKey] | None = None  # If only these are wanted.
    thread: int = field(default_factory=threading.get_ident)

    def wants(self, key: NestedKey) -> bool:
        return self.keys is None or any(_overlap(key, wanted) for wanted in self.keys)

    def member_with(self, transform: Any) -> Any:
        """The buffer that has `transform`: this one, or one of an ensemble's. Otherwise None."""
        for buffer in self.buffer, *torchrl_private.members(self.buffer):
            if transform in torchrl_private.transforms_of(buffer):
                return buffer
        return None


_reads = per_process(set[Read])
_current: ContextVar[Read | None] = ContextVar("read", default=None)


def current() -> Read | None:
    return _current.get()


def on_other_threads() -> set[Read]:
    """The calls that may have drawn rows, and not yet returned them."""
    me = threading.get_ident()
    return {read for read in _reads().copy() if read.thread != me}


def key_of(index: Any) -> NestedKey | None:
    """The key that a buffer's index is, if it is one."""
    return (unravel_key(index) or None) if isinstance(index, str | tuple) else None


def _overlap(one: NestedKey, other: NestedKey) -> bool:
    """Whether the keys are equal, or one lies within the other."""
    one, other = ((key,) if isinstance(key, str) else key for key in (one, other))
    return one[: len(other)] == other[: len(one)]


def watch() -> None:
    """Wrap the methods that draw rows and transform them, so that each call is on record."""
    torchrl_private.watch_reads(sampled=_sampled, indexed=_indexed, other=_read)


@contextlib.contextmanager
def reading(read: Read) -> Iterator[None]:
    views.store_edits(read.buffer)
    reads, outer = _reads(), _current.get()
    if outer is not None and outer.buffer is read.buffer and read.batch_size is None:
        read.batch_size = outer.batch_size
    try:
        reads.add(read)
        _current.set(read)
        yield
    finally:
        _current.set(outer)
        reads.discard(read)


@torch.compiler.disable(recursive=False)
def _read(method: Callable[..., Any], buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with reading(Read(buffer)):
        return method(buffer, *args, **kwargs)


@torch.compiler.disable(recursive=False)
def _sampled(method: Callable[..., Any], buffer: Any, /, batch_size: int) -> Any:
    with reading(Read(buffer, batch_size=batch_size)):
        return method(buffer, batch_size)


@torch.compiler.disable(recursive=False)
def _indexed(method: Callable[..., Any], buffer: Any, /, index: Any) -> Any:
    read, key = Read(buffer, index=index), key_of(index)
    with reading(read):
        # For a key or several indices, TorchRL would transform all rows and then pick.
        if key is not None or (isinstance(index, tuple) and len(index) > 1):
            transforms = torchrl_private.transforms_of(buffer)
            if any(map(_decodes, transforms)) and all(map(_works_row_by_row, transforms)):
                return _pick(read, transforms, key)
        return method(buffer, index)


def _decodes(transform: Any) -> bool:
    return getattr(transform, "_decodes_on_demand", False)


def _works_row_by_row(transform: Any) -> bool:
    """Whether it computes its `out_keys` from its `in_keys` alone, in each row by itself."""
    own = getattr(transform, "_works_row_by_row", False)
    return own or torchrl_private.applies_to_each_key(transform)


def _pick(read: Read, transforms: list[Any], key: NestedKey | None) -> Any:
    with torchrl_private.replay_lock(read.buffer):
        rows = torchrl_private.buffer_rows(read.buffer)
        if key is None:
            rows = rows[read.index]
    if key is not None:
        read.index, read.keys = slice(None), {key}
        transforms = _leading_to(read, transforms)
    if is_tensor_collection(rows):
        rows = rows.clone(recurse=False)
    for transform in transforms:
        rows = transform(rows)
    return torchrl_private.pinned(read.buffer, rows if key is None else rows[key])


def _leading_to(read: Read, transforms: list[Any]) -> list[Any]:
    """Those that the wanted keys depend on. What they read becomes wanted too."""
    assert read.keys is not None
    needed = []
    for transform in reversed(transforms):
        inputs, outputs = list(transform.in_keys or ()), list(transform.out_keys or ())
        if getattr(transform, "_includes_next", False):
            inputs += [unravel_key(("next", key)) for key in inputs]
            outputs += [unravel_key(("next", key)) for key in outputs]
        if _decodes(transform):
            needed.append(transform)
        elif any(map(read.wants, outputs)):
            needed.append(transform)
            read.keys.update(inputs)
    return needed[::-1]
