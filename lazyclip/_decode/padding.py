"""Batches that frames fill only in part: rows that lack a camera, and margins around a frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._sources.kinds import open_all

Size = tuple[int, int]

# As `keep_aspect`, it puts all the padding above a frame and to its left.
TOP_LEFT = "top_left"


def fit_inside(height: int, width: int, box: Size) -> Size:
    scale = min(box[0] / height, box[1] / width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def corner_of(inner: Size, box: Size, keep_aspect: bool | str) -> Size:
    """Where a frame's first row and column lie in its box."""
    parts = 1 if keep_aspect == TOP_LEFT else 2
    return (box[0] - inner[0]) // parts, (box[1] - inner[1]) // parts


def pieces(
    reader: Reader, request: Request, keep_aspect: bool | str
) -> list[tuple[Reader, Request]]:
    """The request, divided by the size to decode at. Each piece's `among` marks its rows.

    If `among` marks no rows, the request's frames serve only to show what such frames are like.
    """
    among = np.ones(len(request.frames), bool) if request.among is None else request.among
    if not (keep_aspect and reader.size and len(request.frames)):
        return [(reader, request._replace(among=among))]
    used, firsts, which = np.unique(request.which, return_index=True, return_inverse=True)
    sizes = []
    for source, first in zip(open_all([request.videos[n] for n in used]), firsts, strict=True):
        ((video, _),) = source.split(source.resolve(request.frames[[first]]))
        sizes.append(fit_inside(*video.index.picture[:2], reader.size))
    found = []
    for size in dict.fromkeys(sizes):
        mine = np.array([each == size for each in sizes])[which]
        rows = among.copy()
        rows[among] = mine[: among.sum()]
        piece = request._replace(which=request.which[mine], frames=request.frames[mine], among=rows)
        found.append((reader.resized(size), piece))
    return found


def read_padded(
    reader: Reader, requests: Sequence[Request], keep_aspect: bool | str, device: Any = None
) -> list[torch.Tensor]:
    """Like `reader.read`, with zeros in the rows that `among` leaves out.

    With `keep_aspect`, each frame is fitted inside the reader's size, and padded with zeros.
    """
    by_size: dict[Size | None, list[tuple[int, Request]]] = {}
    for number, request in enumerate(requests):
        for own, piece in pieces(reader, request, keep_aspect):
            by_size.setdefault(own.size, []).append((number, piece))
    batches: dict[int, torch.Tensor] = {}
    for size, group in by_size.items():
        decoded = reader.resized(size).read([piece for _, piece in group], device)
        for (number, piece), frames in zip(group, decoded, strict=True):
            assert piece.among is not None
            channels, height, width = frames.shape[1:]
            whole = reader.size or (height, width)
            if number not in batches:
                batches[number] = frames.new_zeros((len(piece.among), channels, *whole))
            top, left = corner_of((height, width), whole, keep_aspect)
            inner = batches[number][..., top : top + height, left : left + width]
            rows = torch.from_numpy(np.flatnonzero(piece.among))
            if frames.dtype == torch.uint16:  # torch can't assign these by index.
                inner, frames = inner.view(torch.int16), frames.view(torch.int16)
            inner[rows] = frames[: len(rows)]
    return [batches[number] for number in range(len(requests))]
