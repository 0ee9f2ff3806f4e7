"""The datasets that this process has loaded, so that saving can trace steps back to them."""

from __future__ import annotations

from typing import NamedTuple

from lazyclip._lerobot.selection import Selection
from lazyclip._lerobot.transitions import Key
from lazyclip._runtime.process import per_process


class DatasetLoad(NamedTuple):
    root: str
    names: tuple[tuple[Key, str], ...]  # LeRobot's name for each key.


_loads = per_process(dict[DatasetLoad, None], inherited=True)  # A set that keeps its order.


def remember(selection: Selection) -> None:
    load = DatasetLoad(selection.steps.metadata.root, tuple(selection.names.items()))
    _loads().pop(load, None)
    _loads()[load] = None


def loads() -> list[DatasetLoad]:
    """The latest is last."""
    return list(_loads())
