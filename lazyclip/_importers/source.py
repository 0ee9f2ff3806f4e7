"""What a format's `find` returns, and what the formats share."""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lazyclip._io.locate import walk
from lazyclip._io.names import natural_key
from lazyclip._writing.episode import Entry
from lazyclip._writing.kinds import StatedKinds
from lazyclip.errors import BackendError, InvalidVideoError, UsageError


class SourceDataset(NamedTuple):
    format: str
    entries: list[Entry]  # Each loads a `SourceEpisode`.
    files: list[Path]
    name: str = ""  # If it states one. It is the task of steps that have no instruction.
    usual_fps: float | None = None  # Only ever suggested.
    mapping: Mapping[str, str] = {}  # What becomes of that which belongs to no episode.


class Reading(NamedTuple):
    """The user's choices that a format needs."""

    last_step: str
    kinds: StatedKinds
    fill_absent_chunks: bool


Find = Callable[[Path, Reading], SourceDataset | None]


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BackendError(
            f'This format needs {name}. Run `pip install ".[convert]"` in the lazyclip clone.'
        ) from error


def stamp(*files: Path) -> str:
    """It has the time of the last change too, which a copy that keeps dates can't set back."""
    digest = hashlib.blake2b(digest_size=12)
    for file in filter(Path.exists, files):
        info = file.stat()
        digest.update(ascii((file.name, info.st_size, info.st_mtime_ns, info.st_ctime_ns)).encode())
    return digest.hexdigest()


def files_under(folder: Path) -> list[Path]:
    """In order of number, through links, and without hidden ones such as macOS's `._` files."""
    files, links = walk(str(folder))
    for link in links:
        if not os.path.exists(link):
            raise InvalidVideoError(
                f"{link} is a link to {os.readlink(link)}, which does not exist. Mount or restore "
                "that, or remove the link."
            )
    for top in [str(folder), *links]:
        for parent, names, _ in os.walk(top):
            names[:] = [name for name in names if name != "lost+found" and name[0] != "."]
            for name in names:
                os.scandir(os.path.join(parent, name)).close()  # The walk skips one that is locked.
    return sorted(map(Path, files), key=natural_key)


def only(found: Sequence[Path], kind: str) -> Path | None:
    if len(found) > 1:
        listed = ", ".join(map(str, found[:5]))
        raise UsageError(f"There are {len(found)} {kind} here: {listed}. Name one of them.")
    return found[0] if found else None


@contextmanager
def reading(what: object = "") -> Iterator[None]:
    """Blame the source for a failure. Each library has its own exceptions for damage."""
    try:
        yield
    except (UsageError, BackendError, InvalidVideoError, MemoryError):
        raise
    except Exception as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"can't be read ({error})"
        remedy = ". Restore it, or download it again." if what else ""
        raise InvalidVideoError(f"{what or 'it'} {cause}{remedy}") from error


@functools.lru_cache(1)  # A missing shard has one fault for all its episodes.
def failing(fault: str) -> Callable[..., Any]:
    def fail(*_: object) -> Any:
        raise InvalidVideoError(fault)

    return fail


def unreadable(name: str, fault: str, splits: tuple[str, ...] = ()) -> Entry:
    return Entry(name, "", failing(fault), splits, fault)
