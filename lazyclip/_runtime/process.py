"""The one object that holds a process's mutable state, and that a fork replaces.

A module declares its share with `per_process`. A forked child makes each share afresh, because
the parent's may hold locks, threads, connections or CUDA objects, unless it is `inherited`.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from lazyclip.errors import LazyClipWarning

T = TypeVar("T")

_FORK_WAIT_SECONDS, _EXIT_WAIT_SECONDS = 10.0, 2.0


class Runtime:
    def __init__(self, parent: Runtime | None = None) -> None:
        # Kept but never used: a child can't touch, or even free, what its parent has open.
        self.parent = parent
        self.own: dict[Hashable, Any] = {}
        self.inherited: dict[Hashable, Any] = parent.inherited if parent else {}
        # The threads that are inside `no_fork`, and those that wait to fork.
        self.busy: set[int] = set()
        self.forking: set[int] = set()

    def wait_until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.busy - {threading.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.001)

    def tell(self, event: str) -> None:
        for share in list(self.inherited.values()):
            handler = getattr(share, event, None)
            if handler:
                handler()


_runtime = Runtime()


def per_process(make: Callable[[], T], *, inherited: bool = False) -> Callable[[], T]:
    """A function that returns this process's one `make()`.

    An `inherited` value passes on to forked children. It may have the methods `before_fork`,
    `after_fork_in_parent` and `after_fork_in_child`.
    """

    def get() -> T:
        shares = _runtime.inherited if inherited else _runtime.own
        try:
            return shares[get]
        except KeyError:
            return shares.setdefault(get, make())

    return get


@contextmanager
def no_fork() -> Iterator[None]:
    """Hold off `fork` and exit: a child would inherit the locks inside FFmpeg and torch, held."""
    runtime, me = _runtime, threading.get_ident()
    if me in runtime.busy:
        yield
        return
    try:
        runtime.busy.add(me)
        while runtime.forking - {me}:
            runtime.busy.discard(me)
            time.sleep(0.001)
            runtime.busy.add(me)
        yield
    finally:
        runtime.busy.discard(me)


def _before_fork() -> None:
    _runtime.tell("before_fork")
    _runtime.forking.add(threading.get_ident())
    _runtime.wait_until_idle(_FORK_WAIT_SECONDS)


def _in_parent() -> None:
    _runtime.forking.discard(threading.get_ident())
    _runtime.tell("after_fork_in_parent")


def _in_child() -> None:
    global _runtime
    _runtime = Runtime(_runtime)
    _runtime.tell("after_fork_in_child")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
atexit.register(lambda: _runtime.wait_until_idle(_EXIT_WAIT_SECONDS))

warned = per_process(set[Hashable], inherited=True)


def warn_once(subject: Hashable, message: str) -> None:
    if subject not in warned():
        warned().add(subject)
        warnings.warn(message, LazyClipWarning, stacklevel=3)
