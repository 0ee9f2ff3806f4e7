"""The pools of threads: one that decodes, and one that waits on the network."""

from __future__ import annotations

import errno
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import torch.utils.data

from lazyclip._runtime.process import per_process
from lazyclip._runtime.settings import REMOTE_CONCURRENCY

T = TypeVar("T")
R = TypeVar("R")

_NO_THREAD = (
    "The system refused a new thread. Raise the limit on processes or memory, or lower "
    "num_threads or LAZYCLIP_REMOTE_CONCURRENCY."
)

_granted = per_process(list[int])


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
    granted = _granted()
    if granted:
        return granted[-1]
    machine = os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    # Ranks that are already pinned to their own cores must not be divided again.
    rank_share = min(machine, _cpu_quota()) // max(1, int(ranks) if ranks.isdigit() else 1)
    worker = torch.utils.data.get_worker_info()
    return max(1, int(min(cores, rank_share)) // (worker.num_workers if worker else 1))


@contextmanager
def using_cores(count: int) -> Iterator[None]:
    """Make `count` the default, where a scheduler has set that many cores aside."""
    count = min(count, default_threads())
    _granted().append(count)
    try:
        yield
    finally:
        _granted().remove(count)


class Pool:
    """Daemon threads behind a queue.

    `concurrent.futures` won't do: Ctrl-C can leave its locks held, and the process can't exit
    while one of its threads waits on a server. `SimpleQueue` is in C, so it is never left midway.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def _serve(self) -> None:
        while True:
            self._tasks.get()()

    def submit(self, task: Callable[[], object], size: int) -> None:
        """Queue a task that raises nothing. The pool gains a thread if it has under `size`."""
        with self._lock:
            if len(self._threads) < size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    if isinstance(error.__context__, KeyboardInterrupt):
                        raise error.__context__ from None  # It upset a lock inside `start`.
                    raise OSError(errno.EAGAIN, _NO_THREAD) from None
                self._threads.append(thread)
        self._tasks.put(task)

    def map(self, work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
        """An error or Ctrl-C abandons the items that have not started."""
        if min(threads, len(items)) <= 1 or threading.current_thread().name == self._name:
            return [work(item) for item in items]
        todo = deque(enumerate(items))
        done: dict[int, R] = {}
        errors: dict[int, BaseException] = {}
        finished: SimpleQueue[None] = SimpleQueue()

        def drain() -> None:
            while not errors:
                try:
                    position, item = todo.popleft()
                except IndexError:
                    break
                try:
                    done[position] = work(item)
                except BaseException as error:
                    errors[position] = error
            finished.put(None)

        count = min(threads, len(items))
        try:
            for _ in range(count):
                self.submit(drain, threads)
            for _ in range(count):
                finished.get()
            if errors:
                raise errors[min(errors)]
        finally:
            todo.clear()
            errors.clear()
        return [done[position] for position in range(len(items))]


_decoding = per_process(lambda: Pool("lazyclip"))
_networks = per_process(dict[int, Pool])


def _network() -> tuple[Pool, int]:
    size = REMOTE_CONCURRENCY.value
    return _networks().get(size) or _networks().setdefault(size, Pool("lazyclip-network")), size


def run_all(work: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> list[R]:
    """Map `work` over `items`, in order of start, on at most `threads` decoding threads.

    Concurrent callers queue on the same pool, so prefetch does not multiply the threads.
    """
    return _decoding().map(work, items, threads or default_threads())


def map_remote(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map `work` over `items` on the network's threads, whose number does not follow the cores."""
    pool, size = _network()
    return pool.map(work, items, size)


def submit_remote(task: Callable[[], object]) -> None:
    pool, size = _network()
    pool.submit(task, size)
