"""Checks on the numbers that users pass as options."""

from __future__ import annotations

import math
from typing import Any

from lazyclip.errors import UsageError


def whole_number(name: str, value: Any, lowest: float = 1, highest: float = math.inf) -> int:
    """`value` as an int. A float such as `2 * 30.0` passes, and so does an array's scalar."""
    try:
        number = int(value)
        single = not isinstance(value, bool) and not getattr(value, "ndim", 0)
        if single and number == value and lowest <= number <= highest:
            if abs(number) < 2**63:
                return number
            highest = 2**63 - 1
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    bounds = f" of at least {lowest}" if lowest > -math.inf else ""
    bounds = f" from {lowest} to {highest}" if highest < math.inf else bounds
    raise UsageError(f"{name} must be a whole number{bounds}, got {value!r:.80}.")
