"""Decodes a stretch of one video frame by frame, on the calling thread, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyclip._codec import decoders
from lazyclip._decode import prefetch
from lazyclip._decode.fetch import Fetch
from lazyclip._decode.plan import plan
from lazyclip._decode.runs import decode_run
from lazyclip._index.mp4 import NeedsFullScan
from lazyclip._sources import catalog
from lazyclip._sources.frame_source import Video
from lazyclip.errors import DamagedVideoError


def play(video: Video, start: int, stop: int, *, interleaved: bool = False) -> Iterator[Any]:
    """Yield the planes of frames `start` to `stop - 1`, not yet rotated or resized."""
    video = catalog.best_known(video)
    try:
        for planes in _frames(video, start, stop, interleaved):
            yield planes
            start += 1
    except (NeedsFullScan, DamagedVideoError):
        if not video.source.remote or video.index.verified:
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
