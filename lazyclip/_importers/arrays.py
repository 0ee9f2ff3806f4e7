"""A source's arrays, read when needed, and the images that some of them hold."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lazyclip._importers.limits import MAX_ARRAY_BYTES
from lazyclip._runtime.settings import MAX_FRAME_PIXELS, MAX_FRAMES
from lazyclip.errors import InvalidVideoError, UsageError

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"


class LazyArray(NamedTuple):
    """`read(start, stop)` gives rows of `shape[1:]`, or the bytes of images."""

    origin: str  # Its name in the source.
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]
    gap: str = ""  # Why some of its rows are not in the source, whose library would invent them.

    @classmethod
    def of(cls, origin: str, array: Any, first: int = 0, stop: int | None = None) -> LazyArray:
        """Rows of a NumPy, HDF5 or Zarr array. Read in order, each chunk is unpacked once."""
        stop = array.shape[0] if stop is None else stop
        chunks = getattr(array, "chunks", None) or (1,)
        dtype = np.dtype(array.dtype)
        row_bytes = math.prod(array.shape[1:]) * dtype.itemsize
        MAX_FRAMES.check(stop - first, origin)
        MAX_ARRAY_BYTES.check(max(row_bytes, math.prod(chunks) * dtype.itemsize), origin)
        ahead: list[tuple[int, Any]] = [(-1, ())]

        def read(start: int, end: int) -> np.ndarray:
            start, end = first + start, first + end
            at, held = ahead[0]
            held = held if at == start else ()
            if start + len(held) < end:
                chunk_end = min(stop, -(-end // chunks[0]) * chunks[0])
                MAX_ARRAY_BYTES.check((chunk_end - start) * row_bytes, origin)
                more = array[start + len(held) : chunk_end]
                held = np.concatenate([held, more]) if len(held) else more
            ahead[0] = (end, held[end - start :])
            return held[: end - start] if start < end else array[:0]

        return cls(origin, (stop - first, *array.shape[1:]), dtype, read)

    def whole(self) -> np.ndarray:
        return self.read(0, self.shape[0])

    def then_last_of(self, other: LazyArray) -> LazyArray:
        count, last = self.shape[0], other.shape[0] - 1

        def read(start: int, stop: int) -> np.ndarray:
            blocks = [self.read(start, min(stop, count))] if start < count else []
            if stop > count:
                blocks.append(other.read(last, last + 1))
            if len(blocks) > 1 and holds_images(self):  # Each may be padded to its own width.
                return objects([bytes(row) for block in blocks for row in block])
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

        return self._replace(
            shape=(count + 1, *self.shape[1:]), read=read, gap=self.gap or other.gap
        )


def objects(items: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def first_image(rows: LazyArray) -> bytes:
    """Empty unless they are encoded images: padded uint8, strings, or rows of any length."""
    padded = len(rows.shape) == 2 and rows.dtype == np.uint8
    if not rows.shape[0] or not (padded or (len(rows.shape) == 1 and rows.dtype.kind in "SO")):
        return b""
    first = rows.read(0, 1)[0]
    is_image = isinstance(first, bytes | np.ndarray) and bytes(first[:8]).startswith((JPEG, PNG))
    return bytes(first) if is_image else b""


def holds_images(rows: LazyArray) -> bool:
    return bool(first_image(rows))


def decode_image(data: bytes) -> np.ndarray:
    from PIL import Image

    # Padding would let a JPEG that was cut short decode to a gray remainder.
    if data.startswith(JPEG) and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
        raise ValueError("the JPEG is cut short")
    if not data.startswith((JPEG, PNG)):
        raise ValueError("it is neither JPEG nor PNG")
    try:
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    except Image.DecompressionBombError as error:
        raise ValueError(error) from error
    MAX_FRAME_PIXELS.check(image.height * image.width, "An image")
    return np.asarray(image.convert("RGB") if image.mode in ("P", "1", "CMYK") else image)


def _opaque(name: str, frame: np.ndarray) -> np.ndarray:
    if frame.ndim == 2 or frame.shape[2] not in (2, 4):
        return frame
    if (frame[..., -1] != 255).any():
        raise UsageError(
            f"{name} has transparency, which video can't hold. Leave it out with --cameras."
        )
    return frame[..., :-1]


def decoded(name: str, rows: LazyArray, decode: Callable[[bytes], np.ndarray]) -> LazyArray:
    """The frames of encoded images."""

    def read(start: int, stop: int) -> np.ndarray:
        frames: list[np.ndarray] = []
        for number, data in enumerate(rows.read(start, stop), start):
            try:
                frames.append(_opaque(name, decode(bytes(data))))
            except UsageError:
                raise
            except (OSError, SyntaxError, ValueError) as error:
                raise InvalidVideoError(f"frame {number} of {name} is damaged ({error})") from error
            if frames[-1].shape != frames[0].shape:
                raise InvalidVideoError(f"the frames of {name} change in size or kind")
            MAX_ARRAY_BYTES.check((stop - start) * frames[0].nbytes, name)
        return np.stack(frames)

    try:
        first = read(0, 1)
    except (InvalidVideoError, UsageError):  # Not yet, as the user may leave the camera out.
        first = np.zeros((1, 1, 1, 3), np.uint8)
    return rows._replace(shape=(rows.shape[0], *first.shape[1:]), dtype=first.dtype, read=read)
