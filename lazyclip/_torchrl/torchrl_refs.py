"""Reads TorchRL's own `VideoClipRef`, so that buffers filled with it keep working."""

from __future__ import annotations

from typing import Any

from torchrl.data import VideoClipRef as TorchRLRef

from lazyclip._reference import build as _build
from lazyclip._reference import rows as _rows
from lazyclip.errors import UsageError
from lazyclip.ref import from_fields


def _per_row(value: Any, count: int) -> list[Any]:
    """A non-tensor field is one value, or after stacking, nested lists with one per row."""
    values = [value]
    while values and isinstance(values[0], list):
        values = [item for nested in values for item in nested]
    if len(values) not in (1, count):
        raise UsageError(
            "A TorchRL reference has lost track of its sources. Build it with lazyclip's "
            "VideoClipRef, which keeps them in every storage."
        )
    return values * count if len(values) == 1 else values


def convert(ref: Any) -> Any:
    """One of TorchRL's references as ours. Anything else is returned as it is."""
    if not isinstance(ref, TorchRLRef):
        return ref
    frames = _rows.integers(ref.frame_index, "frame_index")
    count = frames.size
    if not count:
        return from_fields(_rows.build([], frames, frames))
    streams = zip(_per_row(ref.source, count), _per_row(ref.stream, count), strict=True)
    places, which = _rows.numbered(list(streams))
    files = [_build.find([path], stream, scan=False)[0] for path, stream in places]
    device, dtype = (_per_row(value, count)[0] for value in (ref.out_device, ref.out_dtype))
    defaults = _build.defaults_of(False, device, dtype)
    return from_fields(_build.chosen_frames(files, which.reshape(frames.shape), frames, defaults))
