"""A dataset has one rate. Pure."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from lazyclip.errors import UsageError

# Rates that are measured from timestamps wander by about this much.
_TOLERANCE = 0.05


def common_rate(rates: Mapping[str, float], remedy: str) -> float | None:
    """Of episodes, by their names. None if there are none."""
    if not rates:
        return None
    ordered = sorted(rates, key=rates.__getitem__)
    slowest, fastest = ordered[0], ordered[-1]
    if not math.isclose(rates[slowest], rates[fastest], rel_tol=_TOLERANCE):
        raise UsageError(
            f"The episodes differ in rate, and a dataset has only one: {slowest} has "
            f"{rates[slowest]:.4g} steps per second, and {fastest} has {rates[fastest]:.4g}. "
            f"{remedy}"
        )
    return rates[ordered[len(ordered) // 2]]


def notes_on(fps: Any, own: float | None) -> list[str]:
    if own and isinstance(fps, numbers.Real) and not math.isclose(fps, own, rel_tol=_TOLERANCE):
        return [f"The steps were taken at {own:.4g} a second, but are saved at the fps of {fps}."]
    return []
