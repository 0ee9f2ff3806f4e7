"""Stores in-place edits of decoded frames, where a raw buffer would have handed out a view.

Torch counts the in-place operations on each tensor. Before a buffer does anything else, it looks
at the counts of the frames that it has handed out, and stores those that have changed. Frames that
the caller drops are stored at once, for the sake of other processes that share the storage.
"""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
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


class _View:
    """The frames of one read."""

    def __init__(self, buffer: Any, store: Store, others: set[_View]) -> None:
        self._buffer, self._store, self._others = weakref.ref(buffer), store, others
        self._collector, self._pid = _collector(), os.getpid()
        self._frames: dict[NestedKey, tuple[torch.Tensor, int]] = {}
        self._dropped: set[NestedKey] = set()

    def hand_out(self, key: NestedKey, frames: torch.Tensor) -> torch.Tensor:
        # Both share the memory and the count, but only the caller keeps this one alive.
        handed = frames.detach()
        self._frames[key] = frames, torchrl_private.edit_count(frames)
        weakref.finalize(handed, self._drop, key).atexit = False
        return handed

    def _drop(self, key: NestedKey) -> None:
        self._dropped.add(key)
        buffer = self._buffer()
        may_store = self._pid == os.getpid() and not self._collector.running
        if buffer is not None and may_store:
            counts = self._frames.copy()
            try:
                self.store_edits(buffer)
            except Exception:  # It can't be raised from here. The buffer's next call tries again.
                self._frames = counts
                self._others.add(self)
        self._forget_unedited()

    def _forget_unedited(self) -> None:
        for key in self._dropped.copy():
            frames, version = self._frames.get(key, (None, 0))
            if frames is not None and torchrl_private.edit_count(frames) == version:
                self._frames.pop(key, None)
        if not self._frames:
            self._others.discard(self)

    def store_edits(self, buffer: Any) -> None:
        edited = {}
        for key, (frames, version) in self._frames.copy().items():
            if torchrl_private.edit_count(frames) != version:
                edited[key] = frames
                self._frames[key] = frames, torchrl_private.edit_count(frames)
        if edited:
            self._forget_unedited()
            self._store(buffer, edited)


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
