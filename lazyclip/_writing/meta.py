"""Writes the files in `meta/` that describe the whole dataset."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._io import files
from lazyclip._lerobot import statistics
from lazyclip._lerobot.extension import EXTENSION_PATH, EXTENSION_VERSION
from lazyclip._runtime.files import drafting
from lazyclip._writing.coding import KIND, EncodingOptions, h264_info
from lazyclip._writing.columns import BOOLEAN, DEPTH, NUMBERS, VIDEO, Feature
from lazyclip._writing.episode import BOOKKEEPING
from lazyclip._writing.kinds import kind_of
from lazyclip._writing.plan import DATA_PATH, FILE_MEGABYTES, FILES_PER_CHUNK, VIDEO_PATH, FilePlan


def write_meta(
    root: Path, plan: FilePlan, options: EncodingOptions, totals: Sequence[Path]
) -> None:
    """`totals` has a file for each group, of what `Packer.pack` returned."""
    extension: dict[str, Any] = {
        "version": EXTENSION_VERSION,
        "splits": plan.splits,
        "final_frames": plan.has_finals,
        "vectors": [name for name, f in plan.of_kind(NUMBERS).items() if f.shape == (1,)],
        "keys": plan.saved.keys,
    }
    optional = {
        "booleans": [name for name, f in plan.features.items() if f.detail == BOOLEAN],
        "columns": {name: column._asdict() for name, column in plan.saved.columns.items()},
        "frames": {name: frames._asdict() for name, frames in plan.saved.frames.items()},
    }
    extension |= {name: value for name, value in optional.items() if value}
    write_json(root / EXTENSION_PATH, extension, None)
    write_json(root / "meta/stats.json", _statistics(plan, totals))
    _write_tasks(root / "meta/tasks.parquet", list(plan.tasks))
    write_json(root / "meta/info.json", _info(plan, options))


def write_json(path: Path, value: Any, indent: int | None = 4) -> None:
    with drafting(path) as draft:
        draft.write_text(json.dumps(value, indent=indent))


def _write_tasks(path: Path, tasks: list[str]) -> None:
    pa = files.arrow()
    table = pa.table({"task_index": np.arange(len(tasks)), "task": pa.array(tasks, pa.string())})
    # LeRobot reads the file with pandas, and wants the text as the index.
    described = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype}
        | {"metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    frame = {"index_columns": ["task"], "column_indexes": [], "columns": described}
    with drafting(path) as draft:
        pa.parquet.write_table(table.replace_schema_metadata({"pandas": json.dumps(frame)}), draft)


def _statistics(plan: FilePlan, totals: Sequence[Path]) -> dict[str, Any]:
    result = {}
    for name in (*plan.of_kind(VIDEO, DEPTH, NUMBERS), *BOOKKEEPING):
        moments: Any = None
        samples = []
        for path in totals:
            with np.load(path) as group:
                stats = ("finite", "mean", "std", "min", "max")
                moments = statistics.pooled(moments, {s: group[f"{name}/{s}"] for s in stats})
                samples.append(group[f"{name}/sample"])
        found = statistics.describe(np.concatenate(samples)) | moments
        del found["finite"]
        shape = plan.statistics_shape(name)
        result[name] = {stat: values.reshape(shape).tolist() for stat, values in found.items()}
        result[name]["count"] = [plan.rows]
    return result


def _plain(options: EncodingOptions) -> float:
    return int(options.rate) if options.rate.denominator == 1 else float(options.rate)


def _feature(
    name: str, feature: Feature, plan: FilePlan, options: EncodingOptions
) -> dict[str, Any]:
    if feature.kind not in (VIDEO, DEPTH):
        shape = feature.shape or (1,)
        return {"dtype": feature.dtype, "shape": shape, "names": plan.labels.get(name)}
    height, width, _ = feature.shape
    axes = ["height", "width", "channels"]
    if feature.kind == DEPTH:
        depth = {"is_depth_map": True, "depth_unit": feature.detail}
        return {"dtype": "image", "shape": feature.shape, "names": axes, "info": depth}
    pixel_format = options.setup(feature).decoded_format
    info = {
        "video.height": height,
        "video.width": width,
        "video.fps": _plain(options),
        "video.channels": 3,
        "is_depth_map": False,
        "has_audio": False,
        **h264_info(pixel_format, options.keyframe_interval, options.crf_of(feature)),
    }
    if feature.detail != kind_of(name, feature.shape, np.dtype(np.uint8), is_camera=True):
        info[KIND] = feature.detail
    return {"dtype": "video", "shape": [height, width, 3], "names": axes, "info": info}


def _info(plan: FilePlan, options: EncodingOptions) -> dict[str, Any]:
    features = plan.features | {name: Feature(NUMBERS, t, ()) for name, t in BOOKKEEPING.items()}
    splits = plan.splits or {"train": list(range(len(plan.members)))}
    return {
        "codebase_version": "v3.0",
        "robot_type": plan.saved.robot_type,
        "total_episodes": len(plan.members),
        "total_frames": plan.rows,
        "total_tasks": len(plan.tasks),
        "chunks_size": FILES_PER_CHUNK,
        "data_files_size_in_mb": FILE_MEGABYTES,
        "video_files_size_in_mb": FILE_MEGABYTES,
        "fps": _plain(options),
        "splits": {  # Only those that are a range can be stated here.
            name: f"{held[0]}:{held[-1] + 1}"
            for name, held in splits.items()
            if held[-1] - held[0] + 1 == len(held)
        },
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if plan.of_kind(VIDEO) else None,
        "features": {name: _feature(name, f, plan, options) for name, f in features.items()},
    }
