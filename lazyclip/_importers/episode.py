"""Builds an episode of a source's arrays, and records what becomes of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyclip._importers import arrays
from lazyclip._importers.arrays import LazyArray
from lazyclip._importers.source import Reading, failing
from lazyclip._observations import pictures
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip._writing import kinds, pixels
from lazyclip._writing.episode import OBSERVATION, Episode, FrameReader, camera_name, column_name
from lazyclip.errors import UsageError

# The corrections, by their options.
FLIP, ROTATE, SWAP, SHIFT = "flip", "rotate_180", "swap_red_blue", "shift_rows"
INSTRUCTIONS = (
    "language_instruction",
    "natural_language_instruction",
    "instruction",
    "language_raw",
)
LEFT_OUT = "left out"
# An attribute becomes a column, with its value in every row, if it is no larger than this.
_MOST_NUMBERS, _MOST_CHARACTERS = 64, 1000
_UNITS = {"m": "metres", "mm": "millimetres"}


class SourceEpisode(Episode):
    """Attributes:
    state, action: Patterns for the columns that the format's own loader joins.
    needs: The corrections that the format needs, each with the sentence that reports it.
    advice: By an option, what to tell a user who has not given it.
    exchanged: The cameras whose red and blue are corrected by default.
    stated: The names that the user gave a kind, and that are here.
    """

    def __init__(self, choices: Reading, length: int, has_final: bool = False) -> None:
        super().__init__(length, has_final)
        self._choices = choices
        self.state: Sequence[str] = ()
        self.action: Sequence[str] = ()
        self.needs: dict[str, str] = {}
        self.advice: dict[str, str] = {}
        self.exchanged: set[str] = set()
        self.stated: set[str] = set()
        self.camera_notes: dict[str, str] = {}

    def leave_out(self, origin: str, reason: str, *, warn: bool = True) -> None:
        self.mapping[origin] = f"{LEFT_OUT}, as {reason}"
        if warn:
            self.notes.append(f"{origin} is left out, as {reason}.")

    def checked(self, rows: LazyArray) -> LazyArray:
        """Rows that are absent fail when they are read, so that a camera can still be left out."""
        if not rows.gap:
            return rows
        if self._choices.fill_absent_chunks:
            self.notes.append(f"Absent chunks of {rows.origin} are read as its fill value.")
            return rows._replace(gap="")
        remedy = "if its writer skips chunks of zeros, give --fill-absent-chunks"
        return rows._replace(read=failing(f"{rows.gap}, so values would be invented ({remedy})"))

    def add_observation(
        self,
        name: str,
        rows: LazyArray,
        camera: str = "",
        *,
        kind: str | None = None,
        unit: str | None = None,
        decode: Callable[[bytes], np.ndarray] | None = None,
    ) -> None:
        """`name` has no prefix, and `camera` replaces it if the rows are frames.

        `kind` and `unit` are what the format says. `decode` is for rows known to be images.
        """
        camera, is_encoded = camera or name, bool(decode) or arrays.holds_images(rows)
        rows, feature = self.checked(rows), camera_name(camera)
        if is_encoded:
            rows = arrays.decoded(camera, rows, decode or arrays.decode_image)
        shape, stated = rows.shape[1:], self._choices.kinds
        for spelling in {name, camera, feature, OBSERVATION + name} & stated.by_name.keys():
            self.stated.add(spelling)
            kind = stated.by_name[spelling]
        found = kinds.kind_of(camera, shape, rows.dtype, kind, is_encoded)
        axes = pictures.axes(shape)
        if axes and (found or (kind or kinds.suggested_by(camera)) == kinds.LABELS):
            size = shape[axes.height], shape[axes.width]
            MAX_FRAME_PIXELS.check(size[0] * size[1], rows.origin)
            self.sizes |= {size} if found or min(size) >= kinds.SMALLEST_SIDE else set()
        if found is None:
            self.add_column(OBSERVATION + name, rows._replace(gap=""))
            return
        if feature in self.cameras:
            raise UsageError(
                f"Two cameras would both be named {feature}. Rename one in the source."
            )
        stored, unit = FrameReader(rows.shape[0], rows.read), stated.depth_unit or unit
        self.mapping[rows.origin] = feature
        if found == kinds.DEPTH:
            self.cameras[feature] = pixels.depth_frames(camera, stored, rows.dtype, unit)
            if rows.dtype.itemsize > 4:
                self.notes.append(f"{camera} is rounded to float32, which LeRobot's depth has.")
            if unit is None:
                self.camera_notes[feature] = (
                    f"{camera} is taken for depth in {_UNITS[self.cameras[feature].unit]}, as the "
                    "source states no unit. If it is not, give --depth-unit, or --labels."
                )
        else:
            self.cameras[feature] = pixels.video_frames(camera, stored, found)

    def add_column(self, name: str, rows: LazyArray) -> None:
        if 0 in rows.shape:
            self.leave_out(rows.origin, "it is empty", warn=False)
            return
        values = self.checked(rows).whole()
        if values.dtype.kind in "biuf":
            name = column_name(name)
            if values.dtype == np.uint8 and values.ndim > 3 and name.startswith(OBSERVATION):
                self.notes.append(
                    f"{name} has the shape {list(values.shape[1:])}, which is not that of a gray "
                    "or RGB frame, so it is kept as numbers."
                )
        elif _is_text(values) and not arrays.holds_images(rows):
            name = column_name(name, is_text=True)
            values = arrays.objects([arrays.text(value) for value in values[: self.length]])
        else:
            self.leave_out(rows.origin, "it is neither numbers of one shape nor text")
            return
        if name in self.columns:
            raise UsageError(f"Two arrays would both be named {name}. Rename one in the source.")
        self.columns[name], self.mapping[rows.origin] = values, name

    def add_instruction(self, origin: str, values: Any) -> bool:
        """Take text as the task, for the episode or for each step, unless there is one already."""
        values = np.atleast_1d(values)
        fits = len(values) in (1, self.length, self.length + self.has_final)
        if any(self.tasks) or not fits or not _is_text(values):
            return False
        texts = [arrays.text(value) for value in values[: self.length]]
        self.tasks = texts[0] if len(values) == 1 else texts
        self.mapping[origin] = "the task"
        return True

    def add_extra(self, name: str, rows: LazyArray) -> None:
        """Add an array that the format does not define."""
        is_instruction = name.rpartition(".")[2] in INSTRUCTIONS and rows.dtype.kind in "OSUT"
        if is_instruction and self.add_instruction(rows.origin, self.checked(rows).whole()):
            return
        if rows.shape[0] == self.length or 0 in rows.shape:
            self.add_column(name, rows)
        else:
            self.leave_out(rows.origin, "it has no row for each step")

    def add_attribute(self, origin: str, name: str, value: Any) -> None:
        """Add what the episode has once, such as whether it was a success."""
        if name in INSTRUCTIONS and self.add_instruction(origin, value):
            return
        value = np.asarray(value, object if isinstance(value, str | bytes | list | dict) else None)
        is_long = isinstance(value[()], str | bytes) and len(value[()]) > _MOST_CHARACTERS
        is_plain = value.dtype.kind in "biuf" or _is_text(value[None])
        if is_long or value.size > _MOST_NUMBERS or not is_plain:
            self.leave_out(origin, "it is not a few numbers or a short text", warn=False)
        else:
            rows = np.broadcast_to(value, (self.length, *value.shape))
            self.add_column(f"episode_metadata.{name}", LazyArray.of(origin, rows))


def _is_text(values: np.ndarray) -> bool:
    return values.ndim == 1 and len(values) > 0 and isinstance(values[0], str | bytes)
