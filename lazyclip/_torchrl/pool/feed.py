"""Plays an order: decodes blocks into the pool ahead of their turn, and builds the batches."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from lazyclip._decode.frame_cache import FrameCache
from lazyclip._index.index import Ints
from lazyclip._io.progress import progress
from lazyclip._reference.rows import group_rows
from lazyclip._runtime import memory
from lazyclip._runtime.threads import default_threads
from lazyclip._torchrl.pool.blocks import AHEAD
from lazyclip._torchrl.pool.order import EpochOrder
from lazyclip._torchrl.pool.pool import FramePool
from lazyclip._torchrl.pool.steps import BufferSteps
from lazyclip.errors import UsageError

# While one load is planned, or waits for the network, others keep the decoding threads busy.
_MOST_LOADS_AT_ONCE = 4
# A load is not interrupted, so this bounds the wait for it when the loop is left early.
_LOAD_BYTES, _STOP_SECONDS = 128 << 20, 2.0

_QUIET = nullcontext(lambda amount: None)


class _Load(NamedTuple):
    """Some blocks that are decoded together."""

    first_batch: int
    steps: int
    frames: list[tuple[Ints, Ints]]  # For each type: the keys, and the last batch of each.


class _Background:
    """Threads that last as long as one pass. `_runtime.threads.Pool` says why they are daemons."""

    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[Any] = SimpleQueue()
        self._stopped = False
        self._threads: list[threading.Thread] = []
        self._count = count

    def submit(self, work: list[Callable[[], None]]) -> SimpleQueue[BaseException | None]:
        """Returns a queue that will get the error, or None."""
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._serve, name="lazyclip-pool", daemon=True)
            thread.start()
            self._threads.append(thread)
        outcome: SimpleQueue[BaseException | None] = SimpleQueue()
        self._tasks.put((work, outcome))
        return outcome

    def _serve(self) -> None:
        for work, outcome in iter(self._tasks.get, None):
            try:
                while work and not self._stopped:
                    work.pop()()
                outcome.put(None)
            except BaseException as error:
                outcome.put(error)

    def stop(self) -> None:
        self._stopped = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # The garbage collector runs anywhere.
                thread.join(_STOP_SECONDS)


def _loads(steps: BufferSteps, order: EpochOrder, start: int, pool_bytes: int) -> Iterator[_Load]:
    """The loads of the batches from `start` on, in the order in which they are needed."""
    left = slice(order.bounds[start], None)
    batch = np.arange(len(order.bounds) - 1, dtype=np.int32).repeat(np.diff(order.bounds))[left]
    _, firsts, block = np.unique(order.block[left], return_index=True, return_inverse=True)
    # Each load has a fixed cost, so a small pool keeps together the blocks that are due together.
    due = batch[firsts] if pool_bytes <= _LOAD_BYTES else firsts
    turn = np.sort(due).searchsorted(due)
    load = (turn // max(1, int(order.lanes * min(AHEAD, _LOAD_BYTES / pool_bytes))))[block]
    for _, mine in group_rows(load):
        mine = mine[::-1]  # So that the first step to need a frame is in its last batch.
        rows = steps.rows_of(order.rows[left][mine]).ravel()
        keys, step = steps.frames(rows)
        last, types = batch[mine][step // steps.slice_len], steps.keys.type_of(keys)
        frames = [(keys[types == kind], last[types == kind]) for kind in range(len(order.slots))]
        yield _Load(int(batch[mine[-1]]), len(rows), frames)


def _refuse_change(steps: BufferSteps) -> None:
    if steps.changed():
        raise UsageError(
            "The buffer's rows changed during an epoch, so PooledLoader can't yield each step "
            "once. Write to it between epochs, or call buffer.sample() on a buffer that is filling."
        )


def feed(
    steps: BufferSteps, order: EpochOrder, start: int, pool_bytes: int, cache: FrameCache | None
) -> Generator[Any, None, None]:
    """Yield the order's batches from number `start` on. `cache` overrides the transforms'."""
    pool = FramePool(steps.keys, order.slots)
    threads = max(held.kind.reader.num_threads or default_threads() for held in pool.slots)
    background = _Background(min(threads, _MOST_LOADS_AT_ONCE))
    stop = weakref.finalize(pool, background.stop)  # It also runs if the program ends first.
    loads = _loads(steps, order, start, pool_bytes)
    running: deque[tuple[_Load, SimpleQueue[BaseException | None]]] = deque()
    try:
        load = next(loads, None)
        for batch in range(start, len(order.bounds) - 1):
            _refuse_change(steps)
            while load:
                shares = list(zip(pool.slots, load.frames, strict=True))
                fits = all(len(keys) <= held.free(batch) for held, (keys, _) in shares)
                if not fits and load.first_batch > batch:
                    break
                work: list[Callable[[], None]] = []
                for held, (keys, last) in shares:
                    keys, slots = held.reserve(keys, last, batch, pool.loads_done + len(running))
                    if len(keys):
                        (reader, form), request = held.kind, steps.keys.request(keys)
                        arguments = request, form, held.frames, slots, cache or reader.cache
                        work.append(partial(reader.read_into, *arguments))
                running.append((load, background.submit(work)))
                load = next(loads, None)

            due = sum(each.steps for each, _ in running if each.first_batch <= batch)
            with progress("Filling the pool", due, "step") if batch == start else _QUIET as advance:
                while running and running[0][0].first_batch <= batch:
                    done, outcome = running.popleft()
                    error = outcome.get()
                    if error:
                        raise error
                    pool.loads_done += 1
                    advance(done.steps)
            result = [steps.batch(order.batch(batch), pool)]
            _refuse_change(steps)
            yield result.pop()
    finally:
        stop()
        for held in pool.slots:
            # A traceback that is kept would otherwise keep the frames.
            held.frames = held.frames[:0].copy()
        memory.release()
