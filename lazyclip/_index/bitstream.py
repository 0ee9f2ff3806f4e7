"""Reads just enough of each packet to know what depends on it, without decoding."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from lazyclip._codec.base import Codec
from lazyclip._index import h264
from lazyclip._index.index import DAMAGED, DISPOSABLE, KEY, SILENT

REORDERING = ("h264", "hevc")

# Flags that only the scan uses, above those that the index stores.
BIDIRECTIONAL = 1 << 8
RECOVERY = 1 << 9  # An H.264 intra picture that leaves earlier references in place.
IRREGULAR = 1 << 10  # Only decoding can tell what this does.

# These codecs escape zeros inside a slice, so a long run of them is a hole in the file.
_HOLE = bytes(32)
_AFTER_HOLE = re.compile(rb"[^\0]")
_OLD_X264 = re.compile(rb"x264 - core (\d+)")
_MAX_HEADERS = 64


class Inspector:
    """For codecs where each packet is one frame, and a keyframe."""

    def __init__(self) -> None:
        self.headers = b""
        """Parameter sets seen so far that the codec's own parameters lack, ready to feed."""

    def flags(self, data: bytes, key: bool) -> int:
        """`key` is the container's claim. `KEY` repeats it only where the bytes can't say."""
        return KEY


class Ffv1(Inspector):
    def flags(self, data: bytes, key: bool) -> int:
        return KEY * (data[:2] >= b"\x7f\x80")  # The first bit that the range coder gives.


class Vp8(Inspector):
    def flags(self, data: bytes, key: bool) -> int:
        key = not data[0] & 1 and (key or data[3:6] == b"\x9d\x01\x2a")
        return KEY * key | (0 if data[0] & 0x10 else SILENT)


class Vp9(Inspector):
    def flags(self, data: bytes, key: bool) -> int:
        if data[0] >> 6 != 2:
            return KEY * key | DAMAGED
        bits = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # Profile 3 has a spare bit.
        # show_existing_frame, show_frame, or a superframe: hidden frames, then a shown one.
        shown = bits & 0b1010 or data[-1] & 0xE0 == 0xC0
        return (0 if bits & 0b1100 else KEY) | (0 if shown else SILENT)


class Av1(Inspector):
    def flags(self, data: bytes, key: bool) -> int:
        at = 0
        with suppress(IndexError):
            while (kind := data[at] >> 3) and data[at] & 2:  # An OBU, which states its size.
                at, size = at + 1 + (data[at] >> 2 & 1), 0
                for shift in range(0, 56, 7):
                    at, size = at + 1, size | (data[at] & 0x7F) << shift
                    if data[at - 1] < 0x80:
                        break
                if kind == 1:  # A sequence header, which every place to start has.
                    if data[at] & 8:  # Of still pictures.
                        return KEY
                    key = True
                elif kind in (3, 6):  # A frame. Is it a new one, a keyframe, and shown?
                    return KEY * (key and data[at] >> 4 == 1)
                at += size
        return KEY * key  # If it is malformed, the decoder says so.


class _Nal(Inspector):
    def __init__(self, extradata: bytes, length_at: int) -> None:
        super().__init__()
        self._extradata = extradata
        self._sets: dict[bytes, None] = {}
        prefixed = len(extradata) > length_at and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_bytes = (extradata[length_at] & 3) + 1 if prefixed else 0

    def _units(self, data: bytes) -> Iterator[tuple[int, int]]:
        """The start and stop of each NAL unit. Raises ValueError if they don't add up."""
        width, end = self._length_bytes, len(data)
        if width:
            position = 0
            while position + width < end:
                start = position + width
                position = start + int.from_bytes(data[position:start], "big")
                if position > end or (position == start and any(data[start:])):
                    raise ValueError
                if position == start:  # Only padding is left.
                    return
                yield start, position
        else:
            start = data.index(b"\0\0\1") + 3
            while start < end:
                stop = data.find(b"\0\0\1", start)
                stop = end if stop < 0 else stop
                yield start, stop
                start = stop + 3

    def _remember(self, unit: bytes) -> None:
        unit = unit.rstrip(b"\0")
        # Once a set differs, the original ones matter too: they may come back and replace it.
        if self._sets or unit not in self._extradata:
            self._sets.pop(unit, None)
            self._sets[unit] = None
            if len(self._sets) > _MAX_HEADERS:
                del self._sets[next(iter(self._sets))]
            width = self._length_bytes
            self.headers = b"".join(
                (len(kept).to_bytes(width, "big") if width else b"\0\0\0\1") + kept
                for kept in self._sets
            )

    def _slice(self, data: bytes, start: int, stop: int, key: bool) -> int | None:
        """The flags of a slice. None for any other unit."""
        raise NotImplementedError

    def flags(self, data: bytes, key: bool) -> int:
        result, units = None, 0
        try:
            for start, stop in self._units(data):
                units += 1
                found = self._slice(data, start, stop, key)
                if found is None:
                    continue
                hole = data.find(_HOLE, start, stop)
                if hole >= 0 and _AFTER_HOLE.search(data, hole, stop):
                    found |= DAMAGED
                # A packet is disposable only if all of its slices are.
                result = found if result is None else (result | found) & ~(~result & DISPOSABLE)
                result &= ~(~found & DISPOSABLE)
        except (ValueError, IndexError, OverflowError):
            return KEY * key | DAMAGED
        return KEY * key | (IRREGULAR if units else DAMAGED) if result is None else result


class H264(_Nal):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata, length_at=4)
        self._recovers = False
        sps = extradata[8:] if self._length_bytes else extradata.partition(b"\0\0\1")[2]
        self._fields = h264.allows_fields(sps)

    def flags(self, data: bytes, key: bool) -> int:
        self._recovers = False
        # Each field may have a packet of its own.
        return super().flags(data, key) | IRREGULAR * self._fields

    def _slice(self, data: bytes, start: int, stop: int, key: bool) -> int | None:
        kind = data[start] & 0x1F
        if kind in (7, 8):
            self._remember(data[start:stop])
            self._fields |= h264.allows_fields(data[start:stop])
        elif kind == 6:
            self._recovers |= h264.has_recovery_point(data[start:stop])
            # FFmpeg works around bugs of old x264 builds, if it has seen this banner.
            banner = _OLD_X264.search(data, start, stop)
            if banner and int(banner[1]) < 151:
                self._remember(data[start:stop])
        if not 1 <= kind <= 5:
            return None
        flags = (0 if data[start] & 0x60 else DISPOSABLE) | KEY * (kind == 5)
        bits = data[start + 1]
        if kind != 5 and bits & 0x80:  # The picture's first slice; its type follows.
            if bits >> 4 == 0b1010 or bits >> 2 == 0b100111:
                flags |= BIDIRECTIONAL
            intra = bits >> 4 == 0b1011 or bits == 0b10001000
            if self._recovers or (key and intra):
                # Else it starts a rolling refresh, or later pictures may refer to earlier ones.
                flags |= KEY | (RECOVERY if self._recovers and intra else IRREGULAR)
        return flags


class Hevc(_Nal):
    def __init__(self, extradata: bytes) -> None:
        super().__init__(extradata, length_at=21)
        self._sequence_ended = False
        self._single_layer = self._length_bytes > 0 and extradata[21] >> 3 & 7 == 1

    def _slice(self, data: bytes, start: int, stop: int, key: bool) -> int | None:
        kind = data[start] >> 1 & 0x3F
        if kind in (32, 33, 34):
            self._remember(data[start:stop])
        elif kind in (36, 37):
            self._sequence_ended = True
        if kind >= 32:
            return None
        # After a splice, the decoder drops pictures that the container still lists.
        spliced = 16 <= kind <= 18 or (kind == 21 and self._sequence_ended)
        self._sequence_ended = False
        # A listed keyframe that is no random access point may start a rolling refresh.
        flags = KEY if 16 <= kind <= 23 else (KEY | IRREGULAR) * key
        flags |= IRREGULAR * spliced
        if kind < 16:
            if kind % 2 == 0 and self._single_layer:
                flags |= DISPOSABLE
            if data[start + 2] >> 5 == 0b111:  # First slice, parameter set 0, type B.
                flags |= BIDIRECTIONAL
        return flags


def inspector_for(codec: Codec, intra_only: bool) -> Inspector | None:
    """None for a codec whose packets we can't vouch for without decoding them."""
    if codec.name in REORDERING:
        return (H264 if codec.name == "h264" else Hevc)(codec.extradata)
    known = {"vp8": Vp8, "vp9": Vp9, "av1": Av1, "ffv1": Ffv1, "png": Inspector}
    kind = known.get(codec.name, Inspector if intra_only else None)
    return None if kind is None else kind()
