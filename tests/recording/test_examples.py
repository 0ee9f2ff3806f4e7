"""The DQN example, and the benchmark in a short form."""

import importlib
import runpy
import sys

import pytest
import torch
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


def test_the_benchmark_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("zstandard")
    folder = TESTS.parent / "examples" / "benchmarks"
    options = f"pong-gray camera --steps 12 --batches 1 --threads {torch.get_num_threads()}"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "argv", ["recording", *options.split(), "--folder", str(tmp_path)])
    runpy.run_path(str(folder / "recording.py"), run_name="__main__")

    table = capsys.readouterr().out
    assert table.count("| exact |") == 5 and table.count(" dB |") == 1
