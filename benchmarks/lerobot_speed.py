"""Times `lazyclip.LeRobotDataset` beside LeRobot's own class, in the trainer's kind of DataLoader.

    python benchmarks/lerobot_speed.py [--policy Diffusion] [--augment] [--workers 2] [--prepare]

It needs LeRobot, and also times its Lance storage if `lerobot[lancedb-convert]` is installed. The
dataset has three different cameras of 640x480 AV1, encoded as LeRobot does. Batches of 8 stay
uint8, and workers persist, as in LeRobot's trainer. `--augment` turns on its default augmentation.

Each line has a process of its own, and an empty cache folder. A reader with no cache is timed for
some seconds after its first batches. One with a cache is timed over its whole first epoch, which
includes starting the workers, and then over later ones. Ratios are to LeRobot at full size, which
is all that its trainer offers. "LeRobot, resized" is the like-for-like line for 224x224.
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
from lerobot.transforms import ImageTransforms, ImageTransformsConfig
from lerobot_data import CAMERAS, make_short_dataset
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
SIZE, BATCH = (224, 224), 8
# The reader, the size and the bytes of cache.
LINES = {
    "LeRobot": ("LeRobot", None, 0),
    "LeRobot, resized": ("LeRobot", SIZE, 0),
    "Lance": ("Lance", None, 0),
    "lazyclip": ("lazyclip", None, 0),
    "lazyclip, resized, cached": ("lazyclip", SIZE, 10**9),
}


def make_loader(root: Path, reader: str, size, cache_bytes: int, args) -> DataLoader:
    steps = POLICIES[args.policy]
    windows = {name: [step / FPS for step in own] for name, own in steps.items()}
    transforms = [v2.Resize(size)] if size and reader != "lazyclip" else []
    if args.augment:
        transforms.append(ImageTransforms(ImageTransformsConfig(enable=True)))
    options = {"delta_timestamps": windows, "return_uint8": True}
    options["image_transforms"] = v2.Compose(transforms) if transforms else None
    if reader == "lazyclip":
        options |= {"size": size, "cache_bytes": cache_bytes}
        dataset = lazyclip.LeRobotDataset("local/benchmark", root, **options)
    else:
        dataset = LeRobotDataset("local/benchmark", root, video_backend="torchcodec", **options)
    # Lance can't be forked once it has been used, and only the workers use it here.
    loading = (
        {"multiprocessing_context": "fork", "persistent_workers": True} if args.workers else {}
    )
    return DataLoader(dataset, args.batch, shuffle=True, num_workers=args.workers, **loading)


def rate(rounds, seconds: float) -> float:
    """Samples per second. Each of `rounds` is a count of samples that have just been read."""
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        count += next(rounds)
    return count / (time.perf_counter() - started)


def rates(root: Path, reader: str, size, cache_bytes: int, args) -> dict[str, float]:
    loader = make_loader(root, reader, size, cache_bytes, args)
    sizes = (len(batch["index"]) for _ in itertools.count() for batch in loader)
    if not cache_bytes:
        # Workers deliver in turn, so count whole rounds. The first ones open the files.
        rounds = iter(lambda: sum(itertools.islice(sizes, max(1, args.workers))), 0)
        list(itertools.islice(rounds, 2))
        return {"": rate(rounds, args.seconds)}
    epochs = iter(lambda: sum(itertools.islice(sizes, len(loader))), 0)
    started = time.perf_counter()
    first = next(epochs) / (time.perf_counter() - started)
    return {", first epoch": first, ", later epochs": rate(epochs, args.seconds)}


def in_a_process(function, *args):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LAZYCLIP_CACHE"] = scratch
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(function, *args).result()


def write_lance(root: Path, copy: Path) -> None:
    from lerobot_lancedb.convert import convert

    draft = copy.with_suffix(".draft")
    convert(draft, root=root)
    draft.rename(copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", choices=POLICIES, default="ACT")
    parser.add_argument("--augment", action="store_true", help="LeRobot's default augmentation")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--lines", nargs="+", choices=LINES, default=list(LINES))
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--prepare", action="store_true", help="only write the datasets")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    root = in_a_process(make_short_dataset, args.folder)
    roots = {"LeRobot": root, "Lance": root.with_name(f"{root.name}-lance"), "lazyclip": root}
    if importlib.util.find_spec("lerobot_lancedb") is None:
        del roots["Lance"]
    elif not roots["Lance"].exists():
        in_a_process(write_lance, root, roots["Lance"])
    if args.prepare:
        return

    found: dict[str, float] = {}
    for line in args.lines:
        reader = LINES[line][0]
        if reader in roots:
            for when, speed in in_a_process(rates, roots[reader], *LINES[line], args).items():
                found[line + when] = speed
                ratio = f"{speed / found['LeRobot']:6.2f}x" if "LeRobot" in found else ""
                print(f"{line + when:42}{speed:7.1f} samples/s {ratio}", flush=True)


if __name__ == "__main__":
    main()
