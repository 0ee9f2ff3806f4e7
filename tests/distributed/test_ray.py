"""A real local Ray cluster. Starting one is slow, so one test judges all that it did."""

import json
import re
import sys
from pathlib import Path

import pytest

import lazyclip
from lazyclip.distributed import RayDecoderPool, index_on_ray
from tests.distributed.namespace import run_isolated


@pytest.mark.slow
def test_recording_decoding_and_indexing_on_a_cluster(tmp_path, episodes):
    pytest.importorskip("ray")
    session = Path(__file__).with_name("ray_session.py")
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    printed = run_isolated(session, tmp_path, *episodes, **quiet)
    results = json.loads((tmp_path / "results.json").read_text())
    print(printed)

    # The example checks its frames, and sends a small part of what pixels would take.
    assert "Collected 512 steps" in printed
    assert "Decoded 16 batches in actors" in printed
    sent, raw = (int(n.replace(",", "")) for n in re.findall(r"sent as .*: ([\d,]+)", printed))
    assert sent < 600 and raw > 2 * 3 * 96 * 96

    # Batches come in order, with bounded prefetch, across a move and a killed actor.
    assert results["numbers"] == [100 * k + i for k in range(3) for i in range(40)]
    assert max(results["ahead"]) == 3
    assert len(set(results["pids"])) == 2
    assert "absent.mp4 does not exist" in results["decode_error"]
    assert "is closed" in results["closed_error"]

    assert results["lengths"] == [40, 40, 40]
    assert results["cached"] == [True, True, True]
    assert "absent.mp4 does not exist" in results["index_error"]


def test_no_cluster_is_started_unasked(episodes):
    pytest.importorskip("ray")
    with pytest.raises(lazyclip.UsageError, match=r"ray\.init"):
        index_on_ray(episodes)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(lazyclip.BackendError, match=r"\[ray\]"):
        RayDecoderPool(print)


@pytest.mark.parametrize("options", [{"num_actors": 0}, {"prefetch": 0}, {"prefetch": 1.5}])
def test_bad_options_are_refused(options):
    with pytest.raises(lazyclip.UsageError, match=next(iter(options))):
        RayDecoderPool(print, **options)
