"""Gives columns the shape and dtype that they had in the buffer that a dataset was saved from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key

from lazyclip._lerobot.extension import SavedColumn
from lazyclip._lerobot.selection import Selection
from lazyclip._lerobot.transitions import FLAGS_AND_REWARD, OUTCOMES, Key
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import put, writable


def _forms_in(selection: Selection) -> dict[Key, SavedColumn | None]:
    saved = selection.steps.metadata._extension.columns
    forms = {selection.keys[name]: saved.get(name) for name in selection.steps.names}
    forms |= {("next", *key): forms[key] for key in selection.following if key in forms}
    for key, form in forms.items():
        if form and key not in FLAGS_AND_REWARD:  # Under another key, it is given no last axis.
            forms[key] = form._replace(scalar=False)
    # Flags that are derived get the shape of the others, or they would broadcast against those.
    model = next((forms[key] for key in FLAGS_AND_REWARD if key in forms), None)
    for key in OUTCOMES if selection.last_step else ():
        forms.setdefault(key, SavedColumn("bool", True) if model and model.scalar else None)
    return forms


def column_forms(selections: Sequence[Selection], sliced: bool = False) -> dict[Key, Any]:
    """The fields of each key's `SavedColumn`, unless the datasets differ in them.

    A slice sampler writes flags in TorchRL's form, so then the reward keeps that too.
    """
    found: dict[Key, set[SavedColumn | None]] = {}
    for selection in selections:
        for key, form in _forms_in(selection).items():
            found.setdefault(key, set()).add(form)
    if sliced or any(len(found.get(key, ())) > 1 for key in FLAGS_AND_REWARD):
        found = {key: forms for key, forms in found.items() if key not in FLAGS_AND_REWARD}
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
