"""TorchRL's usual set-ups take the recorder as one line, and train as they do on raw pixels."""

import ctypes.util
import gc
import importlib.util
import os
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torchrl import envs
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers.algorithms import DQNTrainer

from lazyclip import LazyClipWarning, RecordVideoTransform
from lazyclip._reference.rows import References
from lazyclip._sources.track import track_at
from tests._torchrl.recorder.rollouts import NEXT, Counting, check, disk, videos
from tests.numbered import TESTS

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|experimental)")


@pytest.fixture
def dqn(monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    return importlib.import_module("dqn_pixels")


def same_pixels(recorded, raw):
    for key in "pixels", NEXT:
        assert recorded[:][key].dtype == raw[:][key].dtype and recorded[:][key].equal(raw[:][key])


@pytest.mark.parametrize("normalize", [False, True])
def test_atari_dqn_with_priorities_and_prefetch(tmp_path, dqn, normalize):
    def losses(buffer):  # Episodes end inside batches, and the ring wraps.
        return list(dqn.train(buffer, dqn.make_env("Pong", 40, normalize), steps=96, updates=1))

    raw, recorded = dqn.make_buffer(80, None), dqn.make_buffer(80, tmp_path)
    recorded.transform[0].prune_with(recorded)
    expected = losses(raw)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert losses(recorded) == expected and len(set(expected)) == 3

    same_pixels(recorded, raw)
    advice = [str(w.message) for w in caught if w.category is LazyClipWarning]
    assert ["move VecNorm" in text for text in advice] == [True] * normalize
    assert normalize or disk(tmp_path) < 96 * 1000


def test_the_dqn_command_keeps_its_videos_if_asked(tmp_path, dqn, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dqn", "--steps", "32", "--videos", str(tmp_path)])
    monkeypatch.setattr(dqn, "train", partial(dqn.train, updates=1))
    dqn.main()

    assert "32 steps" in capsys.readouterr().out and len(videos(tmp_path)) == 1


def sac_on_mujoco(folder):
    import sac_pixels as sac

    def losses(buffer):
        gc.collect()  # An old renderer that is freed later would blank this one's frames.
        return list(sac.train(buffer, sac.make_env("Reacher-v5", 15), steps=32, updates=2))

    raw, recorded = sac.make_buffer(40, None, 8), sac.make_buffer(40, folder, 8)
    expected = losses(raw)
    assert losses(recorded) == expected and len(set(expected)) == 4
    same_pixels(recorded, raw)
    assert raw[:]["pixels"].shape == (29, 9, 84, 84) and len(raw[:]["pixels"].unique(dim=0)) > 20
    assert raw[:]["steps_to_next_obs"].unique().tolist() == [1, 2, 3]
    assert recorded.storage[:]["pixels"].frame_index.max() == 28 + 2 + 3  # None is there twice.


@pytest.mark.slow
def test_sac_on_mujoco_stacks_with_3_step_returns(tmp_path):
    if importlib.util.find_spec("mujoco") is None or not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs mujoco and libosmesa6")
    # In a process of its own: OSMesa's LLVM and that of torch.compile can't share one.
    code = "import sys, tests._torchrl.recorder.test_examples as t; t.sac_on_mujoco(sys.argv[1])"
    paths = os.pathsep.join(map(str, [TESTS.parent, TESTS.parent / "examples"]))
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path],
        env=os.environ | {"PYTHONPATH": paths, "MUJOCO_GL": "osmesa"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def stacked(first=0):
    floats = envs.ToTensorImage(shape_tolerant=True)
    return envs.TransformedEnv(Counting(first), envs.Compose(floats, envs.CatFrames(2, dim=-3)))


def q_learning(env):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(-3), nn.Linear(6 * 24 * 32, 2))
    actor = QValueActor(network, in_keys=["pixels"], spec=env.action_spec_unbatched)
    objective = DQNLoss(actor, action_space="categorical")
    return actor, objective, torch.optim.Adam(objective.parameters())


def test_a_trainer_through_a_checkpoint_and_a_resume(tmp_path):
    def run(name, frames, resume):
        rb = TensorDictReplayBuffer(storage=LazyTensorStorage(99), batch_size=8)
        if name == "recorded":
            rb.insert_transform(
                0, RecordVideoTransform(tmp_path, in_keys=["pixels"], codec="delta")
            )
        env, losses = stacked(100 * resume), []
        actor, objective, optimizer = q_learning(env)
        trainer = DQNTrainer(
            collector=Collector(env, actor, frames_per_batch=10, total_frames=-1),
            total_frames=frames,
            frame_skip=1,
            optim_steps_per_batch=2,
            loss_module=objective,
            optimizer=optimizer,
            replay_buffer=rb,
            target_net_updater=SoftUpdate(objective, eps=0.9),
            checkpoint=Checkpoint(replay_buffer=rb),
            save_trainer_file=tmp_path / name,
            save_trainer_interval=1,
            progress_bar=False,
            enable_logging=False,
        )
        objective.register_forward_hook(lambda _, __, out: losses.append(out["loss"].item()))
        if resume:
            trainer.load_from_file(tmp_path / name)
            assert len(rb) == 20
        trainer.train()
        return losses, rb

    for frames, resume in (20, False), (40, True):
        (expected, raw), (losses, recorded) = (run(n, frames, resume) for n in ("raw", "recorded"))
        assert losses == expected and len(set(losses)) == 4 and len(recorded) == frames
        same_pixels(recorded, raw)
    rows = recorded[:20]
    check(rows.update({key: (rows[key][:, 3:] * 255).round().byte() for key in ("pixels", NEXT)}))


def test_sequences_from_parallel_environments(tmp_path):
    env = envs.ParallelEnv(2, [stacked, partial(stacked, 2000)], mp_start_method="fork")
    collector = Collector(env, frames_per_batch=20, total_frames=80)
    batches, runs = [batch.clone() for batch in collector], []
    collector.shutdown()
    for record in False, True:
        rb = TensorDictReplayBuffer(
            storage=LazyTensorStorage(60, ndim=2),
            sampler=SliceSampler(slice_len=4, traj_key=("collector", "traj_ids")),
            batch_size=16,
        )
        if record:
            rb.insert_transform(
                0, RecordVideoTransform(tmp_path, in_keys=["pixels"], codec="delta")
            )
        (_, objective, optimizer), losses = q_learning(stacked()), []
        for batch in batches:
            rb.extend(batch)
            loss = objective(rb.sample().reshape(4, 4))["loss"]
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        runs.append((losses, rb))

    assert runs[0][0] == runs[1][0] and len(set(runs[0][0])) == 4
    same_pixels(runs[1][1], runs[0][1])
    assert len(videos(tmp_path)) == 1
    addresses = References.of(runs[1][1].storage[:]["pixels"]).addresses
    assert {track_at(address).lane for address in addresses} == {0, 1}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("recording", "pong --steps 256", "| pong | "),
        ("recording", "pong --steps 64 --environments 4 --rows 64", "| pong | 4 | "),
        ("frame_array", "pong --steps 256 --no-rivals", "| pong | lazyclip | "),
        ("online", "memory --steps 1280", "1,280 steps"),
    ],
)
@pytest.mark.slow
def test_the_benchmarks_run(tmp_path, name, options, expected):
    for package in "ale_py", "psutil", "stable_baselines3":
        pytest.importorskip(package)
    command = [sys.executable, TESTS.parent / "benchmarks" / f"{name}.py", *options.split()]
    command += ["--folder", tmp_path] * (name != "online")
    done = subprocess.run(command, capture_output=True, text=True)

    assert expected in done.stdout, done.stderr
