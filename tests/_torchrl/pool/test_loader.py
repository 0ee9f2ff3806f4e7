"""What `PooledLoader` yields, what it holds, and what it refuses."""

import gc
import shutil
import sys
import threading
import time
import tracemalloc
import warnings
from itertools import islice

import pytest
import torch
from torchrl import data as rl
from torchrl.envs import Compose

from lazyclip import (
    AugmentClipTransform,
    DecodeVideoTransform,
    LazyClipWarning,
    PooledLoader,
    UsageError,
    VideoChangedError,
)
from tests import fake_cuda
from tests._torchrl.pool.pooling import (
    FRAME,
    KEYS,
    all_from_the_pool,
    assert_same,
    buffer_of,
    epoch,
    flat,
    rows,
    transitions,
)
from tests.numbered import numbers, write_video

pytestmark = pytest.mark.filterwarnings("ignore:A pool of")
SMALL = 60 * FRAME


@pytest.fixture
def steps(episodes):
    return transitions(episodes)


def pool_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lazyclip-pool"]


@pytest.mark.parametrize("pool_bytes", [40 * FRAME, SMALL, 1e12])
def test_an_epoch_has_each_step_once_with_its_own_frames(steps, pool_bytes):
    loader = PooledLoader(buffer_of(steps), pool_bytes=pool_bytes)
    with all_from_the_pool() as decoded:
        batches = list(loader)

    assert [len(batch) for batch in batches] == [8] * 14 + [5] and len(loader) == 15
    assert sorted(flat(batches)) == list(range(117)) != flat(batches)
    for batch in batches:
        assert numbers(batch["frame"]) == batch["number"].tolist()
        assert numbers(batch["next", "frame"]) == (batch["number"] + 1).tolist()
    assert 120 <= sum(decoded) <= (120 if pool_bytes == 1e12 else 140)


@pytest.mark.parametrize(
    "storage", [rl.LazyTensorStorage, rl.LazyMemmapStorage, rl.LazyStackStorage]
)
def test_a_batch_is_what_indexing_gives(steps, storage):
    def scale(batch):
        return batch.set("frame", batch["frame"] / 255)

    chain = Compose(
        DecodeVideoTransform(in_keys="frame", offsets=[-2, 0], size=(24, 32), dtype=torch.float32),
        scale,
        Compose(DecodeVideoTransform(in_keys=[KEYS[1]])),
    )
    buffer = buffer_of(steps[:60], transform=chain, storage=storage(60))
    for batch in epoch(PooledLoader(buffer, pool_bytes=SMALL)):
        assert "frame_is_pad" in batch
        assert_same(batch, buffer[batch["row"]])


def test_blocks_start_where_windows_do(steps):
    """Or each block would decode the whole group before it, for one frame."""
    buffer = buffer_of(steps, transform=DecodeVideoTransform(in_keys=KEYS[::-1], offsets=[-2, 0]))
    order = PooledLoader(buffer, pool_bytes=1200 * FRAME)._first_lap(0)
    firsts = [order.rows[order.block == block].min() % 39 for block in range(order.blocks)]
    assert {14, 26} <= set(firsts) <= {0, 14, 26, 38}


def test_augmentation_is_fresh_and_follows_torchs_seed(steps):
    chain = Compose(
        DecodeVideoTransform(in_keys=KEYS), AugmentClipTransform(in_keys="frame", crop=30)
    )
    loader, passes = PooledLoader(buffer_of(steps, transform=chain), pool_bytes=SMALL), []
    for seed in (0, 0, 1):
        loader.set_epoch(0)
        torch.manual_seed(seed)
        passes.append(torch.cat(epoch(loader)))

    assert_same(passes[0], passes[1])
    assert torch.equal(passes[0]["row"], passes[2]["row"])
    assert not torch.equal(passes[0]["frame"], passes[2]["frame"])


@pytest.mark.skipif(sys.platform != "linux", reason="torch may have no OpenMP")
def test_torch_has_one_thread_for_rows_and_all_its_threads_for_frames(steps):
    before, after, usual = set(), set(), torch.get_num_threads()

    def noting(seen):
        return lambda batch: seen.add(torch.get_num_threads()) or batch

    chain = Compose(noting(before), DecodeVideoTransform(in_keys=KEYS), noting(after))
    torch.set_num_threads(2)
    try:
        list(PooledLoader(buffer_of(steps[:16], transform=chain)))
        assert (before, after, torch.get_num_threads()) == ({1}, {2}, 2)
    finally:
        torch.set_num_threads(usual)


def test_frames_that_could_not_be_foreseen_are_still_right(steps):
    def jitter(batch):
        other = torch.where(torch.rand(len(batch)) < 0.3, 116 - batch["row"], batch["row"])
        return batch.set("frame", steps["frame"][other]).set("number", steps["number"][other])

    buffer = buffer_of(steps, transform=Compose(jitter, DecodeVideoTransform(in_keys=KEYS)))
    for batch in PooledLoader(buffer, pool_bytes=SMALL):
        assert numbers(batch["frame"]) == batch["number"].tolist()


def test_rows_in_any_order_are_decoded_in_blocks(steps):
    loader = PooledLoader(buffer_of(steps[torch.randperm(117)]), pool_bytes=SMALL)
    with all_from_the_pool() as decoded:
        assert sorted(flat(loader)) == list(range(117))
    assert sum(decoded) <= 140


@pytest.mark.parametrize(
    ("sampler", "shape"),
    [
        (lambda: rl.SliceSampler(slice_len=3), (12,)),
        (lambda: rl.SliceSamplerWithoutReplacement(num_slices=4, traj_key="episode"), (12,)),
        (lambda: rl.SliceSampler(slice_len=3, output_layout="batch_time"), (4, 3)),
    ],
)
def test_slices_do_not_overlap_and_are_cut_elsewhere_each_epoch(steps, sampler, shape):
    # The last episode wraps round the end of the storage.
    buffer = buffer_of(steps[:90], 12, storage=rl.LazyTensorStorage(100), sampler=sampler())
    buffer.extend(steps[90:])
    loader, starts = PooledLoader(buffer, pool_bytes=SMALL), []
    for _ in range(3):
        count, batches = len(loader), epoch(loader)
        slices = torch.cat([batch.reshape(-1, 3) for batch in batches])
        assert len(batches) == count and batches[0].shape == shape
        assert numbers(slices["frame"]) == slices["number"].tolist()
        assert (slices["number"].diff() == 1).all()
        assert len(slices["row"].unique()) == slices.numel() >= 100 - 3 * 4
        starts += slices["row"][:, 0].tolist()
    assert len(set(starts)) == len(starts) == 100 - 3 * 2


def test_the_order_follows_the_seed_and_the_epoch_alone(steps):
    def loader(seed, threads):
        decode = DecodeVideoTransform(in_keys=KEYS, num_threads=threads)
        return PooledLoader(buffer_of(steps, transform=decode), pool_bytes=SMALL, seed=seed)

    one, other = loader(0, 1), loader(0, 3)
    first, second = rows(one), rows(one)
    other.set_epoch(1)
    assert rows(other) == second != first
    other.set_epoch(0)
    assert rows(other) == first != rows(loader(1, 1))


def test_frames_go_to_the_gpu_in_one_upload_for_each_key(steps, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("stands in for a GPU")
    gpu = fake_cuda.install(monkeypatch)
    decode = DecodeVideoTransform(in_keys="frame", device="cuda:2", dtype=torch.float16)
    batches = epoch(PooledLoader(buffer_of(steps[:16], transform=decode)))

    assert gpu.uploads == [((8, 3, 48, 64), torch.uint8)] * 2 and set(gpu.devices) == {2}
    assert batches[0]["frame"].dtype == torch.float16
    assert numbers(batches[0]["frame"]) == batches[0]["number"].tolist()


def test_memory_stays_within_the_pool_and_leaving_early_frees_it(steps):
    frame, decode = 3 * 200 * 200, DecodeVideoTransform(in_keys=KEYS, size=(200, 200))
    loader = PooledLoader(buffer_of(steps, 2, decode), pool_bytes=40 * frame)
    epoch(loader)  # Decoders and imports stay, so they must not be counted.
    gc.disable()
    tracemalloc.start()
    try:
        for _ in islice(loader, 50):
            assert pool_threads()
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()

    # Two batches of four frames, and a few frames that are being resized.
    assert 35 * frame < peak < (40 + 8 + 6) * frame
    assert left < (4 + 2) * frame and not pool_threads()


def test_decoding_runs_ahead_of_the_loop(steps):
    loader = PooledLoader(buffer_of(steps, 2), pool_bytes=SMALL)
    order = loader._first_lap(0)
    with all_from_the_pool() as decoded:
        batches = iter(loader)
        taken = [next(batches) for _ in range(20)]
        blocks, deadline = order.block.tolist(), time.monotonic() + 30
        while sum(decoded) <= sum(blocks.count(b) + 1 for b in set(blocks[: 2 * len(taken)])):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        batches.close()


def test_an_error_in_the_background_is_raised_in_the_loop(episodes, tmp_path):
    paths = [shutil.copy(path, tmp_path) for path in episodes]
    loader = PooledLoader(buffer_of(transitions(paths)), pool_bytes=SMALL)
    write_video(paths[1], range(500, 540))
    with pytest.raises(VideoChangedError, match=r"1\.mp4"):
        list(loader)
    assert not pool_threads()


def test_frames_of_another_size_are_refused(episodes, tmp_path):
    paths = [episodes[0], write_video(tmp_path / "wide.mp4", range(20), size=(48, 96))]
    with pytest.raises(UsageError, match=r"wide\.mp4 is 48x96.*size="):
        list(PooledLoader(buffer_of(transitions(paths))))


@pytest.mark.parametrize(
    "change", [lambda b, s: b.extend(s[:1]), lambda b, s: b.__setitem__(3, s[4])]
)
def test_rows_may_change_between_epochs_but_not_during_one(steps, change):
    buffer = buffer_of(steps[:40])
    loader = PooledLoader(buffer)
    with pytest.raises(UsageError, match="changed during an epoch"):
        for _ in loader:
            change(buffer, steps)
    assert sorted(flat(loader)) == sorted(buffer[:]["row"].tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"sampler": rl.PrioritizedSampler(200, 0.7, 0.5)}, "PrioritizedSampler"),
        (lambda: {"sampler": rl.PrioritizedSliceSampler(200, 1, 1, slice_len=4)}, "Prioritized"),
        (lambda: {"sampler": rl.SamplerWithoutReplacement(shuffle=False)}, "shuffle=False"),
        (lambda: {"sampler": rl.SliceSampler(slice_len=4, span=True)}, "span"),
        (lambda: {"sampler": rl.SliceSampler(slice_len=3)}, "multiple of"),
        (lambda: {"sampler": rl.SliceSampler(slice_len=4, strict_length=False)}, "strict_length"),
        (lambda: {"sampler": rl.SliceSampler(slice_len=40), "batch_size": 40}, "longest.* 39"),
        (lambda: {"sample_unit": rl.Sequence(length=2)}, "sample_unit"),
        (lambda: {"kind": rl.PrioritizedReplayBuffer, "alpha": 1, "beta": 1}, "Prioritized"),
        (lambda: {"batch_size": None}, "batch_size="),
        (lambda: {"transform": Compose()}, "decodes no video"),
    ],
)
def test_a_buffer_that_it_cannot_honour_is_refused(steps, options, message):
    with pytest.raises(UsageError, match=message):
        PooledLoader(buffer_of(steps[:41], **options()))


def test_bad_arguments_are_refused(steps):
    buffer = buffer_of(steps)
    for options in {"pool_bytes": "1GB"}, {"seed": -1}, {"rank": 1}, {"rank": 2, "world_size": 2}:
        with pytest.raises(UsageError, match=next(iter(options))):
            PooledLoader(buffer, **options)
    with pytest.raises(UsageError, match="Raise pool_bytes"):
        list(PooledLoader(buffer, pool_bytes=5 * FRAME))
    with pytest.raises(UsageError, match="empty"):
        PooledLoader(rl.ReplayBuffer(batch_size=2))
    with pytest.raises(TypeError, match="ReplayBuffer"):
        PooledLoader(steps)


def test_mixing_is_reported_and_a_small_pool_warned_of_once(steps):
    buffer = buffer_of(steps, 9)
    loader = PooledLoader(buffer, pool_bytes=40 * FRAME)
    mixing = loader.mixing()
    with pytest.warns(LazyClipWarning, match="A pool of 371,200 bytes.*Raise pool_bytes"):
        counts = [len(batch["episode"].unique()) for batch in loader]

    assert (mixing.episodes, mixing.fewest) == (pytest.approx(sum(counts) / 13), min(counts))
    assert mixing.uniform == pytest.approx(3 * (1 - (2 / 3) ** 9))
    with warnings.catch_warnings(action="error"):
        list(loader)
        list(PooledLoader(buffer))


def test_progress_shows_while_the_pool_fills(steps, monkeypatch, capsys):
    tqdm = pytest.importorskip("tqdm")
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    list(PooledLoader(buffer_of(steps), pool_bytes=SMALL))
    assert capsys.readouterr().err.count("Filling the pool:   0%") == 1
