"""Decodes batches of addressed frames: each distinct frame once, runs in parallel."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazyclip._codec import delta, torchcodec
from lazyclip._decode import cuda, driver, frame_store, native, recorded
from lazyclip._decode.frame_cache import CacheInfo, FrameCache, make_cache
from lazyclip._decode.frame_store import DecodeJob, FrameStore
from lazyclip._decode.output import Batches, CudaBatches
from lazyclip._decode.plan import Wanted
from lazyclip._decode.request import FrameFormat, Request, gather
from lazyclip._index.index import Ints
from lazyclip._io.paths import PathLike
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.settings import MAX_DECODE_BYTES, MAX_FRAME_PIXELS
from lazyclip._runtime.threads import default_threads
from lazyclip._sources.frame_source import Video
from lazyclip.errors import UsageError

BACKENDS = ("auto", "pyav", "torchcodec")

_NO_STORE = FrameStore()


def checked_size(size: Sequence[int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, Sequence) or len(size) != 2:
        raise UsageError(f"size must be (height, width), got {size!r}.")
    height, width = whole_number("size", size[0]), whole_number("size", size[1])
    MAX_FRAME_PIXELS.check(height * width, f"size={(height, width)}")
    return height, width


class Reader:
    """Holds the options and the frame cache. Safe to share between threads, and to pickle."""

    cache: FrameCache | None = None

    def __init__(
        self,
        *,
        size: Sequence[int] | None = None,
        backend: str = "auto",
        num_threads: int | None = None,
        cache_bytes: int | float | None = 0,
        cache_dir: PathLike | None = None,
    ) -> None:
        if backend not in BACKENDS:
            raise UsageError(f"Unknown backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
        if backend == "torchcodec":
            torchcodec.library()
        self.size, self.backend = checked_size(size), backend
        self.num_threads = None if num_threads is None else whole_number("num_threads", num_threads)
        self.cache = make_cache(cache_bytes, cache_dir)
        self._gpu = cuda.CallersGpu()

    def resized(self, size: tuple[int, int] | None) -> Reader:
        """A reader for another size, which shares this one's cache."""
        twin = copy.copy(self)
        twin.size = size
        return twin

    def cache_info(self) -> CacheInfo:
        return self.cache.info() if self.cache else CacheInfo()

    def read(self, requests: Sequence[Request], device: Any = None) -> list[torch.Tensor]:
        """Return one `[rows, C, H, W]` tensor per request."""
        if not requests:
            return []
        lent = frame_store.lent()
        store = lent or self.cache or _NO_STORE
        store.expect(self, requests)
        if store is _NO_STORE and self.size is None:
            batches, threads = self._batches_on(device), self.num_threads or default_threads()
            direct = recorded.read(requests, batches, threads)
            if direct is not None:
                return batches.finish(direct, threads)
        batches = self._batches_on(device)
        videos, wanted = gather(requests, self.num_threads)
        dtypes = self._allocate(requests, videos, wanted, batches)
        self._complete(DecodeJob(self, requests, videos, wanted, batches), store)
        # The pool keeps the decoding threads busy with blocks, which a cast would wait behind.
        return batches.finish(dtypes, 1 if lent else self.num_threads or default_threads())

    def _complete(self, job: DecodeJob, store: FrameStore) -> None:
        missing = store.fill(job)
        if len(missing.frame):
            loop = functools.partial(self.loop_for, job.batches)
            threads = self.num_threads or default_threads()
            driver.decode(job.videos, missing, loop, job.batches, threads)
            store.put(job._replace(wanted=missing))

    def _batches_on(self, device: Any) -> Batches:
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

    def read_into(
        self,
        request: Request,
        form: FrameFormat,
        out: np.ndarray,
        rows: Ints,
        cache: FrameCache | None,
    ) -> None:
        """Decode on the CPU, uncast, into `rows` of a contiguous array of frames."""
        batches = self._batches_on("cpu")
        batches.arrays, batches.packed = [out], [form.packed]
        videos, wanted = gather([request], self.num_threads)
        for video in videos:
            found = self._format(video)
            if found[:2] != form[:2]:
                raise _mixed({found: video.name, form: "its other frames"})
        wanted = wanted._replace(row=rows[wanted.row])
        self._complete(DecodeJob(self, [request], videos, wanted, batches), cache or _NO_STORE)

    def loop_for(self, batches: Batches, video: Video) -> str:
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
