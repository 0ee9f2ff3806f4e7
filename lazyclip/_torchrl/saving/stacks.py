"""Takes the newest frame of a frame stack."""

from __future__ import annotations

import numpy as np

from lazyclip._observations import pictures
from lazyclip._observations.stacking import StackFinder, Stacking
from lazyclip._writing import kinds
from lazyclip.errors import UsageError


def looks_like_frames(
    name: str, shape: tuple[int, ...], dtype: np.dtype, stated: str | None, is_camera: bool
) -> bool:
    """Whether rows of this shape are frames, or stacks of them."""
    height = pictures.likely_height(shape)
    if height is None or (len(shape) > 4 and not is_camera):
        return False
    if pictures.axes(shape) is None or (is_camera and len(shape) == 2):
        shape = (1, *shape[height : height + 2])
    return kinds.kind_of(name, shape, dtype, stated, is_camera) is not None


def _frame_shape(shape: tuple[int, ...], stacking: Stacking) -> tuple[int, ...]:
    """Without the stack's own axis, if it has one."""
    frame = list(shape)
    frame[stacking.axis] //= stacking.depth
    if len(frame) > 3 and frame[stacking.axis] == 1:
        del frame[stacking.axis]
    return tuple(frame)


class CameraStack:
    """A camera whose rows may be stacks. `recorded` is how a recorder has cut them into frames."""

    def __init__(self, name: str, shape: tuple[int, ...], recorded: Stacking | None) -> None:
        self._name, self._shape = name, shape
        self._stacking = recorded or Stacking()
        self._finder = None if recorded else StackFinder(shape, pictures.axes(shape))
        self._moves = False

    def observe(self, rows: np.ndarray, following: np.ndarray) -> None:
        if self._finder is not None and not self._finder.proven and len(rows):
            self._finder.look(zip(rows, following, strict=True), rows[0])
            self._moves = self._moves or rows.tobytes() != following.tobytes()
            self._stacking = self._finder.stacking

    def _is_picture(self, stacking: Stacking) -> bool:
        return pictures.axes(_frame_shape(self._shape, stacking)) is not None

    def settle(self) -> None:
        """Decide what a frame is."""
        choices = [self._stacking]
        if self._finder is not None and not self._finder.proven:
            # Only a stack that has moved is sure. In one that has not, RGB comes before gray.
            choices = [Stacking(), *([] if self._moves else self._finder.candidates[::-1])]
        fitting = next(filter(self._is_picture, choices), None)
        if fitting is None:
            raise UsageError(
                f"{self._name} has the shape {list(self._shape)}, but is neither a gray or RGB "
                "frame nor a stack of such frames. Give each camera, and depth, a key of its own, "
                "or leave it out by naming the others in cameras=."
            )
        self._stacking = fitting

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return _frame_shape(self._shape, self._stacking)

    @property
    def layout(self) -> tuple[int, int, bool]:
        """Its depth, its axis, and whether that is an axis of its own."""
        depth, axis = self._stacking
        return depth, axis, len(self.frame_shape) < len(self._shape)

    def frames(self, rows: np.ndarray) -> list[np.ndarray]:
        """Oldest first."""
        depth, axis = self._stacking
        return [
            part.reshape(len(rows), *self.frame_shape) for part in np.split(rows, depth, 1 + axis)
        ]

    def refuse_broken(self, rows: np.ndarray, following: np.ndarray) -> None:
        pairs = zip(self.frames(rows)[1:], self.frames(following)[:-1], strict=True)
        if not all(np.array_equal(one, other, equal_nan=True) for one, other in pairs):
            raise UsageError(
                f"Some stacks at {self._name} do not follow from the one before, so their newest "
                "frames can't give them back. Drop lossless=, or save only the newest frames."
            )
