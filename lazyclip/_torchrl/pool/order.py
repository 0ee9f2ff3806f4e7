"""Interleaves blocks into batches. Pure, as `blocks` is.

Shuffled blocks are laid end to end in *lanes*. All lanes play at once, from the first batch to the
last, each giving out its current block's samples in random order. So the pool holds about one block
for each lane, and a batch draws evenly on them all. That holds for the first and last batches too.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._torchrl.pool.blocks import (
    AHEAD,
    Blocks,
    EpochSamples,
    Floats,
    Sizes,
    counting,
    heads,
    uniform,
)
from lazyclip.errors import UsageError


class EpochOrder(NamedTuple):
    """The batches that one pool serves."""

    rows: Ints  # Of the samples, in the order in which they are given out.
    episode: Ints  # Of each sample.
    block: Ints  # Of each sample.
    bounds: Ints  # Batch i is rows[bounds[i] : bounds[i + 1]].
    blocks: int
    lanes: int
    slots: Ints  # How many frames of each type the pool has room for.

    def batch(self, number: int) -> Ints:
        return self.rows[self.bounds[number] : self.bounds[number + 1]]


def _turns(lengths: Ints, lanes: int, stagger: Floats) -> tuple[Floats, Floats]:
    """When each block starts and how long it lasts, as fractions of the whole."""
    lane = (lengths.cumsum() - lengths // 2 - 1) * lanes // lengths.sum()
    firsts = heads(lane) if lanes < len(lengths) else np.arange(lanes)
    counts = np.diff(firsts, append=len(lengths))
    # Or equal blocks would all end in the same batch, and the whole pool be decoded at once.
    spans = lengths.astype(np.float64)
    spans[firsts] *= 1 + stagger[firsts]
    spans[firsts + counts - 1] *= 1 - stagger[firsts]
    starts = spans.cumsum() - spans
    totals = np.add.reduceat(spans, firsts).repeat(counts)
    return (starts - starts[firsts].repeat(counts)) / totals, spans / totals


def _peaks(starts: Floats, stops: Floats, frames: Ints) -> Ints:
    by_time = np.concatenate([starts, stops]).argsort(kind="stable")
    return np.concatenate([frames, -frames])[by_time].cumsum(0).max(0)


def interleaved(
    samples: EpochSamples, blocks: Blocks, batches: Ints, sizes: Sizes, pool_bytes: int, *seed: int
) -> EpochOrder:
    """Play the blocks in as many lanes as the pool has room for, in batches of these sizes."""
    lengths, count = blocks.lengths, int(blocks.lengths.sum())
    kind = samples.runs.kind[samples.run_at(blocks.places)]
    frames, room = sizes.frames_of(kind, lengths * samples.slice_len), pool_bytes * (1 - AHEAD)
    stagger = uniform(len(lengths), *seed, 0) - 0.5
    lanes = int(np.clip(room / max(1, (frames @ sizes.frame_bytes).mean()), 1, len(lengths)))
    while True:
        starts, spans = _turns(lengths, lanes, stagger)
        # A block stays until the batch that has its last sample is whole.
        peaks = _peaks(starts, starts + spans + batches.max() / count, frames)
        peak = max(1, int(peaks @ sizes.frame_bytes))
        if peak <= room:
            break
        if lanes == 1:
            raise UsageError(
                f"A pool of {pool_bytes:,} bytes in each process can't hold the frames of one "
                f"batch. Raise pool_bytes to many times {peak:,} for each process, or decode "
                "smaller frames with size=."
            )
        lanes = max(1, int(lanes * max(room / peak, 0.9)))

    block, within = np.arange(len(lengths), dtype=np.int32).repeat(lengths), counting(lengths)
    times = starts[block] + (spans / lengths)[block] * (within + uniform(count, *seed, 1))
    by_time = times.argsort(kind="stable")
    within = within[np.argsort(block + uniform(count, *seed, 2) / 2, kind="stable")]
    places = blocks.places[block] + within
    return EpochOrder(
        rows=samples.rows_at(places)[by_time],
        episode=samples.runs.episode[samples.run_at(places)][by_time],
        block=block[by_time],
        bounds=np.append(0, batches.cumsum()),
        blocks=len(lengths),
        lanes=lanes,
        # A pool that is larger than the data takes no more than the data needs.
        slots=np.minimum(peaks * (pool_bytes / peak), frames.sum(0)).astype(np.int64),
    )
