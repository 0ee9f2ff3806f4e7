import importlib
import runpy

import numpy as np
import pytest
import torch

from tests.numbered import TESTS


@pytest.fixture
def study(monkeypatch):
    for package in ("gymnasium", "pygame", "matplotlib"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    study = runpy.run_path(str(TESTS.parent / "examples" / "pool_study.py"))
    monkeypatch.setitem(study["main"].__globals__, "ANGLES", 16)
    return study


def test_the_studys_pendulums_move_as_gymnasiums_do(study):
    def policy(pixels):
        return (50 * study["view"](pixels)[:, ::3].sum(1)).sin()

    pictures = study["draw_angles"]()
    worlds = [study["QuickPendulum"](pictures) for _ in range(4)]
    expected = importlib.import_module("offline_rl").evaluate(policy, worlds, 40)
    assert study["evaluate"](policy, pictures, 4, 40) == pytest.approx(expected, rel=1e-5)


def test_the_studys_iql_learns_as_the_examples_does(study, tmp_path):
    _, buffer = study["prepare"](tmp_path, 2)
    torch.manual_seed(0)
    traced = study["TracedIQL"](3)
    torch.manual_seed(0)
    plain = study["IQL"](3)
    for batch in [buffer.sample() for _ in range(3)]:
        traced.update(*study["columns"](batch))
        plain.update(batch)
    torch.testing.assert_close(*(list(each.loss.parameters()) for each in (traced, plain)))


def test_the_study_trains_under_each_order_and_goes_on_from_its_results(study, tmp_path):
    study["LEARNERS"]["IQL"] = study["Cloning"]  # Each run of IQL would take a second to trace.
    plot = tmp_path / "study.png"
    options = f"--short --seeds 2 3 --folder {tmp_path} --plot {plot}".split()
    runs = study["main"](options)

    assert len(runs) == 5 * (2 + 3 + 2) and plot.read_bytes().startswith(b"\x89PNG")
    for order in study["ORDERS"]:
        first, second = (runs[seed, "Behaviour cloning", order]["curve"] for seed in (0, 1))
        assert [point[0] for point in first] == [1, 2, 3, 4, 5] and first[-1][2] != second[-1][2]
    assert study["main"]([*options, "--stop-after", "0"]) == runs
    # Student's t is 2.776 for five values.
    assert study["interval"](np.arange(5.0)) == pytest.approx((2, 2.776 * 0.5**0.5), abs=0.002)
