"""A dataset's episodes as a few *parts*: flat arrays, which processes map from the cache folder.

A part holds the columns of its episodes, and for each camera a row per episode. It is a cache, not
a stored format. Its `marks` are the exception: pickles hold a digest of them.

The folder has one part for each block of a dataset. That part grows to hold all the episodes,
columns and cameras that have been asked for, so other choices make no other copies.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from lazyclip._index import arrays as stored
from lazyclip._index.index import Ints
from lazyclip._io import files, paths
from lazyclip._io.locate import open_source
from lazyclip._io.progress import map_files, progress
from lazyclip._io.source import Stamp
from lazyclip._lerobot import layout
from lazyclip._lerobot.depth import image_unit
from lazyclip._lerobot.metadata import Files, LeRobotMetadata
from lazyclip._lerobot.table import StepTable
from lazyclip._reference import record as records
from lazyclip._reference.rows import group_rows, numbered
from lazyclip._runtime import cache_folder
from lazyclip._runtime.files import Lock, locked
from lazyclip._runtime.settings import cache_root
from lazyclip._sources import catalog, images
from lazyclip._sources.address import Address
from lazyclip.errors import InvalidVideoError, LazyClipError

# Raise this whenever reading a dataset would give other parts. Older entries are then ignored.
_FOLDER = "datasets-2"
PART_STEPS = 1 << 20
# A part holds all the episodes of its block, for any rank to use, if this share of it is wanted.
_WORTH_SHARING = 1 / 16
_FEW_STEPS = 1 << 16  # Reading these takes too little time to be worth sharing.


class ColumnBlock(NamedTuple):
    """`arrays` has, for episodes in ascending order:

    positions           where each is in the metadata
    marks/NAME          for each episode, a checksum of a column of numbers or of a camera
    numbers/COLUMN      a value per step
    objects/COLUMN      an Arrow stream, for a column that holds anything else
    records/CAMERA      the record of each file
    clips/CAMERA        for each episode: its file, its first frame, and the stop of its stretch
    frames/CAMERA       each step's frame, if any episode's rows are not consecutive frames
    """

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def remarks(self) -> list[layout.Remark]:
        return [layout.Remark(*remark) for remark in self.header["remarks"]]


def record_of(address: Address) -> np.ndarray:
    return np.frombuffer(records.pack(address, records.Defaults()), np.uint8)


def image_address(metadata: LeRobotMetadata, camera: str, path: str, column: str) -> Address:
    with files.expecting(f"{metadata.root}/meta/info.json ({camera})"):
        return images.address_of(path, column, image_unit(metadata.features[camera]), metadata.fps)


class PartReader:
    def __init__(self, metadata: LeRobotMetadata, cameras: list[str], names: Sequence[str]) -> None:
        self._metadata, self._cameras, self._names = metadata, cameras, list(names)
        if cameras and "timestamp" in metadata.features and "timestamp" not in names:
            self._names.append("timestamp")  # It helps to say which frame a row has.
        self._claims = layout.claims_of(metadata, cameras)
        self._data = metadata._files("data_path", "data")
        self._lengths = metadata._episodes["length"]

    def read(self, selected: Ints, *, shared: bool) -> list[ColumnBlock]:
        """Parts that hold at least the episodes at the positions `selected`."""
        lengths = self._lengths
        blocks = (np.cumsum(lengths) - lengths) // PART_STEPS
        wanted = [positions for _, positions in group_rows(blocks, np.sort(selected))]
        if not shared:
            return [self.build(positions) for positions in wanted]
        widen = lengths[selected].sum() > _FEW_STEPS and not paths.is_url(self._metadata.root)
        parts: dict[int, ColumnBlock | None] = {}
        with progress("Reading the dataset", len(wanted), "part") as advance:
            # First the parts that no other process is reading, so that ranks share the work.
            for wait in (False, True):
                for number, positions in enumerate(wanted):
                    if parts.get(number) is not None:
                        continue
                    block = np.flatnonzero((blocks == blocks[positions[0]]) & (lengths > 0))
                    share = lengths[positions].sum() / lengths[block].sum()
                    widest = block if widen and share >= _WORTH_SHARING else positions
                    parts[number] = self._shared(positions, widest, block, wait)
                    advance(parts[number] is not None)
        return [part for part in parts.values() if part is not None]

    def _shared(self, positions: Ints, widest: Ints, block: Ints, wait: bool) -> ColumnBlock | None:
        """None if another process is reading it, and `wait` is false."""
        subject = ascii((self._metadata.root, int(self._lengths[: block[0]].sum()) // PART_STEPS))
        name = f"{_FOLDER}/{hashlib.blake2b(subject.encode(), digest_size=16).hexdigest()}"
        part = stored.load(name, _parse)
        if part and self._is_served_by(part, positions):
            return part
        with _lock(name, wait) as mine:
            if not mine:
                return None
            part = stored.load(name, _parse)
            if part and self._is_served_by(part, positions):
                return part
            reader = self._with_contents_of(part) if part else self
            if part:
                widest = np.union1d(widest, np.intersect1d(part.arrays["positions"], block))
            try:
                part = reader._build_with_state(widest)
            except LazyClipError:  # The fault may be in what only others have asked for.
                if reader is self and len(widest) == len(positions):
                    raise
                part = self._build_with_state(positions)
            if part.header["state"] is None:
                return part
            cache_folder.store(name, stored.to_bytes(*part))
            mapped = stored.load(name, _parse)
            return mapped if mapped and mapped.header["state"] == part.header["state"] else part

    def _with_contents_of(self, part: ColumnBlock) -> PartReader:
        metadata = self._metadata
        held = part.header["state"]
        wanted = {*self._cameras, *self._names}
        others = [name for name in metadata.features if name in held and name not in wanted]
        cameras = [name for name in others if name in metadata.cameras]
        names = [name for name in others if name not in cameras]
        with suppress(LazyClipError):
            if others:
                return PartReader(metadata, self._cameras + cameras, self._names + names)
        return self

    def _build_with_state(self, positions: Ints) -> ColumnBlock:
        state = self._state(positions)  # First, so that a change during the reading is noticed.
        part = self.build(positions)
        return part._replace(header=part.header | {"state": state})

    def _is_served_by(self, part: ColumnBlock, positions: Ints) -> bool:
        held, others = part.arrays["positions"], part.header["unnamed"]
        if held[-1] >= len(self._lengths) or not np.isin(positions, held).all():
            return False
        state = self._state(held)
        is_current = state and state.items() <= part.header["state"].items()
        return bool(is_current) and self._stamps(list(others)) == others

    def local_video_stamps(self, positions: Ints) -> dict[str, Stamp]:
        if paths.is_url(self._metadata.root):
            return {}
        found: dict[str, Any] = {}
        for claims in self._claims.values():
            found |= self._stamps_of(claims.files, positions)
        return {path: Stamp(*stamp) for path, stamp in found.items() if stamp}

    def _stamps_of(self, table: Files, positions: Ints) -> dict[str, Any]:
        return self._stamps([table.paths[at] for at in np.unique(table.which[positions])])

    def _stamps(self, names: list[str]) -> dict[str, Any]:
        def stamp(path: str) -> Any:
            with suppress(LazyClipError):
                return list(open_source(path).stamp())
            return None

        # On a local disk, threads would only contend for the GIL.
        return dict(zip(names, map_files(stamp, names, threads=1), strict=True))

    def _state(self, positions: Ints) -> dict[str, str] | None:
        """Digests of all that the rows ("") and each column and camera are made from.

        None if a change could go unnoticed.
        """
        metadata, stamps = self._metadata, self._stamps_of(self._data, positions)
        facts = [metadata._episodes["episode_index"], self._lengths, metadata._has_final]
        rows = [positions, *(column[positions] for column in facts)]
        state = {"": _digest([metadata.version, metadata.fps, stamps], rows)}
        state |= {name: _digest(metadata.features[name]) for name in self._cameras + self._names}
        for camera, claims in self._claims.items():
            which, videos = claims.files.which, self._stamps_of(claims.files, positions)
            sharing = np.isin(which, which[positions])
            columns = (*facts, which, claims.start_seconds, claims.stop_seconds)
            sources = [state[camera], videos, catalog.last_miscount().hex()]
            state[camera] = _digest(sources, [column[sharing] for column in columns])
            stamps |= videos
        return None if any(stamp and not stamp[1] for stamp in stamps.values()) else state

    def place(self, positions: Ints) -> tuple[StepTable, layout.VideoLayout]:
        """Read the rows, and find their frames. The faults of videos are returned, not raised."""
        metadata = self._metadata
        pictures = [camera for camera in self._cameras if camera not in self._claims]
        table = StepTable(metadata, positions, self._data, self._names, pictures)
        times = table.columns.get("timestamp")
        unknown = times is None or times.ndim != 1
        if unknown:
            times = _rows_within(self._lengths[positions]) / metadata.fps
        found = layout.check(metadata, positions, self._cameras, self._claims, times)
        if unknown:
            found.faults.extend(_not_by_position(found))
        return table, found

    def build(self, positions: Ints) -> ColumnBlock:
        table, found = self.place(positions)
        found.raise_faults()
        arrays = {f"numbers/{name}": values for name, values in table.columns.items()}
        for name, values in table.columns.items():
            arrays[f"marks/{name}"] = checksums(found.lengths, [values])
        arrays |= {f"objects/{name}": _serialised(v) for name, v in table.objects.items()}
        for camera in self._cameras:
            addresses, clips, frames = self._clips(camera, table, found)
            arrays[f"records/{camera}"] = np.stack([record_of(address) for address in addresses])
            arrays[f"clips/{camera}"] = clips
            contents = np.frombuffer(b"".join(address.fingerprint for address in addresses), "<u4")
            firsts: Ints = np.repeat(clips[:, 1], found.lengths)
            if frames is not None:
                arrays[f"frames/{camera}"] = frames
            each = firsts + _rows_within(found.lengths) if frames is None else frames
            numbering = checksums(found.lengths, [each.astype("<i4")])
            arrays[f"marks/{camera}"] = numbering + contents[::2][clips[:, 0]]
        named = {self._data.paths[at] for at in self._data.which[positions].tolist()}
        tasks = table.columns.get("task_index")
        header = {
            "remarks": found.remarks,
            "unnamed": self._stamps([path for path in table.paths if path not in named]),
            "tasks": [] if tasks is None else np.unique(tasks).tolist(),
        }
        return ColumnBlock(header, arrays | {"positions": positions})

    def _clips(
        self, camera: str, table: StepTable, found: layout.VideoLayout
    ) -> tuple[list[Address], Ints, Ints | None]:
        if camera not in found.clips:
            file, first = table.first_rows()
            used, places = np.unique(file, return_inverse=True)
            addresses = [
                image_address(self._metadata, camera, table.paths[n], camera) for n in used
            ]
            return addresses, np.stack([places, first, first + found.lengths], 1), None
        clips = found.clips[camera]
        videos, which = numbered([(clip.address, clip.frames_in_file) for clip in clips])
        # The count came from a header. With it, a scan can tell if it numbers frames otherwise.
        addresses = [address._replace(extra=n.to_bytes(4, "little")) for address, n in videos]
        bounds = np.column_stack([which, [(clip.first, clip.stop) for clip in clips]])
        if all(clip.frames is None for clip in clips):
            return addresses, bounds, None
        each = [c.first + np.arange(c.length) if c.frames is None else c.frames for c in clips]
        return addresses, bounds, np.concatenate(each).astype(np.int32)


def _parse(data: bytes | memoryview, checked: bool = False) -> ColumnBlock | None:
    with suppress(ValueError, KeyError, TypeError):
        return ColumnBlock(*stored.from_bytes(data, checked=checked))
    return None


def _digest(values: Any, arrays: Sequence[np.ndarray] = ()) -> str:
    digest = hashlib.blake2b(json.dumps(values).encode(), digest_size=16)
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()


def _not_by_position(found: layout.VideoLayout) -> Iterator[layout.Fault]:
    """Without timestamps, nothing says that rows skip frames."""
    for clip in (clip for clips in found.clips.values() for clip in clips):
        if clip.frames is not None:
            error = InvalidVideoError(
                f"{clip.path}, episode {clip.episode}: the video has {clip.stop - clip.first} "
                f"frames for its {clip.length} rows, they are not {found.metadata.fps:g} per "
                "second like the rows, and the dataset has no timestamps. Restore the dataset."
            )
            yield layout.Fault([clip.episode], error)


def _rows_within(lengths: Ints) -> Ints:
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def checksums(lengths: Ints, columns: Sequence[np.ndarray]) -> np.ndarray:
    stops = np.cumsum(lengths).tolist()
    spans, sums = list(zip([0, *stops], stops, strict=False)), [0] * len(stops)
    for column in columns:
        sums = [zlib.crc32(column[a:b].data, n) for (a, b), n in zip(spans, sums, strict=True)]
    return np.array(sums, np.uint32)


def _serialised(values: Any) -> np.ndarray:
    pa = files.arrow()
    batch, sink = pa.record_batch([values], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def deserialised(data: np.ndarray) -> Any:
    """An Arrow array that views `data`."""
    pa = files.arrow()
    return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()[0]


@contextmanager
def _lock(name: str, wait: bool) -> Iterator[bool]:
    """Yields false if another process has the lock. Where there are no locks, each reads alone."""
    path, result = cache_root() / f"{name}.lock", Lock.UNSUPPORTED
    with ExitStack() as stack:
        with suppress(OSError):
            cache_folder.make_folder(path.parent)
            result = stack.enter_context(locked(path, wait=wait))
        yield result is not Lock.BUSY
