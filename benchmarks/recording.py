"""Size and speed of a recording buffer, beside raw tensors and CompressedListStorage.

    python benchmarks/recording.py [WORKLOAD ...] [--threads 2]
    python benchmarks/recording.py camera --coding crf=23 --coding codec=vp9,crf=40

Every buffer is given the same steps, each with its next observation. Three quarters go in by
`extend`, and the rest by `add`. Buffers take turns, both at writing and at sampling, and samples
are compared with the frames that went in.
"""

from __future__ import annotations

import argparse
import functools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard
from footage import DEFAULT_FOLDER, camera_frames
from PIL import Image
from tensordict import TensorDict
from torchrl.data import CompressedListStorage, LazyTensorStorage, ReplayBuffer
from workloads import machine

from lazyclip import RecordVideoTransform

os.environ.setdefault("MUJOCO_GL", "osmesa")
try:
    import ale_py
    import gymnasium
except ImportError as error:
    raise SystemExit(f'This needs {error.name}: pip install ".[examples]"') from None

NEXT = ("next", "pixels")


def random_play(env: Any, see: Callable[[Any], np.ndarray], count: int) -> list[np.ndarray]:
    env.action_space.seed(0)
    episodes: list[np.ndarray] = []
    while count:
        frames, over = [see(env.reset(seed=len(episodes))[0])], False
        while count and not over:
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            frames.append(see(observation))
            count, over = count - 1, terminated or truncated
        episodes.append(np.stack(frames))
    return episodes


def atari(game: str, gray: bool, count: int) -> list[np.ndarray]:
    """With four emulator frames to a step, as in DQN."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gymnasium.register_envs(ale_py)
    env = gymnasium.make(f"ALE/{game}-v5", obs_type="grayscale" if gray else "rgb")
    return random_play(env, shrink if gray else np.array, count)


def mujoco(name: str, count: int) -> list[np.ndarray]:
    with gymnasium.make(name, render_mode="rgb_array", width=84, height=84) as env:
        env.unwrapped.model.vis.quality.shadowsize = 256  # Or software rendering is slow.
        return random_play(env, lambda _: env.render(), count)


def crafting(count: int) -> list[np.ndarray]:
    import crafter

    env, rng, episodes = crafter.Env(seed=0), np.random.default_rng(0), []
    while count:
        frames, over = [env.reset()], False
        while count and not over:
            frame, _, over, _ = env.step(rng.integers(env.action_space.n))
            frames.append(frame)
            count -= 1
        episodes.append(np.stack(frames))
    return episodes


def shrink(frame: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize((84, 84), Image.Resampling.BOX))[None]


def camera(count: int) -> list[np.ndarray]:
    return [
        np.stack(list(camera_frames(min(256, count - start) + 1, 224, 224, seed=start)))
        for start in range(0, count, 256)
    ]


@dataclass(frozen=True)
class Workload:
    episodes: Callable[[int], list[np.ndarray]]
    steps: int
    codings: tuple[dict[str, Any], ...] = ({"codec": "delta"}, {"codec": "h264"})


WORKLOADS = {
    "pong-gray": Workload(functools.partial(atari, "Pong", True), 2048),
    "pacman-gray": Workload(functools.partial(atari, "MsPacman", True), 2048),
    "pong-rgb": Workload(functools.partial(atari, "Pong", False), 1024),
    "pacman-rgb": Workload(functools.partial(atari, "MsPacman", False), 1024),
    "cheetah": Workload(functools.partial(mujoco, "HalfCheetah-v5"), 1024),
    "walker": Workload(functools.partial(mujoco, "Walker2d-v5"), 1024),
    "ant": Workload(functools.partial(mujoco, "Ant-v5"), 1024),
    "reacher": Workload(functools.partial(mujoco, "Reacher-v5"), 1024),
    "crafter": Workload(crafting, 1024),
    "camera": Workload(camera, 1024, ({"crf": 23},)),
}


def load_steps(name: str, count: int, folder: Path) -> TensorDict:
    path = folder / f"recording-{name}-{count}.npz"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".draft.npz"), *WORKLOADS[name].episodes(count))
        path.with_suffix(".draft.npz").rename(path)
    episodes = [torch.from_numpy(frames) for frames in np.load(path).values()]
    done = [torch.arange(1, len(frames)) == len(frames) - 1 for frames in episodes]
    columns = {
        "pixels": torch.cat([frames[:-1] for frames in episodes]),
        NEXT: torch.cat([frames[1:] for frames in episodes]),
        ("next", "done"): torch.cat(done)[:, None],
    }
    return TensorDict(columns, [count])


def zstd_storage(count: int) -> CompressedListStorage:
    """Before Python 3.14 its default is zlib, which is slower."""
    compressor, decompressor = zstandard.ZstdCompressor(), zstandard.ZstdDecompressor()

    def compress(tensor: torch.Tensor) -> torch.Tensor:
        return torch.frombuffer(bytearray(compressor.compress(tensor.numpy())), dtype=torch.uint8)

    def decompress(data: torch.Tensor, metadata: dict[str, Any]) -> torch.Tensor:
        plain = bytearray(decompressor.decompress(data.numpy()))
        return torch.frombuffer(plain, dtype=metadata["dtype"]).view(metadata["shape"])

    return CompressedListStorage(count, compression_fn=compress, decompression_fn=decompress)


def memory_bytes(storage: Any) -> int:
    """What the frames, or the references to them, take in the storage."""
    if isinstance(storage, CompressedListStorage):
        rows = storage._storage
        return sum(row["pixels"].nbytes + row["next.pixels"].nbytes for row in rows)
    return storage[:].exclude(("next", "done")).bytes()


def timed(call: Callable[..., Any], *args: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*args, **options)
    return time.perf_counter() - start, result


@dataclass
class Contestant:
    name: str
    buffer: ReplayBuffer
    folder: Path | None = None
    lossy: bool = False
    flat: bool = False  # CompressedListStorage would leave nested keys uncompressed.
    write_seconds: float = 0.0
    add_seconds: list[float] = field(default_factory=list)
    batch_seconds: dict[int, list[float]] = field(default_factory=dict)
    errors: list[float] = field(default_factory=list)

    def extend(self, batch: TensorDict) -> None:
        batch = batch.flatten_keys() if self.flat else batch
        self.write_seconds += timed(self.buffer.extend, batch)[0]

    def add(self, batch: TensorDict) -> None:
        steps = (batch.flatten_keys() if self.flat else batch).unbind(0)
        self.add_seconds.append(timed(lambda: list(map(self.buffer.add, steps)))[0] / len(steps))

    def sample(self, steps: TensorDict, batch_size: int, seed: int) -> None:
        torch.manual_seed(seed)
        seconds, (batch, info) = timed(self.buffer.sample, batch_size, return_info=True)
        self.batch_seconds.setdefault(batch_size, []).append(seconds)
        batch = batch.to_tensordict().unflatten_keys() if self.flat else batch
        for key in "pixels", NEXT:
            got, given = batch[key], steps[key][info["index"]]
            if self.lossy:
                self.errors.append((got.float() - given).square().mean().item())
            else:
                assert torch.equal(got, given), f"{self.name} gave other pixels"

    def cells(self, raw_bytes: int, extended: int) -> list[str]:
        count, memory = len(self.buffer), memory_bytes(self.buffer.storage)
        files = self.folder.rglob("*.*") if self.folder else ()
        disk = sum(path.stat().st_size for path in files)
        error = statistics.mean(self.errors or [0])
        return [
            self.name,
            f"{memory / count:,.0f}",
            f"{disk / count:,.0f}",
            f"{raw_bytes / (memory + disk):.1f}x",
            f"{extended / self.write_seconds:,.0f}",
            f"{1e6 * statistics.median(self.add_seconds):,.0f}",
            *(f"{1000 * statistics.median(each[1:]):.1f}" for each in self.batch_seconds.values()),
            f"{10 * math.log10(255**2 / error):.1f} dB" if error else "exact",
        ]


def contestants(
    count: int, codings: list[dict[str, Any]], scratch: Path, threads: int
) -> list[Contestant]:
    found = [
        Contestant("raw", ReplayBuffer(storage=LazyTensorStorage(count))),
        Contestant("zstd", ReplayBuffer(storage=zstd_storage(count)), flat=True),
    ]
    for number, coding in enumerate(codings):
        folder = scratch / str(number)
        recorder = RecordVideoTransform(folder, in_keys=["pixels"], num_threads=threads, **coding)
        name = " ".join(["lazyclip", *(f"{key}={value}" for key, value in coding.items())])
        buffer = ReplayBuffer(storage=LazyTensorStorage(count), transform=recorder)
        found.append(Contestant(name, buffer, folder, "crf" in coding))
    return found


def measure(name: str, args: argparse.Namespace) -> list[list[str]]:
    workload = WORKLOADS[name]
    steps = load_steps(name, args.steps or workload.steps, args.folder)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        codings = args.coding or list(workload.codings)
        everyone = contestants(len(steps), codings, Path(scratch), args.threads)
        extended = len(steps) * 3 // 4
        for batch in steps[:extended].split(args.extend_size):
            for one in everyone:
                one.extend(batch)
        for batch in steps[extended:].split(32):
            for one in everyone:
                one.add(batch)
        for size in args.batch_sizes:
            for seed in range(args.batches + 1):
                for one in everyone:
                    one.sample(steps, size, seed)
        raw_bytes = memory_bytes(everyone[0].buffer.storage)
        return [[name, *one.cells(raw_bytes, extended)] for one in everyone]


def parse_coding(text: str) -> dict[str, Any]:
    pairs = (option.split("=") for option in text.split(",") if option)
    return {key: int(value) if value.isdigit() else value for key, value in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--coding", action="append", type=parse_coding, help="recorder options: key=value,..."
    )
    parser.add_argument("--steps", type=int, help="by default 1,024 or 2,048")
    parser.add_argument("--extend-size", type=int, default=256, help="steps in each extend")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--batches", type=int, default=15)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for frames (700 MB)")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}: choose from {', '.join(WORKLOADS)}")

    torch.set_num_threads(args.threads)
    print(f"{machine()}\nThreads: {args.threads}. Bytes are per step.\n")
    columns = ["Workload", "Buffer", "Memory", "Disk", "Smaller", "Steps/s", "Add, us"]
    columns += [*(f"{size} steps, ms" for size in args.batch_sizes), "Pixels"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in args.workloads or WORKLOADS:
        for cells in measure(name, args):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
