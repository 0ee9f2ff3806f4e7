import importlib
import runpy

import numpy as np
import pytest
from numbered import TESTS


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


def test_the_study_trains_under_each_order_and_plots(study, tmp_path):
    plot = tmp_path / "study.png"
    results = study["main"](f"--short --seeds 2 --folder {tmp_path} --plot {plot}".split())

    assert list(results) == study["ORDERS"] and plot.read_bytes().startswith(b"\x89PNG")
    for first, second in results.values():
        assert [point[0] for point in first["curves"]["IQL"]] == [1, 2, 3, 4, 5]
        assert first["curves"]["IQL"][-1][2] != second["curves"]["IQL"][-1][2]
    # Student's t is 2.776 for five values.
    assert study["interval"](np.arange(5.0)) == pytest.approx((2, 2.776 * 0.5**0.5), abs=0.002)
