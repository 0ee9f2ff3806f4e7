"""Adds a source's arrays to an episode: as a camera, a column of numbers, or text."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyclip._writing import pixels
from lazyclip._writing.episode import OBSERVATION, Episode, camera_name, column_name
from lazyclip.errors import InvalidVideoError, UsageError

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


class LazyArray:
    """A lazy array: `read(start, stop)` gives rows of `shape[1:]`, or the bytes of images."""

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, read: Callable[[int, int], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self.read = shape, np.dtype(dtype), read

    @classmethod
    def of(cls, array: Any, first: int = 0, stop: int | None = None) -> LazyArray:
        """Rows of a NumPy, HDF5 or Zarr array. Read in order, each chunk is unpacked once."""
        stop = array.shape[0] if stop is None else stop
        chunk = (getattr(array, "chunks", None) or (1,))[0]
        ahead: list[tuple[int, Any]] = [(-1, ())]

        def read(start: int, end: int) -> np.ndarray:
            start, end = first + start, first + end
            at, held = ahead[0]
            held = held if at == start else ()
            if start + len(held) < end:
                more = array[start + len(held) : min(stop, -(-end // chunk) * chunk)]
                held = np.concatenate([held, more]) if len(held) else more
            ahead[0] = (end, held[end - start :])
            return held[: end - start] if start < end else array[:0]

        return cls((stop - first, *array.shape[1:]), array.dtype, read)

    def then(self, other: LazyArray) -> LazyArray:
        """These rows, and `other`'s after them."""
        count = self.shape[0]

        def read(start: int, stop: int) -> np.ndarray:
            blocks = [self.read(start, min(stop, count))] if start < count else []
            if stop > count:
                blocks.append(other.read(max(0, start - count), stop - count))
            if len(blocks) > 1 and holds_images(self):  # Each may be padded to its own width.
                return objects([bytes(row) for block in blocks for row in block])
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

        return LazyArray((count + other.shape[0], *self.shape[1:]), self.dtype, read)


def objects(items: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def holds_images(rows: LazyArray) -> bool:
    """Encoded ones: padded rows of uint8, strings of fixed width, or rows of any length."""
    padded = len(rows.shape) == 2 and rows.dtype == np.uint8
    if not rows.shape[0] or not (padded or (len(rows.shape) == 1 and rows.dtype.kind in "SO")):
        return False
    first = rows.read(0, 1)[0]
    return isinstance(first, bytes | np.ndarray) and bytes(first[:8]).startswith(_SIGNATURES)


def decode_image(data: bytes) -> np.ndarray:
    from PIL import Image

    # Padding would let a JPEG that was cut short decode to a gray remainder.
    if data.startswith(_SIGNATURES[0]) and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
        raise ValueError("the JPEG is cut short")
    if not data.startswith(_SIGNATURES):
        raise ValueError("it is neither JPEG nor PNG")
    image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    return np.asarray(image.convert("RGB") if image.mode in ("P", "1", "CMYK") else image)


def _opaque(name: str, frame: np.ndarray) -> np.ndarray:
    if frame.ndim == 2 or frame.shape[2] not in (2, 4):
        return frame
    if (frame[..., -1] != 255).any():
        raise UsageError(
            f"{name} has transparency, which video can't hold. Leave it out with --cameras."
        )
    return frame[..., :-1]


def add_images(
    episode: Episode,
    name: str,
    rows: LazyArray,
    decode: Callable[[bytes], np.ndarray] = decode_image,
) -> None:
    def read(start: int, stop: int) -> np.ndarray:
        frames = []
        for number, data in enumerate(rows.read(start, stop), start):
            try:
                frame = decode(bytes(data))
            except (OSError, SyntaxError, ValueError) as error:
                raise InvalidVideoError(f"frame {number} of {name} is damaged ({error})") from error
            frames.append(_opaque(name, frame))
        return np.stack(frames)

    add_camera(episode, name, rows.shape[0], read)


def add_camera(
    episode: Episode, name: str, length: int, read: Callable[[int, int], np.ndarray]
) -> None:
    if (feature := camera_name(name)) in episode.cameras:
        raise UsageError(f"Two cameras would both be named {feature}. Rename one in the source.")
    episode.cameras[feature] = pixels.frames_of(name, length, read)


def add_observation(episode: Episode, name: str, rows: LazyArray, camera: str = "") -> None:
    """`name` has no prefix. `camera` replaces it, if the rows are frames."""
    if holds_images(rows):
        add_images(episode, camera or name, rows)
    elif pixels.is_camera(name, rows.shape[1:], rows.dtype):
        add_camera(episode, camera or name, rows.shape[0], rows.read)
    else:
        add_column(episode, OBSERVATION + name, rows)


def add_column(episode: Episode, name: str, rows: LazyArray) -> None:
    """Empty columns are dropped, and those that LeRobot can't hold are noted."""
    if 0 in rows.shape[1:] or not rows.shape[0]:
        return
    values = rows.read(0, rows.shape[0])
    if values.dtype.kind in "biuf":
        episode.columns[column_name(name)] = values
        if values.dtype == np.uint8 and values.ndim > 3 and name.startswith(OBSERVATION):
            episode.notes.append(
                f"{name} has the shape {list(values.shape[1:])}, which is not that of a gray or "
                "RGB frame, so it is kept as numbers."
            )
    elif values.ndim == 1 and isinstance(values[0], str | bytes) and not holds_images(rows):
        episode.columns[column_name(name, True)] = objects([*map(text, values[: episode.length])])
    else:
        leave_out(episode, name, "it is neither numbers of one shape nor text")


def add_extra(episode: Episode, name: str, rows: LazyArray) -> None:
    """Add an array that the format does not define, if it has a row for each step."""
    if 0 in rows.shape:
        return
    if rows.shape[0] != episode.length:
        leave_out(episode, name, "it has no row for each step")
    else:
        add_column(episode, name, rows)


def leave_out(episode: Episode, name: str, reason: str) -> None:
    episode.notes.append(f"{name} is left out, as {reason}.")
