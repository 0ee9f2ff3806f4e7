"""Every setting. They live in the environment, so that workers inherit them."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

from lazyclip.errors import UsageError


@dataclass(frozen=True)
class Number:
    variable: str
    default: float
    unit: str
    lowest: float = 0

    @property
    def exact(self) -> float:
        text = os.environ.get(self.variable)
        try:
            value = float(text) if text else self.default
        except ValueError:
            value = math.nan
        if not self.lowest <= value < math.inf:
            raise UsageError(
                f"{self.variable} is {text!r}. Set it to a number, at least {self.lowest}."
            )
        return value

    @property
    def value(self) -> int:
        return int(self.exact)

    def check(self, amount: int, subject: str, remedy: str = "") -> None:
        """Refuse work past this limit, before anything is allocated."""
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


MAX_FRAME_PIXELS = Number("LAZYCLIP_MAX_FRAME_PIXELS", 16384 * 8192, "pixels per frame")
MAX_FRAMES = Number("LAZYCLIP_MAX_FRAMES", 50_000_000, "frames")
MAX_EPISODES = Number("LAZYCLIP_MAX_EPISODES", 2_000_000, "episodes or tasks")
MAX_DECODE_BYTES = Number("LAZYCLIP_MAX_DECODE_BYTES", _physical_memory(), "bytes in one call")
CACHE_FOLDER_BYTES = Number("LAZYCLIP_CACHE_FOLDER_BYTES", 20_000_000_000, "bytes")
IMAGE_CACHE_BYTES = Number("LAZYCLIP_IMAGE_CACHE_BYTES", 1 << 30, "bytes")

REMOTE_CONCURRENCY = Number("LAZYCLIP_REMOTE_CONCURRENCY", 64, "requests", lowest=1)
REMOTE_ATTEMPTS = Number("LAZYCLIP_REMOTE_ATTEMPTS", 8, "attempts", lowest=1)
REMOTE_TIMEOUT = Number("LAZYCLIP_REMOTE_TIMEOUT", 15, "seconds", lowest=0.01)
RANGE_CACHE_BYTES = Number("LAZYCLIP_RANGE_CACHE_BYTES", 0, "bytes")


def cache_root() -> Path:
    if named := os.environ.get("LAZYCLIP_CACHE"):
        return Path(os.path.expanduser(named))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lazyclip")


def range_cache_folder() -> Path:
    named = os.environ.get("LAZYCLIP_RANGE_CACHE")
    return Path(os.path.expanduser(named)) if named else cache_root()
