"""Keeps torch's threads asleep while rows are looked up.

torch splits even a small lookup among its OpenMP threads, which then spin for some milliseconds on
the cores that are decoding. `torch.set_num_threads` won't do: it acts on the whole process, and
rebuilds thread pools and caches. OpenMP's own setting is for the calling thread alone.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@functools.cache
def _set_threads() -> Callable[[int], object]:
    # A handle on torch's module reaches the OpenMP that it loaded, if any.
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)


@contextmanager
def serial_torch() -> Iterator[Callable[[], object]]:
    """Yields a function that gives torch its threads back early."""
    restore = functools.partial(_set_threads(), torch.get_num_threads())
    try:
        _set_threads()(1)
        yield restore
    finally:
        restore()
