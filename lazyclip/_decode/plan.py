"""Decides which bytes to read and which packets to decode. Pure: no I/O, no decoder.

A plan is four tables of int64, which `loop.c` declares too. A *run* is the packets that one
decoder takes in order from a fresh start, and a *read* is one byte range that holds whole runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip._index.index import DAMAGED, KEY, SILENT, Index, Ints, needed_packets

MAX_READ_BYTES = 64 << 20

# Neighbouring groups share a run within blocks of this many packets, to save restarting the
# decoder. Past a block they go to separate threads.
_SHORT_RUN = 16

# A plan's packets have these flags, beside the index's KEY, SILENT and DAMAGED.
WANTED = 32  # An output wants its frame.
SKIPPED = 64  # Its bytes have shown that nothing wanted needs it.

Table = NDArray[Any]


class Wanted(NamedTuple):
    """Frame `frame[i]` of video `video[i]` goes to row `row[i]` of batch `batch[i]`.

    Sorted by video and then by frame. A frame may be wanted many times.
    """

    video: Ints
    frame: Ints
    batch: Ints
    row: Ints

    def where(self, mask: NDArray[np.bool_]) -> Wanted:
        return Wanted(*(column[mask] for column in self))


class DecodePlan(NamedTuple):
    reads: Table  # video, offset, length, first_run, stop_run
    runs: Table  # first_packet, stop_packet, first_output, stop_output
    packets: Table  # number, offset, size, crc (-1 if unknown), rank, flags: only those to feed
    outputs: Table  # rank, batch, row: one for each wanted row, in the same order


def table(**columns: Any) -> Table:
    rows = np.empty(len(next(iter(columns.values()))), [(name, np.int64) for name in columns])
    for name, values in columns.items():
        rows[name] = values
    return rows


class _Lookup:
    """Reads the arrays of many indexes as if they were one, for rows that are sorted by video."""

    def __init__(self, indexes: Sequence[Index], video: Ints) -> None:
        bounds = pairwise(video.searchsorted(np.arange(len(indexes) + 1)).tolist())
        pairs = zip(indexes, bounds, strict=True)
        self._parts = [(index, slice(a, b)) for index, (a, b) in pairs if a < b]

    def __call__(self, name: str, positions: Ints) -> Ints:
        found = []
        for index, rows in self._parts:
            values, mine = getattr(index, name), positions[rows]
            found.append(values[mine] if len(values) else np.full(len(mine), -1))
        return np.concatenate(found, dtype=np.int64)

    def entries(self, frames: Ints) -> Ints:
        """The last entry from which each frame is exact."""
        found = [
            # With another dtype, searchsorted would first convert the whole array.
            index.entry_frames.searchsorted(frames[rows].astype(index.entry_frames.dtype), "right")
            for index, rows in self._parts
        ]
        return np.concatenate(found) - 1


def _spans(continues: NDArray[np.bool_]) -> tuple[Ints, Ints]:
    """Cut n items into spans, given whether each of the last n - 1 continues the one before."""
    edges = np.concatenate(([True], ~continues, [True])).nonzero()[0]
    return edges[:-1], edges[1:]


def plan(indexes: Sequence[Index], wanted: Wanted, gap_bytes: Sequence[int]) -> DecodePlan:
    """Plan at least one wanted frame.

    Consecutive frames always share a read, and so do runs with under their video's `gap_bytes`
    between them, up to `MAX_READ_BYTES`.
    """
    video, frame = wanted.video, wanted.frame
    counts = np.array([len(index.flags) for index in indexes])
    # If its parameters change between groups, H.264 keeps colour tags that the new ones leave out.
    sharing = np.array([index.reusable or index.codec.name != "h264" for index in indexes])
    look_up = _Lookup(indexes, video)
    start, own = look_up("entry_packets", look_up.entries(frame)), look_up("packets", frame)

    # Numbered through all videos, with room between them, so that one running maximum serves.
    base = (video << 32)[1:]
    reach = np.maximum.accumulate(own + (video << 32))[:-1] - base
    adjacent = start[1:] == reach + 1
    short = (start[1:] // _SHORT_RUN == start[:-1] // _SHORT_RUN) & sharing[video[1:]]
    first_output, stop_output = _spans((start[1:] <= reach) | adjacent & short)

    run_video, first = video[first_output], start[first_output]
    stop = np.maximum.reduceat(own, first_output) + 1
    look_up, ends = _Lookup(indexes, run_video), counts[run_video]
    # A silent packet after the last wanted one may be its frame's second field.
    while True:
        silent = look_up("flags", np.minimum(stop, ends - 1)) & (SILENT | KEY) == SILENT
        more = silent & (stop < ends)
        if not more.any():
            break
        stop += more

    lengths = stop - first
    heads = lengths.cumsum() - lengths
    shift = heads - first
    number = np.arange(lengths.sum()) - shift.repeat(lengths)
    look_up = _Lookup(indexes, run_video.repeat(lengths))
    flags, rank = look_up("flags", number), look_up("ranks", number)
    offset, size = look_up("offsets", number), look_up("sizes", number)
    places = own + shift.repeat(stop_output - first_output)
    fed = needed_packets(flags, heads)
    fed[places] = True
    flags &= KEY | SILENT | DAMAGED
    flags[places] |= WANTED
    crc = look_up("checksums", number)
    packets = table(number=number, offset=offset, size=size, crc=crc, rank=rank, flags=flags)
    fed_so_far = fed.cumsum()
    runs = table(
        first_packet=fed_so_far[heads] - 1,
        stop_packet=fed_so_far[heads + lengths - 1],
        first_output=first_output,
        stop_output=stop_output,
    )

    low, high = np.minimum.reduceat(offset, heads), np.maximum.reduceat(offset + size, heads)
    gap, after = low[1:] - high[:-1], first_output[1:]
    near = (gap >= 0) & (gap < np.asarray(gap_bytes)[run_video[1:]])
    joins = (frame[after] == frame[after - 1] + 1) | adjacent[after - 1] | near
    joins &= run_video[1:] == run_video[:-1]
    first_run, stop_run = _spans(joins)
    piece = (high - low[first_run].repeat(stop_run - first_run)) // MAX_READ_BYTES
    first_run, stop_run = _spans(joins & (piece[1:] == piece[:-1]))
    low, high = np.minimum.reduceat(low, first_run), np.maximum.reduceat(high, first_run)
    reads = table(
        video=run_video[first_run],
        offset=low,
        length=high - low,
        first_run=first_run,
        stop_run=stop_run,
    )
    outputs = table(rank=rank[places], batch=wanted.batch, row=wanted.row)
    return DecodePlan(reads, runs, packets[fed], outputs)
