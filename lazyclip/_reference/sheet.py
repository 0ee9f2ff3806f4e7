"""Lays frames out as a labelled contact sheet."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._sources.kinds import open_all
from lazyclip.errors import UsageError, printable

if TYPE_CHECKING:
    from PIL import Image

_GAP, _CAPTION, _FONT_SIZE = 4, 18, 12
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def thumbnail_size(height: int, width: int, longest: int) -> tuple[int, int]:
    scale = longest / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def to_rgb(frames: torch.Tensor) -> torch.Tensor:
    """Make `[N, C, H, W]` frames viewable. All but bytes is stretched over its finite range."""
    frames = frames[:, : 3 if frames.shape[1] > 2 else 1]
    if frames.dtype != torch.uint8:
        depth = frames.real.float().nan_to_num(0, 0, 0)
        frames = (255 * (depth - depth.min()) / (depth.max() - depth.min()).clamp(1e-9)).byte()
    return frames.expand(-1, 3, -1, -1)


def spread(request: Request, count: int) -> Request:
    """Up to `count` of the frames, evenly from the first to the last, in their own dtype."""
    total = len(request.frames)
    places = np.linspace(0, total - 1, min(count, total)).round().astype(np.int64)
    used, which = np.unique(request.which[places], return_inverse=True)
    return Request([request.videos[number] for number in used], which, request.frames[places])


def strip(request: Request, longest: int) -> tuple[list[torch.Tensor], list[str]]:
    """Thumbnails of the frames, and labels with their numbers and times."""
    _, height, width = Reader().formats(request)[0].shape
    (frames,) = Reader(size=thumbnail_size(height, width, longest)).read([request])
    sources, labels = open_all(request.videos), []
    for number, frame in zip(request.which, request.frames, strict=True):
        (seconds,) = sources[number].seconds(sources[number].resolve(frame[None]))
        labels.append(f"#{frame}  {seconds:.3f} s")
    return list(to_rgb(frames)), labels


def contact_sheet(
    frames: Sequence[torch.Tensor], labels: Sequence[str], columns: int
) -> Image.Image:
    """A grid of uint8 `[3, H, W]` frames, each above its label."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(_FONT_SIZE)
    labels = list(map(printable, labels))
    lines = [line for label in labels for line in label.splitlines()]
    width = max(*(frame.shape[2] for frame in frames), *(round(font.getlength(x)) for x in lines))
    picture_height = max(frame.shape[1] for frame in frames)
    height = picture_height + _CAPTION * max(label.count("\n") + 1 for label in labels)
    columns = min(columns, len(frames))
    rows = -(-len(frames) // columns)
    sheet = Image.new("RGB", (columns * (width + _GAP) + _GAP, rows * height + _GAP), "#202020")
    pen = ImageDraw.Draw(sheet)
    for place, (frame, label) in enumerate(zip(frames, labels, strict=True)):
        left, top = _GAP + place % columns * (width + _GAP), _GAP + place // columns * height
        sheet.paste(Image.fromarray(frame.permute(1, 2, 0).numpy()), (left, top))
        pen.multiline_text((left, top + frame.shape[1] + 1), label, "white", font)
    return sheet


def check_target(path: Path, sources: Sequence[str]) -> None:
    """A slip in the arguments must not put a picture over a video."""
    if path.suffix.lower() not in _PICTURE_SUFFIXES:
        raise UsageError(f"{path} is not a picture's name. End it in .png, .jpg or .webp.")
    if path.exists() and any(os.path.exists(s) and path.samefile(s) for s in sources):
        raise UsageError(f"{path} is one of the inputs. Choose another name for the picture.")
