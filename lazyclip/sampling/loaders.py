"""One call that chooses frames and decodes only those."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._runtime.arguments import whole_number
from lazyclip.errors import FrameIndexError, UsageError
from lazyclip.sampling import _checks
from lazyclip.sampling._inputs import VideoInput, open_frames
from lazyclip.sampling.results import SampledVideo, VideoInfo, VideoMetadata
from lazyclip.sampling.rules import default_sample_indices_fn, plan_frame_indices


@contextmanager
def _naming(frames: VideoInput) -> Iterator[None]:
    """Rules know only a count of frames, so add the file to what they raise."""
    try:
        yield
    except (UsageError, FrameIndexError) as error:
        raise type(error)(f"{frames.name}: {error}") from None


def load_video(
    video: Any,
    num_frames: int | None = None,
    fps: float | None = None,
    backend: str = "auto",
    sample_indices_fn: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> tuple[np.ndarray, VideoMetadata]:
    """Return chosen frames as uint8 `(T, H, W, 3)`, and where they lie in the video.

    Args:
        video: A path, a URL, the bytes of a file, a folder of images (as a URL, it ends in a
            slash), an array, a sequence of frames, or a `VideoClipRef`.
        num_frames: Take exactly this many, by `default_sample_indices_fn`.
        fps: Take this many per second. With neither, take every frame.
        backend: "pyav", "torchcodec" or "auto".
        sample_indices_fn: Replaces `num_frames` and `fps`. It is called with the `VideoMetadata`
            and `kwargs`, and returns indices in any order, which may repeat.
    """
    if sample_indices_fn is None:
        if num_frames is not None and fps is not None:
            raise UsageError("num_frames and fps are mutually exclusive. Pass one of them.")
        if kwargs:
            raise UsageError(
                f"load_video has no argument {next(iter(kwargs))!r}, and no sample_indices_fn to "
                "pass it to. Check its spelling."
            )
    reader = Reader(backend=backend)
    frames = open_frames(video)
    height, width = frames.size
    duration = frames.length / frames.fps if frames.fps else None
    source = VideoMetadata(
        frames.length, frames.fps, width, height, duration, frames.backend(reader)
    )
    if sample_indices_fn is None:
        with _naming(frames):
            indices = default_sample_indices_fn(source, num_frames, fps)
    else:
        chosen = sample_indices_fn(source, **kwargs)
        indices = _checks.returned_indices(chosen, "sample_indices_fn", frames.length, frames.name)
    seconds = frames.seconds(indices)
    return frames.read(indices, reader), dataclasses.replace(
        source,
        frames_indices=indices.tolist(),
        timestamps=None if seconds is None else seconds.tolist(),
    )


def decode_video_frames(
    source: Any,
    *,
    num_frames: int | None = None,
    target_fps: float | None = None,
    sampling: Literal["uniform", "walk"] = "uniform",
    start_frame: int | None = None,
    end_frame: int | None = None,
    min_frames: int = 1,
    max_frames: int | None = None,
    rounding: Literal["round", "floor"] = "round",
    max_decoded_bytes: int | None = None,
    default_fps: float = 30.0,
    threads: int | None = None,
    sample_indices: Callable[[int, float, int | None], Sequence[int]] | None = None,
    size: Sequence[int] | None = None,
    backend: str = "auto",
) -> SampledVideo:
    """Return frames from a range of a video, within limits on their count and their memory.

    Args:
        source: Anything that `load_video` takes.
        num_frames: Take this many, both ends included, or the whole range if it is shorter.
        target_fps: Take this many per second, and no frame twice. With neither, take all.
        sampling: For `target_fps`. "uniform" spreads the count evenly. "walk" takes equal steps
            that are no shorter than the period, and then the last frame.
        start_frame: The first frame of the range.
        end_frame: Its last frame, inclusive.
        min_frames: The fewest that "uniform" takes. The range and both ceilings come first.
        max_frames: A ceiling on the count.
        rounding: How "uniform" lands on whole frames.
        max_decoded_bytes: A ceiling on the size of the result. It lowers the count.
        default_fps: The rate of a source that has none, such as a folder of images.
        threads: By default, this process's share of the cores.
        sample_indices: Replaces the rule, but not the ceilings. It is called with the count of
            frames, the rate, and the most frames allowed (or None). It returns ascending
            indices, which may repeat.
        size: `(height, width)` to resize each frame to as it is decoded.
        backend: "pyav", "torchcodec" or "auto".
    """
    default_fps = _checks.rate("default_fps", default_fps)
    threads = None if threads is None else whole_number("threads", threads)
    reader = Reader(size=size, backend=backend, num_threads=threads)
    frames = open_frames(source)
    fps = frames.fps or default_fps
    most = _ceiling(frames, reader, max_frames, max_decoded_bytes)
    if sample_indices is None:
        with _naming(frames):
            planned = plan_frame_indices(
                frames.length,
                fps,
                num_frames=num_frames,
                target_fps=target_fps,
                sampling=sampling,
                start_frame=start_frame,
                end_frame=end_frame,
                min_frames=min_frames,
                max_frames=most,
                rounding=rounding,
            )
        indices: Ints = np.array(planned)
    else:
        indices = _ascending_within(sample_indices(frames.length, fps, most), frames, most)
    seconds = frames.seconds(indices)
    height, width = frames.size
    return SampledVideo(
        array=frames.read(indices, reader),
        indices=indices.tolist(),
        timestamps=(indices / fps if seconds is None else seconds).tolist(),
        info=VideoInfo(frames.fps, frames.length, width, height),
    )


def _ceiling(frames: VideoInput, reader: Reader, max_frames: Any, max_bytes: Any) -> int | None:
    ceilings = [] if max_frames is None else [whole_number("max_frames", max_frames)]
    if max_bytes is not None:
        budget = whole_number("max_decoded_bytes", max_bytes, lowest=0)
        each = frames.frame_bytes(reader)
        if budget < each:
            raise UsageError(
                f"One frame of {frames.name} takes {each:,} bytes, which is over "
                f"max_decoded_bytes={budget:,}. Raise it, or pass a smaller size=."
            )
        ceilings.append(budget // each)
    return min(ceilings, default=None)


def _ascending_within(returned: Any, frames: VideoInput, most: int | None) -> Ints:
    indices = _checks.returned_indices(returned, "sample_indices", frames.length, frames.name)
    if most is not None and len(indices) > most:
        raise UsageError(
            f"sample_indices chose too many frames of {frames.name}: {len(indices)}, where "
            f"max_frames and max_decoded_bytes allow {most}. Its third argument is that limit."
        )
    drops = np.flatnonzero(np.diff(indices) < 0)
    if len(drops):
        raise UsageError(
            f"sample_indices chose frame {indices[drops[0] + 1]} of {frames.name} after frame "
            f"{indices[drops[0]]}. Return the indices in ascending order."
        )
    return indices
