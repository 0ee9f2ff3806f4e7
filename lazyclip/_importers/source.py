"""What a format's `find` returns, and what the formats share."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lazyclip._io.names import natural_key
from lazyclip._writing.episode import Entry
from lazyclip.errors import BackendError, InvalidVideoError, UsageError

# The faults that a format can be known for, by the option that corrects each.
FLIP, SWAP, SHIFT = "flip", "swap_red_blue", "shift_rows"

OPENCV_JPEG = (
    "{} writes its JPEGs through OpenCV, which usually leaves red and blue exchanged. They are "
    "kept as stored. If the contact sheet shows that, convert with --swap-red-blue."
)


class SourceDataset(NamedTuple):
    format: str
    entries: list[Entry]
    files: list[Path]
    fps: float | None = None
    # Patterns for the usual columns of the state, and of the action where none is stored.
    state: Sequence[str] = ()
    action: Sequence[str] = ()
    notices: Sequence[tuple[str, str]] = ()  # Each with the option that makes it needless.
    usual_fps: float | None = None  # Only ever suggested.


class Reading(NamedTuple):
    """The user's choices that a format needs."""

    last_step: str


Find = Callable[[Path, Reading], SourceDataset | None]


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BackendError(
            f'This format needs {name}. Run `pip install ".[convert]"` in the lazyclip clone.'
        ) from error


def stamp(*files: Path) -> str:
    found = [(file.name, file.stat()) for file in files if file.exists()]
    return ascii([(name, info.st_size, info.st_mtime_ns) for name, info in found])


def files_under(folder: Path, pattern: str = "*") -> list[Path]:
    """In order of number, without hidden ones, such as the `._` files that macOS leaves."""
    visible = (p for p in folder.rglob(pattern) if "/." not in f"/{p.relative_to(folder)}")
    return sorted((path for path in visible if not path.is_dir()), key=natural_key)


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


def unreadable(name: str, fault: str, splits: tuple[str, ...] = ()) -> Entry:
    def load() -> Any:
        raise InvalidVideoError(fault)

    return Entry(name, "", load, splits, fault)
