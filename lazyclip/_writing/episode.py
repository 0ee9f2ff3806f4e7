"""What the writer takes: episodes under LeRobot's names, whose frames are read when needed."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lazyclip._writing.kinds import COLOUR
from lazyclip.errors import InvalidVideoError, printable

OBSERVATION = "observation."
CAMERAS = "observation.images."
STATE = "observation.state"
ACTION = "action"
OUTCOMES = ("next.reward", "next.done", "next.terminated", "next.truncated")
# The writer makes these columns itself.
BOOKKEEPING = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}

# Where `load_lerobot` is to put each feature.
Keys = dict[str, tuple[str, ...]]


class FrameReader(NamedTuple):
    """One camera's frames of one episode.

    `read(start, stop)` gives `[N, H, W, C]`: uint8 with 1 or 3 channels, or else depth, which is
    uint16 or float32 with 1.
    """

    length: int
    read: Callable[[int, int], np.ndarray]
    kind: str = COLOUR
    unit: str = ""  # Of depth.

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> FrameReader:
        return self._replace(read=lambda start, stop: change(self.read(start, stop)))


@dataclass
class Episode:
    """With `has_final`, the cameras and the `observation.` columns have one row more than the rest.

    That row is the observation after the last action.
    """

    length: int
    has_final: bool = False
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # Text has the dtype object.
    cameras: dict[str, FrameReader] = field(default_factory=dict)
    tasks: str | list[str] = ""  # One for the episode, or one for each step.
    labels: dict[str, list[str]] = field(default_factory=dict)  # Of the elements of a column.
    notes: list[str] = field(default_factory=list)
    # What became of each array and attribute, by its name in the source.
    mapping: dict[str, str] = field(default_factory=dict)
    # The heights and widths of the source's frames. Columns of such a size are changed with them.
    sizes: set[tuple[int, ...]] = field(default_factory=set)
    # For a camera that was a stack: the first stack's older frames, unless all are alike.
    leads: dict[str, np.ndarray] = field(default_factory=dict)

    def step_tasks(self) -> list[str]:
        return [self.tasks] * self.length if isinstance(self.tasks, str) else self.tasks

    def check(self) -> None:
        if self.length < 1:
            raise InvalidVideoError("it has no steps")
        counts = {name: len(values) for name, values in self.columns.items()}
        counts |= {name: frames.length for name, frames in self.cameras.items()}
        for name, count in counts.items():
            due = self.length + (self.has_final and name.startswith(OBSERVATION))
            if count != due:
                raise InvalidVideoError(f"{name} has {count} rows in place of {due}")
        for name in self.columns.keys() & OUTCOMES[1:]:
            flags = self.columns[name]
            if flags.dtype.kind == "f" and np.isnan(flags).any():
                raise InvalidVideoError(f"{name} is NaN, which is neither true nor false")


class Entry(NamedTuple):
    """An episode that has not been read yet. Reading a damaged one raises `InvalidVideoError`."""

    name: str
    stamp: str  # Changes if the episode may have, so that a resumed run encodes it again.
    load: Callable[[], Episode]
    splits: tuple[str, ...] = ()
    fault: str = ""  # Why it can't be read, where that is known beforehand.
    fps: float | None = None  # If the source states it.


def camera_name(name: str) -> str:
    """A camera's feature, which also names a folder."""
    return CAMERAS + re.sub(r"[^\w.-]", "_", name)


def column_name(name: str, is_text: bool = False) -> str:
    """`name`, unless LeRobot would take it for its own column, a policy's input or a camera."""
    name = printable(name)
    if name in (*BOOKKEEPING, "task", "language_persistent", "language_events"):
        return f"source.{name}"
    if is_text:
        return f"text.{name}" if name.startswith(("observation", ACTION)) else name
    return name.replace("image", "img")
