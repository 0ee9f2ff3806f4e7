"""Paths as references hold them: absolute, shortened when long, redirected when moved."""

from __future__ import annotations

import hashlib
import json
import os
import re
from urllib.parse import urlsplit
from urllib.request import url2pathname

from lazyclip._io import urls
from lazyclip._runtime import cache_folder
from lazyclip._runtime.process import per_process, warn_once
from lazyclip._runtime.settings import cache_root
from lazyclip.errors import UsageError, VideoNotFoundError

PathLike = str | bytes | os.PathLike

DIGEST_BYTES = 16

# In the environment, so that spawned workers inherit it.
_MOVES = "LAZYCLIP_RELOCATE"
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")

_long_paths = per_process(dict[bytes, bytes], inherited=True)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def absolute(path: PathLike) -> str:
    """The form of `path` that means the same file from any working directory.

    A URL loses its secrets, which this process remembers.
    """
    if not isinstance(path, PathLike):
        raise UsageError(f"Expected the path or URL of a video, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if "\0" in text:
        raise UsageError("Expected the path or URL of a video, got text with a NUL byte in it.")
    if text.startswith("file://"):
        text = url2pathname(urlsplit(text).path)
    if is_url(text):
        return urls.public(text)
    if urls.holds_secret(text) and not os.path.lexists(text):
        raise urls.mistyped(
            text, "is malformed. Pass it as a str, not a Path, that starts like https://host/."
        )
    if text.startswith("~") and not os.path.lexists(text):
        text = os.path.expanduser(text)
    if os.pardir in text.split(os.sep):
        # "link/.." is the parent of the link's target, which abspath gets wrong.
        folder, name = os.path.split(text)
        text = os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(text)


def _digest(path: bytes) -> bytes:
    return hashlib.blake2b(path, digest_size=DIGEST_BYTES).digest()


def remember(path: str) -> None:
    """Let this process resolve the digest of a path, whatever the cache folder lists."""
    _long_paths()[_digest(os.fsencode(path))] = os.fsencode(path)


def shorten(path: bytes) -> bytes:
    """Return a digest that `lengthen` resolves, in this process or through the cache folder."""
    digest = _digest(path)
    _long_paths()[digest] = path
    name = f"paths/{digest.hex()}"
    if cache_folder.load(name) != path and not cache_folder.store(name, path):
        warn_once(
            name,
            f"{os.fsdecode(path)} is too long to fit in a reference, and {cache_root()} "
            "is not writable, so other processes can't resolve it. Point LAZYCLIP_CACHE at a "
            "writable folder, or reach the file through a shorter symbolic link.",
        )
    return digest


def lengthen(digest: bytes, ending: bytes) -> bytes:
    path = _long_paths().get(digest) or cache_folder.load(f"paths/{digest.hex()}")
    if path is None or _digest(path) != digest:
        raise VideoNotFoundError(
            f"...{os.fsdecode(ending)}: the path was too long to fit in the reference, and the "
            f"cache folder {cache_root()} does not list it. Call "
            "VideoClipRef.from_file(path) on that file once; stored references then work again."
        )
    _long_paths()[digest] = path
    return path


def _moves() -> list[tuple[str, str]]:
    try:
        pairs = json.loads(os.environ.get(_MOVES) or "[]")
        return [(os.fspath(old), os.fspath(new)) for old, new in pairs]
    except (ValueError, TypeError):
        raise UsageError(
            f'{_MOVES} must be JSON such as [["/old", "/new"]]. Correct it, or unset it and '
            "call lazyclip.relocate(old, new)."
        ) from None


def add_move(old: PathLike, new: PathLike) -> None:
    move = (absolute(old).rstrip("/"), absolute(new).rstrip("/"))
    os.environ[_MOVES] = json.dumps([*(known for known in _moves() if known != move), move])


def _is_under(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith((prefix + "/", prefix + os.sep))


def replaced_in_place(path: str) -> bool:
    """Whether a move onto itself says that a copy has taken the file's place."""
    return any(old == new and _is_under(path, old) for old, new in _moves())


def candidates(path: str) -> list[str]:
    """Where the file may be now: its latest move first, `path` itself last."""
    found = [path]
    for old, new in _moves():
        for known in list(found):
            if _is_under(known, old):
                found.append(new + known[len(old) :])
    return list(dict.fromkeys(reversed(found)))
