"""Decodes batches of addressed frames: each distinct frame once, runs in parallel."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._codec import decoders, geometry
from lazyclip._decode import cuda
from lazyclip._decode.fetch import Fetch
from lazyclip._decode.output import HostOutput, Output, Target, batch_bytes
from lazyclip._decode.plan import Run, plan
from lazyclip._decode.prefetch import MERGE_GAP_BYTES, Download, Prefetch
from lazyclip._decode.runs import decode_run
from lazyclip._index.index import Ints
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.settings import (
    MAX_DECODE_BYTES,
    MAX_FRAME_PIXELS,
)
from lazyclip._runtime.threads import map_remote, run_all
from lazyclip._sources import catalog
from lazyclip._sources.address import Address
from lazyclip._sources.frame_source import FrameSource, Video
from lazyclip._sources.kinds import open_all
from lazyclip.errors import UsageError

# What a cached frame costs beside its samples: its key, its array and its place in the cache.
_CACHE_OVERHEAD = 400


class Request(NamedTuple):
    """Row i of the batch is frame `frames[i]` of `videos[which[i]]`."""

    videos: Sequence[Address | FrameSource]
    which: Ints
    frames: Ints
    dtype: torch.dtype | None = None


@dataclass(slots=True)
class _Part:
    """The distinct frames wanted from one video, and where each of them goes."""

    video: Video
    frames: Ints
    targets: list[list[Target]]
    version: Hashable = None
    on_gpu: bool = False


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
        decoders.check_backend(backend)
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

    def read(self, requests: Sequence[Request], device: Any = None) -> list[torch.Tensor]:
        """Return one `[rows, C, H, W]` tensor per request."""
        device = decoders.CPU if device is None else torch.device(device)
        output: Output
        if device.type == "cuda":
            device = cuda.resolve(device)
            output = cuda.CudaOutput(device)
        else:
            output = HostOutput(device)
        parts = self._gather(requests)
        self._allocate(requests, parts, output)
        for part in parts:
            if self._cache is not None:
                self._serve_cached(self._cache, part, output, device)
            if device.type == "cuda" and self.backend != "pyav":
                part.on_gpu = cuda.nvdec_takes(part.video, device)
        while doubtful := self._decode_all(parts, output, device):
            parts = [part for part in parts if part.video in doubtful]
            map_remote(catalog.scan_in_full, list(doubtful))
        return output.finish()

    def _decode_all(self, parts: list[_Part], output: Output, device: torch.device) -> set[Video]:
        """Returns the remote videos that are left to do, because they need a full scan first."""
        jobs: list[tuple[int, _Part, Run, Fetch]] = []
        downloads: list[Download] = []
        for part in parts:
            if part.video.source.remote:
                part.video = catalog.best_known(part.video)
                decode = functools.partial(self._decode, part, output=output, device=device)
                reads = plan(part.video.index, part.frames, MERGE_GAP_BYTES)
                downloads += [Download(part.video, read, decode) for read in reads]
                continue
            codec = part.video.index.codec
            for read in plan(part.video.index, part.frames):
                fetch = Fetch(part.video, read)
                cost = (read.last - read.first + 1) * codec.width * codec.height
                jobs += [(cost, part, run, fetch) for run in read.runs]
        # Longest first, so that no thread is left alone with a long run at the end.
        jobs.sort(key=lambda job: -job[0])
        prefetch = Prefetch(downloads) if downloads else None
        try:
            run_all(lambda job: self._decode(*job[1:], output, device), jobs, self.num_threads)
            return prefetch.decode_all(self.num_threads) if prefetch else set()
        finally:
            if prefetch:
                prefetch.stop()

    def _gather(self, requests: Sequence[Request]) -> list[_Part]:
        """Group the rows of all requests by video and frame."""
        opened = iter(open_all([v for r in requests for v in r.videos], self.num_threads))
        wanted: dict[FrameSource, dict[int, list[Target]]] = {}
        for batch, request in enumerate(requests):
            tables = [wanted.setdefault(next(opened), {}) for _ in request.videos]
            rows = zip(request.which.tolist(), request.frames.tolist(), strict=True)
            for row, (which, frame) in enumerate(rows):
                tables[which].setdefault(frame, []).append((batch, row))
        parts = []
        for source, table in wanted.items():
            if not table:
                continue
            if min(table) < 0 or max(table) >= source.length():
                given, table = table, {}
                resolved = source.resolve(np.array(list(given))).tolist()
                for frame, targets in zip(resolved, given.values(), strict=True):
                    table.setdefault(frame, []).extend(targets)
            ordered, done = sorted(table), 0
            for video, frames in source.split(np.array(ordered)):
                mine = ordered[done : done + len(frames)]
                parts.append(_Part(video, frames, [table[frame] for frame in mine]))
                done += len(frames)
        return parts

    def frame_type(self, video: Video) -> tuple[tuple[int, int, int], torch.dtype]:
        picture = video.index.picture
        dtype = picture.dtype if video.values is None else video.values.dtype.name
        size = self.size or (picture.height, picture.width)
        return (picture.channels, *size), getattr(torch, dtype)

    def _allocate(self, requests: Sequence[Request], parts: list[_Part], output: Output) -> None:
        types: list[dict[tuple[tuple[int, int, int], torch.dtype], str]] = [{} for _ in requests]
        for part in parts:
            frame_type = self.frame_type(part.video)
            for batch in {batch for targets in part.targets for batch, _ in targets}:
                types[batch].setdefault(frame_type, part.video.name)
        batches = []
        for request, found in zip(requests, types, strict=True):
            if len(found) > 1:
                raise _mixed(found)
            shape, native = next(iter(found), ((3, *(self.size or (0, 0))), torch.uint8))
            batches.append(((len(request.frames), *shape), native, request.dtype or native))
        MAX_DECODE_BYTES.check(
            sum(batch_bytes(shape, dtype) for shape, _, dtype in batches),
            f"Decoding {parts[0].video.name if parts else 'nothing'}",
            "Decode fewer frames at a time, or pass size=. ",
        )
        for batch_type in batches:
            output.add(*batch_type)

    def _serve_cached(
        self, cache: Lru[Any], part: _Part, output: Output, device: torch.device
    ) -> None:
        """Write the frames that are cached, and leave the rest in `part`."""
        # Asking a server would cost the request that the cache is there to save.
        version = None if part.video.source.remote else part.video.version()
        part.version = (part.video.token, version, device)
        missing = []
        with output.working():
            for position, frame in enumerate(part.frames.tolist()):
                cached = cache.get((part.version, frame))
                if cached is None:
                    missing.append(position)
                else:
                    output.write(cached, part.targets[position])
        part.frames, part.targets = part.frames[missing], [part.targets[at] for at in missing]

    def _decode(
        self, part: _Part, run: Run, fetch: Fetch, output: Output, device: torch.device
    ) -> None:
        video, picture = part.video, part.video.index.picture
        size = self.size or (picture.height, picture.width)
        turned = bool(picture.quarter_turns or picture.mirrored)
        whole = turned or part.on_gpu or size != (picture.height, picture.width)
        # torchcodec can't expose float samples.
        asked = "pyav" if picture.dtype == "float32" else self.backend
        backend = "torchcodec" if part.on_gpu else asked
        where = device if part.on_gpu else decoders.CPU
        rows = {}
        if not whole and picture.channels == 3 and video.values is None:
            rows = {at: output.row(part.targets[at][0]) for at in run.wanted.values()}
        with no_fork(), output.working(), decoders.borrow(video.index, backend, where) as decoder:
            for position, planes in decode_run(
                video, run, fetch, decoder, vet=not part.on_gpu, interleaved=whole, rows=rows
            ):
                targets = part.targets[position]
                if whole:
                    planes = geometry.resize(geometry.upright(planes, picture), size)
                elif planes is rows.get(position):
                    targets = targets[1:]
                elif planes[0].shape != size:  # The stream changed size midway.
                    planes = geometry.resize(np.stack(planes), size)
                if video.values is not None:
                    planes = video.values.take(planes, mode="clip")
                if targets:
                    output.write(planes, targets)
                if self._cache is not None:
                    is_tensor = isinstance(planes, torch.Tensor)
                    kept = planes.contiguous() if is_tensor else np.array(planes, order="C")
                    key = (part.version, int(part.frames[position]))
                    self._cache.put(key, kept, kept.nbytes + _CACHE_OVERHEAD)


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
