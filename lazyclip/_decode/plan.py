"""Decides which bytes to read and which packets to decode. Pure: no I/O, no decoder."""

from __future__ import annotations

from dataclasses import dataclass

from lazyclip._index.index import DISPOSABLE, KEY, LEADING, SILENT, Index, Ints

MAX_READ_BYTES = 64 << 20

# Neighbouring groups share a run up to this length. Past it they go to separate threads.
_SHORT_RUN = 16


@dataclass(slots=True)
class Run:
    """Packets `first` to `last`, which one decoder takes in order from a fresh start."""

    first: int
    last: int
    # From the packet of each wanted frame to that frame's position in the request.
    wanted: dict[int, int]


@dataclass(slots=True)
class Read:
    """Runs whose packets come from one ranged read."""

    runs: list[Run]

    @property
    def first(self) -> int:
        return self.runs[0].first

    @property
    def last(self) -> int:
        return self.runs[-1].last


def plan(index: Index, frames: Ints, gap_bytes: int = 0) -> list[Read]:
    """Plan ascending, distinct `frames`.

    Consecutive frames always share a read, and so do runs with under `gap_bytes` between them.
    """
    starts = index.entry_packets[index.entry_frames.searchsorted(frames, "right") - 1]
    reads: list[Read] = []
    run, previous = None, -1
    rows = zip(frames.tolist(), starts.tolist(), index.packets[frames].tolist(), strict=True)
    for position, (frame, start, packet) in enumerate(rows):
        if run is not None and (start <= run.last or _extends(index, run, start)):
            run.last = max(run.last, packet)
            run.wanted[packet] = position
        else:
            adjoins = run is not None and (frame == previous + 1 or start == run.last + 1)
            if gap_bytes and run is not None and not adjoins:
                end = index.offsets[run.last] + index.sizes[run.last]
                adjoins = bool(0 <= index.offsets[start] - end < gap_bytes)
            run = Run(start, packet, {packet: position})
            if adjoins and index.offsets[packet] - index.offsets[reads[-1].first] < MAX_READ_BYTES:
                reads[-1].runs.append(run)
            else:
                reads.append(Read([run]))
        previous = frame
    for read in reads:
        for run in read.runs:
            run.last = through_silent(index.flags, run.last)
    return reads


def _extends(index: Index, run: Run, start: int) -> bool:
    """Whether the group that begins at `start` is best decoded by the same decoder as `run`."""
    # If its parameters change there, H.264 keeps the colour tags that the new ones leave out.
    leaks = index.codec.name == "h264" and not index.reusable
    return start == run.last + 1 and start - run.first < _SHORT_RUN and not leaks


def through_silent(flags: Ints, last: int) -> int:
    """Extend `last` over the silent packets after it: one may be its frame's second field."""
    while last + 1 < len(flags) and flags[last + 1] & (SILENT | KEY) == SILENT:
        last += 1
    return last


def packets_to_feed(flags: Ints, run: Run) -> list[int]:
    """The run's packets, less those that can't be decoded or that nothing wanted needs."""
    needed = [run.first]
    useless = DISPOSABLE | LEADING
    for packet, flag in enumerate(flags[run.first + 1 : run.last + 1].tolist(), run.first + 1):
        if flag & KEY:
            useless = DISPOSABLE
        if not flag & useless or packet in run.wanted:
            needed.append(packet)
    return needed
