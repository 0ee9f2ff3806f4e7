"""Recycles the memory of batches that callers have let go of.

The kernel zeroes and maps fresh memory on first touch, which can cost half as much as decoding
into it.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from lazyclip._runtime.process import per_process

# Below this, the allocator recycles by itself. Above, holding on would be too costly.
_SMALLEST, _LARGEST = 1 << 20, 256 << 20

_spare = per_process(lambda: deque[np.ndarray](maxlen=4))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`. Hold this very array, as `torch.from_numpy` does, while views are in use."""
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(shape, dtype)
    block = _take(size)
    array = block.view(dtype).reshape(shape)
    weakref.finalize(array, _spare().append, block).atexit = False
    return array


def _take(size: int) -> np.ndarray:
    others = []
    with suppress(IndexError):
        while True:
            others.append(_spare().pop())
            if others[-1].nbytes == size:
                _spare().extend(others[:-1])
                return others[-1]
    # No spare fits, so free them before growing. NumPy asks for huge pages.
    others.clear()
    return np.empty(size, np.uint8)


def release() -> None:
    _spare().clear()
