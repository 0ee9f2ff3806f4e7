"""Which of a dataset's cameras hold depth, and on what scale."""

from __future__ import annotations

import io
import warnings
from typing import Any

import av
import numpy as np

from lazyclip._codec.demux import open_container
from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._runtime.process import no_fork
from lazyclip._sources import catalog
from lazyclip._sources.depth import Scale, not_codes
from lazyclip.errors import LazyClipWarning


def details(feature: dict[str, Any]) -> dict[str, Any]:
    return (feature.get("video_info") or {}) | (feature.get("info") or {})


def is_depth(feature: dict[str, Any]) -> bool:
    info = details(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def image_unit(feature: dict[str, Any]) -> str:
    return (details(feature).get("depth_unit") or "unstated") if is_depth(feature) else "not depth"


def unit_of_statistics(feature: dict[str, Any], camera: str, stats: Any, table: str) -> str:
    """The unit that depth was recorded in, "m" or "mm". `table` is one of the data files."""
    info = details(feature)
    if info.get("depth_unit"):
        return info["depth_unit"]
    if feature["dtype"] == "video":
        # Its codes reach only `depth_max` metres, and the two units are a thousand apart.
        has_scale, mean = "video.depth_max" in info, float(stats["mean"].max())
        return "mm" if has_scale and mean > 3 * float(info["video.depth_max"]) else "m"
    from PIL import Image

    with files.open_parquet(open_source(table)) as parquet:
        (cell,) = next(parquet.iter_batches(1, columns=[camera]))[0].to_pylist()
        image = Image.open(io.BytesIO(cell["bytes"] if isinstance(cell, dict) else cell))
    return "m" if image.mode == "F" else "mm"


def scale_of(root: str, camera: str, feature: dict[str, Any], sample: str) -> Scale | None:
    """None for an ordinary camera. `sample` is the path of one of its videos."""
    with files.expecting(f"{root}/meta/info.json ({camera})"):
        if not is_depth(feature):
            return None
        info = details(feature)
        scale = Scale(
            bool(info.get("video.use_log", True)),
            float(info.get("video.depth_min", 0.01)),
            float(info.get("video.depth_max", 10)),
            float(info.get("video.shift", 3.5)),
        )
        positive = not scale.logarithmic or scale.nearest + scale.shift > 0
        if not (np.isfinite(scale).all() and scale.nearest < scale.farthest and positive):
            raise ValueError(f"depths can't follow {scale}")
    pixel_format = _pixel_format(sample)
    if pixel_format.startswith("gray12"):
        return scale
    if "video.depth_max" in info:
        raise not_codes(sample, pixel_format)
    warnings.warn(
        f"{camera} is marked as depth, but {sample} holds {pixel_format} and the dataset gives no "
        "scale. Its frames come as they are stored, not in metres.",
        LazyClipWarning,
        stacklevel=2,
    )
    return None


def _pixel_format(path: str) -> str:
    try:
        with no_fork(), open_container(open_source(path)) as container:
            found = container.streams.video[0].codec_context.pix_fmt
    except (av.FFmpegError, AttributeError, IndexError):
        found = None
    return found or catalog.describe(path)[1].index.codec.pixel_format
