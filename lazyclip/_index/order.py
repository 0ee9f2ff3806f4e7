"""Display order, timestamps and entry points, worked out from a table. Pure."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lazyclip._index.bitstream import BIDIRECTIONAL, IRREGULAR, RECOVERY
from lazyclip._index.index import DAMAGED, KEY, LEADING, SILENT, Ints
from lazyclip._index.packets import HIDDEN, NO_TIME, PacketTable

_DEEPEST_REORDER = 16


class FrameOrder(NamedTuple):
    ranks: Ints  # Per packet.
    flags: Ints
    entry_packets: Ints
    entry_ranks: Ints  # The first rank that is exact from each entry.


def ranks_of(output: Ints, count: int) -> Ints:
    """Invert the list of packets in the order that their frames come out."""
    ranks = np.full(count, -1, np.int64)
    ranks[output] = np.arange(len(output))
    return ranks


def with_leading(flags: Ints, ranks: Ints) -> Ints:
    """Flag the packets that are shown before the keyframe they follow.

    Those of the first group stay unflagged, so that it is fed just as a player feeds it.
    """
    own_key = np.maximum.accumulate(np.where(flags & KEY, np.arange(len(flags)), 0))
    return flags | LEADING * ((ranks >= 0) & (ranks < ranks[own_key]) & (own_key > 0))


def from_timestamps(table: PacketTable, may_reorder: bool) -> FrameOrder | None:
    """The order that the container states, or None if there is reason to doubt it."""
    flags = table.flags
    if (flags & IRREGULAR).any():
        return None
    output = np.flatnonzero(flags & SILENT == 0)
    pts = table.pts[output]
    if (pts == NO_TIME).any() or (np.diff(pts) >= 0).all():
        # AVI and raw streams have no pts, and a careless remux numbers packets as they come.
        if may_reorder and (flags & BIDIRECTIONAL).any():
            return None
    elif not may_reorder:
        pass  # Whatever the clock did, frames come out as they went in.
    else:
        keys = flags[output] & KEY != 0
        clock_jumps_back = (np.maximum.accumulate(pts)[keys] > pts[keys]).any()
        by_time = np.argsort(pts, kind="stable")
        moved = np.abs(by_time - np.arange(len(pts))).max()
        if clock_jumps_back or moved > 4 * _DEEPEST_REORDER or (np.diff(pts[by_time]) == 0).any():
            return None
        output = output[by_time]
    ranks = ranks_of(output, len(table))
    flags = with_leading(flags, ranks)
    keyframes = np.flatnonzero((flags & KEY != 0) & (ranks >= 0))
    if not len(keyframes) or keyframes[0] != 0 or (flags[(ranks < ranks[0])] & HIDDEN == 0).any():
        return None  # Pictures before the first keyframe may or may not decode.
    entry_ranks = ranks[keyframes]
    # From an open-GOP H.264 keyframe, only the frames from the next keyframe on are sure.
    unsure = np.flatnonzero(flags[keyframes] & RECOVERY)
    unsure = unsure[unsure > 0]
    entry_ranks[unsure] = np.append(entry_ranks[1:], len(ranks))[unsure]
    return FrameOrder(ranks, flags, keyframes, entry_ranks)


def entries(order: FrameOrder, shown_ranks: Ints) -> tuple[Ints, Ints]:
    """Each useful entry's packet and first frame, both ascending."""
    frames = shown_ranks.searchsorted(order.entry_ranks)
    frames[0] = 0
    later = np.append(np.minimum.accumulate(frames[::-1])[::-1][1:], len(shown_ranks))
    useful = frames < later
    return order.entry_packets[useful], frames[useful]


def reorder_depth(ranks: Ints) -> int:
    """The most pictures that are decoded before another one and shown after it."""
    ranks = ranks[ranks >= 0]
    ahead = np.zeros(len(ranks), np.int8)
    if (np.diff(ranks) < 0).any():
        for distance in range(1, min(2 * _DEEPEST_REORDER, len(ranks))):
            ahead[distance:] += ranks[:-distance] > ranks[distance:]
    return min(int(ahead.max(initial=0)), _DEEPEST_REORDER)


def ticks(table: PacketTable, packets: Ints, period: int) -> Ints:
    """Ascending times for the frames of `packets`, from 0. `period` fills in for bad ones."""
    times = table.pts[packets]
    if (times == NO_TIME).any():
        times = table.dts[np.sort(packets)]
    elif (np.diff(times) < 0).any() and (np.diff(times[np.argsort(packets)]) > 0).all():
        times = np.sort(times)  # They were dealt out in decoding order.
    known = (times[1:] != NO_TIME) & (times[:-1] != NO_TIME)
    steps = np.where(known, np.diff(times), -1)
    usual = int(np.median(steps[steps > 0])) if (steps > 0).any() else period
    keep = steps >= 0 if (steps > 0).any() else steps > 0
    return np.concatenate([[0], np.cumsum(np.where(keep, steps, usual))])


def before_first_hole(table: PacketTable, packets: Ints, times: Ints, depth: int) -> int:
    """How many frames of a cut-off stream keep the number they had in the whole one.

    The cut may have taken B-frames that belong between the last frames that are left.
    """
    steps = np.diff(times)
    if len(steps) < 2:
        return len(packets)
    # A lost frame can be shown before at most `depth` of the frames decoded ahead of it.
    if (table.pts[packets] == NO_TIME).any() or (np.diff(table.pts[packets]) < 0).any():
        # With no true times to show a hole, any of those frames may be out of place.
        return max(1, len(packets) - depth) if (np.diff(packets) < 0).any() else len(packets)
    start = max(0, len(steps) - max(depth, 2))  # The cut may have taken the first B-pyramid.
    holes = np.flatnonzero(steps[start:] > 1.5 * np.median(steps))
    return start + int(holes[0]) + 1 if len(holes) else len(packets)


def spread_damage(flags: Ints, packets: list[int]) -> None:
    """Flag the whole groups of these packets."""
    group = np.cumsum(flags & KEY)
    flags[np.isin(group, group[packets])] |= DAMAGED
