"""One pool of decoding threads per process, and what keeps it safe across `fork`."""

from __future__ import annotations

import functools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch.utils.data

T = TypeVar("T")
R = TypeVar("R")

_FORK_WAIT_SECONDS = 10.0


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in each forked child, where other threads' locks stay held for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


@functools.cache
def _cpu_quota() -> float:
    """The cores that a container's cgroup (v2, then v1) grants."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return math.inf


def default_threads() -> int:
    """This process's share of the cores, among DataLoader workers and torchrun ranks."""
    machine = os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    # Ranks that are already pinned to their own cores must not be divided again.
    rank_share = min(machine, _cpu_quota()) // max(1, int(ranks) if ranks.isdigit() else 1)
    worker = torch.utils.data.get_worker_info()
    return max(1, int(min(cores, rank_share)) // (worker.num_workers if worker else 1))


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.executor: ThreadPoolExecutor | None = None
        self.size = 0
        self.busy: set[int] = set()
        self.forking: set[int] = set()
        self.pool_threads: set[int] = set()


_state = _State()


@contextmanager
def no_fork() -> Iterator[None]:
    """Hold off `fork`: a child would inherit the locks inside FFmpeg and torch, held."""
    state, me = _state, threading.get_ident()
    if me in state.busy:
        yield
        return
    try:
        state.busy.add(me)
        while state.forking:
            state.busy.discard(me)
            time.sleep(0.001)
            state.busy.add(me)
        yield
    finally:
        state.busy.discard(me)


def _before_fork() -> None:
    me = threading.get_ident()
    _state.forking.add(me)
    deadline = time.monotonic() + _FORK_WAIT_SECONDS
    while _state.busy - {me} and time.monotonic() < deadline:
        time.sleep(0.001)


def _start_afresh() -> None:
    global _state
    _state = _State()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _state.forking.discard(threading.get_ident()),
        after_in_child=_start_afresh,
    )


def _executor(size: int) -> ThreadPoolExecutor:
    with _state.lock:
        if _state.executor is None or _state.size < size:
            # The smaller pool's threads end once its last caller lets go of it.
            _state.pool_threads = threads = set[int]()
            _state.executor = ThreadPoolExecutor(
                size, "lazyclip", initializer=lambda: threads.add(threading.get_ident())
            )
            _state.size = size
        return _state.executor


def run_all(work: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> list[R]:
    """Map `work` over `items`, in order of start, on at most `threads` threads.

    Concurrent callers queue on the same pool, so prefetch does not multiply the threads.
    An error or Ctrl-C abandons the items that have not started.
    """
    threads = threads or default_threads()
    todo = deque(enumerate(items))
    done: dict[int, R] = {}

    def drain() -> None:
        try:
            while True:
                try:
                    position, item = todo.popleft()
                except IndexError:
                    return
                done[position] = work(item)
        finally:
            todo.clear()

    if threads == 1 or len(items) <= 1 or threading.get_ident() in _state.pool_threads:
        drain()
    else:
        try:
            executor = _executor(threads)
            for future in [executor.submit(drain) for _ in range(min(threads, len(items)))]:
                future.result()
        finally:
            todo.clear()
    return [done[position] for position in range(len(items))]
