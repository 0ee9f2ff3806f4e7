"""Whether an array is colour, depth or labels. Pure.

What the user or the format states comes first, then dtype and shape. A name only settles what
those leave open, and only by whole words: `depthai_rgb` and `depth_camera_rgb` are colour.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyclip._observations import pictures
from lazyclip.errors import UsageError

# Labels are any 8-bit frames that must stay exact and unblended, so 8-bit depth too.
COLOUR, DEPTH, LABELS = "colour", "depth", "labels"
DEPTH_UNITS = ("m", "mm")

SMALLEST_SIDE = 16  # A smaller picture is more likely a table.
_WORDS = {
    COLOUR: re.compile(r"rgb|bgr|colou?rs?|ir|infrared|thermal"),
    DEPTH: re.compile(r".*depths?(map|image|img)?"),
    LABELS: re.compile(r".*(seg|segmentation|mask|label)s?(map|image|img)?"),
}
_DISTANCES = ("distance", "distances")


class StatedKinds(NamedTuple):
    """The user's choices."""

    by_name: Mapping[Any, str]
    depth_unit: str | None

    @classmethod
    def checked(cls, depth_unit: str | None, **names: Sequence[Any] | None) -> StatedKinds:
        """`names` has the user's list for each kind."""
        if depth_unit not in (None, *DEPTH_UNITS):
            raise UsageError(f"depth_unit must be one of {DEPTH_UNITS}, got {depth_unit!r}.")
        by_name: dict[Any, str] = {}
        for kind, given in names.items():
            for name in [given] if isinstance(given, str) else given or ():
                if by_name.setdefault(name, kind) != kind:
                    raise UsageError(f"{name!r} is named as {by_name[name]} and as {kind}.")
        return cls(by_name, depth_unit)


def suggested_by(name: str, is_8_bit: bool = True) -> str | None:
    """The kind of the name's last word that has one."""
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower()
    for word in reversed(re.findall(r"[a-z]+", spaced)):
        if word in _DISTANCES and not is_8_bit:
            return DEPTH
        for kind, pattern in _WORDS.items():
            if pattern.fullmatch(word):
                return kind
    return None


def kind_of(
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    stated: str | None = None,
    is_camera: bool = False,
) -> str | None:
    """Of rows of this shape. None if they are to be kept as numbers, as wide labels are."""
    axes = pictures.axes(shape)
    if axes is None or dtype.kind not in "iuf":
        return None
    if min(shape[axes.height], shape[axes.width]) < SMALLEST_SIDE and not (stated or is_camera):
        return None
    one_channel = axes.channels is None or shape[axes.channels] == 1
    said = stated or suggested_by(name, dtype == np.uint8)
    if dtype == np.uint8:
        return LABELS if said in (DEPTH, LABELS) else COLOUR
    is_16_bit = (dtype.kind, dtype.itemsize) == ("u", 2)
    if one_channel and (said == DEPTH or (is_16_bit and said is None)):
        return DEPTH
    if stated == DEPTH:
        raise UsageError(f"{name} is named as depth, but its shape {list(shape)} has 3 channels.")
    if dtype.kind == "f" and (axes.channels is not None or stated == COLOUR):
        return LABELS if said == LABELS else COLOUR
    return None


def usual_unit(dtype: np.dtype) -> str:
    """As in LeRobot."""
    return "m" if dtype.kind == "f" else "mm"


def height_axis(shape: tuple[int, ...], sizes: Collection[tuple[int, ...]]) -> int | None:
    """Of rows of numbers that have a value for each pixel of a camera, such as 32-bit labels."""
    return next((axis for axis in range(len(shape)) if shape[axis : axis + 2] in sizes), None)
