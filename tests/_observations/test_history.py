"""`offsets=` gives a row's true history, or pads and marks it. It never gives another's."""

import gc

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.trainers import ReplayBufferTrainer

from lazyclip import DecodeVideoTransform, LazyClipWarning, RecordVideoTransform, UsageError
from lazyclip._codec.encoder import Encoder
from tests._torchrl.recorder.rollouts import (
    NEXT,
    buffer,
    check,
    check_windows,
    frames,
    rollout,
    with_returns,
)
from tests.numbered import numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*pads at the split")

STACK = [-3, -2, -1, 0]


def stacker(folder, **options):
    return buffer(folder, offsets=STACK, codec="delta", **options)[0]


def padded_rows(rows, key="pixels", ahead=0):
    """Check that stacks are true as far as they go, and count those that were cut short."""
    now = rows["number"] + ahead
    is_pad = (rows["next"] if key == NEXT else rows)["pixels_is_pad"]
    asked, first = now[:, None] + torch.tensor(STACK), now - (~is_pad).sum(1) + 1
    assert torch.equal(is_pad, asked < first[:, None]) and (first >= rows["start"]).all()
    assert torch.equal(rows[key], frames(asked.maximum(first[:, None])))
    return int((first > (now + STACK[0]).maximum(rows["start"])).sum())


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("environments", [1, 3])
def test_rows_from_a_trainer_have_their_history(tmp_path, environments, ids):
    lanes = [rollout([9, 1, 14], 100 * env, ids=ids) for env in range(environments)]
    steps = torch.stack(lanes).squeeze(0)
    steps["next", "truncated"] = torch.zeros_like(steps["next", "done"])
    rb = stacker(tmp_path, kind=TensorDictReplayBuffer)
    for batch in steps.split(5, -1):
        ReplayBufferTrainer(rb, flatten_tensordicts=True).extend(batch.clone())

    assert rb[:]["next", "truncated"].sum() > rb[:]["next", "done"].sum()
    check_windows(rb[:], STACK)


@pytest.mark.parametrize("has_next", [True, False])
def test_truncated_ends_an_episode_that_no_next_frame_carries_on(tmp_path, has_next):
    steps = rollout([5, 6], ids=False)
    steps["next", "truncated"] = steps["next", "done"].clone()
    steps["next", "done"].zero_()
    steps["is_init"] = (steps["number"] == 0)[:, None]
    rb = stacker(tmp_path)
    for batch in (steps if has_next else steps.exclude(NEXT)).split(4):
        rb.extend(batch)

    assert not padded_rows(rb[:])


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("where", ["transform", "collector"])
@pytest.mark.parametrize(("n", "size"), [(2, 1), (3, 1), (3, 7), (5, 3), (9, 16), (20, 16)])
def test_rows_after_n_step_returns_have_their_history(tmp_path, n, size, where, ids):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], offsets=STACK, codec="delta")
    steps = rollout([25, 2, 1, 20], ids=ids)
    rows = with_returns(steps.split(size), n, where, recorder)[:]

    assert not padded_rows(rows) and not padded_rows(rows, NEXT, rows["steps_to_next_obs"])


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("where", ["transform", "collector"])
def test_so_do_those_of_several_environments(tmp_path, where, ids):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], offsets=STACK, codec="delta")
    steps = torch.stack([rollout([a, 30 - a], 100 * a, ids=ids) for a in (4, 11, 29)])
    rows = with_returns(steps.split(6, 1), 5, where, recorder)[:].reshape(-1)

    assert not padded_rows(rows) and not padded_rows(rows, NEXT, rows["steps_to_next_obs"])


@pytest.mark.parametrize("size", [1, 2, 7])
def test_n_step_returns_over_flattened_environments_never_join_them(tmp_path, size):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], offsets=[1, 2], codec="delta")
    steps = torch.stack([rollout([14], 100 * env) for env in range(3)])
    batches = [batch.reshape(-1) for batch in steps.split(size, 1)]
    rows = with_returns(batches, 3, "transform", recorder)[:]

    real, asked = ~rows["pixels_is_pad"], rows["number"][:, None] + torch.tensor([1, 2])
    assert torch.equal(rows["pixels"][real], frames(asked)[real])
    assert real.any() or size < 7


@pytest.mark.parametrize("size", [1, 4, 50])
def test_n_step_rows_that_were_made_elsewhere_are_never_wrong(tmp_path, size):
    steps = with_returns([rollout([20, 12])], 3, "collector")[:]
    rb = stacker(tmp_path)
    for batch in steps.split(size):
        rb.extend(batch)

    short = padded_rows(rb[:]), padded_rows(rb[:], NEXT, steps["steps_to_next_obs"])
    assert short == (0, 0) or size < 50


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("size", [1, 4])
def test_rows_with_no_next_frame_have_their_history(tmp_path, size, ids):
    steps = torch.stack([rollout([7, 5], ids=ids), rollout([2, 10], 100, ids=ids)]).exclude(NEXT)
    steps["step_count"] = (steps["number"] - steps["start"])[..., None]
    single, grid = stacker(tmp_path), stacker(tmp_path, storage=LazyTensorStorage(99, ndim=2))
    for batch in steps.split(size, 1):
        single.extend(batch[0])
        grid.extend(batch.exclude("step_count"))

    assert not padded_rows(single[:]) and not padded_rows(grid[:].reshape(-1))


def test_environments_without_ids_that_meet_are_padded_and_told_what_to_pass(tmp_path):
    seen = torch.tensor([[50, 51, 0, 0, 52], [100, 101, 0, 102, 103]])
    rb = stacker(tmp_path)
    with pytest.warns(LazyClipWarning, match="traj_key="):
        for now in range(4):
            rb.extend(
                TensorDict({"pixels": frames(seen[:, now]), NEXT: frames(seen[:, now + 1])}, 2)
            )

    assert numbers(rb[3][NEXT]) == [100, 100, 101, 0]
    assert numbers(rb[5]["pixels"]) == [0] * 4 and rb[5]["pixels_is_pad"].sum() == 3


@pytest.mark.parametrize("seed", range(20))
def test_environments_that_often_look_alike_never_get_each_others_history(tmp_path, seed):
    rng = np.random.default_rng(seed)
    count, length, size = int(rng.integers(2, 5)), 30, int(rng.choice([1, 1, 3]))
    shown = torch.from_numpy(rng.integers(4, size=(count, length + 1)))
    shown[:, :2] = torch.arange(10, 10 + 2 * count).view(count, 2)
    grid = torch.meshgrid(torch.arange(count), torch.arange(length), indexing="ij")
    steps = TensorDict(dict(zip(["env", "now"], grid, strict=True)), [count, length])
    steps.update({"pixels": frames(shown[:, :-1]), NEXT: frames(shown[:, 1:])})
    rb = stacker(tmp_path)
    for batch in steps.split(size, 1):
        rb.extend((batch if seed % 2 else batch.transpose(0, 1)).reshape(-1))

    rows = rb[:]
    asked = rows["now"][:, None] + torch.tensor(STACK)
    true, real = frames(shown[rows["env"][:, None], asked]), ~rows["pixels_is_pad"]
    assert (asked[real] >= 0).all() and rows["pixels"][real].equal(true[real])


def test_a_falling_step_count_parts_environments_whose_frames_happen_to_join(tmp_path):
    shown = torch.tensor([[1, 2, 3, 7], [7, 8, 9, 10]])
    steps = TensorDict({"pixels": frames(shown[:, :-1]), NEXT: frames(shown[:, 1:])}, [2, 3])
    steps["step_count"] = torch.arange(3).expand(2, 3)[..., None]
    rb = stacker(tmp_path)
    rb.extend(steps.reshape(-1))

    assert numbers(rb[3:]["pixels"]) == [[7, 7, 7, 7], [7, 7, 7, 8], [7, 7, 8, 9]]


@pytest.mark.parametrize("clue", ["step_count", "is_init"])
def test_environments_with_neither_ids_nor_next_frames_are_padded_if_anything_shows_it(
    tmp_path, clue
):
    steps = torch.stack([rollout([8], 100 * env, ids=False) for env in range(3)]).exclude(NEXT)
    count = (steps["number"] - steps["start"])[..., None]
    steps[clue] = count if clue == "step_count" else count == 0
    rb = stacker(tmp_path)
    with pytest.warns(LazyClipWarning, match="traj_key="):
        for batch in steps.unbind(1):
            rb.extend(batch)

    assert padded_rows(rb[:])


def test_shuffled_rows_with_no_next_frame_go_by_their_step_count(tmp_path):
    steps = rollout([30]).exclude(NEXT)
    rb = stacker(tmp_path)
    rb.extend(steps.set("step_count", steps["number"])[torch.randperm(30)])

    assert padded_rows(rb[:])


def test_a_batch_that_the_storage_refused_is_no_history(tmp_path):
    steps = rollout([20]).exclude(NEXT).set("action", torch.zeros(20, 2))
    rb = stacker(tmp_path)
    rb.extend(steps[:10])
    with pytest.raises(RuntimeError):
        rb.extend(steps[10:].set("action", torch.zeros(10, 3)))
    index = rb.extend(steps[10:])

    assert padded_rows(rb[index]) == 3


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("again", [slice(4, 8), slice(0, 12), [9, 2, 5], 6], ids=str)
def test_rows_that_are_written_again(tmp_path, again, has_next):
    steps = rollout([20]) if has_next else rollout([20]).exclude(NEXT)
    rb = stacker(tmp_path)
    rb.extend(steps[:12])
    rb[again] = steps[again]
    rb.extend(steps[12:16])
    rb.extend(steps[12:16])
    rb.extend(steps[16:])

    assert not padded_rows(rb[:2]) and padded_rows(rb[:]) and len(rb) == 24


@pytest.mark.parametrize(("run", "size"), [(1, 1), (1, 8), (8, 16)])
def test_rows_in_no_order_do_not_each_hold_an_encoder(tmp_path, run, size):
    def encoders():
        return sum(type(each) is Encoder for each in gc.get_objects())

    before, (rb, _) = encoders(), buffer(tmp_path)
    runs = rollout([40 * run], ids=False).reshape(40, run)
    for batch in runs[torch.randperm(40)].reshape(-1).split(size):
        rb.extend(batch)

    assert encoders() - before <= 4
    check(rb[:])


def two_environments(shown, has_next):
    """A flat batch without ids for each step."""
    shown = torch.tensor(shown)
    steps = TensorDict({"pixels": frames(shown[:, :-1]), NEXT: frames(shown[:, 1:])}, [2, 3])
    return (steps if has_next else steps.exclude(NEXT)).unbind(1)


@pytest.mark.parametrize("how", ["extend", "add"])
def test_rows_that_show_nothing_of_their_environment_are_refused(tmp_path, how):
    rb = stacker(tmp_path)
    with pytest.raises(UsageError, match="id of its episode"):
        for batch in two_environments([[10, 11, 12, 13], [20, 21, 22, 23]], has_next=False):
            rb.extend(batch) if how == "extend" else [rb.add(row) for row in batch]

    assert len(rb) == (how == "add")


def test_without_offsets_they_are_stored_as_episodes_of_one_step(tmp_path):
    rb, _ = buffer(tmp_path, decode=False)
    for batch in two_environments([[10, 11, 12, 13], [20, 21, 22, 23]], has_next=False):
        rb.extend(batch)
    rows = DecodeVideoTransform(in_keys=["pixels"], offsets=[-1, 0, 1])(rb[:])

    assert numbers(rows["pixels"]) == [[n] * 3 for n in (10, 20, 11, 21, 12, 22)]
    assert rows["pixels_is_pad"].tolist() == [[True, False, True]] * 6


@pytest.mark.parametrize("how", ["extend", "add"])
def test_an_environment_that_steps_onto_anothers_start_is_refused_once_that_shows(tmp_path, how):
    rb = stacker(tmp_path)
    with pytest.raises(UsageError, match="several environments"):
        for batch in two_environments([[10, 20, 12, 13], [20, 21, 22, 23]], has_next=True):
            rb.extend(batch) if how == "extend" else [rb.add(row) for row in batch]

    assert len(rb) == 2


def test_one_environment_may_be_reset_to_a_frame_that_it_has_just_shown(tmp_path):
    shown = torch.tensor([[1, 2, 3], [2, 7, 8]])
    steps = TensorDict({"pixels": frames(shown[:, :-1]), NEXT: frames(shown[:, 1:])}, [2, 2])
    steps["next", "done"] = torch.tensor([[False, True]] * 2)[..., None]
    rb = stacker(tmp_path)
    rb.extend(steps.reshape(-1))

    assert numbers(rb[3]["pixels"]) == [2, 2, 2, 7]


@pytest.mark.parametrize("clue", ["step_count", "is_init"])
def test_environments_that_take_turns_at_whole_batches_are_never_joined(tmp_path, clue):
    steps = torch.stack([rollout([12], 100 * env, ids=False) for env in range(2)]).exclude(NEXT)
    count = (steps["number"] - steps["start"])[..., None]
    steps[clue] = count if clue == "step_count" else count == 0
    rb = stacker(tmp_path)
    for batch in steps.split(4, 1):
        rb.extend(batch[0])
        rb.extend(batch[1])

    assert padded_rows(rb[:])


@pytest.mark.parametrize("size", [1, 5])
def test_n_step_returns_over_flattened_environments_without_ids_are_refused(tmp_path, size):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], offsets=STACK)
    steps = torch.stack([rollout([14], 100 * env, ids=False) for env in range(3)])
    with pytest.raises(UsageError, match="MultiStepTransform would take next frames"):
        with_returns(
            [batch.reshape(-1) for batch in steps.split(size, 1)], 3, "transform", recorder
        )
