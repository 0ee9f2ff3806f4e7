"""All that leans on TorchRL's private names. tests/test_torchrl_private.py holds it to them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torchrl import data as rl

from lazyclip._runtime.process import per_process

# A call that reads rows from a buffer: its thread, and a token of its own.
Read = tuple[int, object]

_reads = per_process(set[Read])


def replay_lock(buffer: Any) -> Any:
    """What `dumps` holds while it saves. None unless this is a buffer in this process."""
    return getattr(buffer, "_replay_lock", None) if isinstance(buffer, rl.ReplayBuffer) else None


def allocated_rows(storage: Any) -> Any:
    """All of a tensor storage's rows, written or not. None if it has none, or is another kind."""
    return getattr(storage, "_storage", None) if isinstance(storage, rl.TensorStorage) else None


def pickled_container(state: dict[str, Any]) -> Any:
    """The `Compose`, if any, that a pickled transform was in."""
    return state["_container"]


def reads_under_way(*, on_this_thread: bool) -> set[Read]:
    """The calls that may have drawn rows and not yet returned them, here or on other threads."""
    me = threading.get_ident()
    return {read for read in _reads().copy() if (read[0] == me) == on_this_thread}


def watch_reads() -> None:
    """Wrap the methods that draw rows and transform them, so that each call is on record.

    TorchRL has no hook for this: a buffer tells its transforms neither that it has drawn rows,
    nor that those may be the storage's own. The wrappers change no argument and no result.
    """
    methods = [(rl.OfflineToOnlineReplayBuffer, "sample"), (rl.StorageEnsemble, "get")]
    buffers = [rl.ReplayBuffer]
    for buffer in buffers:
        buffers += buffer.__subclasses__()  # Ray's actors too, which have copies of the methods.
        methods += [(buffer, name) for name in ("_sample", "__getitem__", "query")]
    for owner, name in methods:
        if name in vars(owner) and not hasattr(vars(owner)[name], "watched_by_lazyclip"):
            setattr(owner, name, _watched(vars(owner)[name]))


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    # Ray pickles this closure by value, so it must reach the process's state only through a name.
    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return _read(method, args, kwargs)

    vars(watched)["watched_by_lazyclip"] = True
    return watched


@torch.compiler.disable(recursive=False)
def _read(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    reads, read = _reads(), (threading.get_ident(), object())
    try:
        reads.add(read)
        return method(*args, **kwargs)
    finally:
        reads.discard(read)
