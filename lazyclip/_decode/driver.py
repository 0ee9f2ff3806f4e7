"""Carries out plans: for batches and for playback, from files, recordings and URLs alike.

The first attempt uses each video's quickest loop. What it leaves undone is planned again for the
PyAV loop, which either decodes it or raises the error that explains it.
"""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from lazyclip._codec import decoders, delta, geometry
from lazyclip._codec.base import CodecError, UnknownColours
from lazyclip._codec.pyav import PyAVDecoder
from lazyclip._codec.torchcodec import TorchCodecDecoder
from lazyclip._decode.fetch import PacketChanged
from lazyclip._decode.native import NativeDecoder
from lazyclip._decode.output import Batches
from lazyclip._decode.plan import Wanted, plan, table
from lazyclip._decode.python_loop import decode_run
from lazyclip._decode.schedule import FetchedRun, Schedule, SharedReads
from lazyclip._index.mp4 import NeedsFullScan
from lazyclip._io.source import naming_shortages
from lazyclip._runtime.process import no_fork, per_process, warn_once
from lazyclip._runtime.threads import map_remote, run_all
from lazyclip._sources import catalog
from lazyclip._sources.frame_source import Video
from lazyclip.errors import DamagedVideoError, InvalidVideoError, VideoChangedError

NATIVE, PYAV, TORCHCODEC, NVDEC = "native", "PyAV", "torchcodec", "NVDEC"

# How many runs each loop has finished in this process.
runs_by_loop = per_process(Counter[str])


class _Attempt:
    """One plan. Its frames go into `batches`; with none, they are yielded, in order."""

    def __init__(
        self,
        videos: list[Video],
        loops: list[str],
        wanted: Wanted,
        batches: Batches | None,
        threads: int,
    ) -> None:
        self._videos, self._loops, self._wanted, self._batches = videos, loops, wanted, batches
        sources = [video.source for video in videos]
        self._plan = plan([v.index for v in videos], wanted, [s.gap_bytes for s in sources])
        self._paths = np.array([os.fsencode(source.path or "") + b"\0" for source in sources])
        native = [loop == NATIVE for loop in loops]
        self.schedule = Schedule(self._plan, videos, native, threads, batches is None)
        self.done = np.zeros(len(wanted.frame), bool)
        self.doubtful: set[int] = set()  # Videos that need a full scan first.

    def work(self, interleaved: bool = False) -> Iterator[Any]:
        """Take tasks until none is left."""
        try:
            for task in self.schedule:
                if task.video not in self.doubtful:
                    with naming_shortages(self._videos[task.video].name):
                        yield from self._try(task, interleaved)
        except BaseException:
            self.schedule.stop()
            raise

    def _try(self, task: SharedReads | FetchedRun, interleaved: bool) -> Iterator[Any]:
        video, loop = self._videos[task.video], self._loops[task.video]
        try:
            if isinstance(task, SharedReads):
                self._in_c(video, task, None)
            elif loop == NATIVE and not task.fetch.in_pieces:
                (data, offset), run = task.fetch.load(), task.run
                read = table(video=[0], offset=offset, length=0, first_run=run, stop_run=run + 1)
                self._in_c(video, SharedReads(task.video, read, np.zeros(1, np.int64)), data)
            else:
                yield from self._in_python(
                    video, task, PYAV if loop == NATIVE else loop, interleaved
                )
        except NeedsFullScan:
            self.doubtful.add(task.video)
        except (CodecError, PacketChanged, UnknownColours) as error:
            if loop == NVDEC:
                warn_once(NVDEC, f"NVDEC failed on {video.name}, so the CPU took over: {error}.")
            elif loop == PYAV and isinstance(error, CodecError) and not video.index.verified:
                self.doubtful.add(task.video)
            elif loop == PYAV and isinstance(task, FetchedRun):
                outputs = slice(*self._plan.runs[task.run].tolist()[2:])
                raise _explain(error, video, np.unique(self._wanted.frame[outputs])) from error

    def _in_c(self, video: Video, task: SharedReads, data: memoryview | None) -> None:
        assert self._batches is not None
        index, rows = video.index, self._batches.arrays
        arguments = (self._plan, task.reads, task.taken, self.done, self._paths, data, rows)
        size = self._batches.size_of(index.picture)
        opening = (NativeDecoder, index.codec, index.picture, size)
        while task.taken[0] < len(task.reads) and not self.schedule.stopped:
            with (
                no_fork(),
                decoders.borrow(*opening, reusable=index.reusable) as loop,
            ):
                runs = loop.decode(*arguments, self._batches.packed)
            runs_by_loop()[NATIVE] += runs

    def _in_python(self, video: Video, task: FetchedRun, loop: str, packed: bool) -> Iterator[Any]:
        index, batches, on_gpu = video.index, self._batches, loop == NVDEC
        picture = index.picture
        opening: tuple[Any, ...] = (PyAVDecoder, index.codec)
        if batches:
            size = batches.size_of(picture)
            # Turning and resizing are quickest with the channels last.
            packed = bool(
                on_gpu or picture.quarter_turns or picture.mirrored or size != picture[:2]
            )
            if loop != PYAV:
                opening = (TorchCodecDecoder, index.codec, batches.device if on_gpu else "cpu")
        if index.codec.name == delta.NAME:
            opening = (delta.DeltaDecoder, index.codec, picture)
        if not task.fetch.in_pieces:
            task.fetch.load()  # Before the run's packets are looked at: it may amend them.
        with (
            no_fork() if batches else nullcontext(),
            batches.working() if batches else nullcontext(),
            decoders.borrow(*opening, reusable=index.reusable) as decoder,
        ):
            frames = decode_run(self._plan, task.run, task.fetch, decoder, packed, on_gpu)
            for outputs, planes in frames:
                if batches is None:
                    self.done[outputs] = True
                    yield planes
                    continue
                planes = geometry.fitted(planes, picture, size)
                if video.values is not None:
                    planes = video.values.take(planes, mode="clip")
                batches.write(planes, self._plan.outputs[outputs].tolist())
        self.done[slice(*self._plan.runs[task.run].tolist()[2:])] = True
        runs_by_loop()[loop] += 1


def _attempts(
    videos: list[Video],
    wanted: Wanted,
    choose_loop: Callable[[Video], str],
    batches: Batches | None,
    threads: int,
) -> Iterator[_Attempt]:
    """The caller works through each attempt before asking for the next."""
    first = True
    while len(wanted.frame):
        known = [catalog.best_known(video) for video in videos]
        loops = [choose_loop(video) if first else PYAV for video in known]
        attempt = _Attempt(known, loops, wanted, batches, threads)
        yield attempt
        if attempt.doubtful:
            map_remote(catalog.scan_in_full, [known[number] for number in attempt.doubtful])
            if batches:
                attempt.done[np.isin(wanted.video, list(attempt.doubtful))] = False
        wanted, first = wanted.where(~attempt.done), False


def decode(
    videos: list[Video],
    wanted: Wanted,
    choose_loop: Callable[[Video], str],
    batches: Batches,
    threads: int,
) -> None:
    """Write every wanted frame to its row, or raise."""
    for attempt in _attempts(videos, wanted, choose_loop, batches, threads):
        workers = [attempt.work() for _ in range(min(threads, attempt.schedule.size))]
        try:
            attempt.schedule.start()
            run_all(lambda work: deque(work, maxlen=0), workers, threads)
        finally:
            attempt.schedule.stop()


def play(video: Video, start: int, stop: int, *, interleaved: bool = False) -> Iterator[Any]:
    """Yield the planes of frames `start` to `stop - 1`, not yet rotated or resized.

    They are decoded one by one on the calling thread, with one read in memory at a time.
    """
    frames = np.arange(start, stop)
    zeros = np.zeros_like(frames)
    for attempt in _attempts([video], Wanted(zeros, frames, zeros, zeros), lambda _: PYAV, None, 1):
        yield from attempt.work(interleaved)


def _explain(error: Exception, video: Video, shown: np.ndarray) -> Exception:
    listed = f"{shown[0]} to {shown[-1]}" if len(shown) > 16 else ", ".join(map(str, shown))
    frames = f"frame{'s' * (len(shown) > 1)} {listed}"
    if isinstance(error, PacketChanged):
        return VideoChangedError(
            f"{video.name}: the bytes of {frames} have changed since the file was indexed. "
            "Restore the original file, or rebuild the references."
        )
    if isinstance(error, UnknownColours):
        return InvalidVideoError(
            f"{video.name} has colours that FFmpeg can't convert to RGB ({error}). Convert it "
            "to BT.709, as with FFmpeg's zscale filter."
        )
    return DamagedVideoError(
        f"{video.name} is damaged at {frames}: {error}. Restore the file, or leave out the "
        "frames up to the next keyframe."
    )
