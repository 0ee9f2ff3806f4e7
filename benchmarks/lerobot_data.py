"""Writes LeRobot v3.0 datasets of any length from a few clips, for the benchmarks."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from footage import AV1, FPS, join, make_files

CAMERAS = [f"observation.images.{name}" for name in ("left", "right", "wrist")]
EPISODE_STEPS, JOINTS, TASKS = 300, 8, 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def rows(index: np.ndarray) -> pa.Table:
    joints = np.random.default_rng(index[0]).random((2, len(index) * JOINTS), np.float32)
    episode, frame = np.divmod(index, EPISODE_STEPS)
    return pa.table(
        {
            "observation.state": pa.FixedSizeListArray.from_arrays(joints[0], JOINTS),
            "action": pa.FixedSizeListArray.from_arrays(joints[1], JOINTS),
            "timestamp": (frame / FPS).astype(np.float32),
            "frame_index": frame,
            "episode_index": episode,
            "index": index,
            "task_index": episode % TASKS,
        }
    )


def write_meta(root: Path, files: int, file_steps: int, size: tuple[int, int]) -> None:
    starts = np.arange(0, files * file_steps, EPISODE_STEPS)
    episodes = {
        "episode_index": starts // EPISODE_STEPS,
        "length": np.full(len(starts), EPISODE_STEPS),
        "dataset_from_index": starts,
        "dataset_to_index": starts + EPISODE_STEPS,
    }
    for prefix in ("data", *(f"videos/{camera}" for camera in CAMERAS)):
        episodes[f"{prefix}/chunk_index"] = starts * 0
        episodes[f"{prefix}/file_index"] = starts // file_steps
        if prefix != "data":
            episodes[f"{prefix}/from_timestamp"] = starts % file_steps / FPS
            episodes[f"{prefix}/to_timestamp"] = (starts % file_steps + EPISODE_STEPS) / FPS
    (root / "meta/episodes/chunk-000").mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(episodes), root / "meta/episodes/chunk-000/file-000.parquet")

    tasks = pa.table({"task_index": range(TASKS), "task": [f"task {n}" for n in range(TASKS)]})
    text = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    as_index = {"index_columns": ["task"], "column_indexes": [], "columns": [text]}  # For pandas.
    tasks = tasks.replace_schema_metadata({"pandas": json.dumps(as_index)})
    pq.write_table(tasks, root / "meta/tasks.parquet")

    features = {name: {"dtype": "video", "shape": [*size, 3], "names": None} for name in CAMERAS}
    for field in rows(starts[:1]).schema:
        dtype = "int64" if "index" in field.name else "float32"
        shape = [getattr(field.type, "list_size", 1)]
        features[field.name] = {"dtype": dtype, "shape": shape, "names": None}
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features}
    info |= {"total_episodes": len(starts), "total_frames": files * file_steps}
    info |= {"total_tasks": TASKS, "data_path": DATA_PATH, "video_path": VIDEO_PATH}
    (root / "meta/info.json").write_text(json.dumps(info))


def make_dataset(folder: Path, files: int, file_steps: int, size: tuple[int, int]) -> Path:
    """Write what is not there yet. A camera's videos are hard links to one file."""
    name = f"{size[1]}x{size[0]}-{file_steps}"
    root = folder / f"lerobot-{name}-{files}"
    if (root / "meta/info.json").exists():
        return root
    footage = folder / f"lerobot-{name}-footage-{files}"
    videos = make_files(footage, 3, file_steps, size, AV1, clip_frames=EPISODE_STEPS, clips=3)
    return _lay_out(root, videos, files, file_steps, size)


def make_short_dataset(folder: Path) -> Path:
    """900 steps of 640x480. No two cameras have equal files, which a cache would hold once."""
    root, size = folder / "lerobot-short", (480, 640)
    if (root / "meta/info.json").exists():
        return root
    footage = folder / "lerobot-short-footage"
    make_files(footage, 0, 0, size, AV1, clip_frames=EPISODE_STEPS, clips=3)
    clips, videos = sorted(footage.glob("clip-*.mp4")), []
    for turn in range(len(CAMERAS)):
        videos.append(footage / f"camera-{turn}.mp4")
        join(videos[-1], clips[turn:] + clips[:turn], EPISODE_STEPS)
    return _lay_out(root, videos, 1, 3 * EPISODE_STEPS, size)


def _lay_out(
    root: Path, videos: list[Path], files: int, file_steps: int, size: tuple[int, int]
) -> Path:
    for file in range(files):
        place = {"chunk_index": 0, "file_index": file}
        for camera, video in zip(CAMERAS, videos, strict=True):
            if not (path := root / VIDEO_PATH.format(video_key=camera, **place)).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                os.link(video, path)
        if not (path := root / DATA_PATH.format(**place)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(rows(np.arange(file_steps) + file * file_steps), root / "draft")
            (root / "draft").rename(path)
    write_meta(root, files, file_steps, size)
    return root
