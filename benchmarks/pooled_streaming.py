"""Compares the speed, mixing and memory of `PooledLoader` and LeRobot's streaming dataset.

    python benchmarks/pooled_streaming.py [lerobot lerobot-workers pooled]

Both read one local LeRobot dataset, made of the "episodes" workload, as uint8 steps with their
next frames. Each runs in a process of its own. LeRobot must be installed, and stays offline.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from footage import DEFAULT_FOLDER, FPS
from lerobot_data import CAMERAS, DATA_PATH, VIDEO_PATH
from pooled import BATCH
from torch.utils.data import DataLoader
from workloads import WORKLOADS, machine

from lazyclip import LeRobotReplayBuffer, PooledLoader

WORKLOAD, CAMERA = WORKLOADS["episodes"], CAMERAS[0]
WINDOW = {CAMERA: [0, 1 / FPS]}
READERS = ("lerobot", "lerobot-workers", "pooled")


def prepare(root: Path, folder: Path) -> None:
    if (root / "meta/info.json").exists():
        return
    episodes, length = np.arange(WORKLOAD.files), WORKLOAD.frames
    index = np.arange(len(episodes) * length)
    steps = {"timestamp": (index % length / FPS).astype(np.float32), "index": index}
    steps |= {"frame_index": index % length, "episode_index": index // length, "task_index": 0}
    listed = {"episode_index": episodes, "length": length, "tasks": [["move"]] * len(episodes)}
    listed |= {"dataset_from_index": episodes * length, "dataset_to_index": (episodes + 1) * length}
    listed |= {"data/chunk_index": 0, "data/file_index": 0}
    clips = {"chunk_index": 0, "file_index": episodes, "from_timestamp": 0.0}
    listed |= {
        f"videos/{CAMERA}/{k}": v for k, v in (clips | {"to_timestamp": length / FPS}).items()
    }
    tables = {
        DATA_PATH.format(chunk_index=0, file_index=0): pd.DataFrame(steps),
        "meta/episodes/chunk-000/file-000.parquet": pd.DataFrame(listed),
        "meta/tasks.parquet": pd.DataFrame({"task_index": [0]}, index=["move"]),
    }
    for name, table in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(root / name)
    for number, path in enumerate(WORKLOAD.paths(folder)):
        target = root / VIDEO_PATH.format(video_key=CAMERA, chunk_index=0, file_index=number)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    features = {
        name: {"dtype": "float32" if name == "timestamp" else "int64", "shape": [1], "names": None}
        for name in steps
    }
    names = ["height", "width", "channels"]
    features[CAMERA] = {"dtype": "video", "shape": [*WORKLOAD.size, 3], "names": names}
    info = {"codebase_version": "v3.0", "fps": FPS, "chunks_size": 1000, "features": features}
    info |= {"total_episodes": len(episodes), "total_frames": len(index), "total_tasks": 1}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": DATA_PATH, "video_path": VIDEO_PATH})
    )


def memory() -> int:
    """Of this process and its workers, with shared pages counted once."""
    me = psutil.Process()
    return sum(process.memory_full_info().pss for process in (me, *me.children(recursive=True)))


def measure(reader: str, root: Path, seconds: float) -> None:
    from lerobot.datasets import StreamingLeRobotDataset

    before = memory()
    if reader == "pooled":
        buffer = LeRobotReplayBuffer(root, batch_size=BATCH, delta_timestamps=WINDOW)
        loader, key, seconds = PooledLoader(buffer), "episode", np.inf
    else:
        dataset = StreamingLeRobotDataset(
            "local/episodes", root=root, delta_timestamps=WINDOW, return_uint8=True
        )
        workers = os.cpu_count() if reader == "lerobot-workers" else 0
        loader, key = DataLoader(dataset, BATCH, num_workers=workers), "episode_index"
    start, times, episodes, peak = time.perf_counter(), [], [], 0
    for batch in loader:
        times.append(time.perf_counter() - start)
        episodes.append(set(batch[key].tolist()))
        if len(times) % 20 == 1:
            peak = max(peak, memory())
        if times[-1] - times[0] > seconds:
            break
    tens = [len(set().union(*episodes[n : n + 10])) for n in range(len(episodes) - 9)]
    # LeRobot is stopped early, so its start is left out. The pool's filling is counted.
    rate = len(times) / times[-1] if reader == "pooled" else (len(times) - 1) / np.ptp(times)
    print(
        f"{reader}: {BATCH * rate:,.0f} steps/s over {len(times)} batches, the first after "
        f"{times[0]:.1f} s. Episodes in a batch: {np.mean([*map(len, episodes)]):.1f}, in ten: "
        f"{np.mean(tens):.0f}. Memory grew by {(peak - before) / 1e6:,.0f} MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("readers", nargs="*", default=READERS)
    parser.add_argument("--seconds", type=float, default=15, help="for each run of LeRobot")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    args = parser.parse_args()
    root = args.folder / "pooled-lerobot"
    os.environ.update(HF_HUB_OFFLINE="1", HF_LEROBOT_HOME=str(args.folder / "lerobot-home"))
    prepare(root, args.folder)
    if len(args.readers) == 1:
        return measure(args.readers[0], root, args.seconds)
    print(machine(), flush=True)
    for reader in args.readers:
        options = ["--seconds", str(args.seconds), "--folder", str(args.folder)]
        subprocess.run([sys.executable, __file__, reader, *options], check=True)


if __name__ == "__main__":
    main()
