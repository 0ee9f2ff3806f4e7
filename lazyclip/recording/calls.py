"""Tells a recorder which call on a buffer it is serving, which TorchRL does not."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torchrl.data import ReplayBuffer

from lazyclip.transforms import torchrl_private


class Write:
    """A call of `add` or `extend`, or an assignment of `value` to `index`."""

    def __init__(self, buffer: ReplayBuffer, index: Any = None, value: Any = None) -> None:
        self.buffer, self.index, self.value = buffer, index, value
        self.if_it_fails: list[Callable[[], None]] = []


_write: ContextVar[Write | None] = ContextVar("write", default=None)


def current_write() -> Write | None:
    return _write.get()


def watch_writes() -> None:
    """No argument or result of the wrapped methods changes."""
    torchrl_private.watch_writes(added=_added, assigned=_assigned)


def _added(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call(Write(args[0]), method, args, kwargs)


def _assigned(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call(Write(*args), method, args, kwargs)


@torch.compiler.disable(recursive=False)
def _call(write: Write, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer = _write.get()
    try:
        _write.set(write)
        return method(*args, **kwargs)
    except BaseException:
        for undo in write.if_it_fails:
            undo()
        raise
    finally:
        _write.set(outer)
