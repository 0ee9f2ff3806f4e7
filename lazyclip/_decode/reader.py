"""Decodes batches of addressed frames: each distinct frame once, runs in parallel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._codec import delta, torchcodec
from lazyclip._decode import cuda, driver, native
from lazyclip._decode.output import Batches, CudaBatches
from lazyclip._decode.plan import Wanted
from lazyclip._index.index import Ints
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.settings import MAX_DECODE_BYTES, MAX_FRAME_PIXELS
from lazyclip._runtime.threads import default_threads
from lazyclip._sources.address import Address
from lazyclip._sources.frame_source import FrameSource, Video
from lazyclip._sources.kinds import open_all
from lazyclip.errors import UsageError

BACKENDS = ("auto", "pyav", "torchcodec")

# What a cached frame costs beside its samples: its key, its array and its place in the cache.
_CACHE_OVERHEAD = 400


class Request(NamedTuple):
    """Row i of the batch is frame `frames[i]` of `videos[which[i]]`."""

    videos: Sequence[Address | FrameSource]
    which: Ints
    frames: Ints
    dtype: torch.dtype | None = None
    any_strides: bool = False  # The channels may come last in memory, if they are stored so.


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


class Reader:
    """Holds the options and the frame cache. Safe to share between threads, and to pickle."""

    def __init__(
        self,
        *,
        size: Sequence[int] | None = None,
        backend: str = "auto",
        num_threads: int | None = None,
        cache_bytes: int | float | None = 0,
    ) -> None:
        if backend not in BACKENDS:
            raise UsageError(f"Unknown backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
        if backend == "torchcodec":
            torchcodec.library()
        self.size: tuple[int, int] | None = None
        if size is not None:
            if not isinstance(size, Sequence) or len(size) != 2:
                raise UsageError(f"size must be (height, width), got {size!r}.")
            self.size = (whole_number("size", size[0]), whole_number("size", size[1]))
            MAX_FRAME_PIXELS.check(self.size[0] * self.size[1], f"size={self.size}")
        self.backend = backend
        self.num_threads = None if num_threads is None else whole_number("num_threads", num_threads)
        capacity = whole_number("cache_bytes", int(cache_bytes or 0), lowest=0)
        self._cache: Lru[Any] | None = Lru(capacity) if capacity else None
        self._gpu = cuda.CallersGpu()

    def read(self, requests: Sequence[Request], device: Any = None) -> list[torch.Tensor]:
        """Return one `[rows, C, H, W]` tensor per request."""
        if not requests:
            return []
        device = torch.device("cpu" if device is None else device)
        if device.type == "cuda":
            batches: Batches = CudaBatches(self._gpu.resolve(device), self.size)
        else:
            batches = Batches(device, self.size)
        videos, wanted = gather(requests, self.num_threads)
        dtypes = self._allocate(requests, videos, wanted, batches)
        if self._cache is not None:
            wanted, missing = _serve_cached(self._cache, videos, wanted, batches)
        threads = self.num_threads or default_threads()
        driver.decode(videos, wanted, functools.partial(self._loop, batches), batches, threads)
        if self._cache is not None:
            with batches.working():
                for key, place in missing.items():
                    frame = batches.copy(*place)
                    self._cache.put(key, frame, frame.nbytes + _CACHE_OVERHEAD)
        return batches.finish(dtypes, threads)

    def _loop(self, batches: Batches, video: Video) -> str:
        device, picture = batches.device, video.index.picture
        if device.type == "cuda" and self.backend != "pyav" and cuda.nvdec_takes(video, device):
            return driver.NVDEC
        ours = video.index.codec.name == delta.NAME
        # torchcodec can't expose float samples.
        if self.backend == "torchcodec" and picture.dtype != "float32" and not ours:
            return driver.TORCHCODEC
        return driver.NATIVE if native.takes(video, batches.size_of(picture)) else driver.PYAV

    def _allocate(
        self, requests: Sequence[Request], videos: list[Video], wanted: Wanted, batches: Batches
    ) -> list[torch.dtype]:
        """Add a batch for each request. Returns the dtypes that they are wanted in."""
        types = []
        for video in videos:
            picture = video.index.picture
            dtype = picture.dtype if video.values is None else video.values.dtype.name
            types.append(((picture.channels, *batches.size_of(picture)), getattr(torch, dtype)))
        layouts, dtypes, nbytes = [], [], 0
        for batch, request in enumerate(requests):
            used = np.bincount(wanted.video[wanted.batch == batch]).nonzero()[0].tolist()
            found = {types[number]: videos[number] for number in used}
            if len(found) > 1:
                raise _mixed({frame_type: video.name for frame_type, video in found.items()})
            shape, own = next(iter(found), ((3, *(self.size or (0, 0))), torch.uint8))
            stored = {videos[number].index.codec.pixel_format for number in used}
            packed = request.any_strides and stored == {delta.PACKED}
            layouts.append(((len(request.frames), *shape), own, packed))
            dtypes.append(request.dtype or own)
            nbytes += len(request.frames) * math.prod(shape) * dtypes[-1].itemsize
        subject = f"Decoding {videos[0].name if videos else 'nothing'}"
        MAX_DECODE_BYTES.check(nbytes, subject, "Decode fewer frames at a time, or pass size=. ")
        for layout in layouts:
            batches.add(*layout)
        return dtypes


def _serve_cached(
    cache: Lru[Any], videos: list[Video], wanted: Wanted, batches: Batches
) -> tuple[Wanted, dict[Any, tuple[int, int]]]:
    """Write the frames that are cached. Returns the rest, and where to find each by its key."""
    versions = [(video.token, video.version(), batches.device) for video in videos]
    missing, left = {}, np.zeros(len(wanted.frame), bool)
    with batches.working():
        for at, (video, frame, batch, row) in enumerate(np.transpose(wanted).tolist()):
            if (cached := cache.get(key := (versions[video], frame))) is None:
                missing[key], left[at] = (batch, row), True
            else:
                batches.write(cached, [(batch, row)])
    return wanted.where(left), missing


def _mixed(found: dict[tuple[tuple[int, int, int], torch.dtype], str]) -> UsageError:
    ((shape, dtype), name), ((other_shape, other_dtype), other_name), *_ = found.items()
    if (shape[0], dtype) != (other_shape[0], other_dtype):
        return UsageError(
            f"One batch mixes {shape[0]}-channel {dtype} frames from {name} with "
            f"{other_shape[0]}-channel {other_dtype} frames from {other_name}. "
            "Keep them under separate keys."
        )
    return UsageError(
        f"One batch mixes frame sizes: {name} is {shape[1]}x{shape[2]} and {other_name} is "
        f"{other_shape[1]}x{other_shape[2]} (height x width). Pass size=(height, width) to "
        "resize frames as they are decoded."
    )
