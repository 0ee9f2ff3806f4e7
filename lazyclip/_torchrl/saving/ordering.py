"""Sorts stored steps into episodes. Pure.

A step continues an episode only if its observation is that episode's latest next observation. So
every transition is saved as it was, even where two environments can't be told apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from lazyclip.errors import UsageError


@dataclass
class Chain:
    owner: Hashable
    steps: list[int]
    follows_an_end: bool  # Whether an earlier episode's end accounts for its start.


def link(
    owners: Sequence[Hashable],
    before: Sequence[Hashable],
    after: Sequence[Hashable],
    starts: Sequence[bool],
    ends: Sequence[bool],
    streams: Sequence[int],
) -> list[Chain]:
    """Chains in the order of their first steps. Each argument has an item for each step.

    Steps of different `owners` are never joined. `before` and `after` stand for observations.
    """
    chains: list[Chain] = []
    waiting: dict[Hashable, list[Chain]] = {}
    unspent: Counter[int] = Counter()
    for step, owner in enumerate(owners):
        fitting = None if starts[step] else waiting.get(wanted := (owner, before[step]))
        if fitting:
            chain = fitting.pop(-1 if fitting[-1].steps[-1] == step - 1 else 0)
            chain.steps.append(step)
            if not fitting:
                del waiting[wanted]
        else:
            chains.append(chain := Chain(owner, [step], unspent[streams[step]] > 0))
            unspent[streams[step]] -= chain.follows_an_end
        if ends[step]:
            unspent[streams[step]] += 1
        else:
            waiting.setdefault((owner, after[step]), []).append(chain)
    return chains


def refuse_gaps(
    owners: Sequence[Hashable],
    before: Sequence[Hashable],
    after: Sequence[Hashable],
    done: Sequence[bool],
) -> None:
    """Refuse trajectories in which most steps do not lead to the following one."""
    latest: dict[Hashable, int] = {}
    pairs = gaps = 0
    for step, owner in enumerate(owners):
        if (previous := latest.get(owner)) is not None and not done[previous]:
            pairs, gaps = pairs + 1, gaps + (after[previous] != before[step])
        latest[owner] = step
    if 2 * gaps > pairs > 1:
        raise UsageError(
            f"In {gaps:,} of {pairs:,} steps, the next observation is not that of the "
            "trajectory's following step. A LeRobot dataset holds single steps in order, so it "
            "can't hold n-step, shuffled or augmented rows. Save the steps as they were collected."
        )
