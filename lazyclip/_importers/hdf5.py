"""What the HDF5 formats share."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from lazyclip._importers.arrays import LazyArray
from lazyclip._importers.episode import SourceEpisode
from lazyclip._importers.limits import MAX_ARRAY_BYTES, MAX_EPISODES
from lazyclip._importers.source import files_under, library, reading, unreadable
from lazyclip._writing.episode import Entry
from lazyclip.errors import InvalidVideoError, UsageError

_NAME = re.compile(r".*\.(hdf5|h5|hdf)", re.IGNORECASE)
# What browsers and download tools call a file that has not all arrived.
_UNFINISHED = re.compile(_NAME.pattern + r"\.(part|partial|crdownload|aria2|incomplete)", re.I)
USED = "used to read the episode"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def candidates(path: Path) -> list[Path]:
    """The file, or those in the folder."""
    if path.is_dir():
        files = files_under(path)
        return [f for f in files if _NAME.fullmatch(f.name) or _UNFINISHED.fullmatch(f.name)]
    with path.open("rb") as file:
        return [path] if _NAME.fullmatch(path.name) or file.read(8) == _SIGNATURE else []


def open_file(path: Path) -> Any:
    """It closes once nothing refers to it or to its arrays."""
    if _UNFINISHED.fullmatch(path.name):
        raise InvalidVideoError(f"{path} is an unfinished download")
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


def has_groups(file: Any, *names: str) -> bool:
    return file is not None and all(hasattr(file.get(name), "keys") for name in names)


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
        MAX_EPISODES.check(len(entries), str(root))
    return entries


def _members(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name in group:
        member = group[name]
        yield f"{prefix}{name}", member
        if hasattr(member, "keys"):
            yield from _members(member, f"{prefix}{name}/")


def _gap(array: Any, path: str) -> str:
    """Why HDF5 would read its fill value in place of some of the array."""
    folder = Path(array.file.filename).parent
    if not array.size:
        return ""
    if array.is_virtual:
        covered = 0
        for region, file, name, _ in array.virtual_sources():
            if file != "." and not (folder / file).exists():
                return f"{path} is kept in {folder / file}, which is missing"
            source = (array.file if file == "." else open_file(folder / file)).get(name)
            if source is None or source.size < region.get_select_npoints() or _gap(source, name):
                return f"{path} is kept in {name} of {folder / file}, which is incomplete"
            covered += region.get_select_npoints()
        is_whole = covered >= array.size
    elif array.external:
        held = [min(size, Path(name).stat().st_size - at) for name, at, size in array.external]
        is_whole = sum(held) >= array.nbytes
    elif array.chunks:
        counts = [-(-side // chunk) for side, chunk in zip(array.shape, array.chunks, strict=True)]
        is_whole = array.id.get_num_chunks() >= math.prod(counts)
    else:
        is_whole = array.id.get_storage_size() > 0
    return "" if is_whole else f"part of {path} was never written"


def arrays(group: Any) -> dict[str, LazyArray]:
    """Each array under `group` that has rows, by its path with dots."""
    found: dict[str, LazyArray] = {}
    for path, member in _members(group):
        if getattr(member, "shape", None):
            rows = LazyArray.of(path, member)._replace(gap=_gap(member, path))
            if found.setdefault(path.replace("/", "."), rows) is not rows:
                raise UsageError(f"{path} and another array would have one name. Rename one.")
    return found


def scalar(array: Any) -> Any:
    MAX_ARRAY_BYTES.check(array.nbytes, array.name)
    return array[()]


def add_attributes(episode: SourceEpisode, group: Any, used: Collection[str] = ()) -> None:
    """Add the attributes and the scalars in and under `group`, but for those already `used`."""
    found: dict[str, Any] = {}
    for path, member in [("", group), *_members(group)]:
        found |= {f"{path}@{name}": value for name, value in member.attrs.items()}
        if getattr(member, "shape", None) == ():
            found[path] = scalar(member)
    for origin, value in found.items():
        if origin in used:
            episode.mapping.setdefault(origin, USED)
        else:
            episode.add_attribute(origin, re.sub("[/@]", ".", origin).lstrip("."), value)


def json_attribute(group: Any, name: str) -> dict[str, Any]:
    return json.loads(group.attrs.get(name) or "{}")
