"""Finds the newest frame of a frame stack, by seeing how its frames move from step to step."""

from __future__ import annotations

import numpy as np

from lazyclip._writing import pixels
from lazyclip.errors import UsageError


def _channel_axis(shape: tuple[int, ...]) -> int:
    return 0 if len(shape) == 4 or shape[0] <= shape[2] else 2


def looks_like_frames(name: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether rows of this shape are frames, or stacks of them."""
    if len(shape) == 4:
        shape = shape[1:]
    elif len(shape) == 3 and shape[axis := _channel_axis(shape)] < min(np.delete(shape, axis)):
        shape = (1, *np.delete(shape, axis))
    return pixels.is_camera(name, shape, dtype)


class Stack:
    """A camera whose rows may be `[K, C, H, W]`, or K frames joined along their channels."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self._name, self._shape = name, shape
        self._axis = _channel_axis(shape) if len(shape) > 2 else 0
        self._depth = shape[self._axis] if len(shape) > 2 else 1
        # For each count of channels that a frame could have: the steps that moved by that many.
        widths = (3, 1) if len(shape) == 3 and self._depth % 3 == 0 else (1,)
        self._moved = {width: 0 for width in widths if width < self._depth}
        self._changed = 0

    def observe(self, rows: np.ndarray, following: np.ndarray) -> None:
        if not self._moved:
            return
        rows, following = (np.moveaxis(side, 1 + self._axis, 1) for side in (rows, following))
        axes = tuple(range(1, rows.ndim))
        changed = (rows != following).any(axes)
        self._changed += int(changed.sum())
        for width in self._moved:
            moved = (rows[:, width:] == following[:, :-width]).all(axes)
            self._moved[width] += int((moved & changed).sum())

    def settle(self) -> int:
        """Decide what a frame is, and return how many a row has."""
        is_frame = len(self._shape) < 4 and self._depth in (1, 3)
        moving = [width for width, steps in self._moved.items() if 2 * steps > self._changed]
        if moving or is_frame or self._depth == 1:
            self._width = moving[0] if moving else self._depth
        elif not self._changed:
            self._width = next(iter(self._moved))
        else:
            raise UsageError(
                f"{self._name} has the shape {list(self._shape)}, but is neither a gray or RGB "
                "frame nor a stack of past frames. Give each camera a key of its own, or leave "
                "it out by naming the others in cameras=."
            )
        return self._depth // self._width

    def newest(self, rows: np.ndarray) -> np.ndarray:
        if len(self._shape) != 3:
            return rows[:, -1] if len(self._shape) == 4 else rows
        return np.moveaxis(rows, 1 + self._axis, 3)[..., -self._width :]
