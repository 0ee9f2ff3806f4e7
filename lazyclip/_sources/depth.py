"""Depth videos, whose 12-bit codes stand for metres.

`Address.extra` is a stored format. Version 1, little-endian:

    version | frames in the file | whether the scale is logarithmic | nearest | farthest | shift
"""

from __future__ import annotations

import struct
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources import catalog
from lazyclip._sources.address import DEPTH_FILE, FILE, Address
from lazyclip._sources.frame_source import Video
from lazyclip.errors import InvalidVideoError

_EXTRA = struct.Struct("<BI?ddd")
_VERSION = 1
_TOP_CODE = 4095


class Scale(NamedTuple):
    logarithmic: bool
    nearest: float
    farthest: float
    shift: float

    def metres(self) -> NDArray[np.float32]:
        """The depth of each code."""
        if self.logarithmic:
            low, high = self.nearest + self.shift, self.farthest + self.shift
            depth = np.geomspace(low, high, _TOP_CODE + 1) - self.shift
        else:
            depth = np.linspace(self.nearest, self.farthest, _TOP_CODE + 1)
        return depth.clip(self.nearest, self.farthest).astype(np.float32)


def not_codes(path: str, pixel_format: str) -> InvalidVideoError:
    return InvalidVideoError(
        f"{path} should hold depth as gray12le, but holds {pixel_format}, so its metres are "
        "unknown. Restore the original video, or leave the camera out with cameras=."
    )


def address_of(file: Address, scale: Scale) -> Address:
    """`file` has its count of frames in `extra`."""
    frames = int.from_bytes(file.extra, "little")
    return file._replace(kind=DEPTH_FILE, extra=_EXTRA.pack(_VERSION, frames, *scale))


def open_depth(address: Address) -> Video:
    refuse_newer(f"The reference to {address.path}", address.extra[0], _VERSION)
    _, frames, *scale = _EXTRA.unpack(address.extra)
    codes = catalog.open_file(address._replace(kind=FILE, extra=frames.to_bytes(4, "little")))
    if not codes.index.codec.pixel_format.startswith("gray12"):
        raise not_codes(codes.name, codes.index.codec.pixel_format)
    return replace(codes, values=Scale(*scale).metres())
