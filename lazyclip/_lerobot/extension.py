"""What lazyclip's writer adds to LeRobot's format, in `meta/lazyclip.json`.

A stored format, which docs/formats/written-datasets.md gives.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from lazyclip._io import files
from lazyclip._io.locate import exists
from lazyclip._lerobot.counts import whole
from lazyclip._runtime.versions import refuse_newer

# The version also covers the `lazyclip/` columns and the spare frames.
EXTENSION_PATH, EXTENSION_VERSION = "meta/lazyclip.json", 1
HAS_FINAL = "lazyclip/has_final"
NUMBER_DTYPES = re.compile(r"uint(8|16|32|64)|int(8|16|32|64)|bfloat16|float(16|32|64)")


class SavedColumn(NamedTuple):
    """The form that a column had in a buffer, where it would load in another."""

    dtype: str
    scalar: bool = False  # Whether a reward or a flag lacked TorchRL's last axis.


class Extension:
    """All is empty for a dataset that lazyclip did not write.

    Attributes:
        keys: The keys that columns had in the buffer that the dataset was saved from.
        vectors: The columns of shape [1] whose rows are vectors, not scalars.
        booleans: The columns that were bool, and are stored as uint8.
        frames: For each camera, the fields of its `SavedFrames`.
    """

    def __init__(self, root: str) -> None:
        self.path = f"{root}/{EXTENSION_PATH}"
        found: dict[str, Any] = {"version": EXTENSION_VERSION}
        if exists(self.path):
            found = files.read_json(self.path)
        with files.expecting(self.path):
            refuse_newer(self.path, whole(found["version"]), EXTENSION_VERSION)
            self.has_finals = bool(found.get("final_frames"))
            splits = found.get("splits") or {}
            self.splits = {name: list(map(whole, held)) for name, held in splits.items()}
        with files.expecting(f"{self.path} (keys)"):
            self.keys = {name: _key(key) for name, key in (found.get("keys") or {}).items()}
        with files.expecting(f"{self.path} (vectors)"):
            self.vectors = frozenset(found.get("vectors") or ())
        with files.expecting(f"{self.path} (booleans)"):
            self.booleans = frozenset(found.get("booleans") or ())
        with files.expecting(f"{self.path} (columns)"):
            columns = found.get("columns") or {}
            self.columns = {name: _column(fields) for name, fields in columns.items()}
        self.frames: dict[str, Any] = found.get("frames") or {}


def _key(names: Any) -> tuple[str, ...]:
    if not (names and isinstance(names, list)):
        raise ValueError("a key must be a list of names")
    return tuple(map(str, names))


def _column(fields: dict[str, Any]) -> SavedColumn:
    column = SavedColumn(**fields)
    if column.dtype != "bool" and not NUMBER_DTYPES.fullmatch(column.dtype):
        raise ValueError(f"{column.dtype!r} is no dtype")
    return column
