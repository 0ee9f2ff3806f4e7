"""Replay buffers for Stable-Baselines3 that keep their observations in a `FrameArray`.

They give the batches that SB3's own buffers give, from the same random numbers.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from lazyclip.errors import UsageError
from lazyclip.frame_array import FrameArray, read_together

try:
    from gymnasium import spaces
    from stable_baselines3 import her
    from stable_baselines3.common import buffers
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.type_aliases import ReplayBufferSamples
except ImportError as error:
    raise ImportError(
        f'lazyclip.sb3 needs {error.name}. Run: pip install ".[sb3]"', name=error.name
    ) from error

__all__ = ["DictReplayBuffer", "HerReplayBuffer", "NStepReplayBuffer", "ReplayBuffer", "take_over"]

# Smaller observations gain nothing, as each frame costs about 60 bytes to keep track of.
_SMALLEST_PICTURE, _SMALLEST_VECTOR = 128, 4096
_ROWS_AT_ONCE = 64


def _holds_frames(space: Any) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    size = math.prod(space.shape) * np.dtype(space.dtype).itemsize
    return size >= (_SMALLEST_PICTURE if len(space.shape) > 1 else _SMALLEST_VECTOR)


def _without_frames(space: Any) -> Any:
    """For SB3's constructor, which would allocate all the raw pixels."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _without_frames(inner)) for key, inner in space.items()])
    return spaces.Box(0, 1, (1,), np.uint8) if _holds_frames(space) else space


def _put_in_frame_arrays(buffer: Any) -> None:
    """Replace the arrays of pictures, in dicts of their own, with zeros."""
    space, leading = buffer.observation_space, (buffer.buffer_size, buffer.n_envs)
    inner: Any
    if isinstance(space, spaces.Dict):
        buffer.observations = dict(buffer.observations)
        buffer.next_observations = dict(buffer.next_observations)
        for key, inner in space.items():
            if _holds_frames(inner):
                frames = FrameArray((*leading, *inner.shape), inner.dtype, leading_axes=2)
                buffer.observations[key], buffer.next_observations[key] = frames, frames.sibling()
    elif _holds_frames(space):
        buffer.observations = FrameArray((*leading, *space.shape), space.dtype, leading_axes=2)
        if not buffer.optimize_memory_usage:
            buffer.next_observations = buffer.observations.sibling()


class ReplayBuffer(buffers.ReplayBuffer):
    """SB3's replay buffer in far less memory: `DQN(..., replay_buffer_class=ReplayBuffer)`.

    It takes the arguments of SB3's class. Given a Dict space it makes a `DictReplayBuffer`, and
    if it or the algorithm is given `n_steps`, an `NStepReplayBuffer`. Small observations stay in
    plain arrays.
    """

    _from_algorithm: dict[str, Any]

    def __new__(cls, *args: Any, **options: Any) -> Any:
        space = args[1] if len(args) > 1 else options.get("observation_space")
        if space is None:  # It is being unpickled.
            return super().__new__(cls)
        algorithm = sys._getframe(1).f_locals.get("self")
        n_steps = {}
        # SB3 passes these on only to a buffer that it has chosen itself.
        if isinstance(algorithm, OffPolicyAlgorithm) and getattr(algorithm, "n_steps", 1) > 1:
            n_steps = {"n_steps": algorithm.n_steps, "gamma": algorithm.gamma}
        is_dict = isinstance(space, spaces.Dict)
        if is_dict and (n_steps or "n_steps" in options):
            raise UsageError("SB3 has no n-step returns for Dict spaces. Drop n_steps.")
        kind: Any = cls
        if cls is ReplayBuffer and is_dict:
            kind = DictReplayBuffer
        elif cls is ReplayBuffer and (n_steps or "n_steps" in options):
            kind = NStepReplayBuffer
        if is_dict and not issubclass(kind, buffers.DictReplayBuffer):
            raise UsageError(f"For a Dict space, derive {cls.__name__} from DictReplayBuffer.")
        made = super().__new__(kind)
        if issubclass(kind, buffers.NStepReplayBuffer):
            made._from_algorithm = n_steps
        elif n_steps and "n_steps" not in options:
            raise UsageError(
                f"{cls.__name__} would ignore n_steps. Derive it from NStepReplayBuffer."
            )
        return made

    def __init__(
        self, buffer_size: int, observation_space: Any, *args: Any, **options: Any
    ) -> None:
        options = vars(self).pop("_from_algorithm", {}) | options
        super().__init__(buffer_size, _without_frames(observation_space), *args, **options)
        self.observation_space = observation_space
        self.obs_shape = buffers.get_obs_shape(observation_space)  # type: ignore[assignment]
        _put_in_frame_arrays(self)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        plain = super()._get_samples.__func__ is buffers.ReplayBuffer._get_samples  # type: ignore[attr-defined]
        if not plain or self.optimize_memory_usage or not isinstance(self.observations, FrameArray):
            return super()._get_samples(batch_inds, env)
        # SB3 would read the two arrays apart, although their stacks overlap, and then copy both.
        index = batch_inds, np.random.randint(0, self.n_envs, len(batch_inds))
        before, after = read_together([self.observations, self.next_observations], index)
        ended = self.dones[index] * (1 - self.timeouts[index])
        columns = (
            self._normalize_obs(before, env),
            self.actions[index],
            self._normalize_obs(after, env),
            ended[:, None],
            self._normalize_reward(self.rewards[index][:, None], env),
        )
        return ReplayBufferSamples(*(self.to_torch(column, copy=False) for column in columns))


class DictReplayBuffer(ReplayBuffer, buffers.DictReplayBuffer):
    """For Dict spaces. Each key that holds pictures has a `FrameArray`."""


class NStepReplayBuffer(ReplayBuffer, buffers.NStepReplayBuffer):
    """For n-step returns. It takes `n_steps` and `gamma`."""


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """For hindsight experience replay, in place of SB3's class of this name."""


_COUNTERPARTS: dict[type, type[ReplayBuffer]] = {
    buffers.ReplayBuffer: ReplayBuffer,
    buffers.DictReplayBuffer: DictReplayBuffer,
    buffers.NStepReplayBuffer: NStepReplayBuffer,
    her.HerReplayBuffer: HerReplayBuffer,
}


def _observation_arrays(buffer: Any) -> list[Any]:
    both = [
        buffer.observations,
        *([] if buffer.optimize_memory_usage else [buffer.next_observations]),
    ]
    if isinstance(buffer.observations, dict):
        return [arrays[key] for key in buffer.observations for arrays in both]
    return both


def take_over(buffer: buffers.ReplayBuffer) -> ReplayBuffer:
    """Compress one of SB3's own buffers, as after `model.load_replay_buffer(path)`.

    Use the result in its place: the two share their actions and rewards.
    """
    if isinstance(buffer, ReplayBuffer):
        return buffer
    if type(buffer) not in _COUNTERPARTS:
        names = ", ".join(kind.__name__ for kind in _COUNTERPARTS)
        raise UsageError(
            f"take_over() knows SB3's {names}, but got {type(buffer).__name__}. Derive that class "
            "from one of lazyclip.sb3, or give it arrays from FrameArray.from_array()."
        )
    taken = object.__new__(_COUNTERPARTS[type(buffer)])
    vars(taken).update(vars(buffer))
    _put_in_frame_arrays(taken)
    pairs = zip(_observation_arrays(buffer), _observation_arrays(taken), strict=True)
    pairs = [(raw, frames) for raw, frames in pairs if frames is not raw]  # type: ignore[assignment]
    # With `optimize_memory_usage`, the row at `pos` holds the latest next observation.
    written = buffer.buffer_size if buffer.full else buffer.pos + 1
    for start in range(0, written, _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, written))
        for raw, frames in pairs:
            frames[rows] = raw[rows]
    return taken
