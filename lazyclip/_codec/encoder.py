"""Encoders that return each frame's packet at once, so that nothing waits in memory."""

from __future__ import annotations

import numbers
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, Picture
from lazyclip._runtime.arguments import whole_number
from lazyclip.errors import BackendError, UsageError

_HIGHEST_CRF = {"h264": 51, "vp9": 63, "ffv1": None}
_LIMITED_RANGE, _FULL_RANGE = 1, 2
# Encoders spend more bits on frames that show for longer. Players go by the container's rate.
_LOSSY_FPS = 30


@dataclass(frozen=True)
class Coding:
    """What the user chose."""

    codec: str
    crf: int | None
    keyframe_interval: int
    fps: float

    def __post_init__(self) -> None:
        plain = vars(self)  # NumPy's numbers become Python's, for `Fraction` and for pickles.
        if self.codec not in _HIGHEST_CRF:
            raise UsageError(f"Unknown codec {self.codec!r}. Choose from {list(_HIGHEST_CRF)}.")
        if self.crf is not None:
            highest = _HIGHEST_CRF[self.codec]
            if highest is None:
                raise UsageError(f'{self.codec} is always lossless. Drop crf, or use codec="h264".')
            plain["crf"] = whole_number("crf", self.crf, 1, highest)
        plain["keyframe_interval"] = whole_number(
            "keyframe_interval", self.keyframe_interval, 1, 2**31 - 1
        )
        if not isinstance(self.fps, numbers.Real) or not 0.001 <= self.fps <= 1000:
            raise UsageError(f"fps must lie between 0.001 and 1000, got {self.fps!r}.")
        plain["fps"] = float(self.fps)


class _Setup(NamedTuple):
    codec: str
    encoder: str
    pixel_format: str
    options: dict[str, str]


def _setup(coding: Coding, picture: Picture) -> _Setup:
    gray, lossless = picture.channels == 1, coding.crf is None
    if picture.dtype == "uint16" or coding.codec == "ffv1":
        # Depth is never lossy: a blend of two surfaces is a point on neither.
        pixels = "gray16le" if picture.dtype == "uint16" else "gray" if gray else "bgr0"
        return _Setup("ffv1", "ffv1", pixels, {"g": "1", "level": "1"})
    subsampled = "yuv444p" if picture.height % 2 or picture.width % 2 else "yuv420p"
    options = {"g": str(coding.keyframe_interval)}
    if coding.codec == "vp9":
        options |= {"deadline": "realtime", "cpu-used": "7", "lag-in-frames": "0", "b": "0"}
        options |= {"lossless": "1"} if lossless else {"crf": str(coding.crf)}
        return _Setup("vp9", "libvpx-vp9", "gbrp" if lossless and not gray else subsampled, options)
    options |= {"preset": "veryfast", "tune": "zerolatency", "sc_threshold": "0"}
    if lossless:
        # The faster search costs gray frames no space. "fastdecode" would cost up to half.
        options |= {"qp": "0", "preset": "superfast" if gray else "veryfast"}
    else:
        options |= {"crf": str(coding.crf), "tune": "zerolatency,fastdecode"}
    if lossless and not gray:
        return _Setup("h264", "libx264rgb", "rgb24", options)
    return _Setup("h264", "libx264", "gray" if gray else subsampled, options)


def _nal_units(data: bytes) -> list[bytes]:
    return [unit.rstrip(b"\0") for unit in data.split(b"\0\0\1")[1:]]


def _avc_record(annex_b: bytes) -> bytes:
    """H.264's parameter sets, in the form that containers hold."""
    units = {unit[0] & 0x1F: struct.pack(">H", len(unit)) + unit for unit in _nal_units(annex_b)}
    sequence, picture = units[7], units[8]
    return b"\1" + sequence[3:6] + b"\xff\xe1" + sequence + b"\1" + picture


class Encoder:
    """Starts with a keyframe. Held by one thread at a time."""

    def __init__(self, coding: Coding, picture: Picture) -> None:
        self._setup = setup = _setup(coding, picture)
        self._picture, self._count = picture, 0
        self._reformatter = VideoReformatter()
        converted = picture.channels == 3 and setup.pixel_format.startswith("yuv")
        color_range = _LIMITED_RANGE if converted else _FULL_RANGE
        try:
            context = cast(av.VideoCodecContext, av.CodecContext.create(setup.encoder, "w"))
            context.height, context.width = picture.height, picture.width
            context.pix_fmt, context.color_range = setup.pixel_format, color_range
            rate = coding.fps if coding.crf is None else _LOSSY_FPS
            context.framerate = Fraction(rate).limit_denominator(1001)
            context.time_base = 1 / context.framerate
            context.thread_count = 1
            context.flags |= av.codec.context.Flags.global_header
            context.options = dict(setup.options)
            context.open()
        except (av.FFmpegError, ValueError) as error:
            raise BackendError(
                f"{setup.encoder} can't encode {picture.height}x{picture.width} frames here: "
                f'{error}. Try codec="ffv1".'
            ) from error
        self._context = context
        extradata = context.extradata or b""
        self.codec = Codec(
            setup.codec,
            picture.width,
            picture.height,
            "gbrp" if setup.pixel_format == "rgb24" else setup.pixel_format,
            _avc_record(extradata) if setup.codec == "h264" else extradata,
            color_range=color_range,
        )

    def _frame(self, planes: np.ndarray) -> av.VideoFrame:
        target = self._setup.pixel_format
        if len(planes) == 3:
            packed = planes.transpose(1, 2, 0)
            if not packed.flags.c_contiguous:
                packed = np.stack(tuple(planes), axis=-1)  # Far faster than NumPy's own copy.
            frame = av.VideoFrame.from_ndarray(packed, format="rgb24")
            if target == "rgb24":
                return frame
            return compat.reformat(self._reformatter, frame, target)
        # Gray goes into the first plane as it is, beside neutral chroma if the codec needs any.
        frame = av.VideoFrame(self._picture.width, self._picture.height, target)
        luma, *chroma = frame.planes
        strides = (luma.line_size, planes.itemsize)
        np.ndarray(planes.shape[1:], planes.dtype, luma, 0, strides)[...] = planes[0]  # type: ignore[arg-type]
        for plane in chroma:
            plane.update(b"\x80" * plane.buffer_size)
        return frame

    def encode(self, planes: np.ndarray) -> tuple[bytes, bool]:
        """The packet of a `[C, H, W]` frame, and whether it is a keyframe."""
        frame = self._frame(planes)
        frame.pts = self._count
        self._count += 1
        packets = self._context.encode(frame)
        if len(packets) != 1:
            raise BackendError(
                f"This build of {self._setup.encoder} holds frames back, so they could not be "
                'sampled at once. Install PyAV\'s own wheel, or use codec="ffv1".'
            )
        data = bytes(packets[0])
        if self._setup.codec == "h264":
            data = b"".join(struct.pack(">I", len(unit)) + unit for unit in _nal_units(data))
        return data, packets[0].is_keyframe
