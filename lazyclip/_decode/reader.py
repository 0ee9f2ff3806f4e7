"""Decodes batches of addressed frames: each distinct frame once, runs in parallel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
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
    # If it is for only some of a key's references, a mask of those. The reader has no use for it.
    among: np.ndarray | None = None


class FrameFormat(NamedTuple):
    """Of decoded frames, before any cast."""

    shape: tuple[int, int, int]
    dtype: torch.dtype
    packed: bool = False  # Whether the channels come last in memory.


StandIn = Callable[["Reader", Sequence[Request], Any], list[torch.Tensor]]

_stand_in: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


@contextmanager
def intercepted(stand_in: StandIn | None) -> Iterator[None]:
    """On this thread, have `stand_in(reader, requests, device)` answer every `Reader.read`."""
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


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
        if stand_in := _stand_in.get():
            return stand_in(self, requests, device)
        batches = self.batches_on(device)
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

    def batches_on(self, device: Any) -> Batches:
        device = torch.device("cpu" if device is None else device)
        if device.type == "cuda":
            return CudaBatches(self._gpu.resolve(device), self.size)
        return Batches(device, self.size)

    def formats(self, request: Request) -> list[FrameFormat]:
        """Of each row, without decoding it."""
        videos, wanted = gather([request], self.num_threads)
        formats = [
            self._format(video)._replace(packed=request.any_strides and _is_packed(video))
            for video in videos
        ]
        return [formats[number] for number in wanted.video[wanted.row.argsort()].tolist()]

    def _format(self, video: Video) -> FrameFormat:
        picture = video.index.picture
        dtype = picture.dtype if video.values is None else video.values.dtype.name
        size = self.size or (picture.height, picture.width)
        return FrameFormat((picture.channels, *size), getattr(torch, dtype))

    def read_into(self, request: Request, form: FrameFormat, out: np.ndarray, rows: Ints) -> None:
        """Decode on the CPU, uncast and uncached, into `rows` of a contiguous array of frames."""
        batches = self.batches_on("cpu")
        batches.arrays, batches.packed = [out], [form.packed]
        videos, wanted = gather([request], self.num_threads)
        for video in videos:
            if (found := self._format(video))[:2] != form[:2]:
                raise _mixed({found: video.name, form: "its other frames"})
        wanted = wanted._replace(row=rows[wanted.row])
        threads = self.num_threads or default_threads()
        driver.decode(videos, wanted, functools.partial(self._loop, batches), batches, threads)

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
        types = list(map(self._format, videos))
        layouts, dtypes, nbytes = [], [], 0
        for batch, request in enumerate(requests):
            used = np.bincount(wanted.video[wanted.batch == batch]).nonzero()[0].tolist()
            found = {types[number]: videos[number] for number in used}
            if len(found) > 1:
                raise _mixed({frame_type: video.name for frame_type, video in found.items()})
            shape, own, _ = next(iter(found), FrameFormat((3, *(self.size or (0, 0))), torch.uint8))
            packed = request.any_strides and {_is_packed(videos[n]) for n in used} == {True}
            layouts.append(((len(request.frames), *shape), own, packed))
            dtypes.append(request.dtype or own)
            nbytes += len(request.frames) * math.prod(shape) * dtypes[-1].itemsize
        subject = f"Decoding {videos[0].name if videos else 'nothing'}"
        MAX_DECODE_BYTES.check(nbytes, subject, "Decode fewer frames at a time, or pass size=. ")
        for layout in layouts:
            batches.add(*layout)
        return dtypes


def _is_packed(video: Video) -> bool:
    return video.index.codec.pixel_format == delta.PACKED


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


def _mixed(found: dict[FrameFormat, str]) -> UsageError:
    ((shape, dtype, _), name), ((other_shape, other_dtype, _), other_name), *_ = found.items()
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
