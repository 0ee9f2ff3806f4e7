from functools import partial

import pytest
import torch
from torchrl.collectors import MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, SerialEnv, ToTensorImage, TransformedEnv, check_env_specs

from lazyclip import DecodeVideoTransform
from tests.environments import Playback
from tests.numbered import numbers


@pytest.mark.parametrize("out_key", ["frame", "pixels", ("camera", "top")])
@pytest.mark.parametrize("batched", [False, True])
def test_an_environment_yields_frames_that_match_its_specs(episodes, out_key, batched):
    base = SerialEnv(2, partial(Playback, episodes)) if batched else Playback(episodes)
    env = TransformedEnv(base, DecodeVideoTransform(in_keys=["frame"], out_keys=[out_key]))

    check_env_specs(env)
    rollout = env.rollout(15, break_when_any_done=False)

    assert env.observation_spec[out_key].shape == (*env.batch_size, 3, 48, 64)
    for data in (rollout, rollout["next"]):
        assert numbers(data[out_key]) == data["number"].tolist()


def test_specs_follow_the_options_and_feed_later_transforms(episodes):
    decode = DecodeVideoTransform(in_keys=["frame"], size=(24, 32), offsets=[-1, 0])
    scale = ToTensorImage(in_keys=["frame"], from_int=True, shape_tolerant=True)
    env = TransformedEnv(Playback(episodes), Compose(decode, scale))

    check_env_specs(env)

    assert env.observation_spec["frame"].shape == (2, 3, 24, 32)
    assert env.reset()["frame_is_pad"].tolist() == [True, False]


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.slow
def test_a_multiprocess_collector_emits_references(episodes, direct):
    transform = DecodeVideoTransform(in_keys=["frame", ("next", "frame")])
    buffer = ReplayBuffer(storage=LazyTensorStorage(200), transform=transform, shared=direct)
    collector = MultiSyncCollector(
        [partial(Playback, episodes)] * 2,
        frames_per_batch=50,
        total_frames=100,
        cat_results=0,
        replay_buffer=buffer if direct else None,
    )
    try:
        for batch in collector:
            if not direct:
                buffer.extend(batch)
    finally:
        collector.shutdown()

    stored = buffer[torch.arange(100)]
    assert set((stored["number"] // 100).tolist()) == {0, 1, 2}
    for data in (stored, stored["next"]):
        assert numbers(data["frame"]) == data["number"].tolist()
