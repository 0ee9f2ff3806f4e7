"""The order of an epoch, at sizes that real videos would make slow."""

import tracemalloc

import numpy as np
import pytest

from lazyclip import UsageError
from lazyclip._torchrl.pool import shares
from lazyclip._torchrl.pool.blocks import (
    EpochSamples,
    Sizes,
    StepGroups,
    Trajectories,
    shuffled_blocks,
)
from lazyclip._torchrl.pool.mixing import measure, shortfall
from lazyclip._torchrl.pool.shares import Shares

FRAME = 224 * 224 * 3
# Steps with their next frames.
SIZES = Sizes(np.append(0, np.arange(2, 514))[None, :, None], np.array([FRAME]), np.ones(1), 1)


def steps_of(episodes, length, gop):
    """With a file for each episode."""
    keyframes = np.arange(0, length, gop)
    episode = np.arange(episodes).repeat(len(keyframes))
    first = episode * length + np.tile(keyframes, episodes)
    lengths = np.diff(first, append=episodes * length)
    return EpochSamples(StepGroups(first, lengths, first, episode, episode, np.zeros_like(episode)))


def laps(samples, pool_bytes, per_batch=60, seed=0, done=0):
    return Shares(per_batch, pool_bytes, seed, False, 0, 1).laps(samples, SIZES, 0, 0, 1, done)


def batches(laps):
    return [o.batch(n).tolist() for o, first in laps for n in range(first, len(o.bounds) - 1)]


def test_a_gigabyte_mixes_200_episodes_from_the_first_batch_to_the_last():
    samples = steps_of(200, 150, 30)
    ((order, _),) = laps(samples, 10**9)
    counts = [len(set(order.batch(n) // 150)) for n in range(500)]
    mixing = measure(order, samples)

    assert min(counts) >= 40
    assert mixing.episodes == pytest.approx(np.mean(counts), abs=0.5)
    assert mixing.uniform == pytest.approx(52, abs=0.1)
    assert not shortfall(order, 60)


@pytest.mark.parametrize(("gop", "pool_bytes"), [(30, 10**9), (2, 10**8), (250, 10**10)])
def test_blocks_start_at_keyframes(gop, pool_bytes):
    blocks = shuffled_blocks(steps_of(20, 500, gop), SIZES, 60, pool_bytes, 0)
    assert not (blocks.places % 500 % gop).any()


def test_long_groups_are_cut_as_far_as_the_pool_requires():
    samples, pools = steps_of(100, 250, 250), (4e9, 1e9, 2e8, 3e7)
    lengths = [shuffled_blocks(samples, SIZES, 60, size, 0).lengths.max() for size in pools]
    assert lengths == [250, 84, 17, 8]


@pytest.mark.parametrize("seed", range(25))
def test_every_step_comes_once_and_the_frames_in_use_fit(seed):
    rng = np.random.default_rng(seed)
    episodes, length, gop, per_batch = rng.integers(1, (40, 200, 100, 50)).tolist()
    pool_frames = int(rng.integers(150, 2000))
    ((order, _),) = laps(steps_of(episodes, length, gop), pool_frames * FRAME, per_batch, seed)

    assert sorted(order.rows) == list(range(episodes * length))
    batch = np.arange(len(order.rows)) // per_batch
    held = np.zeros(batch[-1] + 1)
    for number in range(order.blocks):
        mine = batch[order.block == number]
        held[mine.min() : mine.max() + 1] += len(mine) + 1
    assert held.max() <= order.slots[0] <= pool_frames


def test_blocks_are_needed_a_few_at_a_time():
    ((order, _),) = laps(steps_of(400, 60, 30), 10**9)
    first_batches = np.unique(order.block, return_index=True)[1] // 60
    assert np.bincount(first_batches)[5:].max() < order.lanes / 8


def test_a_long_share_is_played_in_laps_that_resume_anywhere(monkeypatch):
    monkeypatch.setattr(shares, "_LAP_SAMPLES", 1)
    samples, pool_bytes = steps_of(30, 100, 10), 100 * FRAME
    whole = batches(laps(samples, pool_bytes, 7))

    assert len(list(laps(samples, pool_bytes, 7))) == 4
    assert sorted(row for batch in whole for row in batch) == list(range(3000))
    assert set(map(len, whole[:-1])) == {7}
    for done in (1, 106, 107, 108, 428, 429):
        assert batches(laps(samples, pool_bytes, 7, done=done)) == whole[done:]


def test_planning_ten_million_steps_takes_a_few_bytes_for_each():
    samples = steps_of(20_000, 500, 30)
    tracemalloc.start()
    try:
        next(laps(samples, 10**9))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(samples)


def test_ranks_get_equal_counts_of_batches_that_are_never_empty():
    for *counts, drop_last in np.ndindex(40, 5, 5, 2):
        samples, per_batch, ranks = (count + 1 for count in counts)
        each = [Shares(per_batch, 1, 0, drop_last, rank, ranks) for rank in range(ranks)]
        try:
            shared = [share.batches(samples) for share in each]
        except UsageError:
            assert per_batch == 1 or samples < ranks * (per_batch if drop_last else 1)
            continue
        firsts, sizes = map(np.array, zip(*shared, strict=True))
        assert firsts.tolist() == [0, *sizes.sum(1).cumsum()[:-1]]
        assert sizes.min() > 0 and sizes.max() <= per_batch
        assert (sizes[:, : None if drop_last else -2] == per_batch).all()
        assert 0 <= samples - sizes.sum() < (ranks * per_batch if drop_last else 1)


def test_cuts_reach_every_start_of_a_slice_once_in_as_many_epochs_as_it_has_steps():
    trajectories = Trajectories(np.array([0, 40]), np.array([40, 23]))
    starts = np.concatenate([sum(trajectories.cut(8, 5, epoch)) for epoch in range(8)])
    assert sorted(starts) == [*range(33), *range(40, 56)]
