"""Finds frames that a demuxer skipped over in a damaged file, and keeps their numbers taken.

An MP4 lists every frame. Other demuxers pass over bad bytes in silence, which would give each
later frame another's number.
"""

from __future__ import annotations

from typing import Any

import av
import numpy as np
from av.video.stream import VideoStream

from lazyclip._codec.base import CodecError
from lazyclip._codec.demux import open_container
from lazyclip._codec.shortage import raise_if_short
from lazyclip._index import containers
from lazyclip._index.index import DAMAGED, KEY, Ints
from lazyclip._index.packets import NO_TIME, PacketTable, demux
from lazyclip._io.source import ByteSource

# How many packets from a jump in time the bytes that caused it may lie, given B-frames.
_REACH = 8


def find(source: ByteSource, stream: VideoStream, table: PacketTable) -> list[int]:
    """The packets after which something is lost."""
    container, offsets = stream.container.format.name, table.offsets.tolist()
    if container == "avi":
        all_there = stream.frames == len(table) + table.skipped
        return [] if all_there or not table.contiguous else _missing_from_avi(source, stream, table)
    if container == "mpegts":
        return [
            packet
            for packet in _near_jumps(table)
            if table.flags[packet] & DAMAGED
            or not containers.transport_stream_is_whole(source, *offsets[packet : packet + 2])
        ]
    if not container.startswith("matroska") or not table.contiguous:
        return []
    if not containers.matroska_leads_to(source, 0, offsets[0]):
        raise CodecError("its start is damaged, so the numbers of its frames can't be known")
    ends = (table.offsets + table.sizes).tolist()
    return [
        packet
        for packet in _near_jumps(table)
        if not containers.matroska_leads_to(source, ends[packet], offsets[packet + 1])
    ]


def _near_jumps(table: PacketTable) -> list[int]:
    timed = np.flatnonzero(table.pts != NO_TIME)
    by_time = timed[np.argsort(table.pts[timed])]
    steps = np.diff(table.pts[by_time])
    if not len(steps):
        return []
    near = np.unique(
        by_time[:-1][steps > 1.5 * np.median(steps), None] + np.arange(-_REACH, _REACH)
    )
    return near[(near >= 0) & (near < len(table) - 1)].tolist()


def _missing_from_avi(source: ByteSource, stream: VideoStream, table: PacketTable) -> list[int]:
    """Compare with the AVI's own list of chunks, and take the true times from it."""
    listed: dict[Any, Any] = {}
    # With this flag the demuxer follows that list, whatever the bytes there are.
    with open_container(source, fflags="+sortdts+noparse+nofillin") as container:
        try:
            listed.update((packet.pos, packet.dts) for packet in demux(container, stream.index))
        except av.FFmpegError as error:  # The list outlasts the file.
            raise_if_short(error, 0, 0)
    offsets = table.offsets.tolist()
    lost = sorted(offset for offset in listed.keys() - set(offsets) if offset < offsets[-1])
    if lost and not listed.keys() >= set(offsets):
        return []  # The list is not one of these packets' positions.
    if lost and lost[0] < offsets[0]:
        raise CodecError("its start is damaged, so the numbers of its frames can't be known")
    if lost:
        table.dts = np.array([listed[offset] for offset in offsets])
        table.pts = np.full_like(table.pts, NO_TIME)
    return np.unique(table.offsets.searchsorted(lost) - 1).tolist()


def fill(flags: Ints, losses: list[int], shown: Ints, ticks: Ints) -> tuple[Ints, Ints]:
    """Flag what each loss affects. Return how many places each frame takes, and their times.

    A frame takes more than one place where lost frames follow it. Only a steady frame rate says
    how many those are; without one, no later frame can be trusted to have its number.
    """
    group = np.cumsum(flags & KEY)
    hit = np.isin(group, group[losses])
    steps = np.diff(ticks)
    uncertain = hit[shown[:-1]] | hit[shown[1:]]
    certain = steps[~uncertain]
    places = np.ones(len(shown), np.int64)
    if len(certain) and certain.min() > 0 and certain.max() < 1.5 * certain.min():
        lost = np.rint(steps[uncertain] / certain.mean()).clip(1, 1_000_000)
        places[:-1][uncertain] = lost
        hit[shown[places > 1]] = True
    else:
        hit[np.argmax(hit) :] = True
    flags[hit] |= DAMAGED
    starts = np.cumsum(places) - places
    return places, np.interp(np.arange(places.sum()), starts, ticks).round().astype(np.int64)
