"""A source behind a URL: retries, and the check that every byte comes from one version."""

from __future__ import annotations

import hashlib
import io
import random
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from lazyclip._io import replies, stores
from lazyclip._io.ranges import BLOCK_BYTES, RangeCache
from lazyclip._io.replies import Denied, Failure, Missing, Reply, Throttled, Transient
from lazyclip._io.source import END_BYTES, AccessDenied, ByteSource, Stamp
from lazyclip._runtime.lru import Lru
from lazyclip._runtime.process import per_process, warn_once
from lazyclip._runtime.settings import REMOTE_ATTEMPTS
from lazyclip.errors import LazyClipError, VideoAccessError, VideoChangedError, VideoNotFoundError

R = TypeVar("R")

FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 30.0
_QUOTA_WAIT_SECONDS = 900  # In all, for one request: three of the Hub's windows.
_FILE_BUFFER_BYTES = 256 << 10
# Part of the stored format: it marks a reference's digest as that of a stamp, not of packets.
_TAG_MARK = b"\xffv1"

_random = random.SystemRandom()  # Differs between forked workers, and uses no seeded state.
# Whole files, from servers that ignore Range.
_whole = per_process(lambda: Lru[bytes](4 * replies.WHOLE_BYTES), inherited=True)


def tag_of(stamp: Stamp) -> bytes:
    """Eight bytes that stand for one version of an object."""
    text = f"{stamp.size}:{stamp.version}".encode(errors="replace")
    return _TAG_MARK + hashlib.blake2b(text, digest_size=8 - len(_TAG_MARK)).digest()


def is_tag(digest: bytes) -> bool:
    return digest.startswith(_TAG_MARK)


def release() -> None:
    _whole().clear()
    stores.forget()


def changed(url: str) -> VideoChangedError:
    return VideoChangedError(
        f"{url} has changed since the reference was built (its size, ETag or date differs), so "
        "its frames may be other ones. Restore it, or rebuild the references. If it was only "
        "uploaded again, call lazyclip.relocate(prefix, prefix) to accept it as a copy."
    )


def _explain(url: str, failure: Failure, attempts: int) -> VideoAccessError:
    if isinstance(failure, Missing):
        return VideoNotFoundError(
            f"{url} does not exist ({failure}). Check the URL; if the data has moved, call "
            "lazyclip.relocate(old_prefix, new_prefix)."
        )
    if isinstance(failure, Throttled):
        return VideoAccessError(
            f"{url} can't be read: the server's quota of requests is spent ({failure}) for more "
            f"than the {_QUOTA_WAIT_SECONDS} s that lazyclip waits. Log in, or download the data."
        )
    stores.forget(url)  # The user may now correct the configuration.
    if isinstance(failure, Denied):
        remedy = "Check this process's credentials."
        if url.startswith("http"):
            remedy += (
                " References don't hold a URL's signature or password: pass a fresh URL to "
                "VideoClipRef.from_file once in this process."
            )
        return AccessDenied(f"{url}: access is denied ({failure}). {remedy}")
    if isinstance(failure, Transient):
        return VideoAccessError(
            f"{url} can't be read after {attempts} attempts: {failure}. Check the server and the "
            "network, or raise LAZYCLIP_REMOTE_ATTEMPTS or LAZYCLIP_REMOTE_TIMEOUT."
        )
    return VideoAccessError(
        f"{url} can't be read: {failure}. Check the URL and the server, or download the file."
    )


def _retrying(url: str, request: Callable[[stores.Store], R]) -> R:
    store, attempts = stores.store_for(url), REMOTE_ATTEMPTS.value
    attempt, waited = 1, 0.0
    while True:
        try:
            return request(store)
        except LazyClipError:
            raise
        except Exception as error:
            replies.raise_if_short(error, url)
            failure = error if isinstance(error, Failure) else store.classify(error)
        if isinstance(failure, Throttled):
            wait = failure.wait_seconds + 1  # The server rounds down.
            waited += wait
            if waited > _QUOTA_WAIT_SECONDS:
                break
            until = time.time() + wait
            warn_once(
                ("quota", until // 60),
                f"{url}: the server's quota of requests is spent. Waiting {wait:.0f} s, until "
                f"{time.ctime(until)}. To avoid such waits, log in, or download the data.",
            )
        elif isinstance(failure, Transient) and attempt < attempts:
            backoff = FIRST_WAIT_SECONDS * 2 ** min(attempt - 1, 16) * _random.uniform(0.5, 1)
            wait = min(max(backoff, failure.wait_seconds), _LONGEST_WAIT_SECONDS)
            attempt += 1
        else:
            break
        time.sleep(wait)
    # Raised out here, so that the library's exception, which may quote a secret, is not chained.
    raise _explain(url, failure, attempt)


def list_urls(folder: str) -> list[str]:
    try:
        return sorted(_retrying(folder, lambda store: store.list(folder)))
    except (VideoNotFoundError, AccessDenied):
        return []


class RemoteSource(ByteSource):
    """One look at an object: the first response fixes its version, and any other is an error."""

    remote = True
    gap_bytes = 64 << 10

    def __init__(self, url: str) -> None:
        self.name = url
        self._stamp: Stamp | None = None
        self._tag: bytes | None = None
        self._kept: list[tuple[int, bytes]] = []

    def _accept(self, stamp: Stamp) -> None:
        if stamp != self._stamp:
            if self._tag not in (None, tag_of(stamp)):
                raise changed(self.name)
            self._stamp, self._tag = stamp, tag_of(stamp)

    def version(self) -> None:
        return None  # Asking would cost the request that a cache is there to save.

    def _request(self, start: int, stop: int) -> Reply:
        reply = _retrying(self.name, lambda store: store.get(self.name, start, stop))
        if not reply.data and self._stamp and start >= self._stamp.size == reply.stamp.size:
            return reply  # Past the end, where servers don't say the version.
        self._accept(reply.stamp)
        if len(reply.data) == reply.stamp.size > stop - start:
            _whole().put((self.name, tag_of(reply.stamp)), reply.data, len(reply.data))
            server = "/".join(self.name.split("/")[:3])
            warn_once(
                ("ranges", server),
                f"The server of {server} ignores Range requests, so whole files are fetched. "
                "Serve them from one that supports ranges.",
            )
        return reply

    def _fetch(self, start: int, stop: int) -> bytes:
        """One request, unless the server caps the length of its responses."""
        whole = _whole().get((self.name, self._tag))
        if whole:
            return whole[start:stop]
        parts = []
        while start < stop:
            reply = self._request(start, stop)
            parts.append(reply.data[start - reply.start : stop - reply.start])
            if not parts[-1]:
                break
            start, stop = start + len(parts[-1]), min(stop, reply.stamp.size)
        return b"".join(parts)

    def stamp(self) -> Stamp:
        if self._stamp is None:
            stores.links().put(self.name, "")  # An old link leads to the old version.
            # A GET, because a signed URL allows no HEAD, and the first bytes are wanted next.
            reply = self._request(0, END_BYTES)
            self._kept.append((0, reply.data[:END_BYTES]))
            return reply.stamp
        return self._stamp

    def kept_at(self, start: int) -> memoryview:
        """The bytes from `start` on that are at hand without a request, if any."""
        parts = (memoryview(data)[start - at :] for at, data in self._kept if at <= start)
        return max(parts, key=len, default=memoryview(b""))

    def keep(self, start: int, count: int) -> None:
        """Have these bytes at hand for later reads."""
        stop = min(start + count, self.stamp().size)
        while start < stop and (part := self.kept_at(start)):
            start += len(part)
        stop = min([stop, *(at for at, data in self._kept if start < at < stop <= at + len(data))])
        if start < stop:
            self._kept.append((start, self._fetch(start, stop)))

    @property
    def is_whole(self) -> bool:
        """Whether the server sent the whole file unasked."""
        return _whole().get((self.name, self._tag)) is not None

    def read(self, start: int, count: int) -> bytes:
        stop = min(start + count, self.stamp().size)
        parts: list[Any] = []
        while start < stop:
            part = self.kept_at(start)[: stop - start] or self._fetch(start, stop)
            if not part:
                raise changed(self.name)
            parts.append(part)
            start += len(part)
        return b"".join(parts)

    def read_into(self, start: int, buffer: memoryview) -> int:
        data = self.read(start, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def open(self) -> BinaryIO:
        self.stamp()
        return io.BufferedReader(RemoteFile(self), _FILE_BUFFER_BYTES)


class IndexedSource(RemoteSource):
    """The source of an indexed video. It keeps no bytes in memory, and uses the disk cache.

    With `strict`, only the version that `tag` stands for will do. Without, any will, for the
    caller has checksums.
    """

    def __init__(self, url: str, fingerprint: bytes, tag: bytes | None, *, strict: bool) -> None:
        super().__init__(url)
        self.fingerprint, self._tag, self._strict = fingerprint, tag, strict

    def _accept(self, stamp: Stamp) -> None:
        if self._strict:
            super()._accept(stamp)
        elif stamp != self._stamp:
            self._stamp, self._tag = stamp, tag_of(stamp)

    def stamp(self) -> Stamp:
        return self._stamp or self._request(0, 1).stamp

    def read(self, start: int, count: int) -> bytes:
        cache = RangeCache.configured()
        if cache is None or not count:
            return self._fetch(start, start + count)
        tag = self._tag or tag_of(self.stamp())
        first, last = start // BLOCK_BYTES, (start + count - 1) // BLOCK_BYTES
        name = (self.name, self.fingerprint, tag)
        blocks = {number: cache.get((name, number)) for number in range(first, last + 1)}
        missing = [number for number, block in blocks.items() if block is None]
        if missing:
            data = self._fetch(missing[0] * BLOCK_BYTES, (missing[-1] + 1) * BLOCK_BYTES)
            for number in missing:
                at = (number - missing[0]) * BLOCK_BYTES
                blocks[number] = block = data[at : at + BLOCK_BYTES]
                if block and self._tag == tag:
                    cache.put((name, number), block)
        skip = start - first * BLOCK_BYTES
        return b"".join(filter(None, blocks.values()))[skip : skip + count]


class RemoteFile(io.RawIOBase):
    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._source.stamp().size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._source.stamp().size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, self._source.stamp().size - self._position)
        count = self._source.read_into(self._position, memoryview(buffer).cast("B")[:wanted])
        self._position += count
        return count
