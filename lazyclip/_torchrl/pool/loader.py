"""`PooledLoader`: which epoch comes next, whose share it is, and where it stands."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from lazyclip._decode.frame_cache import CacheInfo, make_cache
from lazyclip._io.paths import PathLike
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.versions import refuse_newer
from lazyclip._torchrl.pool.blocks import EpochSamples
from lazyclip._torchrl.pool.feed import feed
from lazyclip._torchrl.pool.mixing import Mixing, measure, shortfall
from lazyclip._torchrl.pool.order import EpochOrder
from lazyclip._torchrl.pool.shares import Shares
from lazyclip._torchrl.pool.steps import BufferSteps
from lazyclip._torchrl.pool.survey import survey
from lazyclip.distributed.shards import _this_process
from lazyclip.errors import LazyClipWarning, UsageError

_FORMAT = 1  # Of `state_dict`.
_MOST_WORKERS = 1024


class _Pass(NamedTuple):
    epoch: int
    start: int = 0  # The count of this rank's batches that were given out before.
    workers: int = 0  # How many processes share it on each rank, or 0 if that is open.


@dataclass
class _Progress:
    """Of the part of a pass that this process makes itself."""

    of: _Pass
    batches: int = 0
    left: bool = False


class PooledLoader(IterableDataset[Any]):
    """Yields epochs of a replay buffer, decoding each block of frames once into a shuffle pool.

    An epoch has each step once, and a batch is what `buffer[indices]` gives. If the buffer samples
    slices, the epoch has slices that don't overlap. Each pass over the loader is the next epoch.
    The steps at a trajectory's ends that don't fill a slice are left out, and nothing marks a
    slice's last step as truncated. Rows may be written between epochs, but not during one.

    Args:
        buffer: A replay buffer of references, with a batch size and its decoding transform.
        pool_bytes: The memory for decoded frames. `DataLoader` workers divide it among them.
        seed: With the epoch, it decides the order. All ranks must pass the same.
        drop_last: Leave out the steps that don't fill a batch on every rank.
        rank, world_size: By default, those of the process group, or else the ones that
            `torchrun` puts in the environment.
        cache_bytes, cache_dir: As in `DecodeVideoTransform`: a cache beside the pool, which spares
            later epochs the decoding. By default, the cache of the buffer's transform is used.
    """

    def __init__(
        self,
        buffer: Any,
        *,
        pool_bytes: int | float = 1_000_000_000,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        cache_bytes: int = 0,
        cache_dir: PathLike | None = None,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise UsageError(f"Pass both rank and world_size, or neither; got {rank=}.")
        if rank is None:
            rank, world_size = _this_process()
        world_size = whole_number("world_size", world_size)
        rank = whole_number("rank", rank, 0, world_size - 1)
        pool_bytes, seed = whole_number("pool_bytes", pool_bytes), whole_number("seed", seed, 0)
        self._buffer, self._steps = buffer, BufferSteps(buffer)
        self._survey = survey(self._steps)
        per_batch = self._steps.per_batch
        self._shares = Shares(per_batch, pool_bytes, seed, bool(drop_last), rank, world_size)
        self._cache = make_cache(cache_bytes, cache_dir)
        self._warned = False
        # Workers are copies, so passes are kept in shared memory. A row is a worker's next pass,
        # and the last row is the latest pass that was begun.
        self._passes = torch.zeros(_MOST_WORKERS + 1, 3, dtype=torch.int64, device="cpu")
        self._passes.share_memory_()
        self._given: _Progress | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._passes.share_memory_()

    def _refresh(self) -> None:
        if self._steps.changed():
            steps = BufferSteps(self._buffer)
            self._steps, self._survey = steps, survey(steps)
            self._shares = self._shares._replace(per_batch=steps.per_batch)

    def _current(self) -> _Pass:
        """The pass under way, or else the next one."""
        latest = _Pass(*self._passes[-1].tolist())
        return latest if latest.workers else _Pass(*self._passes[0].tolist())

    def _move_to(self, place: _Pass) -> None:
        self._passes[:-1], self._passes[-1] = self._passes.new_tensor(place), 0
        self._given = None

    def _samples(self, epoch: int) -> EpochSamples:
        starts = self._steps.slice_starts(self._shares.seed, epoch)
        return EpochSamples(self._survey.runs, starts, self._steps.slice_len)

    def _batches_in(self, epoch: int) -> int:
        return len(self._shares.batches(len(self._samples(epoch)))[1])

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. With slices, it varies a little by epoch."""
        self._refresh()
        if self._given and not self._given.left:
            return self._batches_in(self._given.of.epoch)
        return self._batches_in(int(self._passes[0, 0]))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A loaded state of the same epoch keeps its place."""
        coming = _Pass(*self._passes[0].tolist())
        epoch = whole_number("epoch", epoch, 0)
        self._move_to(coming if coming.epoch == epoch else _Pass(epoch))

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        whole_number("num_workers", workers, 1, _MOST_WORKERS)
        epoch, start, saved_with = self._passes[worker].tolist()
        if start and saved_with != workers:
            raise UsageError(
                f"The loaded state is from an epoch that {saved_with} processes shared on each "
                f"rank, and now there are {workers}. Resume with the same num_workers."
            )
        self._refresh()
        following = self._passes.new_tensor(_Pass(epoch + 1))
        self._passes[worker] = following
        if not worker:
            self._passes[workers:-1] = following
            self._passes[-1] = self._passes.new_tensor(_Pass(epoch, start, workers))
        self._given = _Progress(_Pass(epoch, start, workers))
        return self._play(self._given, worker, self._steps, self._samples(epoch))

    def _play(
        self, given: _Progress, worker: int, steps: BufferSteps, samples: EpochSamples
    ) -> Iterator[Any]:
        epoch, start, workers = given.of
        # A DataLoader starts with its first worker, which must then have batch number `start`.
        done, role = divmod(start + worker, workers)
        laps = self._shares.laps(samples, self._survey.sizes, epoch, role, workers, done)
        room = self._shares.pool_bytes // workers
        try:
            for order, first in laps:
                if not (self._warned or self._shares.rank or worker):
                    self._warned = True
                    self._warn_of_poor_mixing(order, samples, room)
                with closing(feed(steps, order, first, room, self._cache)) as batches:
                    for batch in batches:
                        given.batches += 1
                        yield batch
        finally:
            given.left = True
        if given is self._given and not get_worker_info():
            self._passes[-1], self._given = 0, None

    def cache_info(self) -> CacheInfo:
        """The hit rate and the size of the frame cache, over this process and its workers."""
        caches = [self._cache, *(kind.reader.cache for kind in self._steps.keys.types)]
        return next((cache.info() for cache in caches if cache), CacheInfo())

    def mixing(self, num_workers: int = 0) -> Mixing:
        """Measure the epoch's order, as a `DataLoader` with so many workers would give it."""
        self._refresh()
        workers = max(1, whole_number("num_workers", num_workers, 0))
        epoch = self._current().epoch
        return measure(self._first_lap(epoch, workers), self._samples(epoch))

    def _first_lap(self, epoch: int, workers: int = 1) -> EpochOrder:
        laps = self._shares.laps(self._samples(epoch), self._survey.sizes, epoch, 0, workers, 0)
        return next(laps)[0]

    def _warn_of_poor_mixing(self, order: EpochOrder, samples: EpochSamples, room: int) -> None:
        growth = shortfall(order, self._shares.per_batch)
        if growth:
            mixing = measure(order, samples)
            warnings.warn(
                f"A pool of {room:,} bytes in each process holds only {mixing.blocks} blocks of "
                f"about {mixing.block_steps:.0f} steps, so a batch draws on {mixing.episodes:.0f} "
                f"episodes where uniform sampling gives {mixing.uniform:.0f}. That can harm "
                f"learning. Raise pool_bytes to about {self._shares.pool_bytes * growth:,.0f}, or "
                "decode smaller frames with size=.",
                LazyClipWarning,
                stacklevel=3,
            )

    def _settings(self) -> dict[str, Any]:
        shares, steps = self._shares, self._steps
        return {
            "seed": shares.seed,
            "pool_bytes": shares.pool_bytes,
            "drop_last": shares.drop_last,
            "world_size": shares.world_size,
            "batch_size": steps.batch_size,
            "slice_len": steps.slice_len,
            "steps": steps.count,
        }

    def _position(self, batches: int | None) -> _Pass:
        given = self._given
        info = get_worker_info()
        if info:
            if given is None:
                return _Pass(*self._passes[info.id].tolist())
            return given.of._replace(start=given.of.start + given.batches * given.of.workers)
        current = self._current()
        if not self._passes[-1, 2]:  # No pass is under way.
            return current
        if batches is None and not (given and given.of == current):
            raise UsageError(
                "DataLoader workers run ahead of the loop, so the loader can't tell where it "
                "stands. Call state_dict(batches=n) with the count of batches taken in this pass. "
                "Between epochs, call set_epoch first."
            )
        taken = given.batches if batches is None and given else batches
        most = self._batches_in(current.epoch) - current.start
        return current._replace(start=current.start + whole_number("batches", taken, 0, most))

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """Where the loader stands, in plain values. One rank's state serves them all.

        Inside a worker, as torchdata's `StatefulDataLoader` calls it, it is that worker's state.

        Args:
            batches: How many batches the loop has taken in this pass. It is needed behind
                a plain `DataLoader`'s workers, which run ahead of the loop.
        """
        epoch, start, workers = self._position(batches)
        state = {"version": _FORMAT, "epoch": epoch, "batches": start, "workers": workers}
        return state | self._settings() | {"checksum": self._survey.checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from where `state_dict` was called."""
        if "version" in state:
            refuse_newer("This PooledLoader's state", state["version"], _FORMAT)
        fields = {"version", "epoch", "batches", "workers", "checksum", *self._settings()}
        missing = fields - state.keys()
        if missing:
            raise UsageError(f"This is not a PooledLoader's state: it lacks {sorted(missing)}.")
        self._refresh()
        place = _Pass(state["epoch"], state["batches"], state["workers"])
        remedy = f"or call set_epoch({place.epoch}) in place of loading, to start that epoch anew."
        for name, value in self._settings().items():
            if state[name] != value and (place.start or name == "seed"):
                raise UsageError(
                    f"The state was saved with {name}={state[name]}, but this loader has "
                    f"{name}={value}, which gives another order. Make them equal, {remedy}"
                )
        if place.start and state["checksum"] != self._survey.checksum:
            raise UsageError(
                "The state was saved over other rows, videos, windows or frame sizes, so the "
                f"order would differ. Restore those, {remedy}"
            )
        info = get_worker_info()
        if info:
            self._passes[info.id], self._given = self._passes.new_tensor(place), None
        else:
            self._move_to(place)


PooledLoader.__module__ = "lazyclip"  # So that pickles hold the public name.
