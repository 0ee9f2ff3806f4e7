"""What an address opens to: numbered frames, held by one video or spread over several."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import Index, Ints
from lazyclip._io.source import ByteSource
from lazyclip.errors import FrameIndexError


class FrameSource(ABC):
    """Shared between threads, and kept in the catalog's memory."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Roughly the memory that keeping this open takes."""

    @abstractmethod
    def length(self, at_least: int = 0) -> int:
        """The count of frames. A source that grows looks again if it knows of too few."""

    @abstractmethod
    def split(self, frames: Ints) -> Iterable[tuple[Video, Ints]]:
        """Cut ascending `frames` into consecutive parts, each renumbered for its video."""

    @abstractmethod
    def seconds(self, frames: Ints) -> NDArray[np.float64]:
        """When each frame is shown, counted from the first."""

    def episode_stops(self, frames: Ints) -> Ints:
        """Where each frame's episode stops, for references that left that open."""
        return np.full_like(frames, self.length())

    def resolve(self, frames: Ints) -> Ints:
        """Check that `frames` exist, and count negative ones from the end."""
        return resolve_frames(frames, self.length(int(frames.max(initial=-1)) + 1), self.name)


def resolve_frames(frames: Ints, length: int, name: str) -> Ints:
    lowest, highest = int(frames.min(initial=0)), int(frames.max(initial=-1))
    if lowest < -length or highest >= length:
        raise FrameIndexError(
            f"{name} has {length} frames, so frame {highest if highest >= length else lowest} "
            "is out of range. Check that the table and the video have the same length."
        )
    return np.where(frames < 0, frames + length, frames) if lowest < 0 else frames


@dataclass(eq=False)
class Video(FrameSource):
    """One indexed stream."""

    source: ByteSource
    index: Index
    # If set, callers get values[sample] in place of each sample, such as metres for a code.
    values: NDArray[np.float32] | None = None
    stream: int | None = None  # As its address names it.
    # The state of the file that it was opened on, if its reference has no digest of the packets.
    origin: Hashable = None
    # Takes this one's place if its packets belie the sample tables that it was indexed from.
    scanned: Video | None = field(default=None, init=False, repr=False)

    @functools.cached_property
    def undamaged(self) -> NDArray[np.bool_]:
        """Which packets PyAV has found whole, for decoders that can't tell."""
        return np.zeros(len(self.index.flags), bool)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def nbytes(self) -> int:
        return self.index.nbytes

    def length(self, at_least: int = 0) -> int:
        return len(self.index)

    def split(self, frames: Ints) -> Iterable[tuple[Video, Ints]]:
        return [(self, frames)]

    def seconds(self, frames: Ints) -> NDArray[np.float64]:
        return self.index.seconds(frames)

    def version(self) -> Hashable:
        """Decoded frames may be served from memory for as long as this stays the same."""
        return self.source.version()
