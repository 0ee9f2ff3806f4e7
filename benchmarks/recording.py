"""Size and speed of a TorchRL buffer with the recorder, beside one that holds raw tensors.

    python benchmarks/recording.py [WORKLOAD ...] [--options crf=23]
    python benchmarks/recording.py pacman --environments 1 16 256 1024

Every buffer is given the same steps of random play, each with its next observation, on one thread.
Buffers take turns, and samples are compared with the frames that went in.

`add` is timed beside a buffer whose transform does nothing, since TorchRL charges for any. Times
are taken in the second lap, when a raw buffer has its memory already and the recorder prunes.
Disk is counted in blocks, just after a pruning pass.
`segment_frames=16` makes a small buffer's rows as scattered among files as a large one's are.

With --environments, each `extend` is one step of so many environments, into a buffer of --rows
steps. They play the same recording from different places.
"""

from __future__ import annotations

import argparse
import gc
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from footage import DEFAULT_FOLDER
from simulators import WORKLOADS, transitions
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Transform
from workloads import machine

from lazyclip import RecordVideoTransform

NEXT = ("next", "pixels")
BATCH_SIZES, TURN = (32, 256), 64


class Idle(Transform):
    def _inv_call(self, tensordict: TensorDict) -> TensorDict:
        return tensordict

    def forward(self, tensordict: TensorDict) -> TensorDict:
        return tensordict


def load_steps(name: str, folder: Path, count: int | None = None) -> TensorDict:
    before, after, done = map(torch.from_numpy, transitions(name, folder, count))
    following = {"pixels": after, "done": done[:, None], "reward": torch.zeros(len(done), 1)}
    columns = {"pixels": before, "action": torch.arange(len(done)), "next": following}
    return TensorDict(columns, [len(done)])


class Contest:
    def __init__(self, steps: TensorDict, folder: Path, options: dict[str, Any], **storage: int):
        self.steps, self.folder, self.lossy = steps, folder, "crf" in options
        self.recorder = RecordVideoTransform(folder, in_keys=["pixels"], num_threads=1, **options)
        transforms = {"raw": None, "idle": Idle(), "recorder": self.recorder}
        self.buffers = {
            name: ReplayBuffer(storage=LazyTensorStorage(**storage), transform=transform)
            for name, transform in transforms.items()
        }
        self.recorder.prune_with(self.buffers["recorder"])
        self.seconds: dict[tuple[str, Any], list[float]] = defaultdict(list)

    def time(self, name: str, column: Any, calls: list[Any], method: str) -> Any:
        call, began = getattr(self.buffers[name], method), time.perf_counter()
        for argument in calls:
            result = call(argument)
        self.seconds[name, column].append((time.perf_counter() - began) / len(calls))
        return result

    def sample(self) -> None:
        for size in BATCH_SIZES * 6:
            for name in "raw", "recorder":
                batch = self.time(name, size, [size] * (512 // size), "sample")
                for key in () if self.lossy else ("pixels", NEXT):
                    assert batch[key].equal(self.steps[key][batch["action"]]), name

    def cell(self, column: Any, other: str, per: int = 1) -> str:
        # Pruning comes in a few of the writes, and a median would leave it out.
        typical = np.median if column in BATCH_SIZES else np.mean
        ours, theirs = (
            1e6 * typical(self.seconds[one, column]) / per for one in ("recorder", other)
        )
        return f"{ours:,.0f} / {theirs:,.0f} = {ours / theirs:.2f}"

    def disk_per_step(self) -> float:
        self.recorder.prune()
        blocks = sum(path.stat().st_blocks for path in self.folder.glob("pixels-*"))
        return 512 * blocks / len(self.buffers["recorder"])


def one_environment(steps: TensorDict, folder: Path, options: dict[str, Any]) -> list[str]:
    half = len(steps) // 2
    contest = Contest(steps, folder, options, max_size=half)
    for batch in steps[:half].split(256):
        for buffer in contest.buffers.values():
            buffer.extend(batch)
    for batch in steps[half:].split(TURN):
        for name in "idle", "recorder":
            contest.time(name, "add", batch.clone().unbind(0), "add")
        contest.buffers["raw"].extend(batch)
    contest.sample()
    raw, rows = (contest.buffers[name].storage[:].bytes() / half for name in ("raw", "recorder"))
    disk = contest.disk_per_step()
    sizes = [f"{rows:,.0f} + {disk:,.0f}", f"{raw / (rows + disk):.0f}x"]
    return [*sizes, contest.cell("add", "idle"), *(contest.cell(n, "raw") for n in BATCH_SIZES)]


def many_environments(
    steps: TensorDict, folder: Path, options: dict[str, Any], count: int, rows: int
) -> list[str]:
    contest = Contest(steps, folder, options, max_size=rows, ndim=2)
    del contest.buffers["idle"]
    places, lap = torch.arange(count) * 7, rows // count
    gc.collect()
    descriptors = len(os.listdir("/dev/fd"))
    for step in range(lap + max(lap // 2, 32)):
        batch = steps[(places[:, None] + step) % len(steps)]
        for name in contest.buffers:
            contest.time(name, "extend" if step >= lap else "first lap", [batch], "extend")
    contest.sample()
    disk, files = contest.disk_per_step(), len(list(folder.glob("pixels-*")))
    sizes = (
        f"{disk:,.0f}",
        str(files),
        str(len(os.listdir("/dev/fd")) - descriptors),
    )
    return [
        *sizes,
        contest.cell("extend", "raw", count),
        *(contest.cell(n, "raw") for n in BATCH_SIZES),
    ]


def parse_options(text: str) -> dict[str, Any]:
    pairs = (option.split("=") for option in text.split(",") if option)
    return {key: int(value) if value.isdigit() else value for key, value in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--options", type=parse_options, default={}, help="key=value,...")
    parser.add_argument("--environments", type=int, nargs="+")
    parser.add_argument("--rows", type=int, default=32_768, help="of the buffer for environments")
    parser.add_argument("--steps", type=int, help="to record; by default 2,048 to 8,192")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for frames (210 MB)")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{machine()}\nBytes are per step. Times are in us: the recorder's / the other's.\n")
    columns = "Memory + disk | Smaller | add"
    if args.environments:
        columns = "Environments | Disk | Files | Open files | extend, per row"
    print(f"| Frames | {columns} | Sample 32 | Sample 256 |")
    for name in args.workloads or WORKLOADS:
        steps = load_steps(name, args.folder, args.steps)
        for count in args.environments or [None]:
            with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
                given = steps, Path(scratch), args.options
                cells = (
                    [str(count), *many_environments(*given, count, args.rows)]
                    if count
                    else one_environment(*given)
                )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
