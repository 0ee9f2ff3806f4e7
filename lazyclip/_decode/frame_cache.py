"""The cache of decoded frames: in memory for a process and its workers, or in a folder."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import shutil
import stat
import time
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch

import lazyclip
from lazyclip._decode import driver
from lazyclip._decode.frame_file import Blob, FrameFile
from lazyclip._decode.frame_store import DecodeJob, FrameStore
from lazyclip._decode.plan import Wanted
from lazyclip._io import paths
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.process import warn_once
from lazyclip._runtime.sharing import OpenFile, SharedCounts
from lazyclip._runtime.threads import run_all
from lazyclip._sources.content import content_of
from lazyclip._sources.frame_source import Video
from lazyclip.errors import UsageError

# Raise this whenever the files' layout changes, or a frame would get other pixels.
_VERSION = 1
# In a folder, this "frame" of each video says what the others are.
_LABEL = -1
# Frames lapse if they had no hit while this many cachefuls were decoded.
_PATIENCE = 16


class CacheInfo(NamedTuple):
    """How a frame cache has done, in the process that made it and in all its workers.

    Attributes:
        hits: The frames that came from the cache.
        misses: The frames that were decoded.
        nbytes: The size of the frames that it holds.
        capacity: The most that it may take, in bytes. It is 0 if there is no cache.
    """

    hits: int = 0
    misses: int = 0
    nbytes: int = 0
    capacity: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of frames that came from the cache."""
        return self.hits / max(1, self.hits + self.misses)


CacheInfo.__module__ = "lazyclip"  # So that pickles hold the public name.


def make_cache(cache_bytes: float | None, cache_dir: paths.PathLike | None) -> FrameCache | None:
    capacity = whole_number("cache_bytes", int(cache_bytes or 0), lowest=0)
    folder = None if cache_dir is None else paths.absolute(cache_dir)
    if folder is not None and paths.is_url(folder):
        raise UsageError(f"cache_dir must be a local folder, not {folder}.")
    if (capacity or folder) and os.name != "posix":
        raise UsageError(
            "The frame cache needs Linux or macOS. Leave out cache_bytes and cache_dir."
        )
    return FrameCache(capacity, folder) if capacity or folder else None


def own_folder(cache_dir: str) -> Path:
    return Path(cache_dir, f"lazyclip-frames-{os.getuid()}")


def _open_folder(cache_dir: str, flags: int) -> tuple[OpenFile, OpenFile]:
    folder = own_folder(cache_dir)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid():
        raise PermissionError(f"{folder} is not a folder of your own")
    table = OpenFile(os.open(folder / "table", flags, 0o600))
    return table, OpenFile(os.open(folder / "frames", flags, 0o600))


@functools.lru_cache(1 << 15)
def _identity(*facts: Any) -> tuple[int, int]:
    """The key and the seed of a video's frame 0. Those of later frames count up from them."""
    libraries = (lazyclip.__version__, av.library_versions, torch.__version__)
    digest = hashlib.blake2b(ascii((_VERSION, libraries, facts)).encode(), digest_size=16).digest()
    key, seed = np.frombuffer(digest, "<u8").tolist()
    return (key >> 2) + 1, (seed >> 2) + 1


class FrameCache(FrameStore):
    """A worker shares it. Any other copy, such as a stored pickle, has memory of its own."""

    def __init__(self, capacity: int, folder: str | None) -> None:
        self.settings = capacity, folder
        self._memory = None if folder else (OpenFile(), OpenFile())
        self._counts = SharedCounts(2)
        self._horizon = time.time_ns()
        self._begin()

    def _begin(self) -> None:
        self._file: FrameFile | None = None
        self._contents: weakref.WeakKeyDictionary[Video, Any] = weakref.WeakKeyDictionary()
        self._next_horizon, self._decoded_bytes = self._horizon, 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("settings", "_memory", "_counts", "_horizon")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    def _opened(self) -> FrameFile:
        capacity, folder = self.settings
        if self._file is None and self._memory:
            self._file = FrameFile(*self._memory, capacity)
        elif self._file is None:
            assert folder is not None
            own_folder(folder).mkdir(0o700, parents=True, exist_ok=True)
            table, data = _open_folder(folder, os.O_RDWR | os.O_CREAT)
            held = os.fstat(data.descriptor).st_blocks * 512
            capacity = capacity or (shutil.disk_usage(folder).free + held) // 2
            self._file = FrameFile(table, data, capacity)
            self._file.shrink()
        return self._file

    def _give_warning(self, error: OSError) -> None:
        place = self.settings[1] or "memory"
        warn_once(
            ("frame cache", place),
            f"The frame cache in {place} can't be used in full ({error}), so more frames are "
            "decoded. Free some space, lower cache_bytes, or choose another cache_dir.",
        )

    def info(self) -> CacheInfo:
        hits, misses = self._counts.totals()
        try:
            file = self._opened()
            return CacheInfo(hits, misses, file.nbytes(), file.capacity)
        except OSError:
            return CacheInfo(hits, misses)

    def _contents_of(self, job: DecodeJob) -> list[bytes | None]:
        """What identifies each video's frames now. Finding that out may take a scan."""
        contents, versions = self._contents, [video.version() for video in job.videos]
        pairs = zip(job.videos, versions, strict=True)
        new = [(video, now) for video, now in pairs if contents.get(video, (False,))[0] != now]

        def identify(pair: tuple[Video, Hashable]) -> None:
            video, now = pair
            contents[video] = now, content_of(video, now, lasting=self._memory is None)

        if new:
            run_all(identify, new, job.reader.num_threads)
        return [contents[video][1] for video in job.videos]

    def _by_batch(self, job: DecodeJob, contents: list[bytes | None]) -> Iterator[Any]:
        """For each batch: its number, its places in `job.wanted`, and their keys and seeds."""
        wanted, batches = job.wanted, job.batches
        known = np.array([content is not None for content in contents], bool)[wanted.video]
        for number, array in enumerate(batches.arrays):
            places = np.flatnonzero((wanted.batch == number) & known)
            layout = array.shape[1:], array.dtype.str, batches.packed[number]
            identities = np.zeros((len(contents), 2), np.int64)
            for used in set(wanted.video[places].tolist()):
                loop = job.reader.loop_for(batches, job.videos[used])
                decoder = driver.PYAV if loop == driver.NATIVE else loop  # They give equal pixels.
                identities[used] = _identity(contents[used], layout, decoder)
            if len(places):
                keys, seeds = (identities[wanted.video[places]] + wanted.frame[places, None]).T
                yield number, places, keys.tolist(), seeds.tolist()

    def fill(self, job: DecodeJob) -> Wanted:
        wanted, contents = job.wanted, self._contents_of(job)
        found = np.zeros(len(wanted.frame), bool)
        try:
            for number, places, keys, seeds in self._by_batch(job, contents):
                rows, out = wanted.row[places].tolist(), job.batches.arrays[number]
                found[places] = self._opened().read(keys, seeds, rows, out)
        except OSError as error:
            self._give_warning(error)
        self._counts.add(os.getpid(), found.sum(), len(found) - found.sum())
        return wanted.where(~found)

    def put(self, job: DecodeJob) -> None:
        blobs: dict[int, Blob] = {}
        wanted = job.wanted
        # A video that changed during the read has another content now, or none.
        for number, places, keys, seeds in self._by_batch(job, self._contents_of(job)):
            array = job.batches.on_host(number)
            view, size = array.data.cast("B"), array[0].nbytes
            rows = zip(keys, seeds, *(column[places].tolist() for column in wanted), strict=True)
            for key, seed, video, frame, _, row in rows:
                label_key = key - frame + _LABEL
                if self._memory is None and label_key not in blobs:
                    label = _label(job.videos[video], array, job.batches.packed[number])
                    blobs[label_key] = Blob(label_key, label_key, _LABEL, label)
                blobs[key] = Blob(key, seed, frame, view[row * size : (row + 1) * size])
        try:
            if blobs:
                self._write(list(blobs.values()))
        except OSError as error:
            self._give_warning(error)

    def _write(self, blobs: list[Blob]) -> None:
        if self._memory is None and not os.fstat(self._opened().table.descriptor).st_nlink:
            self._file = None  # Its folder was deleted.
        file = self._opened()
        blobs = [blob for blob in blobs if blob.frame != _LABEL or not file.lists(blob.key)]
        file.write(blobs, self._horizon)
        self._decoded_bytes += sum(len(blob.data) for blob in blobs)
        if self._decoded_bytes > _PATIENCE * file.capacity:
            self._horizon, self._next_horizon = self._next_horizon, time.time_ns()
            self._decoded_bytes = 0
            file.note_hits_anew()


def _label(video: Video, array: np.ndarray, packed: bool) -> memoryview:
    height, width = array.shape[1:3] if packed else array.shape[2:]
    return memoryview(json.dumps([video.name, f"{height}x{width}"]).encode())


class HeldFrames(NamedTuple):
    """One video's frames of one size, in a folder."""

    video: str
    size: str
    frames: int
    nbytes: int


def held_in(cache_dir: str) -> list[HeldFrames]:
    file = FrameFile(*_open_folder(cache_dir, os.O_RDONLY), capacity=1 << 60)
    counts, nbytes, labels = Counter[int](), Counter[int](), {}
    for key, _, _, size, frame in file.records().tolist():
        if frame == _LABEL:
            text = np.empty((1, size), np.uint8)
            if file.read([key], [key], [0], text)[0]:
                labels[key - frame] = json.loads(text.tobytes())
        else:
            counts[key - frame] += 1
            nbytes[key - frame] += size
    found = []
    for first, count in counts.items():
        video, size = labels.get(first, ("(unnamed)", "?"))
        found.append(HeldFrames(video, size, count, nbytes[first]))
    return sorted(found)
