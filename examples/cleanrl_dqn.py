"""DQN on Atari in one file, with a NumPy replay buffer of its own, as CleanRL writes them.

    python examples/cleanrl_dqn.py [--game Pong] [--steps 100000] [--raw]

Two lines in `ReplayBuffer.__init__` are the whole change. With --raw they are as they were: the
losses are the same, and a million steps take 56 GB.
"""

from __future__ import annotations

import argparse
import copy

import ale_py
import gymnasium
import numpy as np
import torch
from PIL import Image
from torch import nn

from lazyclip import FrameArray

BATCH_SIZE, DISCOUNT, STEPS_PER_UPDATE, STEPS_PER_TARGET = 32, 0.99, 4, 1000


class ReplayBuffer:
    def __init__(self, size: int, shape: tuple[int, ...], raw: bool) -> None:
        if raw:
            self.observations = np.zeros((size, *shape), np.uint8)
            self.next_observations = np.zeros((size, *shape), np.uint8)
        else:
            self.observations = FrameArray((size, *shape), np.uint8)
            self.next_observations = self.observations.sibling()
        self.actions = np.zeros(size, np.int64)
        self.rewards = np.zeros(size, np.float32)
        self.terminated = np.zeros(size, bool)
        self.size, self.count = size, 0

    def columns(self) -> tuple:
        frames = self.observations, self.next_observations
        return *frames, self.actions, self.rewards, self.terminated

    def add(self, *step: object) -> None:
        for column, value in zip(self.columns(), step, strict=True):
            column[self.count % self.size] = value
        self.count += 1

    def sample(self, rng: np.random.Generator) -> list[torch.Tensor]:
        rows = rng.integers(min(self.count, self.size), size=BATCH_SIZE)
        return [torch.from_numpy(column[rows]) for column in self.columns()]


def make_env(game: str) -> gymnasium.Env:
    def shrink(frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize((84, 84), Image.Resampling.BOX))

    gymnasium.register_envs(ale_py)
    env = gymnasium.make(f"ALE/{game}-v5", obs_type="grayscale")
    space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    env = gymnasium.wrappers.TransformObservation(env, shrink, space)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def make_network(actions: int) -> nn.Module:
    layers: list[nn.Module] = []
    for shape in (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
        layers += [nn.Conv2d(*shape), nn.ReLU()]
    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, actions)
    return nn.Sequential(*layers, *head)


def td_loss(network: nn.Module, target: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    before, after, actions, rewards, terminated = batch
    with torch.no_grad():
        wanted = rewards + DISCOUNT * target(after / 255).amax(1) * ~terminated
    values = network(before / 255)[torch.arange(len(actions)), actions]
    return nn.functional.smooth_l1_loss(values, wanted)


def main(arguments: list[str] | None = None) -> tuple[list[float], int]:
    """Returns the losses, and the bytes that the observations take."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--learning-starts", type=int, default=5_000)
    parser.add_argument("--buffer-size", type=int, default=1_000_000)
    parser.add_argument("--raw", action="store_true", help="keep the frames in NumPy arrays")
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    rng, env, losses = np.random.default_rng(0), make_env(args.game), []
    network = make_network(env.action_space.n)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-4)
    buffer = ReplayBuffer(args.buffer_size, env.observation_space.shape, args.raw)
    observation, score = env.reset(seed=0)[0], 0.0
    for step in range(args.steps):
        action = rng.integers(env.action_space.n)
        if rng.random() > max(1 - 10 * step / args.steps, 0.05):
            with torch.no_grad():
                action = network(torch.from_numpy(observation)[None] / 255).argmax().item()
        following, reward, terminated, truncated, _ = env.step(action)
        buffer.add(observation, following, action, np.sign(reward), terminated)
        observation, score = following, score + reward
        if terminated or truncated:
            print(f"step {step:,}: score {score:.0f}")
            observation, score = env.reset()[0], 0.0
        if step >= args.learning_starts and step % STEPS_PER_UPDATE == 0:
            loss = td_loss(network, target, buffer.sample(rng))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if step % STEPS_PER_TARGET == 0:
            target.load_state_dict(network.state_dict())

    size = buffer.observations.nbytes + buffer.next_observations.nbytes
    print(f"The observations take {size / 1e6:,.1f} MB.")
    return losses, size


if __name__ == "__main__":
    main()
