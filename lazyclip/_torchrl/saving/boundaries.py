"""Decides which steps make each episode, from their ids, flags and observations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensordict import NestedKey

from lazyclip._index.index import Ints
from lazyclip._torchrl.entries import TRAJECTORY_KEYS
from lazyclip._torchrl.saving import ordering
from lazyclip._torchrl.saving.stored import Key, StoredSteps
from lazyclip._torchrl.saving.survey import FLAGS, BufferContents, as_key, chosen
from lazyclip.errors import UsageError

_COUNTERS = (("step_count",), ("frame",))


def _numbers(survey: BufferContents, key: Key) -> np.ndarray | None:
    values = survey.columns.get(key)
    return None if values is None or values.dtype == object else values.reshape(len(values), -1)


def _done(survey: BufferContents) -> np.ndarray | None:
    """With a flag for each agent, all must be set."""
    for prefix in (("next",), ()):
        flags = [_numbers(survey, (*prefix, name)) for name in FLAGS]
        if found := [flag.all(1) for flag in flags if flag is not None]:
            return np.any(found, 0)
    return None


def find_episodes(
    steps: StoredSteps, survey: BufferContents, traj_key: NestedKey | None, partial: str
) -> tuple[list[Ints], list[str]]:
    """The steps of each episode to save, and what to tell the user of partial ones."""
    if (ahead := _numbers(survey, ("steps_to_next_obs",))) is not None and ahead.max() > 1:
        raise UsageError(
            f"The rows are {ahead.max()}-step transitions, and a LeRobot dataset holds single "
            "steps. Save a buffer that was filled without MultiStep, and apply that after loading."
        )
    id_keys = [key for key in map(as_key, TRAJECTORY_KEYS) if key in survey.columns]
    if traj_key is not None:
        id_keys = chosen("traj_key", [traj_key], list(survey.columns))
    never = np.zeros(len(steps), bool)
    flags, is_init = _done(survey), _numbers(survey, ("is_init",))
    done = never if flags is None else flags
    counter = next((c[:, 0] for k in _COUNTERS if (c := _numbers(survey, k)) is not None), None)
    # Without next observations, a count of steps is what shows that one follows another.
    before: Sequence[Any] = survey.before or (never if counter is None else counter).tolist()
    after: Sequence[Any] = survey.after or (never if counter is None else counter + 1).tolist()
    checked = bool(survey.observed) or counter is not None
    apart = steps.streams_are_environments or not (checked or id_keys)
    streams = (steps.streams * apart).tolist()
    owners: Sequence[Any] = streams
    if id_keys:
        ids = survey.columns[id_keys[0]].reshape(len(steps), -1)[:, 0].tolist()
        owners = list(zip(streams, ids, strict=True))
        ordering.refuse_gaps(owners, before, after, done.tolist())
    starts: Any = never if is_init is None else is_init.all(1)
    ends = done
    if id_keys and checked:  # Some datasets set the flag on each step that is a success.
        latest = {owner: step for step, owner in enumerate(owners)}
        continued = {(owner, before[step]) for step, owner in enumerate(owners)}
        ends = done.copy()
        for step in np.flatnonzero(done).tolist():
            ends[step] = (
                latest[owners[step]] == step or (owners[step], after[step]) not in continued
            )
    chains = ordering.link(owners, before, after, starts.tolist(), ends.tolist(), streams)

    firsts, lasts = (np.array([chain.steps[end] for chain in chains]) for end in (0, -1))
    unended = ~done[lasts] & (flags is not None)
    if is_init is not None or counter is not None:
        unstarted = ~starts[firsts] if counter is None else counter[firsts] > 0
    else:
        unstarted = np.array([steps.wrapped and not chain.follows_an_end for chain in chains])
    is_partial = unended | unstarted
    kept = [
        np.array(c.steps)
        for c, p in zip(chains, is_partial, strict=True)
        if partial == "keep" or not p
    ]
    if not is_partial.any():
        return kept, []
    found = (
        f"{is_partial.sum():,} of {len(chains):,} episodes are partial: {unstarted.sum():,} may "
        f"lack their first steps, and {unended.sum():,} have not ended."
    )
    if not kept:
        raise UsageError(f'{found} That leaves nothing to save. Pass partial="keep".')
    if partial == "drop":
        return kept, [f"{found} They are left out."]
    return kept, [
        f"{found} They are saved, and one that has not ended loads as truncated. To leave them "
        'out, pass partial="drop".'
    ]
