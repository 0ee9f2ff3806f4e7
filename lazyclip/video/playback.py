"""Decodes a stretch of one video frame by frame, on the calling thread, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyclip.errors import DamagedVideoError
from lazyclip.video import catalog, decoders
from lazyclip.video.fetch import Fetch
from lazyclip.video.footage import Video
from lazyclip.video.plan import plan
from lazyclip.video.remote import prefetch
from lazyclip.video.remote.mp4 import NotPlain
from lazyclip.video.runs import decode_run


def play(video: Video, start: int, stop: int, *, interleaved: bool = False) -> Iterator[Any]:
    """Yield the planes of frames `start` to `stop - 1`, not yet rotated or resized."""
    video = catalog.best_known(video)
    try:
        for planes in _frames(video, start, stop, interleaved):
            yield planes
            start += 1
    except (NotPlain, DamagedVideoError):
        if not video.source.remote or len(video.index.checksums):
            raise
        catalog.scan_in_full(video)
        yield from _frames(catalog.best_known(video), start, stop, interleaved)


def _frames(video: Video, start: int, stop: int, interleaved: bool) -> Iterator[Any]:
    for read in plan(video.index, np.arange(start, stop)):
        fetch = Fetch(video, read)
        if video.source.remote:
            prefetch.load(video, read, fetch)
        for run in read.runs:
            with decoders.borrow(video.index, "pyav") as decoder:
                frames = decode_run(video, run, fetch, decoder, vet=False, interleaved=interleaved)
                yield from (planes for _, planes in frames)
