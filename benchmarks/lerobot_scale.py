"""Opens a LeRobot dataset the size of DROID, and weighs what each later process costs.

    python benchmarks/lerobot_scale.py [--millions 27] [--drop-in] [--prepare]

The dataset has three cameras of 320x180 AV1, in files of 30,000 frames, and 16 floats in each
step. The cache folder starts empty. `--drop-in` needs LeRobot, and leaves out a tenth of the
episodes with `episodes=`. It reads /proc, so it runs on Linux only.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import pickle
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from footage import DEFAULT_FOLDER, FPS
from lerobot_data import EPISODE_STEPS, make_dataset

import lazyclip

FILE_STEPS, BATCH, BATCHES = 30_000, 32, 20
WINDOWS = {"action": [step / FPS for step in range(16)]}


def counter(file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def private_bytes() -> int:
    return 1024 * counter("status", "RssAnon")


def open_dataset(root: Path, steps: int, drop_in: bool):
    if not drop_in:
        return lazyclip.LeRobotReplayBuffer(root, batch_size=BATCH, delta_timestamps=WINDOWS)
    episodes = [number for number in range(steps // EPISODE_STEPS) if number % 10]
    options = {"episodes": episodes, "delta_timestamps": WINDOWS, "return_uint8": True}
    return lazyclip.LeRobotDataset("local/benchmark", root, **options)


def read_batch(dataset) -> np.ndarray:
    """Returns the rows that it read, as the whole dataset counts them."""
    if hasattr(dataset, "sample"):
        return dataset.sample()["absolute_index"].numpy()
    items = dataset.__getitems__(torch.randint(len(dataset), (BATCH,)).tolist())
    return np.array([item["index"] for item in items])


def process(role: str, root: Path, steps: int, drop_in: bool, saved: Path) -> None:
    """Memory counts from after the imports, and includes what decoding keeps between batches."""
    _ = lazyclip.LeRobotDataset if drop_in else lazyclip.LeRobotReplayBuffer
    torch.manual_seed(len(role))  # Other rows, and so other files, in each process.
    memory, started = private_bytes(), time.perf_counter()
    if role == "A spawned worker":
        dataset = pickle.loads(saved.read_bytes())
    else:
        dataset = open_dataset(root, steps, drop_in)
    seconds, opened = time.perf_counter() - started, private_bytes() - memory

    before, started = counter("io", "rchar"), time.perf_counter()
    files = np.unique(read_batch(dataset) // FILE_STEPS)
    read, first = counter("io", "rchar") - before, time.perf_counter() - started
    videos = (video for file in files for video in root.glob(f"videos/*/*/file-{file:03d}.mp4"))
    touched = sum(video.stat().st_size for video in videos)
    for _ in range(BATCHES - 1):
        read_batch(dataset)
    held = private_bytes() - memory

    print(
        f"{role}: opens in {seconds:.2f} s. Private bytes a step: {opened / len(dataset):.1f}, and "
        f"{held / len(dataset):.1f} ({held / 1e6:.0f} MB) after {BATCHES} batches. Its first batch "
        f"takes {first:.2f} s and reads {read / touched:.2%} of {touched / 1e9:.1f} GB."
    )
    if role == "The first process":
        print(f"The pickle has {saved.write_bytes(pickle.dumps(dataset)):,} bytes.")
        if not drop_in:
            print(f"The state_dict has {len(pickle.dumps(dataset.state_dict())):,} bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, default=3, help="of steps")
    parser.add_argument("--drop-in", action="store_true", help="use lazyclip.LeRobotDataset")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--prepare", action="store_true", help="only write the dataset")
    args = parser.parse_args()
    files = max(1, round(args.millions * 1e6 / FILE_STEPS))
    root = make_dataset(args.folder, files, FILE_STEPS, (180, 320))
    if args.prepare:
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        os.environ.update(LAZYCLIP_CACHE=scratch, HF_HOME=scratch, HF_HUB_OFFLINE="1")
        for role in ("The first process", "A later rank", "A spawned worker"):
            task = (role, root, files * FILE_STEPS, args.drop_in, Path(scratch, "pickle"))
            child = multiprocessing.get_context("spawn").Process(target=process, args=task)
            child.start()
            child.join()
            if child.exitcode:
                raise SystemExit(child.exitcode)


if __name__ == "__main__":
    main()
