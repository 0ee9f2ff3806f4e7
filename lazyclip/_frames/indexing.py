"""Turns a NumPy index into positions among the rows of an array's one or two leading axes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

ALL = slice(None)


class RowSelection(NamedTuple):
    positions: np.ndarray  # Flat, in the shape that the leading axes have in the result.
    rest: tuple[Any, ...]  # For the other axes. Empty if it takes them whole.
    is_view: bool  # Whether NumPy would hand out the array's own memory.
    leading: tuple[Any, ...]


def _as_part(part: Any) -> Any:
    """An int, a slice, the ellipsis, or an array of ints or booleans."""
    if part is Ellipsis or isinstance(part, slice) or type(part) is int:
        return part
    array = np.asarray(part)
    if not array.size and array.dtype.kind == "f":  # As an empty list is.
        array = array.astype(np.int64)
    if array.dtype.kind in "iu":
        return array if array.ndim else int(array)
    if array.dtype.kind == "b" and array.ndim:
        return array
    raise IndexError(
        f"A FrameArray takes ints, slices, and arrays of ints or booleans, not {part!r:.60}."
    )


def _parts(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """One for each axis that the index names, with no masks or ellipsis."""
    given = [_as_part(part) for part in (index if isinstance(index, tuple) else (index,))]
    parts: list[Any] = []
    for at, part in enumerate(given):
        if part is Ellipsis:
            later = given[at + 1 :]
            if any(one is Ellipsis for one in later):
                raise IndexError("An index can have only one ellipsis.")
            taken = sum(one.ndim if _is_mask(one) else 1 for one in later)
            if len(parts) + taken == len(shape) and _separates_arrays(parts, later):
                raise IndexError("This ellipsis stands for no axis, but would move some. Drop it.")
            parts += [ALL] * (len(shape) - len(parts) - taken)
        elif _is_mask(part):
            if part.shape != shape[len(parts) : len(parts) + part.ndim]:
                raise IndexError(f"A mask of {part.shape} does not fit a FrameArray of {shape}.")
            parts += part.nonzero()
        else:
            parts.append(part)
    if len(parts) > len(shape):
        raise IndexError(f"{len(parts)} indices are too many for a FrameArray of {shape}.")
    return parts


def _separates_arrays(before: list[Any], after: list[Any]) -> bool:
    """Whether NumPy would put the index arrays' axes first, only because of a gap between these."""
    if not (before and after and any(isinstance(part, np.ndarray) for part in before + after)):
        return False
    is_between = not isinstance(before[-1], slice) and not isinstance(after[0], slice)
    return is_between and isinstance(before[0], slice)


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind == "b"


def _numbers(part: Any, axis: int, size: int) -> Any:
    if isinstance(part, slice):
        return np.arange(*part.indices(size))
    if isinstance(part, int):
        lowest = highest = part
    else:
        lowest, highest = (int(part.min()), int(part.max())) if part.size else (0, -1)
    if lowest < -size or highest >= size:
        wrong = highest if highest >= size else lowest
        raise IndexError(f"index {wrong} is out of bounds for axis {axis} with size {size}")
    numbers = np.asarray(part, np.int64)
    return numbers % size if lowest < 0 else numbers


def select(index: Any, shape: tuple[int, ...], leading_axes: int) -> RowSelection:
    parts = _parts(index, shape)
    parts += [ALL] * (leading_axes - len(parts))
    leading, rest = parts[:leading_axes], parts[leading_axes:]
    positions = _numbers(leading[0], 0, shape[0])
    if leading_axes == 2:
        columns = _numbers(leading[1], 1, shape[1])
        if isinstance(leading[0], slice) or isinstance(leading[1], slice):
            positions = np.add.outer(positions * shape[1], columns)
        else:
            try:
                positions = positions * shape[1] + columns
            except ValueError as error:
                raise IndexError(f"The index arrays do not fit each other: {error}") from None
    while rest and isinstance(rest[-1], slice) and rest[-1] == ALL:
        rest.pop()
    is_view = not any(isinstance(part, np.ndarray) for part in parts)
    return RowSelection(np.asarray(positions, order="C"), tuple(rest), is_view, tuple(leading))


def rest_of(rows: np.ndarray, selection: RowSelection) -> np.ndarray:
    """Apply the rest of an index to the `rows` at its positions, as NumPy would have."""
    shape, leading = selection.positions.shape, selection.leading
    sliced = [isinstance(part, slice) for part in leading]
    # Each stand-in is of the same kind as its part, on which NumPy's order of axes depends.
    if all(sliced):
        stand_ins: list[Any] = [ALL] * len(leading)
    elif any(sliced):
        taken = shape[1:] if sliced[0] else shape[:-1]
        numbers = np.arange(np.prod(taken, dtype=int)).reshape(taken)
        sides = (shape[0], numbers.size) if sliced[0] else (numbers.size, shape[-1])
        rows = rows.reshape(sides + rows.shape[len(shape) :])
        stand_ins = [ALL, numbers] if sliced[0] else [numbers, ALL]
    else:
        rows = rows.reshape(selection.positions.size, *rows.shape[len(shape) :])
        stand_ins = [np.arange(len(rows)).reshape(shape)]
    stand_ins = [int(one) if getattr(one, "ndim", 1) == 0 else one for one in stand_ins]
    return rows[(*stand_ins, *selection.rest)]
