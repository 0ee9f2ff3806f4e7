"""Over recordings and datasets of each kind, a batch is what `buffer[indices]` gives."""

import pickle
import runpy
import shutil

import pytest
import torch
from torchrl import data as rl

from lazyclip import (
    DecodeVideoTransform,
    LeRobotReplayBuffer,
    PooledLoader,
    RecordVideoTransform,
    UsageError,
    VideoClipRef,
)
from tests._torchrl.pool.pooling import FRAME, assert_same, buffer_of, epoch, flat, transitions
from tests._torchrl.recorder import rollouts
from tests.numbered import TESTS, draw, numbers, write_video

pytestmark = pytest.mark.filterwarnings("ignore:A pool of")
DATA = TESTS / "data" / "lerobot"
TOP, WRIST = "observation.images.top", "observation.images.wrist"


def recorded(offsets, change, first=0, lengths=(30, 7, 33)):
    """Steps that observe `change` of the `[steps, T, 3, H, W]` frames at these offsets."""
    steps = rollouts.rollout(lengths, first)
    for key, shift in ("pixels", 0), (rollouts.NEXT, 1):
        shown = steps["number"][:, None] + shift + torch.tensor(offsets)
        steps[key] = change(rollouts.frames(shown.maximum(steps["start"][:, None]))).contiguous()
    return steps


def check_recording(buffer, given, pool_bytes):
    """Returns the loader."""
    row_of = {number: row for row, number in enumerate(buffer.storage[:]["number"].tolist())}
    loader = PooledLoader(buffer, pool_bytes=pool_bytes)
    batches = epoch(loader)
    for batch in batches:
        assert_same(batch, buffer[[row_of[number] for number in batch["number"].tolist()]])
    seen = torch.cat(batches)
    seen = seen[seen["number"].argsort()]
    for key in "pixels", rollouts.NEXT:
        assert torch.equal(seen[key], given[key])
    return loader


OBSERVATIONS = {
    "gray stacks": ([-3, -2, -1, 0], lambda x: x[:, :, 0], "delta"),
    "colour stacks": ([-1, 0], lambda x: x.flatten(1, 2), "h264"),
    "stacks with channels last": ([-1, 0], lambda x: x.flatten(1, 2).movedim(1, -1), "delta"),
    "channels last": ([0], lambda x: x[:, 0].movedim(1, -1), "delta"),
    "floats": ([0], lambda x: x[:, 0] / 255, "delta"),
    "bfloat16": ([0], lambda x: x[:, 0].bfloat16(), "delta"),
    "depth": ([0], lambda x: (x[:, 0, 0].int() * 200).to(torch.uint16), "h264"),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_recording_of_any_observation(tmp_path, name):
    *observing, codec = OBSERVATIONS[name]
    steps = recorded(*observing)
    buffer, _ = rollouts.buffer(tmp_path, codec=codec, segment_frames=32)
    buffer.extend(steps)
    frame = steps["pixels"][0].numel() // len(observing[0]) * steps["pixels"].itemsize
    loader = check_recording(buffer, steps, 110 * (1 + (name == "bfloat16")) * (frame + 64))

    # Stacks share their frames, so the pool has no slot for each frame of each.
    assert loader._survey.sizes.frames[0, 64].sum() < 64 + 4 * len(observing[0])


def test_rows_that_were_recorded_in_different_ways(tmp_path):
    """With two codecs, and as stacks in one part but as single frames in the other."""
    change = OBSERVATIONS["stacks with channels last"][1]
    parts = [recorded([-1, 0], change), recorded([7, 0], change, 500)]
    parts += [recorded([-1, 0], change, 1000)]
    storage = rl.LazyTensorStorage(210)
    buffer, _ = rollouts.buffer(tmp_path / "all", storage=storage)
    for number, (part, codec) in enumerate(zip(parts, ["delta", "delta", "h264"], strict=True)):
        source, _ = rollouts.buffer(tmp_path / str(number), codec=codec)
        source.extend(part)
        buffer.extend(source.storage[:])
    loader = check_recording(buffer, torch.cat(parts), 1_500_000)
    assert len(loader._survey.sizes.shares) == 3


def test_a_recording_that_has_wrapped_round(tmp_path):
    buffer, _ = rollouts.buffer(tmp_path, 100, offsets=[-1, 0])
    for first in (0, 1000):
        buffer.extend(rollouts.rollout([30, 7, 33], first))
    batches = epoch(PooledLoader(buffer, pool_bytes=200_000))

    assert sorted(torch.cat(batches)["number"].tolist()) == sorted(buffer[:]["number"].tolist())
    for batch in batches:
        rollouts.check_windows(batch, [-1, 0])


@pytest.mark.parametrize("slice_len", [None, 4])
def test_a_storage_of_several_environments(tmp_path, slice_len):
    buffer = rl.ReplayBuffer(
        storage=rl.LazyTensorStorage(100, ndim=2),
        transform=RecordVideoTransform(tmp_path, in_keys=["pixels"]),
        sampler=slice_len and rl.SliceSampler(slice_len=slice_len),
        batch_size=8,
    )
    data = torch.stack([rollouts.rollout([12, 18]), rollouts.rollout([21, 9], 500)])
    buffer.extend(data)
    loader = PooledLoader(buffer, pool_bytes=150_000)
    seen = torch.cat(epoch(loader))

    rollouts.check(seen)
    assert len(set(loader._survey.runs.episode)) == 4
    if slice_len:
        assert (seen["number"].view(-1, 4).diff() == 1).all()
        assert len(seen["number"].unique()) == len(seen) >= 40
    else:
        assert sorted(seen["number"].tolist()) == data["number"].flatten().tolist()


def check_dataset(buffer, pool_bytes=3e6):
    """Returns the buffer's rows, in the order in which they came."""

    def names(batch):
        datasets = batch.get("dataset_index", 0 * batch["index"])
        return list(zip(datasets.tolist(), batch["index"].tolist(), strict=True))

    row_of = {name: row for row, name in enumerate(names(buffer.storage[0 : len(buffer)]))}
    found = []
    for batch in epoch(PooledLoader(buffer, pool_bytes=pool_bytes)):
        found += (rows := [row_of[name] for name in names(batch)])
        expected, text = buffer[rows], "language_instruction"
        assert batch.pop(text).tolist() == expected.pop(text).tolist()
        assert_same(batch, expected)
    assert buffer.storage._whole is None  # That would hold a reference for every step.
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"transitions": True, "delta_timestamps": {TOP: [-0.1, 0], "action": [0, 0.1]}},
        {"episodes": [4, 1, 2], "step_mask": torch.arange(240) % 5 > 1, "drop_n_last_frames": 2},
        {"episodes": [0, 1], "size": {TOP: (20, 20), WRIST: (10, 30)}, "dtype": torch.float32},
    ],
)
def test_a_lerobot_dataset(options):
    buffer = LeRobotReplayBuffer(DATA / "v30", batch_size=16, **options)
    assert sorted(check_dataset(buffer)) == list(range(len(buffer)))


def test_slices_of_a_dataset_stay_between_the_steps_that_are_left_out():
    mask = torch.arange(240) % 10 > 0
    buffer = LeRobotReplayBuffer(DATA / "v21", batch_size=16, slice_len=4, step_mask=mask)
    rows = torch.tensor(check_dataset(buffer))
    assert len(rows.unique()) == len(rows) > 80
    assert (buffer.storage[rows]["index"].view(-1, 4).diff() == 1).all()


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_a_mixture_whose_datasets_have_different_cameras(keep_aspect):
    datasets = [
        {"root": DATA / "v30", "episodes": [0, 1], "cameras": [TOP, WRIST]},
        {"root": DATA / "v21", "episodes": [3], "cameras": [TOP]},
    ]
    options = {"size": (30, 30), "keep_aspect": keep_aspect, "transitions": True}
    buffer = LeRobotReplayBuffer(datasets, batch_size=21, **options)
    assert sorted(check_dataset(buffer, 500_000)) == list(range(len(buffer)))
    loader = PooledLoader(buffer)
    assert len(loader._survey.sizes.shares) == 2 and len(set(loader._survey.runs.episode)) == 3
    assert len(epoch(pickle.loads(pickle.dumps(loader)))) == len(loader)


def test_a_mixture_with_weights_is_refused():
    buffer = LeRobotReplayBuffer([DATA / "v30", DATA / "v21"], batch_size=8, weights=[1, 3])
    with pytest.raises(UsageError, match=r"WeightedSampler.*no weights"):
        PooledLoader(buffer)


def test_images_in_a_datasets_tables(tmp_path):
    edits = runpy.run_path(str(TESTS / "_torchrl" / "lerobot" / "lerobot_samples.py"))
    root = shutil.copytree(DATA / "v30", tmp_path / "v30")
    edits["add_feature"](root, "still", "image", lambda row: edits["cell"](draw(row)))
    buffer = LeRobotReplayBuffer(root, batch_size=16, episodes=[1, 3], cameras=["still", TOP])
    assert sorted(check_dataset(buffer)) == list(range(len(buffer)))


def test_blocks_follow_the_camera_that_is_dearest_to_seek_in(tmp_path):
    steps = transitions([write_video(tmp_path / "short.mp4", range(61), options={"g": "2"})])
    long = write_video(tmp_path / "long.mp4", range(60), options={"g": "20", "sc_threshold": "0"})
    steps["other"] = VideoClipRef.from_file(long)
    steps["goal"] = steps["other"][[59] * 60]
    decode = DecodeVideoTransform(in_keys=["goal", "frame", "other"])
    runs = PooledLoader(buffer_of(steps, transform=decode))._survey.runs
    assert runs.first.tolist() == [0, 20, 40]


def test_a_function_that_decodes_is_served_too(episodes):
    def decode(batch):
        return batch.set("pixels", batch["frame"].decode())

    batches = epoch(PooledLoader(buffer_of(transitions(episodes), transform=decode)))
    assert sorted(flat(batches)) == list(range(117))
    assert all(numbers(batch["pixels"]) == batch["number"].tolist() for batch in batches)


def test_large_rows_are_surveyed_a_few_at_a_time(episodes):
    steps = transitions(episodes)[:40].set("cloud", torch.zeros(40, 1 << 18))
    loader = PooledLoader(buffer_of(steps, storage=rl.LazyTensorStorage(40)), pool_bytes=60 * FRAME)
    assert loader._steps.chunk == 15 and sorted(flat(epoch(loader))) == list(range(40))
