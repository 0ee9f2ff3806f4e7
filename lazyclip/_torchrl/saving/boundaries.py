"""Decides which steps make each episode, from their ids, flags and observations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from tensordict import NestedKey

from lazyclip._index.index import Ints
from lazyclip._observations import episodes
from lazyclip._observations.episodes import END_FLAGS, EpisodeFinder, EpisodeSlot, StepFlags
from lazyclip._torchrl.entries import TRAJECTORY_KEYS
from lazyclip._torchrl.saving.stored import Key, StoredSteps
from lazyclip._torchrl.saving.survey import BufferContents, as_key, chosen
from lazyclip._torchrl.saving.survey import shown as shown_key
from lazyclip.errors import UsageError

_COUNTERS = (("step_count",), ("frame",))


def _numbers(survey: BufferContents, key: Key) -> np.ndarray | None:
    values = survey.columns.get(key)
    return None if values is None or values.dtype == object else values.reshape(len(values), -1)


def _flag(survey: BufferContents, key: Key) -> list[bool] | None:
    """With a flag for each agent, all must be set."""
    values = _numbers(survey, key)
    return None if values is None else np.ravel(values.all(1)).tolist()


def _ends(survey: BufferContents, count: int) -> list[int] | None:
    for prefix in ("next",), ():
        flags = [_flag(survey, (*prefix, name)) for name in END_FLAGS]
        if any(flags):
            return episodes.ends_of(count, *flags)
    return None


def _counter(survey: BufferContents) -> np.ndarray | None:
    for key in [_COUNTERS[0], survey.own["frame_index"]] if survey.own else _COUNTERS:
        values = _numbers(survey, key)
        if values is not None:
            return values[:, 0]
    return None


def _ids(survey: BufferContents, traj_key: NestedKey | None) -> list[Any] | None:
    keys = [key for key in map(as_key, TRAJECTORY_KEYS) if key in survey.columns]
    if survey.own:
        keys = [survey.own["episode_index"]]
    if traj_key is not None:
        keys = chosen("traj_key", [traj_key], list(survey.columns))
    if not keys:
        return None
    ids = survey.columns[keys[0]]
    return list(ids.reshape(len(ids), -1)[:, 0].tolist())


class _SortedSteps:
    """The `Observations` of stored steps, which collects them by episode."""

    def __init__(self, shown: list[Any] | None, leads_to: list[Any] | None, streams: Ints) -> None:
        self.shown: Sequence[Hashable] | None = shown
        self._leads_to, self._streams = leads_to, streams
        self.episodes: list[list[int]] = []
        # For each episode: whether an earlier one's end accounts for its start.
        self.follows_an_end: list[bool] = []
        self._spare_ends: Counter[int] = Counter()

    def checksum(self, row: int, following: bool = False) -> Hashable:
        return None

    def place(self, slot: EpisodeSlot, row: int, is_last: bool) -> Hashable:
        stream = self._streams[row]
        if not slot.step:
            slot.contents = []
            self.episodes.append(slot.contents)
            self.follows_an_end.append(self._spare_ends[stream] > 0)
            self._spare_ends[stream] -= self.follows_an_end[-1]
        slot.contents.append(row)
        self._spare_ends[stream] += is_last
        return self._leads_to[row] if self._leads_to else None


def _refuse_gaps(ids: list[Any], shown: list[Any], leads_to: list[Any], ends: list[int]) -> None:
    """Refuse trajectories in which most steps do not lead to the following one."""
    latest: dict[Hashable, int] = {}
    pairs = gaps = 0
    for step, trajectory in enumerate(ids):
        previous = latest.get(trajectory)
        if previous is not None and not ends[previous]:
            pairs, gaps = pairs + 1, gaps + (leads_to[previous] != shown[step])
        latest[trajectory] = step
    if 2 * gaps > pairs > 1:
        raise UsageError(
            f"In {gaps:,} of {pairs:,} steps, the next observation is not that of the "
            "trajectory's following step. A LeRobot dataset holds single steps in order, so it "
            "can't hold n-step, shuffled or augmented rows. Save the steps as they were collected."
        )


def _refuse_nan_flags(survey: BufferContents) -> None:
    for key, values in survey.columns.items():
        is_flag = key[-1] in (*END_FLAGS, "is_init") and values.dtype.kind == "f"
        if is_flag and np.isnan(values).any():
            step = np.argwhere(np.isnan(values))[0, 0]
            raise UsageError(
                f"{shown_key(key)} is NaN at step {step:,}, so nothing says where that episode "
                "begins or ends. Set the flag to true or false."
            )


def _sort(
    steps: StoredSteps, survey: BufferContents, flags: StepFlags, done_is_success: bool
) -> _SortedSteps:
    shown: list[Any] | None = survey.before or None
    leads_to: list[Any] | None = survey.after or None
    if shown is None and flags.counts:  # Then the count shows that one step follows another.
        shown, leads_to = list(flags.counts), [count + 1 for count in flags.counts]
    streams, ids = steps.streams.tolist(), flags.trajectories
    if steps.streams_are_environments or not (shown or ids):  # No episode is in two streams.
        if ids or not shown:
            ids = list(zip(streams, ids or streams, strict=True))
        elif leads_to:
            shown = list(zip(streams, shown, strict=True))
            leads_to = list(zip(streams, leads_to, strict=True))
    if flags.trajectories and ids and shown and leads_to:
        _refuse_gaps(list(ids), shown, leads_to, list(flags.ends))
    if done_is_success:
        flags = flags._replace(ends=[episodes.GOES_ON] * len(steps))
    found = _SortedSteps(shown, leads_to, steps.streams)
    EpisodeFinder(cautious=False).find(flags._replace(trajectories=ids), found, math.inf)
    return found


def find_episodes(
    steps: StoredSteps,
    survey: BufferContents,
    traj_key: NestedKey | None,
    partial: str,
    done_is_success: bool | None,
) -> tuple[list[Ints], list[str]]:
    """The steps of each episode to save, and what to tell the user of partial ones."""
    _refuse_nan_flags(survey)
    ahead = _numbers(survey, ("steps_to_next_obs",))
    if ahead is not None and ahead.max() > 1:
        raise UsageError(
            f"The rows are {ahead.max()}-step transitions, and a LeRobot dataset holds single "
            "steps. Save a buffer that was filled without MultiStep, and apply that after loading."
        )
    ends, counter, begins = _ends(survey, len(steps)), _counter(survey), _flag(survey, ("is_init",))
    flags = StepFlags(
        starts=[0, len(steps)],
        ends=ends or [episodes.GOES_ON] * len(steps),
        begins=begins,
        trajectories=_ids(survey, traj_key),
        counts=None if counter is None else counter.tolist(),
    )
    if done_is_success is None:  # A dataset's own episode numbers say where its episodes end.
        done_is_success = bool(survey.own)
    found = _sort(steps, survey, flags, done_is_success)

    firsts = [episode[0] for episode in found.episodes]
    unended = np.array([ends is not None and not ends[episode[-1]] for episode in found.episodes])
    if counter is not None:
        unstarted = counter[firsts] > 0
    elif begins is not None:
        unstarted = ~np.array(begins)[firsts]
    else:
        unstarted = steps.wrapped & ~np.array(found.follows_an_end)
    is_partial = unended | unstarted
    wanted = np.flatnonzero(~is_partial | (partial == "keep"))
    kept = [np.array(found.episodes[number]) for number in wanted]
    if not is_partial.any():
        return kept, []
    summary = (
        f"{is_partial.sum():,} of {len(firsts):,} episodes are partial: {unstarted.sum():,} may "
        f"lack their first steps, and {unended.sum():,} have not ended."
    )
    if not kept:
        raise UsageError(f'{summary} That leaves nothing to save. Pass partial="keep".')
    if partial == "drop":
        return kept, [f"{summary} They are left out."]
    return kept, [
        f"{summary} They are saved, and one that has not ended loads as truncated. To leave them "
        'out, pass partial="drop".'
    ]
