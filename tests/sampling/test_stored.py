"""What earlier releases stored must open in this one. Never regenerate the files in v1/."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import lazyclip
from lazyclip import AugmentClipTransform, VideoInfo, VideoMetadata
from tests.numbered import numbers

V1 = Path(__file__).parent / "v1"


def transform(seed):
    return AugmentClipTransform(
        in_keys=["frame"], out_keys=["seen"], crop=(5, 6), shift=1, flip=0.5, slice_len=2, seed=seed
    )


def seen(augment):
    frames = torch.arange(64, dtype=torch.uint8).view(8, 8).expand(16, 1, 8, 8)
    return augment(TensorDict(frame=frames, batch_size=[16]))["seen"]


def test_version_1_transforms_go_on_from_their_second_draw():
    fresh, restored = transform(seed=1), transform(seed=None)
    restored.load_state_dict(torch.load(V1 / "augment.pt", weights_only=True))
    first, second = seen(fresh), seen(fresh)

    assert not torch.equal(first, second)
    assert torch.equal(seen(restored), second)
    assert torch.equal(seen(pickle.loads((V1 / "augment.pkl").read_bytes())), second)


def test_a_pickled_transform_names_no_class_but_its_own():
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(transform(seed=1)))]
    modules = {text for text in texts if str(text).startswith(("lazyclip", "torch", "numpy"))}
    assert modules == {"lazyclip"}


def test_a_newer_transform_asks_for_an_upgrade():
    augment = transform(seed=1)
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        augment.set_extra_state(augment.get_extra_state() | {"_format": 2})
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        augment.__setstate__(augment.__getstate__() | {"_format": 2})


def test_version_1_results():
    video, metadata = pickle.loads((V1 / "results.pkl").read_bytes())
    assert numbers(video.array.transpose(0, 3, 1, 2)) == video.indices == [0, 3]
    assert (video.timestamps, video.info) == ([0, 0.1], VideoInfo(None, 4, 16, 16))
    assert metadata == VideoMetadata(4, width=16, height=16, frames_indices=[0, 2])
