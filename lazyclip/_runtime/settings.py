"""Options for remote reads. They live in the environment, so that workers inherit them."""

from __future__ import annotations

import math
import os

from lazyclip.errors import UsageError


def _number(variable: str, default: float, lowest: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not lowest <= value < math.inf:
        raise UsageError(f"{variable} is {text!r}. Set it to a number, at least {lowest}.")
    return value


def concurrency() -> int:
    return int(_number("LAZYCLIP_REMOTE_CONCURRENCY", 64, 1))


def attempts() -> int:
    return int(_number("LAZYCLIP_REMOTE_ATTEMPTS", 8, 1))


def timeout_seconds() -> float:
    return _number("LAZYCLIP_REMOTE_TIMEOUT", 15, 0.01)


def range_cache_bytes() -> int:
    return int(_number("LAZYCLIP_RANGE_CACHE_BYTES", 0, 0))
