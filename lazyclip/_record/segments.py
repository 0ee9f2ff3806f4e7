"""Appends one track's frames to its segment files, in two steps so that a failure leaves no trace.

`stage` does all that can run out of space: it appends the packets, and zeros where their index
entries will go. Readers see nothing until `commit` fills those in.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from lazyclip._codec import delta
from lazyclip._codec.base import Codec, Picture
from lazyclip._codec.encoder import Coding, Encoder
from lazyclip._record import matroska
from lazyclip._sources import segment_index
from lazyclip._sources.track import INDEX, VIDEO, Track

# No file system hands out less space than this, so entries that fit in the last block need no more.
_BLOCK = 512


def _write(path: str, offset: int, data: bytes | bytearray, flags: int = 0) -> None:
    # No descriptor is kept: there can be hundreds of tracks, and forks would inherit them all.
    descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
    try:
        rest = memoryview(data)
        while rest:
            count = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[count:], offset + count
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


@dataclass
class _Staged:
    files: _OpenFiles
    frames: int = 0
    video_bytes: int = 0
    entries_at: int = 0
    entries: bytes = b""
    seek_points: list[tuple[int, int]] = field(default_factory=list)


class TrackFiles:
    """Takes packets."""

    def __init__(self, track: Track, picture: Picture) -> None:
        self.track, self._picture = track, picture
        self._committed = 0
        self._open: _OpenFiles | None = None
        self._staged: list[_Staged] = []
        self._queued: list[tuple[Codec, bytes, int]] = []

    @property
    def length(self) -> int:
        return self._committed + len(self._queued)

    def queue(self, codec: Codec, packet: bytes, flags: int) -> None:
        """Add a packet that is coded already. It is written once its segment is full."""
        self._queued.append((codec, packet, flags))
        if self.length % self.track.segment_frames == 0:
            self.write_queued()

    def write_queued(self) -> None:
        queued, self._queued = self._queued, []
        if queued:
            codecs, packets, flags = zip(*queued, strict=True)
            files = _OpenFiles(self.track.path(self.length // self.track.segment_frames), codecs[0])
            keys = [bool(flag & segment_index.KEYFRAME) for flag in flags]
            self._append(files, packets, keys, list(flags))
            self.commit()

    def _append(
        self, files: _OpenFiles, packets: Sequence[bytes], keys: Sequence[bool], flags: list[int]
    ) -> None:
        staged = _Staged(files, files.frames + len(packets))
        self._staged.append(staged)
        video_head = index_head = b""
        if not files.frames:
            uid = segment_index.signature(files.path)
            video_head = matroska.header(files.codec, self.track.fps, uid)
            index_head = segment_index.pack_header(files.path, files.codec, self._picture)
        at = files.video_bytes + len(video_head)
        data, offsets, staged.seek_points = matroska.clusters(
            at, files.frames, packets, keys, self.track.fps
        )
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
            files = self._open = item.files
            _write(files.path + INDEX, item.entries_at, item.entries)
            self._committed += item.frames - files.frames
            files.frames, files.video_bytes = item.frames, item.video_bytes
            files.index_bytes = item.entries_at + len(item.entries)
            files.seek_points += item.seek_points
            if files.frames == self.track.segment_frames:
                self.finish()

    def finish(self) -> None:
        """Give the open segment a duration and a seek table. It plays without them, too."""
        files, self._open = self._open, None
        if files is None or not files.frames:
            return
        video, at, fps = files.path + VIDEO, files.video_bytes, self.track.fps
        cues = matroska.cues(files.seek_points, fps)
        uid = segment_index.signature(files.path)
        head = matroska.header(
            files.codec, fps, uid, frames=files.frames, cues_at=at, size=at + len(cues)
        )
        try:
            _write(video, at, cues)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(video, at)
        else:
            with contextlib.suppress(OSError):
                _write(video, 0, head)


class TrackWriter(TrackFiles):
    """Takes frames, and encodes them."""

    def __init__(self, track: Track, picture: Picture, packed: bool, coding: Coding) -> None:
        super().__init__(track, picture)
        self.address = functools.cache(track.address)
        self._packed, self._coding = packed, coding
        self._encoder: Encoder | delta.DeltaEncoder | None = None

    def _new_encoder(self) -> Encoder | delta.DeltaEncoder:
        if self._coding.codec == delta.NAME:
            return delta.DeltaEncoder(self._picture, self._packed, self._coding.keyframe_interval)
        return Encoder(self._coding, self._picture, self._packed)

    def stage(self, frames: Sequence[bytes], episode_starts: set[int], rests: bool) -> None:
        """Write frames. `episode_starts` holds frame numbers within the track.

        If it then `rests`, a video encoder is freed, and the next frame will be a keyframe.
        """
        done, full = 0, self.track.segment_frames
        while done < len(frames):
            number, first = divmod(self.length + done, full)
            if self._encoder is None or not first:
                self._encoder = self._new_encoder()
            files = self._open if first else None
            files = files or _OpenFiles(self.track.path(number), self._encoder.codec)
            packets, keys = zip(
                *map(self._encoder.encode, frames[done : done + full - first]), strict=True
            )
            flags = [
                key * segment_index.KEYFRAME
                | (frame in episode_starts) * segment_index.EPISODE_START
                for frame, key in enumerate(keys, self.length + done)
            ]
            self._append(files, packets, keys, flags)
            done += len(packets)
        if rests and self._coding.codec != delta.NAME:
            self._encoder = None

    def abort(self) -> bool:
        self._encoder = None
        return super().abort()

    def finish(self) -> None:
        self._encoder = None
        super().finish()
