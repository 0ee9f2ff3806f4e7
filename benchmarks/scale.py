"""How costs grow: with steps stored, files, file length, batch size and the frame cache."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from footage import DEFAULT_FOLDER, H264, make_files
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from workloads import WORKLOADS, Workload, machine

from lazyclip import DecodeVideoTransform, VideoClipRef
from lazyclip._index.scan import scan
from lazyclip._io.source import LocalFile

PEAK_MEMORY = """
import sys, torch, lazyclip
from pathlib import Path
def kilobytes(name):
    return int(Path("/proc/self/status").read_text().partition(name + ":")[2].split()[0])
ref = lazyclip.VideoClipRef.from_files(sys.argv[2:])
size = (224, 224) if sys.argv[1] == "resized" else None
ref[0].decode(size=size)
batch = ref[torch.randint(len(ref), (512,))]
Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
before = kilobytes("VmRSS")
frames = batch.decode(size=size)
print(f"{frames.nbytes / 1e6:.0f} MB batch, {(kilobytes('VmHWM') - before) / 1e3:.0f} MB at peak")
"""


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def batch_timer(
    workload: Workload, cache_bytes: int = 0, size: tuple[int, int] | None = None
) -> Callable[[int], float]:
    ref = VideoClipRef.from_files(workload.paths(DEFAULT_FOLDER)).view(workload.files, -1)
    transform = DecodeVideoTransform(in_keys=["now", "then"], cache_bytes=cache_bytes, size=size)
    for episode in ref if cache_bytes else ():
        transform(TensorDict(now=episode, then=episode[:0]))

    def milliseconds(seed: int) -> float:
        files, frames = workload.batch(seed)
        batch = TensorDict(now=ref[files, frames], then=ref[files, frames + 1])
        return 1000 * seconds(lambda: transform(batch))

    return milliseconds


def compare(label: str, *timers: Callable[[int], float]) -> None:
    """The timers take turns."""
    times = [[timer(seed) for timer in timers] for seed in range(40)]
    medians = [f"{statistics.median(column):.1f} ms" for column in zip(*times, strict=True)]
    print(f"{label}: {' and '.join(medians)}", flush=True)


def main() -> None:
    print(machine())
    episodes = WORKLOADS["episodes"]
    many = replace(episodes, files=2000)

    paths = many.paths(DEFAULT_FOLDER)
    VideoClipRef.from_files(paths)
    buffer = ReplayBuffer(storage=LazyTensorStorage(1_200_000))
    took = seconds(
        lambda: buffer.extend(
            TensorDict(frame=VideoClipRef.from_files(paths * 4), batch_size=1_200_000)
        )
    )
    print(f"Building and storing {len(buffer):,} references: {took:.2f} s")

    compare("Batch from 200 and from 2,000 files", batch_timer(episodes), batch_timer(many))
    for name in ("episodes", "tiny"):
        workload = WORKLOADS[name]
        timers = (batch_timer(workload), batch_timer(workload, cache_bytes=6 * 10**9))
        compare(f"Batch of {name}, without and with every frame cached", *timers)

    robot = WORKLOADS["robot"]
    timers = (batch_timer(robot), batch_timer(robot, size=(224, 224)))
    compare("Batch of robot, at full size and resized to 224x224", *timers)

    for frames in (30_000, 300_000):
        folder = DEFAULT_FOLDER / f"long-{frames}"
        (path,) = make_files(folder, 1, frames, (224, 224), H264, clip_frames=150, clips=1)
        took = min(seconds(lambda: scan(LocalFile(str(path)))) for _ in range(3))  # noqa: B023
        print(f"Indexing {frames:,} frames ({path.stat().st_size / 1e6:.0f} MB): {took:.2f} s")

    for mode in ("full size", "resized") if sys.platform == "linux" else ():
        command = [
            sys.executable,
            "-c",
            PEAK_MEMORY,
            mode,
            *WORKLOADS["robot"].paths(DEFAULT_FOLDER),
        ]
        print(f"512 frames of robot, {mode}:", subprocess.check_output(command, text=True).strip())


if __name__ == "__main__":
    main()
