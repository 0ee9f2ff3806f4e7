"""The DQN example, and the benchmark in a short form."""

import importlib
import os
import subprocess
import sys

import pytest
from numbered import TESTS
from recording.rollouts import videos

pytest.importorskip("ale_py")
pytest.importorskip("gymnasium")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    return importlib.import_module("dqn_pixels")


def test_dqn_has_the_same_losses_as_with_raw_pixels(tmp_path, example):
    # Episodes end inside batches, and the ring wraps.
    options = {"game": "Breakout", "steps": 160, "episode_steps": 25, "updates": 2}
    raw, recorded = example.make_buffer(100, None), example.make_buffer(100, tmp_path)
    expected = list(example.train(raw, raw=True, **options))

    assert list(example.train(recorded, raw=False, **options)) == expected
    assert len(set(expected)) == 10 and raw[:]["next", "done"].sum() == 4
    for key in "pixels", ("next", "pixels"):
        assert recorded[:][key].equal(raw[:][key])
    assert raw.storage[:].bytes() > 100 * recorded.storage[:].bytes()


def test_the_dqn_command_keeps_its_videos_if_asked(tmp_path, example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dqn", "--steps", "32", "--videos", str(tmp_path)])
    example.main()

    assert "32 steps" in capsys.readouterr().out and len(videos(tmp_path)) == 1


def test_the_benchmark_runs(tmp_path):
    pytest.importorskip("zstandard")
    command = [sys.executable, TESTS.parent / "examples" / "benchmarks" / "recording.py"]
    options = ["pong-gray", "camera", "--steps", "12", "--batches", "1", "--folder", tmp_path]
    path = {"PYTHONPATH": str(TESTS.parent)}
    done = subprocess.run(
        [*command, *options], env=os.environ | path, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| exact |") == 5 and done.stdout.count(" dB |") == 1
