import json
import pickle

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.data import SamplerWithoutReplacement
from torchrl.modules import ValueOperator
from torchrl.objectives import SoftUpdate, TD3BCLoss

from lazyclip import DecodeVideoTransform, LeRobotReplayBuffer, UsageError, load_lerobot, relocate
from tests._torchrl.lerobot.lerobot_samples import DATA, TOP, WRIST, shown

KEYS = {
    "observation.images.top": TOP,
    "observation.images.wrist": WRIST,
    "observation.images.top_is_pad": ("observation", "image", "top_is_pad"),
    "observation.images.wrist_is_pad": ("observation", "image", "wrist_is_pad"),
    "episode_index": "episode",
    "frame_index": "frame",
    "task": "language_instruction",
}


def as_item(step, names):
    """A step in the form of expected.json."""
    item = {}
    for name in names:
        value = step[KEYS.get(name, tuple(name.split(".")))]
        if KEYS.get(name) in (TOP, WRIST):
            assert value.dtype == torch.uint8
            item[name] = shown(value)
        elif name == "task":
            item[name] = value
        else:
            item[name] = value.item() if name.startswith("next.") else value.tolist()
    return item


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_items_are_those_of_lerobots_reader(version):
    expected = json.loads((DATA / version / "expected.json").read_text())
    items = {item["index"]: item for item in expected["items"]}
    buffer = LeRobotReplayBuffer(
        DATA / version, batch_size=64, delta_timestamps=expected["delta_timestamps"]
    )

    batch = buffer[list(items)]
    for step, item in zip(batch, items.values(), strict=True):
        assert as_item(step, item) == item
    assert as_item(buffer[239], items[239]) == items[239]
    assert batch[TOP].shape[1:] == (4, 3, 96, 128)

    while items:
        for step in buffer.sample():
            if item := items.pop(int(step["index"]), None):
                assert as_item(step, item) == item


def test_slices_are_consecutive_steps_with_their_action_chunks():
    buffer = LeRobotReplayBuffer(
        DATA / "v30",
        batch_size=32,
        slice_len=8,
        episodes=[4, 1],
        delta_timestamps={"action": [0, 1 / 30]},
        key_map={"index": "row", "episode_index": "trajectory"},
        size=(32, 32),
        prefetch=2,
    )
    for _ in range(5):
        batch = buffer.sample().reshape(4, 8)
        rows = batch["row"]
        assert (rows.diff() == 1).all() and (batch["trajectory"].diff() == 0).all()
        assert shown(batch[TOP]) == shown(batch[WRIST]) == rows.tolist()
        last = (rows == 56) | (rows == 188)
        assert torch.equal(batch["action_is_pad"][..., 1], last)
        assert torch.equal(batch["action"][..., 1, 0], rows + ~last + 0.5)


def test_slices_skip_short_episodes_and_mark_their_ends():
    buffer = LeRobotReplayBuffer(DATA / "v30", batch_size=800, slice_len=40, cameras=[])
    batch = buffer.sample().reshape(20, 40)

    assert batch["episode"].unique().tolist() == [2, 4, 5]
    assert batch["next", "truncated"].nonzero()[:, 1].tolist() == [39] * 20


def test_slices_keep_a_window_of_done_flags():
    options = {"episodes": [1], "cameras": [], "delta_timestamps": {"next.done": [0, 1 / 30]}}
    batch = LeRobotReplayBuffer(DATA / "v30", batch_size=20, slice_len=20, **options).sample()
    assert batch["next", "done"][17:, :, 0].tolist() == [
        [False, False],
        [False, True],
        [True, True],
    ]


@pytest.mark.parametrize("last_step", ["auto", "drop"])
def test_transitions_are_those_of_load_lerobot(last_step):
    options = {"episodes": [3, 1], "transitions": True, "last_step": last_step}
    buffer = LeRobotReplayBuffer(DATA / "v30", batch_size=4, decode_video=False, **options)
    decode = DecodeVideoTransform(in_keys=[TOP, WRIST, ("next", *TOP), ("next", *WRIST)])
    steps = decode(load_lerobot(DATA / "v30", **options))
    batch = buffer[:].exclude("language_instruction")
    assert batch.pop("index").tolist() == list(range(len(steps)))
    assert (decode(batch.rename_key_("absolute_index", "index")) == steps).all()


def test_next_observations_have_windows_too():
    history = {"observation.images.top": [-1 / 30, 0], "observation.state": [0]}
    buffer = LeRobotReplayBuffer(
        DATA / "v30", batch_size=4, transitions=True, last_step="drop", delta_timestamps=history
    )
    batch = buffer[[35, 36]]

    assert shown(batch[TOP]) == [[34, 35], [37, 37]]
    assert shown(batch[("next", *TOP)]) == [[35, 36], [37, 38]]
    assert not batch["next", "observation", "image", "top_is_pad"].any()
    assert batch["next", "observation", "state"][..., 0].tolist() == [[36], [38]]


@pytest.mark.parametrize("slice_len", [None, 4])
def test_a_torchrl_loss_takes_a_sample_as_it_is(slice_len):
    buffer = LeRobotReplayBuffer(
        DATA / "v21",
        batch_size=8,
        slice_len=slice_len,
        transitions=True,
        size=(4, 4),
        dtype=torch.float32,
    )

    class Head(torch.nn.Linear):
        def forward(self, pixels, *others):
            return super().forward(torch.cat([pixels.flatten(-3), *others], -1))

    actor = TensorDictModule(Head(48, 2), in_keys=[TOP], out_keys=["action"])
    critic = ValueOperator(Head(50, 1), in_keys=[TOP, "action"])
    loss = TD3BCLoss(actor, critic, bounds=(-240, 240))
    SoftUpdate(loss, tau=0.1)

    losses = loss(buffer.sample())
    (losses["loss_actor"] + losses["loss_qvalue"]).backward()
    assert actor.module.weight.grad.abs().sum() > 0


def test_sampling_leaves_the_storage_as_it_was():
    windows = {"action": [0, 0.1], "observation.images.top": [0]}
    buffer = LeRobotReplayBuffer(
        DATA / "v30", batch_size=4, delta_timestamps=windows, transitions=True
    )
    before = buffer.storage[:].clone()
    buffer[:3], buffer[5], buffer.sample()

    assert set(buffer.storage[:].keys(True)) == set(before.keys(True))
    assert (buffer.storage[:] == before).all()
    with pytest.raises(RuntimeError, match="doesn't allow"):
        buffer.extend(before)


def test_an_epoch_with_a_sampler_and_a_transform_of_the_users():
    buffer = LeRobotReplayBuffer(
        DATA / "v30",
        batch_size=100,
        cameras=["observation.images.wrist"],
        sampler=SamplerWithoutReplacement(),
        transform=lambda batch: batch.set("number", torch.tensor(shown(batch[WRIST]))),
    )
    assert sorted(number for batch in buffer for number in batch["number"].tolist()) == [
        *range(240)
    ]


@pytest.mark.filterwarnings("ignore:last_cursor is None")
def test_a_buffer_survives_pickling_and_a_checkpoint(tmp_path):
    def make():
        windows = {"observation.images.top": [0, 0.1]}
        return LeRobotReplayBuffer(
            DATA / "v30", batch_size=4, slice_len=2, delta_timestamps=windows
        )

    original, restored = make(), make()
    original.sample()
    original.dumps(tmp_path)
    restored.loads(tmp_path)
    for buffer in (original, restored, pickle.loads(pickle.dumps(make()))):
        assert shown(buffer[[35, 37]][TOP]) == [[35, 36], [37, 40]]
        assert len(buffer.sample()) == 4
        assert buffer.metadata.tasks[1] == buffer[37]["language_instruction"]


def test_a_buffer_pickled_in_format_1_still_samples():
    relocate("/tmp/format_1/v30", DATA / "v30")
    buffer = pickle.loads((DATA / "format_1/buffer.pickle").read_bytes())

    batch = buffer[[0, 19]]
    assert shown(batch[WRIST]) == [[37, 37], [55, 56]]
    assert shown(batch[("next", *WRIST)]) == [[37, 38], [55, 56]]
    assert batch["language_instruction"] == ["open the drawer"] * 2
    assert buffer.sample()["frame"].diff().tolist() == [1]
    with pytest.raises(UsageError, match="newer lazyclip"):
        buffer.__setstate__(buffer.__getstate__() | {"_format": 4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta_timestamps": {"action": [0.05]}}, "0.05 s, which is not a whole number"),
        ({"delta_timestamps": {"action": [float("nan")]}}, "not a whole number"),
        ({"delta_timestamps": {"action": 0}}, "must be a list"),
        ({"delta_timestamps": {"actions": [0]}}, "'actions'.*'action'"),
        ({"slice_len": 7}, "multiple of slice_len"),
        ({"slice_len": 60}, "longest episode has 58"),
        ({"slice_len": 2, "sampler": SamplerWithoutReplacement()}, "one or the other"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        LeRobotReplayBuffer(DATA / "v30", batch_size=60, **options)


def test_reading_a_whole_buffer_leaves_its_columns_alone():
    buffer = LeRobotReplayBuffer(
        DATA / "v30", batch_size=4, cameras=[], delta_timestamps={"action": [0, 1 / 30]}
    )
    actions = load_lerobot(DATA / "v30", cameras=[])["action"]

    for _ in range(2):
        assert torch.equal(buffer[:]["action"][:, 0], actions)
