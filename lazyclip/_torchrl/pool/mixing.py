"""Measures how well an order mixes episodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lazyclip._torchrl.pool.blocks import EpochSamples, wanted_lanes
from lazyclip._torchrl.pool.order import EpochOrder

_MEASURED_BATCHES = 256


class Mixing(NamedTuple):
    """How many episodes a batch draws on, and what the pool holds to give that."""

    episodes: float  # The mean over full batches.
    fewest: int
    uniform: float  # The mean under uniform sampling.
    blocks: int  # How many are being drawn on at a time.
    block_steps: float  # Their mean length.


def measure(order: EpochOrder, samples: EpochSamples) -> Mixing:
    sizes = np.diff(order.bounds)
    full = np.flatnonzero(sizes == sizes.max())
    picks = full[np.linspace(0, len(full) - 1, min(len(full), _MEASURED_BATCHES)).astype(int)]
    episodes = np.sort(order.episode[order.bounds[picks, None] + np.arange(sizes.max())])
    counts = 1 + np.count_nonzero(np.diff(episodes), axis=1)
    shares = np.bincount(samples.runs.episode, np.diff(samples.bounds)) / len(samples)
    return Mixing(
        episodes=float(counts.mean()),
        fewest=int(counts.min()),
        uniform=float((1 - (1 - shares) ** sizes.max()).sum()),
        blocks=order.lanes,
        block_steps=len(order.rows) * samples.slice_len / order.blocks,
    )


def shortfall(order: EpochOrder, per_batch: int) -> float:
    """How many times larger the pool should be, or 0 if it is not too small."""
    growth = min(wanted_lanes(per_batch), order.blocks) / order.lanes
    return growth if growth > 2 else 0
