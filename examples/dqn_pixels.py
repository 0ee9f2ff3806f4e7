"""DQN on Atari, with a replay buffer that holds video in place of pixels.

    python examples/dqn_pixels.py [--game Pong] [--steps 5000] [--raw]

The buffer records one 84x84 frame per step, and stacks the last four as it samples. With --raw it
holds the stacks themselves. The coding is lossless, so both runs print the same losses.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import CatFrames, Compose, EnvBase, GymWrapper, TransformedEnv, UnsqueezeTransform
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from lazyclip import RecordVideoTransform

try:
    import ale_py
    import gymnasium
except ImportError:
    raise SystemExit('This needs ale-py and gymnasium: pip install ".[examples]"') from None

STEPS_PER_BATCH = 32


def make_buffer(capacity: int, videos: Path | None) -> ReplayBuffer:
    storage = LazyTensorStorage(capacity)
    if videos is None:
        return ReplayBuffer(storage=storage)
    recorder = RecordVideoTransform(videos, in_keys=["pixels"], offsets=[-3, -2, -1, 0])
    buffer = ReplayBuffer(storage=storage, transform=recorder)
    recorder.prune_with(buffer)
    return buffer


def make_env(game: str, episode_steps: int) -> EnvBase:
    """Observations hold the latest frame as "pixels", and the last four as "stack"."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gymnasium.register_envs(ale_py)
    atari = gymnasium.wrappers.TransformObservation(
        gymnasium.make(f"ALE/{game}-v5", obs_type="grayscale", max_episode_steps=episode_steps),
        lambda frame: {"pixels": np.array(Image.fromarray(frame).resize((84, 84), Image.BOX))},
        gymnasium.spaces.Dict(pixels=gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)),
    )
    stack = Compose(
        UnsqueezeTransform(-3, in_keys=["pixels"], out_keys=["stack"]),
        CatFrames(4, dim=-3, in_keys=["stack"]),
    )
    return TransformedEnv(GymWrapper(atari, categorical_action_encoding=True), stack)


class QNetwork(nn.Sequential):
    def __init__(self, actions: int) -> None:
        super().__init__(
            *(nn.Conv2d(4, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
            *(nn.Flatten(-3), nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, actions)),
        )

    def forward(self, stack: torch.Tensor) -> torch.Tensor:
        return super().forward(stack / 255)


def to_store(batch: TensorDictBase, raw: bool) -> TensorDictBase:
    steps = batch.select("pixels", "stack", "action", "next")
    for observation in steps, steps["next"]:
        stack = observation.pop("stack")
        if raw:
            observation["pixels"] = stack
    return steps


def train(
    buffer: ReplayBuffer,
    *,
    raw: bool,
    game: str = "Pong",
    steps: int = 5000,
    episode_steps: int = 27_000,
    updates: int = 4,
    seed: int = 0,
) -> Iterator[float]:
    """Yield the loss of each update."""
    torch.manual_seed(seed)
    env = make_env(game, episode_steps)
    env.set_seed(seed)
    network = QNetwork(env.action_spec.n)
    explore = EGreedyModule(env.action_spec, annealing_num_steps=steps // 2, eps_end=0.05)
    actor, learner = (
        QValueActor(network, in_keys=[key], spec=env.action_spec) for key in ("stack", "pixels")
    )
    objective = DQNLoss(learner, action_space=env.action_spec, loss_function="smooth_l1")
    target = SoftUpdate(objective, eps=0.995)
    optimizer = torch.optim.Adam(objective.parameters(), lr=1e-4)
    collector = Collector(
        env,
        TensorDictSequential(actor, explore),
        frames_per_batch=STEPS_PER_BATCH,
        total_frames=-(-steps // STEPS_PER_BATCH) * STEPS_PER_BATCH,
        auto_register_policy_transforms=False,
    )
    for batch in collector:
        buffer.extend(to_store(batch, raw))
        explore.step(len(batch))
        for _ in range(updates):
            loss = objective(buffer.sample(32))["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            target.step()
            yield loss.item()
    collector.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--steps", type=int, default=5000, help="learning to play takes millions")
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--raw", action="store_true", help="store pixels, for comparison")
    parser.add_argument("--videos", type=Path, help="keep the videos in this folder")
    args = parser.parse_args()
    if min(args.steps, args.capacity) < 2:
        parser.error("--steps and --capacity must be at least 2")

    with tempfile.TemporaryDirectory() as scratch:
        videos = args.videos or Path(scratch)
        buffer = make_buffer(args.capacity, None if args.raw else videos)
        losses = train(buffer, raw=args.raw, game=args.game, steps=args.steps, seed=args.seed)
        for update, loss in enumerate(losses):
            if update % 50 == 0:
                print(f"update {update:6}  steps {buffer.write_count:8}  loss {loss:.8f}")
        memory = buffer.storage[:].bytes()
        disk = sum(path.stat().st_size for path in videos.glob("pixels-*"))
        print(
            f"{len(buffer):,} steps: {memory / 1e6:.1f} MB in memory, {disk / 1e6:.1f} MB on disk"
        )


if __name__ == "__main__":
    main()
