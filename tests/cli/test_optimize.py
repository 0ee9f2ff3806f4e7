"""These need only the core."""

import pytest

from lazyclip.cli import units
from tests.numbered import AWKWARD, EXPECTED, TESTS, awkward_numbers, play


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(units, "_SECONDS_TIMED", 0)


@pytest.mark.parametrize("name", ["odd_size.webm", "cut_edit_list.mp4"])
def test_a_copy_shows_the_same_frames(command, name):
    command("optimize", AWKWARD / name, "out")
    assert awkward_numbers(play(f"out/{name}")) == EXPECTED[name]["frames"]


def test_a_copy_of_a_dataset_verifies(command):
    command("optimize", TESTS / "data/lerobot/v30", "out", "--size", "48x64")
    assert "1 dataset(s): no problem" in command("verify", "out")
