"""Checks fetched packets against what an index made from sample tables had to assume."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lazyclip._codec.base import Codec
from lazyclip._index.bitstream import BIDIRECTIONAL, IRREGULAR, RECOVERY, inspector_for
from lazyclip._index.index import DAMAGED, DISPOSABLE, KEY, LEADING, SILENT, Index, Ints
from lazyclip._index.mp4 import NeedsFullScan

REORDERING = ("h264", "hevc")

# A packet flag of these indexes only. The first keyframe carries parameter sets, so the stream
# may change them anywhere, and only a keyframe with its own is a safe place to start.
REPEATS_SETS = 128

# How much of the extradata comes before its parameter sets.
_BEFORE_SETS = {"h264": 5, "hevc": 22}


def has_open_groups(codec: Codec, flags: Ints) -> bool:
    """Whether any H.264 keyframe is visibly no IDR. The index then relies on none being one."""
    return codec.name == "h264" and bool((flags & LEADING).any())


def has_parameter_sets(codec: Codec, packet: bytes) -> bool:
    if codec.name not in _BEFORE_SETS:
        return False
    bare = codec._replace(extradata=codec.extradata[: _BEFORE_SETS[codec.name]])
    inspector = inspector_for(bare, False)
    assert inspector is not None
    inspector.flags(packet, True)
    return bool(inspector.headers)


class Inspection:
    def __init__(self, index: Index) -> None:
        self._codec, self._flags = codec, flags = index.codec, index.flags
        # If the tables show no reordering, a B-frame means that they were written carelessly.
        self._in_order = codec.name in REORDERING and bool((np.diff(index.ranks) > 0).all())
        self._suspect = DAMAGED | SILENT | IRREGULAR | BIDIRECTIONAL * self._in_order
        self._suspect |= 0 if has_open_groups(codec, flags) else RECOVERY

    def through(self, last: int) -> int:
        """The last packet to inspect, for a read that ends at `last`.

        If the one after is a B-frame, then `last` is not the frame that the tables say it is.
        """
        follows = self._in_order and last + 1 < len(self._flags)
        return last + 1 if follows and not self._flags[last + 1] & KEY else last

    def check(self, packets: dict[int, memoryview], starts: Iterable[int]) -> list[int]:
        """Raise `NeedsFullScan`, or else return the numbers of the disposable packets."""
        inspector = inspector_for(self._codec, True)
        assert inspector is not None
        flags, disposable = self._flags.data, []
        for number, data in packets.items():
            found = inspector.flags(bytes(data), bool(flags[number] & KEY))
            if found & self._suspect:
                raise NeedsFullScan
            if found & DISPOSABLE:
                disposable.append(number)
        if inspector.headers or any(
            flags[start] & REPEATS_SETS
            and not has_parameter_sets(self._codec, bytes(packets[start]))
            for start in starts
        ):
            raise NeedsFullScan
        return disposable
