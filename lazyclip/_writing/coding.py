"""How a dataset's cameras are stored: the settings of video, and depth as images."""

from __future__ import annotations

import io
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from lazyclip._codec.base import Picture
from lazyclip._codec.encoder import EncoderSetup
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip._writing.columns import Feature
from lazyclip._writing.kinds import LABELS
from lazyclip.errors import UsageError

# A dataset is encoded once and sampled many times, so
# lossy video gets a slower search than a recording does.
CRF, KEYFRAME_INTERVAL, PRESET = 20, 4, "medium"
# Halving the colour's resolution makes sampling faster. In smaller frames it costs up to 3 dB.
_FEWEST_PIXELS_TO_SUBSAMPLE = 480 * 640


# In a camera's info, where it outlasts LeRobot's tools: its kind, if its name suggests another.
KIND = "lazyclip.kind"


class EncodingOptions(NamedTuple):
    rate: Fraction
    crf: int | None  # None is lossless.
    keyframe_interval: int
    size: tuple[int, int] | None

    @classmethod
    def checked(
        cls, fps: Any, lossless: bool, crf: int | None, keyframe_interval: int, size: Any
    ) -> EncodingOptions:
        if isinstance(fps, bool | str) or not 0.01 <= (fps or 0) <= 1000:
            raise UsageError(f"fps must lie between 0.01 and 1000, got {fps!r}.")
        if lossless and crf is not None:
            raise UsageError("crf sets the quality of lossy video. Drop it, or drop lossless.")
        if size is not None:
            if np.shape(size) != (2,):
                raise UsageError(f"size must be (height, width), got {size!r}.")
            size = (whole_number("size", size[0]), whole_number("size", size[1]))
            MAX_FRAME_PIXELS.check(size[0] * size[1], f"size={size}")
        return cls(
            Fraction(float(fps)).limit_denominator(1001),
            None if lossless else whole_number("crf", CRF if crf is None else crf, 1, 40),
            whole_number("keyframe_interval", keyframe_interval, 1, 2**31 - 1),
            size,
        )

    def crf_of(self, feature: Feature) -> int | None:
        return None if feature.detail == LABELS else self.crf

    def setup(self, feature: Feature) -> EncoderSetup:
        picture = Picture(feature.shape[0], feature.shape[1], feature.shape[2])
        crf, interval = self.crf_of(feature), self.keyframe_interval
        small = picture.height * picture.width < _FEWEST_PIXELS_TO_SUBSAMPLE
        preset = None if crf is None else PRESET
        return EncoderSetup(
            "h264", crf, interval, picture, live=False, full_chroma=small, x264_preset=preset
        )


def h264_info(pixel_format: str, keyframe_interval: int, crf: int | None) -> dict[str, Any]:
    """What info.json says of a camera's encoder. LeRobot's tools set their own up by it."""
    return {
        "video.codec": "h264",
        # They refuse RGB and gray, even to copy packets. Decoders go by the stream, not by this.
        "video.pix_fmt": pixel_format if pixel_format in ("yuv420p", "yuvj420p") else "yuv444p",
        "video.g": keyframe_interval,
        "video.crf": crf or 0,
        "video.extra_options": {"bf": 0},  # Or what they encode could not be joined to ours.
    }


def encode_depth(frame: np.ndarray) -> bytes:
    """An `[H, W, 1]` frame as a 16-bit PNG, or a TIFF of floats."""
    from PIL import Image

    image, file = Image.fromarray(np.ascontiguousarray(frame[..., 0])), io.BytesIO()
    if frame.dtype == np.uint16:
        image.save(file, "PNG", compress_level=3)
    else:
        image.save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def decode_depth(data: bytes) -> np.ndarray:
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(data)))[..., None]
