"""The whole numbers in a dataset's metadata, which some writers store as floats or text. Pure."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lazyclip._index.index import Ints


def whole(value: Any) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if number < 0 or not number.is_integer():
        raise ValueError(f"expected a whole number of 0 or more, found {value!r}")
    return int(number)


def whole_numbers(values: np.ndarray) -> Ints:
    if values.dtype.kind in "iu" and (values >= 0).all():
        return values.astype(np.int64, copy=False)
    return np.array([whole(value) for value in values.tolist()], np.int64)
