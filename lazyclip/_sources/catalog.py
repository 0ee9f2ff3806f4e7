"""Turns paths into addresses and addresses into videos, scanning each file once.

An index is cached under two names. One is the file's path and stamp, for building new
references. The other is its content, so stored references need no scan after a copy or a move.
Once an index is in hand the file's identity needs no further check: each packet's checksum is
verified as it is read.

A remote MP4 is indexed from its sample tables, and has no checksums. A tag of the object's version
then stands in for the digest, and every response must match it. So is a local MP4 that a dataset
names, whose rows were placed by those tables.
"""

from __future__ import annotations

import threading
import uuid
from dataclasses import replace
from typing import Any

import numpy as np

from lazyclip._codec import decoders
from lazyclip._index import cache as index_cache
from lazyclip._index.download import scan_copy
from lazyclip._index.header import index_from_tables
from lazyclip._index.index import KEY, Index
from lazyclip._index.scan import scan
from lazyclip._io import paths, remote
from lazyclip._io.locate import open_source
from lazyclip._io.remote import IndexedSource, RemoteSource
from lazyclip._io.source import (
    END_BYTES,
    ByteSource,
    Stamp,
    fingerprint,
    is_shortage,
    naming_shortages,
)
from lazyclip._runtime import cache_folder, memory
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.process import per_process, warn_once
from lazyclip._runtime.settings import MAX_FRAME_PIXELS, MAX_FRAMES
from lazyclip._sources import segment_index
from lazyclip._sources.address import FILE, UNKNOWN, Address
from lazyclip._sources.frame_source import FrameSource, Video
from lazyclip._sources.unscanned import UnscannedFile
from lazyclip.errors import (
    InvalidVideoError,
    LazyClipError,
    VideoChangedError,
    VideoNotFoundError,
)

MEMORY_BYTES = 512 << 20
# The fingerprint has fetched all of a remote file this small, so a scan is free.
SCANNED_UP_TO_BYTES = 2 * END_BYTES
# How many keyframes from the start the first listed one is looked for, on behalf of old references.
_MOST_UNLISTED = 64
_MISCOUNT = "last-miscount"

opened = per_process(lambda: Lru[FrameSource](MEMORY_BYTES), inherited=True)
_fingerprints = per_process(lambda: Lru[bytes](1 << 15), inherited=True)
_scanned = per_process(lambda: Lru[Address](1 << 15), inherited=True)
# The stamp that each video of a dataset had when this job opened the dataset.
_expected = per_process(dict[str, Stamp], inherited=True)
_scan_locks = per_process(lambda: [threading.Lock() for _ in range(256)])


def relocate(old_prefix: paths.PathLike, new_prefix: paths.PathLike) -> None:
    """Look under `new_prefix` for the videos that references place under `old_prefix`.

    This holds for the process, and for workers that it starts afterwards. References are left
    as they are, and a file in the new place must have the content they were built on.
    """
    paths.add_move(old_prefix, new_prefix)
    opened().clear()


def clear_video_decoder_cache() -> None:
    """Close this process's idle decoders, and free the indexes and spare memory it holds."""
    memory.release()
    decoders.close_idle()
    remote.release()
    opened().clear()


def _fingerprint(source: ByteSource, stamp: Stamp) -> bytes:
    key = (source.name, stamp)
    found = _fingerprints().get(key)
    if found is None or not stamp.version:
        found = fingerprint(source, stamp.size)
        _fingerprints().put(key, found)
    return found


def _tag(source: ByteSource, stamp: Stamp) -> bytes:
    """What stands in for a digest, if anything does."""
    return remote.tag_of(stamp) if source.remote and stamp.version else UNKNOWN


def _video(source: ByteSource, index: Index, address: Address, tag: bytes | None) -> Video:
    """`tag` is the version of a remote file, if it is known."""
    MAX_FRAMES.check(len(index), source.name)
    MAX_FRAME_PIXELS.check(index.picture.height * index.picture.width, source.name)
    if index.truncated:
        warn_once(
            source.name,
            f"{source.name} is truncated, as after a crash or an unfinished copy. "
            f"Its first {len(index)} frames are whole, and are used.",
        )
    if not source.remote:
        return Video(source, index, stream=address.stream)
    source = IndexedSource(source.name, address.fingerprint, tag, strict=not index.verified)
    origin = None if address.digest == UNKNOWN else (source.name, address.stream, address.digest)
    return Video(source, index, stream=address.stream, origin=origin)


def _build_index(
    source: ByteSource, stream: int | None, stamp: Stamp, may_scan: bool
) -> Index | None:
    if isinstance(source, RemoteSource):
        at_hand = stamp.size <= SCANNED_UP_TO_BYTES or source.is_whole
        index = None if at_hand else index_from_tables(source, stream)
        return scan_copy(source, stream) if index is None and may_scan else index
    return _scan_local(source, stream, stamp) if may_scan else None


def _scan_local(source: ByteSource, stream: int | None, stamp: Stamp) -> Index:
    index = segment_index.of_delta_file(source) or scan(source, stream)
    if source.stamp() != stamp:
        raise VideoChangedError(
            f"{source.name} changed while it was being indexed. Wait until it is fully written."
        )
    return index


def _key(address: Address, stamp: Stamp) -> index_cache.Key:
    return address.path, tuple(stamp), address.fingerprint, address.stream


def _store(index: Index, address: Address, stamp: Stamp) -> Index:
    """Return the cache's copy, which processes share. `address` has the file's tag, if any."""
    for digest in {address.digest, index.digest} - {UNKNOWN} or {UNKNOWN}:
        content = (address.fingerprint, digest, address.stream)
        index_cache.store(index, _key(address, stamp), None if digest == UNKNOWN else content)
    cached = index_cache.load(_key(address, stamp))
    return cached if cached and cached.verified >= index.verified else index


def _scan_lock(path: str) -> threading.Lock:
    return _scan_locks()[hash(path) % len(_scan_locks())]


def identify(path: str, stream: int | None, *, may_scan: bool) -> tuple[Address, Video | None]:
    """The address of what is at the absolute `path` now, and the video if it is indexed.

    A remote MP4 is indexed even without `may_scan`, where its sample tables are enough.
    """
    return _identify(open_source(path), stream, may_scan)


def _identify(
    source: ByteSource, stream: int | None, may_scan: bool
) -> tuple[Address, Video | None]:
    stamp = source.stamp()
    address = Address(source.name, stream, _fingerprint(source, stamp), _tag(source, stamp))
    key = _key(address, stamp)
    with _scan_lock(source.name), naming_shortages(source.name):
        known = _scanned().get(key)
        video = opened().get(known)
        if known and isinstance(video, Video) and video.name == source.name:
            return known, video
        index = index_cache.load(key)
        if index is None or not (index.verified or source.remote):
            index = _build_index(source, stream, stamp, may_scan)
            if index is None:
                return address, None
            index = _store(index, address, stamp)
        if index.digest != UNKNOWN:
            address = address._replace(digest=index.digest)
        video = _video(source, index, address, remote.tag_of(stamp))
        _scanned().put(key, address)
        keep_open(address, video)
    return address, video


def best_known(video: Video) -> Video:
    """`video`, or the one that `scan_in_full` has put in its place."""
    return video.scanned or video


def scan_in_full(video: Video) -> None:
    """Scan a video whose sample tables will no longer do."""
    held = video.source
    assert isinstance(held, IndexedSource | UnscannedFile)
    with _scan_lock(video.name), naming_shortages(video.name):
        if video.scanned:
            return
        stamp, source = held.stamp(), open_source(video.name)
        if source.stamp() != stamp or _fingerprint(source, stamp) != held.fingerprint:
            raise remote.changed(video.name) if source.remote else _changed(video.name)
        address = Address(video.name, video.stream, held.fingerprint, _tag(source, stamp))
        if isinstance(held, UnscannedFile) and _was_written(held.first_stamp, stamp):
            video.scanned = _as_it_was(source, address, held.first_stamp, video.values)
            return
        index = index_cache.load(_key(address, stamp))  # Another process may have scanned it.
        if index is None or not index.verified:
            if isinstance(source, RemoteSource):
                index = scan_copy(source, video.index.stream)
            else:
                index = _scan_local(source, video.index.stream, stamp)
        index = _store(index, address, stamp)
        before, after = (known.offsets[known.packets] for known in (video.index, index))
        # A table that only had the order wrong gave no frame: `inspection` sees to that.
        if not np.array_equal(np.sort(before), np.sort(after)):
            opened().clear()
            _note_miscount()
            raise InvalidVideoError(
                f"{video.name} has {len(index)} frames, but its sample tables list "
                f"{len(video.index)}, so frames read from it so far may be misnumbered. It is now "
                "fully indexed: rebuild the references."
            )
        scanned = _video(source, index, address, remote.tag_of(stamp))
        video.scanned = replace(video, source=scanned.source, index=index)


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
        except LazyClipError as error:
            if is_shortage(error):
                raise
        existing.append(place)
    return (existing or places)[0]


def open_file(address: Address) -> Video:
    """The video file at an address, which must still have the content it had."""
    with naming_shortages(address.path):
        video = _reopen(address)
    # A dataset's rows were placed by the header's count of frames, without a scan.
    counted = int.from_bytes(address.extra, "little")
    if address.kind == FILE and address.extra and len(video.index) != counted:
        _note_miscount()
        raise InvalidVideoError(
            f"{video.name} has {len(video.index)} frames, but its header counts {counted}, so the "
            "dataset's rows can't be matched to them. Re-encode it, or load the dataset again now "
            "that the file is indexed."
        )
    return video


def _note_miscount() -> None:
    cache_folder.store(_MISCOUNT, uuid.uuid4().bytes)


def last_miscount() -> bytes:
    """Changes whenever a scan belies a header, so that what was cached from headers lapses."""
    return cache_folder.load(_MISCOUNT) or b""


def _unscanned(source: ByteSource, address: Address, stamp: Stamp) -> Video | None:
    """A dataset's local video by its sample tables, unless it has been scanned or needs to be."""
    with _scan_lock(source.name):
        index = index_cache.load(_key(address, stamp))
        if index is None and stamp.size > SCANNED_UP_TO_BYTES:
            index = index_from_tables(source, address.stream)
            index = index and _store(index, address, stamp)
    if index is None or index.verified or len(index) != int.from_bytes(address.extra, "little"):
        return None
    return _video(UnscannedFile(source, stamp, address.fingerprint), index, address, None)


def expect(stamps: dict[str, Stamp]) -> None:
    """Have files that are read without checksums refused, if they no longer have these stamps."""
    if any(_expected().get(path, stamp) != stamp for path, stamp in stamps.items()):
        opened().clear()
    _expected().update(stamps)


def _was_written(before: Stamp, now: Stamp) -> bool:
    """By the time of modification alone. A new link or new permissions change no bytes."""
    return before.version.partition(":")[0] != now.version.partition(":")[0]


def _as_it_was(source: ByteSource, address: Address, stamp: Stamp, values: Any = None) -> Video:
    """A file that was written to can still be read if its checksums were taken before that."""
    index = index_cache.load(_key(address, stamp))
    if index is None or not index.verified:
        raise VideoChangedError(
            f"{source.name} was written to after its dataset was opened, so its frames may be "
            "other ones. If that was intended, open the dataset again."
        )
    return replace(_video(source, index, address, None), values=values)


def _changed(name: str) -> VideoChangedError:
    return VideoChangedError(
        f"{name} has changed since the reference was built, so its frames may be other ones. "
        "Restore the original file, or rebuild the references."
    )


def _without_digest(source: ByteSource, address: Address, stamp: Stamp) -> Video:
    expected = _expected().get(source.name, stamp) if address.extra else stamp
    if _was_written(expected, stamp):
        return _as_it_was(source, address, expected)
    video = _unscanned(source, address, stamp) if address.extra else None
    video = video or _identify(source, address.stream, may_scan=True)[1]
    assert video is not None
    return replace(video, origin=stamp)


def _reopen(address: Address) -> Video:
    path = whereabouts(address)
    source = open_source(path)
    digest = address.digest
    tagged = paths.is_url(address.path) and remote.is_tag(digest)
    if tagged and (path != address.path or paths.replaced_in_place(path)):
        digest, tagged = UNKNOWN, False  # A copy has a version of its own.
    if digest != UNKNOWN:
        index = index_cache.load((address.fingerprint, digest, address.stream))
        if index is not None:
            return _video(source, index, address, digest if tagged else None)
    stamp = source.stamp()
    if tagged and digest != _tag(source, stamp):
        raise remote.changed(source.name)
    if address.fingerprint in (UNKNOWN, _fingerprint(source, stamp)):
        if digest == UNKNOWN and not source.remote:
            return _without_digest(source, address._replace(path=source.name), stamp)
        _, video = _identify(source, address.stream, may_scan=True)
        assert video is not None
        if tagged or digest == UNKNOWN or video.index.digest in (UNKNOWN, digest):
            return video
        # Earlier releases began a video at the first keyframe that its container listed. Their
        # references have the digest of the frames from there on, and keep meaning those.
        keyframes = video.index.flags[video.index.packets] & KEY
        for first in np.flatnonzero(keyframes)[:_MOST_UNLISTED].tolist():
            index = video.index.from_frame(first)
            if index.digest == digest:
                index_cache.store(index, (address.fingerprint, digest, address.stream), None)
                return replace(video, index=index)
    raise _changed(source.name)


def keep_open(address: Address, source: FrameSource) -> None:
    opened().put(address, source, min(source.nbytes, MEMORY_BYTES))
