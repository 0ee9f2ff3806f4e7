"""Sizes past which work is refused before anything is allocated."""

from __future__ import annotations

import os
from dataclasses import dataclass

from lazyclip.errors import UsageError


@dataclass(frozen=True)
class Limit:
    """A bound that an environment variable adjusts, so that workers inherit it."""

    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        try:
            return int(float(text)) if text else self.default
        except (ValueError, OverflowError):
            raise UsageError(f"{self.variable} is {text!r}. Set it to a number.") from None

    def check(self, amount: int, subject: str, remedy: str = "") -> None:
        if amount > self.value:
            raise UsageError(
                f"{subject}: {amount:,} {self.unit} is over the limit of {self.value:,}. "
                f"{remedy}To allow it, raise the environment variable {self.variable}."
            )


def _physical_memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 64 << 30


FRAME_PIXELS = Limit("LAZYCLIP_MAX_FRAME_PIXELS", 16384 * 8192, "pixels per frame")
FRAMES = Limit("LAZYCLIP_MAX_FRAMES", 50_000_000, "frames")
DECODE_BYTES = Limit("LAZYCLIP_MAX_DECODE_BYTES", _physical_memory(), "bytes in one call")
