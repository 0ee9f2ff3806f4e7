"""Turns steps into transitions, though often nothing follows an episode's last action. Pure."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyclip.errors import InvalidVideoError, LazyClipWarning, UsageError

Key = tuple[str, ...]
Flags = NDArray[np.bool_]

LAST_STEPS = ("auto", "terminal", "drop")
OUTCOMES: tuple[Key, ...] = (("next", "done"), ("next", "terminated"), ("next", "truncated"))
_DONE, _TERMINATED, _TRUNCATED = OUTCOMES
REWARD: Key = ("next", "reward")
FLAGS_AND_REWARD = (*OUTCOMES, REWARD)
_SUCCESS: Key = ("next", "success")


def check_options(transitions: bool, last_step: str) -> None:
    if last_step not in LAST_STEPS:
        raise UsageError(f"last_step must be one of {LAST_STEPS}, got {last_step!r}.")
    if last_step != "auto" and not transitions:
        raise UsageError("last_step applies to transitions. Pass transitions=True.")


def check_reward(keys: Mapping[str, Key], root: str) -> None:
    """Another column may hold the reward for a step's action, or that for the action before."""
    if REWARD in keys.values():
        return
    candidates = [name for name in keys if "reward" in name.lower()]
    if candidates:
        raise UsageError(
            f"{root} has no next.reward, but has {candidates}. If one holds the reward for each "
            f'step\'s own action, pass key_map={{{candidates[0]!r}: ("next", "reward")}}. If not, '
            "leave it out with columns=."
        )
    if _SUCCESS not in keys.values():
        warnings.warn(
            f"No next.reward or next.success was loaded from {root}, so transitions have no "
            'reward. If another column holds it, pass key_map={column: ("next", "reward")}.',
            LazyClipWarning,
            stacklevel=4,
        )


def refuse_nan_flags(steps: Mapping[Key, Any], root: str) -> None:
    for key in OUTCOMES:
        if key in steps and steps[key].dtype.kind == "f" and np.isnan(steps[key]).any():
            raise InvalidVideoError(
                f"{root} has NaN in {key}, which is neither true nor false. `lazyclip verify` "
                "names the episodes. Correct them, or leave them out with episodes=."
            )


def check_flag_shapes(flags: Mapping[Key, np.ndarray], root: str) -> None:
    shapes = {key[-1]: list(values.shape[1:]) for key, values in flags.items()}
    if len(set(map(tuple, shapes.values()))) > 1:
        raise UsageError(
            f"The flags of {root} differ in shape, {shapes}, so one can't be derived from another. "
            "Move some with key_map=, or leave them out with columns=."
        )


def observed(keys: Mapping[str, Key], cameras: Sequence[str]) -> list[Key]:
    """The keys that need a value under "next", and have none in the dataset."""
    taken = set(keys.values())
    return [
        key
        for name, key in keys.items()
        if name in cameras or {name.partition(".")[0], key[0]} & {"observation", "state"}
        if key[0] != "next" and ("next", *key) not in taken and name != "task"
    ]


def _flags(steps: Mapping[Key, Any], count: int) -> tuple[Flags, Flags, Flags]:
    """They may have a value for each agent."""
    shape = next((steps[key].shape for key in OUTCOMES if key in steps), (count, 1))
    nowhere = np.zeros(shape, bool)
    done, truncated = (steps.get(key, nowhere).astype(bool) for key in (_DONE, _TRUNCATED))
    return done, steps.get(_TERMINATED, done & ~truncated).astype(bool), truncated


def drops_last(last_steps: Mapping[Key, Any], has_final: Flags, last_step: str) -> Flags:
    """For each episode, whether its last step is no transition."""
    if last_step != "auto":
        return np.full(len(has_final), last_step == "drop")
    _, terminated, _ = _flags(last_steps, len(has_final))
    return ~(terminated.reshape(len(has_final), -1).all(1) | has_final)


def outcomes(
    steps: Mapping[Key, Any], last: Flags, last_kept: Flags, last_step: str
) -> dict[Key, np.ndarray]:
    """The reward and the flags of `steps`, given which are their episodes' last steps."""
    done, terminated, truncated = _flags(steps, len(last))
    others = tuple(range(1, done.ndim))
    last, last_kept = np.expand_dims(last, others), np.expand_dims(last_kept, others)
    if last_step == "terminal":
        terminated, truncated = terminated | last, truncated & ~last
    done = done | terminated | truncated | last_kept
    found = {_DONE: done, _TERMINATED: terminated, _TRUNCATED: truncated | (done & ~terminated)}
    reward = steps.get(REWARD, steps.get(_SUCCESS))
    return found if reward is None else {REWARD: reward.astype(np.float32)} | found
