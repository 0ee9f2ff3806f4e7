"""Calls into the FFmpeg libraries that PyAV has loaded, with or without giving up the GIL."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Any

import av
import av.video.reformatter

Pointers, Strides = c_void_p * 4, c_int * 4

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "av_frame_alloc": (c_void_p, []),
    "av_frame_free": (None, [c_void_p]),
    "av_get_pix_fmt": (c_int, [c_char_p]),
    "av_get_pix_fmt_name": (c_char_p, [c_int]),
    "av_image_copy": (None, [c_void_p] * 4 + [c_int] * 3),
    "av_opt_set": (c_int, [c_void_p, c_char_p, c_char_p, c_int]),
    "av_packet_alloc": (c_void_p, []),
    "av_packet_free": (None, [c_void_p]),
    "av_strerror": (c_int, [c_int, c_char_p, ctypes.c_size_t]),
    "avcodec_alloc_context3": (c_void_p, [c_void_p]),
    "avcodec_find_decoder_by_name": (c_void_p, [c_char_p]),
    "avcodec_flush_buffers": (None, [c_void_p]),
    "avcodec_free_context": (None, [c_void_p]),
    "avcodec_open2": (c_int, [c_void_p] * 3),
    "avcodec_parameters_alloc": (c_void_p, []),
    "avcodec_parameters_free": (None, [c_void_p]),
    "avcodec_parameters_from_context": (c_int, [c_void_p] * 2),
    "avcodec_parameters_to_context": (c_int, [c_void_p] * 2),
    "avcodec_receive_frame": (c_int, [c_void_p] * 2),
    "avcodec_send_packet": (c_int, [c_void_p] * 2),
    "sws_freeContext": (None, [c_void_p]),
    "sws_getCoefficients": (c_void_p, [c_int]),
    "sws_getContext": (c_void_p, [c_int] * 7 + [c_void_p] * 3),
    "sws_scale": (c_int, [c_void_p, c_void_p, c_void_p, c_int, c_int, c_void_p, c_void_p]),
    "sws_setColorspaceDetails": (c_int, [c_void_p, c_void_p, c_int, c_void_p] + [c_int] * 4),
}


@functools.cache
def library(keep_gil: bool) -> Any:
    """Raises where a module's handle does not reach the libraries behind it, as on Windows."""
    handle = (ctypes.PyDLL if keep_gil else ctypes.CDLL)(av.video.reformatter.__file__)
    for name, signature in _SIGNATURES.items():
        function = getattr(handle, name)
        function.restype, function.argtypes = signature
    return handle


# FFmpeg keeps the layout of its structs within a major version. These are their leading fields,
# in libavutil 60 and libavcodec 62. FFmpeg always allocates them, since they may grow.
_MAJOR_VERSIONS = {"libavutil": 60, "libavcodec": 62}


@functools.cache
def structs_are_known() -> bool:
    try:
        library(True)
    except (OSError, AttributeError):
        return False
    return all(av.library_versions[name][0] == major for name, major in _MAJOR_VERSIONS.items())


class AVCodecParameters(ctypes.Structure):
    _fields_ = (
        ("codec_type", c_int),
        ("codec_id", c_int),
        ("codec_tag", c_int),
        ("extradata", c_char_p),
        ("extradata_size", c_int),
    )


class AVPacket(ctypes.Structure):
    _fields_ = (
        ("buf", c_void_p),
        ("pts", c_int64),
        ("dts", c_int64),
        ("data", c_char_p),
        ("size", c_int),
        ("stream_index", c_int),
        ("flags", c_int),
    )


class AVFrame(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p * 8),
        ("linesize", c_int * 8),
        ("extended_data", c_void_p),
        ("width", c_int),
        ("height", c_int),
        ("nb_samples", c_int),
        ("format", c_int),
        ("pict_type", c_int),
        ("sample_aspect_ratio", c_int * 2),
        ("pts", c_int64),
        ("pkt_dts", c_int64),
        ("time_base", c_int * 2),
        ("quality", c_int),
        ("opaque", c_void_p),
        ("repeat_pict", c_int),
        ("sample_rate", c_int),
        ("buf", c_void_p * 8),
        ("extended_buf", c_void_p),
        ("nb_extended_buf", c_int),
        ("side_data", c_void_p),
        ("nb_side_data", c_int),
        ("flags", c_int),
        ("color_range", c_int),
        ("color_primaries", c_int),
        ("color_trc", c_int),
        ("colorspace", c_int),
        ("chroma_location", c_int),
        ("best_effort_timestamp", c_int64),
        ("metadata", c_void_p),
        ("decode_error_flags", c_int),
    )


def pointers_of(frame: av.VideoFrame) -> tuple[Any, Any]:
    """The addresses and the strides of a frame's planes, as FFmpeg's functions take them."""
    planes = frame.planes
    return Pointers(*[p.buffer_ptr for p in planes]), Strides(*[p.line_size for p in planes])
