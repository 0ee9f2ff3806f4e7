"""The core workloads, and the batches that every reader is given."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from footage import AV1, H264, LOSSLESS, Encoding, make_files

from lazyclip._runtime.threads import default_threads


@dataclass(frozen=True)
class Workload:
    name: str
    files: int
    frames: int
    size: tuple[int, int]
    encoding: Encoding
    clip_frames: int
    slices: int
    slice_len: int
    noise: float = 2.0

    def paths(self, folder: Path) -> list[str]:
        made = make_files(
            folder / self.name,
            self.files,
            self.frames,
            self.size,
            self.encoding,
            clip_frames=self.clip_frames,
            noise=self.noise,
        )
        return [str(path) for path in made]

    def batch(self, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The file and the frame of each sampled step. Its next frame is the one after."""
        generator = torch.Generator().manual_seed(seed)
        files = torch.randint(self.files, (self.slices,), generator=generator)
        starts = torch.randint(self.frames - self.slice_len, (self.slices, 1), generator=generator)
        return files.repeat_interleave(self.slice_len), (
            starts + torch.arange(self.slice_len)
        ).ravel()


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("episodes", 200, 150, (224, 224), H264, 150, slices=16, slice_len=8),
        Workload("few", 4, 4800, (224, 224), H264, 150, slices=16, slice_len=8),
        Workload("robot", 12, 5000, (480, 640), AV1, 100, slices=64, slice_len=1),
        Workload("tiny", 50, 2000, (84, 84), LOSSLESS, 200, slices=256, slice_len=4),
        # As a simulator renders it. Decoding is cheap, so the cost of Python shows.
        Workload("tiny-clean", 50, 2000, (84, 84), LOSSLESS, 200, 256, 4, noise=0),
    )
}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    packages = ", ".join(f"{p} {version(p)}" for p in ("torch", "torchrl", "torchcodec", "av"))
    return f"{default_threads()} cores of {names[0] if names else platform.machine()}; {packages}"
