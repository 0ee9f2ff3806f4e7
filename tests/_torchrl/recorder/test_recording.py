"""What goes into a recording buffer comes out of it."""

import math

import av
import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import Compose, ToTensorImage
from torchrl.envs.transforms import MultiStepTransform

import lazyclip
from lazyclip import DecodeVideoTransform, LazyClipWarning, RecordVideoTransform, UsageError
from tests._torchrl.recorder.rollouts import (
    NEXT,
    buffer,
    check,
    check_windows,
    frames,
    rollout,
    videos,
)
from tests.numbered import numbers, play


def noise(shape, dtype, count=12):
    top = torch.iinfo(dtype).max + 1
    pixels = torch.randint(top, (count + 1, *shape), dtype=torch.int32).to(dtype)
    return TensorDict({"pixels": pixels[:-1], "next": {"pixels": pixels[1:]}}, [count])


def stored_frames(folder):
    return [number for path in videos(folder) for number in numbers(play(path))]


SHAPES = [(3, 16, 24), (17, 23, 3), (3, 1, 1), (1, 15, 9), (16, 24, 1), (7, 33), (1, 1), (3, 5, 3)]


@pytest.mark.parametrize("codec", ["h264", "vp9", "ffv1"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_noise_comes_back_bit_exact_in_its_own_shape(tmp_path, shape, codec):
    steps = noise(shape, torch.uint8)
    rb, _ = buffer(tmp_path, codec=codec)
    rb.extend(steps)

    for key in "pixels", NEXT:
        got = rb[:][key]
        assert got.dtype == torch.uint8 and got.is_contiguous() and torch.equal(got, steps[key])
    assert torch.equal(rb[3]["pixels"], steps["pixels"][3])


@pytest.mark.parametrize("shape", [(1, 15, 9), (16, 24, 1), (7, 33)], ids=str)
def test_depth_is_exact_even_when_colour_is_lossy(tmp_path, shape):
    steps = noise(shape, torch.uint16)
    rb, _ = buffer(tmp_path, crf=30)
    rb.extend(steps)

    assert rb[:][NEXT].dtype == torch.uint16 and torch.equal(rb[:][NEXT], steps[NEXT])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 32, 48), torch.uint8), ((32, 48), torch.uint8), ((32, 48), torch.uint16)],
)
def test_both_backends_read_recordings(tmp_path, backend, shape, dtype):
    steps = noise(shape, dtype)
    rb, _ = buffer(tmp_path, backend=backend)
    rb.extend(steps)

    assert torch.equal(rb[:][NEXT], steps[NEXT])


@pytest.mark.parametrize("codec", ["h264", "vp9"])
@pytest.mark.parametrize("shape", [(3, 48, 64), (3, 47, 63), (1, 48, 64), (1, 47, 63)], ids=str)
def test_lossy_coding_trades_error_for_size(tmp_path, codec, shape):
    coarse = torch.rand(1, shape[0], 6, 12) * 255
    scene = torch.nn.functional.interpolate(coarse, (shape[1], 128), mode="bilinear")[0]
    pixels = torch.stack([scene[..., t : t + shape[2]] for t in range(24)]).byte()
    psnr, size = {}, {}
    for crf in 10, 40:
        rb, _ = buffer(tmp_path / str(crf), codec=codec, crf=crf)
        rb.extend(TensorDict(pixels=pixels, batch_size=[24]))
        error = (rb[:]["pixels"].float() - pixels).square().mean()
        psnr[crf] = 10 * math.log10(255**2 / error)
        size[crf] = videos(tmp_path / str(crf))[0].stat().st_size

    assert psnr[10] > 32 and psnr[10] > psnr[40] > 20 and size[10] > size[40]


@pytest.mark.parametrize("codec", ["h264", "vp9"])
def test_fps_sets_the_playing_speed_and_not_the_quality(tmp_path, codec):
    decoded = []
    for fps in 2, 120:
        rb, recorder = buffer(tmp_path / str(fps), codec=codec, crf=30, fps=fps)
        rb.extend(rollout([20]))
        recorder.close()
        decoded.append(rb[:]["pixels"])
        with av.open(videos(tmp_path / str(fps))[0]) as container:
            assert container.streams.video[0].guessed_rate == fps

    assert torch.equal(*decoded)


def test_options_can_be_numpy_numbers(tmp_path):
    rb, _ = buffer(tmp_path, fps=np.float32(30), keyframe_interval=np.int64(4))
    rb.extend(rollout([9]))

    check(rb[:])


def test_each_frame_is_stored_once_and_each_step_has_one_reference(tmp_path):
    rb, _ = buffer(tmp_path)
    for batch in rollout([5, 1, 9]).split(4):
        rb.extend(batch)

    check(rb[:])
    assert stored_frames(tmp_path) == list(range(15 + 3))
    assert isinstance(rb.storage[:]["pixels"], lazyclip.VideoClipRef)
    assert "pixels" not in rb.storage[:]["next"].keys()  # noqa: SIM118


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("lock", [False, True])
def test_the_callers_tensordict_is_left_as_it_was(tmp_path, kind, lock):
    steps = rollout([6])
    before, single = steps.clone(), steps[0]
    if lock:
        steps.lock_()
    rb, _ = buffer(tmp_path, kind=kind)
    rb.extend(steps)
    rb.add(single)

    for given, was in (steps, before), (single, before[0]):
        assert set(given.keys(True, True)) == set(was.keys(True, True)) and (given == was).all()


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
def test_a_step_can_be_sampled_as_soon_as_it_is_added(tmp_path, kind):
    rb, _ = buffer(tmp_path, kind=kind, segment_frames=5, offsets=[-2, -1, 0])
    for row, step in enumerate(rollout([7, 2, 12])):
        rb.add(step)
        check_windows(rb[row], [-2, -1, 0])


@pytest.mark.parametrize("seed", range(12))
def test_windows_stay_inside_episodes_however_the_steps_arrive(tmp_path, seed):
    rng = np.random.default_rng(seed)
    style = ["grid", "flat", "time first", "interleaved", "one by one", "named"][seed % 6]
    envs = []
    for env in range(3):
        edges = [0, *sorted(rng.choice(range(1, 30), 4, replace=False)), 30]
        envs.append(rollout(np.diff(edges), 100 * env, ids=seed < 6))
    offsets = [-3, 0, 2]
    rb, _ = buffer(tmp_path, offsets=offsets, segment_frames=int(rng.integers(1, 12)))

    for batch in torch.stack(envs).split(int(rng.integers(1, 8)), dim=1):
        if style == "grid":
            rb.extend(rb.transform.inv(batch).reshape(-1))
        elif style == "named":
            swapped = batch.transpose(0, 1).refine_names("time", None)
            rb.extend(rb.transform.inv(swapped).reshape(-1))
        elif style == "flat":
            rb.extend(batch.reshape(-1))
        elif style == "time first":
            rb.extend(batch.transpose(0, 1).reshape(-1))
        elif style == "interleaved":
            for env in rng.permutation(3):
                rb.extend(batch[int(env)])
        else:
            for step in batch.transpose(0, 1).reshape(-1):
                rb.add(step)

    assert len(rb) == 90
    check_windows(rb[:], offsets)
    assert len(stored_frames(tmp_path)) == 90 + 15


def test_batches_of_environments_fill_a_two_dimensional_storage(tmp_path):
    rb = TensorDictReplayBuffer(
        storage=LazyTensorStorage(200, ndim=2),
        sampler=SliceSampler(slice_len=4, traj_key=("collector", "traj_ids")),
        transform=RecordVideoTransform(tmp_path, in_keys=["pixels"], codec="h264", offsets=[-1, 0]),
        batch_size=32,
    )
    for batch in torch.stack([rollout([9, 11]), rollout([4, 6, 10], 100)]).split(7, dim=1):
        rb.extend(batch)

    check_windows(rb[:], [-1, 0])
    check_windows(rb.sample(), [-1, 0])
    assert sorted(numbers(play(path)) for path in videos(tmp_path)) == [
        list(range(22)),
        list(range(100, 123)),
    ]


def test_environments_that_look_alike_keep_their_own_history(tmp_path):
    shown = torch.tensor([[1, 7, 7, 2], [3, 7, 7, 4]])
    steps = TensorDict({"pixels": frames(shown[:, :-1]), NEXT: frames(shown[:, 1:])}, [2, 3])
    rb, _ = buffer(tmp_path, storage=LazyTensorStorage(6, ndim=2), offsets=[-3, 0])
    for step in steps.split(1, dim=1):
        rb.extend(step)

    assert numbers(rb[:][NEXT][:, 2]) == [[1, 2], [3, 4]]


@pytest.mark.parametrize("ids", [True, False])
def test_rows_that_do_not_follow_one_another_are_exact(tmp_path, ids):
    steps = rollout([40, 40], ids=ids)[torch.randperm(80)]
    rb, _ = buffer(tmp_path, max_streams=4)
    rb.extend(steps[:50])
    rb.extend(steps[50:])

    check(rb[:])
    assert len(videos(tmp_path)) <= 4


def test_a_window_never_spans_a_gap_and_says_so(tmp_path):
    rb, _ = buffer(tmp_path, offsets=[-1, 0])
    with pytest.warns(LazyClipWarning, match="pads at the split"):
        rb.extend(rollout([9])[[0, 1, 5, 6]])

    assert numbers(rb[:]["pixels"]) == [[0, 0], [0, 1], [5, 5], [5, 6]]


@pytest.mark.parametrize("signal", ["done", "terminated", "truncated", "is_init", "episode", "own"])
def test_any_one_signal_ends_an_episode_even_where_the_pixels_go_on(tmp_path, signal):
    steps = TensorDict({"pixels": frames(range(4)), NEXT: frames(range(1, 5))}, [4])
    if signal == "is_init":
        steps[signal] = (torch.arange(4) == 2)[:, None]
    elif signal in ("episode", "own"):
        steps[signal] = torch.tensor([0, 0, 1, 1])
    else:
        steps["next", signal] = (torch.arange(4) == 1)[:, None]
    for size in 2, 4:
        rb, _ = buffer(tmp_path, offsets=[-1, 0], traj_key="own" if signal == "own" else None)
        for batch in steps.split(size):
            rb.extend(batch)

        assert numbers(rb[:]["pixels"]) == [[0, 0], [0, 1], [2, 2], [2, 3]]


def test_several_cameras_with_and_without_a_next(tmp_path):
    steps = rollout([5, 6])
    depth = noise((9, 11), torch.uint16, 11)["pixels"]
    steps["obs", "depth"] = depth
    steps["obs", "wrist"] = frames(steps["number"] + 500).permute(0, 2, 3, 1)
    steps["next", "obs", "wrist"] = frames(steps["number"] + 501).permute(0, 2, 3, 1)
    keys = ["pixels", NEXT, ("obs", "wrist"), ("obs", "depth")]
    rb, _ = buffer(tmp_path, in_keys=keys, offsets={("obs", "depth"): [0, 1]})
    for batch in steps.split(4):
        rb.extend(batch)

    got = rb[:]
    check(got)
    assert torch.equal(got["next", "obs", "wrist"], steps["next", "obs", "wrist"])
    later = [1, 2, 3, 4, 4, 6, 7, 8, 9, 10, 10]
    assert torch.equal(got["obs", "depth"][:, 1].int(), depth.int()[later])
    assert got.get(("next", "obs", "depth"), None) is None


@pytest.mark.parametrize("storage", [LazyMemmapStorage, ListStorage, LazyStackStorage])
def test_other_storages_and_ways_of_writing(tmp_path, storage):
    steps = rollout([8, 8])
    rb = TensorDictReplayBuffer(
        storage=storage(30), transform=RecordVideoTransform(tmp_path, in_keys="pixels")
    )
    rb.extend(steps[:6])
    rb.extend(lazy_stack(list(steps[6:12].unbind(0))))
    rb.add(steps[12])
    rb[0] = steps[15]

    check(rb.sample(40))
    assert rb[0]["number"] == 16


def test_a_list_of_steps_and_an_empty_batch(tmp_path):
    rb, _ = buffer(tmp_path)
    rb.extend(list(rollout([5]).unbind(0)))
    rb.extend(rollout([5])[:0])

    assert len(rb) == 5
    check(rb[:])


def test_prioritized_sampling_with_prefetch_while_rows_arrive(tmp_path):
    def prioritized(**options):
        return TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, **options)

    rb, _ = buffer(tmp_path, 64, kind=prioritized, prefetch=2, segment_frames=16, cache_bytes=1e6)
    for batch in rollout([30] * 5).split(5):
        rb.extend(batch)
        check(rb.sample())


def test_short_episodes_share_a_file(tmp_path):
    rb, _ = buffer(tmp_path)
    for batch in rollout([1, 2] * 100).split(25):
        rb.extend(batch)

    check(rb[:])
    assert len(videos(tmp_path)) == 1


@pytest.mark.parametrize("codec", ["h264", "vp9", "ffv1"])
def test_finished_segments_are_ordinary_videos(tmp_path, codec):
    rb, recorder = buffer(tmp_path, codec=codec, segment_frames=50, fps=10)
    for batch in rollout([79]).split(7):
        rb.extend(batch)
    recorder.close()

    check(rb[:])
    for path, shown in zip(videos(tmp_path), [range(50), range(50, 80)], strict=True):
        assert torch.equal(play(path), frames(shown))
        assert torch.equal(lazyclip.VideoClipRef.from_file(path).decode(), frames(shown))
        with av.open(path) as container:
            assert container.duration == len(shown) * 100_000
            assert container.streams.video[0].average_rate == 10
            container.seek(2_900_000)
            assert 1.5 < next(container.decode(video=0)).time <= 2.9


def test_recording_goes_on_after_close(tmp_path):
    steps = rollout([10])
    rb, recorder = buffer(tmp_path)
    rb.extend(steps[:5])
    recorder.close()
    rb.extend(steps[5:])

    check(rb[:])


def test_plain_references_and_decoders_read_a_recording(tmp_path):
    rb, _ = buffer(tmp_path, segment_frames=4, decode=False, fps=10)
    for step in rollout([9, 3]):
        rb.add(step)
    ref = rb[:]["pixels"]

    assert numbers(ref.decode()) == [*range(9), 10, 11, 12]
    assert ref.sources == (str(tmp_path),) and ref.timestamps[3] == pytest.approx(0.3)
    windows = DecodeVideoTransform(in_keys=["pixels"], offsets=[-1, 20])(rb[:])["pixels"]
    assert numbers(windows[[0, 8, 9]]) == [[0, 9], [7, 9], [10, 13]]
    check(RecordVideoTransform(tmp_path, in_keys=["pixels"])(rb[:]))


def test_a_window_sees_frames_that_arrive_later(tmp_path):
    steps = rollout([12])
    rb, _ = buffer(tmp_path, offsets=[0, 8], segment_frames=4)
    seen = []
    for batch in steps.split(3):
        rb.extend(batch)
        seen.append(numbers(rb[0]["pixels"])[1])

    assert seen == [3, 6, 8, 8]


def test_floats_are_made_on_sampling(tmp_path):
    steps = rollout([5])
    for key in "pixels", NEXT:
        steps[key] = steps[key].permute(0, 2, 3, 1)
    to_float = ToTensorImage(in_keys=["pixels", NEXT])
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"])
    rb = ReplayBuffer(storage=LazyTensorStorage(9), transform=Compose(recorder, to_float))
    rb.extend(steps)

    assert torch.equal(rb[:][NEXT], frames(range(1, 6)) / 255)


def test_size_and_dtype_apply_on_sampling(tmp_path):
    rb, _ = buffer(tmp_path, size=(48, 64), dtype=torch.float32)
    rb.extend(rollout([3]))

    got = rb[:][NEXT]
    assert got.shape == (3, 3, 48, 64) and got.dtype == torch.float32 and numbers(got) == [1, 2, 3]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pixels_on_a_gpu(tmp_path):
    rb, _ = buffer(tmp_path)
    rb.extend(rollout([5]).to("cuda"))

    check(rb[:].cpu())


def test_multi_step_returns_keep_their_own_next_frame(tmp_path):
    def filled(*transforms):
        rb = ReplayBuffer(storage=LazyTensorStorage(50), transform=Compose(*transforms))
        steps = rollout([20])
        steps["next", "reward"] = torch.ones(20, 1)
        rb.extend(steps)
        return rb[:]

    def recorder():
        return RecordVideoTransform(tmp_path, in_keys=["pixels"])

    got, raw = filled(recorder(), MultiStepTransform(3, 0.9)), filled(MultiStepTransform(3, 0.9))
    assert torch.equal(got[NEXT], raw[NEXT]) and numbers(got[NEXT][0]) > 1
    with pytest.raises(UsageError, match="Put it after"):
        filled(MultiStepTransform(3, 0.9), recorder())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.set("pixels", s["pixels"] / 255), "same transforms to both"),
        (lambda s: s.set("pixels", s["number"]), "A frame is"),
        (lambda s: s.set(NEXT, s[NEXT][..., :8]), "same transforms to both"),
        (lambda s: s.exclude(NEXT), "without a next"),
        (lambda s: noise((3, 8, 8), torch.uint8), r"this batch has 'pixels': uint8 \[3, 8, 8\]"),
        (lambda s: s["pixels"], "records tensordicts"),
    ],
)
def test_bad_frames_are_refused_and_nothing_is_lost(tmp_path, spoil, message):
    steps = rollout([8])
    rb, _ = buffer(tmp_path, offsets=[-1, 0])
    rb.extend(steps[:4])
    with pytest.raises(UsageError, match=message):
        rb.extend(spoil(steps[4:].clone()))
    rb.extend(steps[4:])

    assert len(rb) == 8
    check_windows(rb[:], [-1, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "gif"}, "Unknown codec"),
        ({"crf": 52}, "crf must be"),
        ({"codec": "ffv1", "crf": 20}, "always lossless"),
        ({"keyframe_interval": 0}, "keyframe_interval"),
        ({"segment_frames": 1.5}, "segment_frames"),
        ({"fps": 0}, "fps"),
        ({"in_keys": []}, "in_keys"),
        ({"directory": "s3://bucket/videos"}, "local or mounted"),
        ({"directory": __file__}, "is a file"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        RecordVideoTransform(**{"directory": tmp_path, "in_keys": ["pixels"], **options})
