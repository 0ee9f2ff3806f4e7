"""The one finder of episodes. `CASES` also goes through a recorder and `save_lerobot`."""

import math

import pytest

from lazyclip._observations.episodes import END_FLAGS, EpisodeFinder, StepFlags, ends_of

STEPS = 12
NEVER = [False] * STEPS


def at(*steps):
    return [step in steps for step in range(STEPS)]


# The columns of twelve steps, and where episodes begin. Unless "frame" says otherwise, each
# step's next frame is the frame of the step after it.
CASES = {
    "nothing": ({}, [0]),
    "done": ({"done": at(5)}, [0, 6]),
    "terminated": ({"done": NEVER, "terminated": at(5)}, [0, 6]),
    "truncated alone": ({"truncated": at(5)}, [0, 6]),
    "truncated beside a false done": ({"done": NEVER, "truncated": at(5)}, [0]),
    "truncated, and then another frame": (
        {"done": NEVER, "truncated": at(5), "frame": [*range(6), *range(20, 26)]},
        [0, 6],
    ),
    "done within one id": ({"done": at(5), "traj_ids": [7] * STEPS}, [0, 6]),
    "another id": ({"traj_ids": [7] * 4 + [8] * 8}, [0, 4]),
    "is_init": ({"is_init": at(0, 3)}, [0, 3]),
    "step_count falls": ({"step_count": [*range(5), *range(7)]}, [0, 5]),
    "a frame that no step led to": ({"frame": [*range(9), *range(20, 23)]}, [0, 9]),
}


class Numbers:
    """Observations that are numbers, each of which leads to the next one."""

    def __init__(self, shown):
        self.shown, self.steps = shown, []

    def checksum(self, row, following=False):
        return self.shown[row] + following

    def place(self, slot, row, is_last):
        self.steps.append(slot.step)
        return self.shown[row] + 1


def steps_in_episodes(finder, shown, starts=None, **columns):
    ends = ends_of(len(shown), *map(columns.get, END_FLAGS))
    others = map(columns.get, ("is_init", "traj_ids", "step_count"))
    seen = Numbers(shown)
    finder.find(StepFlags(starts or [0, len(shown)], ends, *others), seen, math.inf)
    return seen.steps


@pytest.mark.parametrize("cautious", [True, False])
@pytest.mark.parametrize("size", [1, 5, STEPS])
@pytest.mark.parametrize("case", CASES)
def test_episodes_begin_at_the_same_steps_in_batches_of_any_size(case, size, cautious):
    columns, expected = CASES[case]
    columns, finder, steps = {"frame": range(STEPS)} | columns, EpisodeFinder(cautious=cautious), []
    for start in range(0, STEPS, size):
        batch = {name: column[start : start + size] for name, column in columns.items()}
        steps += steps_in_episodes(finder, batch.pop("frame"), **batch)
        finder.commit()

    assert [row for row, step in enumerate(steps) if not step] == expected


def test_a_batch_that_is_not_committed_leaves_no_trace():
    finder = EpisodeFinder()
    steps_in_episodes(finder, [0, 1, 50, 51], starts=[0, 2, 4])
    finder.commit()
    steps_in_episodes(finder, [2, 3, 90, 91, 70, 71], starts=[0, 2, 4, 6], done=[True] * 6)

    assert steps_in_episodes(finder, [2, 52], starts=[0, 1, 2]) == [2, 2]
    assert len(finder.slots) == 2
