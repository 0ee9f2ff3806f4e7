"""Tells whether a saved checkpoint or a memmap storage is still there. In doubt, it is."""

from __future__ import annotations

import hashlib
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazyclip._io import paths

# Where `dumps` puts the recorder's state, which differs from save to save.
_TRANSFORM_STATE = "transform.t"
_END_BYTES, _MOST_WITNESSES = 1 << 16, 64


def _digest(path: str) -> str:
    """Of a file's size and both ends. A zip, as from `torch.save`, ends in checksums of it all."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(_END_BYTES)
        file.seek(max(size - _END_BYTES, 0))
        return f"{size}-{hashlib.blake2b(head + file.read(), digest_size=16).hexdigest()}"


def _files_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [""]
    found = sorted(os.path.join(root, name) for root, _, names in os.walk(path) for name in names)
    telling = [file for file in found if os.path.basename(file) == _TRANSFORM_STATE]
    return [file[len(path) :] for file in (telling or found)[:_MOST_WITNESSES]]


class Place(NamedTuple):
    path: str
    host: str
    folder: str  # Where the videos were, to tell when a whole run has been moved.
    # Files, as suffixes of `path`, with their digests. It is replaced once none of them is left.
    witnesses: Sequence[Sequence[str]] = ()

    @classmethod
    def of(cls, path: str, folder: str) -> Place:
        return cls(path, socket.gethostname(), folder)

    @classmethod
    def parse(cls, fields: Any) -> Place | None:
        return cls(*fields) if fields else None

    def as_it_is(self) -> Place:
        return self._replace(witnesses=[[f, _digest(self.path + f)] for f in _files_in(self.path)])

    def is_at(self, path: str) -> bool:
        return path in map(os.path.realpath, paths.candidates(self.path))

    def is_there(self, folder: str) -> bool:
        """`folder` is where the hold that names this place was found."""
        replaced = False
        for path in paths.candidates(self.path):
            try:
                os.stat(path)
                if not self.witnesses or any(_has(path + f, d) for f, d in self.witnesses):
                    return True
                replaced = True
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                return True
        parents = map(os.path.dirname, paths.candidates(self.path))
        if self.host != socket.gethostname() and not any(map(os.path.isdir, parents)):
            return True  # It may be on a disk that only that host sees.
        return not replaced and folder not in map(os.path.realpath, paths.candidates(self.folder))


def _has(path: str, digest: str) -> bool:
    try:
        return _digest(path) == digest
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
