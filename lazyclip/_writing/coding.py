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
from lazyclip._writing.pixels import is_never_blended
from lazyclip.errors import UsageError

# A dataset is encoded once and sampled many times, so
# lossy video gets a slower search than a recording does.
CRF, KEYFRAME_INTERVAL, PRESET = 20, 4, "medium"
# Halving the colour's resolution makes sampling faster. In smaller frames it costs up to 3 dB.
_FEWEST_PIXELS_TO_SUBSAMPLE = 480 * 640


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

    def crf_of(self, camera: str) -> int | None:
        """Labels, and depth that a source keeps in 8 bits, are video that stays exact."""
        return None if is_never_blended(camera) else self.crf

    def setup(self, camera: str, feature: Feature) -> EncoderSetup:
        picture = Picture(feature.shape[0], feature.shape[1], feature.shape[2])
        crf, interval = self.crf_of(camera), self.keyframe_interval
        small = picture.height * picture.width < _FEWEST_PIXELS_TO_SUBSAMPLE
        preset = None if crf is None else PRESET
        return EncoderSetup(
            "h264", crf, interval, picture, live=False, full_chroma=small, x264_preset=preset
        )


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
