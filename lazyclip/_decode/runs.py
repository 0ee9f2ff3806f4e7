"""Decodes one planned run, and yields exactly the wanted frames or raises."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lazyclip._codec import decoders
from lazyclip._codec.base import CodecError, Decoder, Packet, Preamble, UnknownColours
from lazyclip._decode.fetch import Fetch, PacketChanged
from lazyclip._decode.plan import Run, packets_to_feed
from lazyclip._index.index import DAMAGED, KEY, Index, pick, preamble_at
from lazyclip._sources.frame_source import Video
from lazyclip.errors import DamagedVideoError, InvalidVideoError, VideoChangedError


def _label(index: Index, numbers: list[int], data: Iterable[memoryview]) -> Iterator[Packet]:
    flags = pick(index.flags, numbers)
    if DAMAGED in [flag & DAMAGED for flag in flags]:
        raise CodecError("the scan found a malformed packet")
    preambles: list[Preamble | None] = [None] * len(numbers)
    if index.preambles:
        # Later packets need no headers: those are in the stream, and have been fed by then.
        later = (index.preambles.get(number) for number in numbers[1:])
        preambles = [preamble_at(index.preambles, numbers[0])]
        preambles += [preamble and preamble._replace(headers=b"") for preamble in later]
    keys = [flag & KEY for flag in flags]
    return zip(data, pick(index.ranks, numbers), keys, preambles, strict=True)


def _wanted(
    index: Index,
    decoder: Decoder,
    packets: Iterable[Packet],
    pending: dict[int, int],
    interleaved: bool,
    rows: Mapping[int, Any],
) -> Iterator[tuple[int, Any]]:
    """Yield the frames whose ranks are in `pending`, and take them out of it."""
    latest = -1
    for rank, frame in decoder.decode(packets):
        if rank is None:
            continue
        if rank < latest:
            raise CodecError("its pictures come out in another order than their timestamps")
        latest = rank
        if rank in pending:
            yield pending.pop(rank), decoder.planes(frame, index.picture, interleaved)
    if pending:
        raise CodecError("the codec gave no picture")


def decode_run(
    video: Video,
    run: Run,
    fetch: Fetch,
    decoder: Decoder,
    *,
    vet: bool,
    interleaved: bool,
    rows: Mapping[int, Any] = {},
) -> Iterator[tuple[int, Any]]:
    """Yield the position in the request and the planes of each wanted frame.

    Where it can, a frame is converted into the array that `rows` has for its position, and that
    very array is yielded.

    A decoder that would hide damage gets PyAV as a second opinion: whenever it fails, and with
    `vet`, the first time that each packet is used.
    """
    index = video.index
    numbers = packets_to_feed(index.flags, run)
    pending = dict(zip(pick(index.ranks, run.wanted), run.wanted.values(), strict=True))
    try:
        packets: Iterable[Packet] = _label(index, numbers, fetch.packets(numbers))
        if decoder.reports_damage:
            yield from _wanted(index, decoder, packets, pending, interleaved, rows)
            return
        packets = list(packets)
        if vet and not video.vetted[numbers].all():
            with decoders.borrow(index, "pyav") as second:
                deque(second.decode(packets), maxlen=0)
            video.vetted[numbers] = True
        try:
            yield from _wanted(index, decoder, packets, pending, interleaved, rows)
        except CodecError:
            with decoders.borrow(index, "pyav") as second:
                yield from _wanted(index, second, packets, pending, interleaved, rows)
    except PacketChanged:
        raise VideoChangedError(
            f"{video.name}: the bytes of {_frames(index, run)} have changed since the file was "
            "indexed. Restore the original file, or rebuild the references."
        ) from None
    except UnknownColours as error:
        raise InvalidVideoError(
            f"{video.name} has colours that FFmpeg can't convert to RGB ({error}). Convert it "
            "to BT.709, as with FFmpeg's zscale filter."
        ) from error
    except CodecError as error:
        raise DamagedVideoError(
            f"{video.name} is damaged at {_frames(index, run)}: {error}. Restore the file, or "
            "leave out the frames up to the next keyframe."
        ) from error


def _frames(index: Index, run: Run) -> str:
    shown = index.ranks[index.packets].searchsorted(index.ranks[list(run.wanted)]).tolist()
    if len(shown) == 1:
        return f"frame {shown[0]}"
    if len(shown) > 16:
        return f"frames {shown[0]} to {shown[-1]}"
    return "frames " + ", ".join(map(str, shown))
