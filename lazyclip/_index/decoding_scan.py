"""The slow, sure scan: decode everything, and test each keyframe as a place to start."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, CodecError
from lazyclip._codec.pyav import PyAVDecoder
from lazyclip._index.bitstream import IRREGULAR
from lazyclip._index.index import (
    DAMAGED,
    DISPOSABLE,
    KEY,
    LEADING,
    SILENT,
    Ints,
    needed_packets,
    preamble_at,
)
from lazyclip._index.order import FrameOrder, ranks_of, reorder_depth, spread_damage, with_leading
from lazyclip._index.packets import HIDDEN, NO_TIME, Numbered, PacketTable

# A rolling refresh may need more than its own group to clear the picture.
_GROUPS_TRIED = 3


def play(codec: Codec, packets: Iterable[Numbered]) -> Iterator[tuple[int, av.VideoFrame | None]]:
    """Decode as a player does, past errors. A packet that fails comes with no frame."""
    decoder = PyAVDecoder(codec)
    number = 0
    for packet in chain(packets, [None]):
        number = packet.number if packet else number
        try:
            for frame in decoder.feed(packet):
                yield number if frame.pts is None else frame.pts, frame
        except CodecError:
            yield number, None


def _checksum(frame: av.VideoFrame) -> int:
    try:
        pixels = frame.to_ndarray()
    except (ValueError, AssertionError):
        pixels = compat.reformat(VideoReformatter(), frame, "rgb48le").to_ndarray()
    checksum = 0
    for part in pixels if isinstance(pixels, tuple) else (pixels,):  # With a palette, two parts.
        checksum = zlib.crc32(np.ascontiguousarray(part).data, checksum)
    return checksum


def ends_midway(codec: Codec, packets: list[Numbered]) -> bool:
    """Whether the last of `packets` is incomplete."""
    last = packets[-1]

    def picture(data: memoryview) -> int | None:
        for number, frame in play(codec, [*packets[:-1], last._replace(data=data)]):
            if number == last.number:
                return None if frame is None or frame.is_corrupt else _checksum(frame)
        return 0

    as_it_is = picture(last.data)
    if (
        as_it_is is None
        or codec.name not in ("h264", "hevc")
        or b"\0\0\1" not in bytes(last.data[:4])
    ):
        return as_it_is is None
    # These decoders may read past the end without complaint. Then what follows changes the picture.
    extended = picture(memoryview(bytes(last.data) + b"\xa5" * 16 + bytes(64))[:-64])
    return extended != as_it_is and extended is not None


def by_decoding(
    codec: Codec, table: PacketTable, replay: Callable[[], Iterator[Numbered]], complete: bool
) -> FrameOrder:
    """Unless the table is `complete`, `losses` counts the missing frames, by their times."""
    flags = table.flags & ~(SILENT | DISPOSABLE)
    flags[0] |= KEY
    checksums: dict[int, int] = {}  # By packet, in the order that frames come out.
    failed = []
    # Before the first keyframe, some decoders make up a gray frame. An edit list may hide it.
    run_up = (table.flags & HIDDEN != 0) & (np.cumsum(table.flags & KEY) == 0)
    for number, frame in play(codec, replay()):
        if frame is None or frame.is_corrupt:
            failed.append(number)
        if frame is not None:
            if number in checksums and not run_up[number]:
                raise CodecError("one packet holds several frames")
            checksums.pop(number, None)
            checksums[number] = _checksum(frame)
    if not checksums:
        raise CodecError("none of its frames decodes")
    depth = reorder_depth(ranks_of(np.array(list(checksums)), len(table)))
    if depth > codec.reorder_depth:
        codec = codec._replace(reorder_depth=depth)
        # H.264 drops a picture when it learns of deeper reordering.
        if len(checksums) < len(table):
            return by_decoding(codec, table, replay, complete)
    # Pictures that refer to a time before the stream starts are not damage.
    first_shown = next(iter(checksums))
    early = (table.pts != NO_TIME) & (table.pts < table.pts[0]) & (np.cumsum(flags & KEY) == 1)
    orphans = {n for n in np.flatnonzero(early).tolist() if n not in checksums}
    never_feed = list(orphans.intersection(failed))
    # Nor are those before the first that decodes, unless the container starts at a keyframe.
    framed = table.contiguous and table.pts[0] != NO_TIME and table.flags[0] & KEY
    if framed and (flags[0] & DAMAGED or (0 in failed and not flags[0] & IRREGULAR)):
        first_shown, failed = 0, [0, *failed]
    failed = [n for n in failed if n not in orphans and (n >= first_shown or n in checksums)]
    # An error also costs the pictures that the decoder held back, and those up to the next
    # keyframe. If packets give no frame there and nowhere else, that is why.
    group = np.cumsum(flags & KEY)
    silent = [n for n in range(first_shown, len(table)) if n not in checksums and n not in orphans]
    if complete and np.isin(group[silent], [group[failed] - 1, group[failed]]).all():
        failed += [n for n in silent if not table.flags[n] & SILENT]
    output = list(checksums)
    for lost in sorted(set(failed) - set(checksums)):
        # It keeps a place, so that the frames after it keep their numbers.
        place = next((at for at, number in enumerate(output) if number > lost), len(output))
        output.insert(place, lost)
    ranks = ranks_of(np.array(output), len(table))
    flags = with_leading(flags, ranks) | SILENT * (ranks < 0)
    flags[never_feed] |= LEADING
    spread_damage(flags, failed)

    starts = {0: 0}
    for window in _windows(replay()):
        start = window[0].number
        exact_from = _try_start(codec, table, flags, ranks, checksums, window) if start else None
        if exact_from is not None:
            starts[start] = exact_from
    return FrameOrder(ranks, flags, np.array(list(starts)), np.array(list(starts.values())))


def _windows(packets: Iterable[Numbered]) -> Iterator[list[Numbered]]:
    """For each keyframe but the first packet, the packets of a few groups from there."""
    groups: deque[list[Numbered]] = deque()
    for packet in packets:
        if packet.key and packet.number:
            if len(groups) == _GROUPS_TRIED:
                yield list(chain(*groups))
                groups.popleft()
            groups.append([])
        if groups:
            groups[-1].append(packet)
    while groups:
        yield list(chain(*groups))
        groups.popleft()


def _try_start(
    codec: Codec,
    table: PacketTable,
    flags: Ints,
    ranks: Ints,
    checksums: dict[int, int],
    window: list[Numbered],
) -> int | None:
    """The first rank from which decoding `window` alone equals decoding the whole stream."""
    first = window[0].number
    if ranks[first] < 0:
        return None
    window = [window[0]._replace(preamble=preamble_at(table.preambles, first)), *window[1:]]
    own_group = next((at for at, packet in enumerate(window) if at and packet.key), len(window))
    for length in dict.fromkeys((own_group, len(window))):
        needed = needed_packets(flags[first : first + length], np.array([0]))
        numbers = (first + np.flatnonzero(needed)).tolist()
        wrong = {number for number in numbers if ranks[number] >= 0}
        try:
            for number, frame in PyAVDecoder(codec).decode(window[n - first] for n in numbers):
                if number is not None and checksums.get(number) == _checksum(frame):
                    wrong.discard(number)
        except CodecError:
            return None
        if not wrong:
            return int(ranks[first])
    # Trust it only from a later keyframe on, and only if that whole group came out right.
    latest_wrong = max(int(ranks[number]) for number in wrong)
    later_keys = (int(ranks[packet.number]) for packet in islice(window, 1, None) if packet.key)
    return next((rank for rank in later_keys if rank > latest_wrong), None)
