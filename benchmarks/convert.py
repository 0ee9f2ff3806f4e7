"""What `lazyclip convert` costs and gains, against raw, gzip and JPEG frames in HDF5.

    python benchmarks/convert.py [84 224 640] [--coding crf=23,keyframe_interval=8]

Needs `pip install ".[convert]"`, and 3 GB for the sources, which are kept for the next run.

The frames are generated: a textured scene, a panning camera, moving objects and sensor noise, in
episodes of 200 steps. PSNR is against the scene without its noise. Sampling reads random steps on
one thread, from the page cache. Converting uses all cores, and its percentage compares it with the
same encoder alone on frames in memory.
"""

from __future__ import annotations

import argparse
import io
import math
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import h5py
import numpy as np
from footage import DEFAULT_FOLDER, camera_frames
from PIL import Image
from workloads import machine

from lazyclip import DatasetReport, LazyClipWarning, convert_to_lerobot, load_lerobot
from lazyclip._runtime.threads import default_threads
from lazyclip._writing import coding
from lazyclip._writing.columns import VIDEO, Feature

# The height, width and count of episodes.
WORKLOADS = {"84": (84, 84, 40), "224": (224, 224, 12), "640": (480, 640, 4)}
STEPS, BATCH, FPS = 200, 32, 30
CAMERA = "observations/images/top"
# As ALOHA writes raw frames and JPEGs, and as robomimic writes gzip, in chunks of h5py's choice.
SOURCES = {"raw": "Raw HDF5", "gzip": "Gzip HDF5", "jpeg": "JPEG in HDF5"}
JPEG_QUALITY = 50


def footage(name: str, episode: int, noise: float = 2.0) -> np.ndarray:
    return np.stack(list(camera_frames(STEPS, *WORKLOADS[name][:2], episode, noise)))


def padded_jpegs(frames: np.ndarray) -> np.ndarray:
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "JPEG", quality=JPEG_QUALITY)
    return np.array([file.getvalue() for file in files]).view(np.uint8).reshape(len(frames), -1)


def prepare(folder: Path, name: str) -> None:
    for episode in range(WORKLOADS[name][2]):
        paths = {kind: folder / kind / f"episode_{episode}.hdf5" for kind in SOURCES}
        if all(path.exists() for path in paths.values()):
            continue
        frames = footage(name, episode)
        arrays = {
            "raw": {"data": frames, "chunks": (1, *frames.shape[1:])},
            "gzip": {"data": frames, "compression": "gzip"},
            "jpeg": {"data": padded_jpegs(frames)},
        }
        for kind, path in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with h5py.File(folder / "draft", "w") as file:
                file.create_dataset(CAMERA, **arrays[kind])
                for column in ("action", "observations/qpos"):
                    file[column] = np.random.default_rng(episode).random((STEPS, 14), np.float32)
            (folder / "draft").rename(path)


def hdf5_reader(folder: Path, episodes: int) -> Callable[[np.ndarray], np.ndarray]:
    arrays = [h5py.File(folder / f"episode_{n}.hdf5")[CAMERA] for n in range(episodes)]

    def read(rows: np.ndarray) -> np.ndarray:
        frames = [arrays[row // STEPS][row % STEPS] for row in rows.tolist()]
        return np.stack(
            [f if f.ndim > 1 else np.asarray(Image.open(io.BytesIO(f))) for f in frames]
        )

    return read


def video_reader(root: Path) -> Callable[[np.ndarray], np.ndarray]:
    refs = load_lerobot(root)["observation", "image", "top"]
    return lambda rows: refs[rows].decode(num_threads=1).numpy().transpose(0, 2, 3, 1)


def steps_per_second(read: Callable[[np.ndarray], np.ndarray], steps: int) -> float:
    """Of random steps, on one thread, since h5py can't use a second."""
    rng, times = np.random.default_rng(0), []
    while len(times) < 3 or sum(times) < 0.7:
        rows, start = rng.integers(steps, size=BATCH), time.perf_counter()
        read(rows)
        times.append(time.perf_counter() - start)
    return BATCH / statistics.median(times)


def psnr(frames: np.ndarray, scene: np.ndarray) -> float:
    errors = [np.square(a - b.astype("f")).mean() for a, b in zip(frames, scene, strict=True)]
    return 10 * math.log10(255**2 / np.mean(errors))


def convert(source: Path, root: Path, choices: dict) -> tuple[float, DatasetReport]:
    shutil.rmtree(root, ignore_errors=True)
    start = time.perf_counter()
    # These JPEGs are Pillow's, so unlike ALOHA's own they have true colours.
    report = convert_to_lerobot(source, root, fps=FPS, swap_red_blue=False, **choices)
    return time.perf_counter() - start, report


def encoder_seconds(episodes: list[np.ndarray], choices: dict) -> float:
    """PyAV alone, with the same settings, on RGB frames in memory. Each core takes an episode."""
    asked = {"lossless": False, "crf": None, "keyframe_interval": coding.KEYFRAME_INTERVAL}
    options = coding.EncodingOptions.checked(FPS, size=None, **asked | choices)

    def encode(frames: np.ndarray) -> None:
        setup = options.setup(Feature(VIDEO, "uint8", frames.shape[1:]))
        context = av.CodecContext.create(setup.encoder, "w")
        setup.apply(context)
        context.framerate, context.thread_count = FPS, 1
        for number, pixels in enumerate(frames):
            frame = setup.frame(pixels.transpose(2, 0, 1))
            frame.pts = number
            context.encode(frame)
        context.encode(None)

    start = time.perf_counter()
    with ThreadPoolExecutor(default_threads()) as pool:
        list(pool.map(encode, episodes))
    return time.perf_counter() - start


def measure(folder: Path, name: str, codings: list[dict], sources: list[str], runs: int) -> None:
    height, width, episodes = WORKLOADS[name]
    steps, root, rows = episodes * STEPS, folder / "converted", np.arange(0, STEPS, 5)
    scene = footage(name, 0, noise=1e-9)[rows]  # With no noise at all, it would be another scene.
    raw = hdf5_reader(folder / "raw", episodes)
    in_memory = [raw(np.arange(STEPS) + STEPS * episode) for episode in range(episodes)]

    def show(label: str, size: int, read: Callable, converting: str) -> None:
        print(
            f"| {width}x{height} | {label} | {size / steps:,.0f} "
            f"| {3 * height * width * steps / size:.1f}x | {psnr(read(rows), scene):.1f} "
            f"| {steps_per_second(read, steps):,.0f} | {converting} |",
            flush=True,
        )

    for kind in sources:
        size = sum(path.stat().st_size for path in (folder / kind).iterdir())
        show(SOURCES[kind], size, hdf5_reader(folder / kind, episodes), "")
    convert(folder / "raw", root, {"episodes": [0], "size": (16, 16)})  # Imports come first.
    for kind, choices in [(kind, {}) for kind in sources] + [("raw", each) for each in codings]:
        ours, alone = [], []
        for _ in range(runs if kind == "raw" else 1):
            seconds, report = convert(folder / kind, root, choices)
            ours.append(seconds)
            alone += [encoder_seconds(in_memory, choices)] if kind == "raw" else []
        share = f" ({statistics.median(np.divide(alone, ours)):.0%})" if alone else ""
        label = ",".join(f"{option}={value}" for option, value in choices.items())
        label = f"Video, `{label}`" if label else f"Video from {kind}"
        show(label, report.size, video_reader(root), f"{steps / np.median(ours):,.0f}{share}")
    shutil.rmtree(root)


def parse_coding(text: str) -> dict:
    return {name: int(value) for name, value in (pair.split("=") for pair in text.split(","))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help="frame widths")
    parser.add_argument("--coding", type=parse_coding, action="append", default=[])
    parser.add_argument("--sources", nargs="*", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--preset", default=coding.PRESET, help="x264's, for lossy video")
    parser.add_argument("--runs", type=int, default=3, help="of each conversion of raw frames")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER / "convert")
    args = parser.parse_args()
    coding.PRESET = args.preset
    warnings.simplefilter("ignore", LazyClipWarning)
    print(machine(), "\n")
    print("| Frames | Stored as | Bytes a step | Smaller | PSNR, dB | Sampled/s | Converted/s |")
    print("|---|---" + "|--:" * 5 + "|")
    for name in args.workloads:
        prepare(args.folder / name, name)
        measure(args.folder / name, name, args.coding, args.sources, args.runs)


if __name__ == "__main__":
    main()
