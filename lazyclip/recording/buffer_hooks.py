"""Lets recorders see their buffers being built, saved, loaded and emptied.

TorchRL tells a transform none of this, so those methods are wrapped. A buffer without a recorder
is passed straight through.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any

from lazyclip._runtime.process import per_process
from lazyclip.recording import calls
from lazyclip.recording.owner import Owner
from lazyclip.recording.session import SHARED_RUNS, registry, sessions_of
from lazyclip.transforms import torchrl_private

Method = Callable[..., Any]

# In the pickled state of a storage and of a recorder.
PICKLE_TOKEN = "_lazyclip_pickle"

_tokens = per_process(weakref.WeakValueDictionary[int, set[None]])
_loading: ContextVar[Any] = ContextVar("loading", default=None)


def pickle_token() -> set[None]:
    """The same object throughout one pickle or deep copy, whose memo keeps it alive."""
    return _tokens().setdefault(threading.get_ident(), set())


def _built(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = method(buffer, *args, **kwargs)
    for session in sessions_of(buffer):
        owner = session.owner_of(buffer)
        if session.was_restored:
            # An error would cost the caller all else that the pickle holds.
            session.loaded(owner, raises=False)
    return result


def _save(owners: list[Owner], beside: Any, method: Method, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.enter_context(owner.saving(beside))
        result = method(*args, **kwargs)
    if method.__name__ == "dumps":  # The one way to save that is over when it returns.
        for owner in owners:
            owner.checkpoints.moved_on()
    return result


def _saved(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    owners = [session.owner_of(buffer) for session in sessions_of(buffer)]
    if not owners or owners[0].is_saving():
        return method(buffer, *args, **kwargs)
    with torchrl_private.paused(buffer) as prefetched:
        return _save(owners, prefetched, method, buffer, *args, **kwargs)


def _loaded(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    owners = {session: session.owner_of(buffer) for session in sessions_of(buffer)}
    if not owners or buffer is _loading.get():  # A subclass may be calling its base.
        return method(buffer, *args, **kwargs)
    try:
        _loading.set(buffer)
        result = method(buffer, *args, **kwargs)
    finally:
        _loading.set(None)
    with contextlib.ExitStack() as stack:  # Each takes stock, even if one raises.
        for session, owner in owners.items():
            stack.callback(session.loaded, owner, raises=True)
    return result


def _emptied(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    owners = [session.owner_of(buffer) for session in sessions_of(buffer)]
    for owner in owners:
        owner.emptying()
    result = method(buffer, *args, **kwargs)
    for owner in owners:
        owner.tick()
    return result


def _storage_saved(method: Method, storage: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (owners := registry().owners_of(storage)):
        return method(storage, *args, **kwargs)

    @functools.wraps(method)
    def detached() -> Any:
        if (state := method(storage, *args, **kwargs)) is not None:
            torchrl_private.detach_state_dict(storage, state)
        return state

    return _save([owner for owner in owners if not owner.is_saving()], None, detached)


def _storage_pickled(method: Method, storage: Any) -> Any:
    if not (owners := registry().owners_of(storage)):
        return method(storage)
    if get_spawning_popen():  # The process that is being started shares the storage.
        return method(storage) | {SHARED_RUNS: registry().runs_of(storage)}
    token = pickle_token()
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.enter_context(owner.saving(pickling=token))
        state = method(storage)
        torchrl_private.detach_pickled_rows(state)
    return state | {PICKLE_TOKEN: token}


def _storage_unpickled(method: Method, storage: Any, state: dict[str, Any]) -> None:
    state.pop(PICKLE_TOKEN, None)
    method(storage, state)


def install() -> None:
    calls.watch_writes()
    torchrl_private.watch_buffers(built=_built, saved=_saved, loaded=_loaded, emptied=_emptied)
    torchrl_private.watch_storages(
        saved=_storage_saved, pickled=_storage_pickled, unpickled=_storage_unpickled
    )
