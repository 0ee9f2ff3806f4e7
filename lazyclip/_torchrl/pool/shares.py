"""Divides an epoch among ranks and their workers. Pure, as `blocks` is."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._torchrl.pool.blocks import EpochSamples, Sizes, shuffled_blocks
from lazyclip._torchrl.pool.order import EpochOrder, interleaved
from lazyclip.errors import UsageError

# An order takes memory for each sample, so a long share is played in laps, each with a pool of its
# own. A lap has about this many samples at most, or this many pools' worth if that is more.
_LAP_SAMPLES, _LAP_POOLS = 1 << 19, 8


class Shares(NamedTuple):
    per_batch: int  # Samples.
    pool_bytes: int
    seed: int
    drop_last: bool
    rank: int
    world_size: int

    def batches(self, samples: int) -> tuple[int, Ints]:
        """How many samples the lower ranks take, and the sizes of this rank's batches."""
        per_batch, rank = self.per_batch, self.rank
        least, more = divmod(samples, self.world_size)
        if self.drop_last:
            count = least // per_batch
            first, mine = rank * count * per_batch, count * per_batch
        else:
            count = -(-(least + bool(more)) // per_batch)
            first, mine = rank * least + min(rank, more), least + (rank < more)
        if not 0 < count <= least:
            raise UsageError(
                f"{samples} steps or slices don't make equal counts of batches of {per_batch} for "
                f"{self.world_size} ranks with drop_last={self.drop_last}. Change batch_size or "
                "drop_last."
            )
        sizes = np.full(count, per_batch)
        sizes[-1] = mine - (count - 1) * per_batch
        if not sizes[-1]:  # Another rank has one sample more, and a batch for it.
            sizes[-2:] = per_batch - per_batch // 2, per_batch // 2
        return first, sizes

    def laps(
        self, samples: EpochSamples, sizes: Sizes, epoch: int, worker: int, workers: int, done: int
    ) -> Iterator[tuple[EpochOrder, int]]:
        """A worker's orders after it has given `done` batches, each with the batch to start at."""
        room, seed = self.pool_bytes // workers, (self.seed, epoch)
        first, batches = self.batches(len(samples))
        # A DataLoader takes from its workers in turn, so each has every n-th batch.
        first += sum(int(batches[other::workers].sum()) for other in range(worker))
        batches = batches[worker::workers]
        if done >= len(batches):
            return
        bounds = np.append(0, batches.cumsum())
        blocks = shuffled_blocks(samples, sizes, self.per_batch, room, *seed)
        blocks = blocks.part(first, first + bounds[-1])
        most = max(_LAP_SAMPLES, _LAP_POOLS * sizes.steps_within(room) // samples.slice_len)
        laps = min(-(-int(bounds[-1]) // most), len(batches))
        for start, stop in pairwise((np.arange(laps + 1) * len(batches) // laps).tolist()):
            if done < stop:
                lap = blocks.part(bounds[start], bounds[stop]), batches[start:stop]
                own = (*seed, self.rank, worker, start)
                yield interleaved(samples, *lap, sizes, room, *own), max(0, done - start)
