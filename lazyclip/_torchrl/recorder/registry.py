"""The recorders at work in this process, by their storage, and what a fork does to them."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any

from lazyclip._pruning.leases import Leases
from lazyclip._record.writer import Writer
from lazyclip._runtime.process import per_process
from lazyclip._torchrl.recorder.storage_recorder import Recorder, StorageRecorder


class _Registry:
    def __init__(self) -> None:
        # For each storage: its recorders, by the id of the transform that each works for.
        self._served: weakref.WeakKeyDictionary[Any, dict[str, StorageRecorder]]
        self._served = weakref.WeakKeyDictionary()
        self.unattached: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self.turn = threading.RLock()  # Held while a recorder is made.
        self._prepared: dict[int, dict[Recorder, Leases]] = {}  # By the thread that forks.
        # In a child: the parent's encoders, which it must never use or free.
        self._kept: list[Writer] = []

    def of(self, storage: Any) -> dict[str, StorageRecorder]:
        return self._served.get(storage) or {}

    def of_transform(self, transform_id: str) -> list[StorageRecorder]:
        found = (recorders.get(transform_id) for recorders in list(self._served.values()))
        return [recorder for recorder in found if recorder is not None]

    def add(self, storage: Any, transform_id: str, recorder: StorageRecorder) -> None:
        others = self.of(storage)
        for other in others.values():
            other.siblings.add(recorder)
            recorder.siblings.add(other)
        self._served[storage] = others | {transform_id: recorder}

    def _all(self) -> list[Recorder]:
        served = [one for recorders in list(self._served.values()) for one in recorders.values()]
        return [*served, *self.unattached]

    def before_fork(self) -> None:
        prepared = self._prepared[threading.get_ident()] = {}
        storages = list(self._served)  # One that was collected meanwhile would take its folder.
        for recorder in self._all():
            with contextlib.suppress(OSError):
                prepared[recorder] = recorder.for_child()
        del storages

    def after_fork_in_parent(self) -> None:
        for leases in self._prepared.pop(threading.get_ident(), {}).values():
            leases.release()

    def after_fork_in_child(self) -> None:
        prepared = self._prepared.pop(threading.get_ident(), {})
        self._prepared.clear()
        self.turn = threading.RLock()
        for recorder in self._all():
            self._kept.append(recorder.writer)
            recorder.forked(prepared.get(recorder))


registry = per_process(_Registry, inherited=True)
