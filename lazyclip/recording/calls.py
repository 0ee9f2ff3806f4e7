"""Tells a recorder which call on a buffer it is serving, which TorchRL does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer


class Write:
    """A call of `add` or `extend`, or an assignment of `value` to `index`."""

    def __init__(self, buffer: ReplayBuffer, index: Any = None, value: Any = None) -> None:
        self.buffer, self.index, self.value = buffer, index, value
        self.if_it_fails: list[Callable[[], None]] = []


_write: ContextVar[Write | None] = ContextVar("write", default=None)


def current_write() -> Write | None:
    return _write.get()


def watch_writes() -> None:
    """Wrap the methods that transform rows and store them. No argument or result changes."""
    for owner in ReplayBuffer, TensorDictReplayBuffer:
        for name in "add", "extend", "__setitem__":
            if name in vars(owner) and not hasattr(vars(owner)[name], "write_watched_by_lazyclip"):
                setattr(owner, name, _watched(vars(owner)[name], name == "__setitem__"))


def _watched(method: Callable[..., Any], assigns: bool) -> Callable[..., Any]:
    # Ray pickles this closure by value, so it must reach the variable only through a name.
    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return _call(method, assigns, args, kwargs)

    vars(watched)["write_watched_by_lazyclip"] = True
    return watched


@torch.compiler.disable(recursive=False)
def _call(method: Callable[..., Any], assigns: bool, args: Any, kwargs: Any) -> Any:
    write = Write(*args) if assigns else Write(args[0])
    token = _write.set(write)
    try:
        return method(*args, **kwargs)
    except BaseException:
        for undo in write.if_it_fails:
            undo()
        raise
    finally:
        _write.reset(token)
