"""Where a reader looks for decoded frames before it decodes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from lazyclip._decode.output import Batches
from lazyclip._decode.plan import Wanted
from lazyclip._decode.request import Request
from lazyclip._sources.frame_source import Video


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
