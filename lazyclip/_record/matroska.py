"""Lays out a Matroska file that is valid after every append, and in which no packet ever moves.

FFmpeg's muxer can't serve: it holds packets back, and does not say where it put them.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence

from lazyclip._codec.base import Codec
from lazyclip._sources.segment_index import DELTA_ID

_CODEC_IDS = {"h264": b"V_MPEG4/ISO/AVC", "vp9": b"V_VP9", "ffv1": b"V_FFV1", "delta": DELTA_ID}
_SEGMENT, _UNKNOWN_SIZE = bytes.fromhex("18538067"), bytes.fromhex("01ffffffffffffff")
_CUES = 0x1C53BB6B
_LONGEST_CLUSTER_MS = 2**15 - 1


def _size(count: int) -> bytes:
    width = ((count + 1).bit_length() + 6) // 7
    return (count | 1 << 7 * width).to_bytes(width, "big")


def _bytes(number: int) -> bytes:
    return number.to_bytes((number.bit_length() + 7) // 8 or 1, "big")


def _element(tag: int, *contents: bytes | int) -> bytes:
    body = b"".join(_bytes(item) if isinstance(item, int) else item for item in contents)
    return _bytes(tag) + _size(len(body)) + body


def _or_void(element: bytes, known: bool) -> bytes:
    return element if known else _element(0xEC, bytes(len(element) - 2))


_EBML = _element(
    0x1A45DFA3, _element(0x4282, b"matroska"), _element(0x4287, 4), _element(0x4285, 2)
)
_BODY_START = len(_EBML + _SEGMENT + _UNKNOWN_SIZE)


def _milliseconds(frame: int, fps: float) -> int:
    return round(frame * 1000 / fps)


def header(
    codec: Codec, fps: float, uid: bytes, *, frames: int = 0, cues_at: int = 0, size: int = 0
) -> bytes:
    """The start of the file. With a finished file's figures, it has the same length."""
    finished = size > 0
    position = _element(0x53AC, max(cues_at - _BODY_START, 0).to_bytes(8, "big"))
    seek_head = _element(0x114D9B74, _element(0x4DBB, _element(0x53AB, _CUES), position))
    info = _element(
        0x1549A966,
        _element(0x73A4, uid),
        _element(0x2AD7B1, 1_000_000),  # Nanoseconds per tick.
        _element(0x4D80, b"lazyclip"),  # Muxing application.
        _element(0x5741, b"lazyclip"),  # Writing application.
        _or_void(_element(0x4489, struct.pack(">d", frames * 1000 / fps)), finished),  # Duration.
    )
    track = _element(
        0xAE,
        _element(0xD7, 1),  # Number.
        _element(0x73C5, 1),  # UID.
        _element(0x83, 1),  # Type: video.
        _element(0x9C, 0),  # No lacing.
        _element(0x23E383, round(1e9 / fps)),  # Nanoseconds per frame.
        _element(0x86, _CODEC_IDS[codec.name]),
        _element(0x63A2, codec.extradata) if codec.extradata else b"",
        _element(0xE0, _element(0xB0, codec.width), _element(0xBA, codec.height)),
    )
    length = (size - _BODY_START | 1 << 56).to_bytes(8, "big") if finished else _UNKNOWN_SIZE
    body = _or_void(seek_head, finished) + info + _element(0x1654AE6B, track)
    return _EBML + _SEGMENT + length + body


def is_finished(path: str) -> bool:
    """Whether the file has its length in its header, which is the last thing written to it."""
    with open(path, "rb") as file:
        head = file.read(_BODY_START)
    return len(head) == _BODY_START and not head.endswith(_UNKNOWN_SIZE)


def clusters(
    at: int, first: int, packets: Sequence[bytes], keys: Sequence[bool], fps: float
) -> tuple[bytearray, list[int], list[tuple[int, int]]]:
    """Wrap frames from number `first` on, for offset `at` of the file.

    Returns the bytes, each packet's offset, and the frame and offset of each keyframe's cluster.
    """
    times = [_milliseconds(first + i, fps) for i in range(len(packets))]
    starts = [0]
    for i in range(1, len(packets)):
        if keys[i] or times[i] - times[starts[-1]] > _LONGEST_CLUSTER_MS:
            starts.append(i)
    data, offsets, seek_points = bytearray(), [], []
    for start, stop in zip(starts, [*starts[1:], len(packets)], strict=True):
        if keys[start]:
            seek_points.append((first + start, at + len(data)))
        body, within = bytearray(_element(0xE7, times[start])), []
        for i in range(start, stop):
            body += b"\xa3" + _size(len(packets[i]) + 4)
            body += struct.pack(">BhB", 0x81, times[i] - times[start], keys[i] << 7)
            within.append(len(body))
            body += packets[i]
        data += b"\x1f\x43\xb6\x75" + _size(len(body))
        offsets += [at + len(data) + place for place in within]
        data += body
    return data, offsets, seek_points


def opaque(at: int, packets: Sequence[bytes]) -> tuple[bytearray, list[int]]:
    """The same for packets that no player could decode: they lie in an element to be skipped."""
    data = bytearray(b"\xec" + _size(sum(map(len, packets))))
    offsets = list(itertools.accumulate(map(len, packets), initial=at + len(data)))
    data += b"".join(packets)
    return data, offsets[:-1]


def cues(seek_points: Sequence[tuple[int, int]], fps: float) -> bytes:
    """The table that players seek with: at most one point a second."""
    points = {int(frame / fps): (frame, at) for frame, at in reversed(seek_points)}
    return _element(
        _CUES,
        *(
            _element(
                0xBB,
                _element(0xB3, _milliseconds(frame, fps)),
                _element(0xB7, _element(0xF7, 1), _element(0xF1, at - _BODY_START)),
            )
            for frame, at in sorted(points.values())
        ),
    )
