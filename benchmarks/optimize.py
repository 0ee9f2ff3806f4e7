"""What `lazyclip optimize` gains, for each choice of its settings.

The source is 640x480 H.264 with a keyframe every 250 frames. Frames are sampled at 224x224.
"""

from __future__ import annotations

import math
import statistics
import tempfile
import time
from pathlib import Path

import torch
from footage import DEFAULT_FOLDER, H264, Encoding, make_files
from workloads import machine

from lazyclip import VideoClipRef
from lazyclip._sources import catalog
from lazyclip._writing.reencode import Recipe, reencode

SIZE = (224, 224)
SPARSE = Encoding(H264.codec, H264.pix_fmt, H264.options | {"g": "250"})


def batch_ms(path: Path, slices: int, length: int) -> float:
    """Median time for slices of `length` steps, each step with its next frame."""
    ref, generator, times = VideoClipRef.from_file(path), torch.Generator().manual_seed(0), []
    for _ in range(7):
        # Slices come from different stretches of 250 frames, as they would in a large dataset.
        starts = 250 * torch.arange(slices) + torch.randint(
            250 - length, (slices,), generator=generator
        )
        batch = ref[starts[:, None] + torch.arange(length + 1)]
        start = time.perf_counter()
        batch.decode(size=SIZE)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    (source,) = make_files(
        DEFAULT_FOLDER / "sparse", 1, 4000, (480, 640), SPARSE, clip_frames=250, clips=2
    )
    video, steps, slices = (
        catalog.describe(source)[1],
        batch_ms(source, 16, 1),
        batch_ms(source, 16, 8),
    )
    print(machine(), "\n")
    print("| Keyframe every | CRF | Bytes per frame | PSNR | 16 steps | 16 slices of 8 |")
    print("|---" * 6 + "|")
    per_frame = source.stat().st_size / 4000
    print(f"| 250 (source) | | {per_frame:,.0f} | | {steps:.0f} ms | {slices:.0f} ms |")
    usual = Recipe(SIZE)
    with tempfile.TemporaryDirectory() as folder:
        for interval in (1, 2, 4, 8, 16):
            path = Path(folder, f"{interval}.mp4")
            settings = usual._replace(keyframe_interval=interval)
            psnr = 10 * math.log10(255**2 / reencode(video, path, ".mp4", settings, threads=2))
            print(
                f"| {interval}{' (default)' * (settings == usual)} | {settings.crf} "
                f"| {path.stat().st_size / 4000:,.0f} | {psnr:.1f} dB "
                f"| {steps / batch_ms(path, 16, 1):.0f}x faster "
                f"| {slices / batch_ms(path, 16, 8):.0f}x faster |",
                flush=True,
            )


if __name__ == "__main__":
    main()
