"""Does a shuffle pool change what a policy learns? Trains on Pendulum's pixels under five orders.

    python examples/pool_study.py [--seeds 5] [--results runs.jsonl] [--plot pool-study.png]

Needs `pip install ".[examples]"`. The task, the demonstrator and IQL are those of offline_rl.py.
In each run, behaviour cloning and IQL learn from the same batches. A finished run is a line of the
results, and is not repeated. Times are CPU seconds of the process, with evaluation left out.
"""

import argparse
import json
import time
import warnings
from functools import partial
from itertools import count, islice, product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from offline_rl import IQL, MAX_TORQUE, STACK, Pendulum, batches, network, record, view
from torchrl.data import TensorDictReplayBuffer, TensorStorage

from lazyclip import DecodeVideoTransform, LazyClipWarning, PooledLoader

BATCH, EPISODE_STEPS, ANGLES, HARDEST_PUSH = 128, 100, 2048, 6.0
UNIFORM, UNSHUFFLED = "Uniform", "No shuffling"
POOLS = {"Pool of 16 MB": 16e6, "Pool of 3.3 MB": 3.3e6, "Pool of 1 MB": 1e6}
ORDERS = [UNIFORM, *POOLS, UNSHUFFLED]


class QuickPendulum(Pendulum):
    """Looks its frames up by the angle, since drawing each would take longer than training."""

    def __init__(self, pictures, push=None):
        super().__init__()
        self.pictures, self.push = pictures, push

    def reset(self, seed):
        frame = super().reset(seed)
        if self.push is not None:
            self.env.state[1] = self.push
        return frame

    def frame(self):
        return look_up(self.pictures, self.env.state[0])


def look_up(pictures, angle):
    return pictures[np.rint(angle / (2 * np.pi) * len(pictures)).astype(int) % len(pictures)]


def evaluate(policy, pictures, trials, length):
    """As `offline_rl.evaluate`, from the same starts, but with all pendulums in one array."""
    rngs = [np.random.default_rng(10_000 + trial) for trial in range(trials)]
    angle, speed = np.transpose([rng.uniform([-np.pi, -1], [np.pi, 1]) for rng in rngs])
    before, total = look_up(pictures, angle), 0.0
    for _ in range(length):
        now = look_up(pictures, angle)
        actions = policy(torch.from_numpy(np.stack([before, now], 1)).movedim(-1, -3))
        torque, tilt = MAX_TORQUE * actions.numpy(), (angle + np.pi) % (2 * np.pi) - np.pi
        total -= np.mean(tilt**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = np.clip(speed + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
        before, angle = now, angle + 0.05 * speed
    return total


def draw_angles():
    world, pictures = Pendulum(), []
    for angle in np.arange(ANGLES) * 2 * np.pi / ANGLES:
        world.env.state = np.array([angle, 0.0])
        pictures.append(world.frame())
    return np.stack(pictures)


class Cloning:
    """Learns the demonstrator's median action, which its random moves hardly shift."""

    def __init__(self, updates):
        self.actor = network(0, 1)
        self.optimizer = torch.optim.Adam(self.actor.parameters(), lr=2e-3, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, updates)

    def update(self, batch):
        self.optimizer.zero_grad()
        (self.actor(view(batch["pixels"])) - batch["action"]).abs().mean().backward()
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def policy(self, pixels):
        return self.actor(view(pixels))[:, 0].clamp(-1, 1)


LEARNERS = {"Behaviour cloning": Cloning, "IQL": IQL}


def prepare(folder, episodes):
    """The frames by angle, and a buffer of the demonstrator's episodes.

    Each starts with a push, from hard left in the first to hard right in the last. So, as in most
    datasets, the order in which they are stored is not a random one.
    """
    saved = folder / "data.pt"
    if not saved.exists():
        folder.mkdir(parents=True, exist_ok=True)
        pictures, steps = draw_angles(), []
        for n, push in enumerate(np.linspace(-HARDEST_PUSH, HARDEST_PUSH, episodes)):
            episode = record(folder / f"{n}.mp4", QuickPendulum(pictures, push), n, EPISODE_STEPS)
            steps.append(episode.set("episode", torch.full(episode.shape, n)))
        torch.save((pictures, torch.cat(steps)), saved)
    pictures, steps = torch.load(saved, weights_only=False)
    decode = DecodeVideoTransform(
        in_keys=["pixels", ("next", "pixels")], offsets=STACK, num_threads=1
    )
    buffer = TensorDictReplayBuffer(
        storage=TensorStorage(steps), batch_size=BATCH, transform=decode
    )
    return pictures, buffer


def indices(order, steps, seed):
    """Uniform draws, or consecutive steps from a place that follows the seed."""
    rng = np.random.default_rng(seed)
    for first in count(rng.integers(steps), BATCH):
        rows = rng.integers(steps, size=BATCH) if order == UNIFORM else first + np.arange(BATCH)
        yield torch.from_numpy(rows % steps)


def stream_of(buffer, decoded, order, seed, updates):
    """The batches, and the seconds to add for each.

    To decode every uniform batch would take most of the study's time. So without a pool, batches
    come from steps that were decoded once, and the cost of decoding is measured on one in thirty.
    """
    if order in POOLS:
        return batches(buffer, POOLS[order], seed), None
    start, timed = time.process_time(), -(-updates // 30)
    for rows in islice(indices(order, len(buffer), seed), timed):
        buffer[rows]
    cost = (time.process_time() - start) / timed
    return (decoded[rows] for rows in indices(order, len(buffer), seed)), cost


def run(buffer, decoded, order, seed, updates, score):
    torch.manual_seed(seed)  # So under every order, a seed starts from the same weights.
    learners = {name: kind(updates) for name, kind in LEARNERS.items()}
    stream, cost = stream_of(buffer, decoded, order, seed, updates)
    seconds, episodes = dict.fromkeys(["sampling", *learners], 0.0), []
    curves = {name: [] for name in learners}
    start = time.process_time()
    for update, batch in enumerate(islice(stream, updates), 1):
        episodes.append(len(batch["episode"].unique()))
        for name, learner in learners.items():
            began = time.thread_time()
            learner.update(batch)
            seconds[name] += (took := time.thread_time() - began)
            start += took
        if update % (updates // 5) == 0:
            # All that is left of the process's time, the pool's thread included.
            seconds["sampling"] = time.process_time() - start if cost is None else cost * update
            began = time.thread_time()
            for name, learner in learners.items():
                result = score(learner.policy)
                spent = seconds["sampling"] + seconds[name]
                curves[name].append([update, round(spent, 2), round(result, 1)])
            start += time.thread_time() - began
    seconds = {part: round(took, 2) for part, took in seconds.items()}
    return {"curves": curves, "episodes": round(np.mean(episodes), 2), "seconds": seconds}


def interval(values):
    """The mean over seeds, the first axis, and half the width of its 95% Student's t interval."""
    freedom = len(values) - 1
    t = np.linspace(0, 200, 200_001)
    tail = np.cumsum((1 + t**2 / freedom) ** (-(freedom + 1) / 2))
    quantile = t[tail.searchsorted(0.95 * tail[-1])]
    return values.mean(0), quantile * values.std(0, ddof=1) / np.sqrt(len(values))


def report(results, buffer, path):
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    for name, row in zip(LEARNERS, figure.subplots(2, 2, sharey="row"), strict=True):
        curves = {order: np.array([r["curves"][name] for r in results[order]]) for order in ORDERS}
        print(f"{name}: final return; its difference from uniform, seed by seed; CPU seconds")
        for order, curve in curves.items():
            mean, half = interval(curve[..., 2])
            gap = interval(curve[:, -1, 2] - curves[UNIFORM][:, -1, 2])
            print(
                f"  {order:15} {mean[-1]:5.0f} ± {half[-1]:3.0f}  {gap[0]:+5.0f} ± {gap[1]:3.0f}  "
                f"{curve[:, -1, 1].mean():5.1f}"
            )
            for axes, x in zip(row, curve[..., :2].mean(0).T, strict=True):
                (line,) = axes.plot(x, mean, marker=".", label=order)
                axes.fill_between(
                    x, mean - half, mean + half, color=line.get_color(), alpha=0.15, lw=0
                )
        row[0].set(title=name, xlabel="Updates", ylabel="Mean return")
        row[1].set(title=name, xlabel="CPU seconds of sampling and training")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)
    for order, runs in results.items():
        episodes = np.mean([r["episodes"] for r in runs])
        sampling = np.mean([r["seconds"]["sampling"] for r in runs])
        pool = PooledLoader(buffer, pool_bytes=POOLS[order]).mixing() if order in POOLS else ""
        print(f"{order}: {episodes:.1f} episodes in a batch, {sampling:.1f} s of sampling. {pool}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("pool-study"))
    parser.add_argument("--seeds", type=int, default=5, help="at least 2")
    parser.add_argument("--results", type=Path, help="by default, runs.jsonl in the folder")
    parser.add_argument("--plot", default="pool-study.png", help="where the plot goes")
    parser.add_argument("--short", action="store_true", help="a few seconds: too few to learn")
    parser.add_argument("--stop-after", type=float, default=np.inf, metavar="SECONDS")
    args = parser.parse_args(argv)
    episodes, updates, trials, horizon = (4, 5, 2, 20) if args.short else (200, 800, 40, 200)
    folder, start = args.folder / "short" if args.short else args.folder, time.monotonic()
    pictures, buffer = prepare(folder, episodes)
    score = partial(evaluate, pictures=pictures, trials=trials, length=horizon)

    saved = args.results or folder / "runs.jsonl"
    saved.touch()
    runs = {(r["seed"], r["order"]): r for r in map(json.loads, saved.read_text().splitlines())}
    decoded, results = buffer[:], {order: [] for order in ORDERS}
    for seed, order in product(range(args.seeds), ORDERS):
        if (seed, order) not in runs:
            if time.monotonic() - start > args.stop_after:
                print("Stopped. Run it again to go on.")
                return None
            # The smallest pool is meant to be too small.
            with warnings.catch_warnings(action="ignore", category=LazyClipWarning):
                result = run(buffer, decoded, order, seed, updates, score)
            runs[seed, order] = {"order": order, "seed": seed} | result
            with saved.open("a") as file:
                print(json.dumps(runs[seed, order]), file=file)
        results[order].append(runs[seed, order])
    report(results, buffer, args.plot)
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
