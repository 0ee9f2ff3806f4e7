"""Gives columns the shape and dtype that they had in the buffer that a dataset was saved from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key

from lazyclip._lerobot.extension import SavedColumn
from lazyclip._lerobot.selection import Selection
from lazyclip._lerobot.transitions import Key
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import put, writable


def column_forms(selections: Sequence[Selection]) -> dict[Key, dict[str, Any]]:
    """The fields of each key's `SavedColumn`, unless the datasets differ in them."""
    found: dict[Key, set[SavedColumn | None]] = {}
    for selection in selections:
        saved = selection.steps.metadata._extension.columns
        for name in selection.steps.names:
            key = selection.keys[name]
            found.setdefault(key, set()).add(saved.get(name))
            if key in selection.following:
                found.setdefault(("next", *key), set()).add(saved.get(name))
    return {key: form._asdict() for key, (form, *others) in found.items() if form and not others}


def restore_columns(data: TensorDictBase, forms: Mapping[Key, dict[str, Any]]) -> TensorDictBase:
    restored = {}
    for key, fields in forms.items():
        form = SavedColumn(**fields)
        values = data.get(key).to(getattr(torch, form.dtype))
        restored[unravel_key(key)] = values.squeeze(-1) if form.scalar else values
    return put(data, restored)


class RestoreColumns(BufferTransform):
    def __init__(self, forms: Mapping[Key, dict[str, Any]]) -> None:
        super().__init__()
        self._forms = dict(forms)

    def arguments(self) -> dict[str, Any]:
        return {"forms": self._forms}

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return restore_columns(writable(tensordict), self._forms)
