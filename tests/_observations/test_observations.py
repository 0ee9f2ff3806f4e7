"""Whatever the environment emits comes back bit for bit, and a stack costs what its frames do."""

import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl import envs
from torchrl.data import (
    HERReplayBuffer,
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    TensorDictReplayBuffer,
)

from lazyclip import LazyClipWarning, RecordVideoTransform, UsageError, VideoClipRef
from tests._torchrl.recorder.rollouts import (
    NEXT,
    buffer,
    check,
    disk,
    frames,
    rollout,
    videos,
    with_returns,
)
from tests.numbered import numbers

pytestmark = pytest.mark.filterwarnings("error::lazyclip.LazyClipWarning")


def steps_of(seen):
    return TensorDict({"pixels": seen[:-1], NEXT: seen[1:]}, [len(seen) - 1])


def random_bits(shape, dtype, count=11):
    """In floats, these include NaNs of every payload."""
    if dtype == torch.bool:
        return torch.rand(count, *shape) < 0.5
    return torch.randint(256, (count, *shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def assert_same_bits(got, given):
    for key in "pixels", NEXT:
        assert (got[key].shape, got[key].dtype) == (given[key].shape, given[key].dtype)
        assert torch.equal(*(td[key].contiguous().view(torch.uint8) for td in (got, given)))


def codecs(folder):
    return {"delta" if b"DELTA" in path.read_bytes()[:512] else "video" for path in videos(folder)}


DTYPES = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 complex64"


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in DTYPES.split()], ids=str)
def test_every_dtype_goes_to_delta_by_itself(tmp_path, dtype):
    for shape in (2, 30, 20), (30, 20, 5):
        steps, (rb, _) = steps_of(random_bits(shape, dtype)), buffer(tmp_path)
        rb.extend(steps)
        assert_same_bits(rb[:], steps)

    assert codecs(tmp_path) == {"delta"}


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (9, 7), (4, 9, 7), (9, 7, 4), (70, 5, 5), (2, 3, 9, 7), (2, 9, 7, 3), (2, 3, 1, 9, 7)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_any_channels_and_axes_of_agents_or_cameras(tmp_path, shape, dtype):
    steps, (rb, _) = steps_of(random_bits(shape, dtype)), buffer(tmp_path, codec="delta")
    rb.add(steps[0])
    rb.extend(steps[1:])

    assert_same_bits(rb[:], steps)
    assert_same_bits(rb[4], steps[4])
    assert rb[:]["pixels"].is_contiguous()


def test_strides_and_gradients_do_not_matter(tmp_path):
    seen = torch.rand(9, 8, 12, 3, requires_grad=True).permute(0, 3, 1, 2)[..., ::2]
    rb, _ = buffer(tmp_path)
    rb.extend(steps_of(seen))

    assert_same_bits(rb[:], steps_of(seen.detach()))


@pytest.mark.parametrize("offsets", [None, [-1, 0]])
def test_each_in_a_tensordict_of_agents_is_a_camera(tmp_path, offsets):
    steps, key = rollout([6]), ("agents", "pixels")
    shown = frames(torch.arange(7)[:, None] + torch.tensor([100, 200]))
    steps["agents"] = TensorDict({"pixels": shown[:-1]}, [6, 2])
    steps["next", "agents"] = TensorDict({"pixels": shown[1:]}, [6, 2])
    rb, _ = buffer(tmp_path, in_keys=["pixels", key], offsets={key: offsets})
    rb.add(steps[0])
    rb.extend(rb.transform.inv(steps[1:, None].refine_names("time", None)).squeeze(1))

    assert (
        rb[:][key].equal(shown[:-1])
        if not offsets
        else rb[:]["next", key][:, :, 0].equal(shown[:-1])
    )
    assert numbers(rb[2]["next", key]) == ([[102, 103], [202, 203]] if offsets else [103, 203])
    assert steps[key].equal(shown[:-1]) and codecs(tmp_path) == {"video"}
    assert rb[:]["agents"].batch_size == (6, 2) and rb[:]["next", "agents"].batch_size == (6, 2)


@pytest.mark.parametrize(
    "to_float",
    [
        lambda x: x / 255,
        lambda x: x * (1 / 255),
        lambda x: x.float(),
        lambda x: x.double() / 255,
        lambda x: (x / 255).double(),
        lambda x: (x / 255).half(),
        lambda x: (x / 255).bfloat16(),
    ],
)
def test_floats_that_were_bytes_cost_what_bytes_do(tmp_path, to_float):
    seen = random_bits((3, 24, 32), torch.uint8)
    for name, values in ("bytes", seen), ("floats", to_float(seen)):
        rb, _ = buffer(tmp_path / name, codec="delta")
        rb.extend(steps_of(values))
        assert_same_bits(rb[:], steps_of(values))

    assert disk(tmp_path / "floats") < 1.05 * disk(tmp_path / "bytes")


@pytest.mark.parametrize("odd", [float("nan"), -0.0, 0.5, 256 / 255, float("inf")])
def test_one_float_that_was_no_byte_is_kept(tmp_path, odd):
    seen = frames(range(20)) / 255
    seen[[3, 8, 9], 1, 5, 7] = odd
    rb, _ = buffer(tmp_path)
    rb.extend(steps_of(seen))

    assert_same_bits(rb[:], steps_of(seen))


# From `[steps, depth, C, H, W]`.
JOINS = {
    "channels first": lambda x: x.flatten(1, 2),
    "channels last": lambda x: x.flatten(1, 2).permute(0, 2, 3, 1),
    "own axis first": lambda x: x,
    "own axis, channels last": lambda x: x.permute(0, 1, 3, 4, 2),
    "own axis last": lambda x: x.permute(0, 3, 4, 2, 1),
    "gray first": lambda x: x[:, :, 1],
    "gray last": lambda x: x[:, :, 1].permute(0, 2, 3, 1),
    "floats": lambda x: x.flatten(1, 2) / 255,
    "two cameras": lambda x: torch.stack([x.flatten(1, 2), 255 - x.flatten(1, 2)], 1),
}


def stacked(steps, depth, join="channels first", zeros=False):
    """As `CatFrames` would give them. Noise makes each frame cost about the same."""
    noise = torch.randint(8, (997, 3, 24, 32), generator=torch.Generator().manual_seed(0)).byte()
    steps = steps.clone()
    for key, shift in ("pixels", 0), (NEXT, 1):
        asked = steps["number"][:, None] + shift + torch.arange(1 - depth, 1)
        inside = asked.clamp(min=steps["start"][:, None])
        shown = frames(inside) ^ noise[inside % 997]
        if zeros:
            shown[asked != inside] = 0
        steps[key] = JOINS[join](shown)
    return steps


def cost(folder, batches, **options):
    """The bytes on disk, once the batches have come back as they were."""
    rb, _ = buffer(folder, **{"codec": "delta", **options})
    for batch in batches:
        rb.extend(batch)
    assert_same_bits(rb[:], torch.cat(list(batches)))
    return disk(folder)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("join", JOINS)
def test_a_stack_costs_what_its_frames_do(tmp_path, join, zeros):
    steps, depth = rollout([30, 2, 28]), 4 - zeros
    singles = cost(tmp_path / "singles", [stacked(steps, 1, join)])
    stacks = cost(tmp_path / "stacks", stacked(steps, depth, join, zeros).split(1 if zeros else 16))

    assert stacks < 1.3 * singles


@pytest.mark.parametrize("where", ["transform", "collector", "unlabelled"])
@pytest.mark.parametrize(("depth", "n"), [(2, 2), (3, 3), (4, 3), (2, 5), (4, 10), (3, 40)])
def test_so_it_does_after_n_step_returns(tmp_path, depth, n, where):
    steps = rollout([70, 50])
    singles = cost(tmp_path / "singles", [stacked(steps, 1)])
    rb, raw = (
        with_returns(stacked(steps, depth).split(16), n, where, recorder)
        for recorder in (RecordVideoTransform(tmp_path, in_keys=["pixels"], codec="delta"), None)
    )

    assert_same_bits(rb[:], raw[:])
    assert disk(tmp_path) < 1.3 * singles


def test_stacks_from_several_environments_one_step_at_a_time(tmp_path):
    lanes = [rollout([25, 15], 100 * env, ids=False) for env in range(3)]
    singles, stacks = (
        cost(tmp_path / str(depth), torch.stack([stacked(s, depth) for s in lanes]).unbind(1))
        for depth in (1, 4)
    )
    assert stacks < 1.3 * singles


def test_stacks_with_no_next_and_stacks_in_no_order(tmp_path):
    steps = stacked(rollout([40]), 4)
    cost(tmp_path / "shuffled", steps[torch.randperm(40)].split(9))
    rb, _ = buffer(tmp_path, codec="delta")
    for step in steps.exclude(NEXT):
        rb.add(step)

    assert rb[:]["pixels"].equal(steps["pixels"]) and "pixels" not in rb[:]["next"].keys()  # noqa: SIM118
    assert disk(tmp_path) < 1.3 * cost(tmp_path / "singles", [stacked(rollout([40]), 1)])


def test_stacks_that_begin_as_still_pictures(tmp_path):
    shown = torch.tensor([5] * 12 + list(range(6, 40)))
    seen = frames(shown.unfold(0, 4, 1)).flatten(1, 2)
    cost(tmp_path, steps_of(seen).split(3))

    assert sum(len(VideoClipRef.from_file(path)) for path in videos(tmp_path)) < 1.3 * len(shown)


@pytest.mark.parametrize("from_step", [0, 30])
def test_stacks_that_stop_overlapping_are_exact_and_say_what_to_do(tmp_path, from_step):
    steps = stacked(rollout([330]), 2, "gray first")
    seen = torch.cat([steps["pixels"], steps[NEXT][-1:]]) / 255
    seen[from_step:] -= torch.linspace(0.1, 0.2, 331 - from_step)[:, None, None, None]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cost(tmp_path, steps_of(seen).split(20))

    (warning,) = caught
    assert warning.category is LazyClipWarning and "move VecNorm" in str(warning.message)


def test_lossless_video_holds_stacks_of_pictures(tmp_path):
    cost(tmp_path, stacked(rollout([9, 5]), 3).split(4), codec="h264")

    assert codecs(tmp_path) == {"video"}


def test_crf_size_and_dtype_treat_each_frame_of_a_stack(tmp_path):
    shown = torch.arange(12).unfold(0, 3, 1)
    rb, _ = buffer(tmp_path, crf=18, size=(48, 64), dtype=torch.float32)
    rb.extend(steps_of(frames(shown).flatten(1, 2)))
    got = rb[:][NEXT]

    assert got.shape == (9, 9, 48, 64) and got.dtype == torch.float32
    assert numbers(got.unflatten(1, (3, 3))) == shown[1:].tolist() and codecs(tmp_path) == {"video"}


def test_size_never_blends_labels(tmp_path):
    labels = torch.randint(3, (5, 8, 8, 2)) * 100
    rb, _ = buffer(tmp_path, size=(4, 4))
    rb.extend(steps_of(labels))

    assert rb[:][NEXT].equal(labels[1:, 1::2, 1::2])


def test_crf_leaves_floats_exact_and_offsets_stack_them(tmp_path):
    seen = torch.rand(6, 4, 8, 8)
    rb, _ = buffer(tmp_path, crf=30, offsets=[-1, 0])
    rb.extend(steps_of(seen))

    assert rb[3][NEXT].equal(seen[3:5]) and rb[0]["pixels_is_pad"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("seen", "options", "message"),
    [
        (lambda: random_bits((4, 8, 8), torch.uint8), {"crf": 20}, "which channels may be blended"),
        (lambda: torch.rand(5, 3, 8, 8), {"size": (4, 4)}, "put a Resize after"),
        (lambda: random_bits((2, 8, 8, 3), torch.uint8), {"size": (4, 4)}, "on both sides"),
        (lambda: frames(torch.arange(9).unfold(0, 2, 1)), {"offsets": [-1, 0]}, "Drop offsets="),
    ],
)
def test_options_that_are_ambiguous_on_a_shape_are_refused(tmp_path, seen, options, message):
    rb, _ = buffer(tmp_path, **options)
    with pytest.raises(UsageError, match=message):
        rb.extend(steps_of(seen()))

    assert not len(rb) and not videos(tmp_path)


@pytest.mark.parametrize("codec", ["h264", "delta"])
def test_three_gray_frames_stay_one_colour_picture_to_offsets(tmp_path, codec):
    seen = frames(torch.arange(9).unfold(0, 3, 1))[:, :, 1]
    rb, _ = buffer(tmp_path, codec=codec, offsets=[-1, 0])
    rb.extend(steps_of(seen))

    assert rb[3]["pixels"].equal(seen[2:4])


@pytest.mark.parametrize("resume", ["loads", "state_dict", "pickle"])
def test_another_frame_size_is_refused_after_a_resume(tmp_path, resume):
    (old, _), (rb, _) = buffer(tmp_path), buffer(tmp_path)
    old.extend(rollout([5]))
    if resume == "loads":
        old.dumps(tmp_path / "saved")
        rb.loads(tmp_path / "saved")
    elif resume == "state_dict":
        rb.load_state_dict(old.state_dict())
    else:
        torch.save(old, tmp_path / "saved")
        rb = torch.load(tmp_path / "saved", weights_only=False)
    smaller = rollout([5]).apply(lambda x: x[..., :16] if x.ndim == 4 else x)
    with pytest.raises(UsageError, match=r"\[3, 24, 32\].*this batch.*\[3, 24, 16\]"):
        rb.extend(smaller)
    rb.extend(rollout([5], 50))

    assert len(rb) == 10
    check(rb[:])


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_hindsight_goals_are_those_of_raw_pixels(tmp_path, storage):
    steps, samples = rollout([9, 11]), []
    steps.update({"achieved_goal": steps["pixels"], "desired_goal": frames(steps["last"] + 500)})
    steps["next", "reward"] = torch.zeros(20, 1)

    def reward(rows):
        return (rows["achieved_goal"] == rows["desired_goal"]).flatten(1).all(1, True).float()

    keys = ["pixels", "achieved_goal", "desired_goal"]
    for recorder in None, RecordVideoTransform(tmp_path, in_keys=keys, codec="delta"):
        rb = HERReplayBuffer(storage=storage(99), reward_fn=reward, transform=recorder)
        rb.extend(steps.clone())
        torch.manual_seed(0)
        samples.append(rb.sample(64))

    assert (samples[0] == samples[1]).all() and 0 < samples[1]["next", "reward"].sum() < 64
    assert len(set(numbers(samples[1]["desired_goal"]))) > 10


@pytest.mark.parametrize(("storage", "join"), [(ListStorage, list), (LazyStackStorage, lazy_stack)])
@pytest.mark.parametrize("offsets", [None, [-1, 0]])
def test_trajectories_of_unequal_length(tmp_path, storage, join, offsets):
    parts = [rollout([length], 100 * length, ids=False) for length in (3, 7, 1)]
    rb, _ = buffer(tmp_path, storage=storage(9), offsets=offsets)
    rb.extend(join(parts))

    for row, part in enumerate(parts):
        got = rb[row][NEXT]
        assert got.equal(part[NEXT]) if not offsets else got[:, 0].equal(part["pixels"])
    if storage is LazyStackStorage:
        assert [len(row["pixels"]) for row in rb[:].unbind(0)] == [3, 7, 1]
        assert {len(row[NEXT]) for row in rb.sample(30).unbind(0)} == {1, 3, 7}


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
def test_an_assignment_may_leave_the_pixels_out(tmp_path, kind):
    rb, _ = buffer(tmp_path, kind=kind)
    rb.extend(rollout([8]).set(("next", "reward"), torch.zeros(8)))
    before = disk(tmp_path)
    rb[2:4] = TensorDict({("next", "reward"): torch.ones(2)}, [2])
    rb[torch.tensor([7])] = TensorDict({("next", "reward"): torch.tensor([3.0])}, [1])
    rb[0] = TensorDict({("next", "reward"): torch.tensor(2.0)})
    with pytest.raises(KeyError, match="pixels"):
        rb.extend(rollout([2]).exclude("pixels", NEXT))

    assert rb[:]["next", "reward"].tolist() == [2, 0, 1, 1, 0, 0, 0, 3] and disk(tmp_path) == before
    check(rb[:])


@pytest.mark.parametrize(
    "other",
    [
        lambda: envs.ToTensorImage(in_keys=["pixels"]),
        lambda: envs.Resize(8, 8, in_keys=[NEXT]),
        lambda: envs.Compose(envs.GrayScale(in_keys=["pixels"])),
        lambda: envs.transforms.MultiStepTransform(3, 0.9),
    ],
)
def test_a_place_that_can_not_work_says_where_the_recorder_goes(tmp_path, other):
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), transform=other())
    rb.append_transform(RecordVideoTransform(tmp_path, in_keys=["pixels"]))
    with pytest.raises(UsageError, match=r"insert_transform\(0, "):
        rb.extend(rollout([5]).set(("next", "reward"), torch.ones(5, 1)))

    assert not len(rb)


@pytest.mark.parametrize("seed", range(20))
def test_any_mixture_of_stacks_is_exact(tmp_path, seed):
    """Few distinct frames, so that stacks match where they should not."""
    rng = np.random.default_rng(seed)
    depth, count = int(rng.integers(2, 5)), 80
    palette, shown = random_bits((2, 6, 5), torch.uint8, 3), rng.integers(3, size=count + 20)
    at = np.where(rng.random(count) < 0.85, np.arange(count), rng.integers(count, size=count))
    ahead = np.where(rng.random(count) < 0.8, rng.integers(1, 7), rng.integers(9, size=count))
    steps = TensorDict({("next", "done"): torch.rand(count) < 0.05}, [count])
    for key, first in ("pixels", at), (NEXT, at + ahead):
        steps[key] = palette[shown[first[:, None] + np.arange(depth)]].flatten(1, 2)
    if seed % 2:
        steps["steps_to_next_obs"] = ahead + (rng.random(count) < 0.1)
    if seed % 3:
        steps["traj_ids"] = rng.integers(seed % 3, size=count)
    with warnings.catch_warnings(action="ignore"):
        cost(tmp_path, steps.split(int(rng.integers(1, 20))), segment_frames=32, max_streams=3)


@pytest.mark.parametrize("offsets", [None, [0]])
@pytest.mark.parametrize("first", [0, 2])
def test_colours_that_overlap_by_chance_are_no_stack(tmp_path, first, offsets):
    seen = (torch.arange(64.0).view(8, 8) / 255).repeat(600, 3, 1, 1)
    for step in range(600):
        seen[step, 0, step % 8, 0] += step % 7 != 3  # A red ball that blinks, in a gray scene.
    rb = buffer(tmp_path, codec="delta", offsets=offsets)[0]
    for batch in steps_of(seen[first:]).split(20):
        rb.extend(batch)

    assert torch.equal(rb[:]["pixels"].view(-1, 3, 8, 8), seen[first:-1])
