"""These need only the core."""

import json
import shutil

import numpy as np
import pytest

from lazyclip.cli import verify_tables
from tests._importers import recorded
from tests.numbered import TESTS


@pytest.mark.parametrize(
    "array, value, column, status",
    [
        ("action", np.nan, "action", 1),
        ("observations/qpos", np.inf, "observation.state", 1),
        ("observations/qvel", np.nan, "observation.qvel", 0),
    ],
)
def test_numbers_that_would_spoil_training_are_found(
    tmp_path, command, array, value, column, status
):
    source = recorded.aloha(tmp_path / "aloha")
    recorded.hdf5(source / "episode_1.hdf5", {array: recorded.vectors([1, value, value], 14)})
    said = command("verify", recorded.converted(source).report.root, status=status)
    assert f"{column} is NaN or infinite in 2 row(s) of episode 1" in said


def test_statistics_that_would_spoil_training_are_found(tmp_path, command):
    root = shutil.copytree(TESTS / "data/lerobot/v30", tmp_path / "copy")
    stats = json.loads((root / "meta/stats.json").read_text())
    stats["action"]["std"][0] = float("nan")
    (root / "meta/stats.json").write_text(json.dumps(stats))
    assert "statistics of action are NaN" in command("verify", root, status=1)


@pytest.mark.parametrize("harm", ["missing", "cut short", "of other episodes"])
def test_the_tables_are_read_a_bounded_number_of_times(tmp_path, command, monkeypatch, harm):
    root = shutil.copytree(TESTS / "data/lerobot/v21", tmp_path / "copy")
    folder, reads = root / "data/chunk-000", []
    with (root / "meta/episodes.jsonl").open("a") as lines:
        for number in range(6, 400):
            lines.write(json.dumps({"episode_index": number, "length": 9}) + "\n")
            data = (folder / "episode_000000.parquet").read_bytes()
            if harm != "missing":
                (folder / f"episode_{number:06}.parquet").write_bytes(
                    data[:99] if "cut" in harm else data
                )
    selection = verify_tables.Selection
    monkeypatch.setattr(
        verify_tables, "Selection", lambda *a, **k: reads.append(1) or selection(*a, **k)
    )

    said = command("verify", root, status=1)
    assert len(reads) < 60
    assert ("20th bad episode" if "other" in harm else "episode_000399.parquet") in said
