"""Your own recordings: line up cameras with a control loop that runs at another rate.

    python examples/own_recordings.py

You need each step's time, and the time of each video's first frame, on one clock.
"""

import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from lazyclip import DecodeVideoTransform, VideoClipRef

# Frames per second, and the clock's reading at the first frame.
CAMERAS = {"front": (30, 99.80), "wrist": (12, 99.93)}
LEVELS_PER_SECOND = 50


def film(path, fps, started):
    """Stands in for a camera: five seconds of a lamp whose brightness tells the time."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264rgb", rate=fps, options={"qp": "0"})
        stream.height, stream.width, stream.pix_fmt = 48, 64, "rgb24"
        for number in range(5 * fps):
            level = max(0, round((started + number / fps - 100) * LEVELS_PER_SECOND))
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8))
            frame.pts, frame.time_base = number, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def main():
    # The robot's log: two episodes at about 20 Hz. Keep clock times in float64.
    rng = np.random.default_rng(0)
    clock = torch.from_numpy(100 + np.arange(80) / 20 + rng.uniform(0, 0.005, 80))
    steps = TensorDict(clock=clock, episode=torch.arange(80) // 40, batch_size=[80])

    with tempfile.TemporaryDirectory() as folder:
        for name, (fps, started) in CAMERAS.items():
            path = Path(folder, f"{name}.mp4")
            film(path, fps, started)
            # The nearest frame to each step. The tolerance makes a gap in the video an error.
            frames = VideoClipRef.from_timestamps(path, clock - started, tolerance=0.6 / fps)
            # Both episodes are in one file, so say where windows must stop.
            steps[name] = frames.with_episodes(steps["episode"])

        buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(len(steps)),
            batch_size=32,
            transform=DecodeVideoTransform(in_keys=list(CAMERAS), offsets=[-1, 0]),
        )
        buffer.extend(steps)
        batch = buffer.sample()

    gaps = {}
    for name, (fps, _) in CAMERAS.items():
        filmed = 100 + batch[name][:, -1, 0, 0, 0] / LEVELS_PER_SECOND
        gaps[name] = (filmed - batch["clock"]).abs().max().item()
        shape = tuple(batch[name].shape)
        print(f"{name}, {fps} fps: {shape}, at most {1000 * gaps[name]:.0f} ms from their steps")
    return gaps


if __name__ == "__main__":
    main()
