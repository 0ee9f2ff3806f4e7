"""Does a shuffle pool change what a policy learns? Trains on Pendulum's pixels under five orders.

    python examples/pool_study.py [--seeds 5 20] [--results runs.jsonl] [--plot pool-study.png]

Needs `pip install ".[examples]"`. The task, the demonstrator and IQL are those of offline_rl.py.
A finished run is a line of the results, and is not repeated.

To afford many seeds, learners take their rows from steps that were decoded once. What sampling
costs under each order is measured on the buffer and the loader themselves, and added to their time.

The data is 200 episodes of 100 steps, whose stored order is not random. Cloning and IQL each make
1,500 updates. Time is CPU time. Intervals are 95% Student's t over seeds, and a seed starts from
the same weights under every order. `--results docs/pool-study.jsonl` plots the runs on record: no
pool learned detectably worse than uniform sampling, and with no shuffling cloning clearly did.

It is one small task that is not very sensitive to order, and the count of updates was chosen after
a pilot. It says little about large models, slices, or data thousands of times the pool.
"""

import argparse
import json
import time
import warnings
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from offline_rl import IQL, MAX_TORQUE, STACK, Pendulum, network, record, view
from tensordict import TensorDict
from torch.fx.experimental.proxy_tensor import make_fx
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

    def update(self, seen, action, *_):
        self.optimizer.zero_grad()
        (self.actor(seen) - action).abs().mean().backward()
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def policy(self, pixels):
        return self.actor(view(pixels))[:, 0].clamp(-1, 1)


class TracedIQL(IQL):
    """Records the example's loss as a graph, which gives the same gradients in half the time."""

    graph = None

    def gradients(self, seen, action, next_seen, reward, done, terminated):
        outcome = {"view": next_seen, "reward": reward, "done": done, "terminated": terminated}
        losses = self.loss(TensorDict(view=seen, action=action, next=outcome, batch_size=[BATCH]))
        total = losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"]
        return torch.autograd.grad(total, self.optimizer.param_groups[0]["params"])

    def update(self, *batch):
        if self.graph is None:
            self.gradients(*batch)  # The first call sets the loss up.
            trace = make_fx(lambda *x: self.gradients(*x), _error_on_data_dependent_ops=False)
            self.graph = trace(*batch)
            self.graph.graph.eliminate_dead_code()
            self.graph.recompile()
        with torch.no_grad():
            gradients = self.graph(*batch)
        for weights, own in zip(self.optimizer.param_groups[0]["params"], gradients, strict=True):
            weights.grad = own.contiguous()
        self.optimizer.step()
        self.schedule.step()
        self.target.step()


LEARNERS = {"IQL": TracedIQL, "Behaviour cloning": Cloning}
SAMPLING = "Sampling"


def columns(batch):
    """What the learners take."""
    outcome = batch["next"]
    rest = (outcome[key] for key in ("reward", "done", "terminated"))
    return view(batch["pixels"]), batch["action"], view(outcome["pixels"]), *rest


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
            steps.append(
                record(folder / f"{n}.mp4", QuickPendulum(pictures, push), n, EPISODE_STEPS)
            )
        torch.save((pictures, torch.cat(steps)), saved)
    pictures, steps = torch.load(saved, weights_only=False)
    steps["row"] = torch.arange(len(steps))
    decode = DecodeVideoTransform(
        in_keys=["pixels", ("next", "pixels")], offsets=STACK, num_threads=1
    )
    buffer = TensorDictReplayBuffer(
        storage=TensorStorage(steps), batch_size=BATCH, transform=decode
    )
    return pictures, buffer


def loader_for(buffer, order, seed):
    return PooledLoader(buffer, pool_bytes=POOLS[order], seed=seed, drop_last=True)


def indices(buffer, order, seed):
    """The rows of each batch. With no shuffling, the seed picks the step to start from."""
    if order in POOLS:
        loader = loader_for(buffer, order, seed)
        for epoch in count():
            yield from torch.from_numpy(loader._first_lap(epoch).rows).split(BATCH)
    rng, steps = np.random.default_rng(seed), len(buffer)
    for first in count(rng.integers(steps), BATCH):
        rows = rng.integers(steps, size=BATCH) if order == UNIFORM else first + np.arange(BATCH)
        yield torch.from_numpy(rows % steps)


def sample(buffer, order, seed):
    """Decode an epoch through a pool, or else a fifth of one. Returns the means for a batch."""
    size = len(buffer) // BATCH
    planned = list(islice(indices(buffer, order, seed), size if order in POOLS else size // 5 + 1))
    start = time.process_time()  # Of all threads.
    batches = (
        loader_for(buffer, order, seed) if order in POOLS else map(buffer.__getitem__, planned)
    )
    # The smallest pool is meant to be too small.
    with warnings.catch_warnings(action="ignore", category=LazyClipWarning):
        for rows, batch in zip(planned, batches, strict=True):
            assert torch.equal(batch["row"], rows), "the learners would get another order"
            columns(batch)
    seconds = (time.process_time() - start) / len(planned)
    episodes = np.mean([len((rows // EPISODE_STEPS).unique()) for rows in planned])
    return {"seconds": round(seconds, 5), "episodes": round(episodes, 1)}


def train(kind, decoded, rows, seed, updates, score):
    """Returns the updates, CPU seconds and return at five points. Evaluation is not timed."""
    torch.manual_seed(seed)  # So under every order, a seed starts from the same weights.
    learner, seconds, curve = kind(updates), 0.0, []
    for update, batch in enumerate(islice(rows, updates), 1):
        start = time.thread_time()
        learner.update(*(column[batch] for column in decoded))
        seconds += time.thread_time() - start
        if update % (updates // 5) == 0:
            curve.append([update, round(seconds, 2), round(score(learner.policy), 1)])
    return {"curve": curve}


def interval(values):
    """The mean over seeds, the first axis, and half the width of its 95% Student's t interval."""
    freedom = len(values) - 1
    t = np.linspace(0, 200, 200_001)
    tail = np.cumsum((1 + t**2 / freedom) ** (-(freedom + 1) / 2))
    quantile = t[tail.searchsorted(0.95 * tail[-1])]
    return values.mean(0), quantile * values.std(0, ddof=1) / np.sqrt(len(values))


def report(runs, buffer, path):
    def of(task, order, field):
        return np.array(
            [run[field] for key, run in sorted(runs.items()) if key[1:] == (task, order)]
        )

    cost = {order: of(SAMPLING, order, "seconds").mean() for order in ORDERS}
    for order in ORDERS:
        episodes = of(SAMPLING, order, "episodes").mean()
        pool = loader_for(buffer, order, 0).mixing() if order in POOLS else ""
        print(f"{order}: {episodes:.0f} episodes and {1e3 * cost[order]:.1f} ms a batch. {pool}")
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    for name, row in zip(LEARNERS, figure.subplots(2, 2, sharey="row"), strict=True):
        curves = {order: of(name, order, "curve") for order in ORDERS}
        # An update is the same work under every order, so only sampling sets their times apart.
        updates, learning = np.concatenate(list(curves.values()))[..., :2].mean(0).T
        print(f"{name}: final return; its difference from uniform, seed by seed; CPU seconds")
        for order, curve in curves.items():
            mean, half = interval(curve[..., 2])
            gap = interval(curve[:, -1, 2] - curves[UNIFORM][:, -1, 2])
            seconds = learning + cost[order] * updates
            print(
                f"  {order:15} {mean[-1]:5.0f} ± {half[-1]:3.0f}  {gap[0]:+5.0f} ± {gap[1]:3.0f}  "
                f"{seconds[-1]:5.1f}"
            )
            for axes, x in zip(row, (updates, seconds), strict=True):
                colour = axes.plot(x, mean, marker=".", label=order)[0].get_color()
                axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.15, lw=0)
        title = f"{name}, {len(curves[UNIFORM])} seeds"
        row[0].set(title=title, xlabel="Updates", ylabel="Mean return")
        row[1].set(title=title, xlabel="CPU seconds of sampling and training")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("pool-study"), help="for the videos")
    parser.add_argument("--seeds", type=int, nargs=2, default=[5, 20], metavar=("IQL", "CLONING"))
    parser.add_argument("--results", type=Path, help="by default, runs.jsonl in the folder")
    parser.add_argument("--plot", default="pool-study.png", help="where the plot goes")
    parser.add_argument("--short", action="store_true", help="a few seconds: too few to learn")
    parser.add_argument("--stop-after", type=float, default=np.inf, metavar="SECONDS")
    args = parser.parse_args(argv)
    episodes, updates, trials, horizon = (4, 5, 2, 20) if args.short else (200, 1500, 40, 200)
    folder, start = args.folder / "short" if args.short else args.folder, time.monotonic()
    pictures, buffer = prepare(folder, episodes)
    score = partial(evaluate, pictures=pictures, trials=trials, length=horizon)
    parts = (columns(buffer[rows]) for rows in torch.arange(len(buffer)).split(1000))
    decoded = list(map(torch.cat, zip(*parts, strict=True)))

    saved = args.results or folder / "runs.jsonl"
    saved.touch()
    lines = map(json.loads, saved.read_text().splitlines())
    known = {(run["seed"], run["task"], run["order"]): run for run in lines}
    seeds = dict(zip(LEARNERS, args.seeds, strict=True)) | {SAMPLING: min(args.seeds)}
    keys = sorted(
        (n, task, order) for task in seeds for n in range(seeds[task]) for order in ORDERS
    )
    for seed, task, order in (key for key in keys if key not in known):
        if time.monotonic() - start > args.stop_after:
            print("Stopped. Run it again to go on.")
            return None
        if task == SAMPLING:
            run = sample(buffer, order, seed)
        else:
            run = train(LEARNERS[task], decoded, indices(buffer, order, seed), seed, updates, score)
        known[seed, task, order] = run = {"seed": seed, "task": task, "order": order} | run
        with saved.open("a") as file:
            print(json.dumps(run), file=file)
    runs = {key: known[key] for key in keys}
    report(runs, buffer, args.plot)
    return runs


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    main()
