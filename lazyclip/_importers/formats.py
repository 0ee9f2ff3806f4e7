"""Recognises a source."""

from __future__ import annotations

from pathlib import Path

from lazyclip._importers import aloha, hdf5, minari, rlds, robomimic, robotwin, zarr_buffer
from lazyclip._importers.source import Find, Reading, SourceDataset, files_under, reading
from lazyclip._io import paths
from lazyclip.errors import InvalidVideoError, UsageError, VideoNotFoundError

# Each returns None for a source that is not its own. Those that look at the least come first.
FORMATS: tuple[Find, ...] = (
    rlds.find,
    minari.find,
    zarr_buffer.find,
    robomimic.find,
    aloha.find,
    robotwin.find,
)
_NAMES_SHOWN = 20


def open_source(source: paths.PathLike, choices: Reading) -> SourceDataset:
    name = paths.absolute(source)
    if paths.is_url(name):
        raise UsageError(f"{name} is a URL. Download the dataset, then convert the copy.")
    path = Path(name)
    if not path.exists():
        raise VideoNotFoundError(f"{path} does not exist. Check the path.")
    if (path / "meta/info.json").exists():
        raise UsageError(
            f"{path} is a LeRobot dataset already. `lazyclip optimize` re-encodes one."
        )
    with reading(path):
        for find in FORMATS:
            found = find(path, choices)
            if found:
                return found
        raise InvalidVideoError(
            f"{path} is in no layout that lazyclip knows: robomimic, LIBERO, ALOHA, RoboTwin, "
            f"RLDS, the Zarr of Diffusion Policy or UMI, or Minari. {_contents(path)}\nName the "
            "file or folder of one dataset, or put the steps in a tensordict for save_lerobot."
        )


def _contents(path: Path) -> str:
    file = hdf5.first_readable(hdf5.candidates(path))
    if file is not None:
        found = hdf5.arrays(file).values()
        lines = [f"{rows.origin}: {rows.dtype} {list(rows.shape)}" for rows in found]
        title = f"{file.filename} holds"
    elif path.is_dir():
        title, lines = "It holds", [str(file.relative_to(path)) for file in files_under(path)]
    else:
        with path.open("rb") as opened:
            return f"It has {path.stat().st_size:,} bytes, which start with {opened.read(24)!r}."
    more = [f"and {len(lines) - _NAMES_SHOWN:,} more"] * (len(lines) > _NAMES_SHOWN)
    return "\n  ".join([f"{title}:", *(lines[:_NAMES_SHOWN] or ["nothing"]), *more])
