"""Depth videos, whose 12-bit codes stand for metres.

`Address.extra` is a stored format. Version 1, little-endian:

    version | frames in the file | whether the scale is logarithmic | nearest | farthest | shift
"""

from __future__ import annotations

import struct
import warnings
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from lazyclip.datasets import files
from lazyclip.datasets.metadata import LeRobotMetadata
from lazyclip.errors import InvalidVideoError, LazyClipWarning, UsageError
from lazyclip.video import catalog
from lazyclip.video.address import DEPTH_FILE, FILE, Address
from lazyclip.video.demux import open_container
from lazyclip.video.footage import Video
from lazyclip.video.source import open_source
from lazyclip.video.threads import no_fork

_EXTRA = struct.Struct("<BI?ddd")
_VERSION = 1
_TOP_CODE = 4095


class Scale(NamedTuple):
    logarithmic: bool
    nearest: float
    farthest: float
    shift: float

    def metres(self) -> NDArray[np.float32]:
        """The depth of each code."""
        if self.logarithmic:
            low, high = self.nearest + self.shift, self.farthest + self.shift
            depth = np.geomspace(low, high, _TOP_CODE + 1) - self.shift
        else:
            depth = np.linspace(self.nearest, self.farthest, _TOP_CODE + 1)
        return depth.clip(self.nearest, self.farthest).astype(np.float32)


def details(feature: dict[str, Any]) -> dict[str, Any]:
    return (feature.get("video_info") or {}) | (feature.get("info") or {})


def is_depth(feature: dict[str, Any]) -> bool:
    info = details(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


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
        raise _not_codes(sample, pixel_format)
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


def _not_codes(path: str, pixel_format: str) -> InvalidVideoError:
    return InvalidVideoError(
        f"{path} should hold depth as gray12le, but holds {pixel_format}, so its metres are "
        "unknown. Restore the original video, or leave the camera out with cameras=."
    )


def address_of(file: Address, frames: int, scale: Scale) -> Address:
    return file._replace(kind=DEPTH_FILE, extra=_EXTRA.pack(_VERSION, frames, *scale))


def _open(address: Address) -> Video:
    if address.extra[0] != _VERSION:
        raise UsageError(
            f"The reference to {address.path} comes from a newer lazyclip. Upgrade lazyclip."
        )
    _, frames, *scale = _EXTRA.unpack(address.extra)
    codes = catalog.open_file(address._replace(kind=FILE, extra=frames.to_bytes(4, "little")))
    if not codes.index.codec.pixel_format.startswith("gray12"):
        raise _not_codes(codes.name, codes.index.codec.pixel_format)
    return Video(codes.source, codes.index, Scale(*scale).metres())


catalog.register_kind(DEPTH_FILE, _open)
