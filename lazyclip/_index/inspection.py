"""Checks fetched packets against what an index made from sample tables had to assume."""

from __future__ import annotations

from collections.abc import Iterable

from lazyclip._codec.base import Codec
from lazyclip._index.bitstream import BIDIRECTIONAL, IRREGULAR, inspector_for
from lazyclip._index.index import DAMAGED, DISPOSABLE, KEY, SILENT, Index
from lazyclip._index.mp4 import NeedsFullScan

# A packet flag of these indexes only. The first keyframe carries parameter sets, so the stream
# may change them anywhere, and only a keyframe with its own is a safe place to start.
REPEATS_SETS = 128

# How much of the extradata comes before its parameter sets.
_BEFORE_SETS = {"h264": 5, "hevc": 22}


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
        self._codec, self._flags = index.codec, index.flags
        self._suspect = DAMAGED | SILENT | IRREGULAR | index.ruled_out

    def through(self, last: int) -> int:
        """The last packet to inspect, for a read that ends at `last`.

        If the one after is a B-frame, then `last` is not the frame that the tables say it is.
        """
        follows = self._suspect & BIDIRECTIONAL and last + 1 < len(self._flags)
        return last + 1 if follows and not self._flags[last + 1] & KEY else last

    def check(self, packets: dict[int, memoryview], starts: Iterable[int]) -> list[int]:
        """Raise `NeedsFullScan`, or else return the numbers of the disposable packets."""
        inspector = inspector_for(self._codec, True)
        assert inspector is not None
        flags, disposable = self._flags.data, []
        for number, data in packets.items():
            found = inspector.flags(bytes(data), bool(flags[number] & KEY))
            if found & self._suspect or flags[number] & ~found & KEY:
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
