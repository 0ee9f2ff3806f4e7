"""Turns paths into addresses and addresses into footage, scanning each file once.

An index is cached under two names. One is the file's path and stamp, for building new
references. The other is its content, so stored references need no scan after a copy or a move.
Once an index is in hand the file's identity needs no further check: each packet's checksum is
verified as it is read.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable

from lazyclip.errors import (
    LazyClipError,
    LazyClipWarning,
    UsageError,
    VideoChangedError,
    VideoNotFoundError,
)
from lazyclip.video import decoders, index_cache, limits, memory, paths
from lazyclip.video.address import FILE, UNKNOWN, Address
from lazyclip.video.footage import Footage, Video
from lazyclip.video.index import Index
from lazyclip.video.lru import Lru
from lazyclip.video.scan import scan
from lazyclip.video.source import Source, Stamp, fingerprint, open_source
from lazyclip.video.threads import after_fork

MEMORY_BYTES = 512 << 20

_open: Lru[Footage] = Lru(MEMORY_BYTES)
_fingerprints: Lru[bytes] = Lru(1 << 15)
_scanned: Lru[Address] = Lru(1 << 15)
_warned: set[str] = set()
_scan_locks: list[threading.Lock] = []


def _make_locks() -> None:
    _scan_locks[:] = [threading.Lock() for _ in range(256)]


_make_locks()
after_fork(_make_locks)


def relocate(old_prefix: paths.PathLike, new_prefix: paths.PathLike) -> None:
    """Look under `new_prefix` for the videos that references place under `old_prefix`.

    This holds for the process, and for workers that it starts afterwards. References are left
    as they are, and a file in the new place must have the content they were built on.
    """
    paths.add_move(old_prefix, new_prefix)
    _open.clear()


def clear_video_decoder_cache() -> None:
    """Close this process's idle decoders, and free the indexes and spare memory it holds."""
    memory.release()
    decoders.close_idle()
    _open.clear()


def _fingerprint(source: Source, stamp: Stamp) -> bytes:
    key = (source.name, stamp)
    found = _fingerprints.get(key)
    if found is None:
        found = fingerprint(source, stamp.size)
        _fingerprints.put(key, found)
    return found


def _video(source: Source, index: Index) -> Video:
    limits.FRAMES.check(len(index), source.name)
    limits.FRAME_PIXELS.check(index.picture.height * index.picture.width, source.name)
    if index.truncated and source.name not in _warned:
        _warned.add(source.name)
        warnings.warn(
            f"{source.name} is truncated, as after a crash or an unfinished copy. "
            f"Its first {len(index)} frames are whole, and are used.",
            LazyClipWarning,
            stacklevel=2,
        )
    return Video(source, index)


def _scan_and_store(source: Source, address: Address, stamp: Stamp, key: index_cache.Key) -> Index:
    index = scan(source, address.stream)
    if source.stamp() != stamp:
        raise VideoChangedError(
            f"{source.name} changed while it was being indexed. Wait until it is fully written."
        )
    content = (address.fingerprint, index.digest, address.stream)
    index_cache.store(index, key, content if index.digest != UNKNOWN else None)
    return index


def identify(path: str, stream: int | None, *, may_scan: bool) -> tuple[Address, Video | None]:
    """The address of what is at the absolute `path` now, and the video if it is indexed."""
    source = open_source(path)
    stamp = source.stamp()
    address = Address(path, stream, _fingerprint(source, stamp))
    key = (path, tuple(stamp), address.fingerprint, stream)
    with _scan_locks[hash(path) % len(_scan_locks)]:
        known = _scanned.get(key)
        if known and isinstance(video := _open.get(known), Video) and video.name == source.name:
            return known, video
        index = index_cache.load(key)
        if index is None:
            if not may_scan:
                return address, None
            index = _scan_and_store(source, address, stamp, key)
        address, video = address._replace(digest=index.digest), _video(source, index)
        _scanned.put(key, address)
        _open.put(address, video, min(video.nbytes, MEMORY_BYTES))
    return address, video


def describe(path: paths.PathLike, stream: int | None = None) -> tuple[Address, Video]:
    """Index the file at `path`, unless that is cached."""
    address, video = identify(paths.absolute(path), stream, may_scan=True)
    assert video is not None
    return address, video


def whereabouts(address: Address) -> str:
    """Where the file is, given the moves that `relocate` was told of."""
    places = paths.candidates(address.path)
    if len(places) == 1:
        return address.path
    existing = []
    for place in places:
        try:
            source = open_source(place)
            if address.fingerprint in (UNKNOWN, _fingerprint(source, source.stamp())):
                return place
        except VideoNotFoundError:
            continue
        except LazyClipError:
            pass
        existing.append(place)
    return (existing or places)[0]


def open_file(address: Address) -> Video:
    """The video file at an address, which must still have the content it had."""
    path = whereabouts(address)
    source = open_source(path)
    if address.digest != UNKNOWN:
        index = index_cache.load((address.fingerprint, address.digest, address.stream))
        if index is not None:
            return _video(source, index)
    if address.fingerprint in (UNKNOWN, _fingerprint(source, source.stamp())):
        found, video = describe(path, address.stream)
        if UNKNOWN in (address.digest, found.digest) or address.digest == found.digest:
            return video
    raise VideoChangedError(
        f"{source.name} has changed since the reference was built, so its frames may be other "
        "ones. Restore the original file, or rebuild the references."
    )


_openers: dict[int, Callable[[Address], Footage]] = {FILE: open_file}


def register_kind(kind: int, opener: Callable[[Address], Footage]) -> None:
    _openers[kind] = opener


def already_open(address: Address) -> Footage | None:
    return _open.get(address)


def open_footage(address: Address) -> Footage:
    footage = _open.get(address)
    if footage is None:
        if address.kind not in _openers:
            raise UsageError(
                f"The reference to {address.path} comes from a newer lazyclip. Upgrade lazyclip."
            )
        footage = _openers[address.kind](address)
        _open.put(address, footage, min(footage.nbytes, MEMORY_BYTES))
    return footage
