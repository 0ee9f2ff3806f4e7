"""Tells a recorder which call on a buffer it is serving, which TorchRL does not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lazyclip._torchrl import views


@dataclass
class Write:
    """A call of `add` or `extend`, or an assignment to `index`."""

    buffer: Any
    value: Any = None  # As the caller gave it, before any transform.
    index: Any = None
    one_row: bool = False  # All of the value goes into one row of the storage.
    replaces_all: bool = False  # The storage's present rows will go, so any kind of frame may come.
    # If set, the references go here and not into the row, since the caller will store them.
    references: dict[Any, Any] | None = None
    recorders: dict[str, Any] = field(default_factory=dict)  # By the id of their transform.
    if_it_fails: list[Callable[[], None]] = field(default_factory=list)


_current: ContextVar[Write | None] = ContextVar("write", default=None)


def current() -> Write | None:
    return _current.get()


@contextlib.contextmanager
def writing(write: Write) -> Iterator[None]:
    views.store_edits(write.buffer)
    outer = _current.get()
    try:
        _current.set(write)
        yield
    except BaseException:
        for undo in write.if_it_fails:
            undo()
        raise
    finally:
        _current.set(outer)
