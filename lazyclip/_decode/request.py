"""What callers ask of a reader, and the videos and frames that this comes to."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from lazyclip._decode.plan import Wanted
from lazyclip._index.index import Ints
from lazyclip._sources.address import Address
from lazyclip._sources.frame_source import FrameSource, Video
from lazyclip._sources.kinds import open_all


class Request(NamedTuple):
    """Row i of the batch is frame `frames[i]` of `videos[which[i]]`."""

    videos: Sequence[Address | FrameSource]
    which: Ints
    frames: Ints
    dtype: torch.dtype | None = None
    any_strides: bool = False  # The channels may come last in memory, if they are stored so.
    # If it is for only some of a key's references, a mask of those. The reader has no use for it.
    among: np.ndarray | None = None


class FrameFormat(NamedTuple):
    """Of decoded frames, before any cast."""

    shape: tuple[int, int, int]
    dtype: torch.dtype
    packed: bool = False  # Whether the channels come last in memory.


def gather(requests: Sequence[Request], threads: int | None = None) -> tuple[list[Video], Wanted]:
    """Open what the requests name, and sort all their rows by video and frame."""
    sources: dict[FrameSource, int] = {}
    opened = open_all([video for request in requests for video in request.videos], threads)
    numbers = np.array([sources.setdefault(source, len(sources)) for source in opened], np.int64)
    firsts = accumulate((len(request.videos) for request in requests), initial=0)
    source = np.concatenate(
        [numbers[at + r.which] for r, at in zip(requests, firsts, strict=False)]
    )
    frames = np.concatenate([request.frames for request in requests], dtype=np.int64)
    order = np.lexsort((frames, source))
    frames, bounds = frames[order], source[order].searchsorted(np.arange(len(sources) + 1))
    parts: list[tuple[Video, Ints]] = []
    for each, (first, stop) in zip(sources, pairwise(bounds.tolist()), strict=True):
        mine: Ints = frames[first:stop]
        if not len(mine):
            continue
        if mine[0] < 0 or mine[-1] >= each.length():
            mine = each.resolve(mine)
            again = mine.argsort()
            mine, order[first:stop] = mine[again], order[first:stop][again]
        parts += each.split(mine)
    counts = np.array([len(request.frames) for request in requests])
    batch = np.arange(len(requests)).repeat(counts)[order]
    return [video for video, _ in parts], Wanted(
        np.arange(len(parts)).repeat([len(mine) for _, mine in parts]),
        np.concatenate([frames[:0], *(mine for _, mine in parts)]),
        batch,
        order - (counts.cumsum() - counts)[batch],
    )
