import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import DecodeVideoTransform, UsageError, VideoClipRef
from tests.numbered import numbers


def test_a_window_repeats_the_edge_of_its_file(steps):
    window = steps["frame"][[0, 39, 40, 60]].window([-2, 0, 1])

    assert window.shape == (4, 3)
    assert numbers(window.decode()) == [[0, 0, 1], [37, 39, 39], [100, 100, 101], [118, 120, 121]]


def test_a_window_stays_in_a_marked_episode(episodes):
    ref = VideoClipRef.from_file(episodes[0]).with_episodes(torch.arange(40) // 15)

    frames = ref[[14, 15, 39]].window([-1, 0, 1]).decode()

    assert numbers(frames) == [[13, 14, 14], [15, 15, 16], [38, 39, 39]]


def test_a_window_finds_the_end_of_a_file_that_was_not_indexed(episodes):
    ref = VideoClipRef(episodes[1], [-1, 38])
    assert numbers(ref.window([0, 3]).decode()) == [[139, 139], [138, 139]]


def test_episodes_that_overlap_are_refused(episodes):
    with pytest.raises(UsageError, match="Episodes 0 and 1 overlap"):
        VideoClipRef.from_file(episodes[0]).with_episodes(torch.arange(40) // 10 % 2)


def test_the_transform_writes_windows_and_masks(steps):
    steps["cam", "b"] = steps["frame"]
    transform = DecodeVideoTransform(in_keys=["frame", ("cam", "b")], offsets=[-1, 0, 2])
    buffer = ReplayBuffer(storage=LazyTensorStorage(120), transform=transform)
    buffer.extend(steps)

    sample = buffer[torch.tensor([40, 78])]

    assert numbers(sample["frame"]) == [[100, 100, 102], [137, 138, 139]]
    assert sample["frame_is_pad"].tolist() == [[True, False, False], [False, False, True]]
    assert torch.equal(sample["cam", "b_is_pad"], sample["frame_is_pad"])


@pytest.mark.parametrize("offsets", [{"a": [0, 1]}, [[0, 1], None]])
def test_offsets_per_key(steps, offsets):
    data = TensorDict(a=steps["frame"][5], b=steps["frame"][6])

    DecodeVideoTransform(in_keys=["a", "b"], offsets=offsets)(data)

    assert (numbers(data["a"]), numbers(data["b"])) == ([5, 6], 6)
    assert "b_is_pad" not in data


@pytest.mark.parametrize("offsets", [[], [0.5], 3, {"other": [0]}, [[0], [1]]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(UsageError, match="offsets"):
        DecodeVideoTransform(in_keys=["a"], offsets=offsets)
