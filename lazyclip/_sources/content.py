"""Identifies a video's frames by what they are made from, alike in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from lazyclip._index.index import Index
from lazyclip._sources import catalog
from lazyclip._sources.frame_source import Video
from lazyclip._sources.unscanned import UnscannedFile
from lazyclip.errors import LazyClipError


def content_of(video: Video, version: Hashable, lasting: bool) -> bytes | None:
    """None if the frames can't be vouched for, as when the file has changed since it was indexed.

    Args:
        version: What `video.version()` gives now.
        lasting: Whether it must hold for later runs, and for copies. A local file is then scanned.
    """
    source, index = video.source, video.index
    packets: object
    if source.remote:
        packets = _packets(index) if index.verified else video.origin
    elif version is None:  # A recording's segment, which grows. No other has its name and lane.
        packets = video.name, video.stream, index.checksums[:1].tolist()
    elif not (source.path or isinstance(source, UnscannedFile)):
        packets = _packets(index) if version == video.origin else None
    elif video.origin is not None and not lasting:
        packets = (video.name, video.stream, version) if version == video.origin else None
    else:
        packets = _packets_on_disk(video)
    if packets is None:
        return None
    values = None if video.values is None else hashlib.blake2b(video.values.data).digest()
    facts = packets, len(index), index.codec, index.picture, values
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest()


def _packets(index: Index) -> bytes:
    digest = hashlib.blake2b(ascii(sorted(index.preambles.items())).encode(), digest_size=16)
    for column in index.checksums, index.sizes, index.packets:
        digest.update(column.astype("<i8").data)
    return digest.digest()


def _packets_on_disk(video: Video) -> bytes | None:
    """Those of the video, if its file still has them."""
    if not video.index.verified:
        catalog.scan_in_full(video)
    packets = _packets(catalog.best_known(video).index)
    try:
        _, current = catalog.describe(video.name, video.stream)
    except LazyClipError:
        return None  # Decoding will say what is wrong.
    return packets if _packets(current.index) == packets else None
