"""Training with `lazyclip.sb3` ends with exactly the weights that SB3's own buffers give."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

import gymnasium
import stable_baselines3
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from lazyclip import FrameArray, UsageError, sb3
from tests._frames.scenes import SIDE, frame

PICTURE = spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)


class Walk(gymnasium.Env):
    """A number that the actions move, seen as a picture. Episodes end, or run out of time."""

    def __init__(self, keys=(), continuous=False):
        self.keys = keys
        inner = {"speed": spaces.Box(0, 99, (2,)), "mode": spaces.Discrete(3)}
        by_key = {key: inner.get(key, PICTURE) for key in keys}
        self.observation_space = spaces.Dict(by_key) if keys else PICTURE
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)

    def _observe(self):
        picture, goal = (frame(number).transpose(1, 2, 0) for number in (self.number, self.goal))
        others = {"speed": np.full(2, self.steps, "f4"), "mode": self.steps % 3}
        others["desired_goal"] = goal
        return {key: others.get(key, picture) for key in self.keys} or picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.steps = int(self.np_random.integers(500)), 0
        self.goal = self.number + 5
        return self._observe(), {}

    def step(self, action):
        self.number, self.steps = self.number + 1 + int(np.sum(action) > 0), self.steps + 1
        return self._observe(), self.number % 3, self.number % 17 == 0, self.steps == 9, {}

    def compute_reward(self, achieved, desired, infos):
        return (achieved == desired).all(axis=(1, 2, 3)).astype(np.float32)


class Flat(BaseFeaturesExtractor):
    """Every pixel has a weight, so any wrong one would show."""

    def __init__(self, space):
        super().__init__(space, spaces.flatdim(space))

    def forward(self, seen):
        parts = seen.values() if isinstance(seen, dict) else [seen]
        return torch.cat([part.flatten(1) for part in parts], 1)


def walks(count=1, stacked=4, **options):
    env = DummyVecEnv([lambda: Walk(**options)] * count)
    return VecFrameStack(env, stacked) if stacked else env


def learner(algorithm, env, kind, **options):
    is_dict = isinstance(env.observation_space, spaces.Dict)
    return algorithm(
        "MultiInputPolicy" if is_dict else "MlpPolicy",
        env,
        replay_buffer_class=kind,
        policy_kwargs={"features_extractor_class": Flat, "net_arch": [4]},
        **{"buffer_size": 48, "learning_starts": 24, "batch_size": 8, "train_freq": 4} | options,
        seed=0,
        device="cpu",
    )


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


GOALS = ("observation", "achieved_goal", "desired_goal")
ONE_ARRAY = {
    "optimize_memory_usage": True,
    "replay_buffer_kwargs": {"handle_timeout_termination": False},
}
N_STEPS = {"replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.9}}
# The algorithm, the environment, SB3's buffer and further options.
CASES = {
    "DQN": (DQN, walks, buffers.ReplayBuffer, {}),
    "SAC": (SAC, lambda: walks(2, continuous=True), buffers.ReplayBuffer, {}),
    "three environments": (DQN, lambda: walks(3), buffers.ReplayBuffer, {}),
    "one array": (DQN, walks, buffers.ReplayBuffer, ONE_ARRAY),
    "VecNormalize": (DQN, lambda: VecNormalize(walks(2)), buffers.ReplayBuffer, {}),
    "n-step": (DQN, lambda: walks(2), buffers.NStepReplayBuffer, N_STEPS),
    "n_steps of the algorithm": (DQN, walks, None, {"n_steps": 4, "gamma": 0.8}),
    "Dict": (DQN, lambda: walks(2, 0, keys=("top", "speed", "mode")), buffers.DictReplayBuffer, {}),
    "HER": (DQN, lambda: walks(2, 0, keys=GOALS), stable_baselines3.HerReplayBuffer, {}),
}


@pytest.mark.filterwarnings("ignore:The last trajectory", "ignore:`n_steps=")
@pytest.mark.parametrize("case", CASES)
def test_training_saving_and_taking_over_give_the_weights_of_sb3(case, tmp_path):
    algorithm, make_env, theirs, options = CASES[case]
    ours, found = sb3.HerReplayBuffer if case == "HER" else sb3.ReplayBuffer, []
    for kind, taken_over in (theirs, False), (ours, False), (theirs, True):
        model = learner(algorithm, make_env(), kind, **options)
        untrained = weights(model)
        model.learn(36).save_replay_buffer(tmp_path / "buffer.pkl")
        model.load_replay_buffer(tmp_path / "buffer.pkl")
        if taken_over:
            model.replay_buffer = sb3.take_over(model.replay_buffer)
        found.append(weights(model.learn(48, reset_num_timesteps=False)))

        seen = model.replay_buffer.observations
        arrays = seen.values() if isinstance(seen, dict) else [seen]
        compressed = [isinstance(array, FrameArray) for array in arrays]
        assert compressed == [(kind is ours or taken_over) and one.ndim > 3 for one in arrays]
        assert isinstance(model.replay_buffer, theirs or buffers.NStepReplayBuffer)
        assert model.replay_buffer.full

    assert found[0].equal(found[1]) and found[0].equal(found[2]) and not found[0].equal(untrained)


@pytest.mark.filterwarnings("ignore:`n_steps=")
@pytest.mark.parametrize(("n_steps", "kind"), [(1, sb3.ReplayBuffer), (5, sb3.NStepReplayBuffer)])
def test_a_saved_model_gets_the_same_kind_of_buffer_again(tmp_path, n_steps, kind):
    learner(DQN, walks(), sb3.ReplayBuffer, n_steps=n_steps).save(tmp_path / "model")
    buffer = DQN.load(tmp_path / "model", walks()).replay_buffer
    assert type(buffer) is kind and getattr(buffer, "n_steps", 1) == n_steps


@pytest.mark.filterwarnings("ignore:`n_steps=")
def test_n_step_returns_of_a_dict_space_are_refused():
    with pytest.raises(UsageError, match="Drop n_steps"):
        learner(DQN, walks(1, 0, keys=["top"]), sb3.ReplayBuffer, n_steps=3)


def test_a_million_atari_steps_are_allocated_at_once_and_pickle_small():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = sb3.ReplayBuffer(1_000_000, space, spaces.Discrete(4), "cpu")

    assert (buffer.obs_shape, buffer.observation_space) == (space.shape, space)
    assert buffer.observations.nbytes + buffer.next_observations.nbytes < 40e6
    assert len(pickle.dumps(buffer.observations)) < 1e5


def test_small_observations_stay_in_plain_arrays():
    buffer = sb3.ReplayBuffer(9, spaces.Box(0, 1, (17,)), spaces.Discrete(4), "cpu")
    buffer.add(np.ones(17), np.zeros(17), np.ones(1), np.ones(1), np.zeros(1), [{}])

    assert type(buffer.observations) is np.ndarray and buffer.sample(2).observations.sum() == 34


def test_a_buffer_of_an_unknown_class_is_not_taken_over():
    own = type("Own", (buffers.ReplayBuffer,), {})
    with pytest.raises(UsageError, match="got Own"):
        sb3.take_over(own(9, PICTURE, spaces.Discrete(4)))


def test_the_cleanrl_style_example_learns_the_same_with_either_array():
    pytest.importorskip("ale_py")
    main = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "cleanrl_dqn.py"))["main"]
    short = ["--steps", "120", "--learning-starts", "108", "--buffer-size", "100"]
    (losses, size), (raw_losses, raw_size) = main(short), main([*short, "--raw"])

    assert len(losses) == 3 and losses == raw_losses and size < raw_size / 80


@pytest.mark.filterwarnings("ignore:`n_steps=")
def test_no_class_ignores_the_algorithms_n_steps():
    class Mine(sb3.ReplayBuffer):
        pass

    class MineWithReturns(sb3.NStepReplayBuffer):
        pass

    for kind in sb3.NStepReplayBuffer, MineWithReturns:
        buffer = learner(DQN, walks(), kind, n_steps=5, gamma=0.9).replay_buffer
        assert (type(buffer), buffer.n_steps, buffer.gamma) == (kind, 5, 0.9)
    with pytest.raises(UsageError, match="Derive it from NStepReplayBuffer"):
        learner(DQN, walks(), Mine, n_steps=5)
    with pytest.raises(UsageError, match="derive Mine from DictReplayBuffer"):
        learner(DQN, walks(1, 0, keys=["top"]), Mine)
