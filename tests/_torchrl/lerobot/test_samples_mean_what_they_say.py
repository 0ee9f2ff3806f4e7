"""Slices are of consecutive steps, "index" is a position, and workers draw apart but share."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset
from torchrl import data as rl

import lazyclip
from lazyclip import LeRobotReplayBuffer, PooledLoader, UsageError, VideoClipRef
from tests._torchrl.lerobot.lerobot_samples import DATA, TOP, TOP_NAME, WRIST, WRIST_NAME, shown
from tests.numbered import numbers

V30 = DATA / "v30"
# Neighbours have one episode's number, and so have the first and the last.
ROOTS = [
    {"root": V30, "episodes": [1]},
    {"root": V30, "episodes": [1, 3], "step_mask": np.arange(240) % 7 > 0},
    {"root": DATA / "v21", "episodes": [5, 1], "drop_n_last_frames": 3},
]
SAMPLERS = {
    "ids": lambda: rl.SliceSampler(slice_len=4, traj_key="episode"),
    "default": lambda: rl.SliceSampler(slice_len=4),
    "tasks": lambda: rl.SliceSampler(num_slices=4, traj_key="task_index", cache_values=True),
    "flags": lambda: rl.SliceSampler(slice_len=4, end_key=("next", "done")),
    "no repeats": lambda: rl.SliceSamplerWithoutReplacement(slice_len=4, drop_last=True),
}


def assert_consecutive(batch):
    slices = batch.reshape(-1, 4)
    assert (slices["absolute_index"].diff() == 1).all() and (slices["frame"].diff() == 1).all()
    assert not slices["dataset_index"].diff().any()


@pytest.mark.parametrize("name", SAMPLERS)
def test_no_slice_crosses_an_episode_a_dataset_or_a_filter(name):
    buffer = LeRobotReplayBuffer(ROOTS, batch_size=16, cameras=[], sampler=SAMPLERS[name]())
    copy = pickle.loads(pickle.dumps(LeRobotReplayBuffer(ROOTS, batch_size=16, cameras=[])))
    copy.set_sampler(SAMPLERS[name]())
    for _ in range(30):
        assert_consecutive(buffer.sample())
        assert_consecutive(copy.sample())


def test_nor_does_one_of_a_pooled_epoch():
    buffer = LeRobotReplayBuffer(ROOTS, batch_size=16, sampler=SAMPLERS["ids"]())
    for batch in PooledLoader(buffer):
        assert_consecutive(batch)


def test_sequences_that_cannot_be_told_where_to_end_are_refused():
    fragmented = rl.SliceSampler(slice_len=4, traj_key="episode", step_key="frame", fragmented=True)
    with pytest.raises(UsageError, match="slice_len="):
        LeRobotReplayBuffer(ROOTS, batch_size=16, cameras=[], sampler=fragmented)


def test_files_can_be_appended_in_any_groups(episodes):
    buffer = rl.ReplayBuffer(
        storage=rl.LazyTensorStorage(150),
        sampler=rl.SliceSampler(slice_len=8, end_key="last"),
        transform=lazyclip.DecodeVideoTransform(in_keys=["pixels"]),
    )
    for files in episodes[:1], episodes[:1], episodes[1:], episodes[2:]:
        frames = VideoClipRef.from_files(files)
        buffer.extend(TensorDict(pixels=frames, last=frames.is_last, batch_size=[len(frames)]))
        assert (np.diff(numbers(buffer.sample(400)["pixels"].view(50, 8, 3, 48, 64))) == 1).all()


def test_index_is_the_position_however_steps_are_read():
    options = {"episodes": [3, 1], "cameras": [WRIST_NAME]}
    ours = LeRobotReplayBuffer(V30, batch_size=7, **options)
    own = rl.TensorDictReplayBuffer(
        storage=rl.TensorStorage(lazyclip.load_lerobot(V30, **options)),
        transform=lazyclip.DecodeVideoTransform(in_keys=[WRIST]),
        batch_size=7,
    )
    for buffer in ours, own:
        batches = [buffer.sample(), *PooledLoader(buffer), ours[[30, -1]], ours[5:9], ours[:]]
        for batch in batches:
            assert shown(buffer[batch["index"]][WRIST]) == shown(batch[WRIST])


class Batches(IterableDataset):
    def __init__(self, source, key):
        self.source, self.key = source, key

    def __iter__(self):
        return (self.source.sample()[self.key] for _ in range(3))


def two_epochs(buffer, key, start="fork"):
    torch.seed()
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": start}
    loader = DataLoader(Batches(buffer, key), **options)
    return [batch.numpy().tobytes() for _ in range(2) for batch in loader]


def test_seeded_workers_draw_apart_and_alike_on_each_run():
    def run(seed):
        return two_epochs(LeRobotReplayBuffer(V30, batch_size=8, cameras=[], seed=seed), "index")

    first = run(0)
    assert len(set(first)) == 12 and run(0) == first and set(first).isdisjoint(run(1))


def test_so_does_a_seeded_augmentation():
    def run():
        shift = lazyclip.AugmentClipTransform(in_keys=[WRIST], shift=8, seed=0)
        one_step = {"cameras": [WRIST_NAME], "step_mask": np.arange(240) == 77}
        return two_epochs(
            LeRobotReplayBuffer(V30, batch_size=4, transform=shift, **one_step), WRIST
        )

    first = run()
    assert len(set(first)) == 12 and run() == first


@pytest.mark.slow
def test_spawned_workers_share_the_seed_and_the_cache():
    def run(start):
        buffer = LeRobotReplayBuffer(V30, batch_size=64, seed=0, cache_bytes=10**8)
        batches = two_epochs(buffer, "index", start)
        info = buffer.cache_info()
        assert info.hits + info.misses == 12 * 128 and info.hit_rate > 0.5
        return batches

    assert run("spawn") == run("fork")


def test_cameras_of_all_sizes_share_one_budget():
    options = {"size": {TOP_NAME: (64, 64)}, "keep_aspect": True, "cache_bytes": 5_200_000}
    plain = LeRobotReplayBuffer(V30, batch_size=1, **options | {"cache_bytes": 0})[:]
    buffer = LeRobotReplayBuffer(V30, batch_size=1, **options)
    for each in buffer, pickle.loads(pickle.dumps(buffer)):
        for _ in range(2):
            assert (each[:].select(TOP, WRIST) == plain.select(TOP, WRIST)).all()
        assert each.cache_info() == (480, 480, 240 * 3 * (48 + 64) * 64, 5_200_000)


@pytest.mark.parametrize("given_to", ["buffer", "loader"])
def test_later_pooled_epochs_decode_nothing(given_to, tmp_path, monkeypatch):
    cache = {given_to: {"cache_dir": tmp_path}}
    buffer = LeRobotReplayBuffer(V30, batch_size=16, **cache.get("buffer", {}))
    loader = PooledLoader(buffer, **cache.get("loader", {}))
    for _ in range(2):
        for batch in loader:
            assert shown(batch[TOP]) == shown(batch[WRIST]) == batch["index"].tolist()
        monkeypatch.setattr("lazyclip._decode.driver.decode", None)
    assert loader.cache_info()[:2] == (480, 480)
