"""Measures the frame cache: the time of hits and of a first epoch, its hit rate, and its memory.

    python benchmarks/frame_cache.py [hits] [small-hits] [first-epoch] [hit-rate] [memory]

The dataset has 900 steps of three cameras of 640x480 AV1, decoded at 224x224 in batches of 32.

hits         `buffer[rows]` from a warm cache, in turn with the same from a buffer of raw frames.
small-hits   The same at 64x64, where the raw copy is so small that the fixed costs show.
first-epoch  One epoch with no cache, with one in memory and with one on disk. They take their
             batches in turn, so that a change in the machine's speed falls on all alike.
hit-rate     Uniform sampling, once a cache for a quarter of the frames is full.
memory       What a cache adds to the PSS of a process and four workers. No process maps the
             cache's own pages, so they are added to that. It reads /proc, so it needs Linux.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from footage import DEFAULT_FOLDER
from lerobot_data import make_short_dataset
from torch.utils.data import DataLoader
from torchrl.data import TensorDictReplayBuffer, TensorStorage
from workloads import machine

from lazyclip import DecodeVideoTransform, load_lerobot

BATCH, SIZE = 32, (224, 224)
KEYS = [("observation", "image", name) for name in ("left", "right", "wrist")]
STEP_BYTES = len(KEYS) * 3 * SIZE[0] * SIZE[1]


def buffer_of(steps, size=SIZE, **cache) -> TensorDictReplayBuffer:
    decode = DecodeVideoTransform(in_keys=KEYS, size=size, **cache)
    return TensorDictReplayBuffer(storage=TensorStorage(steps), transform=decode)


def seconds_in_turn(buffers: dict, batches) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {name: [] for name in buffers}
    for rows in batches:
        for name, buffer in buffers.items():
            started = time.perf_counter()
            buffer[rows]
            found[name].append(time.perf_counter() - started)
    return found


def cached(steps, folder: str, size=SIZE) -> dict:
    return {
        "in memory": buffer_of(steps, size, cache_bytes=10**9),
        "on disk": buffer_of(steps, size, cache_dir=folder),
    }


def hits(steps, folder: str, size=SIZE) -> None:
    buffers = cached(steps, folder, size)
    raw, _ = (buffer[:] for buffer in buffers.values())
    buffers = {"raw frames": TensorDictReplayBuffer(storage=TensorStorage(raw))} | buffers
    times = seconds_in_turn(buffers, torch.randint(len(steps), (200, BATCH)))
    for name, own in times.items():
        ratio = np.median(own) / np.median(times["raw frames"])
        print(
            f"A batch at {size[0]}x{size[1]}, {name}: {np.median(own) * 1e3:.1f} ms, {ratio:.2f}x"
        )


def first_epoch(steps, folder: str) -> None:
    buffers = {"no cache": buffer_of(steps)} | cached(steps, folder)
    times = seconds_in_turn(buffers, torch.randperm(len(steps)).split(BATCH))
    for name, own in times.items():
        print(f"First epoch, {name}: {sum(own):.2f} s, {sum(own) / sum(times['no cache']):.3f}x")


def hit_rate(steps, folder: str) -> None:
    buffer = buffer_of(steps, cache_bytes=len(steps) * STEP_BYTES // 4)
    infos = []
    for batches in 15, 30:
        for _ in range(batches):
            buffer.sample(BATCH)
        infos.append(np.array(buffer.transform[0].cache_info()[:2]))
    hit, missed = infos[1] - infos[0]
    print(f"Hit rate with room for 25% of the frames: {hit / (hit + missed):.1%}")


def memory(steps, folder: str) -> None:
    def megabytes(cache_bytes: int) -> float:
        buffer = buffer_of(steps, cache_bytes=cache_bytes)
        options = {"multiprocessing_context": "fork", "persistent_workers": True}
        loader = DataLoader(
            range(len(steps)), 8, num_workers=4, collate_fn=lambda at: len(buffer[at]), **options
        )
        for _ in range(2 if cache_bytes else 1):
            sum(loader)
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
        pss = sum(1024 * int(re.search(r"Pss:\s+(\d+)", text)[1]) for text in texts)
        return (pss + buffer.transform[0].cache_info().nbytes) / 1e6

    capacity = 400_000_000
    without = megabytes(0)
    growth = megabytes(capacity) - without
    print(
        f"A cache of 400 MB adds {growth:.0f} MB with four workers: {growth * 1e6 / capacity:.2f}x"
    )


def main() -> None:
    cases = {"hits": hits, "small-hits": functools.partial(hits, size=(64, 64))}
    cases |= {"first-epoch": first_epoch, "hit-rate": hit_rate, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--prepare", action="store_true", help="only write the dataset")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    steps = load_lerobot(make_short_dataset(args.folder))
    print(machine())
    torch.manual_seed(0)
    for name in () if args.prepare else args.cases:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            cases[name](steps, folder)


if __name__ == "__main__":
    main()
