"""Where a video's bytes come from. A source keeps nothing open between calls."""

from __future__ import annotations

import errno
import hashlib
import io
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from lazyclip.errors import InvalidVideoError, VideoAccessError, VideoNotFoundError

# Part of the stored format: references hold fingerprints.
END_BYTES = 32 << 10


class AccessDenied(VideoAccessError):
    """A server refused this process's credentials."""


def is_shortage(error: BaseException) -> bool:
    """Of memory, threads or descriptors. That is a fact about the process, never about a file."""
    codes = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) in codes


@contextmanager
def naming_shortages(name: str) -> Iterator[None]:
    """Give a shortage the name of the file that was being read, and a remedy."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if not is_shortage(error) or "can't be read now" in str(error):
            raise
        if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
            raise MemoryError(
                f"{name} can't be read now: the process is out of memory. Free some, or raise its "
                "limit (`ulimit -v`), and try again."
            ) from error
        raise VideoAccessError(
            error.errno,
            f"{name} can't be read now: the process is out of threads or file descriptors. Close "
            "some, or raise its limits (`ulimit -u` and `ulimit -n`), and try again.",
        ) from error


class Stamp(NamedTuple):
    """Cheap to get, and different after any write. A copy may have another one."""

    size: int
    version: str


class ByteSource(ABC):
    name: str
    """What errors call it."""

    remote = False
    """Whether each read is a request, with its latency and its price."""

    path: str | None = None
    """Of a local file that holds these bytes, which FFmpeg and the native loop can read."""

    gap_bytes = 0
    """Reading across a gap this small is quicker, and cheaper, than another read."""

    def version(self) -> Stamp | None:
        """Frames may be served from memory for as long as this stays the same."""
        return self.stamp()

    @abstractmethod
    def stamp(self) -> Stamp: ...

    @abstractmethod
    def read_into(self, start: int, buffer: memoryview) -> int:
        """One ranged read. Returns the count of bytes, short only at the end of the file."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """A seekable file for a demuxer, which the caller closes."""

    def keep(self, start: int, count: int) -> None:  # noqa: B027
        """Have these bytes at hand for later reads, if each read is a request."""

    def kept_at(self, start: int) -> memoryview:
        return memoryview(b"")

    def read(self, start: int, count: int) -> bytes:
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: self.read_into(start, buffer)])


class LocalFile(ByteSource):
    path: str

    def __init__(self, path: str, *, name: str | None = None) -> None:
        self.path = path
        self.name = name or path

    def _explain(self, error: OSError) -> VideoAccessError:
        if is_shortage(error):
            with naming_shortages(self.name):
                raise error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return VideoNotFoundError(
                f"{self.name} does not exist. Check the path; if the data has moved, call "
                "lazyclip.relocate(old_prefix, new_prefix)."
            )
        return VideoAccessError(
            f"{self.name} can't be read: {error.strerror}. Check the file and its disk."
        )

    def stamp(self) -> Stamp:
        try:
            info = os.stat(self.path)
        except OSError as error:
            raise self._explain(error) from None
        if not stat.S_ISREG(info.st_mode):
            what = "a folder (directory)" if stat.S_ISDIR(info.st_mode) else "a pipe or a device"
            raise InvalidVideoError(f"{self.name} is {what}. Give the path of a video file.")
        return Stamp(info.st_size, f"{info.st_mtime_ns}:{info.st_ctime_ns}")

    def read_into(self, start: int, buffer: memoryview) -> int:
        try:
            with io.FileIO(self.path) as file:
                file.seek(start)
                done = 0
                while done < len(buffer) and (count := file.readinto(buffer[done:])):
                    done += count
                return done
        except OSError as error:
            raise self._explain(error) from None

    def open(self) -> BinaryIO:
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise self._explain(error) from None


class InMemory(ByteSource):
    def __init__(self, data: bytes, name: str = "<bytes>") -> None:
        self.name = name
        self._data = data

    def stamp(self) -> Stamp:
        return Stamp(len(self._data), "")

    def read_into(self, start: int, buffer: memoryview) -> int:
        part = memoryview(self._data)[start : start + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def open(self) -> BinaryIO:
        return io.BytesIO(self._data)


def fingerprint(source: ByteSource, size: int) -> bytes:
    """Eight bytes that a copy shares, from the file's size and both of its ends."""
    head = min(size, END_BYTES)
    tail = min(size - head, END_BYTES)
    source.keep(size - tail, tail)
    ends = source.read(0, head) + (source.read(size - tail, tail) if tail else b"")
    return hashlib.blake2b(size.to_bytes(8, "little") + ends, digest_size=8).digest()
