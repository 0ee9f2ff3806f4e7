"""Finds the frame at which each episode starts in a video, or why it can't be known. Pure."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import Ints
from lazyclip.datasets.timeline import Timeline


class Placed(NamedTuple):
    first: Ints
    spare: Ints  # Frames in the episode's stretch of the video that have no row.
    faults: dict[int, str]  # By position. The `first` of these must not be used.


def place(
    timeline: Timeline,
    start_seconds: NDArray[np.float64],
    stop_seconds: NDArray[np.float64],
    lengths: Ints,
    fps: float,
) -> Placed:
    """Place all the episodes of one file. Row i of an episode is then frame `first + i`.

    The episodes are in the order of `start_seconds`.
    """
    shown, count = timeline.seconds, len(timeline.seconds)
    half = float(np.median(np.diff(shown)) if count > 1 else 1 / fps) / 2
    first = shown.searchsorted(start_seconds - half)
    adrift = ~(np.abs(shown[np.minimum(first, count - 1)] - start_seconds) <= half)
    if not adrift.any() and np.array_equal(first + lengths, [*first[1:], count]):
        return Placed(first, np.zeros_like(first), {})

    stops = np.minimum(shown.searchsorted(stop_seconds - half), [*first[1:], count])
    spare = stops - first - lengths
    end, claimed_end = shown[-1] + 2 * half, stop_seconds[-1]
    # Start times are sums of durations. If the total is off, so may any of them be.
    in_doubt = len(first) > 1 and not timeline.truncated and not abs(claimed_end - end) <= half
    ends = f"the file ends at {end:.3f} s but its metadata at {claimed_end:.3f} s"
    # Episodes are encoded apart, so starts that all fall on keyframes vouch for the times.
    on_keyframes = len(timeline.keyframes) < count and np.isin(first, timeline.keyframes).all()
    faults = {}
    for position, (frame, length) in enumerate(zip(first.tolist(), lengths.tolist(), strict=True)):
        start, frames = start_seconds[position], max(0, stops[position] - frame)
        counts = f"the video has {frames} frames for its {length} rows"
        if adrift[position] and not start > shown[-1]:
            faults[position] = f"no frame is shown at its from_timestamp, {start:.4f} s"
        elif frames < length:
            faults[position] = counts + (", as it is truncated" if timeline.truncated else "")
        elif in_doubt and (spare[-1] < 0 or not on_keyframes):
            faults[position] = f"{ends}, so its from_timestamp and to_timestamp can't be trusted"
        elif frames > length and not _keeps_time(shown[frame : frame + length], fps):
            faults[position] = f"{counts}, and they are not {fps:g} per second like the rows"
    return Placed(first, spare, faults)


def _keeps_time(shown: NDArray[np.float64], fps: float) -> bool:
    return bool((np.abs((shown - shown[:1]) * fps - np.arange(len(shown))) < 0.5).all())
