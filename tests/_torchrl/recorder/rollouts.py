"""Batches of steps whose frames show their own number, and checks on what comes back."""

from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.data.postprocs import MultiStep
from torchrl.envs import EnvBase
from torchrl.envs.transforms import MultiStepTransform

from lazyclip import RecordVideoTransform
from tests.numbered import draw

SIZE = (24, 32)
NEXT = ("next", "pixels")
_DRAWN = {}


def frames(numbers):
    """uint8 `[*shape, 3, H, W]`."""
    numbers = torch.as_tensor(numbers)
    flat = [n % 4096 for n in numbers.flatten().tolist()]
    for number in set(flat) - _DRAWN.keys():
        _DRAWN[number] = draw(number, *SIZE).transpose(2, 0, 1).copy()
    return torch.from_numpy(np.stack([_DRAWN[n] for n in flat])).view(*numbers.shape, 3, *SIZE)


def rollout(lengths, first=0, *, ids=True):
    """Whole episodes. Their frames count up from `first`, last observations included."""
    lengths = torch.as_tensor(lengths)
    episode = torch.arange(len(lengths)).repeat_interleave(lengths)
    number = first + torch.arange(len(episode)) + episode
    start = first + (lengths.cumsum(0) - lengths)[episode] + episode
    last = start + lengths[episode]
    done = (number + 1 == last)[:, None]
    steps = TensorDict(
        {"pixels": frames(number), "number": number, "start": start, "last": last}, [len(number)]
    )
    steps["next"] = TensorDict({"pixels": frames(number + 1), "done": done}, [len(number)])
    if ids:
        steps["collector", "traj_ids"] = start
    return steps


def buffer(folder, capacity=1000, *, storage=None, kind=ReplayBuffer, prefetch=None, **options):
    """It records video that plays, unless it is given another codec."""
    recorder = RecordVideoTransform(folder, **{"in_keys": ["pixels"], "codec": "h264", **options})
    storage = LazyTensorStorage(capacity) if storage is None else storage
    return kind(storage=storage, transform=recorder, batch_size=16, prefetch=prefetch), recorder


def with_returns(batches, n, where, recorder=None):
    """A buffer of n-step rows, made by its "transform" or by the "collector", or "unlabelled"."""
    rb = ReplayBuffer(storage=LazyTensorStorage(1000, ndim=batches[0].ndim), transform=recorder)
    if where == "transform":
        rb.append_transform(MultiStepTransform(n, 0.9))
    for batch in batches:
        batch = batch.clone().set(("next", "reward"), torch.ones(*batch.shape, 1))
        batch = batch if where == "transform" else MultiStep(0.9, n)(batch)
        rb.extend(batch.exclude("steps_to_next_obs") if where == "unlabelled" else batch)
    return rb


def check(batch):
    assert batch.numel()
    assert torch.equal(batch["pixels"], frames(batch["number"]))
    assert torch.equal(batch[NEXT], frames(batch["number"] + 1))


def check_windows(batch, offsets):
    for key, shift in (("pixels",), 0), (NEXT, 1):
        asked = batch["number"][..., None] + shift + torch.tensor(offsets)
        inside = asked.clamp(batch["start"][..., None], batch["last"][..., None])
        assert torch.equal(batch[key], frames(inside))
        assert torch.equal(batch[(*key[:-1], "pixels_is_pad")], asked != inside)


def videos(folder):
    return sorted(Path(folder).glob("*.mkv"))


def disk(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.*"))


class Counting(EnvBase):
    """Episodes of seven steps, whose frames count up from `first`."""

    def __init__(self, first=0):
        super().__init__()
        self.number = first - 1
        count = Unbounded((), dtype=torch.int64)
        pixels = Unbounded((3, *SIZE), dtype=torch.uint8)
        self.observation_spec = Composite(
            pixels=pixels, number=count, start=count.clone(), last=count.clone()
        )
        self.action_spec, self.reward_spec = Categorical(2), Unbounded((1,))

    def _observe(self):
        self.number += 1
        values = {"number": self.number, "start": self.start, "last": self.start + 7}
        return TensorDict(pixels=frames(self.number), **values)

    def _reset(self, tensordict):
        self.start = self.number + 1
        return self._observe()

    def _step(self, tensordict):
        seen = self._observe()
        done = (seen["number"] == seen["last"])[None]
        return seen.update({"reward": torch.ones(1), "done": done, "terminated": done})

    def _set_seed(self, seed):
        pass
