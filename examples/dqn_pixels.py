"""DQN on Atari, with a replay buffer that keeps its frames on disk.

    python examples/dqn_pixels.py [--game Pong] [--steps 5000] [--raw]

The recorder is one added line, in `make_buffer`. With --raw that line is left out. The coding is
lossless, so both runs print the same losses.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, ReplayBuffer, TensorDictPrioritizedReplayBuffer
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from lazyclip import RecordVideoTransform

try:
    import ale_py
    import gymnasium
except ImportError:
    raise SystemExit('This needs ale-py and gymnasium: pip install ".[examples]"') from None

STEPS_PER_BATCH = 32


def make_buffer(capacity: int, videos: Path | None, seed: int = 0) -> ReplayBuffer:
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0.6,
        beta=0.4,
        storage=LazyMemmapStorage(capacity),
        batch_size=32,
        prefetch=1,
        generator=torch.Generator().manual_seed(seed),
    )
    if videos is not None:
        buffer.insert_transform(0, RecordVideoTransform(videos, in_keys=["pixels"]))
    return buffer


def make_env(game: str, episode_steps: int, normalize: bool = False) -> envs.EnvBase:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gymnasium.register_envs(ale_py)
    atari = envs.GymEnv(f"ALE/{game}-v5", from_pixels=True, categorical_action_encoding=True)
    transform = envs.Compose(
        envs.ToTensorImage(),
        envs.GrayScale(),
        envs.Resize(84, 84),
        envs.CatFrames(4, dim=-3),
        envs.StepCounter(episode_steps),
    )
    if normalize:
        transform.append(envs.VecNorm(in_keys=["pixels"], new_api=False))
    return envs.TransformedEnv(atari, transform)


def q_network(actions: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU(), nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(-3)),
        *(nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, actions)),
    )


def train(
    buffer: ReplayBuffer, env: envs.EnvBase, *, steps: int = 5000, updates: int = 8, seed: int = 0
) -> Iterator[float]:
    """Yield the loss of each update."""
    torch.manual_seed(seed)
    env.set_seed(seed)
    actor = QValueActor(q_network(env.action_spec.n), in_keys=["pixels"], spec=env.action_spec)
    explore = EGreedyModule(env.action_spec, annealing_num_steps=steps // 2, eps_end=0.05)
    objective = DQNLoss(actor, action_space=env.action_spec, loss_function="smooth_l1")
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
        buffer.extend(batch)
        explore.step(len(batch))
        for _ in range(updates):
            sample = buffer.sample()
            loss = objective(sample)["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            target.step()
            buffer.synchronize()  # Or the next batch would depend on which thread was quicker.
            buffer.update_tensordict_priority(sample)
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
        buffer = make_buffer(args.capacity, None if args.raw else videos, args.seed)
        if not args.raw:
            buffer.transform[0].prune_with(buffer)
        losses = train(buffer, make_env(args.game, 27_000), steps=args.steps, seed=args.seed)
        for update, loss in enumerate(losses):
            if update % 50 == 0:
                print(f"update {update:6}  steps {buffer.write_count:8}  loss {loss:.8f}")
        rows = buffer.storage[:].bytes()
        disk = sum(path.stat().st_size for path in videos.glob("pixels-*"))
        print(f"{len(buffer):,} steps: {rows / 1e6:.1f} MB of rows, {disk / 1e6:.1f} MB of video")


if __name__ == "__main__":
    main()
