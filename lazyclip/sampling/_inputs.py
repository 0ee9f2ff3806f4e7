"""Numbered RGB frames, from anything that a user may call a video."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lazyclip._codec import geometry
from lazyclip._decode.reader import Reader, Request
from lazyclip._index.index import Ints
from lazyclip._index.scan import scan
from lazyclip._io import paths
from lazyclip._io.source import InMemory
from lazyclip._reference.rows import References
from lazyclip._runtime.imports import is_reference
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.settings import MAX_DECODE_BYTES
from lazyclip._runtime.threads import run_all
from lazyclip._sources import catalog
from lazyclip._sources.frame_source import Video
from lazyclip._sources.kinds import open_all
from lazyclip.errors import InvalidVideoError, LazyClipWarning, UsageError
from lazyclip.sampling import _images

Pixels = NDArray[np.uint8]

# The most pixels that a pass through a whole video holds at a time.
CHUNK_BYTES = 64 << 20


class VideoInput(ABC):
    """Opening one produces no pixels. Frames come at the size of the `Reader` that asks."""

    name: str
    length: int
    size: tuple[int, int]
    fps: float | None = None
    # The frames that decode without those before them, where that is known.
    _cheap_starts: Ints = np.empty(0, np.int64)

    @abstractmethod
    def _planar(self, indices: Ints, reader: Reader) -> Pixels:
        """`[T, 3, H, W]`, with any strides."""

    @abstractmethod
    def _packed(self, indices: Ints, reader: Reader) -> Pixels: ...

    def backend(self, reader: Reader) -> str | None:
        return None

    def seconds(self, indices: Ints) -> NDArray[np.float64] | None:
        return None

    def frame_bytes(self, reader: Reader) -> int:
        height, width = reader.size or self.size
        return height * width * 3

    def read(self, indices: Ints, reader: Reader) -> Pixels:
        """Contiguous `(T, H, W, 3)`."""
        MAX_DECODE_BYTES.check(
            len(indices) * self.frame_bytes(reader),
            f"Loading {len(indices):,} frames of {self.name}",
            "Ask for fewer, with num_frames=. ",
        )
        return self._packed(indices, reader)

    def batches(self, reader: Reader, batch_size: int) -> Iterator[Pixels]:
        """Every frame in order, as `[at most batch_size, 3, H, W]` arrays of the caller's own."""
        most = max(batch_size, CHUNK_BYTES // self.frame_bytes(reader))
        start = 0
        while start < self.length:
            stop = min(start + most, self.length)
            cheap = self._cheap_starts[: self._cheap_starts.searchsorted(stop, "right")]
            if stop < self.length and len(cheap) and cheap[-1] > start:
                stop = int(cheap[-1])
            chunk = self._planar(np.arange(start, stop), reader)
            for at in range(0, len(chunk), batch_size):
                yield chunk[at : at + batch_size].copy()
            del chunk  # So that the next one can reuse its memory.
            start = stop


class _Stream(VideoInput):
    """Frames that the reader decodes from one video."""

    def __init__(self, video: Video) -> None:
        picture = video.index.picture
        if picture.channels != 3:
            raise UsageError(
                f"{video.name} holds depth, or another single channel of over 8 bits, which RGB "
                "would round off. Read it with VideoClipRef.from_file(path)[indices].decode()."
            )
        self.name, self.size = video.name, (picture.height, picture.width)
        self._video, self.length, self.fps = video, video.length(), video.index.fps or None
        self._cheap_starts = video.index.entry_frames

    def _request(self, indices: Ints) -> Request:
        return Request([self._video], np.zeros_like(indices), indices)

    def seconds(self, indices: Ints) -> NDArray[np.float64]:
        return self._video.seconds(indices)

    def backend(self, reader: Reader) -> str:
        return "pyav" if reader.backend == "auto" else reader.backend

    def _planar(self, indices: Ints, reader: Reader) -> Pixels:
        return reader.read([self._request(indices)])[0].numpy()

    def _packed(self, indices: Ints, reader: Reader) -> Pixels:
        planar = self._planar(indices, reader)
        count, _, height, width = planar.shape
        packed = planar.reshape(count, height, width, 3)
        # Both layouts take the same room, so rearranging a little at a time needs no second batch.
        step = max(1, (1 << 20) // planar[0].nbytes)

        def rearrange(start: int) -> None:
            planes = planar[start : start + step].copy()
            for channel in range(3):
                packed[start : start + step, ..., channel] = planes[:, channel]

        run_all(rearrange, range(0, count, step), reader.num_threads)
        return packed


class _Referenced(_Stream):
    """The frames of a reference, which may lie in several videos."""

    def __init__(self, ref: Any) -> None:
        if ref.ndim != 1 or not len(ref):
            raise UsageError(
                f"A reference to a video has the shape [T], with T above 0; got {list(ref.shape)}. "
                "Pass one clip at a time."
            )
        self._rows = rows = References.of(ref)
        (source,) = open_all(rows.addresses[:1])
        first, _ = next(iter(source.split(source.resolve(rows.frames[:1]))))
        super().__init__(first)
        self.length, self._seconds = len(ref), ref.timestamps.numpy()
        self.fps, self._cheap_starts = None, self._cheap_starts[:0]
        span = float(self._seconds[-1] - self._seconds[0])
        if len(rows.addresses) == 1 and span > 0 and (np.diff(self._seconds) >= 0).all():
            self.fps = (self.length - 1) / span

    def _request(self, indices: Ints) -> Request:
        return Request(self._rows.addresses, self._rows.which[indices], self._rows.frames[indices])

    def seconds(self, indices: Ints) -> NDArray[np.float64]:
        return self._seconds[indices]


class _Pictures(VideoInput):
    """Separate pictures: arrays, PIL images, or image files, which are opened only if wanted."""

    def __init__(self, pictures: Any, name: str) -> None:
        if not len(pictures):
            raise InvalidVideoError(f"{name} holds no frames. Give at least one image.")
        self._pictures, self.name, self.length = pictures, name, len(pictures)
        self.size = _images.size_of(pictures[0], self._label(0))

    def _label(self, index: int) -> str:
        picture = self._pictures[index]
        if isinstance(picture, str | os.PathLike):
            return paths.absolute(picture)  # Without a URL's secrets.
        return f"Frame {index} of {self.name}"

    def backend(self, reader: Reader) -> str | None:
        return "pillow" if isinstance(self._pictures[0], str | os.PathLike) else None

    def _planar(self, indices: Ints, reader: Reader) -> Pixels:
        return self._packed(indices, reader).transpose(0, 3, 1, 2)

    def _packed(self, indices: Ints, reader: Reader) -> Pixels:
        size = reader.size or self.size
        whole = self._pictures
        if (
            isinstance(whole, np.ndarray)
            and whole.shape[1:] == (*size, 3)
            and np.array_equal(indices, np.arange(self.length))
        ):
            return np.ascontiguousarray(whole)
        packed = np.empty((len(indices), *size, 3), np.uint8)

        def fill(row: int) -> None:
            index = int(indices[row])
            with no_fork():
                frame = _images.rgb(self._pictures[index], self._label(index))
                if reader.size is None and frame.shape[:2] != size:
                    raise InvalidVideoError(
                        f"{self._label(index)} is {frame.shape[0]}x{frame.shape[1]} but the first "
                        f"frame is {size[0]}x{size[1]} (height x width). Give them one size, or "
                        "call decode_video_frames with size=."
                    )
                packed[row] = geometry.resize(frame.transpose(2, 0, 1), size).transpose(1, 2, 0)

        # A PIL image reads its file lazily, which two threads must not do at once.
        run_all(fill, range(len(indices)), reader.num_threads if self.backend(reader) else 1)
        return packed


def _from_bytes(data: bytes) -> Video:
    source = InMemory(data)
    index = scan(source)
    if index.truncated:
        warnings.warn(
            f"{source.name} is truncated, as after an unfinished download. "
            f"Its first {len(index)} frames are whole, and are used.",
            LazyClipWarning,
            stacklevel=4,
        )
    return Video(source, index)


def open_frames(video: Any) -> VideoInput:
    if is_reference(video):
        return _Referenced(video)
    if isinstance(video, bytes | bytearray | memoryview):
        return _Stream(_from_bytes(bytes(video)))
    if isinstance(video, str | os.PathLike):
        path = paths.absolute(video)
        if _images.is_folder(path):
            return _Pictures(_images.in_folder(path), path)
        return _Stream(catalog.describe(path)[1])
    if isinstance(video, np.ndarray | torch.Tensor):
        if video.ndim != 4 and (video.ndim != 3 or 3 in (video.shape[0], video.shape[2])):
            raise UsageError(
                f"An array of frames is (T, H, W, 3) or (T, 3, H, W), got {tuple(video.shape)}. "
                "Put a single frame in a list, and give gray frames a last axis of 1."
            )
        return _Pictures(video, "the array")
    if isinstance(video, Sequence):
        return _Pictures(video, "the sequence")
    raise UsageError(
        "A video is a path, a URL, bytes, a folder of images, an array, a sequence of frames or a "
        f"VideoClipRef; got {type(video).__name__}."
    )
