"""Lends decoders to threads, and keeps idle ones for reuse."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from lazyclip._runtime.process import per_process
from lazyclip._runtime.threads import default_threads
from lazyclip.errors import UsageError

D = TypeVar("D")

_idle = per_process(list[tuple[Hashable, Any]])  # Least recently used first.
_lock = per_process(threading.Lock)
_capacity = per_process(lambda: [max(8, 4 * default_threads())], inherited=True)


def _trim(count: int) -> None:
    with _lock():
        closing = _idle()[: max(0, len(_idle()) - count)]
        del _idle()[: len(closing)]


def set_video_decoder_cache_size(maxsize: int) -> None:
    """Keep at most `maxsize` idle decoders in this process.

    The default is four per core, and at least 8. Files with the same encoding share decoders,
    and a decoder holds no file open, so this need not grow with the number of files.
    """
    if maxsize < 0:
        raise UsageError(f"maxsize must be 0 or more, got {maxsize}.")
    _capacity()[0] = int(maxsize)
    _trim(int(maxsize))


def close_idle() -> None:
    _trim(0)


def _take(kind: Hashable) -> Any:
    with _lock():
        for position in range(len(_idle()) - 1, -1, -1):
            if _idle()[position][0] == kind:
                return _idle().pop(position)[1]
    return None


@contextmanager
def borrow(make: Callable[..., D], *arguments: Hashable, reusable: bool = True) -> Iterator[D]:
    """A `make(*arguments)` for the caller alone. It is not reused after an exception."""
    kind = (make, *arguments)
    decoder = (_take(kind) if reusable else None) or make(*arguments)
    yield decoder
    if reusable:
        with _lock():
            _idle().append((kind, decoder))
        _trim(_capacity()[0])
