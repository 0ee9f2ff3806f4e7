"""Clips for a model: layout, scaling, and augmentation with one draw per clip."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.nn.functional import pad
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import Compose

import lazyclip
from lazyclip import AugmentClipTransform, DecodeVideoTransform, UsageError, VideoClipRef
from lazyclip.sampling import to_model_input
from tests.numbered import numbers

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def test_references_become_normalised_clips(episodes):
    clips = VideoClipRef.from_files(episodes).view(3, 40)[:, ::10]

    batch = to_model_input(clips, mean=MEAN, std=STD)

    expected = (clips.decode() / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(
        3, 1, 1
    )
    assert batch.shape == (3, 3, 4, 48, 64) and batch.is_contiguous()
    assert torch.allclose(batch, expected.transpose(1, 2))
    half = to_model_input(clips, mean=MEAN, std=STD, layout="TCHW", dtype=torch.bfloat16)
    assert torch.equal(half, batch.transpose(1, 2).bfloat16())


def test_loaded_frames_become_a_clip(episodes):
    video = lazyclip.decode_video_frames(episodes[0], num_frames=3)
    for given in (video, video.array, torch.from_numpy(video.array)):
        clip = to_model_input(given)
        assert clip.shape == (3, 3, 48, 64) and clip.max() == 1 and clip.is_contiguous()
        assert numbers(255 * clip.transpose(0, 1)) == [0, 20, 39]
    assert numbers(255 * to_model_input(video.array[::-1], layout="TCHW")) == [39, 20, 0]


@pytest.mark.parametrize(
    ("clips", "options", "message"),
    [
        (torch.zeros(2, 3, 8, 8), {}, "uint8"),
        (np.zeros((8, 8, 3), "u1"), {}, "T, C, H, W"),
        (np.zeros((2, 5, 8, 8), "u1"), {}, "1 or 3 channels"),
        (np.zeros((2, 8, 8, 3), "u1"), {"mean": (0, 0)}, "mean needs"),
        (np.zeros((2, 8, 8, 3), "u1"), {"std": 0}, "above 0"),
        (np.zeros((2, 8, 8, 3), "u1"), {"dtype": torch.uint8}, "floating"),
        (np.zeros((2, 8, 8, 3), "u1"), {"layout": "THWC"}, "'CTHW' or 'TCHW'"),
    ],
)
def test_bad_clips_are_explained(clips, options, message):
    with pytest.raises(UsageError, match=message):
        to_model_input(clips, **options)


def matching_draws(before, after, shift=0):
    """Each (top, left, flipped) that turns all the frames of `before` into those of `after`."""
    before, after = (t.reshape(-1, *t.shape[-2:]).float() for t in (before, after))
    padded = pad(before, (shift,) * 4, mode="replicate")
    height, width = after.shape[-2:]
    return [
        (top - shift, left - shift, flipped)
        for top in range(padded.shape[1] - height + 1)
        for left in range(padded.shape[2] - width + 1)
        for flipped in (False, True)
        if torch.equal(
            padded[:, top : top + height, left : left + width], after.flip(-1) if flipped else after
        )
    ]


def noise(*shape, dtype=torch.uint8):
    return torch.randint(256, shape).to(dtype)


def augmented(frames, batch_dims=1, **options):
    data = TensorDict(frame=frames, batch_size=frames.shape[:batch_dims])
    return AugmentClipTransform(in_keys=["frame"], **options)(data)["frame"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32])
def test_every_crop_shift_and_flip_is_reached(dtype):
    clips = noise(600, 2, 1, 7, 9, dtype=dtype)
    original = clips.clone()

    result = augmented(clips, crop=(6, 7), shift=1, flip=True)

    found = [matching_draws(*pair, shift=1) for pair in zip(clips, result, strict=True)]
    assert result.dtype == dtype and torch.equal(clips, original)
    assert {len(draws) for draws in found} == {1}
    assert {draws[0] for draws in found} == {
        (top, left, flip) for top in range(-1, 3) for left in range(-1, 4) for flip in (False, True)
    }


def test_a_shift_may_leave_the_frame():
    clips = noise(20, 3, 4, 5)
    for pair in zip(clips, augmented(clips, shift=7), strict=True):
        assert matching_draws(*pair, shift=7)


def test_evaluation_takes_the_centre():
    clips = noise(4, 3, 8, 12)
    result = augmented(clips, crop=4, shift=3, flip=1, train=False)
    assert torch.equal(result, clips[..., 2:6, 4:8])


def test_an_unbatched_clip_and_a_rollout_get_one_draw():
    clip = noise(9, 3, 8, 8)
    assert matching_draws(clip, augmented(clip, 0, crop=4))
    rollout = TensorDict(frame=clip, batch_size=[9], names=["time"])
    assert matching_draws(clip, AugmentClipTransform(in_keys="frame", crop=4)(rollout)["frame"])
    assert augmented(clip[:0], crop=4).shape == (0, 3, 4, 4)


def buffer_of(steps, sampler=None, offsets=None, **options):
    steps["next", "frame"] = steps["frame"].window([1])[:, 0]
    transform = Compose(
        DecodeVideoTransform(in_keys=["frame", ("next", "frame")], offsets=offsets),
        AugmentClipTransform(
            in_keys=["frame"], out_keys=["seen"], crop=(46, 62), shift=1, flip=0.5, **options
        ),
    )
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(120), sampler=sampler, transform=transform, batch_size=24
    )
    buffer.extend(steps)
    return buffer


@pytest.mark.filterwarnings("error::lazyclip.LazyClipWarning")
@pytest.mark.parametrize(
    ("layout", "offsets", "slice_len", "clips"),
    [
        (None, [-2, -1, 0], None, 24),
        ("flat", None, 4, 6),
        ("flat", [-1, 0], 4, 6),
        ("batch_time", None, None, 6),
        ("batch_time", None, 4, 6),
    ],
)
def test_a_sampled_clip_and_its_next_frames_share_a_draw(steps, layout, offsets, slice_len, clips):
    sampler = layout and SliceSampler(slice_len=4, traj_key="episode", output_layout=layout)
    batch = buffer_of(steps, sampler, offsets, slice_len=slice_len).sample().reshape(clips, -1)

    before, after = (torch.stack([batch[k], batch["next", k]], 1) for k in ("frame", "seen"))
    found = [matching_draws(*pair, shift=1) for pair in zip(before, after, strict=True)]
    assert all(found)
    assert len({draws[0] for draws in found}) > clips / 2


def draws_of_slices(batch, lengths):
    before, after = (batch[key].split(lengths) for key in ("frame", "seen"))
    return [matching_draws(*pair, shift=1) for pair in zip(before, after, strict=True)]


@pytest.mark.parametrize("options", [{"slice_len": 4}, {"num_slices": 6}])
def test_the_steps_of_a_sampled_slice_share_a_draw_with_no_option(steps, options):
    batch = buffer_of(steps, SliceSampler(traj_key="episode", **options)).sample()

    found = draws_of_slices(batch, 4)
    assert all(found) and len({draws[0] for draws in found}) > 3


def test_so_do_those_of_slices_that_differ_in_length(steps):
    steps["episode"] = torch.arange(120) // 8 * 2 + (torch.arange(120) % 8 > 2)
    sampler = SliceSampler(slice_len=4, traj_key="episode", strict_length=False)
    batch = buffer_of(steps, sampler).sample(48)

    lengths = batch["episode"].unique_consecutive(return_counts=True)[1].tolist()
    found = draws_of_slices(batch, lengths)
    assert {3, 4} <= set(lengths) and all(found) and len({draws[0] for draws in found}) > 3


def test_slices_outside_a_buffer_get_a_warning(steps):
    steps["frame"] = steps["frame"].decode()
    with pytest.warns(lazyclip.LazyClipWarning, match="slice_len"):
        AugmentClipTransform(in_keys=["frame"], shift=1)(steps.view(3, 40)[:, :8].reshape(-1))


def test_cameras_flip_together_and_a_listed_next_key_moves_once():
    top, wrist = noise(16, 3, 6, 6), noise(16, 3, 8, 10)
    data = TensorDict(top=top, wrist=wrist, next={"top": top}, batch_size=[16])
    AugmentClipTransform(in_keys=["top", ("next", "top"), "wrist"], flip=0.5)(data)
    flips = [matching_draws(*pair) for pair in zip(top, data["top"], strict=True)]
    assert flips == [matching_draws(*pair) for pair in zip(wrist, data["wrist"], strict=True)]
    assert torch.equal(data["top"], data["next", "top"]) and len({f[0] for f in flips}) == 2


def test_next_frames_that_were_not_decoded_stay_references(steps):
    data = TensorDict(frame=steps["frame"][:2].decode(), next=steps[1:3], batch_size=[2])
    AugmentClipTransform(in_keys=["frame"], crop=40)(data)
    assert data["frame"].shape == (2, 3, 40, 40)
    assert numbers(data["next", "frame"].decode()) == [1, 2]


def test_a_seed_repeats_and_survives_pickles_and_checkpoints(steps, tmp_path):
    def first_step(buffer):
        return buffer.transform(steps[[0] * 8].clone())["seen"]

    buffer, twin, restored = (buffer_of(steps, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first := first_step(buffer), first_step(twin))
    buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    copy = pickle.loads(pickle.dumps(buffer))
    second = first_step(buffer)
    assert not torch.equal(first, second)
    assert torch.equal(second, first_step(restored)) and torch.equal(second, first_step(copy))


def test_seeded_workers_draw_apart():
    augment = AugmentClipTransform(in_keys=["frame"], crop=4, seed=0)
    clips = TensorDict(frame=noise(8, 3, 16, 16), batch_size=[8])
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        multiprocessing_context="fork",
        collate_fn=lambda _: augment(clips.clone())["frame"],
    )
    assert not torch.equal(*loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": (4, 9)}, "larger than the 8x8 frames at 'frame'"),
        ({"crop": (1, 2, 3)}, "crop must be"),
        ({"shift": -1}, "shift"),
        ({"flip": 2}, "between 0 and 1"),
        ({"slice_len": 4}, "batch of 6 does not split"),
        ({"out_keys": ["a", "b"]}, "2 out_keys"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        augmented(noise(6, 3, 8, 8), **options)


def test_bad_data_is_explained_and_left_as_it_was(steps):
    steps = steps[:4]
    steps["pixels"] = pixels = noise(4, 3, 8, 8)
    with pytest.raises(TypeError, match="Decode that key first"):
        AugmentClipTransform(in_keys=["pixels", "frame"], crop=4)(steps)
    with pytest.raises(KeyError, match="wrist"):
        AugmentClipTransform(in_keys=["pixels", "wrist"], crop=4)(steps)
    assert steps["pixels"] is pixels
    with pytest.raises(UsageError, match="channels come last"):
        augmented(noise(2, 8, 8, 3), shift=1)


def test_an_environment_is_refused():
    from torchrl.envs import PendulumEnv

    env = PendulumEnv().append_transform(AugmentClipTransform(in_keys=["pixels"], shift=1))
    with pytest.raises(UsageError, match="replay buffer"):
        env.reset()


def test_reading_a_whole_buffer_leaves_its_pixels_alone(steps):
    raw = TensorDict(pixels=steps["frame"][:8].decode(), batch_size=[8])
    flip = AugmentClipTransform(in_keys=["pixels"], flip=1.0)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(8), transform=flip)
    buffer.extend(raw)

    for _ in range(2):
        assert torch.equal(buffer[:]["pixels"], raw["pixels"].flip(-1))


def test_gray_frames_with_channels_last_are_refused():
    frames = TensorDict(pixels=torch.zeros(2, 48, 64, 1), batch_size=[2])
    with pytest.raises(UsageError, match="channels come last"):
        AugmentClipTransform(in_keys=["pixels"], flip=1.0)(frames)
