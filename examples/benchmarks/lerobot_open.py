"""Times opening a LeRobot dataset of a million steps in 1,000 video files, and weighs its memory.

    python examples/benchmarks/lerobot_open.py [--version v2.1] [--files 1000] [--prepare]

Each file holds 1,000 frames, and each step 14 joint positions and 14 actions. The index cache
starts empty. The files are in the operating system's cache, having just been written or read.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from footage import AV1, DEFAULT_FOLDER, FPS, camera_frames

import lazyclip

CAMERA, FRAMES, JOINTS = "observation.images.top", 1000, 14
TEMPLATES = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def write_video(path: Path) -> None:
    os.environ.setdefault("SVT_LOG", "0")
    with av.open(path, "w") as container:
        stream = container.add_stream(AV1.codec, rate=FPS, options=dict(AV1.options))
        stream.height, stream.width, stream.pix_fmt = 64, 64, AV1.pix_fmt
        for frame in camera_frames(FRAMES, 64, 64):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def rows(file: int, length: int) -> pa.Table:
    index = np.arange(file * FRAMES, (file + 1) * FRAMES)
    joints = np.random.default_rng(file).standard_normal((2, FRAMES * JOINTS), np.float32)
    return pa.table(
        {
            "observation.state": pa.FixedSizeListArray.from_arrays(joints[0], JOINTS),
            "action": pa.FixedSizeListArray.from_arrays(joints[1], JOINTS),
            "timestamp": (index % length / FPS).astype(np.float32),
            "frame_index": index % length,
            "episode_index": index // length,
            "index": index,
            "task_index": index * 0,
        }
    )


def prepare(root: Path, version: str, count: int) -> None:
    """Write the dataset, unless it is there. The videos are links to one file."""
    if (root / "meta/info.json").exists():
        return
    shutil.rmtree(root, ignore_errors=True)
    (root / "meta").mkdir(parents=True)
    write_video(root / "video.mp4")
    length = FRAMES if version == "v2.1" else FRAMES // 4
    for file in range(count):
        fields = {"episode_chunk": file // 1000, "episode_index": file, "video_key": CAMERA}
        fields |= {"chunk_index": 0, "file_index": file}
        data, video = (root / template.format(**fields) for template in TEMPLATES[version])
        for path in (data, video):
            path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows(file, length), data)
        os.link(root / "video.mp4", video)

    starts = np.arange(0, count * FRAMES, length)
    episodes = {"episode_index": starts // length, "length": np.full(len(starts), length)}
    if version == "v2.1":
        lines = map(json.dumps, pa.table(episodes).to_pylist())
        (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    else:
        for prefix in ("data", f"videos/{CAMERA}"):
            episodes[f"{prefix}/chunk_index"] = starts * 0
            episodes[f"{prefix}/file_index"] = starts // FRAMES
        episodes[f"videos/{CAMERA}/from_timestamp"] = starts % FRAMES / FPS
        episodes[f"videos/{CAMERA}/to_timestamp"] = (starts % FRAMES + length) / FPS
        (root / "meta/episodes/chunk-000").mkdir(parents=True)
        pq.write_table(pa.table(episodes), root / "meta/episodes/chunk-000/file-000.parquet")
    features = {
        name: {"dtype": "int64" if "index" in name else "float32"}
        for name in rows(0, length).column_names
    }
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 1000}
    info |= dict(zip(("data_path", "video_path"), TEMPLATES[version], strict=True))
    info["features"] = features | {CAMERA: {"dtype": "video"}}
    (root / "meta/info.json").write_text(json.dumps(info))


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(root: Path) -> None:
    memory, started = peak_bytes(), time.perf_counter()
    steps = lazyclip.load_lerobot(root)
    seconds, memory = time.perf_counter() - started, peak_bytes() - memory
    references = steps["observation", "image", "top"]
    print(f"Opened {len(steps):,} steps in {seconds:.2f} s")
    print(
        f"Peak memory grew by {memory / 1e6:.0f} MB, {memory / steps.bytes():.2f} times the "
        f"{steps.bytes() / 1e6:.0f} MB of columns and references"
    )
    some = references[::FRAMES][:50].sources
    started = time.perf_counter()
    lazyclip.VideoClipRef.from_files(some)
    scanning = (time.perf_counter() - started) * len(steps) / FRAMES / len(some)
    print(f"Scanning the videos would take {scanning / seconds:.1f} times as long (from 50 files)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--version", choices=TEMPLATES, default="v3.0")
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--prepare", action="store_true", help="only write the dataset")
    args = parser.parse_args()
    root = args.folder / f"lerobot-{args.version}-{args.files}"
    if args.prepare:
        prepare(root, args.version, args.files)
        return
    if not (root / "meta/info.json").exists():
        # In another process, so that its memory does not count here.
        subprocess.run([sys.executable, *sys.argv, "--prepare"], check=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LAZYCLIP_CACHE"] = cache
        measure(root)


if __name__ == "__main__":
    main()
