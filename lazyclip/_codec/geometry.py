"""Turns and resizes one decoded frame, on the CPU or on a device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from lazyclip._codec.base import Picture


def fitted(planes: Any, picture: Picture, size: tuple[int, int]) -> Any:
    """A decoder's planes, upright and at `size`."""
    if not (picture.mirrored or picture.quarter_turns) and tuple(planes[0].shape) == size:
        return planes
    frame = planes if isinstance(planes, torch.Tensor) else np.asarray(planes)
    return resize(upright(frame, picture), size)


def upright(frame: Any, picture: Picture) -> Any:
    """Apply the display matrix to a `[C, H, W]` array or tensor."""
    library: Any = np if isinstance(frame, np.ndarray) else torch
    if picture.mirrored:
        frame = library.flip(frame, (2,))
    if picture.quarter_turns:
        frame = library.rot90(frame, picture.quarter_turns, (1, 2))
    return frame


def resize(frame: Any, size: tuple[int, int]) -> Any:
    """Resize a `[C, H, W]` array or tensor as torchvision does: bilinear, antialiased.

    Depth takes the nearest sample, since a blend of two surfaces is a point on neither.
    """
    if tuple(frame.shape[1:]) == size:
        return frame
    if isinstance(frame, torch.Tensor):
        smooth = interpolate(frame[None].float(), size, mode="bilinear", antialias=True)
        return smooth[0].round_().to(torch.uint8)
    if frame.dtype != np.uint8:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(frame.shape[1:], size, strict=True)
        )
        return frame[:, rows[:, None], columns]
    packed = np.require(frame.transpose(1, 2, 0), requirements=["C", "W"])
    batch = torch.from_numpy(packed[None]).permute(0, 3, 1, 2)
    return interpolate(batch, size, mode="bilinear", antialias=True).numpy()[0]
