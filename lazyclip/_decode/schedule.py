"""Cuts a plan into tasks, and hands them to threads as their bytes arrive."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from lazyclip._decode.fetch import Fetch
from lazyclip._decode.plan import MAX_READ_BYTES, DecodePlan, Table
from lazyclip._runtime.threads import submit_remote
from lazyclip._sources.frame_source import Video

# The most that one batch holds fetched, or asked for, and not yet decoded.
AHEAD_BYTES = 256 << 20
# The native loop finishes a read before Python sees Ctrl-C, so longer ones go run by run.
_MOST_SHARED_PACKETS = 256


class SharedReads(NamedTuple):
    """Reads from files of one coding, which native loops make and divide among themselves."""

    video: int
    reads: Table
    taken: np.ndarray


class FetchedRun(NamedTuple):
    video: int
    fetch: Fetch
    run: int


class Schedule:
    """Threads iterate over it. Unless it is `in_order`, it makes all its requests at once."""

    def __init__(
        self,
        plan: DecodePlan,
        videos: list[Video],
        native: Sequence[bool],
        threads: int,
        in_order: bool,
    ) -> None:
        self._ready: SimpleQueue[SharedReads | FetchedRun | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._unrequested: deque[Fetch] = deque()
        self._runs_ahead: dict[Fetch, int] = {}
        self._bytes_ahead = 0
        self.stopped = False

        codings: dict[Hashable, int] = {}
        coding = np.array(
            [
                codings.setdefault((video.index.codec, video.index.picture), len(codings))
                if by_native
                and video.source.path
                and video.index.contiguous
                and video.index.reusable
                else -1
                for video, by_native in zip(videos, native, strict=True)
            ]
        )
        reads, runs = plan.reads, plan.runs
        first, last = reads["first_run"], reads["stop_run"] - 1
        cost = runs["stop_packet"][last] - runs["first_packet"][first]
        most = min(_MOST_SHARED_PACKETS, len(plan.packets) // (2 * threads - 1))
        too_long = (cost > most) & (last > first) | (reads["length"] > 2 * MAX_READ_BYTES)
        # Longest first, so that no thread is left alone with a long read at the end.
        order = np.arange(len(reads)) if in_order else np.argsort(-cost, kind="stable")
        coding = np.where(too_long, -1, coding[reads["video"]])[order]

        self.size = 0
        for read in order[coding < 0].tolist():
            fetch = Fetch(videos, plan, read)
            self.size += len(fetch.runs)
            if fetch.video.source.remote and not in_order:
                self._unrequested.append(fetch)
            else:
                self._offer(fetch)
        for number in codings.values():
            shared = reads[order[coding == number]]
            if len(shared):
                task = SharedReads(int(shared["video"][0]), shared, np.zeros(1, np.int64))
                for _ in range(min(threads, len(shared))):
                    self._ready.put(task)
                    self.size += 1
        self._untaken = self.size

    def _offer(self, fetch: Fetch) -> None:
        for run in fetch.runs:
            self._ready.put(FetchedRun(fetch.number, fetch, run))

    def _download(self, fetch: Fetch) -> None:
        if not (self.stopped or fetch.in_pieces):
            with suppress(Exception):  # The fetch raises it again, in the thread that decodes.
                fetch.load()
        self._offer(fetch)

    def _request_more(self) -> None:
        while self._unrequested and not self.stopped:
            fetch = self._unrequested[0]
            if self._runs_ahead and self._bytes_ahead + fetch.length > AHEAD_BYTES:
                return
            self._runs_ahead[self._unrequested.popleft()] = len(fetch.runs)
            self._bytes_ahead += fetch.length
            submit_remote(partial(self._download, fetch))

    def start(self) -> None:
        """Wait for a first task here: the decoding threads serve other batches too."""
        self._request_more()
        if self._ready.empty():
            self._ready.put(self._ready.get())

    def stop(self) -> None:
        """Abandon what has not started, and wake the threads that wait."""
        self.stopped = True
        self._ready.put(None)

    def __iter__(self) -> Iterator[SharedReads | FetchedRun]:
        task = None
        while True:
            with self._lock:
                if isinstance(task, FetchedRun) and task.fetch in self._runs_ahead:
                    self._runs_ahead[task.fetch] -= 1
                    if not self._runs_ahead[task.fetch]:
                        del self._runs_ahead[task.fetch]
                        self._bytes_ahead -= task.fetch.length
                        self._request_more()
                self._untaken -= 1
                if self._untaken < 0:
                    return
            task = self._ready.get()
            if task is None or self.stopped:
                return self.stop()
            yield task
