"""Finds each row's frame in a video, or why it can't be known. Pure.

The metadata gives each episode a *stretch* of the video. Within it, two witnesses say which frame
a row has: its position in the episode, and its timestamp.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import Ints
from lazyclip._lerobot.frame_times import FrameTimes

Seconds = NDArray[np.float64]

# Timestamps overrule positions only if each is this near to a frame, in frame periods.
_ON_A_FRAME = 0.1
# The picture shows where an episode starts if it changes this many times more than at any rival.
_CLEAR_CUT, _MOST_RIVALS = 3, 256


class Stretches(NamedTuple):
    first: Ints
    stop: Ints  # A final frame, if the episode has one, is at `stop`.
    faults: dict[int, str]  # By position. The stretches of these must not be used.
    doubts: dict[int, str]  # These may be misplaced, but a valid dataset could look the same.
    unclaimed: bool = False  # Whether the file has frames that are in no stretch.


class Contradiction(Exception):
    """An episode's timestamps and positions name different frames, and either could be right."""


def half_period(shown: Seconds, fps: float) -> float:
    return float(np.median(np.diff(shown)) if len(shown) > 1 else 1 / fps) / 2


def stretches(
    timeline: FrameTimes,
    numbers: Ints,
    start_seconds: Seconds,
    stop_seconds: Seconds,
    lengths: Ints,
    finals: NDArray[np.bool_],
    half: float,
    changes: Callable[[Ints], np.ndarray],
) -> Stretches:
    """Check all the episodes of one file against it and against one another.

    They are in the order of `start_seconds`. Times count from the first frame. `changes` says how
    much the picture changes at some frames.
    """
    shown, count = timeline.seconds, len(timeline.seconds)
    first = shown.searchsorted(start_seconds - half)
    limits = np.append(first[1:], count)
    adrift = ~(np.abs(shown[np.minimum(first, count - 1)] - start_seconds) <= half)
    if not adrift.any() and np.array_equal(first + lengths + finals, limits):
        return Stretches(first, first + lengths, {}, {}, bool(first[0]))

    claimed = shown.searchsorted(stop_seconds - half)
    stop = np.maximum(first, np.minimum(claimed, limits - finals))
    spare, everyone = stop - first - lengths, range(len(first))
    faults: dict[int, str] = {}
    doubts: dict[int, str] = {}

    overlapping = (claimed > limits) & np.isfinite(stop_seconds) | (first == limits)
    for at in np.flatnonzero(overlapping).tolist():
        if at + 1 < len(first) and first[at] < count:
            # One of the two names the wrong file or time, and so may the others.
            cause = f"episodes {numbers[at]} and {numbers[at + 1]} claim the same frames"
            cause += ", so no from_timestamp in this file can be trusted"
            return Stretches(first, stop, dict.fromkeys(everyone, cause), {})

    # Start times are sums of durations. If the total is off, so may any of them be.
    end, claimed_end = shown[-1] + 2 * half, stop_seconds[-1] + 2 * half * finals[-1]
    if len(first) > 1 and not timeline.truncated and not abs(claimed_end - end) <= half:
        cause = f"the file ends at {end:.3f} s but its metadata at {claimed_end:.3f} s"
        adjoining = (stop + finals == limits)[:-1]
        # Episodes are encoded apart, so each starts on a keyframe unless it was trimmed.
        untrimmed = adjoining.all() and not first[0]
        if (
            not claimed_end < end
            or (spare < 0).any()
            or (untrimmed and not np.isin(first, timeline.keyframes).all())
        ):
            cause += ", so its from_timestamp and to_timestamp can't be trusted"
            faults = dict.fromkeys(everyone, cause)
        elif adjoining.any():
            cause += ", as when an episode has frames that later start times do not count"
            unclaimed = count - int(stop[-1] + finals[-1])
            proven = _last_proven(timeline.keyframes, first, unclaimed, bool(untrimmed), changes)
            doubts = {at: cause for at in np.flatnonzero(first).tolist() if at > proven}

    short = np.flatnonzero(spare < 0)
    if len(short) and (spare > 0).any() and not timeline.truncated:
        # The frames that one episode lacks may be those that another has to spare.
        uneven = np.flatnonzero(spare)
        cause = f"episode {numbers[short[0]]} lacks frames while another has too many"
        cause += ", so its from_timestamp can't be trusted"
        faults |= dict.fromkeys(range(uneven[0], uneven[-1] + 1), cause)
    for at in short.tolist():
        faults[at] = f"the video has {stop[at] - first[at]} frames for its {lengths[at]} rows"
        faults[at] += " and its final observation" * bool(finals[at])
        faults[at] += ", as it is truncated" * timeline.truncated
    for at in np.flatnonzero(adrift & ~(start_seconds > shown[-1])).tolist():
        faults[at] = f"no frame is shown at its from_timestamp, {start_seconds[at]:.4f} s"
    return Stretches(first, stop, faults, doubts, bool((stop - first + finals).sum() < count))


def _last_proven(
    keyframes: Ints,
    first: Ints,
    unclaimed: int,
    untrimmed: bool,
    changes: Callable[[Ints], np.ndarray],
) -> int:
    """The position of the last episode that is shown to start where it claims to, or -1.

    A file's spare frames lie at its end, or else in an episode, and then all later ones start later
    than they claim. So one start that is right vouches for those before it.
    """
    gaps = np.diff(keyframes)
    # An encoder keeps its rhythm of keyframes, except where it was started again.
    restarts = keyframes[1:][gaps < np.median(gaps)] if len(gaps) else gaps
    for at in range(len(first) - 1, 0, -1):
        if first[at] in restarts:
            return at
        if not untrimmed:
            continue
        rivals = keyframes[(keyframes > first[at]) & (keyframes <= first[at] + unclaimed)]
        if not len(rivals):
            return at
        if at == len(first) - 1 and len(rivals) <= _MOST_RIVALS:
            own, *others = changes(np.append(first[at], rivals))
            if own > _CLEAR_CUT * max(1, *others):
                return at
    return -1


def witnesses_agree(
    shown: Seconds, first: Ints, lengths: Ints, times: Seconds, half: float
) -> NDArray[np.bool_]:
    """For each episode, whether every row's time is that of the frame at its position.

    `times` has the episodes' timestamps, end to end.
    """
    heads = np.cumsum(lengths) - lengths
    frames = np.arange(len(times)) + np.repeat(first - heads, lengths)
    near = np.abs(shown[frames] - np.repeat(shown[first], lengths) - times) <= half
    return np.logical_and.reduceat(near, heads)


def settle(
    shown: Seconds,
    stretch: range,
    times: Seconds,
    fps: float,
    half: float,
    unclaimed: bool,
    lead: Callable[[], float],
) -> tuple[Ints | None, str | None]:
    """For an episode whose witnesses differ: its frames, or None to go by position; and a doubt.

    `lead()` is how long after the episode's from_timestamp its first frame is shown.
    """
    exact = len(stretch) == len(times)
    if exact and not unclaimed:
        return None, None  # Each frame has a row, and no other frames could be meant.
    if times[0] > half and times[0] >= lead() - half:
        times = times - lead()
    asked = shown[stretch.start] + times
    frames = np.minimum(shown.searchsorted(asked - half), len(shown) - 1)
    errors = np.abs(shown[frames] - asked)
    plausible = bool((errors <= half).all() and (np.diff(frames) > 0).all())
    counts = f"the video has {len(stretch)} frames for its {len(times)} rows"
    if exact:
        if plausible and not np.array_equal(frames, stretch):
            raise Contradiction(
                f"by position its rows are frames {stretch[0]} to {stretch[-1]}, but by timestamp "
                f"{frames[0]} to {frames[-1]}"
            )
        return None, None
    inside = (frames >= stretch.start) & (frames < stretch.stop) & (errors <= half)
    if plausible and inside.all() and errors.max() <= 2 * half * _ON_A_FRAME:
        return frames, None
    # A clock's times, or none at all. Their spacing can still show that rows are missing.
    still = not np.ptp(times) > 0
    silent = still or (not inside.any() and keeps_time(times, fps))
    if silent and keeps_time(shown[stretch.start :][: len(times)], fps):
        return None, f"{counts}, and the timestamps do not say which frames those are"
    raise Contradiction(f"{counts}, and the timestamps are not the times of its frames")


def keeps_time(seconds: Seconds, fps: float) -> bool:
    return bool((np.abs((seconds - seconds[:1]) * fps - np.arange(len(seconds))) < 0.5).all())
