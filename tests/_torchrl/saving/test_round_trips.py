"""What is saved loads as it went in, and loading and saving again loses nothing."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from torchrl.collectors.utils import split_trajectories

from lazyclip import (
    LeRobotMetadata,
    LeRobotReplayBuffer,
    PooledLoader,
    UsageError,
    load_lerobot,
)
from tests._importers import recorded
from tests._importers.recorded import LENGTHS, all_numbers, depths, episode
from tests._torchrl.saving.test_save import IDS, assert_same, stacked, with_pixels
from tests.numbered import TESTS

pytestmark = pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")

V30, TOP = TESTS / "data/lerobot/v30", "observation.images.top"


def played(first=0, channels=3):
    return torch.cat([episode(first + e, n, channels) for e, n in enumerate(LENGTHS)])


def buffer(root, **options):
    return LeRobotReplayBuffer(root, batch_size=4, transitions=True, **options)


def millimetres(pixels):
    return pixels[:, :1].int().mul(9).to(torch.uint16)


FORMS = {
    "channels last": lambda p: p.movedim(1, 3),
    "gray": lambda p: p[:, :1],
    "gray with no channels": lambda p: p[:, 0],
    "gray with channels last": lambda p: p[:, 0, :, :, None],
    "an axis of one": lambda p: p[:, None],
    "divided": lambda p: p / 255,
    "multiplied": lambda p: p * (1 / 255),
    "whole floats": lambda p: p.float(),
    "float64": lambda p: p.double() / 255,
    "float16": lambda p: (p / 255).half(),
    "bfloat16": lambda p: (p / 255).bfloat16(),
    "millimetres": millimetres,
    "32-bit labels": lambda p: p[:, 0].int() * 999,
}


@pytest.mark.parametrize("form", FORMS)
def test_frames_keep_their_shape_dtype_and_values(save, form):
    steps = played()
    for step in (steps, steps["next"]):  # So that every level occurs.
        step["pixels"][:, :, :8, :32] = torch.arange(256).view(8, 32)
    steps = with_pixels(steps, FORMS[form])
    assert_same(buffer(save(steps))[:], steps)


def zero_padded(steps):
    """As `CatFrames(3, padding="constant")` gives them."""
    for step in (steps, steps["next"]):
        for age in (1, 2):
            step["pixels"][step["step_count"][:, 0] < age, 2 - age] = 0
    return steps


STACKS = {
    "repeats": lambda: stacked(played(channels=1), 3),
    "zeros": lambda: zero_padded(stacked(played(channels=1), 3)),
    "a partial episode": lambda: stacked(played(), 3)[2:],
    "depth": lambda: with_pixels(stacked(played(channels=1), 2)[1:], lambda p: p.to(torch.uint16)),
}


@pytest.mark.parametrize("case", STACKS)
def test_stacks_come_back_whole_and_survive_a_merge(save, case):
    steps = STACKS[case]()
    root = save(steps)
    assert_same(pickle.loads(pickle.dumps(buffer(root)))[:], steps)
    assert_same(buffer([root, root])[:], torch.cat([steps, steps]))
    assert_same(buffer(save(load_lerobot(root)))[:], steps)
    assert_same(buffer(save(load_lerobot(root, transitions=True)[1:]))[:], steps[1:])
    assert_same(buffer(save(buffer(root)))[:], steps)


def test_restored_stacks_can_be_resized_cast_pooled_or_declined(save):
    steps = STACKS["zeros"]()
    root = save(steps)
    small = buffer(root, size=(16, 24), dtype=torch.float32)[:]["pixels"]
    assert (
        small.shape == (12, 3, 16, 24) and small.dtype == torch.float32 and not small[0, :2].any()
    )
    windows = {"observation.images.pixels": [-0.1, 0]}
    assert buffer(root, delta_timestamps=windows)[:]["pixels"].shape == (12, 2, 3, 32, 48)
    batch = next(iter(PooledLoader(buffer(root), pool_bytes=1 << 24)))
    assert_same(batch, steps[batch["index"]])


def test_the_frames_before_an_episode_are_resized_as_the_others_are(save, tmp_path, command):
    steps, options = stacked(played(), 2), {"size": (24, 24), "keep_aspect": True}
    whole, late = save(steps), save(steps[2:])
    assert torch.equal(buffer(late, **options)[0]["pixels"], buffer(whole, **options)[2]["pixels"])
    command("optimize", late, tmp_path / "small", "--size", "16x24")
    assert torch.equal(
        buffer(tmp_path / "small")[0]["pixels"], buffer(whole, size=(16, 24))[2]["pixels"]
    )


def test_a_stack_that_its_frames_cannot_give_back_is_refused(save):
    steps = stacked(played(), 2)
    steps["next", "pixels"][4, 0] += 1
    with pytest.raises(UsageError, match="do not follow from the one before"):
        save(steps)


def test_columns_keep_their_shape_and_dtype(save):
    steps = played()
    steps["next", "reward"] = torch.rand(12, 1, dtype=torch.float64)
    steps["next", "cost"], steps["image_embedding"] = torch.rand(12), torch.rand(12, 4)
    for step in (steps, steps["next"]):
        step["holding"] = step["step_count"] > 1
    assert_same(buffer(root := save(steps))[:], steps)
    assert "img_embedding" in LeRobotMetadata(root).features


def without_cameras(steps):
    return steps.exclude("pixels", ("next", "pixels"))


FLAGS = [("next", name) for name in ("done", "terminated", "truncated")]
COLUMNS = {
    "bfloat16": (["action", "observation", ("next", "observation")], lambda v: v.bfloat16()),
    "scalar outcomes": ([("next", "reward"), *FLAGS], lambda v: v[:, 0]),
    "bfloat16 scalars": ([("next", "reward"), *FLAGS], lambda v: v[:, 0].bfloat16()),
    "flags as numbers": (FLAGS, lambda v: v.to(torch.uint8)),
    "for each agent": ([("next", "reward"), *FLAGS], lambda v: v[:, None].repeat(1, 2, 1)),
}


@pytest.mark.parametrize("form", COLUMNS)
def test_columns_that_lerobot_or_torchrl_would_have_otherwise_come_back(save, form):
    steps, (keys, change) = played(), COLUMNS[form]
    for key in keys:
        steps[key] = change(steps[key])
    root = save(steps)

    assert_same(load_lerobot(root, transitions=True), without_cameras(steps))
    assert_same(pickle.loads(pickle.dumps(buffer(root)))[:], steps)
    assert_same(buffer(save(buffer([root, root])))[:], torch.cat([steps, steps]))
    assert_same(buffer(save(load_lerobot(root)))[:], steps)
    batches = [next(iter(PooledLoader(buffer(root))))]
    if form == "for each agent":
        with pytest.raises(UsageError, match="can't mark the ends of slices"):
            buffer(root, slice_len=2)
    else:
        batches.append(buffer(root, slice_len=2).sample())
    assert batches[0]["next", "reward"].shape[1:] == steps["next", "reward"].shape[1:]
    for batch in batches:
        assert {batch[key].shape for key in FLAGS} == {batch["next", "reward"].shape}
        assert batch["action"].dtype == steps["action"].dtype


def test_derived_flags_have_the_shape_of_a_scalar_reward(save):
    steps = played().exclude(*FLAGS[1:])
    for key in (("next", "reward"), ("next", "done")):
        steps[key] = steps[key][:, 0]
    root = save(steps)
    assert {buffer(root).sample()[key].shape for key in (*FLAGS, ("next", "reward"))} == {(4,)}
    moved = LeRobotReplayBuffer(root, batch_size=1, key_map={"next.reward": "reward"})
    assert moved.sample()["reward"].shape == (1,)


def test_actions_and_states_that_are_dicts_come_back(save):
    steps = played()
    action = steps.pop("action")
    steps["action", "arm"], steps["action", "gripper"] = action, action[:, :1]
    for step in (steps, steps["next"]):
        position = step.pop("observation")
        step["observation", "state", "position"] = position
    root = save(steps)
    assert_same(buffer(root)[:], steps)
    assert_same(buffer(save(load_lerobot(root)))[:], steps)
    assert LeRobotMetadata(root).features["action"]["shape"] == [3]


def test_float8_is_refused_by_name(save):
    with pytest.raises(UsageError, match=r"'cost'.*float8"):
        save(played().set("cost", torch.zeros(12).to(torch.float8_e4m3fn)))


def test_datasets_that_differ_in_a_columns_form_mix_in_torchrls(save):
    scalar = played()
    scalar["next", "reward"] = scalar["next", "reward"][:, 0]
    assert_same(buffer([save(scalar), save(played())])[:], torch.cat([played(), played()]))


def test_flags_of_different_shapes_make_no_transitions(save):
    steps = played()
    steps["next", "done"] = steps["next", "done"].repeat(1, 2)
    with pytest.raises(UsageError, match="differ in shape"):
        buffer(save(steps))


@pytest.mark.parametrize("prefix", ["collector", None])
def test_padding_rows_are_not_saved(save, prefix):
    steps = played()
    flat = steps if prefix else steps.clone().rename_key_(IDS, "traj_ids").exclude("collector")
    assert_same(buffer(save(split_trajectories(flat, prefix=prefix)))[:], flat)


def test_another_mask_is_only_a_column(save):
    steps = played().set("mask", torch.arange(12) % 2 == 0)
    assert_same(buffer(save(steps))[:], steps)


@pytest.mark.parametrize("key", [("next", "done"), ("next", "truncated"), "is_init"])
def test_a_flag_that_is_nan_is_refused(save, key):
    steps = played().set(key, torch.zeros(12, 1).index_fill(0, torch.tensor(3), torch.nan))
    with pytest.raises(UsageError, match="is NaN at step 3"):
        save(steps)


def test_dqn_frames_are_rounded_only_when_saving_may_lose(save):
    steps = with_pixels(stacked(played(channels=1), 4), lambda p: p / 255 * 0.937)
    with pytest.raises(UsageError, match="drop lossless="):
        save(steps)
    pixels = buffer(save(steps, lossless=False))[:]["pixels"]
    assert pixels.dtype == torch.float32 and (pixels - steps["pixels"]).abs().mean() < 0.02


def test_floats_that_may_be_metres_are_never_rounded(save):
    steps = played(channels=1)
    for step, shift in ((steps, 0), (steps["next"], 1)):
        step["pixels"] = depths(all_numbers() + shift, np.float32)[:, None]
    with pytest.raises(UsageError, match="name it in depth="):
        save(steps, lossless=False)
    root = save(steps, lossless=False, depth=["pixels"])
    assert_same(buffer(save(load_lerobot(root), lossless=False))[:], steps)


@pytest.mark.parametrize("route", ["steps", "transitions", "buffer"])
def test_loading_joining_and_saving_loses_nothing(save, route):
    roots = [save(played(first), task=f"task {first}", fps=25) for first in (0, 3)]
    if route == "buffer":
        steps = LeRobotReplayBuffer(roots, batch_size=1)
    else:
        steps = torch.cat([load_lerobot(root, transitions=route != "steps") for root in roots])
    merged = buffer(save(steps, fps=None))

    assert_same(merged[:], torch.cat([played(0), played(3)]))
    assert list(merged[:]["language_instruction"]) == ["task 0"] * 12 + ["task 3"] * 12
    assert merged.metadata.fps == 25
    assert merged.metadata.features == LeRobotMetadata(roots[0]).features


def test_a_merge_keeps_final_observations_only_where_there_are_some(save, tmp_path):
    whole = save(played())
    bare = shutil.copytree(whole, tmp_path / "bare")
    about = json.loads((bare / "meta/lazyclip.json").read_text())
    (bare / "meta/lazyclip.json").write_text(json.dumps(about | {"final_frames": False}))
    merged = recorded.read_back(save(torch.cat([load_lerobot(whole), load_lerobot(bare)])))
    assert [one["lazyclip/has_final"] for one in merged.episodes] == [True] * 3 + [False] * 3
    assert merged.info["total_frames"] == 24


def test_names_splits_and_the_robot_carry_over(save, tmp_path):
    theirs = LeRobotMetadata(V30)
    ours = LeRobotMetadata(save(load_lerobot(V30, episodes=[1], cameras=[TOP]), fps=None))
    for name in ("observation.state", "action"):
        assert ours.features[name]["names"] == theirs.features[name]["names"] is not None
    assert ours.info["robot_type"] == theirs.info["robot_type"] and ours.tasks[0] in theirs.tasks
    lift = recorded.converted(recorded.robomimic(tmp_path / "lift.hdf5")).report
    assert LeRobotMetadata(save(load_lerobot(lift.root))).splits == lift.splits


def test_a_final_observation_is_never_joined_to_changed_steps(save):
    steps = load_lerobot(save(played()))
    steps["observation"] = steps["observation"] / 2
    with pytest.raises(UsageError, match="Load with transitions=True"):
        save(steps)


def test_a_mixture_that_is_not_one_dataset_is_refused(save, tmp_path):
    usual, wide = save(played()), save(played().set("action", torch.ones(12, 3)))
    both, one = {"root": V30, "episodes": [0]}, {"root": V30, "episodes": [1], "cameras": [TOP]}
    renamed = shutil.copytree(V30, tmp_path / "renamed")
    info = json.loads((renamed / "meta/info.json").read_text())
    info["features"]["action"]["names"] = ["other"] * info["features"]["action"]["shape"][0]
    (renamed / "meta/info.json").write_text(json.dumps(info))
    for roots, message in [
        ([usual, wide], "other widths of 'action'"),
        ([both, one], "only some of them have .*'wrist'"),
        ([usual, save(played(), fps=20)], "differ in rate"),
        ([both, both | {"root": renamed}], "differ in what 'action' holds"),
    ]:
        with pytest.raises(UsageError, match=message):
            save(LeRobotReplayBuffer(roots, batch_size=1))
    shared = save(
        LeRobotReplayBuffer([both, one], batch_size=1), cameras=[("observation", "image", "top")]
    )
    assert not any("wrist" in name for name in LeRobotMetadata(shared).features)
