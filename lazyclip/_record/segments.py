"""Appends frames to segment files, in two steps so that a failure leaves no trace.

`stage` does all that can run out of space: it appends the packets, and zeros where their index
entries will go. Readers see nothing until `commit` fills those in.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lazyclip._codec import delta
from lazyclip._codec.base import Codec, Picture
from lazyclip._codec.encoder import Encoder
from lazyclip._frames.heap import ID, SEQUENCE, FrameHeap
from lazyclip._frames.packets import KEY
from lazyclip._observations.formats import Format
from lazyclip._record import matroska
from lazyclip._sources import segment_index
from lazyclip._sources.segment_index import EPISODE_START, KEYFRAME, LANE_SHIFT
from lazyclip._sources.track import INDEX, MOST_LANES, VIDEO, Track

# No file system hands out less space than this, so entries that fit in the last block need no more.
_BLOCK = 512

# A frame to append: its lane, its number in that lane, its id, and whether it begins an episode.
NewFrame = tuple[int, int, int, bool]


def _write(path: str, offset: int, data: bytes | bytearray, flags: int = 0) -> None:
    # No descriptor is kept: there can be hundreds of tracks, and forks would inherit them all.
    descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
    try:
        done = os.pwrite(descriptor, data, offset)
        while done < len(data):
            done += os.pwrite(descriptor, data[done:], offset + done)
    finally:
        os.close(descriptor)


@dataclass
class _OpenFiles:
    """One segment, as far as it is committed."""

    path: str
    codec: Codec
    frames: int = 0
    video_bytes: int = 0
    index_bytes: int = 0
    created: list[str] = field(default_factory=list)
    seek_points: list[tuple[int, int]] = field(default_factory=list)

    def create(self, name: str) -> None:
        self.created.append(name)  # Beforehand: an error or Ctrl-C may come once the file exists.
        try:
            _write(name, 0, b"", os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            self.created.remove(name)
            raise

    def roll_back(self) -> bool:
        """Take back what is not committed, and say whether nothing is left in the way."""
        try:
            if self.frames:
                os.truncate(self.path + VIDEO, self.video_bytes)
                os.truncate(self.path + INDEX, self.index_bytes)
                return True
            for name in reversed(self.created):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)
        except OSError:
            return False
        return not any(os.path.lexists(self.path + suffix) for suffix in (VIDEO, INDEX))

    def finish(self, fps: float) -> None:
        """Give it a duration and a seek table. It plays without them, too."""
        video, at = self.path + VIDEO, self.video_bytes
        cues, uid = matroska.cues(self.seek_points, fps), segment_index.signature(self.path)
        size = at + len(cues)
        head = matroska.header(self.codec, fps, uid, frames=self.frames, cues_at=at, size=size)
        try:
            _write(video, at, cues)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(video, at)
        else:
            with contextlib.suppress(OSError):
                _write(video, 0, head)


@dataclass(slots=True)
class _Staged:
    number: int
    files: _OpenFiles
    frames: int
    video_bytes: int = 0
    entries_at: int = 0
    entries: bytes = b""
    seek_points: Sequence[tuple[int, int]] = ()


class TrackFiles:
    """The segments of a track, and of those that share its files. Takes packets."""

    def __init__(self, track: Track, picture: Picture) -> None:
        self.track, self._picture = track, picture
        self._open: dict[int, _OpenFiles] = {}
        self._staged: list[_Staged] = []

    def stage_packets(
        self, number: int, codec: Codec, packets: Sequence[bytes], flags: Sequence[int]
    ) -> None:
        """Append to a segment, at most once before `commit`."""
        files = self._open.get(number) or _OpenFiles(self.track.path(number), codec)
        staged = _Staged(number, files, files.frames + len(packets))
        self._staged.append(staged)
        video_head = index_head = b""
        if not files.frames:
            uid = segment_index.signature(files.path)
            video_head = matroska.header(codec, self.track.fps, uid)
            index_head = segment_index.pack_header(files.path, codec, self._picture)
        at = files.video_bytes + len(video_head)
        if codec.name == delta.NAME:
            data, offsets = matroska.opaque(at, packets)
        else:
            keys = [bool(flag & KEYFRAME) for flag in flags]
            wrapped = matroska.clusters(at, files.frames, packets, keys, self.track.fps)
            data, offsets, staged.seek_points = wrapped
        staged.video_bytes = at + len(data)
        staged.entries_at = files.index_bytes + len(index_head)
        staged.entries = segment_index.pack_entries(files.frames, offsets, packets, flags)
        # The index first: it is what lets pruning find a segment that a crash cut short.
        if not files.frames:
            files.create(files.path + INDEX)
        index_bytes = staged.entries_at + len(staged.entries)
        if (index_bytes - 1) // _BLOCK != (files.index_bytes - 1) // _BLOCK:
            _write(files.path + INDEX, files.index_bytes, index_head + bytes(len(staged.entries)))
        if not files.frames:
            files.create(files.path + VIDEO)
        _write(files.path + VIDEO, files.video_bytes, video_head + data)

    def abort(self) -> bool:
        """Take back what was staged, and say whether the track can go on, from a keyframe."""
        staged, self._staged = self._staged, []
        return all([item.files.roll_back() for item in staged])

    def commit(self) -> None:
        staged, self._staged = self._staged, []
        for item in staged:
            files = self._open[item.number] = item.files
            _write(files.path + INDEX, item.entries_at, item.entries)
            files.frames, files.video_bytes = item.frames, item.video_bytes
            files.index_bytes = item.entries_at + len(item.entries)
            files.seek_points += item.seek_points

    def finish(self, before: float = np.inf) -> None:
        """Close the segments that end before frame number `before`, which no lane will add to."""
        for number in list(self._open):
            if (number + 1) * self.track.segment_frames <= before:
                self._open.pop(number).finish(self.track.fps)


class TrackWriter(TrackFiles):
    """Takes frames from a heap, and encodes them."""

    def __init__(self, track: Track, form: Format, heap: FrameHeap) -> None:
        super().__init__(track, form.picture)
        self._form, self._heap = form, heap
        self._encoder: Encoder | None = None
        self._codec = delta.codec_of(form.picture, form.packed)
        self._sequences: dict[int, np.ndarray] = {}  # Of the delta codec, by segment.

    def stage(self, frames: Sequence[NewFrame], rests: bool) -> None:
        """If it then `rests`, a video encoder is freed, and the next frame will be a keyframe."""
        if self._staged:  # Ctrl-C came before the last batch could be taken back.
            self.abort()
        by_segment: dict[int, list[NewFrame]] = {}
        for frame in frames:
            by_segment.setdefault(frame[1] // self.track.segment_frames, []).append(frame)
        encode = self._as_delta if self._form.coding.codec == delta.NAME else self._as_video
        for number in sorted(by_segment):
            lanes, _, ids, begin = map(list, zip(*by_segment[number], strict=True))
            codec, packets, keys = encode(number, ids, lanes)
            flags = [
                lane << LANE_SHIFT | begins * EPISODE_START | key * KEYFRAME
                for lane, begins, key in zip(lanes, begin, keys, strict=True)
            ]
            self.stage_packets(number, codec, packets, flags)
        if rests:
            self._encoder = None

    def _as_delta(
        self, number: int, ids: list[int], lanes: list[int]
    ) -> tuple[Codec, Sequence[bytes], Sequence[bool]]:
        if number not in self._sequences:
            self._sequences[number] = np.zeros(MOST_LANES, SEQUENCE)
        interval = self._form.coding.keyframe_interval
        packets = self._heap.pack(ids, lanes, self._sequences[number], interval)
        return self._codec, packets, [packet[0] >= KEY for packet in packets]

    def _as_video(
        self, number: int, ids: list[int], lanes: list[int]
    ) -> tuple[Codec, Sequence[bytes], Sequence[bool]]:
        form = self._form
        if self._encoder is None or number not in self._open:
            self._encoder = Encoder(form.coding, form.picture, form.packed)
        frame, encoded = np.empty(form.frame_bytes, np.uint8), []
        for row in np.array(ids, ID)[:, None]:
            self._heap.get([(frame, row)], None, 1, 1)
            encoded.append(self._encoder.encode(frame.data))
        packets, keys = zip(*encoded, strict=True)
        return self._encoder.codec, packets, keys

    def keyframes(self) -> list[np.ndarray]:
        """The ids that later packets may be changes of, which the heap must keep."""
        return [sequences["key"].copy() for sequences in self._sequences.values()]

    def abort(self) -> bool:
        self._encoder, self._sequences = None, {}
        return super().abort()

    def finish(self, before: float = np.inf) -> None:
        super().finish(before)
        if len(self._sequences) > len(self._open):
            self._sequences = {n: one for n, one in self._sequences.items() if n in self._open}
        if not self._open:
            self._encoder = None
