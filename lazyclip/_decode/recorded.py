"""Reads a batch of frames that were recorded with the delta codec, in one native call.

Each such frame is a packet and its keyframe, so there is nothing to plan. This is only a shorter
way to the same frames: if anything is unusual or wrong, the caller takes the usual way, which
explains it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazyclip._codec import decoders, delta
from lazyclip._decode import driver, native
from lazyclip._decode.output import Batches
from lazyclip._decode.request import Request
from lazyclip._index.index import Ints
from lazyclip._runtime.process import no_fork
from lazyclip._runtime.settings import MAX_DECODE_BYTES
from lazyclip._runtime.threads import run_all
from lazyclip._sources.address import RECORDING
from lazyclip._sources.kinds import open_all
from lazyclip._sources.recording import Recording, SegmentTable
from lazyclip.errors import LazyClipError

_FRAME_BITS = 40
_BYTES_PER_THREAD = 2 << 20


def read(requests: Sequence[Request], batches: Batches, threads: int) -> list[torch.dtype] | None:
    """Add a filled batch for each request, and return the dtypes that they are wanted in.

    If this returns None, `batches` is of no more use.
    """
    # A key's rows and their next frames have one list of addresses.
    cameras: dict[int, list[int]] = {}
    for number, request in enumerate(requests):
        if not len(request.frames) or getattr(request.videos[0], "kind", None) != RECORDING:
            return None
        cameras.setdefault(id(request.videos), []).append(number)
    if native.obstacle() or not native.lz4_decompressor():
        return None
    located, pictures = [], {}
    for numbers in cameras.values():
        try:
            found = _locate(requests, numbers)
        except LazyClipError:
            return None
        if found is None:
            return None
        located.append(found)
        pictures.update(dict.fromkeys(numbers, found[0][0]))

    shapes, dtypes, nbytes = [], [], 0
    for number, request in enumerate(requests):
        table = pictures[number]
        height, width, channels, dtype, *_ = table.picture
        packed = request.any_strides and table.codec.pixel_format == delta.PACKED
        shapes.append(
            ((len(request.frames), channels, height, width), getattr(torch, dtype), packed)
        )
        dtypes.append(request.dtype or shapes[-1][1])
        nbytes += len(request.frames) * channels * height * width * dtypes[-1].itemsize
    if nbytes > MAX_DECODE_BYTES.value:
        return None
    for shape in shapes:
        batches.add(*shape)

    threads = min(threads, 1 + nbytes // _BYTES_PER_THREAD)
    failures: list[bool] = []
    for tables, wanted in located:
        decode = functools.partial(_decode, tables, batches, failures)
        run_all(decode, np.array_split(wanted, threads) if threads > 1 else [wanted], threads)
    return None if any(failures) else dtypes


def _locate(
    requests: Sequence[Request], numbers: list[int]
) -> tuple[list[SegmentTable], Ints] | None:
    """The segments, and a row for each frame: its segment, entry, batch and row. Sorted so."""
    sources: list[Any] = open_all(requests[numbers[0]].videos)
    if not all(type(source) is Recording for source in sources):
        return None
    # Addresses that differ only in where their next frame is have one source.
    places: dict[Recording, int] = {}
    source_of = np.array([places.setdefault(source, len(places)) for source in sources])
    sources, mine = list(places), [requests[number] for number in numbers]
    frames = np.concatenate([request.frames for request in mine])
    if (frames >> _FRAME_BITS).any():
        return None
    which = source_of[np.concatenate([request.which for request in mine])]
    order = (which << _FRAME_BITS | frames).argsort()
    which, frames = which[order], frames[order]
    full = np.array([source.segment_frames for source in sources])[which]
    segments, within = np.divmod(frames, full)
    ends = np.ones(len(frames), bool)
    ends[:-1] = (which[1:] != which[:-1]) | (segments[1:] != segments[:-1])

    tables, firsts = [], []
    needs = which[ends].tolist(), segments[ends].tolist(), within[ends].tolist()
    for source, number, last in zip(*needs, strict=True):
        recording = sources[source]
        table = recording.table(number, last + 1)
        first, stop = table.lanes[recording.lane : recording.lane + 2]
        if first + last >= stop:
            return None
        tables.append(table)
        firsts.append(first)
    if len({table.direct_coding for table in tables}) > 1 or tables[0].direct_coding is None:
        return None

    wanted = np.empty((len(frames), 4), np.int64)
    wanted[:, 0] = ends.cumsum() - ends
    wanted[:, 1] = np.array(firsts)[wanted[:, 0]] + within
    starts = np.cumsum([0, *(len(request.frames) for request in mine)])
    place = starts.searchsorted(order, "right") - 1
    wanted[:, 2], wanted[:, 3] = np.array(numbers)[place], order - starts[place]
    return tables, wanted


def _decode(
    tables: list[SegmentTable], batches: Batches, failures: list[bool], wanted: Ints
) -> None:
    codec, picture = tables[0].codec, tables[0].picture
    segments = [table.for_native_loop for table in tables]
    with no_fork(), decoders.borrow(native.NativeDecoder, codec, picture, picture[:2]) as loop:
        failures.append(not loop.gather(segments, wanted, batches.arrays, batches.packed))
    driver.runs_by_loop()[driver.NATIVE] += not failures[-1]
