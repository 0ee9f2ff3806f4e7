import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

import lazyclip
from lazyclip import VideoClipRef
from lazyclip._decode import plan
from lazyclip._sources import catalog
from lazyclip.cli import demo, main, units
from tests.numbered import AWKWARD, EXPECTED, TESTS, awkward_numbers, numbers, write_video

DATASETS = TESTS / "data" / "lerobot"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "_SECONDS_TIMED", 0.01)
    monkeypatch.setattr(units, "_SECONDS_TIMED", 0.01)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_demo(command):
    printed = command("demo")
    assert "64 frames in 8 slices show their step" in printed
    assert "x less" in printed and "frames per second" in printed
    assert np.asarray(Image.open("lazyclip-demo.png")).std() > 20


def test_demo_on_the_users_files(command):
    names = ["rotated_90.mp4", "odd_size.webm", "cut_edit_list.mp4", "one_frame.mp4"]
    assert "equal a playback" in command("demo", *(AWKWARD / name for name in names))
    assert "equal a playback" in command("demo", AWKWARD / "depth16.mkv")


@pytest.mark.parametrize("name", ["demo", "inspect", "verify", "preview", "optimize"])
def test_help_and_bad_input(command, name, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: lazyclip {name}" in capsys.readouterr().out
    (tmp_path / "nothing").mkdir()
    for source in ("missing.mp4", AWKWARD / "lfs_pointer.mp4", tmp_path / "nothing"):
        printed = command(name, source, *["out"] * (name == "optimize"), status=1)
        assert os.path.basename(source) in printed


def test_a_picture_never_replaces_a_video(command, episodes):
    shutil.copy(episodes[0], "a.mp4")
    command("preview", episodes[1], "-o", "a.mp4", status=1)
    assert numbers(VideoClipRef("a.mp4", 3).decode()) == 3


def test_inspect_counts_the_packets_that_a_plan_feeds(command, episodes):
    (facts,) = json.loads(command("inspect", "--json", episodes[0]))
    index = catalog.describe(episodes[0])[1].index
    each = [plan.Wanted(*np.array([[0], [frame], [0], [0]])) for frame in range(40)]
    fed = np.mean([len(plan.plan([index], wanted, [0]).packets) for wanted in each])

    assert facts["packets_per_random_frame"] == pytest.approx(fed, abs=0.01)
    wanted = {"codec": "h264", "height": 48, "width": 64, "frames": 40, "fps": 30}
    assert facts | wanted | {"keyframe_interval": 12, "advice": []} == facts


def test_inspect_advises_and_goes_on_past_bad_files(command, tmp_path):
    options = {"g": "250", "sc_threshold": "0", "bf": "0", "preset": "ultrafast"}
    write_video(tmp_path / "sparse.mp4", [0] * 60, options=options, size=(480, 640))
    shutil.copy(AWKWARD / "empty.mp4", tmp_path)
    printed = command("inspect", ".", DATASETS / "v30", status=1)
    assert "In sparse.mp4, keyframes are far apart" in printed
    assert "6 video(s)" in printed and "empty.mp4 is empty" in printed


def test_verify_lists_every_bad_file_and_range(command):
    *problems, summary = command("verify", AWKWARD, status=1).splitlines()
    bad = {n for n, e in EXPECTED.items() if e == "error" or "damaged" in e or "truncated" in e}

    assert {os.path.basename(line.split()[0].rstrip(":")) for line in problems} == bad
    assert sum("frames 24-35 are damaged" in line for line in problems) == 2
    assert summary.startswith("57 video(s)")


def test_verify_finds_several_ranges_in_one_file(command, tmp_path):
    path = write_video(tmp_path / "a.mp4", range(300))
    index, data = catalog.describe(path)[1].index, bytearray(path.read_bytes())
    for packet in index.packets[[12, 24, 276]]:
        data[index.offsets[packet] : index.offsets[packet] + 8] = b"\xff" * 8
    path.write_bytes(data)
    assert "a.mp4: frames 12-35, 276-287 are damaged" in command("verify", path, status=1)


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_verify_leaves_the_cache_warm(command, version, monkeypatch):
    assert "1 dataset(s): no problem" in command("verify", DATASETS / version)
    lazyclip.clear_video_decoder_cache()
    monkeypatch.delattr(catalog, "scan")
    assert len(lazyclip.LeRobotReplayBuffer(DATASETS / version, batch_size=32).sample()) == 32


def test_verify_checks_tables_against_videos(command, tmp_path):
    root = shutil.copytree(DATASETS / "v21", tmp_path / "data")
    top = root / "videos/chunk-000/observation.images.top"
    shutil.copy(top / "episode_000001.mp4", top / "episode_000002.mp4")
    (top / "episode_000004.mp4").unlink()
    for episode in (0, 5):
        (root / f"data/chunk-000/episode_00000{episode}.parquet").write_bytes(b"PAR1")

    printed = command("verify", root, status=1)

    for name in ("02.mp4", "04.mp4", "00.parquet", "05.parquet"):
        assert f"episode_0000{name}" in printed


def test_preview_shows_frames_from_first_to_last(command, episodes):
    command("preview", episodes[1], "-o", "one.png", "--columns", 4, "--rows", 1)
    sheet = torch.tensor(np.asarray(Image.open("one.png"))).permute(2, 0, 1)
    cells = torch.stack([sheet[:, 4:148, 4 + 196 * at :][..., :192] for at in range(4)])
    assert numbers(cells) == [100, 113, 126, 139]


@pytest.mark.parametrize("source", [DATASETS / "v30", DATASETS / "v21" / "videos"])
def test_preview_gives_each_clip_a_row(command, source):
    command("preview", source, "--rows", 4)
    assert Image.open("sheet.png").size == (6 * 196 + 4, 4 * (192 + 36) + 4)


def test_repr_shows_sources_and_frames(steps, episodes):
    ref = steps["frame"][[3, 4, 5, 9, 41]]
    assert repr(ref) == (
        "VideoClipRef(batch_size=[5],\n"
        f"    {episodes[0]}: frames 3-5, 9,\n"
        f"    {episodes[1]}: frame 1)"
    )
    assert "unwritten" in repr(ref.clone().zero_())
    assert '<img src="data:image/png' in ref._repr_html_()
    assert "does not exist" in VideoClipRef("<gone>.mp4", [1])._repr_html_()


def test_optimize_keeps_names_frames_and_times(command, tmp_path):
    sound = {name: e for name, e in EXPECTED.items() if e != "error" and "damaged" not in e}
    names = [name for name, e in sound.items() if "truncated" not in e]
    (tmp_path / "in" / "deep").mkdir(parents=True)
    for name in names:
        shutil.copy(AWKWARD / name, tmp_path / "in" / "deep")
    (tmp_path / "in" / "actions.csv").write_text("1,2")
    before = contents(tmp_path / "in")

    printed = command("optimize", "in", "out")

    assert "dB PSNR" in printed and "random frames/s" in printed
    assert contents(tmp_path / "in") == before
    assert (tmp_path / "out" / "actions.csv").read_text() == "1,2"
    for name in names:
        old, new = (VideoClipRef.from_file(f"{side}/deep/{name}") for side in ("in", "out"))
        assert torch.allclose(old.timestamps, new.timestamps, atol=1e-6, rtol=0), name
        if "lossless" in EXPECTED[name]:
            assert torch.equal(old.decode().int(), new.decode().int()), name
        else:
            assert awkward_numbers(new.decode()) == EXPECTED[name]["frames"], name


@pytest.mark.parametrize("version", ["v21", "v30"])
def test_an_optimized_dataset_is_the_same_dataset(command, version):
    command("optimize", DATASETS / version, "out", "--size", "48x64")
    old, new = (lazyclip.load_lerobot(root) for root in (DATASETS / version, "out"))

    assert torch.equal(old["action"], new["action"])
    for camera in ("top", "wrist"):
        # Each frame shows its row's index. Some are blurred in the original, so only threshold.
        frames = new["observation", "image", camera].decode(dtype=torch.float32)
        cells = frames[:, 0, :36].reshape(-1, 3, 12, 4, 16)[:, :, 3:9, :, 4:12].mean((2, 4))
        cells = cells.flatten(1) > 127
        assert torch.equal((cells.long() << torch.arange(12)).sum(1), old["index"])
    feature = lazyclip.LeRobotMetadata("out").features["observation.images.top"]
    assert (list(feature["shape"]), feature["info"]["video.codec"]) == ([48, 64, 3], "h264")


def test_optimize_never_overwrites(command, episodes, tmp_path):
    source = shutil.copytree(episodes[0].parent, tmp_path / "in")
    (tmp_path / "out").mkdir()
    shutil.copy(episodes[2], tmp_path / "out" / "0.mp4")
    before = contents(tmp_path)

    assert "overlaps the source" in command("optimize", source, source / "fast", status=1)
    assert "exists" in command("optimize", "in/0.mp4", "in/0.mp4", status=1)
    assert "2 of 3 video(s) are done" in command("optimize", source, "out", status=1)
    assert "0 of 3" in command("optimize", source, "out", "--size", "32x32", status=1)
    assert before.items() <= contents(tmp_path).items()


def test_optimize_resumes_after_a_kill(command, tmp_path):
    (tmp_path / "in").mkdir()
    clip = write_video(tmp_path / "clip.mp4", range(40))
    for copy in range(20):
        shutil.copy(clip, tmp_path / "in" / f"{copy}.mp4")
    child = subprocess.Popen([sys.executable, "-m", "lazyclip", "optimize", "in", "out"])
    while child.poll() is None and len(list(tmp_path.glob("out/*.mp4"))) < 2:
        time.sleep(0.005)
    child.send_signal(signal.SIGKILL)
    child.wait()
    done = len(list(tmp_path.glob("out/*.mp4")))

    assert 2 <= done < 20
    assert f"({done} already there)" in command("optimize", "in", "out")
    assert not list(tmp_path.glob("out/*.draft"))
    ref = VideoClipRef.from_files(sorted(tmp_path.glob("out/*.mp4")))
    assert numbers(ref.decode()) == list(range(40)) * 20


@pytest.fixture
def linked(episodes, tmp_path):
    """Three videos, under many more names."""
    for folder in ("in/real", "in/.annex", "disk"):
        (tmp_path / folder).mkdir(parents=True)
    for episode, name in zip(
        episodes, ("in/real/0.mp4", "in/.annex/1f", "disk/2.mp4"), strict=True
    ):
        shutil.copy(episode, name)
    links = {"real/root": "..", "real/again": "..", "a": "real", "a.mp4": "real/0.mp4"}
    for link, target in (links | {"1.mp4": ".annex/1f", "x": "../disk", "y": "../disk"}).items():
        os.symlink(target, f"in/{link}")
    return tmp_path / "in"


def test_a_walk_visits_each_real_file_once(command, linked):
    os.symlink("loop.mp4", "in/loop.mp4")
    os.symlink("gone.mp4", "in/broken.mp4")
    found = json.loads(command("inspect", "--json", "in", status=1).partition("lazyclip: ")[0])
    assert {os.path.relpath(f["path"], linked): "error" in f for f in found} == {
        **dict.fromkeys(["1.mp4", "real/0.mp4", "x/2.mp4"], False),
        **dict.fromkeys(["broken.mp4", "loop.mp4"], True),
    }


def test_a_walk_that_runs_out_of_descriptors_says_so(command, linked, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(os, "listdir", refuse)
    assert "Too many open files" in command("verify", "in", status=1)


def test_verify_blames_no_frames_for_a_shortage(command, episodes, monkeypatch):
    def refuse(*_):
        raise lazyclip.VideoAccessError(errno.EMFILE, "out of descriptors")

    monkeypatch.setattr("lazyclip.cli.verify.play", refuse)
    printed = command("verify", episodes[0], status=1)
    assert "out of descriptors" in printed and "frames" not in printed.replace(str(episodes[0]), "")


def test_optimize_encodes_each_real_file_once_and_keeps_every_name(command, linked):
    assert "Wrote 3 video(s)" in command("optimize", "in", "out")
    assert "(3 already there)" in command("optimize", "in", "out")
    shutil.rmtree("in"), shutil.rmtree("disk"), os.rename("out", "moved")
    names = ["a.mp4", "a/root/real/0.mp4", "1.mp4", "x/2.mp4", "y/2.mp4"]
    ref = VideoClipRef.from_files([f"moved/{name}" for name in names])
    assert numbers(ref[7::40].decode()) == [7, 7, 107, 207, 207]


@pytest.mark.parametrize("dest", ["disk/out", "disk", "in/x/out", "later/out"])
def test_optimize_refuses_a_destination_that_the_source_links_to(command, linked, dest, tmp_path):
    os.symlink("../later", "in/z")
    before = sorted(os.walk(tmp_path))
    assert "overlaps the source" in command("optimize", "in", dest, status=1)
    assert sorted(os.walk(tmp_path)) == before


def test_an_optimized_dataset_keeps_a_camera_that_links_to_another(command, tmp_path):
    videos = shutil.copytree(DATASETS / "v21", tmp_path / "in") / "videos" / "chunk-000"
    shutil.rmtree(videos / "observation.images.top")
    (videos / "observation.images.top").symlink_to("observation.images.wrist")
    command("optimize", "in", "out", "--size", "32x32")
    cameras = lazyclip.load_lerobot("out")["observation", "image"][::50]
    assert torch.equal(cameras["top"].decode(), cameras["wrist"].decode())


def test_rgb_video_stays_lossless_in_webm(command):
    name = next(n for n, e in EXPECTED.items() if "lossless" in e and "depth" not in n)
    command("optimize", AWKWARD / name, "copy.webm")
    old, new = (VideoClipRef.from_file(path).decode() for path in (AWKWARD / name, "copy.webm"))
    assert torch.equal(old, new)


@pytest.mark.parametrize("name", ["demo", "inspect", "verify", "preview", "optimize"])
def test_names_that_are_not_utf8_display(command, name, episodes, monkeypatch):
    odd = os.fsdecode(b"caf\xe9")
    os.mkdir(odd)
    shutil.copy(episodes[0], f"{odd}/{odd}.mp4")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)  # So that there are progress bars.
    sys.stderr.reconfigure(errors="backslashreplace")  # As Python's own always is.
    rest = {"optimize": [f"{odd}2"], "preview": ["-o", f"{odd}.png"], "demo": ["-o", f"{odd}.png"]}
    printed = command(name, f"{odd}/{odd}.mp4", *rest.get(name, []))
    assert name == "verify" or "caf\\udce9" in printed
    assert "caf\\udce9.mov" in command(name, f"{odd}.mov", *rest.get(name, []), status=1)
