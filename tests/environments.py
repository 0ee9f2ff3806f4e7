"""An environment that emits references, importable by worker processes."""

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from lazyclip import VideoClipRef


class Playback(EnvBase):
    """Plays the files of the `episodes` fixture in turn, ten steps of each."""

    def __init__(self, paths):
        super().__init__()
        self.paths, self.episode = paths, -1
        example = VideoClipRef(paths[0], 0)
        fields = {k: Unbounded(v.shape, dtype=v.dtype) for k, v in example.items()}
        self.observation_spec = Composite(
            frame=Composite(fields, data_cls=VideoClipRef), number=Unbounded((), dtype=torch.int64)
        )
        self.reward_spec = Unbounded((1,))
        self.action_spec = Categorical(2)

    def _observe(self):
        file = self.episode % len(self.paths)
        ref = VideoClipRef(self.paths[file], self.position)
        return TensorDict(frame=ref, number=torch.tensor(100 * file + self.position))

    def _reset(self, tensordict):
        self.episode, self.position = self.episode + 1, 0
        return self._observe()

    def _step(self, tensordict):
        self.position += 1
        done = torch.tensor([self.position == 10])
        return self._observe().update({"reward": torch.ones(1), "done": done, "terminated": done})

    def _set_seed(self, seed):
        pass
