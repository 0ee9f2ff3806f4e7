import runpy

import numpy as np
import pytest

from lazyclip import load_lerobot
from tests.numbered import TESTS

EXAMPLES = TESTS.parent / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / name))


@pytest.mark.slow
def test_offline_rl_records_trains_evaluates_and_plots(tmp_path):
    for package in ("gymnasium", "pygame", "matplotlib"):
        pytest.importorskip(package)
    plot = tmp_path / "returns.png"
    returns = example("offline_rl.py")["main"](["--short", "--plot", str(plot)])

    # Each of 20 steps costs between 0 and 16.3.
    assert all(-326 < value < 0 for value in returns)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_sequence_training_learns():
    errors = example("sequence_training.py")["main"](["--short"])
    assert np.mean(errors[-5:]) < np.mean(errors[:5]) / 2


def test_own_recordings_get_the_nearest_frames():
    gaps = example("own_recordings.py")["main"]()
    # Half a frame, and the 10 ms to which the lamp rounds.
    assert gaps["front"] <= 1 / 60 + 0.011 and gaps["wrist"] <= 1 / 24 + 0.011


def test_the_benchmarks_write_a_dataset_that_opens(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent / "benchmarks")
    root = example("../benchmarks/lerobot_scale.py")["make_dataset"](tmp_path, 2, 600, (64, 64))
    frames = load_lerobot(root)["observation", "image", "wrist"].frame_index
    assert frames.tolist() == [*range(600)] * 2
