"""Videos whose frames show their own number, and the means to read it back."""

import json
import os
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from av.video.reformatter import VideoReformatter

from lazyclip._codec import compat, torchcodec

TESTS = Path(__file__).parent
AWKWARD = TESTS / "data" / "awkward"
EXPECTED = json.loads((AWKWARD / "expected.json").read_text())
PUBLIC = TESTS.parent.parent / "shared" / "videos" / "public"

X264 = {"g": "12", "bf": "3", "b_strategy": "0", "sc_threshold": "0", "preset": "veryfast"}

needs_torchcodec = pytest.mark.skipif(
    not torchcodec.is_available(),
    reason="torchcodec 1.0 or later does not load",
)


def draw(number, height=48, width=64):
    """An HWC frame: a 4x4 grid with 12 bits of the number above a band that moves."""
    y, x = np.mgrid[:height, :width]
    cell = y * 4 // height * 4 + x * 4 // width
    band = np.stack([(x + 3 * number) * 5, (x + number) * 3 + y * 4, x * 2 + y], axis=-1) % 256
    return np.where(cell[..., None] < 12, (number >> cell & 1)[..., None] * 255, band).astype("u1")


def _cells(frames):
    """The twelve bits of each [C, H, W] frame. A bit that is neither black nor white fails."""
    gray = torch.as_tensor(frames).cpu().float().mean(-3)
    height, width = gray.shape[-2] / 4, gray.shape[-1] / 4
    levels = torch.stack(
        [
            gray[
                ...,
                round((row + 0.25) * height) : round((row + 0.75) * height),
                round((column + 0.25) * width) : round((column + 0.75) * width),
            ].mean((-2, -1))
            for row in range(3)
            for column in range(4)
        ],
        dim=-1,
    )
    assert ((levels < 64) | (levels > 192)).all(), "a frame is garbled"
    return (levels > 128).long()


def numbers(frames):
    """The numbers that `draw` painted, as nested lists in the shape of the batch."""
    return (_cells(frames) << torch.arange(12)).sum(-1).tolist()


def awkward_numbers(frames):
    """The numbers in tests/data/awkward, which have eight bits and then a check."""
    return (_cells(frames)[..., :8] << torch.arange(7, -1, -1)).sum(-1).tolist()


def write_video(
    path,
    frames,
    *,
    codec="libx264",
    options=None,
    pix_fmt="yuv420p",
    size=(48, 64),
    rate=30,
    pts=None,
    **open_options,
):
    """Encode the frames with these numbers, and return the path."""
    if options is None:
        options = X264 if codec == "libx264" else {}
    with av.open(f"file:{path}", "w", **open_options) as container:
        stream = container.add_stream(codec, rate=rate, options=dict(options))
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt, context.thread_count = size, pix_fmt, 1
        for position, number in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(draw(number, *size), format="rgb24")
            frame.pts = position if pts is None else pts[position]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def _rgb(frame):
    turns = frame.rotation // 90
    if frame.interlaced_frame:  # Convert it as one picture, as torchcodec does.
        tags = frame.colorspace, frame.color_range
        frame = av.VideoFrame.from_ndarray(frame.to_ndarray(), format=frame.format.name)
        frame.colorspace, frame.color_range = tags
    # Left to themselves, PyAV 15 and 16 ignore colour tags. test_conversion.py holds this
    # function to stored pixels.
    rgb = compat.reformat(VideoReformatter(), frame, "rgb24", "BICUBIC")
    return np.rot90(rgb.to_ndarray(), turns)


def play(path):
    """Decode from start to end with PyAV alone, to [T, 3, H, W]."""
    with av.open(f"file:{path}") as container:
        frames = [_rgb(frame) for frame in container.decode(container.streams.best("video"))]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def run_python(code, *args, timeout=400, python=sys.executable, **env):
    """Run code in a fresh process that can import this module, and return what it printed."""
    path = os.pathsep.join([str(TESTS.parent), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [python, "-c", code, *map(str, args)],
        env=os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in env.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
