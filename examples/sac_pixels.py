"""SAC from stacks of three RGB frames of MuJoCo, with 3-step returns.

    python examples/sac_pixels.py [--task Reacher-v5] [--steps 2000] [--raw]

The recorder is one added line, in `make_buffer`. With --raw that line is left out. The coding is
lossless, so both runs print the same losses. With no display, MuJoCo needs libosmesa6.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from lazyclip import RecordVideoTransform

STEPS_PER_BATCH = 16
FEATURES = 32 * 9 * 9


def make_buffer(capacity: int, videos: Path | None, batch_size: int = 64) -> ReplayBuffer:
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(capacity),
        transform=MultiStepTransform(3, gamma=0.99),
        batch_size=batch_size,
    )
    if videos is not None:
        buffer.insert_transform(0, RecordVideoTransform(videos, in_keys=["pixels"]))
    return buffer


def make_env(task: str, episode_steps: int = 1000) -> envs.EnvBase:
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    # By default the camera is aimed at where the robot first stands, before any seed is set.
    view = {"width": 84, "height": 84, "default_camera_config": {"lookat": np.zeros(3)}}
    robot = envs.GymEnv(task, from_pixels=True, pixels_only=True, **view)
    transform = envs.Compose(
        envs.ToTensorImage(),
        envs.CatFrames(3, dim=-3),
        envs.DoubleToFloat(),
        envs.StepCounter(episode_steps),
    )
    return envs.TransformedEnv(robot, transform)


def encoder() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(9, 32, 8, stride=4), nn.ReLU(), nn.Conv2d(32, 32, 4, stride=2), nn.ReLU()),
        nn.Flatten(-3),
    )


class Critic(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.encoder = encoder()
        self.head = nn.Sequential(nn.Linear(FEATURES + actions, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, pixels: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.encoder(pixels), action], -1))


def train(
    buffer: ReplayBuffer, env: envs.EnvBase, *, steps: int = 2000, updates: int = 4, seed: int = 0
) -> Iterator[float]:
    """Yield the sum of the losses of each update."""
    torch.manual_seed(seed)
    env.set_seed(seed)
    actions = env.action_spec.shape[-1]
    head = nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 2 * actions), NormalParamExtractor()
    actor = ProbabilisticActor(
        TensorDictModule(nn.Sequential(encoder(), *head), ["pixels"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
    )
    objective = SACLoss(actor, ValueOperator(Critic(actions), in_keys=["pixels", "action"]))
    target = SoftUpdate(objective, eps=0.995)
    optimizer = torch.optim.Adam(objective.parameters(), lr=3e-4)
    collector = Collector(
        env,
        actor,
        frames_per_batch=STEPS_PER_BATCH,
        total_frames=-(-steps // STEPS_PER_BATCH) * STEPS_PER_BATCH,
        auto_register_policy_transforms=False,
    )
    for batch in collector:
        buffer.extend(batch)
        for _ in range(updates):
            losses = objective(buffer.sample())
            loss = losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            target.step()
            yield loss.item()
    collector.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", default="Reacher-v5")
    parser.add_argument("--steps", type=int, default=2000, help="learning takes far more")
    parser.add_argument("--raw", action="store_true", help="store pixels, for comparison")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        buffer = make_buffer(args.steps, None if args.raw else Path(scratch))
        for update, loss in enumerate(train(buffer, make_env(args.task), steps=args.steps)):
            if update % 50 == 0:
                print(f"update {update:6}  steps {buffer.write_count:8}  loss {loss:.8f}")
        rows = buffer.storage[:].bytes()
        disk = sum(path.stat().st_size for path in Path(scratch).glob("pixels-*"))
        print(f"{len(buffer):,} steps: {rows / 1e6:.1f} MB of rows, {disk / 1e6:.1f} MB of video")


if __name__ == "__main__":
    main()
