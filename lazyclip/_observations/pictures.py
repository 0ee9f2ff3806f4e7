"""Which axes of an array are a picture's height, width and channels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

GRAY_OR_RGB = (1, 3)


class Axes(NamedTuple):
    height: int
    width: int
    channels: int | None


CHANNELS_FIRST, CHANNELS_LAST, NO_CHANNELS = Axes(1, 2, 0), Axes(0, 1, 2), Axes(0, 1, None)


def axes(
    shape: Sequence[int],
    prefer: Literal["first", "last"] = "last",
    channels: Collection[int] = GRAY_OR_RGB,
) -> Axes | None:
    """The axes of one picture, or None if the shape is not that of a picture.

    Args:
        shape: `[H, W]`, `[H, W, C]` or `[C, H, W]`.
        prefer: Where the channels are if both ends could be: first in torch, and last elsewhere.
        channels: The counts of channels that the caller accepts.
    """
    if len(shape) == 2:
        return NO_CHANNELS
    if len(shape) != 3:
        return None
    first, last = shape[0] in channels, shape[2] in channels
    if first and (prefer == "first" or not last):
        return CHANNELS_FIRST
    return CHANNELS_LAST if last else None


def likely_height(shape: Sequence[int], avoid: int = -1) -> int | None:
    """The axis of the height in any array of pictures. The width is the axis after it.

    Neither is the axis to `avoid`. Of the others, they are the pair whose shorter side is longest.
    """

    def likelihood(height: int) -> tuple[int, bool, int]:
        return min(shape[height : height + 2]), shape[height] == shape[height + 1], height

    choices = [height for height in range(len(shape) - 1) if avoid not in (height, height + 1)]
    return max(choices, key=likelihood, default=None)
