"""A LeRobot root, the one-call loader and the commands, given URLs."""

import json
import shutil

import pytest
import torch
from PIL import Image

import lazyclip
from lazyclip import VideoClipRef
from lazyclip._decode import driver
from lazyclip._io.locate import list_files
from lazyclip._sources import catalog
from lazyclip.cli import units
from tests._io.mock_stores import SECRET, as_scheme
from tests.numbered import AWKWARD, TESTS, numbers

DATASETS = TESTS / "data" / "lerobot"
CAMERA = ("observation", "image", "wrist")


@pytest.fixture(autouse=True)
def served(server, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.setattr(units, "_SECONDS_TIMED", 0.01)
    for version in ("v21", "v30"):
        shutil.copytree(DATASETS / version, server.folder / version)


def assert_same(root, version):
    remote, local = (lazyclip.load_lerobot(place) for place in (root, DATASETS / version))
    assert torch.equal(remote["action"], local["action"])
    assert torch.equal(remote[CAMERA][::11].decode(), local[CAMERA][::11].decode())


@pytest.mark.parametrize(
    ("scheme", "version"), [("http", "v21"), ("http", "v30"), ("hf", "v30"), ("gs", "v21")]
)
def test_a_root_gives_what_the_local_one_does(scheme, version, server, configure, monkeypatch):
    assert_same(f"{as_scheme(scheme, server, configure, monkeypatch)}/{version}/", version)


@pytest.mark.parametrize("query", [f"?sv=1&sig={SECRET}", f"?token={SECRET}"])
def test_the_signature_of_a_root_applies_to_its_files(server, query):
    server.before = lambda handler: None if handler.path.endswith(query) else (403,)
    assert_same(server.url("v30") + query, "v30")


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_store_that_allows_only_reads(scheme, server, configure, monkeypatch):
    """It refuses a listing, and won't tell a missing name from a forbidden one."""
    root = as_scheme(scheme, server, configure, monkeypatch)
    server.missing = 403
    assert list_files(f"{root}/v30") == []
    assert_same(f"{root}/v30", "v30")


def test_a_buffer_makes_a_request_per_slice_and_camera(server):
    buffer = lazyclip.LeRobotReplayBuffer(server.url("v30"), batch_size=8, slice_len=8)
    local = lazyclip.load_lerobot(DATASETS / "v30")[CAMERA]
    for _ in range(3):
        server.take()
        batch = buffer.sample()
        assert server.take()[0] == 2
        assert torch.equal(batch[CAMERA], local[batch["index"].ravel()].decode())


def test_any_other_fsspec_scheme(episodes):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe_file("/lazyclip/a.mp4", episodes[1].read_bytes())
    try:
        assert list_files("memory://lazyclip") == ["memory://lazyclip/a.mp4"]
        assert numbers(VideoClipRef.from_file("memory://lazyclip/a.mp4")[9].decode()) == 109
    finally:
        memory.rm("/lazyclip", recursive=True)


def test_load_video(server, episodes):
    remote, local = (
        lazyclip.load_video(at, num_frames=4) for at in (server.url("1.mp4"), episodes[1])
    )
    assert torch.equal(torch.as_tensor(remote[0]), torch.as_tensor(local[0]))


@pytest.mark.parametrize("name", ["h264_intra_refresh.mp4", "concat_mixed.mp4"])
def test_playback_of_a_stream_that_its_tables_misdescribe(server, name):
    shutil.copy(AWKWARD / name, server.folder)
    remote, local = (
        [torch.tensor(planes) for planes in driver.play(video, 35, 50, interleaved=True)]
        for _, video in map(catalog.describe, (server.url(name), AWKWARD / name))
    )
    assert torch.equal(torch.stack(remote), torch.stack(local))


def test_commands_on_videos(server, command, tmp_path):
    url = server.url("1.mp4") + f"?X-Amz-Signature={SECRET}"
    printed = command("inspect", "--json", url)
    assert json.loads(printed)[0]["frames"] == 40
    printed += command("preview", url, "-o", tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").width > 500
    printed += command("optimize", url, tmp_path / "fast")
    assert numbers(VideoClipRef.from_file(tmp_path / "fast" / "1.mp4")[33].decode()) == 133
    assert "40 frames: no problem" in command("verify", url)
    assert SECRET not in printed


def test_verify_finds_the_damage_that_it_finds_on_disk(server, command):
    path = shutil.copy(AWKWARD / "zeroed_frames.mp4", server.folder / "bad.mp4")
    remote, local = (command("verify", at, status=1) for at in (server.url("bad.mp4"), path))
    assert "damaged" in local and remote == local.replace(str(path), server.url("bad.mp4"))


def test_commands_on_a_root_that_cannot_be_listed(server, command, tmp_path):
    root = server.url("v30")
    assert "5 video(s), 480 frames" in command("inspect", root)
    assert "1 dataset(s): no problem" in command("verify", root + "/")
    assert "Saved" in command("preview", root, "-o", tmp_path / "sheet.png")
    assert "can't be listed" in command("optimize", root, tmp_path / "fast", status=1)


def test_commands_on_a_url_without_an_extension(server, command):
    shutil.copy(server.folder / "0.mp4", server.folder / "clip")
    assert "1 video(s), 40 frames" in command("inspect", server.url("clip"))
    assert "does not exist" in command("inspect", server.url("nothing"), status=1)
