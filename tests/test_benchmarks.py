"""The benchmarks import one another and private names, so a change elsewhere can break them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.numbered import needs_torchcodec

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
NEED_LEROBOT = {"lerobot_speed", "pooled_streaming"}


@needs_torchcodec
@pytest.mark.slow
def test_every_benchmark_imports():
    pytest.importorskip("matplotlib")
    names = sorted({path.stem for path in BENCHMARKS.glob("*.py")} - NEED_LEROBOT)
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
