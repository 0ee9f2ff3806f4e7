"""Names each frame that a buffer's transforms ask for by one integer."""

from __future__ import annotations

import math
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from lazyclip._decode.reader import Reader
from lazyclip._decode.request import FrameFormat, Request, gather
from lazyclip._index.index import Ints
from lazyclip._sources.address import RECORDING, TABLE_IMAGES, Address
from lazyclip._sources.track import track_at

_FRAME_BITS = 40
_FRAME_ZERO = 1 << _FRAME_BITS - 1  # Frames may count back from a video's end.
# A frame's entries in the pool's tables, and the copies of them that are made as they change.
_TABLE_BYTES = 64


class FrameType(NamedTuple):
    """Frames that can lie in one array: as a reader gives them, before any cast."""

    reader: Reader
    form: FrameFormat

    @property
    def nbytes(self) -> int:
        return math.prod(self.form.shape) * self.form.dtype.itemsize + _TABLE_BYTES


def video_of(keys: Ints) -> Ints:
    return keys >> _FRAME_BITS


class FrameKeys:
    """A video's frames get consecutive keys. Readers that give equal frames share them."""

    def __init__(self) -> None:
        self.types: list[FrameType] = []
        self._readers: dict[Any, tuple[Reader, dict[Any, int]]] = {}
        self._videos: list[Any] = []
        self._type_of_video = np.empty(0, np.int64)

    def of(self, reader: Reader, request: Request) -> Ints:
        """The key of each row. Videos that are new get opened."""
        options = reader.size, reader.backend, request.any_strides
        reader, known = self._readers.setdefault(options, (reader, {}))
        if not all(map(known.__contains__, request.videos)):
            self._add(reader, known, request)
        numbers = np.array([known.get(video, -1) for video in request.videos], np.int64)
        # No video is this long, so a frame that is clipped is still out of range, and refused.
        frames = request.frames.clip(-_FRAME_ZERO, _FRAME_ZERO - 1)
        return (numbers[request.which] << _FRAME_BITS) + frames + _FRAME_ZERO

    def _add(self, reader: Reader, known: dict[Any, int], request: Request) -> None:
        used, rows = np.unique(request.which, return_index=True)
        firsts = dict(zip(map(request.videos.__getitem__, used.tolist()), rows, strict=True))
        new = list(filterfalse(known.__contains__, firsts))
        if not new:
            return
        frames = request.frames[[firsts[video] for video in new]]
        some = request._replace(videos=new, which=np.arange(len(new)), frames=frames)
        types = []
        for video, form in zip(new, reader.formats(some), strict=True):
            # The rows of one track have several addresses, which differ in where "next" lies.
            common = video
            if isinstance(video, Address) and video.kind == RECORDING:
                common = track_at(video).address()
            if common not in known:
                kind = FrameType(reader, form)
                if kind not in self.types:
                    self.types.append(kind)
                types.append(self.types.index(kind))
                known[common] = len(self._videos)
                self._videos.append(common)
            known[video] = known[common]
        self._type_of_video = np.append(self._type_of_video, np.array(types, np.int64))

    def type_of(self, keys: Ints) -> Ints:
        return self._type_of_video[video_of(keys)]

    def request(self, keys: Ints) -> Request:
        numbers, which = np.unique(video_of(keys), return_inverse=True)
        frames = keys % (1 << _FRAME_BITS) - _FRAME_ZERO
        return Request([self._videos[number] for number in numbers.tolist()], which, frames)

    def groups(self, keys: Ints) -> tuple[Ints, float]:
        """The key of the frame that decoding each starts from, and the mean length of a group."""
        request, keyframes, lengths = self.request(keys), keys.copy(), []
        # Each image stands alone, and to open it would be to read it.
        coded = np.array([getattr(v, "kind", None) != TABLE_IMAGES for v in request.videos], bool)
        rows = np.flatnonzero(coded[request.which])
        if not len(rows):
            return keyframes, 1.0
        videos, found = gather([self.request(keys[rows])])
        bounds = found.video.searchsorted(np.arange(len(videos) + 1))
        for video, first, stop in zip(videos, bounds, bounds[1:], strict=False):
            entries, frames = video.index.entry_frames, found.frame[first:stop]
            entry = entries.searchsorted(frames.astype(entries.dtype), "right") - 1
            keyframes[rows[found.row[first:stop]]] -= frames - entries[entry]
            lengths.append(len(video.index) / len(entries))
        return keyframes, float(np.mean(lengths))
