"""The one finder of frame stacks."""

import itertools

import numpy as np
import pytest

from lazyclip._observations import pictures
from lazyclip._observations.stacking import StackFinder, Stacking

# One frame's shape, how many are joined, and along which axis.
CASES = {
    "gray": ((1, 32, 32), 4, 0),
    "three gray": ((1, 32, 32), 3, 0),
    "gray, channels last": ((32, 32, 1), 4, 2),
    "RGB": ((3, 32, 32), 3, 0),
    "RGB, channels last": ((32, 32, 3), 4, 2),
    "RGB on a first axis": ((1, 3, 32, 32), 4, 0),
    "RGB on a last axis": ((32, 32, 3, 1), 4, 3),
    "RGB-D": ((4, 32, 32), 2, 0),
    "one RGB frame": ((3, 32, 32), 1, 0),
    "one RGB-D frame": ((4, 32, 32), 1, 0),
}


def stacks(case, count=6):
    """The observations, and the newest frame of each."""
    shape, depth, axis = CASES[case]
    frames = np.random.default_rng(0).integers(256, size=(count + depth - 1, *shape), dtype="u1")
    joined = [np.concatenate(frames[step : step + depth], axis) for step in range(count)]
    return np.stack(joined), frames[depth - 1 :]


@pytest.mark.parametrize("case", CASES)
def test_the_finder_says_how_frames_are_joined(case):
    seen, _ = stacks(case)
    finder = StackFinder(seen.shape[1:], pictures.axes(seen.shape[1:]))
    finder.look(itertools.pairwise(seen), seen[0])

    assert finder.stacking == Stacking(*CASES[case][1:])
