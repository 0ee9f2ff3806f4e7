"""Lets recorders see their buffers being built, written to, emptied, saved and loaded.

TorchRL tells a transform none of this, so those methods are wrapped. A buffer without a recorder
is passed straight through.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torchrl.data import Storage

from lazyclip._torchrl import torchrl_private, views
from lazyclip._torchrl.recorder import (
    adoption,
    attaching,
    checkpoints,
    editing,
    single_rows,
    writes,
)
from lazyclip._torchrl.recorder.registry import registry
from lazyclip._torchrl.recorder.storage_recorder import StorageRecorder
from lazyclip._torchrl.recorder.writes import Write

Method = Callable[..., Any]


def install() -> None:
    install_loading()
    torchrl_private.wrap_buffers(
        add=_added,
        extend=_extended,
        empty=_emptied,
        __setitem__=editing.setitem,
        set_=editing.set_,
        set_at_=editing.set_at_,
        update_=editing.update_,
    )


def install_loading() -> None:
    """A buffer with no recorder may load a checkpoint that carries frames, too."""
    torchrl_private.watch_building(_built)
    loads = checkpoints.load_buffer
    torchrl_private.wrap_buffers(loads=loads, load_state_dict=loads)
    torchrl_private.wrap_storage(Storage, loads=checkpoints.loads, __setstate__=_storage_unpickled)


def attach(buffer: Any) -> None:
    """Set the buffer's recorders to work on its storages, and on the rows that those hold."""
    if not torchrl_private.is_whole(buffer):
        return
    transforms = attaching.recording_transforms(buffer)
    for member in torchrl_private.members(buffer):
        made = [(one, *attaching.recorder_for(one, member)) for one in transforms]
        storage = member.storage
        if transforms:
            checkpoints.watch_storage(storage)
        vars(storage).pop("_lazyclip_pickle", None)  # Earlier releases left it in their pickles.
        if checkpoints.FRAMES in vars(storage):
            checkpoints.unpickled(member)
            continue
        for transform, recorder, is_new in made:
            # An ensemble's own transforms never see its members' writes.
            if member is buffer and adoption.holds_raw(transform, storage):
                with recorder.locked(), recorder.saving():
                    adoption.take_over(transform, buffer, torchrl_private.next_row(buffer.writer))
            elif is_new and len(storage):
                recorder.opened(keep_assigned=transform._keeps_assigned)


def recorders_for(transform: Any, buffer: Any) -> list[StorageRecorder]:
    """Those that work for `transform` on the buffer's storages. None if it is not the buffer's."""
    storages = map(torchrl_private.storage_of, torchrl_private.members(buffer))
    found = [registry().of(storage).get(transform._id) for storage in storages]
    if None not in found:
        return found  # type: ignore[return-value]
    if transform not in torchrl_private.transforms_of(buffer):
        return []
    attach(buffer)  # It was put there in a way that no hook saw, or the storage was replaced.
    return recorders_for(transform, buffer)


def _built(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = torchrl_private.transforms_of(buffer)
    result = method(buffer, *args, **kwargs)
    try:
        attach(buffer)
    except BaseException:
        if method.__name__ in ("append_transform", "insert_transform"):
            _remove_new_recorders(buffer, before)
        raise
    if method.__name__ == "__setstate__" and registry().of(torchrl_private.storage_of(buffer)):
        checkpoints.drop_stale_batches(buffer)
    return result


def _remove_new_recorders(buffer: Any, before: list[Any]) -> None:
    """The storage still holds pixels, which the buffer must go on giving."""
    new = [one for one in attaching.recording_transforms(buffer) if one not in before]
    transforms = buffer.transform.transforms
    for at in reversed(range(len(transforms))):
        if transforms[at] in new:
            del transforms[at]


def _storage_unpickled(method: Method, storage: Any, state: dict[str, Any]) -> None:
    """A storage that was pickled by itself is restored after its buffers."""
    method(storage, state)
    for buffer in torchrl_private.buffers_of(storage):
        attach(buffer)


@torch.compiler.disable(recursive=False)
def _added(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    write = Write(buffer, next(iter([*args, *kwargs.values()]), None), one_row=True)
    with writes.writing(write):
        transform = single_rows.sole_recorder(method, buffer, write.value)
        if transform is None or len(args) + len(kwargs) != 1:
            return method(buffer, *args, **kwargs)
        return single_rows.add(transform, write)


@torch.compiler.disable(recursive=False)
def _extended(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with writes.writing(Write(buffer, next(iter([*args, *kwargs.values()]), None))):
        return method(buffer, *args, **kwargs)


def _emptied(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    views.store_edits(buffer)
    storages = map(torchrl_private.storage_of, torchrl_private.members(buffer))
    recorders = [one for storage in storages for one in registry().of(storage).values()]
    for recorder in recorders:
        recorder.emptying()
    result = method(buffer, *args, **kwargs)
    for recorder in recorders:
        recorder.tick()
    return result
