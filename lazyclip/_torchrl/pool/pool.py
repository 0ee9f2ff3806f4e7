"""Holds decoded frames until the last batch that needs them, and serves batches from them.

Only the thread that iterates keeps the books. Other threads just write frames into the slots that
it gave them, and those are not served until it has seen that load finish.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lazyclip._decode.frame_store import DecodeJob, FrameStore
from lazyclip._decode.plan import Wanted
from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._index.index import Ints
from lazyclip._torchrl.pool.keys import FrameKeys, FrameType


class Slots:
    """Room for a fixed count of distinct frames of one type."""

    def __init__(self, kind: FrameType, count: int) -> None:
        self.kind = kind
        shape, dtype, packed = kind.form
        laid_out = (*shape[1:], shape[0]) if packed else shape
        self.frames = np.empty((count, *laid_out), str(dtype).removeprefix("torch."))
        self._last_batch = np.full(count, -1, np.int32)
        self._load = np.zeros(count, np.int32)
        # Sorted by key. The last entry matches nothing, and keeps searches within bounds.
        self._keys, self._slots = np.array([np.iinfo(np.int64).max]), np.array([-1])

    def _find(self, keys: Ints) -> Ints:
        at = self._keys.searchsorted(keys)
        return np.where(self._keys[at] == keys, self._slots[at], -1)

    def find(self, keys: Ints, loads_done: int) -> Ints:
        """The slot of each frame, or -1 if it is not there or not yet decoded."""
        slots = self._find(keys)
        return np.where(self._load[slots] < loads_done, slots, -1)

    def free(self, batch: int) -> int:
        return int(np.count_nonzero(self._last_batch < batch))

    def reserve(self, keys: Ints, last_batch: Ints, batch: int, load: int) -> tuple[Ints, Ints]:
        """Keep the frames with these sorted, distinct keys, as far as there is room at `batch`.

        Returns the keys of those that must be decoded, and their slots.
        """
        slots = self._find(keys)
        held = slots >= 0
        self._last_batch[slots[held]] = np.maximum(self._last_batch[slots[held]], last_batch[held])
        slots = np.flatnonzero(self._last_batch < batch)[: np.count_nonzero(~held)]
        keys, last_batch = keys[~held][: len(slots)], last_batch[~held][: len(slots)]
        self._last_batch[slots], self._load[slots] = last_batch, load
        kept = ~np.isin(self._slots, slots)
        at = self._keys[kept].searchsorted(keys)
        self._keys = np.insert(self._keys[kept], at, keys)
        self._slots = np.insert(self._slots[kept], at, slots)
        return keys, slots


class FramePool(FrameStore):
    """What it lacks, the reader decodes there and then."""

    def __init__(self, keys: FrameKeys, counts: Ints) -> None:
        self._keys = keys
        pairs = zip(keys.types, counts.clip(1).tolist(), strict=False)
        self.slots = [Slots(kind, count) for kind, count in pairs]
        self.loads_done = 0
        self.before_read: Callable[[], object] = lambda: None

    def expect(self, reader: Reader, requests: Sequence[Request]) -> None:
        self.before_read()

    def fill(self, job: DecodeJob) -> Wanted:
        wanted, batches = job.wanted, job.batches
        missing = np.ones(len(wanted.frame), bool)
        for number, request in enumerate(job.requests):
            keys = self._keys.of(job.reader, request)
            lacking = self._copy(keys, batches.arrays[number], batches.packed[number])
            mine = wanted.batch == number
            missing[mine] = lacking[wanted.row[mine]]
        return wanted.where(missing)

    def _copy(self, keys: Ints, out: np.ndarray, packed: bool) -> np.ndarray:
        """Fill the rows whose frames are held. Returns a mask of the others."""
        types, missing = self._keys.type_of(keys), np.ones(len(keys), bool)
        for number, held in enumerate(self.slots):
            rows = np.flatnonzero(types == number)
            if not len(rows):
                continue
            slots, turn = held.find(keys[rows], self.loads_done), held.kind.form.packed != packed
            missing[rows] = slots < 0
            if len(rows) == len(keys) and not turn:
                # In any other mode, NumPy goes through a temporary copy.
                held.frames.take(slots, axis=0, out=out, mode="clip")
            else:
                out[rows] = np.moveaxis(held.frames[slots], -1, 1 if turn else -1)
        return missing
