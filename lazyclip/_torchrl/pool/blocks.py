"""Cuts an epoch into blocks, and shuffles them. Pure: no buffer, no decoder, and no clock.

A *sample* is a step or a slice, named by its first row. A sample's *place* is its rank in the order
of files and frames. A *block* is a range of places, whose frames are decoded at once. All of it
works on runs of rows, so its memory does not follow the count of steps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import Ints

Floats = NDArray[np.float64]

# The part of the pool that is kept for blocks that are decoded ahead.
AHEAD = 1 / 8

_FEWEST_LANES = 64
# In steps. Shorter blocks save too little work to be worth a pool, and longer ones little more.
SHORTEST_BLOCK, _LONG_BLOCK = 8, 64


def uniform(count: int, *seed: int) -> Floats:
    """From 0 to 1. NumPy promises to keep PCG64's raw stream, but not `Generator`'s methods."""
    return (np.random.PCG64([len(seed), *seed]).random_raw(count) >> np.uint64(11)) * 2.0**-53


def counting(lengths: Ints) -> Ints:
    """0 to n - 1 for each length n, end to end."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def heads(*columns: np.ndarray) -> Ints:
    """Where each series of equal entries starts."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.append(True, changes))


class StepGroups(NamedTuple):
    """Runs of consecutive rows, in the order of files and frames."""

    first: Ints
    length: Ints
    group: Ints  # Changes only at a keyframe.
    stretch: Ints  # Changes where there is no gain in decoding on, as at the end of a file.
    episode: Ints
    kind: Ints  # Equal for steps that need as many frames of each type.


class Sizes(NamedTuple):
    """What consecutive steps take in a pool."""

    frames: Ints  # By kind, count of steps and type of frame: how many distinct ones they need.
    frame_bytes: Ints  # By type.
    shares: Floats  # Of all steps, by kind.
    reach: int  # How many consecutive frames one step spans.

    def frames_of(self, kind: Ints, steps: Ints) -> Ints:
        measured = np.minimum(steps, self.frames.shape[1] - 1)
        return -(-self.frames[kind, measured] * steps[:, None] // measured[:, None])

    def steps_within(self, nbytes: float) -> int:
        curve = self.shares @ (self.frames @ self.frame_bytes)
        if nbytes < curve[-1]:
            return int(curve.searchsorted(nbytes, "right")) - 1
        return int(nbytes / curve[-1] * (len(curve) - 1))


class Trajectories(NamedTuple):
    starts: Ints
    lengths: Ints

    def cut(self, slice_len: int, seed: int, epoch: int) -> tuple[Ints, Ints]:
        """The trajectory and first step of slices that don't overlap. Each epoch moves the cuts."""
        choices = np.minimum(slice_len, self.lengths - slice_len + 1)
        offsets = ((uniform(len(choices), seed) * choices).astype(np.int64) + epoch) % choices
        counts = (self.lengths - offsets) // slice_len
        steps = offsets.repeat(counts) + slice_len * counting(counts)
        return self.starts.repeat(counts), steps


class EpochSamples:
    """An epoch's samples: every row, or the slices that start at the sorted rows `starts`."""

    def __init__(self, runs: StepGroups, starts: Ints | None = None, slice_len: int = 1) -> None:
        self.runs, self.slice_len, self._starts = runs, slice_len, starts
        self._first, counts = runs.first, runs.length
        if starts is not None:
            self._first = starts.searchsorted(runs.first)
            counts = starts.searchsorted(runs.first + runs.length) - self._first
        self.bounds = np.append(0, counts.cumsum())  # The places of each run.

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def run_at(self, places: Ints) -> Ints:
        return self.bounds.searchsorted(places, "right") - 1

    def rows_at(self, places: Ints) -> Ints:
        run = self.run_at(places)
        numbers = self._first[run] + (places - self.bounds[run])
        return numbers if self._starts is None else self._starts[numbers]


class Blocks(NamedTuple):
    places: Ints  # The first of each.
    lengths: Ints

    def part(self, first: int, stop: int) -> Blocks:
        """Samples `first` to `stop - 1` of the blocks laid end to end. Either end may cut one."""
        stops = self.lengths.cumsum()
        starts = stops - self.lengths
        lengths = stops.clip(first, stop) - starts.clip(first, stop)
        kept = lengths > 0
        return Blocks((self.places + (first - starts).clip(0))[kept], lengths[kept])


def wanted_lanes(per_batch: int) -> int:
    """Enough blocks at a time for each sample of a batch to come from another."""
    return max(per_batch, _FEWEST_LANES)


def shuffled_blocks(
    samples: EpochSamples, sizes: Sizes, per_batch: int, pool_bytes: int, *seed: int
) -> Blocks:
    """Blocks start at keyframes, unless the pool would then hold too few of them."""
    slice_len, count = samples.slice_len, len(samples)
    room = pool_bytes * (1 - AHEAD) / wanted_lanes(per_batch)
    longest = min(max(sizes.steps_within(room), SHORTEST_BLOCK), count * slice_len)
    enough = min(longest, max(_LONG_BLOCK, 8 * (sizes.reach + slice_len)))
    longest, enough = (max(1, steps // slice_len) for steps in (longest, enough))

    used = np.flatnonzero(np.diff(samples.bounds))
    used = used[heads(samples.runs.group[used])]
    places, stretch = samples.bounds[used], samples.runs.stretch[used]
    # Each stretch is cut into equal pieces, and the groups that start in one piece are joined.
    firsts = heads(stretch)
    groups, spans = np.diff(firsts, append=len(used)), np.diff(places[firsts], append=count)
    within = places - places[firsts].repeat(groups)
    piece = within * (-(-spans // enough)).repeat(groups) // spans.repeat(groups)
    # A group that is too long joins no other, and is cut.
    long = np.diff(places, append=count) > longest
    kept = heads(stretch, piece, np.where(long, places, -1))
    places, lengths = places[kept], np.diff(places[kept], append=count)
    parts = np.where(long[kept], -(-lengths // longest), 1)
    places = places.repeat(parts) + counting(parts) * lengths.repeat(parts) // parts.repeat(parts)

    picks = uniform(len(places), *seed).argsort(kind="stable")
    return Blocks(places[picks], np.diff(places, append=count)[picks])
