"""All that is needed to decode any frame of a stream without demuxing it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lazyclip._codec.base import Codec, Picture, Preamble

Ints = NDArray[np.integer]


# Packet flags.
KEY = 1
DISPOSABLE = 2  # No other packet depends on it.
LEADING = 4  # Shown before the keyframe it follows, so it needs the group before.
SILENT = 8  # Yields no frame of its own: a second field, a hidden reference, headers.
DAMAGED = 16

NO_DIGEST = bytes(8)
# A cached index this large is mapped, and counts as this much memory. So the catalog's budget also
# keeps its mappings to a quarter of the 65,530 that Linux allows a process.
MAPPED_BYTES = 32 << 10


@dataclass(frozen=True, eq=False)
class Index:
    codec: Codec
    picture: Picture
    time_base: Fraction

    # One value per packet, in decoding order.
    offsets: Ints
    sizes: Ints
    checksums: Ints  # CRC-32. Empty unless `verified`.
    flags: Ints
    ranks: Ints  # Place in the decoder's output, hidden frames included. -1 if SILENT.

    # One value per frame, in display order.
    packets: Ints
    ticks: Ints  # Since the first frame, in `time_base`.

    # One value per entry: a packet to start from, and the first frame that is exact from there.
    entry_packets: Ints
    entry_frames: Ints

    stream: int = 0
    container: str = ""
    rate: float = 0.0  # Frames per second that the container declares, if any.
    truncated: bool = False
    verified: bool = True  # False if it is from sample tables alone, and has no checksums.
    reusable: bool = True  # Whether a decoder is as good as new after this stream.
    ruled_out: int = 0  # Flags of `bitstream` that an unverified index takes no packet to have.
    digest: bytes = NO_DIGEST  # Identifies the frames, if the media was read.
    mapped: bool = False  # Whether the arrays are the cache folder's pages, which processes share.
    # Keyed by the packet from which each applies.
    preambles: dict[int, Preamble] = field(default_factory=dict)
    # Per packet, and only where packets are not contiguous in the file and need a demuxer.
    seek_ticks: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.packets)

    @property
    def contiguous(self) -> bool:
        return not len(self.seek_ticks)

    @property
    def arrays(self) -> dict[str, Ints]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def nbytes(self) -> int:
        if self.mapped:
            return MAPPED_BYTES
        return 4096 + sum(array.nbytes for array in self.arrays.values())

    @property
    def fps(self) -> float:
        """The average rate. The declared one stands where it fits the rounded timestamps."""
        seconds = float(int(self.ticks[-1]) * self.time_base)
        if not seconds or (self.rate and abs((len(self) - 1) / self.rate - seconds) <= 1e-3):
            return self.rate
        return (len(self) - 1) / seconds

    def seconds(self, frames: Ints | slice = slice(None)) -> NDArray[np.float64]:
        base = self.time_base
        return self.ticks[frames].astype(np.float64) * base.numerator / base.denominator

    def from_frame(self, first: int) -> Index:
        """The same stream, with frame `first` as frame 0."""
        entry = int(self.entry_frames.searchsorted(first, "right")) - 1
        return replace(
            self,
            packets=self.packets[first:],
            ticks=self.ticks[first:] - self.ticks[first],
            entry_packets=self.entry_packets[entry:],
            entry_frames=(self.entry_frames[entry:] - first).clip(0),
            digest=digest_of(self.checksums[self.packets[first:]]),
            mapped=False,
        )


def digest_of(checksums: Ints) -> bytes:
    """Of the packets of shown frames, in display order. References store this."""
    return hashlib.blake2b(checksums.astype("<u4").tobytes(), digest_size=8).digest()


def preamble_at(preambles: dict[int, Preamble], packet: int) -> Preamble | None:
    """The state that a decoder needs in order to start at `packet`."""
    latest = max((at for at in preambles if at <= packet), default=None)
    return None if latest is None else preambles[latest]


def needed_packets(flags: Ints, heads: Ints) -> NDArray[np.bool_]:
    """Which packets later ones may depend on, in runs that lie end to end and start at `heads`.

    The rest are disposable, or lead a run's first keyframe and so can't be decoded.
    """
    keys = np.cumsum(flags & KEY, dtype=np.int64)
    first_group = keys == np.repeat(keys[heads], np.diff(heads, append=len(flags)))
    needed = flags & np.where(first_group, DISPOSABLE | LEADING, DISPOSABLE) == 0
    needed[heads] = True
    return needed
