"""Whole training loops with and without the recorder, and its memory over a long run.

    python benchmarks/online.py dqn sac [--steps 512]
    python benchmarks/online.py memory [--steps 1000000] [--environments 256]

The two loops of a pair take turns, one batch of steps at a time, and their losses are compared.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from workloads import machine

from lazyclip import RecordVideoTransform

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

# The example, the arguments of its environment, and the updates after each batch of steps.
LOOPS = {"dqn": ("dqn_pixels", ("Pong", 27_000), 8), "sac": ("sac_pixels", ("Reacher-v5",), 4)}


def loop(name: str, steps: int, videos: Path | None, pipe: Connection) -> None:
    """Whenever the pipe says so, collect a batch and train. Answer with the seconds and losses."""
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Prefetching gets no other core.
    module, task, updates = LOOPS[name]
    example = importlib.import_module(module)
    buffer, env = example.make_buffer(steps, videos), example.make_env(*task)
    if videos is not None:
        buffer.transform[0].prune_with(buffer)
    losses = example.train(buffer, env, steps=steps, updates=updates)
    pipe.send(example.STEPS_PER_BATCH)
    while pipe.recv():
        start = time.perf_counter()
        latest = list(islice(losses, updates))
        pipe.send((time.perf_counter() - start, latest))


def compare(name: str, steps: int, folder: Path) -> None:
    """Each loop has a process, since two MuJoCo renderers in one spoil each other's frames."""
    spawn, pipes = multiprocessing.get_context("spawn"), []
    for videos in None, folder:
        ours, theirs = spawn.Pipe()
        spawn.Process(target=loop, args=(name, steps, videos, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    (size,) = {pipe.recv() for pipe in pipes}
    seconds = []
    for _ in range(steps // size):
        (raw, expected), (recorded, losses) = (pipe.send(True) or pipe.recv() for pipe in pipes)
        assert losses == expected, "the losses differ"
        seconds.append((raw, recorded))
    for pipe in pipes:
        pipe.send(False)
    raw, recorded = size / np.mean(seconds[1:], axis=0)  # The first batch warms up.
    print(f"{name}: {recorded:.1f} steps/s against {raw:.1f} raw, {recorded / raw:.2f} times")


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def memory(steps: int, environments: int, folder: Path) -> None:
    """Stacks of four 84x84 frames, in a buffer of 50,000 steps that is pruned and sampled."""
    recorder = RecordVideoTransform(folder, in_keys=["pixels"], codec="delta", num_threads=1)
    buffer = ReplayBuffer(storage=LazyTensorStorage(50_000), transform=recorder)
    recorder.prune_with(buffer)
    length = max(1, 256 // environments)
    frames = torch.zeros(84, 84, 84, dtype=torch.uint8)
    frames[range(84), range(84)] = 255
    batches = steps // (environments * length)
    for batch in range(batches):
        ids = torch.arange(environments)[:, None].expand(-1, length)
        now = ids * 7 + batch * length + torch.arange(length)
        shown = frames[(now[..., None] + torch.arange(5)) % 84]
        columns = {
            "pixels": shown[:, :, :4],
            "next": {"pixels": shown[:, :, 1:], "done": now % 500 == 499},
            "traj_ids": now // 500 * environments + ids,
        }
        buffer.extend(TensorDict(columns, now.shape).reshape(-1))
        buffer.sample(32)
        if (batch + 1) % max(batches // 5, 1) == 0:
            disk = sum(path.stat().st_size for path in folder.glob("pixels-*")) / 1e6
            print(
                f"{buffer.write_count:9,} steps: {resident_megabytes():.0f} MB resident, "
                f"{disk:.0f} MB on disk",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", choices=["dqn", "sac", "memory"])
    parser.add_argument("--steps", type=int, help="by default 512; for memory 10**6")
    parser.add_argument("--environments", type=int, default=256, help="for memory")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    for name in args.runs:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "memory":
                memory(args.steps or 1_000_000, args.environments, Path(scratch))
            else:
                compare(name, args.steps or 512, Path(scratch))


if __name__ == "__main__":
    main()
