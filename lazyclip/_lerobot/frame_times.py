"""When a video shows each frame: from an MP4's header where that settles it, else by a scan.

FFmpeg gives display times only by reading every packet, and takes milliseconds to open a file.
The header's sample tables have the same times, for a few small reads.
"""

from __future__ import annotations

from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from lazyclip._codec.demux import open_container
from lazyclip._index import mp4
from lazyclip._index.index import KEY, Ints
from lazyclip._index.packets import HIDDEN
from lazyclip._io.locate import open_source
from lazyclip._io.source import ByteSource
from lazyclip._runtime.process import no_fork
from lazyclip._sources import catalog
from lazyclip._sources.address import Address
from lazyclip.errors import InvalidVideoError


class FrameTimes(NamedTuple):
    seconds: NDArray[np.float64]  # Ascending from 0.
    keyframes: Ints
    truncated: bool = False


def look(path: str) -> tuple[Address, FrameTimes]:
    address, video = catalog.identify(path, None, may_scan=False)
    if video is None:
        timeline = from_header(open_source(path))
        if timeline is not None:
            return address, timeline
        address, video = catalog.describe(path)
    return address, FrameTimes(
        video.index.seconds(), video.index.entry_frames, video.index.truncated
    )


def origin(path: str) -> float:
    """When the first frame is shown, by the file's own clock."""
    try:
        with no_fork(), open_container(open_source(path)) as container:
            stream = container.streams.best("video")
            return float((stream.start_time or 0) * (stream.time_base or 0)) if stream else 0.0
    except av.FFmpegError as error:
        raise InvalidVideoError(f"{path} can't be opened ({error}). Restore the file.") from error


def from_header(source: ByteSource) -> FrameTimes | None:
    """None unless this is a whole MP4 with one video track, which shows all its samples."""
    track = mp4.track(source, times_only=True)
    table = track.packets
    if table is None or table.truncated or not table.flags[0] & KEY:
        return None
    shown = np.sort(table.pts)
    if (table.flags & HIDDEN).any() or shown[0] < table.pts[0] or not np.diff(shown).all():
        return None
    keyframes = shown.searchsorted(np.sort(table.pts[table.flags == KEY]))
    return FrameTimes((shown - shown[0]) * (1 / track.timescale), keyframes)
