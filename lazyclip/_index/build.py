"""The index builder: from a stream's packets and their order to its frames."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

import numpy as np
from av.video.stream import VideoStream

from lazyclip._codec.base import Codec, CodecError
from lazyclip._index import decoding_scan, losses, order, streams
from lazyclip._index.index import NO_DIGEST, Index, digest_of
from lazyclip._index.packets import HIDDEN, NO_TIME, Numbered, PacketTable


def build(
    stream: VideoStream,
    codec: Codec,
    table: PacketTable,
    found: order.FrameOrder,
    replay: Callable[[], Iterable[Numbered]],
    *,
    lost_after: Sequence[int] = (),
    reusable: bool = True,
) -> Index:
    shown = np.flatnonzero((found.ranks >= 0) & (found.flags & HIDDEN == 0))
    shown = shown[np.argsort(found.ranks[shown])]
    if not len(shown):
        raise CodecError("it shows no frame")
    time_base = Fraction(stream.time_base or Fraction(1, 90_000))
    # A raw stream's average rate is FFmpeg's default, not the one in its headers.
    rate = (stream.average_rate if table.dts.max() > NO_TIME else None) or stream.guessed_rate
    depth = order.reorder_depth(found.ranks)
    ticks = order.ticks(table, shown, max(1, math.floor(1 / ((rate or 25) * time_base) + 0.5)))
    if table.truncated and (depth or codec.reorder_depth):
        count = order.before_first_hole(table, shown, ticks, depth)
        shown, ticks = shown[:count], ticks[:count]
    entry_packets, entry_frames = order.entries(found, found.ranks[shown])
    if lost_after:
        places, ticks = losses.fill(found.flags, list(lost_after), shown, ticks)
        shown, entry_frames = shown.repeat(places), (np.cumsum(places) - places)[entry_frames]

    frame = next((frame for _, frame in decoding_scan.play(codec, replay()) if frame), None)
    if frame is None:
        raise CodecError("none of its frames decodes")
    container, verified = stream.container.format.name, len(table.checksums) > 0
    # Where a parser has to cut the stream into packets, they may vary with FFmpeg's version.
    framed = container.startswith(("mov", "matroska", "avi"))
    seek_ticks = np.where(table.dts == NO_TIME, table.pts, table.dts)
    return Index(
        codec._replace(
            pixel_format=codec.pixel_format or frame.format.name,
            reorder_depth=max(codec.reorder_depth, depth),
        ),
        streams.picture_of(frame, stream, replay()),
        time_base,
        offsets=table.offsets,
        sizes=table.sizes.astype(np.int32),
        checksums=table.checksums.astype(np.uint32),
        flags=found.flags.astype(np.uint8),
        ranks=found.ranks.astype(np.int32),
        packets=shown.astype(np.int32),
        ticks=ticks,
        entry_packets=entry_packets.astype(np.int32),
        entry_frames=entry_frames,
        stream=stream.index,
        container=container,
        rate=float(rate or 0),
        truncated=table.truncated,
        verified=verified,
        reusable=reusable,
        digest=digest_of(table.checksums[shown]) if verified and framed else NO_DIGEST,
        preambles=table.preambles,
        seek_ticks=seek_ticks[:0] if table.contiguous else seek_ticks,
    )
