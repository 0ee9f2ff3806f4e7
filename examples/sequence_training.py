"""Sequence training on a LeRobot dataset: slices of every camera in, action chunks out.

    python examples/sequence_training.py [DATASET] [--short]

Needs `pip install ".[lerobot]"`. By default it uses the two-camera dataset of the tests, whose
frames show the number that its actions are made from.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from lazyclip import LeRobotMetadata, LeRobotReplayBuffer

TEST_DATASET = Path(__file__).parent.parent / "tests/data/lerobot/v30"
SLICES, SLICE_LEN, CHUNK = 8, 6, 8
SIZE = (32, 32)


class Policy(nn.Module):
    """A small CNN per camera, a GRU over time, and a chunk of actions at each step."""

    def __init__(self, cameras, action_size):
        super().__init__()
        self.eyes = nn.ModuleList(
            nn.Sequential(
                *(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 2, stride=2)),
                *(nn.ReLU(), nn.Flatten(), nn.Linear(32 * 4 * 4, 64)),
            )
            for _ in range(cameras)
        )
        self.memory = nn.GRU(64 * cameras, 128, batch_first=True)
        self.head = nn.Linear(128, CHUNK * action_size)

    def forward(self, views):
        """From `[B, T, 3, H, W]` per camera to `[B, T, CHUNK, action_size]`."""
        seen = [eye(view.flatten(0, 1) / 255) for eye, view in zip(self.eyes, views, strict=True)]
        states, _ = self.memory(torch.cat(seen, -1).unflatten(0, views[0].shape[:2]))
        return self.head(states).unflatten(-1, (CHUNK, -1))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", default=TEST_DATASET)
    parser.add_argument("--action", default="action", help="the column of actions")
    parser.add_argument("--short", action="store_true", help="40 updates in place of 500")
    args = parser.parse_args(argv)
    updates = 40 if args.short else 500
    torch.manual_seed(0)

    metadata = LeRobotMetadata(args.dataset)
    views = {camera: f"view{number}" for number, camera in enumerate(metadata.cameras)}
    buffer = LeRobotReplayBuffer(
        args.dataset,
        batch_size=SLICES * SLICE_LEN,
        slice_len=SLICE_LEN,
        columns=[args.action],
        key_map=views | {args.action: "action"},
        delta_timestamps={args.action: [step / metadata.fps for step in range(CHUNK)]},
        size=SIZE,
        prefetch=2,
    )
    mean, std = (metadata.stats[args.action][name] for name in ("mean", "std"))
    policy = Policy(len(views), len(mean))
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3)

    errors = []
    for update in range(1, updates + 1):
        batch = buffer.sample().reshape(SLICES, SLICE_LEN)
        predicted = policy([batch[key] for key in views.values()])
        error = (predicted - (batch["action"] - mean) / (std + 1e-6)).abs()
        loss = error[~batch["action_is_pad"]].mean()  # A chunk may run past its episode's end.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        errors.append(loss.item())
        if update == 1 or update % (updates // 5) == 0:
            print(f"Step {update}: mean error {errors[-1]:.3f} standard deviations")
    return errors


if __name__ == "__main__":
    main()
