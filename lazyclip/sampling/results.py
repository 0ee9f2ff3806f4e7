"""What the loaders return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class VideoMetadata:
    """The source of the frames that `load_video` returns, and which of them it kept.

    Attributes:
        total_num_frames: In the source. They are counted, not read from a header.
        fps: The average rate. None for images and arrays.
        width: Of a frame, after any rotation.
        height: Likewise.
        duration: Of the source, in seconds.
        video_backend: What decoded the frames. None if they were in memory already.
        frames_indices: For each frame returned, its place in the source.
        timestamps: For each frame returned, when it is shown: seconds since the first frame.
    """

    total_num_frames: int
    fps: float | None = None
    width: int | None = None
    height: int | None = None
    duration: float | None = None
    video_backend: str | None = None
    frames_indices: list[int] | None = None
    timestamps: list[float] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.timestamps is None and self.frames_indices is not None and self.fps:
            self.timestamps = [index / self.fps for index in self.frames_indices]


@dataclass(frozen=True)
class VideoInfo:
    """The source of a `SampledVideo`: its average rate if it has one, its length and its size."""

    fps: float | None
    num_frames: int
    width: int
    height: int


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledVideo:
    """What `decode_video_frames` returns.

    Attributes:
        array: The frames, as uint8 `(T, H, W, 3)`.
        indices: Each frame's place in the source.
        timestamps: When each frame is shown: seconds since the first frame.
        info: The source.
    """

    array: np.ndarray = field(repr=False)
    indices: list[int]
    timestamps: list[float]
    info: VideoInfo

    @property
    def frames(self) -> list[np.ndarray]:
        """Each frame, as an `(H, W, 3)` view of `array`."""
        return list(self.array)

    @property
    def images(self) -> list[Image]:
        """Each frame, as a PIL image."""
        from PIL.Image import fromarray

        return [fromarray(frame) for frame in self.array]
