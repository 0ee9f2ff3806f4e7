"""Stores in-place edits of decoded frames, where a raw buffer would have handed out a view.

Torch counts the in-place operations on each tensor. Before a buffer does anything else, it looks
at the counts of the frames that it has handed out, and stores those that have changed. Once the
caller has dropped the frames, a checksum also shows edits that torch did not count, as NumPy's.
Those frames are stored at once, for the sake of other processes that share the storage.
"""

from __future__ import annotations

import functools
import gc
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from tensordict import NestedKey

from lazyclip._runtime.process import per_process
from lazyclip._torchrl import torchrl_private

# Takes the buffer, and the frames that were edited.
Store = Callable[[Any, dict[NestedKey, torch.Tensor]], None]


class _GarbageCollector:
    """It may interrupt any code, which could be holding a lock that storing needs."""

    def __init__(self) -> None:
        self.running = False
        gc.callbacks.append(self._note)

    def _note(self, phase: str, info: dict[str, int]) -> None:
        self.running = phase == "start"


_collector = per_process(_GarbageCollector, inherited=True)


class _Mark(NamedTuple):
    """What frames were like when they were last known to be stored."""

    edits: int
    checksum: int


class _Lent:
    """One key's frames. `drop` is called once the caller has nothing left that shares them."""

    def __init__(self, frames: torch.Tensor) -> None:
        self.frames, self.is_dropped = frames.detach().contiguous(), False

    def hand_out(self, drop: Callable[[], None]) -> torch.Tensor:
        frames = self.frames
        lasting: Any
        if frames.is_cpu:  # Each tensor or array that is made of `handed` keeps `lasting` alive.
            lasting = self._bytes()
            handed = torch.from_numpy(lasting).view(frames.dtype).view(frames.shape).detach()
        else:
            lasting = handed = frames.detach()
        self._counter = handed.detach()
        self._counter.data = handed.new_empty(0)  # It shares the count, but not the memory.
        self.mark = self.now()
        weakref.finalize(lasting, drop).atexit = False
        return handed

    def _bytes(self) -> np.ndarray:
        return self.frames.view(-1).view(torch.uint8).numpy()

    def now(self) -> _Mark:
        checksum = xxhash.xxh3_64_intdigest(self._bytes().data) if self.frames.is_cpu else 0
        return _Mark(torchrl_private.edit_count(self._counter), checksum)

    def is_edited(self) -> bool:
        is_counted = torchrl_private.edit_count(self._counter) != self.mark.edits
        return is_counted or (self.is_dropped and self.now() != self.mark)


class _View:
    """The frames of one read."""

    def __init__(self, buffer: Any, store: Store, others: set[_View]) -> None:
        self._buffer, self._store, self._others = weakref.ref(buffer), store, others
        self._collector, self._pid = _collector(), os.getpid()
        self._lent: dict[NestedKey, _Lent] = {}

    def hand_out(self, key: NestedKey, frames: torch.Tensor) -> torch.Tensor:
        lent = self._lent[key] = _Lent(frames)
        return lent.hand_out(functools.partial(self._drop, key))

    def _drop(self, key: NestedKey) -> None:
        lent = self._lent[key]
        lent.is_dropped = True
        buffer = self._buffer()
        if buffer is None or self._pid != os.getpid() or not lent.is_edited():
            self._forget([key])
        elif not self._collector.running:
            before = {name: (one, one.mark) for name, one in self._lent.copy().items()}
            try:
                self.store_edits(buffer)
            except Exception:  # It can't be raised from here. The buffer's next call tries again.
                for name, (one, mark) in before.items():
                    self._lent[name], one.mark = one, mark
                self._others.add(self)

    def _forget(self, keys: Iterable[NestedKey]) -> None:
        for key in keys:
            self._lent.pop(key, None)
        if not self._lent:
            self._others.discard(self)

    def store_edits(self, buffer: Any) -> None:
        edited = {key: one for key, one in self._lent.copy().items() if one.is_edited()}
        if not edited:
            return
        for one in edited.values():  # First, because storing looks for edits too.
            one.mark = one.now()
        self._forget(key for key, one in edited.items() if one.is_dropped)
        self._store(buffer, {key: one.frames for key, one in edited.items()})


_views = per_process(weakref.WeakKeyDictionary[Any, set[_View]])


def watch(buffer: Any, frames: dict[NestedKey, torch.Tensor], store: Store) -> dict[NestedKey, Any]:
    """`frames` to hand to the caller, whose edits will go to `store`."""
    if not frames:
        return {}
    if torch.is_inference_mode_enabled():  # Torch counts nothing for tensors that are made in it.
        with torch.inference_mode(False):
            return watch(buffer, {key: one.clone() for key, one in frames.items()}, store)
    others = _views().setdefault(buffer, set())
    view = _View(buffer, store, others)
    handed = {key: view.hand_out(key, one) for key, one in frames.items()}
    others.add(view)
    return handed


def store_edits(buffer: Any) -> None:
    if not _views():
        return
    for member in torchrl_private.members(buffer):
        for view in _views().get(member, set()).copy():
            view.store_edits(member)
