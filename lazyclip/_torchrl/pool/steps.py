"""A buffer's steps: which of them its sampler would draw together, and which frames they need."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from tensordict import is_tensor_collection
from threadpoolctl import ThreadpoolController
from torchrl import data as rl

from lazyclip._decode.frame_store import FrameStore, lending
from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._index.index import Ints
from lazyclip._torchrl import reads, torchrl_private
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import put
from lazyclip._torchrl.pool.blocks import Trajectories
from lazyclip._torchrl.pool.keys import FrameKeys
from lazyclip._torchrl.pool.pool import FramePool
from lazyclip._torchrl.storage import StorageView
from lazyclip.errors import UsageError
from lazyclip.ref import holds_references

_BUFFERS = (rl.ReplayBuffer, rl.TensorDictReplayBuffer)
_SAMPLERS = (
    rl.RandomSampler,
    rl.SamplerWithoutReplacement,
    rl.SliceSampler,
    rl.SliceSamplerWithoutReplacement,
)


# Rows are looked at this many at a time, or fewer if they are large.
_CHUNK_ROWS, _CHUNK_BYTES = 8192, 16 << 20


class Need(NamedTuple):
    """The frames that one request of a transform wants."""

    steps: Ints  # Those that it wants any for, as places among the rows that were asked about.
    keys: Ints  # A row for each of them.


class _Listener(FrameStore):
    """A user's function has no `requests`. This hears its first read, and ends it there."""

    def __init__(self) -> None:
        self.asked: list[tuple[Reader, Request]] = []

    def expect(self, reader: Reader, requests: Sequence[Request]) -> None:
        self.asked = [(reader, request) for request in requests]
        raise _HeardError


class _HeardError(Exception):
    pass


@functools.cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def _serial_torch() -> Any:
    """Limits torch to the calling thread, and leaves other threads' limits alone.

    torch splits even a small lookup among its OpenMP threads, which then spin for some milliseconds
    on the cores that are decoding. `torch.set_num_threads` would act on the whole process.
    """
    torch.get_num_threads()  # A thread's first call sets its limit, which would undo ours.
    return _openmp().limit(limits=1)


def _decodes(transform: Any) -> bool:
    return isinstance(transform, BufferTransform) and hasattr(transform, "requests")


def _refuse(what: str, remedy: str) -> NoReturn:
    raise UsageError(
        f"PooledLoader draws all steps alike, once in an epoch, so it can't honour {what}. {remedy}"
    )


def _slice_len(buffer: Any) -> int | None:
    """The length of the slices that the buffer samples, if it does. Refuses other samplers."""
    instead = "Call buffer.sample() instead, or"
    for kind in type(buffer).__mro__:
        if kind.__module__.startswith("torchrl.data.replay_buffers") and kind not in _BUFFERS:
            _refuse(f"how a {kind.__name__} samples", f"{instead} use a plain ReplayBuffer.")
    sampler = buffer.sampler
    # Another subclass may draw in any way. Ours draw as their parents do, unless given weights.
    ours = type(sampler).__module__.startswith("lazyclip.") and vars(sampler).get("weights") is None
    if not ours and type(sampler) not in _SAMPLERS:
        _refuse(
            f"the buffer's {type(sampler).__name__}",
            f"{instead} give the buffer a plain RandomSampler or SliceSampler, with no weights.",
        )
    if torchrl_private.expands_samples(buffer):
        _refuse("the buffer's sample_unit", f"{instead} use a SliceSampler in its place.")
    if not getattr(sampler, "shuffle", True):
        _refuse("a sampler with shuffle=False", "Iterate over the buffer itself.")
    if not isinstance(sampler, rl.SliceSampler):
        return None
    if sampler.fragmented or any(sampler.span):
        _refuse("a SliceSampler with span or fragmented", f"{instead} leave those options out.")
    if buffer.batch_size % (sampler.slice_len or sampler.num_slices):
        raise UsageError(
            f"A batch of {buffer.batch_size} steps does not split into the sampler's slices. "
            "Make batch_size a multiple of its slice_len or num_slices."
        )
    return sampler.slice_len or buffer.batch_size // sampler.num_slices


def _episode_starts(data: Any, count: int) -> Ints:
    """The frame at which each row's episode starts, by the first reference that the row has."""
    starts = np.full(count, -1)
    for value in data.values(include_nested=True) if is_tensor_collection(data) else [data]:
        if holds_references(value):
            guard, first = (
                value.get(name).numpy(force=True).reshape(count, -1)[:, 0]
                for name in ("guard", "episode")
            )
            starts = np.where((starts < 0) & (guard != 0), first.astype(np.int64), starts)
    return starts


class BufferSteps:
    """The rows that a buffer holds now. Those of several environments are numbered end to end."""

    def __init__(self, buffer: Any) -> None:
        if not isinstance(buffer, rl.ReplayBuffer):
            raise TypeError(f"PooledLoader takes a ReplayBuffer, got {type(buffer).__name__}.")
        if buffer.batch_size is None:
            raise UsageError("PooledLoader uses the buffer's batch size. Give it batch_size=.")
        self._buffer, self.batch_size = buffer, int(buffer.batch_size)
        slice_len = _slice_len(buffer)
        if not len(buffer):
            raise UsageError("The buffer is empty. Fill it before making a PooledLoader.")
        self._state = self._current_state()
        self._view = StorageView(buffer.storage)
        self.count = self._view.count
        self.slice_len = slice_len or 1
        self.per_batch = self.batch_size // self.slice_len
        self.trajectories = None if slice_len is None else self._trajectories()
        self.keys = FrameKeys()
        row = self._stored(np.zeros(1, np.int64))
        nbytes = row.bytes() if is_tensor_collection(row) else 0
        self.chunk = int(np.clip(_CHUNK_BYTES // max(1, nbytes), 1, _CHUNK_ROWS))

    def _trajectories(self) -> Trajectories:
        sampler = self._buffer.sampler
        index, lengths = torchrl_private.trajectories(sampler, self._buffer.storage)
        starts = self._view.positions(index)
        long = lengths >= self.slice_len
        if not long.any():
            raise UsageError(
                f"Slices have {self.slice_len} steps, but the longest trajectory has "
                f"{lengths.max()}. Lower slice_len, or check the sampler's traj_key."
            )
        if not (sampler.strict_length or long.all()):
            _refuse(
                "strict_length=False with trajectories shorter than a slice",
                "Pass the sampler strict_length=True, which leaves them out.",
            )
        return Trajectories(starts[long], lengths[long])

    def _current_state(self) -> tuple[Any, ...]:
        buffer = self._buffer
        storage = buffer.storage
        transforms = torchrl_private.transforms_of(buffer)
        decoding = list(filter(_decodes, transforms))
        return storage, len(storage), torchrl_private.revision(storage), buffer.sampler, decoding

    def changed(self) -> bool:
        return self._current_state() != self._state

    def slice_starts(self, seed: int, epoch: int) -> Ints | None:
        if self.trajectories is None:
            return None
        return np.sort(self._view.later(*self.trajectories.cut(self.slice_len, seed, epoch)))

    def rows_of(self, starts: Ints) -> Ints:
        """The `[slices, slice_len]` rows of the slices that begin at `starts`."""
        return self._view.later(starts[:, None], np.arange(self.slice_len))

    def _stored(self, rows: Ints) -> Any:
        return torchrl_private.collated(self._buffer, self._view.take(rows))

    def batch(self, starts: Ints, pool: FramePool) -> Any:
        """What the buffer gives for these steps or slices, with its frames from `pool`."""
        rows = self.rows_of(starts)
        if getattr(self._buffer.sampler, "output_layout", "flat") == "flat":
            rows = rows.ravel()
        sampling = reads.reading(reads.Read(self._buffer, batch_size=self.batch_size))
        with _serial_torch() as limit, lending(pool), sampling:
            pool.before_read = limit.restore_original_limits  # Transforms of frames have work.
            if len(self._view.shape) == 1:
                batch = self._buffer[torch.from_numpy(rows)]
            else:  # Indexing this buffer picks whole environments, or decodes all that it holds.
                batch = self._buffer.transform(self._stored(rows))
        return self._with_positions(batch, rows)

    def _with_positions(self, batch: Any, rows: Ints) -> Any:
        """Where `sample` would put positions over a stored "index", do the same."""
        if not (
            isinstance(self._buffer, rl.TensorDictReplayBuffer) and is_tensor_collection(batch)
        ):
            return batch
        if batch.shape != rows.shape or batch.get("index", None) is None:
            return batch
        index = self._view.index(rows)
        positions = np.stack(index, -1) if len(index) > 1 else index[0].copy()
        return put(batch.clone(recurse=False), {"index": torch.from_numpy(positions)})

    def frames(self, rows: Ints) -> tuple[Ints, Ints]:
        """The sorted keys of the distinct frames that the rows need, and the first to need each."""
        keys, steps = [rows[:0]], [rows[:0]]
        for first in range(0, len(rows), self.chunk):
            for need in self._ask(rows[first : first + self.chunk])[0]:
                keys.append(need.keys.ravel())
                steps.append((first + need.steps).repeat(need.keys.shape[1]))
        key, step = np.concatenate(keys), np.concatenate(steps)
        order = np.lexsort((step, key))
        order = order[np.diff(key[order], prepend=-1) != 0]
        return key[order], step[order]

    def needs_and_episodes(self, rows: Ints) -> tuple[list[Need], Ints]:
        """What the transforms would decode for these rows, and where their episodes start."""
        needs, data = self._ask(rows)
        return needs, _episode_starts(data, len(rows))

    def _ask(self, rows: Ints) -> tuple[list[Need], Any]:
        """Run the transforms that lead up to decoding. Those that take frames are never run."""
        listener = _Listener()
        with _serial_torch(), lending(listener):
            data = self._stored(rows)
            if is_tensor_collection(data):
                data = data.clone(recurse=False)  # A list storage hands out its own rows.
            for transform in torchrl_private.transforms_of(self._buffer):
                if _decodes(transform):
                    listener.asked += transform.requests(data)
                elif not listener.asked:
                    with suppress(_HeardError):
                        data = transform(data)
            needs = [self._need(reader, request, len(rows)) for reader, request in listener.asked]
        return [need for need in needs if len(need.steps)], data

    def _need(self, reader: Reader, request: Request, count: int) -> Need:
        keys = self.keys.of(reader, request)
        if request.among is not None:
            if not request.among.any():
                return Need(keys[:0], keys[:0, None])
            some, places = keys, request.among.repeat(len(keys) // request.among.sum())
            keys = np.full(len(places), -1)
            keys[places] = some
        if len(keys) % count:
            raise UsageError(
                "A transform drops or adds rows before they are decoded, so PooledLoader can't "
                "tell which frames a step needs. Move it after the decoding transform."
            )
        keys = keys.reshape(count, -1)
        latest = keys.max(1, initial=-1, keepdims=True)
        steps = np.flatnonzero(latest >= 0)
        return Need(steps, np.where(keys < 0, latest, keys)[steps])
