"""Opens an address of any kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazyclip._io.progress import map_files
from lazyclip._sources import catalog
from lazyclip._sources.address import DEPTH_FILE, FILE, RECORDING, TABLE_IMAGES, Address
from lazyclip._sources.depth import open_depth
from lazyclip._sources.frame_source import FrameSource
from lazyclip._sources.images import ImageColumn
from lazyclip._sources.recording import open_recording
from lazyclip.errors import UsageError

_OPENERS: dict[int, Callable[[Address], FrameSource]] = {
    FILE: catalog.open_file,
    RECORDING: open_recording,
    DEPTH_FILE: open_depth,
    TABLE_IMAGES: ImageColumn,
}


def open_address(address: Address) -> FrameSource:
    source = catalog.opened().get(address)
    if source is None:
        if address.kind not in _OPENERS:
            raise UsageError(
                f"The reference to {address.path} comes from a newer lazyclip. Upgrade lazyclip."
            )
        source = _OPENERS[address.kind](address)
        catalog.keep_open(address, source)
    return source


def open_all(
    videos: Sequence[Address | FrameSource], threads: int | None = None
) -> list[FrameSource]:
    """Open addresses, in parallel where they need an index loaded or built."""
    found: list[Any] = [*map(catalog.opened().get, videos)]
    if None in found:
        pairs = list(zip(videos, found, strict=True))
        cold = list({v: None for v, k in pairs if k is None and isinstance(v, Address)})
        opened: dict[Any, Any] = dict(
            zip(cold, map_files(open_address, cold, threads), strict=True)
        )
        found = [known or opened.get(video, video) for video, known in pairs]
    return found
