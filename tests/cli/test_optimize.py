"""These need only the core."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal as same

from lazyclip._io import journal
from lazyclip.cli import main, units
from tests._importers import recorded
from tests.numbered import AWKWARD, EXPECTED, TESTS, awkward_numbers, play, write_video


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


def test_labels_stay_exact_and_unblended(command, tmp_path):
    ids = np.random.default_rng(0).integers(12, size=(6, 32, 48), dtype=np.uint8)
    source = recorded.aloha(tmp_path / "aloha", [6])
    cameras = {"ids": ids, "gray_seg": ids, "gray": ids, "mask_cam": recorded.frames(range(6))}
    recorded.hdf5(
        source / "episode_0.hdf5", {f"observations/images/{k}": cameras[k] for k in cameras}
    )
    before = recorded.converted(source, labels=["ids"], colour=["mask_cam"])
    command("optimize", "converted", "same")
    command("optimize", "converted", "small", "--size", "16x24", "--labels", "cam_low")

    small, name = recorded.read_back("small").rows, "observation.images.{}".format
    for camera in cameras:
        same(recorded.read_back("same").rows[name(camera)], before.rows[name(camera)])
    for camera in ("ids", "gray_seg", "cam_low"):
        same(small[name(camera)], before.rows[name(camera)][:, 1::2, 1::2])
    same(small[name("mask_cam")], small[name("cam_high")])
    assert "no camera or file" in command("optimize", "converted", "x", "--labels", "id", status=1)


def test_a_lossy_video_of_labels_loses_no_more(command):
    os.makedirs("in/masks")
    path = write_video(Path("in/masks/0.mp4"), range(9))
    command("optimize", "in", "out")
    assert torch.equal(play("out/masks/0.mp4"), play(path))


def test_a_video_that_is_cut_short_is_not_made_to_look_whole(command):
    name = next(name for name, e in EXPECTED.items() if e != "error" and "truncated" in e)
    assert "is cut short" in command("optimize", AWKWARD / name, "out", status=1)
    assert not Path("out", name).exists()


def test_an_edit_in_the_middle_of_a_copied_file_is_noticed(command, episodes):
    os.mkdir("in")
    shutil.copy(episodes[0], "in")
    Path("in/rows.bin").write_bytes(bytes(1 << 20))
    command("optimize", "in", "out")
    Path("in/rows.bin").write_bytes(bytes(1 << 19) + b"\1" + bytes((1 << 19) - 1))
    assert "rows.bin exists" in command("optimize", "in", "out", status=1)


def test_a_second_job_waits_for_the_first(command, episodes):
    with ThreadPoolExecutor(1) as pool:
        with journal.opened(Path("out").absolute()):
            second = pool.submit(main, ["optimize", str(episodes[0]), "out"])
            assert not wait([second], 0.5).done and not Path("out/0.mp4").exists()
        assert second.result() == 0
    assert "(1 already there)" in command("optimize", episodes[0], "out")
