"""What the HDF5 formats share."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lazyclip._importers.arrays import LazyArray
from lazyclip._importers.source import files_under, library, reading, unreadable
from lazyclip._writing.episode import Entry
from lazyclip.errors import InvalidVideoError

_SUFFIXES = (".hdf5", ".h5", ".hdf")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def candidates(path: Path) -> list[Path]:
    """The file, or those in the folder."""
    if path.is_dir():
        return [file for file in files_under(path) if file.suffix.lower() in _SUFFIXES]
    with path.open("rb") as file:
        return [path] * (path.suffix.lower() in _SUFFIXES or file.read(8) == _SIGNATURE)


def open_file(path: Path) -> Any:
    """It closes once nothing refers to it or to its arrays."""
    return library("h5py").File(path, "r")


def first_readable(files: list[Path]) -> Any:
    """None if there are no files."""
    failure = None
    for path in files:
        try:
            with reading(path):
                return open_file(path)
        except InvalidVideoError as error:
            failure = failure or error
    if failure:
        raise failure
    return None


def entries_of(
    root: Path, files: list[Path], listed: Callable[[Path, str], list[Entry]]
) -> list[Entry]:
    """What `listed` finds in each file, given its name. A file that fails counts as one episode."""
    entries = []
    for path in files:
        name = path.name if path == root else str(path.relative_to(root))
        try:
            with reading():
                entries += listed(path, name)
        except InvalidVideoError as error:
            entries.append(unreadable(name, str(error)))
    return entries


def arrays(group: Any, prefix: str = "") -> dict[str, LazyArray]:
    """Each array under `group` that has rows, by its path with dots."""
    found: dict[str, LazyArray] = {}
    for name in group:
        if hasattr(member := group[name], "keys"):
            found |= arrays(member, f"{prefix}{name}.")
        elif member.shape:
            found[prefix + name] = LazyArray.of(member)
    return found


def json_attribute(group: Any, name: str) -> dict[str, Any]:
    return json.loads(group.attrs.get(name) or "{}")
