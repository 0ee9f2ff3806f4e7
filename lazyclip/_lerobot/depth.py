"""Which of a dataset's cameras hold depth, and on what scale."""

from __future__ import annotations

import warnings
from typing import Any

import av
import numpy as np

from lazyclip._codec.demux import open_container
from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._lerobot.metadata import LeRobotMetadata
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


def scale_of(metadata: LeRobotMetadata, camera: str, sample: str) -> Scale | None:
    """None for an ordinary camera. `sample` is the path of one of its videos."""
    with files.expecting(f"{metadata.root}/meta/info.json ({camera})"):
        if not is_depth(metadata.features[camera]):
            return None
        info = details(metadata.features[camera])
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
