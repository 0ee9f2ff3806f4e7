"""The form that a camera's frames had in the buffer that a dataset was saved from.

A stored format, which docs/formats/written-datasets.md gives.
"""

from __future__ import annotations

import math
import struct
import zlib
from typing import NamedTuple

import numpy as np

from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._lerobot.extension import NUMBER_DTYPES
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._observations.stacking import MOST_DEPTH
from lazyclip._runtime.settings import MAX_FRAME_PIXELS

# Starts the names of the columns that hold the older frames of each episode's first stack.
LEAD = "lazyclip/lead/"
# How floats were made of 256 levels: the precision of the arithmetic, and what it did.
FLOAT_FORMS = ("float32 / 255", "float32", "float32 * (1 / 255)", "float64 / 255")
_SIZE = struct.Struct("<II")


class SavedFrames(NamedTuple):
    """The defaults describe a frame as references decode it."""

    channels: int = 3
    channel_axis: int | None = 0  # Of one frame: 0, 2, or None if it has no such axis.
    dtype: str = "uint8"
    floats: str | None = None  # One of FLOAT_FORMS, unless it is depth.
    millimetres: bool = False
    # An observation is this many consecutive frames along `axis`, which may be an axis of its own.
    depth: int = 1
    axis: int = 0
    own_axis: bool = False


def saved_frames(metadata: LeRobotMetadata) -> dict[str, SavedFrames]:
    with files.expecting(f"{metadata._extension.path} (frames)"):
        listed = metadata._extension.frames
        found = {name: SavedFrames(**fields) for name, fields in listed.items()}
        for name, saved in found.items():
            rank = 2 + (saved.channel_axis is not None) + bool(saved.own_axis)
            checks = (
                saved.channels in (1, 3) and saved.channel_axis in (0, 2, None),
                NUMBER_DTYPES.fullmatch(saved.dtype) and saved.floats in (None, *FLOAT_FORMS),
                saved.depth in range(1, MOST_DEPTH + 1) and saved.axis in range(rank),
            )
            if not all(checks):
                raise ValueError(f"{name} is described as {saved}")
    return found


def pack_lead(frames: np.ndarray) -> bytes:
    """With its own size, as `lazyclip optimize` resizes only the videos."""
    return _SIZE.pack(*frames.shape[1:3]) + zlib.compress(frames.tobytes())


class Leads:
    """The frames from before each episode that its first stacks show."""

    def __init__(self, metadata: LeRobotMetadata, camera: str, saved: SavedFrames) -> None:
        self._name = f"{metadata.root}/meta/episodes ({LEAD}{camera})"
        self._packed: dict[int, bytes | None] = {}
        self._saved, is_video = saved, metadata.features[camera]["dtype"] == "video"
        self._dtype = np.dtype(np.uint8 if is_video else "<f4")
        for path in metadata._episode_files():
            with files.open_parquet(open_source(path)) as parquet:
                if LEAD + camera in parquet.schema_arrow.names:
                    table = parquet.read(["episode_index", LEAD + camera], use_threads=False)
                    self._packed.update(
                        zip(table[0].to_pylist(), table[1].to_pylist(), strict=True)
                    )

    def of(self, episode: int) -> np.ndarray | None:
        """`[depth - 1, H, W, C]`, as frames are decoded. None if they repeat the first frame."""
        packed = self._packed.get(episode)
        if packed is None:
            return None
        with files.expecting(self._name):
            try:
                height, width = _SIZE.unpack_from(packed)
                MAX_FRAME_PIXELS.check(height * width, self._name)
                shape = (self._saved.depth - 1, height, width, self._saved.channels)
                size = math.prod(shape) * self._dtype.itemsize
                data = zlib.decompressobj().decompress(packed[_SIZE.size :], size + 1)
            except (struct.error, zlib.error) as error:
                raise ValueError(error) from error
            return np.frombuffer(bytearray(data), self._dtype).reshape(shape)
