"""Generates camera-like video: a textured scene, a panning camera, moving objects, sensor noise."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from torch.nn.functional import interpolate

DEFAULT_FOLDER = Path(tempfile.gettempdir(), "lazyclip-benchmarks")
FPS = 30


@dataclass(frozen=True)
class Encoding:
    codec: str
    pix_fmt: str
    options: dict[str, str]


H264 = Encoding("libx264", "yuv420p", {"g": "30", "bf": "3", "sc_threshold": "0", "crf": "23"})
AV1 = Encoding("libsvtav1", "yuv420p", {"g": "2", "crf": "30", "preset": "12"})
LOSSLESS = Encoding("libx264rgb", "rgb24", {"g": "8", "qp": "0", "sc_threshold": "0"})


def _texture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    layers = (
        interpolate(
            torch.from_numpy(
                rng.normal(0, strength, (1, 3, height // cell + 2, width // cell + 2))
            ),
            (height, width),
            mode="bicubic",
        )[0]
        for cell, strength in ((64, 40), (16, 18), (4, 8))
    )
    return (128 + sum(layers)).clamp(8, 247).permute(1, 2, 0).byte().contiguous().numpy()


def camera_frames(
    count: int, height: int, width: int, seed: int = 0, noise: float = 2.0
) -> Iterator[np.ndarray]:
    """HWC uint8 frames. `noise` is the sensor's standard deviation, in levels of 255.

    With none, the scene is a simple simulator's: flat colours and a fixed camera.
    """
    rng = np.random.default_rng(seed)
    scene = _texture(rng, 2 * height, 2 * width)
    objects = [_texture(rng, height // 5, width // 5) for _ in range(3)]
    if not noise:
        scene = np.kron(scene[::28, ::28], np.ones((28, 28, 1), np.uint8))
        objects = [np.broadcast_to(sprite[:1, :1], sprite.shape) for sprite in objects]
    phases = rng.uniform(0, 2 * np.pi, (4, 2))
    grain = rng.normal(0, noise, (height + 64, width + 64, 3)).round().clip(-8, 8)
    grain = grain.astype(np.int8).view(np.uint8)  # Adding wraps, so this subtracts too.
    for step in range(count):
        sway = 0.5 + 0.45 * np.sin(phases + step / np.array([[70, 90], *[[23, 31]] * 3]))
        top, left = (sway[0] * (height, width)).astype(int) if noise else (0, 0)
        frame = scene[top : top + height, left : left + width].copy()
        for sprite, place in zip(objects, sway[1:], strict=True):
            top, left = (place * (0.8 * height, 0.8 * width)).astype(int)
            frame[top : top + sprite.shape[0], left : left + sprite.shape[1]] = sprite
        top, left = rng.integers(0, 64, 2)
        yield frame + grain[top : top + height, left : left + width]


def encode(path: Path, frames: Iterable[np.ndarray], encoding: Encoding) -> None:
    os.environ.setdefault("SVT_LOG", "0")
    with av.open(str(path), "w") as container:
        stream = container.add_stream(encoding.codec, rate=FPS, options=dict(encoding.options))
        for position, frame in enumerate(frames):
            if not position:
                stream.height, stream.width = frame.shape[:2]
                stream.pix_fmt = encoding.pix_fmt
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def join(path: Path, clips: list[Path], clip_frames: int) -> None:
    """Join clips of equal length and encoding, without re-encoding."""
    with av.open(str(path), "w", format="mp4") as joined:
        for position, clip in enumerate(clips):
            with av.open(str(clip)) as container:
                source = container.streams.video[0]
                if not position:
                    stream = joined.add_stream_from_template(source, opaque=True)
                shift = int(Fraction(position * clip_frames, FPS) / source.time_base)
                for packet in container.demux(source):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        joined.mux(packet)


def make_files(
    folder: Path,
    files: int,
    frames: int,
    size: tuple[int, int],
    encoding: Encoding,
    *,
    clip_frames: int,
    clips: int = 12,
    noise: float = 2.0,
) -> list[Path]:
    """Make the files that are not in `folder` yet.

    Encoding every frame would take a quarter of an hour, so each file is a random sequence of
    a few distinct clips.
    """
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "draft.mp4"
    pool = [folder / f"clip-{seed}.mp4" for seed in range(clips)]
    for seed, clip in enumerate(pool):
        if not clip.exists():
            encode(draft, camera_frames(clip_frames, *size, seed, noise), encoding)
            draft.rename(clip)
    paths = [folder / f"{number:05}.mp4" for number in range(files)]
    for number, path in enumerate(paths):
        if not path.exists():
            picks = np.random.default_rng(number).integers(0, clips, frames // clip_frames)
            join(draft, [pool[pick] for pick in picks], clip_frames)
            draft.rename(path)
    return paths
