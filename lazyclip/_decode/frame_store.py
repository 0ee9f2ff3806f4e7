"""Where a reader looks for decoded frames before it decodes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from lazyclip._decode.output import Batches
from lazyclip._decode.plan import Wanted
from lazyclip._decode.request import Request
from lazyclip._runtime.lru import Lru
from lazyclip._sources.frame_source import Video

# What a cached frame costs beside its samples: its key, its array and its place in the cache.
_CACHE_OVERHEAD = 400


class DecodeJob(NamedTuple):
    """Frames of some videos, and the rows of the batches that they go to."""

    reader: Any
    requests: Sequence[Request]
    videos: list[Video]
    wanted: Wanted
    batches: Batches


class FrameStore:
    """This one holds nothing."""

    def expect(self, reader: Any, requests: Sequence[Request]) -> None:
        """Hear of a read before anything is opened or allocated for it."""

    def fill(self, job: DecodeJob) -> Wanted:
        """Write the frames that are held, and return the rest."""
        return job.wanted

    def put(self, job: DecodeJob) -> None:
        """Keep these frames, which were just decoded, if there is room."""


class RecentFrames(FrameStore):
    def __init__(self, capacity: int) -> None:
        self._frames: Lru[Any] = Lru(capacity)

    def _places(self, job: DecodeJob) -> Iterator[tuple[Any, int, int]]:
        output = job.reader.size, job.batches.device
        versions = [(video.token, video.version(), output) for video in job.videos]
        for video, frame, batch, row in np.transpose(job.wanted).tolist():
            yield (versions[video], frame), batch, row

    def fill(self, job: DecodeJob) -> Wanted:
        missing = []
        with job.batches.working():
            for key, batch, row in self._places(job):
                frame = self._frames.get(key)
                missing.append(frame is None)
                if frame is not None:
                    job.batches.write(frame, [(batch, row)])
        return job.wanted.where(np.array(missing, bool))

    def put(self, job: DecodeJob) -> None:
        places = {key: (batch, row) for key, batch, row in self._places(job)}
        with job.batches.working():
            for key, place in places.items():
                frame = job.batches.copy(*place)
                self._frames.put(key, frame, frame.nbytes + _CACHE_OVERHEAD)


_lent: ContextVar[FrameStore | None] = ContextVar("lent_store", default=None)


def lent() -> FrameStore | None:
    return _lent.get()


@contextmanager
def lending(store: FrameStore) -> Iterator[None]:
    """On this thread, have every reader ask `store` in place of its own."""
    token = _lent.set(store)
    try:
        yield
    finally:
        _lent.reset(token)
