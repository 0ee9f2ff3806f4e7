"""A parquet column of encoded images, as a source whose frame i is row i.

Each row group is a video of keyframes, so the usual reader decodes it.
`Address.extra` is a stored format. Version 1, little-endian:

    version | unit of depth | frames per second | the column's name
"""

from __future__ import annotations

import io
import struct
import threading
import zlib
from collections.abc import Hashable, Iterable
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lazyclip._codec.base import Codec, Picture
from lazyclip._index.index import KEY, Index, Ints
from lazyclip._index.scan import scan
from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._io.source import ByteSource, InMemory, Stamp, fingerprint
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.process import no_fork, per_process
from lazyclip._runtime.settings import IMAGE_CACHE_BYTES
from lazyclip._runtime.threads import run_all
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources import catalog
from lazyclip._sources.address import TABLE_IMAGES, Address
from lazyclip._sources.frame_source import FrameSource, Video
from lazyclip.errors import InvalidVideoError, VideoChangedError

_EXTRA = struct.Struct("<BBd")
_VERSION = 1
_MAX_NAME_BYTES = 160

# Starts the names of the columns that hold each episode's final observation, if it has one.
FINAL = "lazyclip/final/"

# References hold positions in this table: only append to it, and with a new version.
_UNITS = ("not depth", "unstated", "m", "mm")

_WHOLE_METRES = np.arange(1 << 16, dtype=np.float32)
_MILLIMETRES = _WHOLE_METRES / np.float32(1000)

# Parquet has no way to read less than a row group, so recent ones are kept, still encoded.
_groups = per_process(lambda: Lru[NDArray[np.uint8]](0), inherited=True)


def address_of(path: str, column: str, unit: str, fps: float) -> Address:
    """Raises `ValueError` for a unit or a name that an address can't hold."""
    if unit not in _UNITS:
        raise ValueError(f"depth_unit is {unit!r}, not 'm' or 'mm'")
    if len(column.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"the name is over {_MAX_NAME_BYTES} bytes long")
    source = open_source(path)
    extra = _EXTRA.pack(_VERSION, _UNITS.index(unit), fps) + column.encode()
    mark = fingerprint(source, source.stamp().size)
    return Address(path, fingerprint=mark, kind=TABLE_IMAGES, extra=extra)


class _RowGroup(ByteSource):
    """The images of one row group, end to end."""

    def __init__(self, column: ImageColumn, number: int) -> None:
        self.name = f"{column.name}, row group {number}"
        self._column, self._number = column, number
        self._lock = threading.Lock()
        self._key = object()
        # Height and width, if the images hold floats.
        self._float_size: tuple[int, int] | None = None

    def video(self) -> Video:
        with no_fork():
            data, bounds = self._load()
        images = np.split(data, bounds)[1:-1]
        values = None
        if self._float_size:
            height, width = self._float_size
            codec = Codec("rawvideo", width, height, "grayf32le")
            picture = Picture(height, width, 1, "float32")
        else:
            first = scan(InMemory(images[0].tobytes(), self.name))
            codec, picture = first.codec, first.picture
            if self._column.unit != "not depth":
                if not codec.pixel_format.startswith("gray16"):
                    raise InvalidVideoError(
                        f"{self.name} holds depth as {codec.pixel_format}, not as 16-bit integers "
                        "or floats. Convert it, or leave the camera out with cameras=."
                    )
                values = _WHOLE_METRES if self._column.unit == "m" else _MILLIMETRES
        rows = np.arange(len(images), dtype=np.int32)
        index = Index(
            codec,
            picture,
            1 / Fraction(self._column.fps).limit_denominator(1001),
            offsets=bounds[:-1],
            sizes=np.diff(bounds),
            checksums=np.array([zlib.crc32(image.data) for image in images], np.uint32),
            flags=np.full(len(rows), KEY, np.uint8),
            ranks=rows,
            packets=rows,
            ticks=rows,
            entry_packets=rows,
            entry_frames=rows,
        )
        return Video(self, index, values, origin=self._column.stamp)

    def _load(self) -> tuple[NDArray[np.uint8], Ints]:
        """The bytes, and where each image starts and the last one ends."""
        cells = self._column.read(self._number)
        if cells.null_count:
            raise InvalidVideoError(
                f"{self.name} has rows without the bytes of an image. Write the dataset again "
                "with its images embedded, or leave the camera out with cameras=."
            )
        data = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
        bounds = np.frombuffer(cells.buffers()[1], np.int64)[cells.offset :][: len(cells) + 1]
        if self._column.unit != "not depth":
            metres = self._floats(np.split(data, bounds)[1:-1])
            if metres is not None:
                self._float_size = (metres.shape[1], metres.shape[2])
                data, bounds = metres.ravel().view(np.uint8), np.arange(len(bounds))
                bounds *= metres[0].nbytes
        _groups().capacity = IMAGE_CACHE_BYTES.value
        _groups().put(self._key, data, data.nbytes)
        return data, bounds.copy()

    def _floats(self, images: list[NDArray[np.uint8]]) -> NDArray[np.float32] | None:
        """FFmpeg can't read a TIFF of floats, so those are unpacked here to raw video."""
        from PIL import Image

        try:
            opened = [Image.open(io.BytesIO(images[0].data))]
            if opened[0].mode != "F":
                return None
            opened += [Image.open(io.BytesIO(image.data)) for image in images[1:]]
            values = np.stack([np.asarray(image) for image in opened], dtype=np.float32)
        except (OSError, TypeError, ValueError) as error:
            raise InvalidVideoError(
                f"{self.name} has a depth image that can't be read ({error}). Restore the file."
            ) from error
        return values / np.float32(1000) if self._column.unit == "mm" else values

    def _data(self) -> NDArray[np.uint8]:
        with self._lock:
            data = _groups().get(self._key)
            return self._load()[0] if data is None else data

    def stamp(self) -> Stamp:
        return self._column.file.stamp()

    def read_into(self, start: int, buffer: memoryview) -> int:
        part = self._data()[start : start + len(buffer)]
        buffer[: len(part)] = part.data
        return len(part)

    def open(self) -> BinaryIO:
        return io.BytesIO(self._data().data)


class ImageColumn(FrameSource):
    def __init__(self, address: Address) -> None:
        refuse_newer(f"The reference to {address.path}", address.extra[0], _VERSION)
        _, unit, self.fps = _EXTRA.unpack_from(address.extra)
        self.unit, self._column = _UNITS[unit], address.extra[_EXTRA.size :].decode()
        self.file = open_source(catalog.whereabouts(address))
        self._fingerprint = address.fingerprint
        self.stamp: Hashable = None
        self._refuse_change()
        with no_fork(), files.open_parquet(self.file) as parquet:
            self._footer = parquet.metadata
        sizes = [self._footer.row_group(n).num_rows for n in range(self._footer.num_row_groups)]
        self._bounds = np.cumsum([0, *sizes])
        self._videos: dict[int, Video] = {}

    def _refuse_change(self) -> None:
        stamp = self.file.stamp()
        if stamp != self.stamp and fingerprint(self.file, stamp.size) != self._fingerprint:
            raise VideoChangedError(
                f"{self.file.name} has changed since the reference was built, so its images may "
                "be other ones. Restore the original file, or load the dataset again."
            )
        self.stamp = stamp

    def read(self, group: int) -> Any:
        """A row group's images, as one Arrow array of bytes."""
        self._refuse_change()
        pa = files.arrow()
        with files.open_parquet(self.file, self._footer) as parquet, files.expecting(self.name):
            cells = parquet.read_row_group(group, [self._column], use_threads=False)[0]
            if pa.types.is_struct(cells.type):
                cells = cells.flatten()[cells.type.get_field_index("bytes")]
            cells = cells.cast(pa.large_binary())
            if self._column.startswith(FINAL) and 0 < cells.null_count < len(cells):
                # No reference points at an episode that has no final observation.
                cells = cells.fill_null(cells.drop_null()[0])
            return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()

    @property
    def name(self) -> str:
        return f"{self.file.name} ({self._column})"

    @property
    def nbytes(self) -> int:
        return 64 * self.length() + 4096 * len(self._bounds) + 8 * self._footer.serialized_size

    def length(self, at_least: int = 0) -> int:
        return int(self._bounds[-1])

    def seconds(self, frames: Ints) -> NDArray[np.float64]:
        return frames / self.fps

    def split(self, frames: Ints) -> Iterable[tuple[Video, Ints]]:
        groups = self._bounds.searchsorted(frames, "right") - 1
        numbers = np.unique(groups).tolist()
        new = [number for number in numbers if number not in self._videos]
        videos = run_all(lambda number: _RowGroup(self, number).video(), new)
        self._videos.update(zip(new, videos, strict=True))
        return [(self._videos[n], frames[groups == n] - self._bounds[n]) for n in numbers]
