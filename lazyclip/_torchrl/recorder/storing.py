"""The writing half of `RecordVideoTransform`: from rows with pixels to rows with references."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDictBase, lazy_stack
from torchrl.data import TensorStorage

from lazyclip._observations.batch import IncomingBatch, WriteContext
from lazyclip._pruning import holds
from lazyclip._pruning.leases import Leases
from lazyclip._record.writer import Written
from lazyclip._reference import rows as _rows
from lazyclip._reference.mend import resealed
from lazyclip._reference.record import RECORD_BYTES
from lazyclip._runtime.process import warn_once
from lazyclip._torchrl import storage as storages
from lazyclip._torchrl import torchrl_private
from lazyclip._torchrl.base import DecodingTransform
from lazyclip._torchrl.entries import next_key, pad_key, put
from lazyclip._torchrl.recorder import hooks, neighbours, rewriting, single_rows, writes
from lazyclip._torchrl.recorder.registry import registry
from lazyclip._torchrl.recorder.steps import StepGrid, joined
from lazyclip._torchrl.recorder.storage_recorder import (
    NAME_A_FOLDER,
    Recorder,
    RecorderSetup,
    StorageRecorder,
    new_run,
)
from lazyclip._torchrl.recorder.writes import Write
from lazyclip.errors import LazyClipError, UsageError
from lazyclip.ref import from_fields, holds_references

_CPU = torch.device("cpu")

Fields = dict[NestedKey, dict[str, torch.Tensor]]  # Of a reference at each key.


class StoringTransform(DecodingTransform):
    _id: str
    _recipe: RecorderSetup
    _traj_key: NestedKey | None
    _unattached: list[Recorder]
    _containers: weakref.WeakSet[Any]
    _awaited: bytes | None

    def _storage_recorder(self) -> StorageRecorder | None:
        """That of the storage that the calling thread is adding or assigning rows to."""
        write = writes.current()
        if write is None:
            return None
        if self._id not in write.recorders:
            write.recorders[self._id] = next(iter(hooks.recorders_for(self, write.buffer)), None)
        return write.recorders[self._id]

    def _unattached_recorder(self) -> Recorder:
        folder = self._recipe.options.folder
        if folder is None:
            raise UsageError(
                "Outside a buffer, nothing says how long these references are needed. "
                + NAME_A_FOLDER
            )
        with registry().turn:
            if not self._unattached:
                run = new_run(self._recipe.family)
                leases = Leases(holds.located(folder), run, in_buffer=False)
                self._unattached.append(Recorder(self._recipe, leases))
                registry().unattached.add(self._unattached[0])
        return self._unattached[0]

    @torch.compiler.disable
    def _inv_call(self, tensordict: Any) -> Any:
        write, recorder = writes.current(), self._storage_recorder()
        if write is None or recorder is None:
            return None if tensordict is None else self._record_anew(tensordict)
        self._check_before_n_step_returns(write)
        if tensordict is None:  # An n-step transform is holding all the rows back.
            return None
        self._tick_before_writing()
        stored = self._rows_to_be_replaced(write, tensordict)
        if stored is None:
            return self._record_anew(tensordict)
        return self._record_changed(tensordict, stored)

    def _tick_before_writing(self) -> None:
        recorder = self._storage_recorder()
        for each in (recorder, *recorder.siblings) if recorder else ():
            each.tick(writing=True)

    def _history(self) -> dict[NestedKey, int]:
        pairs = zip(self.in_keys, self._offsets, strict=True)
        return {key: max(0, -int(offsets.min())) for key, offsets in pairs if offsets is not None}

    def _check_before_n_step_returns(self, write: Write) -> None:
        data, keys = write.value, list(self._history())
        is_flat = keys and isinstance(data, TensorDictBase) and data.ndim <= 1 and data.numel()
        if not (is_flat and write.index is None and neighbours.has_n_step_returns(write.buffer)):
            return
        if isinstance(data.get(keys[0], None), torch.Tensor):
            batch = StepGrid(data).batch(keys[:1], self._traj_key)
            self._awaited = neighbours.check_one_environment(batch, self._awaited)

    def _rows_to_be_replaced(self, write: Write, rows: Any) -> TensorDictBase | None:
        """Those of an assignment, if they are recorded and match `rows` one for one."""
        if write.index is None or not isinstance(rows, TensorDictBase) or unequal_parts(rows):
            return None
        try:
            with torchrl_private.replay_lock(write.buffer):
                stored = torchrl_private.buffer_rows(write.buffer, write.index).clone()
            references = [stored.get(key, None) for key in self.in_keys]
        except (IndexError, RuntimeError):  # The storage will say what is wrong, if anything is.
            return None
        fits = stored.batch_size == rows.batch_size and all(map(holds_references, references))
        return stored if fits and rows.batch_size.numel() else None

    def _record_changed(self, rows: TensorDictBase, stored: TensorDictBase) -> TensorDictBase:
        """Like `_record_anew`, for rows that replace `stored`. Equal frames keep their place."""
        names = [name for key in self.in_keys for name in (key, next_key(key))]
        given = [name for name in names if isinstance(rows.get(name, None), torch.Tensor)]
        keys = [key for key in self.in_keys if key in given or next_key(key) in given]
        if not keys or any(holds_references(rows.get(key, None)) for key in keys):
            return self._record_anew(rows)
        shown: dict[NestedKey, Any] = {}
        with contextlib.suppress(LazyClipError):  # Damaged rows are there to be replaced.
            shown = self._decode(stored.select(*keys), optional=True)
        changed = rewriting.changed_rows(rows, shown, given)
        rows = rows.exclude(*(pad_key(name) for name in given if pad_key(name) in shown))
        lacking = [name for name in names if name in shown and name not in given]
        if changed.all():
            return self._record_anew(self._with_stored_frames(rows, stored, lacking))
        kept = {key: rewriting.copy_of(stored.get(key)) for key in keys}
        if changed.any():
            some = self._with_stored_frames(rows[changed], stored[changed], lacking)
            fresh = self._record_anew(some, scattered=True)
            for key in keys:
                rewriting.assign(kept[key], changed, fresh.get(key))
        rows = put(rows.exclude(*given).clone(recurse=False), kept)
        return self._received(rows)

    def _with_stored_frames(
        self, rows: TensorDictBase, stored: TensorDictBase, names: list[NestedKey]
    ) -> TensorDictBase:
        """A frame and its next one are recorded together, even if only one is assigned."""
        if not names:
            return rows
        keys = [key for key in self.in_keys if key in names or next_key(key) in names]
        frames = rewriting.exact(stored, keys)
        return put(rows.clone(recurse=False), {name: frames[name] for name in names})

    def _received(self, rows: TensorDictBase) -> TensorDictBase:
        """Take note of the references that `rows` have already."""
        if not storages.references_in(rows):
            return rows
        for key in self.in_keys:
            value = rows.get(key, None)
            sealed = resealed(value) if holds_references(value) else value
            if sealed is not value:
                rows = put(rows.clone(recurse=False), {key: sealed})
        recorder = self._storage_recorder()
        if recorder is not None:
            recorder.receive(rows, _count_rows([rows]))
        return rows

    def _record_anew(self, data: Any, *, scattered: bool = False) -> Any:
        """The rows to store, with references in place of pixels."""
        parts = unequal_parts(data)
        if parts is not None:
            parts = list(map(self._received, parts))
            if any(holds_references(part.get(key, None)) for part in parts for key in self.in_keys):
                parts = [self._record_parts([part])[0] for part in parts]
            else:
                parts = self._record_parts(parts)
            return parts if isinstance(data, list) else lazy_stack(parts, data.stack_dim)
        if isinstance(data, list) and all(isinstance(row, TensorDictBase) for row in data):
            return list(self._record_anew(lazy_stack(data)).unbind(0)) if data else []
        if not isinstance(data, TensorDictBase):
            raise UsageError(
                f"RecordVideoTransform records tensordicts, got {type(data).__name__}. "
                "Convert the data first, as with to_tensordict()."
            )
        if not data.batch_size.numel():
            return None if self._keys_with_pixels(data, False) else data
        return self._record_parts([self._received(data)], scattered)[0]

    def _keys_with_pixels(self, data: TensorDictBase, assigned: bool) -> list[NestedKey]:
        keys = []
        for key in self.in_keys:
            value = self._entry(data, key, optional=assigned)
            if value is None and assigned and data.get(next_key(key), None) is not None:
                raise UsageError(
                    f"{next_key(key)!r} is stored with {key!r}, and can be assigned alone only to "
                    "rows that have both. Assign both, or neither."
                )
            if value is not None and not holds_references(value):
                keys.append(key)
        return keys

    def _record_parts(
        self, parts: list[TensorDictBase], scattered: bool = False
    ) -> list[TensorDictBase]:
        write, recorder = writes.current(), self._storage_recorder()
        assigned = write is not None and write.index is not None
        keys = self._keys_with_pixels(parts[0], assigned)
        if not keys:
            return parts
        history = self._history()
        given = WriteContext(history, self._reader.size is not None)
        containers = self._containers if write is None else [write.buffer.transform]
        held_back = neighbours.check(self, containers)
        given.held_back = lambda: self._as_batch(held_back(), keys)
        grids = list(map(StepGrid, parts))
        batch = joined([grid.batch(keys, self._traj_key) for grid in grids])
        rows, storage = _count_rows(parts), None
        if write is not None:
            storage = torchrl_private.storage_of(write.buffer)
            if assigned:
                scattered = scattered or not _is_run(write.index)
                batch = batch._replace(
                    flags=batch.flags._replace(assigned=True, scattered=scattered)
                )
            given.capacity = storage.max_size * sum(part.numel() for part in parts) // rows
            if not write.replaces_all:
                given.stored = lambda key: rewriting.stored_kind(storage, key)
        working = recorder or self._unattached_recorder()
        written = working.write(batch, given, rows)
        if write is not None:
            write.if_it_fails.append(written.disown)
        for cause in sorted(written.splits) if history else ():
            warn_once(
                (self._id, cause),
                f"{cause}, so an episode in {working.home} was split. Every frame is stored, but "
                "offsets= pads at the split as it does at a reset.",
            )
        if write is not None and write.references is not None:
            write.references |= written.references
            return [single_rows.without_frames(parts[0], keys)]
        fields = _fields_of(written, grids)
        # Without a device, a tensor storage would copy each reference before it wrote it. With
        # one, a list storage could not stack it with the references that it was given or loaded.
        device = _CPU if isinstance(storage, TensorStorage) else None
        return [_with_references(*pair, device) for pair in zip(parts, fields, strict=True)]

    def _as_batch(self, data: TensorDictBase | None, keys: list[NestedKey]) -> IncomingBatch | None:
        if data is None or any(data.get(key, None) is None for key in keys):
            return None
        return StepGrid(data).batch(keys, self._traj_key)


def _count_rows(parts: list[TensorDictBase]) -> int:
    """How many rows of its storage the write under way fills with `parts`."""
    write = writes.current()
    if write is None or write.one_row or len(parts) > 1:
        return len(parts)
    return max(parts[0].shape[: torchrl_private.storage_of(write.buffer).ndim].numel(), 1)


def _is_run(index: Any) -> bool:
    return isinstance(index, slice) and index.step in (None, 1)


def _fields_of(written: Written, grids: list[StepGrid]) -> list[Fields]:
    """Those of the references, for each part of a batch."""
    found: list[Fields] = [{} for _ in grids]
    count = sum(grid.rows for grid in grids)
    for key, (addresses, numbers) in written.references.items():
        records = np.frombuffer(bytearray().join(addresses), np.uint8)
        records = records.reshape(-1, count, RECORD_BYTES)
        table, start = np.array(numbers, np.int64).reshape(-1, count, 3), 0
        for grid, fields in zip(grids, found, strict=True):
            own, start = slice(start, start + grid.rows), start + grid.rows
            given = grid.as_given(key, records[:, own]), grid.as_given(key, table[:, own])
            fields[key] = _rows.sealed(*given)
    return found


def _with_references(rows: TensorDictBase, fields: Fields, device: Any) -> TensorDictBase:
    rows = rows.exclude(*map(next_key, fields))
    if not all(isinstance(key, str) for key in fields):
        rows = rows.clone(recurse=False)  # Nested tensordicts are still the caller's.
    return put(rows, {key: from_fields(one, device=device) for key, one in fields.items()})


def unequal_parts(data: Any) -> list[TensorDictBase] | None:
    """The trajectories of a list or a lazy stack, if they differ in length."""
    parts = data.tensordicts if isinstance(data, LazyStackedTensorDict) else data
    if isinstance(parts, list) and all(isinstance(part, TensorDictBase) for part in parts):
        return parts if len({part.batch_size for part in parts}) > 1 else None
    return None
