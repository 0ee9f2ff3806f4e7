"""Finds the frames nearest to given times. Pure."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import Ints
from lazyclip.errors import FrameIndexError, UsageError

Floats = NDArray[np.float64]

# Without a tolerance, how many frame periods a time may lie before or after the video.
_SLACK_FRAMES = 2


def nearest_frames(shown: Floats, times: Floats, tolerance: float | None, name: str) -> Ints:
    """For each of `times`, the frame whose ascending `shown` time is nearest."""
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"tolerance must be 0 seconds or more, got {tolerance}.")
    if not np.isfinite(times).all():
        raise UsageError(f"The timestamps for {name} include NaN or infinity. Drop those rows.")
    # A time halfway between two frames goes to the even one, whatever its rounding error.
    frames = np.rint(np.round(np.interp(times, shown, np.arange(len(shown))), 4)).astype(np.int64)
    if tolerance is None:
        period = np.median(np.diff(shown)) if shown[-1] else 1 / 30
        slack = _SLACK_FRAMES * period + 1e-6
        wrong = (times < -slack) | (times > shown[-1] + slack)
    else:
        wrong = np.abs(shown[frames] - times) > tolerance + 1e-9
    if wrong.any():
        time, frame = times[wrong].flat[0], np.asarray(frames)[wrong].flat[0]
        raise FrameIndexError(
            f"{name} has no frame near {time:.4f} s: the nearest is frame {frame}, at "
            f"{shown[frame]:.4f} s, and the video runs from 0 to {shown[-1]:.4f} s. Count times "
            "in seconds from the first frame, or pass a larger tolerance=."
        )
    return frames
