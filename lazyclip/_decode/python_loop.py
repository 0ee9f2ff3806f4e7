"""The loop in Python, on PyAV or torchcodec: the reference, the fallback and the way to NVDEC."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from lazyclip._codec import decoders
from lazyclip._codec.base import CodecError, Decoder, Packet, Preamble
from lazyclip._codec.pyav import PyAVDecoder
from lazyclip._decode.fetch import Fetch
from lazyclip._decode.plan import SKIPPED, WANTED, DecodePlan, Table
from lazyclip._index.index import DAMAGED, KEY, SILENT, preamble_at

# FFmpeg's flag for a packet whose frame is not needed. NVDEC then does not map or copy it.
_DISCARD = 4


def _packets(fetch: Fetch, rows: Table, discard: bool) -> Iterator[Packet]:
    numbers, flags, known = rows["number"].tolist(), rows["flags"], fetch.video.index.preambles
    if (flags & DAMAGED).any():
        raise CodecError("the scan found a malformed packet")
    preambles: list[Preamble | None] = [None] * len(numbers)
    if known:
        # Later packets need no headers: those are in the stream, and have been fed by then.
        later = (known.get(number) for number in numbers[1:])
        preambles = [preamble_at(known, numbers[0])]
        preambles += [preamble and preamble._replace(headers=b"") for preamble in later]
    marks = flags & KEY | _DISCARD * (discard & (flags & (WANTED | SILENT) == 0))
    return zip(fetch.packets(rows), rows["rank"].tolist(), marks.tolist(), preambles, strict=True)


def decode_run(
    plan: DecodePlan, run: int, fetch: Fetch, decoder: Decoder, interleaved: bool, on_gpu: bool
) -> Iterator[tuple[slice, Any]]:
    """Yield the planes of each wanted frame, after the outputs that want it. Or else raise."""
    first_packet, stop_packet, at, stop = plan.runs[run].tolist()
    rows = plan.packets[first_packet:stop_packet]
    rows = rows[rows["flags"] & SKIPPED == 0]
    video, index = fetch.video, fetch.video.index
    packets: Iterable[Packet] = _packets(fetch, rows, on_gpu)
    if not (decoder.reports_damage or on_gpu or video.undamaged[rows["number"]].all()):
        # The damage check: this decoder would hide it, so PyAV tries each packet once.
        packets = list(packets)
        with decoders.borrow(PyAVDecoder, index.codec, reusable=index.reusable) as checker:
            deque(checker.decode(packets), maxlen=0)
        video.undamaged[rows["number"]] = True
    pending, latest = deque(plan.outputs["rank"][at:stop].tolist()), -1
    for rank, frame in decoder.decode(packets):
        if rank is None:
            continue
        if rank < latest:
            raise CodecError("its pictures come out in another order than their timestamps")
        latest, first = rank, at
        while pending and pending[0] == rank:
            pending.popleft()
            at += 1
        if at > first:
            yield slice(first, at), decoder.planes(frame, index.picture, interleaved)
    if pending:
        raise CodecError("the codec gave no picture")
