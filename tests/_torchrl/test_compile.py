"""`torch.compile` leaves lazyclip's calls alone, and compiles what is around them."""

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import AugmentClipTransform, DecodeVideoTransform, RecordVideoTransform, VideoClipRef
from tests._torchrl.recorder.rollouts import check, rollout
from tests.numbered import numbers


@pytest.fixture
def graphs():
    yield []
    torch.compiler.reset()


def compiled(function, graphs):
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)


def test_a_function_that_calls_transforms(steps, graphs):
    decode = DecodeVideoTransform(in_keys=["frame"], offsets=[0, 1])
    augment = AugmentClipTransform(in_keys=["frame"], train=False)
    doubled = compiled(lambda batch: augment(decode(batch))["frame"].float() * 2, graphs)

    for first in 3, 20, 30:
        shown = numbers((doubled(steps[first : first + 2]) / 2).byte())
        assert shown == [[first, first + 1], [first + 1, first + 2]]
    assert len(graphs) == 1


@pytest.mark.parametrize("auto_decode", [False, True])
def test_a_function_that_decodes_a_reference(episodes, graphs, auto_decode):
    def frames(ref):
        picked = ref[5:7] if auto_decode else ref[4:6].window([1]).decode()[:, 0]
        return picked + 0, ref.timestamps

    ref = VideoClipRef.from_file(episodes[1], auto_decode=auto_decode)
    assert numbers(compiled(frames, graphs)(ref)[0]) == [105, 106]


def test_the_recorder_itself_and_its_buffer(tmp_path, graphs):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"])
    rows = compiled(recorder.inv, graphs)(rollout([6]))
    check(compiled(recorder, graphs)(rows))

    buffer = ReplayBuffer(storage=LazyTensorStorage(6), transform=recorder)
    buffer.extend(rows)
    check(compiled(lambda: buffer[:], graphs)())
