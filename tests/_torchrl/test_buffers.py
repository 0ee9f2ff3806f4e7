"""Every way to fill and sample a buffer in one process."""

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as rl
from torchrl.envs import Compose

from lazyclip import DecodeVideoTransform, VideoClipRef
from tests.numbered import AWKWARD, awkward_numbers, numbers

STORAGES = [rl.ListStorage, rl.LazyStackStorage, rl.LazyTensorStorage, rl.LazyMemmapStorage]


def make(storage, cls=rl.ReplayBuffer, backend="auto", **options):
    transform = DecodeVideoTransform(in_keys=["frame"], out_keys=["pixels"], backend=backend)
    return cls(storage=storage, transform=transform, **{"batch_size": 24} | options)


def check(buffer, batches=4):
    seen = set()
    for _ in range(batches):
        sample = buffer.sample()
        assert numbers(sample["pixels"]) == sample["number"].tolist()
        seen.update(sample["number"].ravel().tolist())
    assert len({number // 100 for number in seen}) > 1
    return seen


@pytest.mark.parametrize("cls", [rl.ReplayBuffer, rl.TensorDictReplayBuffer])
@pytest.mark.parametrize("storage", STORAGES)
def test_storages(steps, storage, cls, backend):
    buffer = make(storage(200), cls, backend)
    for episode in steps.split(40):
        buffer.extend(episode)
    check(buffer)
    assert numbers(buffer[47]["pixels"]) == 107


@pytest.mark.parametrize("key", ["frame", ("camera", "top")])
@pytest.mark.parametrize("storage", STORAGES)
def test_decoding_in_place_leaves_the_storage_its_references(steps, storage, key):
    buffer = rl.ReplayBuffer(storage=storage(6), transform=DecodeVideoTransform(in_keys=[key]))
    buffer.extend(TensorDict({key: steps["frame"][:6], "number": steps["number"][:6]}, [6]))
    whole = [...] if issubclass(storage, rl.TensorStorage) else []

    for index in [3, slice(2, 5), slice(None), *whole] * 2:
        for batch in buffer[index], buffer.sample(8):
            assert numbers(batch[key]) == batch["number"].tolist()

    assert isinstance(buffer.storage[3][key], VideoClipRef)


def test_outside_a_buffers_own_calls_the_transform_works_in_place(steps):
    in_buffer = DecodeVideoTransform(in_keys=["frame"])
    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(6), transform=in_buffer)
    buffer.extend(steps[:6])
    with pytest.raises(IndexError):
        buffer[7]

    for transform in in_buffer.clone(), Compose(in_buffer.clone()), in_buffer, buffer.transform:
        batch = steps[:3]
        assert transform(batch) is batch
        assert numbers(batch["frame"]) == [0, 1, 2]


@pytest.mark.parametrize("storage", [rl.LazyStackStorage, rl.LazyTensorStorage])
def test_a_transform_inside_a_function_leaves_the_storage_its_references(steps, storage):
    decode = DecodeVideoTransform(in_keys=[("camera", "top")])
    buffer = rl.ReplayBuffer(storage=storage(6), transform=lambda rows: decode(rows.exclude("x")))
    buffer.extend(TensorDict({("camera", "top"): steps["frame"][:6]}, [6]))

    for _ in range(2):
        assert numbers(buffer[:]["camera", "top"]) == list(range(6))


@pytest.mark.parametrize("storage", STORAGES)
def test_adding_single_steps_past_the_end(steps, storage):
    buffer = make(storage(50))
    for step in steps:
        buffer.add(step)
    assert min(check(buffer)) >= 130


@pytest.mark.parametrize("storage", STORAGES)
def test_extending_past_the_end(steps, storage):
    buffer = make(storage(50))
    for chunk in steps.split(17):
        buffer.extend(chunk)
    assert min(check(buffer)) >= 130


@pytest.mark.parametrize("storage", [rl.LazyTensorStorage, rl.LazyMemmapStorage])
def test_two_dimensional_storage(steps, storage):
    sampler = rl.SliceSampler(slice_len=6, traj_key="episode")
    buffer = make(storage(120, ndim=2), sampler=sampler, dim_extend=1)
    for chunk in steps.view(3, 40).split(10, dim=1):
        buffer.extend(chunk)
    check(buffer)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: rl.SliceSampler(slice_len=6, traj_key="episode"),
        lambda: rl.SliceSamplerWithoutReplacement(slice_len=24, traj_key="episode"),
        lambda: rl.PrioritizedSampler(120, alpha=0.7, beta=0.5),
        lambda: rl.PrioritizedSliceSampler(120, 0.7, 0.5, slice_len=6, traj_key="episode"),
        rl.SamplerWithoutReplacement,
    ],
)
def test_samplers(steps, sampler):
    buffer = make(rl.LazyTensorStorage(120), sampler=sampler())
    buffer.extend(steps)
    check(buffer)


@pytest.mark.parametrize("shared_transform", [False, True])
def test_ensembles(steps, shared_transform):
    transform = DecodeVideoTransform(in_keys=["frame"], out_keys=["pixels"])
    members = [
        rl.TensorDictReplayBuffer(
            storage=rl.LazyTensorStorage(40),
            transform=None if shared_transform else transform.clone(),
        )
        for _ in range(3)
    ]
    for member, episode in zip(members, steps.split(40), strict=True):
        member.extend(episode)
    options = {"transform": transform} if shared_transform else {}
    check(rl.ReplayBufferEnsemble(*members, batch_size=24, sample_from_all=True, **options))


def test_prefetch(steps, backend):
    buffer = make(rl.LazyTensorStorage(120), backend=backend, prefetch=4)
    buffer.extend(steps)
    check(buffer, batches=30)


def test_several_cameras_with_nested_keys_and_any_batch_shape(steps):
    steps["cameras", "wrist"] = steps["frame"][torch.arange(119, -1, -1)]
    steps["cameras", "pair"] = torch.stack([steps["frame"], steps["cameras", "wrist"]], dim=1)
    keys = ["frame", ("cameras", "wrist"), ("cameras", "pair")]

    batch = DecodeVideoTransform(in_keys=keys)(steps.view(2, 3, 20))

    expected = batch["number"]
    mirrored = expected.flip(0, 1, 2)
    assert numbers(batch["frame"]) == expected.tolist()
    assert numbers(batch["cameras", "wrist"]) == mirrored.tolist()
    assert numbers(batch["cameras", "pair"]) == torch.stack([expected, mirrored], -1).tolist()


def test_mixed_streams_and_codecs_in_one_batch(backend):
    parts = [
        VideoClipRef.from_file(AWKWARD / "two_videos.mp4", stream=0),
        VideoClipRef.from_file(AWKWARD / "two_videos.mp4", stream=1),
        VideoClipRef.from_files([AWKWARD / "av1_gop2.mp4", AWKWARD / "h264.ts"]),
    ]
    shown = torch.tensor([*range(60), *range(100, 140), *range(60), *range(60)])
    transform = DecodeVideoTransform(in_keys=["frame"], size=(48, 64), backend=backend)
    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(220), transform=transform)
    buffer.extend(TensorDict(frame=torch.cat(parts), number=shown, batch_size=220))

    sample = buffer.sample(64)

    assert awkward_numbers(sample["frame"]) == sample["number"].tolist()


def test_a_wrong_key_is_named(steps):
    with pytest.raises(KeyError, match="camera"):
        DecodeVideoTransform(in_keys=["camera"])(steps)
    with pytest.raises(TypeError, match="VideoClipRef at 'number'"):
        DecodeVideoTransform(in_keys=["number"])(steps)
