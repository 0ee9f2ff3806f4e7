"""Requests all the reads of a batch at once, and hands out each run as its bytes arrive."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from lazyclip._decode.fetch import Fetch
from lazyclip._decode.plan import Read, Run
from lazyclip._index.inspection import Inspection
from lazyclip._index.mp4 import NeedsFullScan
from lazyclip._runtime.threads import run_all, submit_remote
from lazyclip._sources.frame_source import Video
from lazyclip.errors import DamagedVideoError, VideoChangedError

# Reading across a gap this small is quicker, and cheaper, than another request.
MERGE_GAP_BYTES = 64 << 10
# The most that one batch holds fetched, or asked for, and not yet decoded.
AHEAD_BYTES = 256 << 20

_inspections: weakref.WeakKeyDictionary[Video, Inspection] = weakref.WeakKeyDictionary()


def load(video: Video, read: Read, fetch: Fetch) -> None:
    """Make the read's request. Raises `NeedsFullScan` if its packets call for a full scan."""
    if video.index.verified:
        fetch.preload(read.last)
        return
    inspection = _inspections.get(video)
    if inspection is None:
        inspection = _inspections[video] = Inspection(video.index)
    last = inspection.through(read.last)
    packets = fetch.preload(last)
    if packets is None:
        raise NeedsFullScan
    if len(packets) <= last - read.first:
        raise VideoChangedError(
            f"{video.name} is shorter than when it was indexed. Restore the original file, "
            "or rebuild the references."
        )
    inspection.check(packets, [run.first for run in read.runs])


@dataclass(eq=False)
class Download:
    video: Video
    read: Read
    decode: Callable[[Run, Fetch], None]

    def __post_init__(self) -> None:
        self.fetch = Fetch(self.video, self.read)
        self.nbytes = self.fetch.nbytes
        self.runs_left = len(self.read.runs)
        self.unverified = not self.video.index.verified


class Prefetch:
    """Starts its requests when it is made."""

    def __init__(self, downloads: Sequence[Download]) -> None:
        self._waiting = deque(downloads)
        self._runs = sum(download.runs_left for download in downloads)
        self._arrived: SimpleQueue[tuple[Download, Run] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._ahead = 0
        self._stopped = False
        self._error: BaseException | None = None
        self._doubtful: set[Video] = set()
        self._request_more()

    def _request_more(self, freed: int = 0) -> None:
        with self._lock:
            self._ahead -= freed
            while self._waiting and not self._stopped:
                if self._ahead and self._ahead + self._waiting[0].nbytes > AHEAD_BYTES:
                    return
                download = self._waiting.popleft()
                self._ahead += download.nbytes
                submit_remote(partial(self._load, download))

    def _load(self, download: Download) -> None:
        try:
            if not self._stopped and download.video not in self._doubtful:
                load(download.video, download.read, download.fetch)
        except NeedsFullScan:
            self._doubtful.add(download.video)
        except BaseException as error:
            self.stop(error)
        for run in download.read.runs:
            self._arrived.put((download, run))

    def stop(self, error: BaseException | None = None) -> None:
        """Abandon what has not started, and wake the threads that wait."""
        self._error = self._error or error
        self._stopped = True
        self._arrived.put(None)

    def _decode_next(self, _: int) -> None:
        arrival = self._arrived.get()
        if arrival is None or self._stopped:
            self._arrived.put(None)
            return
        download, run = arrival
        try:
            if download.video not in self._doubtful:
                download.decode(run, download.fetch)
        except BaseException as error:
            if not (download.unverified and isinstance(error, DamagedVideoError)):
                self.stop()
                raise
            self._doubtful.add(download.video)
        with self._lock:
            download.runs_left -= 1
            finished = not download.runs_left
        if finished:
            self._request_more(download.nbytes)

    def decode_all(self, threads: int | None) -> set[Video]:
        """Returns the videos that were left undone, because they need a full scan."""
        # The decoding threads serve other batches too, so don't hold them for the first wait.
        self._arrived.put(self._arrived.get())
        run_all(self._decode_next, range(self._runs), threads)
        if self._error is not None:
            raise self._error
        return self._doubtful
