"""Record online, save the buffer as a LeRobot dataset, and train offline from that folder alone.

    python examples/record_and_share.py [--short] [--dataset FOLDER]

Needs `pip install ".[examples]"`. The pendulum and the IQL agent are those of offline_rl.py.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from offline_rl import Pendulum, demonstrator, evaluate, make_loss, view
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.objectives import SoftUpdate

from lazyclip import LeRobotReplayBuffer, RecordVideoTransform, save_lerobot

FPS, LENGTH = 20, 40


def play(world, seed):
    """One episode, in the form that a collector gives."""
    rng = np.random.default_rng(seed)
    frames, states, actions, rewards = [world.reset(seed)], [world.env.state], [], []
    for _ in range(LENGTH):
        actions.append([demonstrator(states[-1], rng)])
        frame, reward = world.step(actions[-1][0])
        frames.append(frame)
        states.append(world.env.state)
        rewards.append([reward / 10])
    seen = TensorDict(pixels=np.stack(frames), state=np.float32(states), batch_size=[LENGTH + 1])
    last = torch.arange(LENGTH)[:, None] == LENGTH - 1
    outcome = {"reward": np.float32(rewards), "done": last, "truncated": last}
    return seen[:-1].update({"action": np.float32(actions), "next": seen[1:].update(outcome)})


def record_and_save(root, episodes):
    """Plays a tenth more than the buffer holds, so the ring has wrapped when it is saved."""
    world = Pendulum()
    with tempfile.TemporaryDirectory() as videos:
        recorder = RecordVideoTransform(videos, in_keys=["pixels"], codec="h264")
        buffer = ReplayBuffer(storage=LazyTensorStorage(episodes * LENGTH), transform=recorder)
        for seed in range(episodes + 1 + episodes // 10):
            buffer.extend(play(world, seed))
        report = save_lerobot(buffer, root, fps=FPS, lossless=True, task="Swing the rod upright")
        recorder.close()
    print(f"Saved {report.episodes} episodes, {report.steps:,} steps: {report.size / 1e6:.1f} MB")


def train(root, updates):
    """Needs only the dataset, which could as well be a URL or an id on the Hub."""
    buffer = LeRobotReplayBuffer(
        root,
        batch_size=512,
        transitions=True,
        delta_timestamps={"observation.images.pixels": [-1 / FPS, 0]},
        cache_bytes=128 << 20,
    )
    actor, loss = make_loss()
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    target = SoftUpdate(loss, tau=0.02)
    for _ in range(updates):
        batch = buffer.sample()
        for step in (batch, batch["next"]):
            step["view"] = view(step.pop("pixels"))
        losses = loss(batch)
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"]).backward()
        optimizer.step()
        schedule.step()
        target.step()

    @torch.no_grad()
    def policy(pixels):
        distribution = actor.get_dist(TensorDict(view=view(pixels), batch_size=len(pixels)))
        return distribution.deterministic_sample[:, 0].clamp(-1, 1)

    return policy


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="a few seconds: too few to learn")
    parser.add_argument("--dataset", type=Path, help="keep the dataset in this new folder")
    args = parser.parse_args(argv)
    episodes, updates, trials, horizon = (2, 3, 1, 20) if args.short else (500, 1500, 10, 200)
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as scratch:
        root = args.dataset or Path(scratch)
        record_and_save(root, episodes)
        # To share it, copy the folder, or: hf upload USER/NAME FOLDER --repo-type dataset
        policy = train(root, updates)

    worlds = [Pendulum() for _ in range(trials)]
    learnt = evaluate(policy, worlds, horizon)
    random = evaluate(lambda pixels: torch.rand(len(pixels)) * 2 - 1, worlds, horizon)
    print(f"Return: {learnt:.0f}, against {random:.0f} for a random policy")
    return learnt, random


if __name__ == "__main__":
    main()
