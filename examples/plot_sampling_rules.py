"""Draw the frames that each rule picks from one video, on one timeline.

    python examples/plot_sampling_rules.py [VIDEO] [--out sampling-rules.png]

Without VIDEO, the script makes ten seconds with two cuts, and a ball that darts twice.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from lazyclip import VideoMetadata, decode_video_frames, sampling

try:
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit('This example needs matplotlib: pip install ".[examples]"') from None

WANTED, THUMBNAILS = 8, 10


def make_video() -> np.ndarray:
    time = np.arange(300)
    speed = 0.15 + 9 * np.exp(-(((time - 100) / 3) ** 2)) + 9 * np.exp(-(((time - 255) / 3) ** 2))
    backdrops = np.array([(70, 110, 160), (90, 140, 100), (170, 120, 80)], np.uint8)
    y, x = np.mgrid[:72, :170]
    balls = np.hypot(x - 14 - speed.cumsum()[:, None, None], y - 36) < 12
    scenes = backdrops[np.searchsorted([60, 210], time, "right"), None, None]
    return np.where(balls[..., None], np.uint8(245), scenes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video", nargs="?")
    parser.add_argument("--out", type=Path, default=Path("sampling-rules.png"))
    args = parser.parse_args()

    video = args.video or make_video()
    strip = decode_video_frames(
        video,
        sample_indices=lambda total, *_: sampling.segment_indices(total, THUMBNAILS, train=False),
        size=(72, 128),
    )
    total, fps = strip.info.num_frames, strip.info.fps or 30
    metadata = VideoMetadata(total, fps)
    rules = {
        "dense_indices, stride 4": sampling.dense_indices(total, WANTED, 4, start=total // 3),
        "uniform_indices": sampling.uniform_indices(total, WANTED),
        "default_sample_indices_fn": sampling.default_sample_indices_fn(metadata, WANTED),
        "segment_indices, training": sampling.segment_indices(total, WANTED, seed=0),
        "segment_indices, testing": sampling.segment_indices(total, WANTED, train=False),
        "sample_frames, random": sampling.sample_frames(total, WANTED, "random", seed=0),
        "fixed_rate_indices, 1 fps": sampling.fixed_rate_indices(total, fps, 1),
        "plan_frame_indices, walk at 1 fps": sampling.plan_frame_indices(
            total, fps, target_fps=1, sampling="walk"
        ),
        "scene_indices, 2 per scene": sampling.scene_indices(video, 2),
        "importance_indices, by motion": sampling.importance_indices(video, WANTED),
    }

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    top, axes = figure.subplots(2, sharex=True, height_ratios=(1, 8))
    top.imshow(np.hstack(strip.frames), extent=(0, total, 0, 1), aspect="auto")
    top.vlines(np.linspace(0, total, THUMBNAILS + 1), 0, 1, color="white")
    top.axis("off")
    rows = range(len(rules))
    axes.hlines(rows, 0, total - 1, color="0.88", linewidth=1)
    for cut in sampling.scene_starts(video)[1:].tolist():
        axes.axvline(cut, color="0.6", linestyle=":", linewidth=1)
    picks = [np.asarray(indices) for indices in rules.values()]
    axes.eventplot(picks, lineoffsets=rows, linelengths=0.6, linewidths=1.6, colors="#1f5fa8")
    axes.set_yticks(rows, rules)
    axes.set(xlabel="Frame (dotted lines are cuts)", xlim=(-0.01 * total, 1.01 * total))
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=110)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
