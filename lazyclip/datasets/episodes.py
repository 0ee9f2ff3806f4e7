"""Episodes in one tensordict, and their transitions, though nothing follows a last action."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from lazyclip._index.index import Ints
from lazyclip._reference.rows import window_at
from lazyclip.errors import LazyClipWarning, UsageError

Key = tuple[str, ...]

LAST_STEPS = ("auto", "terminal", "drop")


class Episodes(NamedTuple):
    """Whole episodes, back to back."""

    data: TensorDict
    keys: dict[str, Key]  # By LeRobot's name. Has "task" even where `data` does not.
    episodes: Ints
    lengths: Ints
    cameras: list[str]


def check_options(transitions: bool, last_step: str) -> None:
    if last_step not in LAST_STEPS:
        raise UsageError(f"last_step must be one of {LAST_STEPS}, got {last_step!r}.")
    if last_step != "auto" and not transitions:
        raise UsageError("last_step applies to transitions. Pass transitions=True.")


def observed(steps: Episodes) -> list[Key]:
    """The keys that need a value under "next", and have none in the dataset."""
    taken = set(steps.keys.values())
    return [
        key
        for name, key in steps.keys.items()
        if name in steps.cameras or {name.partition(".")[0], key[0]} & {"observation", "state"}
        if key[0] != "next" and ("next", *key) not in taken and name != "task"
    ]


def with_outcomes(steps: Episodes, last_step: str, root: str) -> tuple[TensorDict, Ints]:
    """The steps that are transitions, with their reward and flags; and their rows in `steps`."""
    data = steps.data.copy()
    nowhere = torch.zeros(len(data), 1, dtype=torch.bool)
    last = nowhere.clone()
    last[np.cumsum(steps.lengths) - 1] = True

    def flag(name: str, default: torch.Tensor) -> torch.Tensor:
        return data.get(("next", name), default).bool()

    done, truncated = flag("done", nowhere), flag("truncated", nowhere)
    terminated = flag("terminated", done & ~truncated)
    if last_step == "terminal":
        terminated, truncated = terminated | last, truncated & ~last
    dropped = last if last_step == "drop" else last & ~terminated
    done = done | terminated | truncated | last | dropped.roll(-1, 0)

    reward = data.get(("next", "reward"), None)
    if reward is None:
        reward = data.get(("next", "success"), None)
    if reward is None:
        reward = nowhere
        warnings.warn(
            f"No next.reward or next.success was loaded from {root}, so every reward is 0. If "
            'another column holds it, pass key_map={column: ("next", "reward")}.',
            LazyClipWarning,
            stacklevel=3,
        )
    data.set(("next", "reward"), reward.float())
    data.set(("next", "done"), done)
    data.set(("next", "terminated"), terminated)
    data.set(("next", "truncated"), truncated | (done & ~terminated))
    rows = np.flatnonzero(~dropped.numpy())
    if not len(rows):
        raise UsageError(f"The episodes chosen from {root} have one step each: no transitions.")
    return (data[torch.from_numpy(rows)] if dropped.any() else data), rows


def transitions_of(steps: Episodes, last_step: str, root: str) -> TensorDict:
    data, rows = with_outcomes(steps, last_step, root)
    stops = np.repeat(np.cumsum(steps.lengths), steps.lengths)[rows]
    following = torch.from_numpy(window_at(rows, [1], rows, stops)[0][:, 0])
    for key in observed(steps):
        data.set(("next", *key), steps.data.get(key)[following])
    return data
