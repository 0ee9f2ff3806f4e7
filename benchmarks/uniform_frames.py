"""Time to get 16 uniform frames from a ten-minute 720p video, beside other readers.

    pip install opencv-python-headless decord2
    python benchmarks/uniform_frames.py [--keyframes 250 30]

A first call opens a file that the reader has never seen, though the system has it cached. For a
later call the other readers keep their decoder open, and lazyclip its index. Readers take turns,
their frames are compared, and the median is reported. One that is not installed is left out.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from footage import DEFAULT_FOLDER, FPS, H264, Encoding, make_files
from workloads import machine

import lazyclip
from lazyclip._runtime.threads import default_threads

FRAMES, WANTED = 10 * 60 * FPS, 16
INDICES = [k * FRAMES // WANTED for k in range(WANTED)]

# A reader opens a path, and returns the call that gives (16, H, W, 3) RGB.
Read = Callable[[], np.ndarray]


def with_lazyclip(path: str) -> Read:
    return lambda: lazyclip.load_video(path, num_frames=WANTED)[0]


def with_torchcodec(path: str, seek_mode: str, threads: int) -> Read:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(
        path, seek_mode=seek_mode, num_ffmpeg_threads=threads, dimension_order="NHWC"
    )
    return lambda: decoder.get_frames_at(INDICES).data.numpy()


def with_pyav(path: str) -> Read:
    container = av.open(path)
    stream = container.streams.video[0]
    stream.thread_type = "AUTO"

    def frame_at(index: int) -> np.ndarray:
        pts = stream.start_time + round(index / stream.average_rate / stream.time_base)
        container.seek(pts, stream=stream)
        return next(f for f in container.decode(stream) if f.pts >= pts).to_ndarray(format="rgb24")

    return lambda: np.stack([frame_at(index) for index in INDICES])


def with_opencv(path: str) -> Read:
    import cv2

    capture = cv2.VideoCapture(path)

    def frame_at(index: int) -> np.ndarray:
        capture.set(cv2.CAP_PROP_POS_FRAMES, index)
        return cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB)

    return lambda: np.stack([frame_at(index) for index in INDICES])


def with_decord(path: str) -> Read:
    import decord

    reader = decord.VideoReader(path)
    return lambda: reader.get_batch(INDICES).asnumpy()


def installed_readers() -> dict[str, Callable[[str], Read]]:
    cores = default_threads()
    readers = {
        "lazyclip": with_lazyclip,
        "torchcodec exact, 1 thread": partial(with_torchcodec, seek_mode="exact", threads=1),
        "torchcodec exact": partial(with_torchcodec, seek_mode="exact", threads=cores),
        "torchcodec approximate": partial(with_torchcodec, seek_mode="approximate", threads=cores),
        "PyAV seek loop": with_pyav,
    }
    optional = {"OpenCV": ("cv2", with_opencv), "decord2": ("decord", with_decord)}
    return readers | {name: read for name, (module, read) in optional.items() if find_spec(module)}


def make_video(folder: Path, keyframes: int) -> str:
    options = H264.options | {"g": str(keyframes), "preset": "veryfast"}
    encoding = Encoding(H264.codec, H264.pix_fmt, options)
    clip_frames = keyframes * -(-150 // keyframes)
    if FRAMES % clip_frames:
        raise SystemExit(f"Clips of {clip_frames} frames don't add up to {FRAMES}. Try 250 or 30.")
    folder = folder / f"720p-keyframes-{keyframes}"
    (path,) = make_files(folder, 1, FRAMES, (720, 1280), encoding, clip_frames=clip_frames, clips=3)
    return str(path)


def measure(path: str, rounds: int) -> dict[str, list[float]]:
    """By reader, the median milliseconds of a first call and of a later call."""
    readers = installed_readers()
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in readers}
    for _ in range(rounds + 1):  # The first round pays for imports, and is dropped.
        expected = None
        for name, open_reader in readers.items():
            with tempfile.TemporaryDirectory() as cache:
                os.environ["LAZYCLIP_CACHE"] = cache
                lazyclip.clear_video_decoder_cache()
                start = time.perf_counter()
                read = open_reader(path)
                read()
                middle = time.perf_counter()
                frames = read()
                times[name].append((middle - start, time.perf_counter() - middle))
            sample = frames[:, ::8, ::8].astype(int)
            expected = sample if expected is None else expected
            # Colours round differently by a level. A neighbouring frame is further off than 2.
            if wrong := (np.abs(sample - expected).mean((1, 2, 3)) > 2).sum():
                assert "exact" not in name, "lazyclip and torchcodec's exact mode disagree"
                print(f"{name} gave {wrong} wrong frames in one call.")
            del read, frames
    return {
        name: [1000 * statistics.median(column) for column in zip(*pairs[1:], strict=True)]
        for name, pairs in times.items()
    }


def with_peak(call: Callable[[], object]) -> tuple[object, float]:
    """The result, and how many megabytes the call added to resident memory at most. Linux only."""

    def kibibytes(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kibibytes("VmRSS")
    result = call()
    return result, (kibibytes("VmHWM") - before) * 1024 / 1e6


def peaks(name: str, path: str) -> tuple[float, float]:
    """Of a first and a later call. The first result stays alive, so its memory is not reused."""
    open_reader = installed_readers()[name]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LAZYCLIP_CACHE"] = cache
        open_reader(str(Path(path).with_name("clip-0.mp4")))  # Loads its libraries.
        (read, _frames), first = with_peak(lambda: ((read := open_reader(path)), read()))
        return first, with_peak(read)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keyframes", type=int, nargs="+", default=[250, 30], help="interval")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="measure peak memory, not time")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for the videos")
    args = parser.parse_args()

    print(machine())
    for keyframes in args.keyframes:
        path = make_video(args.folder, keyframes)
        print(f"\nA keyframe every {keyframes} frames, {os.path.getsize(path) / 1e6:.0f} MB\n")
        if args.memory:
            print(f"The frames take {WANTED * 720 * 1280 * 3 / 1e6:.0f} MB.\n")
            print("| Reader | First call, peak MB | Later call, peak MB |\n|---|---|---|")
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
                for name in installed_readers():
                    first, later = pool.submit(peaks, name, path).result()
                    print(f"| {name} | {first:.0f} | {later:.0f} |")
            continue
        ms = measure(path, args.rounds)
        print("| Reader | First call, ms | Later calls, ms |\n|---|---|---|")
        for name, (first, later) in ms.items():
            print(f"| {name} | {first:,.0f} | {later:,.0f} |")
        first, later = ms.pop("lazyclip")
        exact = min(pair[0] for name, pair in ms.items() if "exact" in name)
        print(f"\nFirst call: {first / exact:.2f}x the time of torchcodec's exact mode.")
        print(f"Later calls: {later / min(p[1] for p in ms.values()):.2f}x that of the best other.")


if __name__ == "__main__":
    main()
