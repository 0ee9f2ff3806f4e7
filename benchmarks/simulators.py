"""Episodes of random play in real simulators, recorded once and then read from a folder."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

os.environ.setdefault("MUJOCO_GL", "osmesa")


def random_play(env: Any, count: int) -> list[np.ndarray]:
    env.action_space.seed(0)
    episodes: list[np.ndarray] = []
    while count:
        frames, over = [shrink(env.reset(seed=len(episodes))[0])], False
        while count and not over:
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            frames.append(shrink(observation))
            count, over = count - 1, terminated or truncated
        episodes.append(np.stack(frames))
    return episodes


def shrink(frame: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize((84, 84), Image.Resampling.BOX))[None]


def atari(game: str, count: int) -> list[np.ndarray]:
    """Gray 84x84, with four emulator frames to a step, as in DQN."""
    import ale_py
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gymnasium.register_envs(ale_py)
    return random_play(gymnasium.make(f"ALE/{game}-v5", obs_type="grayscale"), count)


def walking(count: int) -> list[np.ndarray]:
    """DeepMind Control's walker as DrQ sees it. The camera follows it over a textured floor."""
    from dm_control import suite

    env = suite.load("walker", "walk", task_kwargs={"random": 0})
    env.physics.model.vis.quality.shadowsize = 256  # Or software rendering is slow.
    rng, episodes = np.random.default_rng(0), []
    while count:
        over = env.reset().last()
        frames = [env.physics.render(84, 84, camera_id=0)]
        while count and not over:
            action = rng.uniform(-1, 1, env.action_spec().shape)
            over = env.step(action).last() or env.step(action).last()
            frames.append(env.physics.render(84, 84, camera_id=0))
            count -= 1
        episodes.append(np.stack(frames).transpose(0, 3, 1, 2))
    env.physics.free()
    return episodes


def crafting(count: int) -> list[np.ndarray]:
    import crafter

    env, rng, episodes = crafter.Env(seed=0), np.random.default_rng(0), []
    while count:
        frames, over = [env.reset()], False
        while count and not over:
            frame, _, over, _ = env.step(rng.integers(env.action_space.n))
            frames.append(frame)
            count -= 1
        episodes.append(np.stack(frames).transpose(0, 3, 1, 2))
    return episodes


class Workload(NamedTuple):
    play: Callable[[int], list[np.ndarray]]  # Episodes of `[frames, C, H, W]`.
    steps: int
    depth: int  # How many frames make an observation.


WORKLOADS = {
    "pong": Workload(functools.partial(atari, "Pong"), 8192, 4),
    "pacman": Workload(functools.partial(atari, "MsPacman"), 8192, 4),
    "crafter": Workload(crafting, 4096, 1),
    "walker": Workload(walking, 2048, 3),
}


def episodes_of(name: str, folder: Path, steps: int | None = None) -> list[np.ndarray]:
    workload = WORKLOADS[name]
    steps = steps or workload.steps
    path = folder / f"simulator-{name}-{steps}.npz"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".draft.npz"), *workload.play(steps))
        path.with_suffix(".draft.npz").rename(path)
    return [np.ascontiguousarray(frames) for frames in np.load(path).values()]


class Transitions(NamedTuple):
    observations: np.ndarray
    next_observations: np.ndarray
    done: np.ndarray


def transitions(name: str, folder: Path, steps: int | None = None) -> Transitions:
    """Frames are stacked along their channels, and an episode's first is repeated."""
    depth, before, after, done = WORKLOADS[name].depth, [], [], []
    for frames in episodes_of(name, folder, steps):
        taken = (np.arange(len(frames))[:, None] + np.arange(1 - depth, 1)).clip(0)
        stacks = frames[taken].reshape(len(frames), -1, *frames.shape[2:])
        before.append(stacks[:-1])
        after.append(stacks[1:])
        done.append(np.arange(1, len(frames)) == len(frames) - 1)
    return Transitions(*map(np.concatenate, (before, after, done)))
