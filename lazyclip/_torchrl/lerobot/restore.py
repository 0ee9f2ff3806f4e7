"""Gives frames the shape and dtype that they had in the buffer that a dataset was saved from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key

from lazyclip._decode import padding
from lazyclip._lerobot.keys import beside
from lazyclip._lerobot.mixture import DATASET, Mixture, Windows
from lazyclip._lerobot.saved_frames import FLOAT_FORMS, Leads, SavedFrames, saved_frames
from lazyclip._lerobot.transitions import Key
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import writable
from lazyclip._writing import pixels


def float_table(form: str, dtype: torch.dtype) -> torch.Tensor:
    """The value of each of video's 256 levels."""
    levels = torch.arange(256, dtype=torch.float32, device="cpu")
    tables = levels / 255, levels, levels * (1 / 255), levels.double() / 255
    return tables[FLOAT_FORMS.index(form)].to(dtype)


def restorers(mixture: Mixture, windows: Windows, **options: Any) -> tuple[Windows, list[Any]]:
    """The windows with those that stacks are made of, and the transform, if one is needed.

    A camera stays as it is decoded if the user gave it a window, or if the datasets differ in it.
    """
    found: dict[Key, set[SavedFrames | None]] = {}
    for selection in mixture.selections:
        saved = saved_frames(selection.steps.metadata)
        for camera in selection.steps.cameras:
            found.setdefault(selection.keys[camera], set()).add(saved.get(camera))
    forms, more = {}, [dict(own) for own in windows]
    for key, (form, *others) in found.items():
        if form is None or others or any(key in own for own in windows):
            continue
        forms[key] = form._asdict()
        for selection, own in zip(mixture.selections, more, strict=True):
            if form.depth > 1 and key in selection.names:
                own[key] = np.arange(1 - form.depth, 1)
    return more, [RestoreFrames(mixture, forms, **options)] if forms else []


class RestoreFrames(BufferTransform):
    """With `cast`, the user has asked for a dtype, and only the shape is restored."""

    def __init__(
        self,
        mixture: Mixture,
        forms: Mapping[Key, dict[str, Any]],
        cast: bool,
        keep_aspect: bool | str,
    ) -> None:
        super().__init__()
        self._mixture, self._cast, self._keep_aspect = mixture, cast, keep_aspect
        self._forms = {key: SavedFrames(**fields) for key, fields in forms.items()}
        self._leads = {
            (key, number): Leads(selection.steps.metadata, selection.names[key], form)
            for key, form in self._forms.items()
            for number, selection in enumerate(mixture.selections)
            if form.depth > 1 and key in selection.names
        }

    def arguments(self) -> dict[str, Any]:
        forms = {key: form._asdict() for key, form in self._forms.items()}
        return {"forms": forms, "cast": self._cast, "keep_aspect": self._keep_aspect}

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        data = writable(tensordict)
        for camera, form in self._forms.items():
            for key in [camera, ("next", *camera)][: 1 + (camera in self._mixture.following)]:
                frames = data.get(key)
                frames = frames.reshape(-1, form.depth, *frames.shape[-3:])[:, :, : form.channels]
                if form.depth > 1:
                    is_pad = data.pop(unravel_key(beside(key, "is_pad")))
                    frames = self._with_leads(data, camera, frames, is_pad.reshape(len(frames), -1))
                frames = _arranged(frames if self._cast else _valued(frames, form), form)
                data.set(key, frames.reshape(*data.shape, *frames.shape[1:]))
        return data

    def _with_leads(
        self, data: TensorDictBase, key: Key, frames: torch.Tensor, is_pad: torch.Tensor
    ) -> torch.Tensor:
        """Where a stack reaches back before its episode, put what the saved one had there."""
        counts = is_pad.sum(1).tolist()
        episodes = data.get(self._mixture.place_keys[0]).flatten().tolist()
        datasets = data.get(DATASET).flatten().tolist() if self._mixture.several else None
        for row in np.flatnonzero(counts).tolist():
            lead = self._leads[key, datasets[row] if datasets else 0].of(episodes[row])
            if lead is not None:
                self._fill(frames[row, : counts[row]], lead[-counts[row] :])
        return frames

    def _fill(self, frames: torch.Tensor, lead: np.ndarray) -> None:
        """At the size, and with the margins, that the frames were decoded with."""
        size = box = (frames.shape[2], frames.shape[3])
        if self._keep_aspect:
            size = padding.fit_inside(lead.shape[1], lead.shape[2], box)
        top, left = padding.corner_of(size, box, self._keep_aspect)
        fitted = torch.from_numpy(pixels.resized(lead, size)).permute(0, 3, 1, 2)
        frames[:, :, top : top + size[0], left : left + size[1]] = fitted


def _valued(frames: torch.Tensor, form: SavedFrames) -> torch.Tensor:
    dtype = getattr(torch, form.dtype)
    if form.floats:
        return float_table(form.floats, dtype).to(frames.device)[frames.int()]
    if form.millimetres:
        frames = frames * 1000
    is_rounded = frames.is_floating_point() and not dtype.is_floating_point
    return (frames.round() if is_rounded else frames).to(dtype)


def _arranged(frames: torch.Tensor, form: SavedFrames) -> torch.Tensor:
    """From `[N, depth, C, H, W]`."""
    frames = (
        frames[:, :, 0] if form.channel_axis is None else frames.movedim(2, 2 + form.channel_axis)
    )
    frames = frames.movedim(1, 1 + form.axis)
    return (frames if form.own_axis else frames.flatten(1 + form.axis, 2 + form.axis)).contiguous()
