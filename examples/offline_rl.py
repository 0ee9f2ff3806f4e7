"""Offline RL from video: record Pendulum episodes as MP4 files, and train IQL on their pixels.

    python examples/offline_rl.py [--short] [--plot returns.png] [--pool-bytes 32e6]

Needs `pip install ".[examples]"`. The policy sees only frames, never the pendulum's state.
"""

import argparse
import os
import tempfile
from itertools import islice
from pathlib import Path

import av
import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import IQLLoss, SoftUpdate

from lazyclip import DecodeVideoTransform, PooledLoader, VideoClipRef

SIDE, CELLS = 32, 8
STACK = [-1, 0]  # One frame shows the angle. It takes two to show the speed.
MAX_TORQUE = 2.0


class Pendulum:
    """Gymnasium's pendulum, with actions from -1 to 1 and a camera close to the rod."""

    def __init__(self):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        self.env = gymnasium.make("Pendulum-v1", render_mode="rgb_array").unwrapped
        self.env.screen_dim = 8 * SIDE

    def reset(self, seed):
        self.env.reset(seed=seed)
        return self.frame()

    def step(self, action):
        _, reward, *_ = self.env.step(np.array([MAX_TORQUE * action], np.float32))
        return self.frame(), float(reward)

    def frame(self):
        self.env.last_u = None  # Or an arrow gives the last action away.
        middle = slice(2 * SIDE, 6 * SIDE)
        return np.asarray(Image.fromarray(self.env.render()[middle, middle]).reduce(4))


def demonstrator(state, rng):
    """Pumps energy until the rod is near the top, then balances. Three in ten moves are random."""
    if rng.random() < 0.3:
        return rng.uniform(-1, 1)
    angle, speed = (state[0] + np.pi) % (2 * np.pi) - np.pi, state[1]
    if abs(angle) < 0.5:
        return np.clip(-5 * angle - speed, -1, 1)
    energy = speed**2 / 2 + 15 * (np.cos(angle) - 1)
    return np.clip(-energy * speed / 4, -1, 1)


def record(path, world, seed, length):
    """Write one episode's video, and return its transitions, which refer to that video."""
    rng = np.random.default_rng(seed)
    frames, actions, rewards = [world.reset(seed)], [], []
    for _ in range(length):
        actions.append(demonstrator(world.env.state, rng))
        frame, reward = world.step(actions[-1])
        frames.append(frame)
        rewards.append(reward)
    with av.open(path, "w") as container:
        # Lossless, so that the policy is trained on the very pixels that it is evaluated on.
        stream = container.add_stream("libx264rgb", rate=20, options={"qp": "0", "g": "8"})
        stream.height, stream.width, stream.pix_fmt = SIDE, SIDE, "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())

    video = VideoClipRef.from_file(path)
    last = torch.arange(length)[:, None] == length - 1
    outcome = {
        "pixels": video[1:],
        "reward": torch.tensor(rewards)[:, None] / 10,
        "done": last,
        "terminated": torch.zeros_like(last),
    }
    action = torch.tensor(actions, dtype=torch.float32)[:, None]
    return TensorDict(pixels=video[:-1], action=action, next=outcome, batch_size=[length])


def view(pixels):
    """From stacks of two frames to the darkness of the newer one, and its change."""
    # Coarse cells change smoothly with the angle, so few episodes are enough to learn from.
    darkness = nn.functional.avg_pool2d(1 - pixels[:, :, 1] / 255, SIDE // CELLS)
    before, now = darkness.flatten(-2).unbind(1)
    return torch.cat([3 * now, 15 * (now - before)], -1)


def network(inputs, outputs):
    """An MLP over a view and any further inputs."""
    return MLP(2 * CELLS**2 + inputs, outputs, num_cells=[128, 128], activation_class=nn.ReLU)


def make_loss():
    actor = ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(network(0, 2), NormalParamExtractor(scale_lb=0.1)),
            in_keys=["view"],
            out_keys=["loc", "scale"],
        ),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        # Wider than the actions, since one on the bound would have no finite log-probability.
        distribution_kwargs={"low": -1.5, "high": 1.5},
    )
    quality = ValueOperator(network(1, 1), in_keys=["view", "action"])
    value = ValueOperator(network(0, 1), in_keys=["view"])
    loss = IQLLoss(actor, quality, value, temperature=3.0, expectile=0.7)
    loss.make_value_estimator(gamma=0.95)
    return actor, loss


class IQL:
    def __init__(self, updates):
        self.actor, self.loss = make_loss()
        self.optimizer = torch.optim.Adam(self.loss.parameters(), lr=2e-3, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, updates)
        self.target = SoftUpdate(self.loss, tau=0.02)

    def update(self, batch):
        for step in (batch, batch["next"]):
            step["view"] = view(step.pop("pixels"))
        losses = self.loss(batch)
        self.optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"]).backward()
        self.optimizer.step()
        self.schedule.step()
        self.target.step()

    @torch.no_grad()
    def policy(self, pixels):
        distribution = self.actor.get_dist(TensorDict(view=view(pixels), batch_size=len(pixels)))
        return distribution.deterministic_sample[:, 0].clamp(-1, 1)


def batches(buffer, pool_bytes, seed):
    """Without end: uniform samples, or with `pool_bytes`, epochs through a shuffle pool."""
    if pool_bytes is None:
        while True:
            yield buffer.sample()
    loader = PooledLoader(buffer, pool_bytes=pool_bytes, seed=seed, drop_last=True)
    while True:
        yield from loader


def evaluate(policy, worlds, length):
    """The mean return of `policy`, which maps stacks of frames to actions."""
    now = np.stack([world.reset(10_000 + seed) for seed, world in enumerate(worlds)])
    before, total = now, 0.0
    for _ in range(length):
        actions = policy(torch.from_numpy(np.stack([before, now], 1)).movedim(-1, -3))
        frames, rewards = zip(*map(Pendulum.step, worlds, actions.tolist()), strict=True)
        before, now, total = now, np.stack(frames), total + np.mean(rewards)
    return total


def plot(path, returns, random_return):
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(returns), list(returns.values()), marker="o", label="IQL from video")
    axes.axhline(random_return, color="gray", linestyle="--", label="Random policy")
    axes.set(xlabel="Gradient steps", ylabel="Mean return", title="Pendulum from pixels")
    axes.legend()
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="a few seconds: too few to learn")
    parser.add_argument("--plot", default="offline_rl.png", help="where the plot goes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pool-bytes", type=float, help="sample epochs through a shuffle pool")
    args = parser.parse_args(argv)
    episodes, updates, trials, horizon = (3, 10, 2, 20) if args.short else (500, 1500, 10, 200)
    torch.manual_seed(args.seed)
    worlds = [Pendulum() for _ in range(trials)]

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{episode}.mp4") for episode in range(episodes)]
        steps = torch.cat([record(path, worlds[0], seed, 40) for seed, path in enumerate(paths)])
        size = sum(path.stat().st_size for path in paths)
        print(f"Recorded {len(steps):,} steps in {size / 1e6:.1f} MB of video")
        buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(len(steps)),
            batch_size=min(512, len(steps)),
            transform=DecodeVideoTransform(
                in_keys=["pixels", ("next", "pixels")], offsets=STACK, cache_bytes=128 << 20
            ),
        )
        buffer.extend(steps)

        learner = IQL(updates)
        policy = learner.policy
        random_return = evaluate(lambda pixels: torch.rand(len(pixels)) * 2 - 1, worlds, horizon)
        print(f"Random policy: return {random_return:.0f}")
        returns = {0: evaluate(policy, worlds, horizon)}
        for update, batch in enumerate(
            islice(batches(buffer, args.pool_bytes, args.seed), updates), 1
        ):
            learner.update(batch)
            if update % (updates // 5) == 0:
                returns[update] = evaluate(policy, worlds, horizon)
                print(f"Step {update}: return {returns[update]:.0f}", flush=True)

    plot(args.plot, returns, random_return)
    return returns[updates], random_return


if __name__ == "__main__":
    main()
