"""Binds `loop.c` to the FFmpeg that PyAV loaded, and proves that it gives PyAV's pixels.

Two proofs stand in for FFmpeg's headers. At start-up, a small H.264 picture must decode as it
does in PyAV, whole and damaged. Then each new kind of frame must convert as it does in PyAV, on
noise, since that depends on which routines FFmpeg and torch have for this processor.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import av
import numpy as np

from lazyclip._codec import delta, geometry, pyav
from lazyclip._codec.base import Codec, CodecError, Picture, UnknownColours
from lazyclip._codec.colour import PLANAR_BLOCK, noise_frame
from lazyclip._decode.plan import DecodePlan, Table, table
from lazyclip._frames import heap, packets
from lazyclip._index.index import KEY
from lazyclip._runtime.process import per_process
from lazyclip._sources.frame_source import Video

# In the order of `av` in loop.c, by the module of PyAV whose handle reaches them.
_FUNCTIONS = {
    "av.codec.context": "avcodec_find_decoder_by_name avcodec_alloc_context3 "
    "avcodec_parameters_alloc av_packet_alloc av_frame_alloc avcodec_free_context "
    "avcodec_parameters_free av_packet_free av_frame_free avcodec_parameters_from_context "
    "avcodec_parameters_to_context av_set_options_string avcodec_open2 avcodec_send_packet "
    "avcodec_receive_frame avcodec_flush_buffers av_get_pix_fmt crc32",
    "av.video.reformatter": "sws_getContext sws_getCoefficients sws_setColorspaceDetails "
    "sws_scale sws_freeContext",
}
# Of AVFrame's flags, color_range, colorspace and decode_error_flags, by libavutil's version.
_OFFSETS = {59: (292, 296, 308, 344), 60: (276, 280, 292, 320), 61: (276, 280, 292, 320)}
_REFUSED, _FIRST_PLANE, _GBR, _TO_GBR, _TO_RGB = range(5)
_KEY_FRAME, _FULL_RANGE = 2, 2

# Four squares, as two slices: with one alone, the picture must be concealed. Its colour tags all
# differ, so that a wrong offset can't give a right value.
_SETS = bytes.fromhex("000000016742c00ada25a6a120e088000003000800000301e07891350000000168ce013720")
_TOP = bytes.fromhex("0000016588843a118a000c70638001888c500638000800470003b8")
_BOTTOM = bytes.fromhex("0000016562210e8471c0008c70002b118a00020171c0008470002980")

Size = tuple[int, int]
Kind = tuple[int, int, int, int, int]  # A frame's format, width, height, colorspace, color_range.

_refused = per_process(set[tuple[Codec, Picture, Size]], inherited=True)


def _library(module: str) -> ctypes.CDLL:
    return ctypes.CDLL(importlib.import_module(module).__file__)


@functools.cache
def _loop() -> Any:
    return importlib.import_module("lazyclip._decode._loop")


@functools.cache
def obstacle() -> str:
    """Why the native loop can't run in this process, or nothing."""
    major = av.library_versions["libavutil"][0]
    if major not in _OFFSETS:
        return f"it does not know PyAV's version of FFmpeg (libavutil {major})"
    try:
        addresses = [
            ctypes.cast(library[name], ctypes.c_void_p).value
            for library, names in ((_library(module), n) for module, n in _FUNCTIONS.items())
            for name in names.split()
        ]
        _loop().bind(struct.pack(f"{len(addresses)}P4q", *addresses, *_OFFSETS[major]))
    except ImportError:
        return "it was not built: install a C compiler, and then lazyclip again"
    except (OSError, AttributeError, ValueError) as error:
        return f"it can't be bound to PyAV's FFmpeg ({error})"
    return "" if _layout_holds() else "PyAV's FFmpeg does not lay out its frames as expected"


@functools.cache
def _zstd() -> bytes:
    """zstd's functions, as `Zstd` in loop.c. Nothing if this build of zstandard hides them."""
    names = "ZSTD_createDCtx", "ZSTD_freeDCtx", "ZSTD_decompressDCtx"
    # A zstd that the whole process sees, as OSMesa's is, comes first. It would take over some of
    # the calls inside zstandard's copy, and two versions on one context corrupt the heap.
    for module in None, "zstandard.backend_c", "zstandard._cffi":
        spec = importlib.util.find_spec(module) if module else None  # An import would need cffi.
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(spec.origin if spec else None)
            return struct.pack(
                "3P", *(ctypes.cast(library[n], ctypes.c_void_p).value for n in names)
            )
    return b""


def lz4_decompressor() -> bytes:
    return heap.lz4_functions()[struct.calcsize("P") :]


def takes(video: Video, size: Size) -> bool:
    index = video.index
    if index.codec.name == delta.NAME:
        functions = lz4_decompressor() if index.codec.extradata == delta.FORMAT_3 else _zstd()
        return size == index.picture[:2] and not obstacle() and bool(functions)
    plain = not index.preambles and video.values is None
    return plain and not obstacle() and (index.codec, index.picture, size) not in _refused()


def _filter(old: int, new: int, multiple: int) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Torch's antialiased bilinear weights along one axis, in its fixed point."""
    scale = old / new
    support = max(scale, 1.0)
    taps = min(math.ceil((math.ceil(2 * support) + 1) / multiple) * multiple, old)
    centres = scale * (np.arange(new)[:, None] + 0.5)
    starts = np.clip((centres - support + 0.5).astype(np.int64), 0, old - taps)
    weights = (1 - abs((starts + np.arange(taps) - centres + 0.5) * (1 / support))).clip(0)
    weights /= weights.cumsum(1)[:, -1:]
    shift = next((s for s in range(22) if int(0.5 + weights.max() * (2 << s)) >= 1 << 15), 22)
    return starts.ravel(), (0.5 + weights * (1 << shift)).astype(np.int16), taps, shift


def _open(codec: Codec, picture: Picture) -> Any:
    if codec.name == delta.NAME:
        tables = packets.tables(picture.dtype).tobytes()
        functions = lz4_decompressor() if codec.extradata == delta.FORMAT_3 else _zstd()
        return _loop().open_delta(functions, tables, codec.pixel_format == delta.PACKED)
    options = pyav.safety_options(codec) | {
        "threads": 1,
        "video_size": f"{codec.width}x{codec.height}",
        "pixel_format": codec.pixel_format or "none",
        "codec_tag": int.from_bytes(codec.tag.encode(), "little", signed=True),
        "bits_per_coded_sample": codec.bits_per_sample,
        "color_range": codec.color_range,
        "colorspace": codec.color_space,
        "has_b_frames": codec.reorder_depth,
    }
    text = ",".join(f"{name}={value}" for name, value in options.items())
    return _loop().open_decoder(pyav.decoder_name(codec), text, codec.extradata)


class NativeDecoder:
    """Writes frames of one coding, picture and size. Held by one thread at a time."""

    def __init__(self, codec: Codec, picture: Picture, size: Size) -> None:
        self._handle = _open(codec, picture)
        height, width, channels, dtype, turns, mirrored = picture
        self._shape = (
            (channels, np.dtype(dtype).itemsize, turns % 4, mirrored, height, width, *size),
            _filter(height, size[0], 1),
            _filter(width, size[1], 8),
        )
        self.choose_route: Callable[[Kind, int], tuple[int, bool]] = functools.partial(
            _choose_route, codec, picture, size
        )

    def decode(
        self,
        plan: DecodePlan,
        reads: Table,
        taken: np.ndarray,
        done: np.ndarray,
        paths: np.ndarray,
        data: memoryview | None,
        batches: Sequence[np.ndarray],
        packed: Sequence[bool] = (),
    ) -> int:
        """Take `reads` for about 0.1 s at most, and mark their outputs `done`.

        Threads share the reads by counting in `taken`. A read's bytes are `data`, or else come
        from its video's place in `paths`. Returns the count of runs, which is 0 when none is left.
        `packed` says which batches have their channels last.
        """
        tables = (reads, taken, plan.runs, plan.packets, plan.outputs, done, paths, paths.itemsize)
        runs = -1
        if self._handle is not None:
            start = (self._handle, self.choose_route, *self._shape)
            runs = _loop().decode(*start, *tables, data, tuple(batches), bytes(packed))
        if runs < 0:
            raise CodecError("the native loop gave up")
        return runs

    def gather(
        self,
        segments: list[tuple[bytes, np.ndarray]],
        wanted: np.ndarray,
        batches: Sequence[np.ndarray],
        packed: Sequence[bool],
    ) -> bool:
        """Read delta frames of format 3 straight from their files, and say whether all were whole.

        Each segment is a path and its index's entries. A row of `wanted` is a segment, an entry,
        a batch and a row.
        """
        channels, item, _, _, height, width, *_ = self._shape[0]
        shape, outputs = (channels, item, height, width), (tuple(batches), bytes(packed))
        return bool(
            self._handle and _loop().gather(self._handle, shape, segments, wanted, *outputs)
        )


def _agrees(decoder: NativeDecoder, packet: bytes, expected: np.ndarray) -> bool:
    """Whether the native loop decodes a keyframe to `expected`."""
    plan = DecodePlan(
        table(video=[0], offset=0, length=len(packet), first_run=0, stop_run=1),
        table(first_packet=[0], stop_packet=1, first_output=0, stop_output=1),
        table(number=[0], offset=0, size=len(packet), crc=zlib.crc32(packet), rank=7, flags=KEY),
        table(rank=[7], batch=0, row=0),
    )
    taken, done, row = np.zeros(1, np.int64), np.zeros(1, bool), np.zeros_like(expected, order="C")
    try:
        decoder.decode(plan, plan.reads, taken, done, np.array([b""]), memoryview(packet), [row])
    except CodecError:
        return False
    return row.tobytes() == expected.tobytes()


def _by_pyav(codec: Codec, picture: Picture, size: Size, packet: bytes) -> tuple[Any, np.ndarray]:
    """The frame that PyAV decodes from a keyframe, and its row."""
    decoder = pyav.PyAVDecoder(codec)
    padded = memoryview(packet + bytes(64))[: len(packet)]
    (frame,) = decoder.feed((padded, 7, KEY, None)) + decoder.feed(None)
    return frame, geometry.fitted(decoder.planes(frame, picture, True), picture, size)


def _layout_holds() -> bool:
    codec, picture = Codec("h264", 32, 32, "", _SETS), Picture(32, 32, channels=1)
    seen = []

    def note(kind: Kind, flags: int) -> tuple[int, bool]:
        seen.append((kind, flags))
        return _FIRST_PLANE, False

    for packet in (_TOP + _BOTTOM, _TOP):
        frame, expected = _by_pyav(codec, picture, (32, 32), packet)
        decoder = NativeDecoder(codec, picture, (32, 32))
        decoder.choose_route = note
        if _agrees(decoder, packet, expected) == frame.is_corrupt:
            return False
    return seen == [((int(frame.format), 32, 32, frame.colorspace, frame.color_range), _KEY_FRAME)]


def _choose_route(
    codec: Codec, picture: Picture, size: Size, kind: Kind, flags: int
) -> tuple[int, bool]:
    route = _proven_route(picture, size, kind)
    if route[0] == _REFUSED:
        _refused().add((codec, picture, size))
    return route


@functools.lru_cache(maxsize=1024)
def _proven_route(picture: Picture, size: Size, kind: Kind) -> tuple[int, bool]:
    """The quickest route that gives PyAV's pixels, and whether the frame has the full range."""
    number, width, height, matrix, color_range = kind
    name_of = _library("av.codec.context").av_get_pix_fmt_name
    name_of.restype = ctypes.c_char_p
    name = name_of(number).decode()
    full_range = color_range == _FULL_RANGE or name.startswith("yuvj")
    codec = Codec("rawvideo", width, height, name, color_range=color_range, color_space=matrix)
    noise = b"".join(noise_frame(width, height, name).planes)  # type: ignore[arg-type]
    try:
        _, expected = _by_pyav(codec, picture, size, noise)
    except (CodecError, UnknownColours):
        return _REFUSED, False
    if picture.channels == 1:
        routes = [_FIRST_PLANE]
    elif name == "gbrp":
        routes = [_GBR]
    elif width % PLANAR_BLOCK:
        routes = [_TO_RGB]
    else:
        routes = [_TO_GBR, _TO_RGB]
    for route in routes:
        decoder = NativeDecoder(codec, picture, size)
        decoder.choose_route = lambda *_, route=route: (route, full_range)  # type: ignore[misc]
        if _agrees(decoder, noise, expected):
            return route, full_range
    return _REFUSED, False
