"""A parquet column of encoded images, as footage whose frame i is row i.

Each row group is a video of keyframes, so the usual reader decodes it.
`Address.extra` is a stored format. Version 1, little-endian:

    version | unit of depth | frames per second | the column's name
"""

from __future__ import annotations

import dataclasses
import io
import struct
import threading
import zlib
from collections.abc import Hashable, Iterable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lazyclip.datasets import depth, files
from lazyclip.datasets.metadata import LeRobotMetadata
from lazyclip.errors import InvalidVideoError, UsageError, VideoChangedError
from lazyclip.video import catalog, limits
from lazyclip.video.address import TABLE_IMAGES, Address
from lazyclip.video.footage import Footage, Video
from lazyclip.video.index import KEY, Index, Ints, Picture
from lazyclip.video.lru import Lru
from lazyclip.video.scan import scan
from lazyclip.video.source import InMemory, Source, Stamp, fingerprint, open_source
from lazyclip.video.threads import no_fork, run_all

_EXTRA = struct.Struct("<BBd")
_VERSION = 1
_MAX_NAME_BYTES = 160

# References hold positions in this table: only ever append to it.
_UNITS = ("not depth", "unstated", "m", "mm")

_MEMORY = limits.Limit("LAZYCLIP_IMAGE_CACHE_BYTES", 1 << 30, "bytes")
# Parquet has no way to read less than a row group, so recent ones are kept, still encoded.
_groups: Lru[NDArray[np.uint8]] = Lru(_MEMORY.default)


def address_of(metadata: LeRobotMetadata, camera: str, path: str) -> Address:
    feature, unit = metadata.features[camera], _UNITS[0]
    with files.expecting(f"{metadata.root}/meta/info.json ({camera})"):
        if depth.is_depth(feature):
            unit = depth.details(feature).get("depth_unit") or "unstated"
        if unit not in _UNITS:
            raise ValueError(f"depth_unit is {unit!r}, not 'm' or 'mm'")
        if len(camera.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"the name is over {_MAX_NAME_BYTES} bytes long")
    source = open_source(path)
    extra = _EXTRA.pack(_VERSION, _UNITS.index(unit), metadata.fps) + camera.encode()
    mark = fingerprint(source, source.stamp().size)
    return Address(path, fingerprint=mark, kind=TABLE_IMAGES, extra=extra)


class _RowGroup(Source):
    """The images of one row group, end to end."""

    def __init__(self, file: Source, footer: Any, column: str, number: int) -> None:
        self.name = f"{file.name} ({column}, row group {number})"
        self._file, self._footer, self._column, self._number = file, footer, column, number
        self._lock = threading.Lock()
        self._key = object()

    def load(self) -> tuple[NDArray[np.uint8], Ints]:
        """The bytes, and where each image starts and the last one ends."""
        pa = files.arrow()
        with files.open_parquet(self._file, self._footer) as parquet, files.expecting(self.name):
            cells = parquet.read_row_group(self._number, [self._column], use_threads=False)[0]
            if pa.types.is_struct(cells.type):
                cells = cells.flatten()[cells.type.names.index("bytes")]
            cells = cells.cast(pa.large_binary())
            cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        if cells.null_count:
            raise InvalidVideoError(
                f"{self.name} has rows without the bytes of an image. Write the dataset again "
                "with its images embedded, or leave the camera out with cameras=."
            )
        _, bounds, data = cells.buffers()
        data = np.frombuffer(data, np.uint8)
        _groups.capacity = _MEMORY.value
        _groups.put(self._key, data, data.nbytes)
        return data, np.frombuffer(bounds, np.int64)[cells.offset :][: len(cells) + 1].copy()

    def _data(self) -> NDArray[np.uint8]:
        with self._lock:
            data = _groups.get(self._key)
            return self.load()[0] if data is None else data

    def stamp(self) -> Stamp:
        return self._file.stamp()

    def read_into(self, start: int, buffer: memoryview) -> int:
        part = self._data()[start : start + len(buffer)]
        buffer[: len(part)] = part.data
        return len(part)

    def open(self) -> BinaryIO:
        return io.BytesIO(self._data().data)


class ImageColumn(Footage):
    def __init__(self, address: Address) -> None:
        if address.extra[0] != _VERSION or address.extra[1] >= len(_UNITS):
            raise UsageError(
                f"The reference to {address.path} comes from a newer lazyclip. Upgrade lazyclip."
            )
        _, unit, self._fps = _EXTRA.unpack_from(address.extra)
        self._unit, self._column = _UNITS[unit], address.extra[_EXTRA.size :].decode()
        self._fingerprint = address.fingerprint
        self._file = open_source(catalog.whereabouts(address))
        self._stamp: Hashable = None
        self._refuse_change()
        with no_fork(), files.open_parquet(self._file) as parquet:
            self._footer = parquet.metadata
        sizes = [self._footer.row_group(n).num_rows for n in range(self._footer.num_row_groups)]
        self._bounds = np.cumsum([0, *sizes])
        self._videos: dict[int, Video] = {}

    def _refuse_change(self) -> None:
        stamp = self._file.stamp()
        if stamp != self._stamp and fingerprint(self._file, stamp.size) != self._fingerprint:
            raise VideoChangedError(
                f"{self._file.name} has changed since the reference was built, so its images may "
                "be other ones. Restore the original file, or load the dataset again."
            )
        self._stamp = stamp

    @property
    def name(self) -> str:
        return f"{self._file.name} ({self._column})"

    @property
    def nbytes(self) -> int:
        return 64 * self.length() + 4096 * len(self._bounds) + 8 * self._footer.serialized_size

    def length(self, at_least: int = 0) -> int:
        return int(self._bounds[-1])

    def seconds(self, frames: Ints) -> NDArray[np.float64]:
        return frames / self._fps

    def split(self, frames: Ints) -> Iterable[tuple[Video, Ints]]:
        groups = self._bounds.searchsorted(frames, "right") - 1
        numbers = np.unique(groups).tolist()
        if new := [number for number in numbers if number not in self._videos]:
            self._refuse_change()
            self._videos.update(zip(new, run_all(self._index, new), strict=True))
        return [(self._videos[n], frames[groups == n] - self._bounds[n]) for n in numbers]

    def _index(self, number: int) -> Video:
        group = _RowGroup(self._file, self._footer, self._column, number)
        with no_fork():
            data, bounds = group.load()
        images = np.split(data, bounds)[1:-1]
        rows = np.arange(len(images), dtype=np.int32)
        index = dataclasses.replace(
            scan(InMemory(images[0].tobytes(), group.name)),
            offsets=bounds[:-1],
            sizes=np.diff(bounds),
            checksums=np.array([zlib.crc32(image.data) for image in images], np.uint32),
            flags=np.full(len(rows), KEY, np.uint8),
            ranks=rows,
            packets=rows,
            ticks=rows,
            entry_packets=rows,
            entry_frames=rows,
            seek_ticks=rows[:0],
            preambles={},
            reusable=True,
        )
        return self._as_depth(group, index) if self._unit != "not depth" else Video(group, index)

    def _as_depth(self, group: Source, index: Index) -> Video:
        stored = index.codec.pixel_format
        if stored.startswith("gray16"):
            return Video(group, index, _WHOLE_METRES if self._unit == "m" else _MILLIMETRES)
        if stored == "grayf32le" and self._unit != "mm":
            picture = Picture(index.picture.height, index.picture.width, 1, "float32")
            return Video(group, dataclasses.replace(index, picture=picture))
        raise InvalidVideoError(
            f"{group.name} holds depth as {stored} (unit: {self._unit}). lazyclip reads 16-bit "
            "integers, and float32 in metres. Convert it, or leave the camera out with cameras=."
        )


_WHOLE_METRES = np.arange(1 << 16, dtype=np.float32)
_MILLIMETRES = _WHOLE_METRES / np.float32(1000)

catalog.register_kind(TABLE_IMAGES, ImageColumn)
