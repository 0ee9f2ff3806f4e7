"""Checks on the arguments of rules and loaders."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._reference.rows import integers
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip.errors import FrameIndexError, UsageError


def count(name: str, value: Any) -> int:
    """A length of something that is about to be allocated."""
    number = whole_number(name, value)
    MAX_FRAMES.check(number, name)
    return number


def rate(name: str, value: Any) -> float:
    try:
        if 0 < value < math.inf:
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UsageError(f"{name} must be a number of frames per second above 0, got {value!r:.80}.")


def one_of(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r:.80}.")


def returned_indices(returned: Any, callback: str, length: int, name: str) -> Ints:
    """What a user's rule returned, once it is known to name frames of the video."""
    subject = f"What {callback} returned for {name}"
    try:
        flat = returned if hasattr(returned, "shape") else np.array(list(returned))
    except (TypeError, ValueError):
        flat = None
    if flat is None or flat.ndim != 1:
        raise UsageError(f"{subject} must be a flat list of indices, got {returned!r:.80}.")
    if not len(flat):
        raise UsageError(f"{subject} is empty. Choose at least one of its {length} frames.")
    indices = integers(flat, subject)
    outside = indices[(indices < 0) | (indices >= length)]
    if len(outside):
        raise FrameIndexError(
            f"{callback} chose frame {outside[0]}, which is out of range: {name} has {length} "
            f"frames. Return indices from 0 to {length - 1}."
        )
    return indices
