"""Decodes a stretch of one video frame by frame, on the calling thread, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyclip.video import decoders
from lazyclip.video.fetch import Fetch
from lazyclip.video.footage import Video
from lazyclip.video.plan import plan
from lazyclip.video.runs import decode_run


def play(video: Video, start: int, stop: int, *, interleaved: bool = False) -> Iterator[Any]:
    """Yield the planes of frames `start` to `stop - 1`, not yet rotated or resized."""
    for read in plan(video.index, np.arange(start, stop)):
        fetch = Fetch(video, read)
        for run in read.runs:
            with decoders.borrow(video.index, "pyav") as decoder:
                frames = decode_run(video, run, fetch, decoder, vet=False, interleaved=interleaved)
                yield from (planes for _, planes in frames)
