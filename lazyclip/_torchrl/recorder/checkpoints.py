"""Has every save of a recorded storage carry its frames, and every load take copies of them.

Each function here stands in for one of TorchRL's methods, which it is given to call. A storage
without a recorder is passed straight through.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.envs import Compose

from lazyclip._record import carrying, compaction
from lazyclip._record.carrying import CarriedFrames, Needed
from lazyclip._sources.track import Track
from lazyclip._torchrl import storage as storages
from lazyclip._torchrl import torchrl_private as buffers
from lazyclip._torchrl import torn_rows, views
from lazyclip._torchrl.recorder import adoption, attaching, torchrl_private
from lazyclip._torchrl.recorder.registry import registry
from lazyclip._torchrl.recorder.storage_recorder import StorageRecorder

Method = Callable[..., Any]

# In a storage's state dict and in its pickled state.
FRAMES = "_lazyclip_frames"


@dataclass
class _BufferLoad:
    """What a buffer's load knows that its storage's does not."""

    buffer: Any
    cursor: int | None
    assigned: bool  # As a recorder said, from before checkpoints carried their frames.
    undo: list[Callable[[], None]] = field(default_factory=list)
    done: list[Callable[[], None]] = field(default_factory=list)
    was_raw: bool = False


_buffer_load: ContextVar[_BufferLoad | None] = ContextVar("buffer_load", default=None)
_busy: ContextVar[Any] = ContextVar("busy", default=None)  # A subclass may be calling its base.


def watch_storage(storage: Any) -> None:
    buffers.wrap_storage(
        type(storage),
        dumps=dumps,
        loads=loads,
        state_dict=state_dict,
        load_state_dict=load_state_dict,
        __getstate__=getstate,
    )


def _recorders(storage: Any) -> list[StorageRecorder]:
    return [] if _busy.get() is storage else list(registry().of(storage).values())


@contextlib.contextmanager
def _at_rest(storage: Any, recorders: list[StorageRecorder]) -> Iterator[None]:
    """No thread of this process changes the rows, and no process deletes their frames."""
    outer = _busy.get()
    with contextlib.ExitStack() as stack:
        stack.callback(_busy.set, outer)
        _busy.set(storage)
        for recorder in recorders:
            if recorder.buffer is not None:
                views.store_edits(recorder.buffer)
        for recorder in recorders[:1]:
            stack.enter_context(recorder.locked())
        for recorder in recorders:
            stack.enter_context(recorder.saving())
        yield


def _needed(storage: Any, recorders: list[StorageRecorder], rows: Any = None) -> Needed:
    """By `rows` if they are given, which another process can no longer change."""
    assigned = bool(storages.assigned_rows(buffers.written_rows(storage)))
    rows = storages.all_rows(storage) if rows is None else rows
    reach = max(recorder.options.reach for recorder in recorders)
    return Needed(storages.usage_of(rows, None), storages.usage_of(rows, reach), assigned)


def _packed(needed: Needed) -> dict[str, Any]:
    manifest, data = carrying.pack(needed)
    return manifest | {"bytes": torch.from_numpy(np.frombuffer(data or bytearray(1), np.uint8))}


def _unpacked(frames: Mapping[str, Any] | None) -> CarriedFrames | None:
    if frames is None:
        return None
    return CarriedFrames.in_memory(frames, frames["bytes"].numpy(force=True))


def dumps(method: Method, storage: Any, /, path: Any) -> Any:
    recorders, folder = _recorders(storage), Path(path)
    if not recorders:
        return method(storage, path)
    with _at_rest(storage, recorders):
        needed, segments = _needed(storage, recorders), None
        # TorchRL writes over the old rows one file at a time, so a kill may leave some of each.
        if torchrl_private.holds_checkpoint(folder):
            segments = carrying.add_files(folder, needed)
        result = method(storage, path)
        if storages.is_shared(storage):
            rows = torchrl_private.dumped_rows(storage, folder)
            needed, segments = _needed(storage, recorders, rows), None
        if segments is None:
            segments = carrying.add_files(folder, needed)
        carrying.finish_files(folder, needed, segments)
        rows = buffers.allocated_rows(storage)
        if rows is not None:
            keys = [key for recorder in recorders for key in recorder.recipe.keys]
            adoption.remove_raw_files(folder, keys, rows)
    return result


def state_dict(method: Method, storage: Any) -> Any:
    recorders = _recorders(storage)
    if not recorders:
        return method(storage)
    with _at_rest(storage, recorders):
        state = method(storage)
        torchrl_private.detach_state_dict(storage, state)
        rows = torchrl_private.written_in_state(storage, state)
        return state | {FRAMES: _packed(_needed(storage, recorders, rows))}


def getstate(method: Method, storage: Any) -> Any:
    recorders = _recorders(storage)
    if not recorders:
        return method(storage)
    if get_spawning_popen():  # The process that is being started shares the storage.
        runs = {name: tuple(one.shared_run()) for name, one in registry().of(storage).items()}
        return method(storage) | {attaching.SHARED_RUNS: runs}
    with _at_rest(storage, recorders):
        state = method(storage)
        rows = torchrl_private.detach_pickled_rows(storage, state)
        return state | {FRAMES: _packed(_needed(storage, recorders, rows))}


def _buffer_of(storage: Any) -> Any:
    served = (recorder.buffer for recorder in registry().of(storage).values())
    found = [buffer for buffer in served if buffer is not None] + buffers.buffers_of(storage)
    return next((buffer for buffer in found if buffers.storage_of(buffer) is storage), None)


def _take_frames(
    buffer: Any, carried: CarriedFrames, keep_assigned: bool, own: Collection[Track] = ()
) -> None:
    """Copy the frames of rows that were just loaded, and point the rows at the copies.

    The tracks `own` were recorded as the rows were loaded, and need no copy.
    """
    storage, recorder = buffer.storage, attaching.recorder_for_loading(buffer)
    torn_rows.mend_storage(storage, keep_assigned=keep_assigned)
    needed = _needed(storage, list(registry().of(storage).values()))
    needed = needed._replace(around=needed.around.where(lambda track: track not in own))
    tracks = carried.copy(needed, recorder.writer.own_track)
    moves = {name: compaction.Move.whole(track) for name, track in tracks.items()}
    storages.rewrite(storage, lambda rows: compaction.follow(rows, moves, 0))


def unpickled(buffer: Any) -> None:
    """Give a storage the frames that came in its pickle, if any did."""
    storage = buffer.storage
    carried = _unpacked(vars(storage).pop(FRAMES, None))
    if carried is not None:
        watch_storage(storage)
        attaching.recorder_for_loading(buffer)
        with _at_rest(storage, _recorders(storage)):
            _take_frames(buffer, carried, carried.assigned)
            for recorder in registry().of(storage).values():
                recorder.take_stock()


def _load(
    buffer: Any, carried: CarriedFrames, load_rows: Callable[[Method], Any], in_place: bool = False
) -> Any:
    """Call `load_rows` with a function that records raw pixels. An error undoes it all."""
    storage, transforms = buffer.storage, attaching.recording_transforms(buffer)
    load = _buffer_load.get() or _BufferLoad(buffer, None, True)
    cursor = load.cursor if load.buffer is buffer else None
    recorded_now: set[Track] = set()

    def without_pixels(rows: Any, length: int) -> Any:
        for transform in transforms if length and not in_place else ():
            keys = adoption.raw_keys(transform, rows)
            if keys:
                attaching.recorder_for(transform, buffer)[0].writer.start_afresh()
                rows = adoption.recorded(transform, buffer, rows, length, cursor)
                recorded_now.update(storages.usage_of(rows.select(*keys), None).spans)
                load.was_raw = True
        return rows

    def settle() -> None:
        for recorder in registry().of(storage).values():
            recorder.writer.start_afresh()
            recorder.take_stock()

    watch_storage(storage)
    attaching.recorder_for_loading(buffer)
    with _at_rest(storage, _recorders(storage)):
        restore = torchrl_private.storage_restorer(storage)
        try:
            result = load_rows(without_pixels)
            # A memmap storage that is its own checkpoint has moved on since, with its frames.
            own = storages.usage_of(storages.all_rows(storage), None) if in_place else None
            if own is not None and carrying.missing(own) is None:
                torn_rows.mend_storage(storage, keep_assigned=True)
            else:
                _take_frames(buffer, carried, carried.assigned and load.assigned, recorded_now)
            for transform in transforms:
                if adoption.holds_raw(transform, storage):
                    attaching.recorder_for(transform, buffer)[0].writer.start_afresh()
                    adoption.take_over(transform, buffer, cursor)
                    load.was_raw = True
        except BaseException:
            restore()
            raise
        load.undo.append(restore)
        load.done.append(settle)
        if _buffer_load.get() is None:
            settle()
    return result


def loads(method: Method, storage: Any, /, path: Any) -> Any:
    folder = Path(path)
    buffer = None if _busy.get() is storage else _buffer_of(storage)
    carried = None if buffer is None else CarriedFrames.in_folder(folder)
    if buffer is None or (carried is None and not registry().of(storage)):
        return method(storage, path)

    def load_rows(convert: Method) -> Any:
        def hook(rows: Any) -> Any:
            return convert(rows, torchrl_private.dumped_length(folder))

        with torchrl_private.converting_on_load(storage, hook):
            return method(storage, path)

    file = buffers.memmap_file(storage)
    in_place = file is not None and os.path.realpath(os.path.dirname(file)) == os.path.realpath(
        path
    )
    return _load(buffer, carried or CarriedFrames(str(path)), load_rows, in_place)


def load_state_dict(method: Method, storage: Any, /, state_dict: Any) -> Any:
    buffer = None if _busy.get() is storage else _buffer_of(storage)
    if buffer is None or not (registry().of(storage) or FRAMES in state_dict):
        return method(storage, state_dict)

    def load_rows(convert: Method) -> Any:
        found = torchrl_private.rows_in_state(storage, state_dict)
        rows = None if found is None else convert(*found)
        unchanged = found is None or rows is found[0]
        method(storage, state_dict if unchanged else torchrl_private.with_rows(state_dict, rows))
        for loaded in buffers.listed_items(storage) or [buffers.allocated_rows(storage)]:
            storages.restore_class(loaded)

    carried = _unpacked(state_dict.get(FRAMES)) or CarriedFrames("The checkpoint")
    return _load(buffer, carried, load_rows)


def _make_room_for_recorders(compose: Compose, load: _BufferLoad) -> Any:
    """A `Compose` keys its state by position, and a raw buffer's has no recorder among them."""
    recorders = attaching.recording_transforms(load.buffer)
    places = [str(at) for at, one in enumerate(compose.transforms) if one not in recorders]

    def renumber(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
        if load.was_raw:
            entries = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
            for key, value in entries.items():
                at, dot, rest = key.removeprefix(prefix).partition(".")
                place = places[int(at)] if int(at) < len(places) else at
                state[prefix + place + dot + rest] = value

    return compose.transforms.register_load_state_dict_pre_hook(renumber)


def load_buffer(method: Method, buffer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a buffer's `loads` and `load_state_dict`."""
    checkpoint = next(iter([*args, *kwargs.values()]), None)
    if not isinstance(checkpoint, Mapping | str | os.PathLike) or _buffer_load.get() is not None:
        return method(buffer, *args, **kwargs)
    storage = buffer.storage  # This builds a buffer that has put it off.
    if isinstance(checkpoint, Mapping):
        if FRAMES in torchrl_private.storage_state(checkpoint):
            watch_storage(storage)
    else:
        checkpoint = Path(checkpoint)
    members = buffers.members(buffer)
    recorders = [one for member in members for one in registry().of(member.storage).values()]
    if not recorders:
        return method(buffer, *args, **kwargs)
    states = torchrl_private.saved_transforms(checkpoint).values()
    assigned = all(state.get("assigned", True) for state in states if isinstance(state, dict))
    load = _BufferLoad(buffer, torchrl_private.saved_cursor(checkpoint), assigned)
    for recorder in recorders:
        if recorder.prunes:
            recorder.tick()  # An earlier load may have replaced rows, with no call since.
    with contextlib.ExitStack() as stack:
        for recorder in recorders:
            stack.enter_context(recorder.saving())
        stack.enter_context(_make_room_for_recorders(buffer.transform, load))
        with buffers.replay_lock(buffer):
            load.undo.append(torchrl_private.buffer_restorer(buffer))
        stack.callback(_buffer_load.set, None)
        _buffer_load.set(load)
        try:
            result = method(buffer, *args, **kwargs)
        except BaseException:
            with buffers.replay_lock(buffer):
                for undo in reversed(load.undo):
                    undo()
            raise
        with buffers.replay_lock(buffer):
            for settle in load.done:
                settle()
    drop_stale_batches(buffer)
    return result


def drop_stale_batches(buffer: Any) -> None:
    """Prefetched references are to the saver's frames, which the checkpoint may not carry."""
    torchrl_private.drop_prefetched(buffer, lambda batch: storages.usage_of(batch, None).spans)
