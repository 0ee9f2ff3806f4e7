"""Turns decoded frames into what a video model takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from lazyclip._runtime.imports import is_reference
from lazyclip.errors import UsageError
from lazyclip.sampling import _checks
from lazyclip.sampling._images import channels_first
from lazyclip.sampling.results import SampledVideo

_CHANNELS = (1, 3)


def to_model_input(
    clips: Any,
    *,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    layout: Literal["CTHW", "TCHW"] = "CTHW",
    dtype: torch.dtype = torch.float32,
    device: Any = None,
) -> torch.Tensor:
    """Return `(frames / 255 - mean) / std` as a contiguous `(N, C, T, H, W)` tensor.

    Args:
        clips: uint8 `[N, T, C, H, W]` or `[N, T, H, W, C]`, a `VideoClipRef` of shape `[N, T]`,
            or a `SampledVideo`. N stands for any number of batch dimensions, or none.
        mean: One value, or one per channel, on a scale of 0 to 1.
        std: Likewise.
        layout: "TCHW" puts time before the channels.
        dtype: A floating-point type.
        device: By default, that of `clips`. They move there as uint8.
    """
    _checks.one_of("layout", layout, "CTHW", "TCHW")
    if not getattr(dtype, "is_floating_point", False):
        raise UsageError(f"dtype must be a floating-point torch dtype, got {dtype!r}.")
    frames = _as_frames(clips, device)
    means, stds = (
        _per_channel(*named, frames.shape[-3]) for named in (("mean", mean), ("std", std))
    )
    if min(stds) <= 0:
        raise UsageError(f"std must be above 0, got {std}.")
    frames = frames.transpose(-4, -3) if layout == "CTHW" else frames
    # Half precision would lose levels on the way, so it is rounded to only once.
    working = torch.promote_types(dtype, torch.float32)
    result = frames.to(working, memory_format=torch.contiguous_format).div_(255)
    channels = result.unbind(-4 if layout == "CTHW" else -3)
    for channel, centre, spread in zip(channels, means, stds, strict=True):
        if (centre, spread) != (0, 1):
            channel.sub_(centre).div_(spread)
    return result.to(dtype)


def _as_frames(clips: Any, device: Any) -> torch.Tensor:
    """uint8 `[*batch, T, C, H, W]`."""
    if is_reference(clips):
        clips = clips.decode(device=device)
    elif isinstance(clips, SampledVideo):
        clips = clips.array
    if getattr(clips, "dtype", None) not in (torch.uint8, np.uint8):
        raise UsageError(
            f"Clips must be a uint8 array or tensor, got {getattr(clips, 'dtype', type(clips))}. "
            "The range of other types is unknown, so decode without dtype=."
        )
    first = clips.ndim >= 4 and channels_first(clips, _CHANNELS)
    if clips.ndim < 4 or not (first or clips.shape[-1] in _CHANNELS):
        raise UsageError(
            f"Clips must be [..., T, C, H, W] or [..., T, H, W, C] with 1 or 3 channels, got "
            f"{list(clips.shape)}."
        )
    if isinstance(clips, np.ndarray):
        clips = torch.from_numpy(np.require(clips, requirements=["C", "W"]))
    return (clips if first else clips.movedim(-1, -3)).to(device)


def _per_channel(name: str, given: Any, channels: int) -> list[float]:
    values = torch.as_tensor(given, dtype=torch.float64).flatten()
    if len(values) not in (1, channels) or not values.isfinite().all():
        raise UsageError(f"{name} needs one finite value, or {channels}; got {given}.")
    return values.expand(channels).tolist()
