"""Threads that wait on the network. Their number has nothing to do with the number of cores."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from lazyclip._io.paths import is_url
from lazyclip._runtime import settings
from lazyclip._runtime.threads import after_fork, run_all

T = TypeVar("T")
R = TypeVar("R")

_NAME = "lazyclip-network"

_pools: dict[int, ThreadPoolExecutor] = {}
after_fork(_pools.clear)


def submit(work: Callable[[T], R], item: T) -> Future[R]:
    size = settings.concurrency()
    pool = _pools.get(size) or _pools.setdefault(size, ThreadPoolExecutor(size, _NAME))
    return pool.submit(work, item)


def map_remote(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map `work` over `items`. An error or Ctrl-C abandons those that have not started."""
    if len(items) <= 1 or threading.current_thread().name.startswith(_NAME):
        return [work(item) for item in items]
    futures = [submit(work, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def map_files(
    work: Callable[[T], R], items: Sequence[T], threads: int | None = None, *, under: str = ""
) -> list[R]:
    """Map `work` over files: on the decoding threads, or for URLs on the network's.

    Items are paths or addresses. If they are something else, `under` is the folder of their files.
    """
    places = [under, *(getattr(item, "path", item) for item in items)]
    if any(isinstance(place, str) and is_url(place) for place in places):
        return map_remote(work, items)
    return run_all(work, items, threads)
