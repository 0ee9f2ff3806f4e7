"""The frames that a checkpoint carries: saving them, and giving a loader copies of its own.

They are whole segments, as files in a folder or as one run of bytes, beside a manifest:

    version   1
    assigned  Whether frame numbers had been assigned inside the storage
    folders   Where the rows say that their frames are
    segments  How many frames each has, by its name without the suffix
    sizes     With the bytes: the size of each segment's index and of its video, in that order
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lazyclip._io import paths
from lazyclip._pruning.usage import Usage
from lazyclip._record import matroska
from lazyclip._runtime import files
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources import segment_index
from lazyclip._sources.track import CARRIED, INDEX, VIDEO, Track
from lazyclip.errors import DamagedVideoError, VideoAccessError, VideoNotFoundError

VERSION = 1
_MANIFEST = "frames.json"


class Needed(NamedTuple):
    """What some rows need."""

    own: Usage  # The frames that they show.
    around: Usage  # With those of their windows, which may reach past the end of a track.
    assigned: bool = False


class SegmentBytes(NamedTuple):
    path: str  # Without the suffix.
    entries: bytes  # The index file.
    video: bytes


def _is_there(path: str) -> bool:
    """A process that is killed as it begins or deletes a segment leaves an index with no video."""
    return os.path.exists(path + INDEX) and os.path.exists(path + VIDEO)


def _live_path(track: Track, number: int) -> str | None:
    places = (track._replace(folder=now).path(number) for now in paths.candidates(track.folder))
    return next(filter(_is_there, places), None)


def _is_remote(track: Track) -> bool:
    return any(map(paths.is_url, paths.candidates(track.folder)))


def read_segment(path: str) -> SegmentBytes:
    # The index first: a packet is written before its entry.
    return SegmentBytes(path, Path(path + INDEX).read_bytes(), Path(path + VIDEO).read_bytes())


def _find_live(track: Track, number: int, home: str) -> SegmentBytes | None:
    """Where the rows say, or in the loader's own folder."""
    path = _live_path(track, number) or _live_path(track._replace(folder=home), number)
    return None if path is None else read_segment(path)


def missing(own: Usage) -> VideoNotFoundError | None:
    """The error to raise if rows show frames that are not where they say."""
    local = own.where(lambda track: not _is_remote(track))
    gone = [track.path(n) for track, n in local.segments() if not _live_path(track, n)]
    if not gone:
        return None
    return VideoNotFoundError(
        f"The rows need {len(gone):,} segment(s) that are missing, such as {gone[0]}{VIDEO}. If "
        "the folder has moved, call lazyclip.relocate(old_prefix, new_prefix). Otherwise restore "
        "the files, or replace the rows."
    )


def _live_paths(needed: Needed) -> list[str]:
    error = missing(needed.own)
    if error is not None:
        raise error
    found = (_live_path(track, number) for track, number in needed.around.segments())
    return [path for path in found if path is not None]


def _count_frames(index: bytes, path: str) -> int:
    return len(segment_index.parse(index, path)[2]) if index else 0


def _manifest(needed: Needed, segments: dict[str, int]) -> dict[str, Any]:
    folders = sorted({track.folder for track in needed.around.spans})
    manifest = {"version": VERSION, "assigned": needed.assigned, "folders": folders}
    return manifest | {"segments": segments}


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except VideoAccessError:
        raise
    except OSError as error:
        explained = VideoAccessError(
            f"{action} failed: {error}. Check the folder's space and permissions, and try again."
        )
        explained.errno = error.errno
        raise explained from error


def pack(needed: Needed) -> tuple[dict[str, Any], bytearray]:
    """The manifest and the bytes, for a checkpoint that is held in memory."""
    data, segments, sizes = bytearray(), {}, []
    with _explaining("Reading a checkpoint's frames"):
        for path, index, video in map(read_segment, _live_paths(needed)):
            segments[os.path.basename(path)] = _count_frames(index, path)
            sizes.append([len(index), len(video)])
            data += index
            data += video
    return _manifest(needed, segments) | {"sizes": sizes}, data


def _link(source: str, target: str) -> bool:
    """Give a finished file a second name, if the file system can."""
    with contextlib.suppress(OSError):
        if os.path.exists(target) and os.path.samefile(source, target):
            return True
        with files.replacing(target, durable=True) as draft:
            os.link(source, draft)
        return True
    return False


def _add_segment(source: str, folder: Path) -> int:
    """Put a segment in a checkpoint's folder, and return its count of frames."""
    target = str(folder / os.path.basename(source))
    # A link to an open segment would go on growing.
    finished = matroska.is_finished(source + VIDEO)
    index = Path(source + INDEX).read_bytes()
    frames = _count_frames(index, source)
    # The video first, as the index of an earlier copy fits a later video.
    if finished and _link(source + VIDEO, target + VIDEO) and _link(source + INDEX, target + INDEX):
        return frames
    copied = finished and _is_there(target) and Path(target + INDEX).read_bytes() == index
    if copied and os.path.getsize(target + VIDEO) == os.path.getsize(source + VIDEO):
        return frames
    for suffix, data in (VIDEO, Path(source + VIDEO).read_bytes()), (INDEX, index):
        with files.replacing(target + suffix, durable=True) as draft:
            draft.write_bytes(data)
    return frames


def add_files(checkpoint: Path, needed: Needed) -> dict[str, int]:
    """Put the frames beside those that a checkpoint has. Returns each segment's count of them."""
    sources, folder = _live_paths(needed), checkpoint / CARRIED
    with _explaining(f"Saving frames in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        segments = {os.path.basename(path): _add_segment(path, folder) for path in sources}
        files.flush(folder)
    return segments


def finish_files(checkpoint: Path, needed: Needed, segments: dict[str, int]) -> None:
    """Once the rows are written: flush them, list their frames, and drop those of earlier saves."""
    folder = checkpoint / CARRIED
    with _explaining(f"Saving frames in {folder}"):
        for root, subfolders, names in os.walk(checkpoint):
            subfolders[:] = [name for name in subfolders if not name.startswith("lazyclip-")]
            for name in (*names, ""):
                files.flush(os.path.join(root, name))
        with files.replacing(folder / _MANIFEST, durable=True) as draft:
            draft.write_text(json.dumps(_manifest(needed, segments)))
        files.flush(folder)
        for file in folder.iterdir():
            if file.suffix in (VIDEO, INDEX, files.DRAFT) and file.stem not in segments:
                file.unlink()


class CarriedFrames:
    """Those of one checkpoint. One from before they were carried has none."""

    def __init__(
        self,
        name: str,
        manifest: Mapping[str, Any] | None = None,
        read: Callable[[str], SegmentBytes | None] = lambda segment: None,
    ) -> None:
        self.name, self._read = name, read
        manifest = manifest or {"version": VERSION, "assigned": True, "folders": [], "segments": {}}
        refuse_newer(name, manifest["version"], VERSION)
        self.assigned = bool(manifest["assigned"])
        self._counts: Mapping[str, int] = dict(manifest["segments"])
        for folder in manifest["folders"]:
            paths.remember(folder)  # A row has only the digest of a long path.

    @classmethod
    def in_folder(cls, checkpoint: Path) -> CarriedFrames | None:
        folder = checkpoint / CARRIED
        if not folder.is_dir():
            return None

        def read(segment: str) -> SegmentBytes | None:
            path = str(folder / segment)
            return read_segment(path) if _is_there(path) else None

        try:
            return cls(str(checkpoint), json.loads((folder / _MANIFEST).read_bytes()), read)
        except FileNotFoundError:  # The first save to carry frames here was cut short.
            return cls(str(checkpoint), None, read)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise DamagedVideoError(
                f"{folder / _MANIFEST} is damaged. Restore it, or load another checkpoint."
            ) from None

    @classmethod
    def in_memory(cls, manifest: Mapping[str, Any], data: np.ndarray) -> CarriedFrames:
        refuse_newer("The checkpoint", manifest["version"], VERSION)
        places, start = {}, 0
        for segment, (index, video) in zip(manifest["segments"], manifest["sizes"], strict=True):
            places[segment] = start, start + index, start + index + video
            start += index + video

        def read(segment: str) -> SegmentBytes | None:
            if segment not in places:
                return None
            start, middle, stop = places[segment]
            return SegmentBytes(segment, data[start:middle].tobytes(), data[middle:stop].tobytes())

        return cls("The checkpoint", manifest, read)

    def copy(self, needed: Needed, rename: Callable[[Track, int], Track]) -> dict[str, Track]:
        """Check the frames, and write them as new tracks. Returns those, by the old ones' ids."""
        usage = needed.around.where(lambda track: bool(self._counts) or not _is_remote(track))
        tracks = {}
        for named, lanes in usage.by_files().items():
            new = tracks[named.id] = rename(named, 1 + max(track.lane for track in lanes))
            tracks |= {track.id: new.in_lane(track.lane) for track in lanes}
        shown, written = set(needed.own.segments()), list[str]()
        try:
            for track, number in usage.segments():
                name, new = os.path.basename(track.path(number)), tracks[track.id]
                least = max(self._counts.get(name, 0), (track, number) in shown)
                with _explaining(f"Loading frames into {new.folder}"):
                    # Where the rows say, a track may have gone on since the checkpoint was saved.
                    look_further = least or not self._counts
                    segment = self._read(name)
                    if segment is None and look_further:
                        segment = _find_live(track, number, new.folder)
                    if segment is None and least:
                        raise self._lacks(track.path(number))
                    if segment is not None and (least or segment.entries):
                        written.append(new.path(number))
                        _write_as(new.path(number), segment, least)
        except BaseException:
            for path in written:
                for suffix in VIDEO, INDEX:
                    Path(path + suffix).unlink(missing_ok=True)
            raise
        return tracks

    def _lacks(self, path: str) -> VideoNotFoundError:
        if self._counts:
            return VideoNotFoundError(
                f"{self.name} lacks {CARRIED}/{os.path.basename(path)}{VIDEO} or its index, as "
                "after an unfinished copy. Copy the whole checkpoint again, or load another."
            )
        return VideoNotFoundError(
            f"{self.name} carries no frames, and {path}{VIDEO} is missing. It was saved by an "
            f"earlier release, or copied without its {CARRIED}. If the videos have moved, call "
            "lazyclip.relocate(old_prefix, new_prefix), and load it again."
        )


def _write_as(path: str, segment: SegmentBytes, least_frames: int) -> None:
    """Both files of a segment hold a signature of its name, so a copy needs its own."""
    codec, picture, entries = segment_index.parse(segment.entries, segment.path)
    video = memoryview(segment.video)
    places = zip((entries["place"] >> 8).tolist(), entries["size"].tolist(), strict=True)
    checksums = [zlib.crc32(video[start : start + size]) for start, size in places]
    if len(entries) < least_frames or checksums != entries["crc"].tolist():
        raise DamagedVideoError(
            f"{segment.path}{VIDEO} or its index is damaged or cut short, so the checkpoint was "
            "not loaded. Restore it, or load another."
        )
    old, new = segment_index.signature(segment.path), segment_index.signature(path)
    index = segment_index.pack_header(path, codec, picture) + entries.tobytes()
    # The index first: it is what lets pruning find a segment that a crash cut short.
    for suffix, data in (INDEX, index), (VIDEO, segment.video.replace(old, new, 1)):
        with open(path + suffix, "xb") as file:
            file.write(data)
