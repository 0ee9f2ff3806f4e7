"""Stores in-place edits of decoded frames, where a raw buffer would have handed out a view.

Torch counts the in-place operations on each tensor. Before a buffer does anything else, it looks
at the counts of the frames that it has handed out, and stores those that have changed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey

from lazyclip._runtime.process import per_process
from lazyclip._torchrl import torchrl_private

# Takes the buffer, and the frames that were edited.
Store = Callable[[Any, dict[NestedKey, torch.Tensor]], None]


class _View:
    """The frames of one read."""

    def __init__(self, store: Store, others: set[_View]) -> None:
        self.store, self._others = store, others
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
        self._forget_unedited()

    def _forget_unedited(self) -> None:
        for key in self._dropped.copy():
            frames, version = self._frames.get(key, (None, 0))
            if frames is not None and torchrl_private.edit_count(frames) == version:
                self._frames.pop(key, None)
        if not self._frames:
            self._others.discard(self)

    def take_edits(self) -> dict[NestedKey, torch.Tensor]:
        edited = {}
        for key, (frames, version) in self._frames.copy().items():
            if torchrl_private.edit_count(frames) != version:
                edited[key] = frames
                self._frames[key] = frames, torchrl_private.edit_count(frames)
        if edited:
            self._forget_unedited()
        return edited


_views = per_process(weakref.WeakKeyDictionary[Any, set[_View]])


def watch(buffer: Any, frames: dict[NestedKey, torch.Tensor], store: Store) -> dict[NestedKey, Any]:
    """`frames` to hand to the caller, whose edits will go to `store`."""
    if torch.is_inference_mode_enabled():  # Torch counts nothing for tensors that are made in it.
        with torch.inference_mode(False):
            return watch(buffer, {key: one.clone() for key, one in frames.items()}, store)
    others = _views().setdefault(buffer, set())
    view = _View(store, others)
    handed = {key: view.hand_out(key, one) for key, one in frames.items()}
    others.add(view)
    return handed


def store_edits(buffer: Any) -> None:
    if not _views():
        return
    for member in torchrl_private.members(buffer):
        for view in _views().get(member, set()).copy():
            edited = view.take_edits()
            if edited:
                view.store(member, edited)
