"""The transforms inside buffers that were pickled in format 1, which hold all their rows."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import NonTensorStack, TensorDictBase

from lazyclip._lerobot.dataset import task_texts
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._lerobot.transitions import Key
from lazyclip._reference.rows import window_at
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import pad_key, writable


class _TaskText(BufferTransform):
    """Looks up the task of each sampled step."""

    _metadata: LeRobotMetadata
    _number: Key
    _text: Key

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = writable(tensordict)
        numbers = tensordict.get(self._number)
        if not numbers.numel():
            return tensordict
        texts = task_texts(self._metadata, numbers.reshape(-1).numpy()).reshape(numbers.shape)
        if not numbers.ndim:
            return tensordict.set_non_tensor(self._text, texts.item())
        return tensordict.set(self._text, NonTensorStack.from_list(texts.tolist()))


class _Neighbours(BufferTransform):
    """Adds what other steps of the episode hold: windows, and next observations."""

    _windows: dict[Key, torch.Tensor]
    _following: list[Key]
    _columns: dict[Key, Any]
    _episode: Key
    _frame: Key
    _episodes: torch.Tensor
    _bounds: torch.Tensor

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = writable(tensordict)
        episodes, frames = (tensordict.get(key).numpy() for key in (self._episode, self._frame))
        first, last = self._bounds.numpy()[:, self._episodes.numpy().searchsorted(episodes)]
        rows = first + frames
        following = window_at(rows, [1], first, last + 1)[0][..., 0]
        wanted = [(key, key, rows) for key in self._windows]
        wanted += [(key, ("next", *key), following) for key in self._following]
        for key, out_key, taken in wanted:
            if key in self._windows:
                taken, is_pad = window_at(taken, self._windows[key].numpy(), first, last + 1)
                tensordict.set(pad_key(out_key), torch.from_numpy(is_pad))
            tensordict.set(out_key, self._columns[key][torch.as_tensor(taken)])
        return tensordict
