"""Times `lazyclip.LeRobotDataset` beside LeRobot's own class, each in a shuffling DataLoader.

    python benchmarks/lerobot_speed.py [--policy ACT] [--workers 0 2] [--prepare]

It needs LeRobot, and also times its Lance storage if `lerobot[lancedb-convert]` is installed. The
dataset has three cameras of 640x480 AV1, encoded as LeRobot does. Frames stay uint8, as in
LeRobot's trainer. Each timing has a process of its own, and an empty cache folder. With
`--scanned`, the videos are indexed first, as they are later in a run or after `lazyclip verify`.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

from footage import DEFAULT_FOLDER, FPS
from lerobot.datasets import LeRobotDataset
from lerobot_data import CAMERAS, make_dataset
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import lazyclip

# The offsets, in steps, of each policy's default configuration.
POLICIES = {
    "ACT": {"action": range(100)},
    "Diffusion": {
        "action": range(-1, 63),
        **dict.fromkeys([*CAMERAS, "observation.state"], (-1, 0)),
    },
}
SIZES = {"full": None, "224": (224, 224)}
BATCH = 8


def samples_per_second(reader, root, policy, size, workers, seconds, floats) -> float:
    windows = {name: [step / FPS for step in steps] for name, steps in POLICIES[policy].items()}
    options = {"delta_timestamps": windows, "return_uint8": not floats}
    if reader == "lazyclip":
        dataset = lazyclip.LeRobotDataset("local/benchmark", root, size=size, **options)
    else:
        options |= {"image_transforms": size and v2.Resize(size), "video_backend": "torchcodec"}
        dataset = LeRobotDataset("local/benchmark", root, **options)
    # Lance can't be forked once it has been used, and only the workers use it here.
    loading = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    batches = iter(DataLoader(dataset, BATCH, shuffle=True, **loading))
    # Workers deliver in turn, so count whole rounds. The first ones open the files.
    rounds = iter(lambda: sum(1 for _ in itertools.islice(batches, max(1, workers))), 0)
    list(itertools.islice(rounds, 3))
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        count += next(rounds)
    return count * BATCH / elapsed


def scan(root: Path) -> None:
    lazyclip.VideoClipRef.from_files(sorted(root.rglob("*.mp4")))


def in_a_process(function, *args, cache: Path | None = None):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LAZYCLIP_CACHE"] = str(cache or scratch)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(function, *args).result()


def write_lance(root: Path, copy: Path) -> None:
    from lerobot_lancedb.convert import convert

    convert(draft := copy.with_suffix(".draft"), root=root)
    draft.rename(copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", choices=POLICIES, nargs="+", default=list(POLICIES))
    parser.add_argument("--size", choices=SIZES, nargs="+", default=list(SIZES))
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--readers", nargs="+", default=["LeRobot", "Lance", "lazyclip"])
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    parser.add_argument("--floats", action="store_true", help="return_uint8=False")
    parser.add_argument("--scanned", action="store_true", help="index the videos first")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--prepare", action="store_true", help="only write the datasets")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    root = in_a_process(make_dataset, args.folder, 4, 6000, (480, 640))
    roots = {"LeRobot": root, "Lance": root.with_name(f"{root.name}-lance"), "lazyclip": root}
    if importlib.util.find_spec("lerobot_lancedb") is None:
        del roots["Lance"]
    elif not roots["Lance"].exists():
        in_a_process(write_lance, root, roots["Lance"])
    if cache := root.with_name(f"{root.name}-cache") if args.scanned else None:
        in_a_process(scan, root, cache=cache)
    if args.prepare:
        return

    print(f"Samples per second with {args.workers} workers")
    for policy, size in itertools.product(args.policy, args.size):
        best = {}
        for reader in filter(roots.__contains__, args.readers):
            case = (reader, roots[reader], policy, SIZES[size])
            timing = (args.seconds, args.floats)
            rates = [
                in_a_process(samples_per_second, *case, workers, *timing, cache=cache)
                for workers in args.workers
            ]
            best[reader] = max(rates)
            ratio = f"  {best[reader] / best['LeRobot']:.2f}x" if "LeRobot" in best else ""
            print(
                f"{policy:10}{size:6}{reader:9}", *(f"{r:6.1f}" for r in rates), ratio, flush=True
            )


if __name__ == "__main__":
    main()
