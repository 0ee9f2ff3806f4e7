"""State that a process shares with its workers, forked or spawned.

It lives in files that have no name, so it needs no `/dev/shm`, and goes with its last process.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_COUNTERS = 4096


def for_workers(value: T) -> T | None:
    """For `__getstate__`: `value` if the pickle starts a worker, and None if it may be stored."""
    return value if get_spawning_popen() else None


class OpenFile:
    """Owns a descriptor. By default, that of a new file in memory."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _nameless_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is being spawned gets this very file. Any other copy gets a new one."""
        popen = get_spawning_popen()
        if popen is None:
            return OpenFile, ()
        # One descriptor can't be passed twice, as it would be by nested pickles.
        passed = os.dup(self.descriptor)
        weakref.finalize(popen, os.close, passed).atexit = False
        return _inherited, (reduction.DupFd(passed), os.fstat(passed))


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("lazyclip")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _inherited(passed: Any, identity: os.stat_result) -> OpenFile:
    # If the pickle went on to another process, the number means nothing there, or another file.
    with suppress(OSError):
        descriptor = passed.detach()
        if os.path.samestat(os.fstat(descriptor), identity):
            return OpenFile(os.dup(descriptor))
    return OpenFile()


class SharedCounts:
    """Rows of counters. Each process adds only to a row of its own."""

    def __init__(self, width: int, file: OpenFile | None = None) -> None:
        self._file, nbytes = file or OpenFile(), _COUNTERS * width * 8
        os.ftruncate(self._file.descriptor, nbytes)
        pages = mmap.mmap(self._file.descriptor, nbytes)
        self._rows = np.frombuffer(pages, np.int64).reshape(_COUNTERS, width)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCounts, (self._rows.shape[1], self._file)

    def add(self, row: int, *amounts: int) -> list[int]:
        self._rows[row % _COUNTERS] += amounts
        return self._rows[row % _COUNTERS].tolist()

    def totals(self) -> list[int]:
        return self._rows.sum(0).tolist()


class WorkerSeeds:
    """`DataLoader` workers start from copies of one generator, and would all draw alike."""

    def __init__(self) -> None:
        self._starts = SharedCounts(1)
        self._reseeded_in: int | None = None

    def reseed(self, generator: torch.Generator) -> None:
        """Give each worker, each time it is started, draws of its own that every run repeats."""
        worker = torch.utils.data.get_worker_info()
        if worker is None or self._reseeded_in == os.getpid():
            return
        self._reseeded_in = os.getpid()
        drawn = torch.randint(2**62, (), generator=generator, device=generator.device)
        entropy = [int(drawn), worker.id, *self._starts.add(worker.id, 1)]
        generator.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
