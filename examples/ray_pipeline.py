"""Collectors on Ray record video, a RayReplayBuffer holds references, and actors decode them.

    python examples/ray_pipeline.py

It starts a Ray cluster on this machine. On a real one, call ray.init(address="auto") and give
`run` a folder that every node mounts. Each frame shows its own number, which the learner checks.
"""

from __future__ import annotations

import os
import pickle
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

# Read when Ray is imported. The first keeps the cluster on loopback, on any system.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, LazyTensorStorage, RayReplayBuffer, Unbounded
from torchrl.envs import EnvBase

from lazyclip import RecordVideoTransform
from lazyclip.distributed import RayDecoderPool

COLLECTORS, STEPS_EACH, STEPS_PER_SEND, EPISODE_STEPS = 2, 256, 64, 50
SIZE, BITS = 96, 12


class Counter(EnvBase):
    """Shows a number that goes up by one with each frame, as twelve black or white bars."""

    def __init__(self, first: int):
        super().__init__()
        self.number, self.steps = first - 1, 0
        self.action_spec = Bounded(-1, 1, (1,))
        self.observation_spec = Composite(
            pixels=Bounded(0, 255, (3, SIZE, SIZE), dtype=torch.uint8),
            number=Unbounded((), dtype=torch.int64),
        )

    def _observe(self) -> TensorDict:
        self.number += 1
        bars = (self.number >> torch.arange(BITS) & 1).byte() * 255
        pixels = bars.repeat_interleave(SIZE // BITS).expand(3, SIZE, SIZE).clone()
        return TensorDict(pixels=pixels, number=torch.tensor(self.number))

    def _reset(self, tensordict):
        self.steps = 0
        return self._observe()

    def _step(self, tensordict):
        self.steps += 1
        done = torch.tensor([self.steps == EPISODE_STEPS])
        return self._observe().update({"reward": torch.zeros(1), "done": done})

    def _set_seed(self, seed):
        pass


def check(batch: TensorDict) -> None:
    for step in (batch, batch["next"]):
        bars = step["pixels"][:, 0, 0, :: SIZE // BITS] > 127
        assert torch.equal((bars << torch.arange(BITS)).sum(-1), step["number"])


@ray.remote
def collect(first: int, recorder: RecordVideoTransform, buffer) -> tuple[int, int]:
    """Returns the bytes sent, and the bytes that raw pixels would have taken."""
    collector = Collector(Counter(first), frames_per_batch=STEPS_PER_SEND, total_frames=STEPS_EACH)
    sent = raw = 0
    for steps in collector:
        references = recorder.inv(steps)
        buffer.extend(references)
        sent += len(pickle.dumps(references))
        raw += len(pickle.dumps(steps))
    recorder.close()
    collector.shutdown()
    return sent, raw


def run(folder: Path) -> None:
    recorder = RecordVideoTransform(folder, in_keys=["pixels"])
    total = COLLECTORS * STEPS_EACH
    buffer = RayReplayBuffer(
        storage=partial(LazyTensorStorage, total), batch_size=32, remote_config={"num_cpus": 0}
    )
    jobs = [collect.remote(1000 * k, recorder, buffer.client()) for k in range(COLLECTORS)]
    sent, raw = map(sum, zip(*ray.get(jobs), strict=True))
    on_disk = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Collected {len(buffer)} steps. Bytes per step:")
    print(f"  sent as references: {sent / total:,.0f}")
    print(f"  sent as raw pixels: {raw / total:,.0f}")
    print(f"  written as video:   {on_disk / total:,.0f}")

    for _ in range(4):
        check(recorder(buffer.sample()))
    print("Decoded in the learner: every frame shows its number.")

    with RayDecoderPool(recorder, num_actors=2) as pool:
        for step, batch in enumerate(pool.map(buffer.sample() for _ in range(16))):
            check(batch)
            if step == 4:
                ray.kill(pool.actors[0], no_restart=False)
    print(
        f"Decoded {step + 1} batches in actors, one of them killed: every frame shows its number."
    )
    buffer.close()


@contextmanager
def local_cluster() -> Iterator[None]:
    """A cluster that talks to nothing outside this machine."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata servers where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with mock.patch.dict(os.environ, HOME=home, PYTHONUSERBASE=site.getuserbase()):
            ray.init(
                address="local",
                num_cpus=2,
                resources={"TPU": 0},
                include_dashboard=False,
                object_store_memory=200 << 20,
            )
        try:
            yield
        finally:
            ray.shutdown()


if __name__ == "__main__":
    with local_cluster(), tempfile.TemporaryDirectory() as videos:
        run(Path(videos))
