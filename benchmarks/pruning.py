"""What pruning adds to the cost of writing to a full buffer, and what a dump of it takes.

    python benchmarks/pruning.py [--rows 20000] [--codecs delta h264]

Two equal buffers take turns at the same steps, and one of them prunes. Those times are CPU time.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import logging
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.data import LazyStackStorage, LazyTensorStorage, ReplayBuffer
from workloads import machine

from lazyclip import LazyClipWarning, RecordVideoTransform

STORAGES = {"tensor": LazyTensorStorage, "list": LazyStackStorage}
BATCH, SIDE = 256, 84


def episode() -> TensorDict:
    """A small square that crosses a plain gray background, which is the quickest to record."""
    frames = torch.full((BATCH + 1, 1, SIDE, SIDE), 80, dtype=torch.uint8)
    for step, frame in enumerate(frames):
        row, column = step % (SIDE - 4), 3 * step % (SIDE - 4)
        frame[0, row : row + 4, column : column + 4] = 240
    following = {"pixels": frames[1:], "done": torch.arange(BATCH)[:, None] == BATCH - 1}
    return TensorDict({"pixels": frames[:-1], "next": following}, [BATCH])


def write(buffer: ReplayBuffer, calls: list[TensorDict]) -> float:
    start = time.process_time()
    for steps in calls:
        buffer.extend(steps) if steps.ndim else buffer.add(steps)
    return time.process_time() - start


def measure(folder: Path, storage: str, codec: str, rows: int, written: int) -> list[list[str]]:
    steps, buffers, table = episode(), [], []
    for name in "plain", "pruned":
        recorder = RecordVideoTransform(folder / name, in_keys=["pixels"], codec=codec)
        buffers.append(buffer := ReplayBuffer(storage=STORAGES[storage](rows), transform=recorder))
        if name == "pruned":
            recorder.prune_with(buffer)
        write(buffer, [steps] * (rows // BATCH + 1))
    # Each spans whole rounds of pruning, which are an eighth of the buffer apart.
    for method, calls, count in (
        ("extend", [steps], max(4 * written, rows)),
        ("add", list(steps.unbind(0)), max(written // 2, rows // 8)),
    ):
        turns = [[write(one, calls) for one in buffers] for _ in range(count // BATCH + 1)]
        plain, pruned = (1e6 * sum(each) / len(turns) / BATCH for each in zip(*turns, strict=True))
        costs = f"{plain:.1f}", f"{pruned:.1f}", f"{pruned / plain - 1:+.1%}"
        table.append([storage, f"{rows:,}", codec, method, *costs])
    kept, made = (len(list((folder / name).glob("*.mkv"))) for name in ("pruned", "plain"))
    assert kept < made, "nothing was pruned"
    return table


def dump_seconds(folder: Path, rows: int) -> list[float]:
    """The median time of five saves to new paths: of a raw buffer, and of a recorded one."""
    transforms = None, RecordVideoTransform(folder / "videos", in_keys=["pixels"])
    buffers = [ReplayBuffer(storage=LazyTensorStorage(rows), transform=one) for one in transforms]
    seconds: list[list[float]] = [[], []]
    for buffer in buffers:
        write(buffer, [episode()] * (rows // BATCH))
    for turn, which in itertools.product(range(5), range(2)):
        os.sync()  # Or the recorded buffer would wait for the raw one's pages.
        start = time.perf_counter()
        buffers[which].dumps(folder / f"{turn}-{which}")
        seconds[which].append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000], help="of each buffer")
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=list(STORAGES))
    parser.add_argument("--codecs", nargs="+", default=["delta", "h264"])
    parser.add_argument("--written", type=int, default=5000, help="more gives steadier figures")
    args = parser.parse_args()
    torch.set_num_threads(1)
    gc.disable()  # A full collection takes longer than all the pruning, and falls on either buffer.
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", LazyClipWarning)  # One of the buffers is meant to grow.
    print(f"{machine()}\n")
    print(f"| Storage | Rows | Codec | Call | Plain, us a row | Pruned | Added |\n{'|---' * 7}|")
    for case in itertools.product(args.storages, args.codecs, args.rows):
        with tempfile.TemporaryDirectory() as folder:
            for cells in measure(Path(folder), *case, args.written):
                print(f"| {' | '.join(cells)} |", flush=True)
        gc.collect()
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            raw, recorded = dump_seconds(Path(folder), rows)
        print(f"dumps of {rows:,} rows: raw {raw:.3f} s, recorded {recorded:.3f} s")


if __name__ == "__main__":
    main()
