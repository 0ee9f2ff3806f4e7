"""Gives each storage its recorders, when a buffer is built, extended with one or unpickled."""

from __future__ import annotations

from typing import Any

from torchrl.data import LazyMemmapStorage

from lazyclip._codec import delta
from lazyclip._codec.encoder import Coding
from lazyclip._pruning import holds
from lazyclip._record.writer import LEAST_REACH, RecorderOptions
from lazyclip._torchrl import torchrl_private
from lazyclip._torchrl.recorder import adoption
from lazyclip._torchrl.recorder.registry import registry
from lazyclip._torchrl.recorder.storage_recorder import (
    RecorderSetup,
    SharedRun,
    StorageRecorder,
    new_run,
)

# In the state of a storage that goes to a spawned process: its runs, by the id of each transform.
SHARED_RUNS = "_lazyclip_runs"
# Stands in for a transform's id, where loaded frames need a folder that no recorder can give.
_KEEPER = "keeper"


def recording_transforms(buffer: Any) -> list[Any]:
    return [one for one in torchrl_private.transforms_of(buffer) if "_recipe" in vars(one)]


def recorder_for(transform: Any, buffer: Any) -> tuple[StorageRecorder, bool]:
    """The one that works for `transform` on the buffer's storage, and whether that is new to it."""
    storage = buffer.storage
    with registry().turn:
        recorder = registry().of(storage).get(transform._id)
        if recorder is not None:
            return recorder, False
        shared = vars(storage).get(SHARED_RUNS, {}).pop(transform._id, None)
        memmap = torchrl_private.memmap_file(storage)
        if not isinstance(storage, LazyMemmapStorage) and adoption.holds_raw(transform, storage):
            memmap = None  # The files are somebody's dataset, so the storage will part from them.
        recorder = StorageRecorder(transform._recipe, buffer, memmap, shared and SharedRun(*shared))
        registry().add(storage, transform._id, recorder)
    return recorder, shared is None


def recorder_for_loading(buffer: Any) -> StorageRecorder:
    """The one whose folder gets a checkpoint's frames."""
    with registry().turn:
        for recorder in registry().of(buffer.storage).values():
            if holds.writable(recorder.home):
                return recorder
        options = RecorderOptions(None, Coding(delta.NAME, None, 1, 1), None, 1, 1, LEAST_REACH)
        reaches = [one.options.reach for one in registry().of(buffer.storage).values()]
        options = options._replace(reach=max(reaches, default=LEAST_REACH))
        keeper = StorageRecorder(RecorderSetup(options, (), new_run(), True), buffer, None)
        registry().add(buffer.storage, _KEEPER, keeper)
        return keeper
