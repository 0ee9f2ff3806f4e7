"""The one set-up of encoders, and an encoder that returns each frame's packet at once."""

from __future__ import annotations

import numbers
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, Picture
from lazyclip._codec.shortage import raise_if_short
from lazyclip._runtime.arguments import whole_number
from lazyclip.errors import BackendError, UsageError

_HIGHEST_CRF = {"h264": 51, "vp9": 63, "ffv1": None, "delta": None}
_LIMITED_RANGE, _FULL_RANGE, _BT601 = 1, 2, 6
# Encoders spend more bits on frames that show for longer. Players go by the container's rate.
LOSSY_FPS = 30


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


def _choose(
    codec: str, crf: int | None, interval: int, picture: Picture, live: bool, full_chroma: bool
) -> tuple[str, str, dict[str, str]]:
    """FFmpeg's encoder, pixel format and options."""
    gray, lossless = picture.channels == 1, crf is None
    if codec == "hevc":  # For depth in 12 bits, as LeRobot stores it.
        params = f"lossless=1:keyint={interval}:bframes=0:open-gop=0:scenecut=0:log-level=none"
        return "libx265", "gray12le", {"x265-params": params, "forced-idr": "1"}
    if picture.dtype == "uint16" or codec == "ffv1":
        # Depth is never lossy: a blend of two surfaces is a point on neither.
        pixels = "gray16le" if picture.dtype == "uint16" else "gray" if gray else "bgr0"
        return "ffv1", pixels, {"g": "1", "level": "1" if live else "3"}
    subsampled = "yuv444p" if full_chroma or picture.height % 2 or picture.width % 2 else "yuv420p"
    options = {"g": str(interval)} | ({} if lossless else {"crf": str(crf)})
    if codec == "vp9":
        options |= {"lag-in-frames": "0", "b": "0", "lossless": str(int(lossless))}
        options |= {"deadline": "realtime", "cpu-used": "7"} if live else {"cpu-used": "5"}
        return "libvpx-vp9", "gbrp" if lossless and not gray else subsampled, options
    options |= {"preset": "veryfast", "sc_threshold": "0", "bf": "0", "forced-idr": "1"}
    # "fastdecode" would cost a lossless recording up to half as much space again.
    options["tune"] = "zerolatency" + ",fastdecode" * (not lossless) if live else "fastdecode"
    if lossless:
        # The faster search costs gray frames no space.
        options |= {"qp": "0", "preset": "superfast" if gray else "veryfast"}
    if lossless and not gray:
        return "libx264rgb", "rgb24", options
    return "libx264", "gray" if gray else subsampled, options


class EncoderSetup:
    """How one stream is encoded. No `crf` means lossless. A `live` encoder holds no frame back."""

    def __init__(
        self,
        codec: str,
        crf: int | None,
        keyframe_interval: int,
        picture: Picture,
        *,
        live: bool,
        full_chroma: bool = False,
        x264_preset: str | None = None,
    ) -> None:
        chosen = _choose(codec, crf, keyframe_interval, picture, live, full_chroma)
        self.encoder, self.pixel_format, self._options = chosen
        if x264_preset:
            self._options["preset"] = x264_preset
        self.decoded_format = "gbrp" if self.pixel_format == "rgb24" else self.pixel_format
        self._picture, self._live, self._reformatter = picture, live, VideoReformatter()

    def apply(self, context: Any) -> None:
        """Configure a codec context of `encoder`, a muxer's or a bare one, before it opens."""
        context.height, context.width = self._picture.height, self._picture.width
        context.pix_fmt, context.options = self.pixel_format, dict(self._options)
        converted = self._picture.channels == 3 and self.pixel_format.startswith("yuv")
        context.color_range = _LIMITED_RANGE if converted else _FULL_RANGE
        if converted and not self._live:
            context.colorspace = _BT601  # Or players would guess the matrix from the size.

    def frame(self, planes: np.ndarray) -> av.VideoFrame:
        """A `[C, H, W]` frame as the encoder takes it."""
        if len(planes) == 3:
            packed = planes.transpose(1, 2, 0)
            if not packed.flags.c_contiguous:
                packed = np.stack(tuple(planes), axis=-1)  # Far faster than NumPy's own copy.
            frame = av.VideoFrame.from_ndarray(packed, format="rgb24")
            if self.pixel_format == "rgb24":
                return frame
            return compat.reformat(self._reformatter, frame, self.pixel_format)
        # Gray goes into the first plane as it is, beside neutral chroma if the codec needs any.
        frame = av.VideoFrame(self._picture.width, self._picture.height, self.pixel_format)
        luma, *chroma = frame.planes
        strides = (luma.line_size, planes.itemsize)
        np.ndarray(planes.shape[1:], planes.dtype, luma, 0, strides)[...] = planes[0]  # type: ignore[arg-type]
        for plane in chroma:
            plane.update(b"\x80" * plane.buffer_size)
        return frame


def _nal_units(data: bytes) -> list[bytes]:
    return [unit.rstrip(b"\0") for unit in data.split(b"\0\0\1")[1:]]


def _avc_record(annex_b: bytes) -> bytes:
    """H.264's parameter sets, in the form that containers hold."""
    units = {unit[0] & 0x1F: struct.pack(">H", len(unit)) + unit for unit in _nal_units(annex_b)}
    sequence, picture = units[7], units[8]
    return b"\1" + sequence[3:6] + b"\xff\xe1" + sequence + b"\1" + picture


class Encoder:
    """Starts with a keyframe. Held by one thread at a time."""

    def __init__(self, coding: Coding, picture: Picture, packed: bool = False) -> None:
        self._picture, self._packed = picture, packed
        setup = EncoderSetup(coding.codec, coding.crf, coding.keyframe_interval, picture, live=True)
        self._setup, self._count = setup, 0
        try:
            context: Any = av.CodecContext.create(setup.encoder, "w")
            setup.apply(context)
            rate = coding.fps if coding.crf is None else LOSSY_FPS
            context.framerate = Fraction(rate).limit_denominator(1001)
            context.time_base = 1 / context.framerate
            context.thread_count = 1
            context.flags |= av.codec.context.Flags.global_header
            context.open()
        except (av.FFmpegError, ValueError) as error:
            raise_if_short(error, picture.width, picture.height)
            raise BackendError(
                f"{setup.encoder} can't encode {picture.height}x{picture.width} frames here: "
                f'{error}. Try codec="ffv1".'
            ) from error
        self._context = context
        name, extradata = context.codec.canonical_name, context.extradata or b""
        self.codec = Codec(
            name,
            picture.width,
            picture.height,
            setup.decoded_format,
            _avc_record(extradata) if name == "h264" else extradata,
            color_range=context.color_range,
        )

    def encode(self, samples: bytes | memoryview) -> tuple[bytes, bool]:
        """The packet of a frame, and whether it is a keyframe. If `packed`, it is `[H, W, C]`."""
        height, width, _, dtype, *_ = self._picture
        planes = np.frombuffer(samples, dtype)
        if self._packed:
            planes = planes.reshape(height, width, -1).transpose(2, 0, 1)
        else:
            planes = planes.reshape(-1, height, width)
        frame = self._setup.frame(planes)
        frame.pts = self._count
        self._count += 1
        packets = self._context.encode(frame)
        if len(packets) != 1:
            raise BackendError(
                f"This build of {self._setup.encoder} holds frames back, so they could not be "
                'sampled at once. Install PyAV\'s own wheel, or use codec="ffv1".'
            )
        data = bytes(packets[0])
        if self.codec.name == "h264":
            data = b"".join(struct.pack(">I", len(unit)) + unit for unit in _nal_units(data))
        return data, packets[0].is_keyframe
