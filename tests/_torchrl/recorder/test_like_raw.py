"""Reads and edits mean on a recorded buffer what they mean on a raw one."""

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as rl
from torchrl import envs

from lazyclip import AugmentClipTransform, RecordVideoTransform, UsageError
from lazyclip._decode.reader import Reader
from lazyclip._torchrl.views import _views
from tests._torchrl.recorder.rollouts import NEXT, buffer, check, disk, frames, rollout

STORAGES = {
    "full": lambda: rl.LazyTensorStorage(12),
    "partly filled": lambda: rl.LazyTensorStorage(40),
    "memmap": lambda: rl.LazyMemmapStorage(40),
    "environments": lambda: rl.LazyTensorStorage(40, ndim=2),
}


def pair(storage, *others):
    """A recorded buffer and a raw one, with the same 12 rows."""
    steps = torch.stack([rollout([6]), rollout([2, 4], 100)]).set("reward", torch.zeros(2, 6))
    buffers = []
    for first in [RecordVideoTransform(in_keys=["pixels"])], []:
        transform = envs.Compose(*first, *(make() for make in others))
        buffers.append(rl.ReplayBuffer(storage=STORAGES[storage](), transform=transform))
        buffers[-1].extend(
            steps.clone() if storage == "environments" else steps.reshape(-1).clone()
        )
    return buffers


def assert_same(rb, raw):
    assert set(rb[:].keys(True, True)) == set(raw[:].keys(True, True)) and (rb[:] == raw[:]).all()


@pytest.fixture
def decoded(monkeypatch):
    """How many frames each read has asked for."""
    counts, read = [], Reader.read

    def counting(reader, requests, device=None):
        counts.append(sum(len(request.frames) for request in requests))
        return read(reader, requests, device)

    monkeypatch.setattr(Reader, "read", counting)
    return counts


def to_floats():
    return envs.ToTensorImage(in_keys=["pixels"], from_int=True, shape_tolerant=True)


def to_gray():
    return envs.GrayScale(in_keys=[NEXT], out_keys=["gray"])


@pytest.mark.parametrize(
    ("index", "others", "count"),
    [
        ("reward", [], 0),
        (("next", "done"), [to_floats], 0),
        ("pixels", [to_floats], 12),
        (NEXT, [], 12),
        ("next", [], 12),
        ("gray", [to_floats, to_gray], 12),
        ((1, 2), [], 2),
        ((slice(None), 0), [to_floats], 4),
        ((torch.tensor([0, 1, 1]), torch.tensor([5, 0, 3])), [], 6),
    ],
)
def test_a_key_or_a_cell_decodes_only_what_was_asked(decoded, index, others, count):
    rb, raw = pair("environments", *others)
    decoded.clear()

    assert (rb[index] == raw[index]).all() and sum(decoded) == count


def test_a_transform_that_does_not_say_what_it_reads_gets_all_frames():
    rb, raw = pair("partly filled")
    for each in rb, raw:
        each.append_transform(lambda rows: rows.set("light", rows["pixels"].flatten(1).sum(1)))

    assert torch.equal(rb["light"], raw["light"])


def test_a_key_is_read_past_an_augmentation_without_decoding(decoded):
    rb, raw = pair("partly filled", lambda: AugmentClipTransform(in_keys=["pixels"], shift=2))
    decoded.clear()

    assert torch.equal(rb["number"], raw["number"]) and not decoded


@pytest.mark.parametrize("storage", [*STORAGES, "list"])
@pytest.mark.parametrize("key", ["reward", ("next", "done"), "pixels", NEXT], ids=str)
def test_assigning_a_key_stores_it(storage, key, monkeypatch):
    monkeypatch.setitem(STORAGES, "list", lambda: rl.LazyStackStorage(40))
    rb, raw = pair(storage)
    expected = raw[:].contiguous().clone()
    expected[key] = expected[key].flip(0) if key != "reward" else torch.rand(expected.shape)
    rb[key] = expected[key]

    assert (rb[:] == expected).all()


@pytest.mark.parametrize("storage", ["full", "partly filled", "environments"])
def test_a_new_key_or_dtype_is_stored_too(storage):
    rb, _ = pair(storage)
    values = torch.rand(*rb[:].shape, 3)
    rb["advantage"], rb["reward"] = values, values[..., 0].double()

    assert torch.equal(rb[:]["advantage"], values) and rb["reward"].dtype == torch.float64
    check(rb[:])


NEW = frames(777)
EDITS = {
    "set_": lambda rb: rb.set_(
        "pixels", torch.zeros_like(rb.storage[:]["reward"])[..., None, None, None] + NEW
    ),
    "set_at_": lambda rb: rb.set_at_(NEXT, NEW, 1),
    "set_at_ of several": lambda rb: rb.set_at_("pixels", NEW, [0, 3]),
    "update_": lambda rb: rb.update_(
        {
            "pixels": NEW.expand(*rb.storage[:].shape, -1, -1, -1),
            "reward": rb.storage[:]["reward"] + 1,
        }
    ),
    "one key of a row": lambda rb: rb.__setitem__(
        slice(1, 2), TensorDict({NEXT: NEW.expand(*rb[1:2].shape, -1, -1, -1)}, rb[1:2].shape)
    ),
    "a view of a key": lambda rb: rb["pixels"][1].zero_(),
    "a view of rows": lambda rb: rb[1:3][NEXT].add_(1),
    "a view of both": lambda rb: rb[:].select("pixels", NEXT).apply_(lambda frames: frames // 2),
    "a copy": lambda rb: rb[torch.tensor([1])]["pixels"].zero_(),
    "a sample": lambda rb: rb.sample(3)["pixels"].zero_(),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_has_the_result_that_it_has_on_raw_pixels(storage, edit):
    if (storage, edit) == ("environments", "one key of a row"):
        pytest.skip("TorchRL refuses this of a raw buffer that is partly filled")
    rb, raw = pair(storage)
    for each in rb, raw:
        EDITS[edit](each)

    assert_same(rb, raw)


def test_an_edit_reaches_the_storage_as_its_view_is_dropped():
    rb, _ = pair("memmap")
    rb["pixels"][3] = NEW  # Another process would see it, with no further call in this one.

    assert torch.equal(rb.storage[3]["pixels"].decode(), NEW)


ALIASES = {
    "a detached tensordict": lambda rb: rb[2:5].detach()["pixels"].zero_(),
    "a detached tensor": lambda rb: rb[2:5]["pixels"].detach().zero_(),
    "another dtype": lambda rb: rb["pixels"].view(torch.int8)[3].zero_(),
    "numpy": lambda rb: rb["pixels"].numpy()[3].fill(0),
    "data": lambda rb: rb["pixels"].data[3].zero_(),
}


@pytest.mark.parametrize("alias", ALIASES)
def test_an_edit_through_an_alias_is_stored(alias):
    rb, raw = pair("full")
    for each in rb, raw:
        ALIASES[alias](each)

    assert not raw[3]["pixels"].any()
    assert_same(rb, raw)
    assert not _views()[rb]


def test_an_edit_of_overlapping_views_is_never_lost_unseen():
    rb, _ = pair("full")
    one, other = rb[2:5], rb[4:8]
    one["pixels"][:, 0], other["pixels"][:, 1] = 0, 0
    with pytest.raises(UsageError, match="the edit was not stored"):
        rb.sample(1)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_read_of_no_rows_has_the_shapes_of_a_raw_one(storage):
    rb, raw = pair(storage)
    for index in slice(1, 1), torch.zeros(0, dtype=torch.int64):
        for key in "pixels", NEXT:
            torch.testing.assert_close(rb[index][key], raw[index][key])


def test_depth_with_a_last_axis_of_one_is_assigned():
    depth = torch.rand(7, 16, 20, 1)
    rb = rl.ReplayBuffer(
        storage=rl.LazyTensorStorage(9), transform=RecordVideoTransform(in_keys=["pixels"])
    )
    rb.extend(TensorDict(pixels=depth[:-1], next={"pixels": depth[1:]}, batch_size=[6]))
    rb[3] = rb[4]
    rb[0]["pixels"].mul_(2)

    assert torch.equal(rb["pixels"], torch.cat([2 * depth[:1], depth[[1, 2, 4, 4, 5]]]))


@pytest.mark.parametrize("how", ["assigning", "loading"])
def test_replacing_all_frames_again_and_again_does_not_fill_the_disk(tmp_path, how):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"])
    rb = rl.ReplayBuffer(storage=rl.LazyTensorStorage(200), transform=recorder)
    recorder.prune_with(rb)
    noise = torch.randint(256, (201, 3, 16, 20), dtype=torch.uint8)
    rb.extend(TensorDict(pixels=noise[:-1], next={"pixels": noise[1:]}, batch_size=[200]))
    state = rb.state_dict()
    for number in range(30):
        if how == "assigning":
            rb["pixels"] = noise[:-1] + number
        else:
            rb.load_state_dict(state)

    # After an assignment, a row's two frames are no other row's.
    assert disk(tmp_path) < 3 * 2 * noise.numel()


def test_a_cell_is_assigned_and_edited():
    rb, raw = pair("environments")
    for each in rb, raw:
        each[1, 2] = rollout([1], 500).set("reward", torch.ones(1))[0]
        each[0, 1] = TensorDict(reward=torch.tensor(2.0))
        each[:, 4] = {"pixels": NEW.expand(2, -1, -1, -1)}
        each[0, -1][NEXT][0] = 9

    assert_same(rb, raw)


@pytest.mark.parametrize("next_call", ["extend", "state_dict", "sample"])
def test_a_view_is_edited_again_and_again_while_the_buffer_grows(next_call):
    rb, raw = pair("partly filled")
    for each in rb, raw:
        view = each[-3:]["pixels"]
        for _ in range(2):
            view += 1
            if next_call == "extend":
                each.extend(rollout([2], 500).set("reward", torch.ones(2)))
            elif next_call == "state_dict":
                each.load_state_dict(each.state_dict()) if each is raw else each.state_dict()
            else:
                each.sample(1)

    assert_same(rb, raw)


def test_views_work_in_inference_mode_and_hold_no_memory_once_dropped():
    rb, raw = pair("full")
    with torch.inference_mode():
        for each in rb, raw:
            each[2]["pixels"].zero_()

    assert_same(rb, raw)
    assert not _views()[rb]


def test_an_edit_of_rows_that_have_been_replaced_raises_once():
    rb, _ = pair("full")
    view = rb[0]["pixels"]
    rb.extend(rollout([2], 500).set("reward", torch.ones(2)))
    view.zero_()
    with pytest.raises(UsageError, match="was not stored"):
        rb.sample(1)

    check(rb[:])


@pytest.mark.parametrize(
    "edit",
    [
        lambda rb: rb.set_("pixels", torch.full((12, 3, 24, 32), 0.5)),
        lambda rb: rb.set_("pixels", torch.zeros(12, 3, 8, 8, dtype=torch.uint8)),
        lambda rb: rb.set_at_("pixels", torch.tensor(1), (0, 1, 2)),
        lambda rb: rb.set_at_("pixels", NEW, 50),
        lambda rb: rb.update_({"pixels": torch.zeros(5)}),
        lambda rb: rb.__setitem__("pixels", torch.zeros(12)),
    ],
)
def test_an_edit_that_can_not_be_stored_raises_and_leaves_the_rows_whole(edit):
    rb, raw = pair("partly filled")
    with pytest.raises((UsageError, RuntimeError)):
        edit(rb)

    assert_same(rb, raw)


@pytest.mark.parametrize("kind", [rl.ReplayBuffer, rl.TensorDictReplayBuffer])
@pytest.mark.parametrize(
    "options",
    [{}, {"crf": 30}, {"offsets": [-1, 0]}, {"size": (8, 8), "dtype": torch.float32}],
    ids=str,
)
def test_writing_a_sampled_batch_back_takes_no_more_disk(tmp_path, kind, options):
    rb, _ = buffer(tmp_path, kind=kind, **options)
    rb.extend(rollout([30, 20]).set("reward", torch.zeros(50)))
    before, size = rb[:].clone(), disk(tmp_path)
    batch, info = rb.sample(20, return_info=True)
    rb[info["index"]] = batch.set("reward", torch.ones(20))
    before["reward"][info["index"]] = 1

    assert (rb[:] == before).all() and disk(tmp_path) == size
    assert "pixels_is_pad" not in rb.storage[:]


def test_only_the_rows_that_differ_by_a_bit_are_recorded_again():
    pixels = torch.zeros(4, 8, 8)
    pixels[0, 0, 0] = torch.nan
    rb, _ = buffer(None, 4)
    rb.extend(TensorDict(pixels=pixels, batch_size=[4]))
    before, batch = rb.storage[:]["pixels"].frame_index.clone(), rb[:].clone()
    batch["pixels"][2, 3, 3] = -0.0
    rb[:] = batch

    assert (rb.storage[:]["pixels"].frame_index != before).tolist() == [False, False, True, False]
    assert rb[2]["pixels"].signbit().sum() == 1


def test_a_conditional_update_of_frames_is_refused():
    writer = rl.RoundRobinWriter(track_generations=True)
    recorder = RecordVideoTransform(in_keys=["pixels"])
    rb = rl.ReplayBuffer(storage=rl.LazyTensorStorage(9), writer=writer, transform=recorder)
    rb.extend(rollout([5]))
    rows = {"index": torch.tensor([1]), "generation": writer.generations_of(torch.tensor([1]))}
    for key in "pixels", NEXT:
        with pytest.raises((ValueError, KeyError, AttributeError)):
            rb.update_if_present(**rows, patch={key: NEW[None]})

    check(rb[:])
