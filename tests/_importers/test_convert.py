"""The command's options, its report, and what it does about damage and interruptions."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import threading
import tracemalloc
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpy.testing import assert_array_equal as same
from PIL import Image

from lazyclip import (
    BackendError,
    DamagedVideoError,
    InvalidVideoError,
    LeRobotMetadata,
    UsageError,
    VideoAccessError,
    VideoNotFoundError,
    convert_to_lerobot,
)
from lazyclip._lerobot import statistics
from lazyclip._runtime.threads import default_threads
from lazyclip._writing import parts, plan, video, writer
from tests._importers import recorded
from tests._importers.recorded import all_numbers, converted, frames, read_back, vectors
from tests.numbered import TESTS, numbers

N = all_numbers()
FRONT = "observation.images.agentview_image"


@pytest.fixture
def lift(tmp_path):
    return recorded.robomimic(tmp_path / "lift.hdf5")


@pytest.fixture
def encoded(monkeypatch):
    """The first number of each episode that gets encoded."""
    seen, write = [], parts.write_part

    def watched(path, episode, *rest):
        summary = write(path, episode, *rest)
        seen.append(int(episode.columns["action"][0, 0]))
        return summary

    monkeypatch.setattr(parts, "write_part", watched)
    return seen


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_command_reports_and_its_dataset_verifies(lift, tmp_path, command):
    before = lift.read_bytes()
    said = command("convert", lift, tmp_path / "out", "--size", "24x32", "--episodes", "2,0-1")

    assert "3 episode(s) and 12 steps of robomimic" in said and "warning" not in said
    assert "State:   observation.robot0_eef_pos, observation.robot0_gripper_qpos" in said
    assert "train: --dataset.episodes='[0,2]'" in said
    assert all(word in said for word in ("dB PSNR at the new size", "Size:", "random steps/s"))
    pixels = read_back(tmp_path / "out").rows[FRONT].transpose(0, 3, 1, 2)
    assert pixels.shape[1:] == (3, 24, 32) and numbers(pixels) == N.tolist()
    assert sorted(os.listdir(tmp_path / "out")) == ["contact-sheet.jpg", "data", "meta", "videos"]
    assert np.asarray(Image.open(tmp_path / "out/contact-sheet.jpg")).std() > 50
    assert lift.read_bytes() == before
    command("verify", tmp_path / "out")


def test_a_long_split_is_printed_as_a_command(lift, tmp_path, command, monkeypatch):
    monkeypatch.setattr("lazyclip.cli.convert._LONGEST_LIST_SHOWN", 1)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    said = command("convert", lift, tmp_path / "a b", "--episodes", "0-2")
    argument = said.partition("train: ")[2].partition("\n")[0]
    echoed = subprocess.check_output(f"echo {argument}", shell=True, text=True)
    assert echoed == "--dataset.episodes=[0, 2]\n"


def test_choices_of_cameras_episodes_state_action_and_task(tmp_path):
    chosen = {"cameras": ["cam_low"], "episodes": [2, 0], "task": "fold", "fps": 29.97}
    chosen |= {"state": ["qvel", "observation.qpos"], "action": ["base_action"]}
    got, n = converted(recorded.aloha(tmp_path / "aloha"), **chosen), N[N // 100 != 1]

    assert [name for name in got.rows if "images" in name] == ["observation.images.cam_low"]
    same(got.rows["observation.images.cam_low"], frames(n + 2000))
    same(got.rows["observation.state"], np.hstack([vectors(-n, 14), vectors(n, 14)]))
    same(got.rows["action"], vectors(n, 2))
    same(got.rows["source.action"], vectors(n, 14))
    assert [e["lazyclip/source"] for e in got.episodes] == ["episode_0.hdf5", "episode_2.hdf5"]
    assert set(got.tasks) == {"fold"} and got.info["fps"] == 29.97


@pytest.mark.parametrize(
    "options, message",
    [
        ({"fps": None}, "does not state its steps per second.* 50"),
        ({"fps": float("nan")}, "fps must lie"),
        ({"cameras": ["top"]}, "choices are observation.images.cam_high"),
        ({"state": ["action"]}, "choices are observation.qpos"),
        ({"episodes": [3]}, "from 0 to 2"),
        ({"episodes": []}, "No episode"),
        ({"crf": 20}, "drop lossless"),
        ({"size": 64}, "height, width"),
        ({"last_step": "final"}, "last_step"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        converted(recorded.aloha(tmp_path / "aloha", [1, 1, 1]), **options)
    assert not (tmp_path / "converted").exists()


def test_nothing_is_overwritten(tmp_path):
    source = recorded.aloha(tmp_path / "aloha")
    converted(source)
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)

    for dest, message in [
        ("converted", "a finished dataset"),
        ("used", "already holds 'notes.txt'"),
        ("used/notes.txt", "not a folder"),
        ("link/inside", "inside the source"),
    ]:
        with pytest.raises(UsageError, match=message):
            converted(source, tmp_path / dest)
    assert contents(tmp_path) == before


def test_a_source_that_the_user_has_open_converts(lift):
    with pytest.importorskip("h5py").File(lift) as file:
        same(converted(lift).rows["action"][:5], file["data/demo_0/actions"])


def test_labels_are_exact_and_never_blended(tmp_path):
    labels = np.random.default_rng(0).choice(np.uint8([0, 9]), (len(N), 32, 48))
    arrays = {"wrist_seg": labels, "action": vectors(N, 2)}
    got = converted(
        recorded.zarr_buffer(tmp_path / "a.zarr", arrays), lossless=False, size=(16, 24)
    )
    same(got.rows["observation.images.wrist_seg"][..., 0], labels[:, 1::2, 1::2])


def test_a_missing_extra_names_its_command(lift, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(BackendError, match=r'pip install "\.\[convert\]"'):
        converted(lift)


def test_an_old_zarr_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.zarr/meta/episode_ends").mkdir(parents=True)
    monkeypatch.setitem(sys.modules, "zarr", SimpleNamespace(__version__="2.12.0"))
    with pytest.raises(BackendError, match="needs zarr 3"):
        converted(tmp_path / "a.zarr")


def test_damaged_episodes_are_all_named_and_a_repair_resumes(tmp_path, encoded):
    h5py = pytest.importorskip("h5py")
    source = recorded.aloha(tmp_path / "aloha", [2] * 6, jpeg=True)
    whole = shutil.copytree(source, tmp_path / "whole")
    os.truncate(source / "episode_0.hdf5", 3000)
    with h5py.File(source / "episode_1.hdf5", "a") as file:
        file["observations/images/cam_low"][1, 800:] = 0
    with h5py.File(source / "episode_2.hdf5", "a") as file:
        del file["observations/qvel"]
        file["observations/qvel"] = vectors([1], 14)
    with h5py.File(source / "episode_3.hdf5", "a") as file:
        del file["observations/images/cam_low"]
    (source / "._episode_4.hdf5").write_text("left by macOS")

    with pytest.raises(InvalidVideoError, match=r"episode_0\.hdf5: it can't be read"):
        converted(source)
    skipped = converted(source, tmp_path / "rest", skip_damaged=True).report.skipped
    assert list(skipped) == [f"episode_{e}.hdf5" for e in range(4)]
    assert "frame 1 of cam_low is damaged" in skipped["episode_1.hdf5"]
    assert "observation.qvel has 1 rows in place of 2" in skipped["episode_2.hdf5"]
    assert "cam_low is absent here" in skipped["episode_3.hdf5"]

    shutil.copy(whole / "episode_0.hdf5", source)
    with pytest.raises(InvalidVideoError, match="3 episode"):
        converted(source)
    for e in (1, 2, 3):
        shutil.copy(whole / f"episode_{e}.hdf5", source)
    encoded.clear()
    same(converted(source).rows["action"][:, 0], all_numbers([2] * 6))
    assert sorted(encoded) == [100, 200, 300]


def is_no_dataset(folder):
    with pytest.raises(VideoNotFoundError):
        LeRobotMetadata(folder)
    return True


def test_a_failure_at_any_rename_resumes_to_the_same_dataset(lift, tmp_path, monkeypatch, encoded):
    monkeypatch.setattr(plan, "_EPISODES_PER_FILE", 2)
    monkeypatch.setattr("lazyclip._runtime.threads.default_threads", lambda: 1)
    convert_to_lerobot(lift, tmp_path / "straight")
    encoded.clear()
    attempted = set()

    def failing_once(move):
        def fail(source, target):
            if str(target).startswith(str(tmp_path)) and target not in attempted:
                attempted.add(target)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return move(source, target)

        return fail

    for name in ("replace", "rename"):
        monkeypatch.setattr(os, name, failing_once(getattr(os, name)))
    for _ in range(30):
        try:
            convert_to_lerobot(lift, tmp_path / "out")
            break
        except VideoAccessError as error:
            assert "No space left" in str(error) and is_no_dataset(tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")
    assert len(attempted) > 20 and encoded == [0, 100, 200]


def test_a_disk_that_refuses_a_video_resumes(tmp_path, encoded):
    source = recorded.robomimic(tmp_path / "lift.hdf5", [30] * 6)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(VideoAccessError, match="could not be written: File too large"):
            converted(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert is_no_dataset(tmp_path / "converted") and len(encoded) == 6

    same(converted(source).rows[FRONT], frames(all_numbers([30] * 6)))
    assert len(encoded) == 6


KILLED = """
import os, sys
from lazyclip.cli import main
from lazyclip._writing import parts
write = parts.write_part
def killed(path, episode, options, threads, advance):
    if episode.columns["action"][0, 0] == 200:
        def advance(share):
            print("writing", flush=True)
            sys.stdin.read()
    return write(path, episode, options, threads, advance)
parts.write_part = killed
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
main(["convert", *sys.argv[1:]])
"""


def test_a_second_process_is_kept_out_and_resumes_after_a_kill(lift, tmp_path, encoded):
    words = [sys.executable, "-c", KILLED, lift, tmp_path / "out"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, cwd=TESTS.parent, **pipes) as first:
        try:
            assert first.stdout.readline() == b"writing\n"
            with pytest.raises(UsageError, match="Another process is writing"):
                convert_to_lerobot(lift, tmp_path / "out")
        finally:
            first.kill()
    assert is_no_dataset(tmp_path / "out")

    convert_to_lerobot(lift, tmp_path / "out")
    assert encoded == [200] and not list((tmp_path / "out").rglob(".*"))
    assert numbers(read_back(tmp_path / "out").rows[FRONT].transpose(0, 3, 1, 2)) == N.tolist()


def test_work_under_other_settings_is_not_reused(lift, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("lazyclip._writing.writer._pack", interrupt)
        converted(lift, flip=True)
    same(converted(lift).rows[FRONT], frames(N))


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "lossless, change, message",
    [
        (True, lambda block: block ^ (block == 255), "is not exact"),
        (False, lambda block: block[[0, *range(7)]], "a frame out of step"),
        (False, lambda block: 255 - block, "does not show"),
    ],
)
def test_wrong_video_is_caught_by_decoding(tmp_path, monkeypatch, lossless, change, message):
    source, encode = recorded.aloha(tmp_path / "aloha", [8]), video.ClipEncoder.encode
    monkeypatch.setattr(video.ClipEncoder, "encode", lambda s, b, last: encode(s, change(b), last))
    with pytest.raises(DamagedVideoError, match=message):
        converted(source, lossless=lossless)
    assert is_no_dataset(tmp_path / "converted")


@pytest.mark.parametrize(
    "count, interval", [(1, 4), (15, 4), (1001, 4), (1001, 1), (500, 2**31 - 1)]
)
def test_the_frames_that_are_compared_need_every_packet(count, interval):
    rows, weights = video.compared_rows(count, np.arange(0, count, interval))
    decoded = {n for row in rows.tolist() for n in range(row - row % interval, row + 1)}
    assert decoded == set(range(count)) and weights.sum() == pytest.approx(count, rel=0.3)


def test_the_quality_of_a_long_episode_is_estimated_closely(tmp_path):
    got = converted(recorded.aloha(tmp_path / "aloha", [300]), lossless=False, cameras=["cam_high"])
    error = (
        (got.rows[name := "observation.images.cam_high"] - 1.0 * frames(range(300))) ** 2
    ).mean()
    assert got.report.psnr[name] == pytest.approx(10 * np.log10(255**2 / error), abs=0.5)


def test_progress_counts_every_episode_in_each_stage(lift, monkeypatch):
    amounts = {}
    monkeypatch.setattr(
        writer, "progress", lambda label, *_: nullcontext(amounts.setdefault(label, []).append)
    )
    converted(lift)
    assert {label: sum(a) for label, a in amounts.items()} == {
        "Encoding": 3,
        "Packing and checking": 3,
    }


def test_statistics_equal_numpys_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_EPISODES_PER_FILE", 1)
    monkeypatch.setattr(plan, "FILES_PER_CHUNK", 2)
    got = converted(recorded.robomimic(tmp_path / "lift.hdf5", [2, 40, 9], depth=True))

    assert len(list(tmp_path.glob("converted/videos/*/chunk-001/file-000.mp4"))) == 1
    reducers = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std}
    for name, q in statistics.QUANTILES.items():
        reducers[name] = lambda values, axis, q=q: np.quantile(values, q, axis)
    for stat, reduce in reducers.items():
        for name in ("action", "observation.state", "next.reward", "index"):
            values = got.rows[name].reshape(51, -1)
            assert_allclose(got.stats[name][stat], reduce(values, 0), 1e-9)
            assert_allclose(got.episodes[1][f"stats/{name}/{stat}"], reduce(values[2:42], 0), 1e-9)
    for stat in ("mean", "std"):
        expected = reducers[stat](got.rows[FRONT] / 255, (0, 1, 2))
        assert_allclose(got.stats[FRONT][stat], expected[:, None, None], atol=0.02)
    depth = "observation.images.agentview_depth"
    assert_allclose(got.stats[depth]["mean"], [[[got.rows[depth].mean()]]], atol=0.1)
    assert got.stats[FRONT]["count"] == [51]


def test_quantiles_of_a_large_feature_come_from_an_even_sample(monkeypatch):
    monkeypatch.setattr(statistics, "_SAMPLE_VALUES", 4000)
    episodes = np.arange(100_000.0).reshape(100, -1, 1)
    kept = np.concatenate([statistics.sample(rows, 100_000, n) for n, rows in enumerate(episodes)])
    assert len(kept) < 4400 and abs(statistics.describe(kept)["q90"] - 90_000) < 1500


def test_an_episode_is_streamed_and_episodes_share_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("lazyclip._writing.pixels._BLOCK_BYTES", 1 << 20)
    converted(recorded.aloha(tmp_path / "warm", [1]), tmp_path / "imports")
    (tmp_path / "long").mkdir()
    for e in range(2):
        with pytest.importorskip("h5py").File(tmp_path / f"long/episode_{e}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = vectors(range(400), 2)
            file["observations/images/top"] = np.zeros((400, 160, 160, 3), "u1")  # 31 MB.
    together, write = threading.Barrier(min(2, default_threads())), parts.write_part
    monkeypatch.setattr(parts, "write_part", lambda *a: (together.wait(60), write(*a))[1])

    tracemalloc.start()
    try:
        convert_to_lerobot(tmp_path / "long", tmp_path / "out", fps=50)
        assert tracemalloc.get_traced_memory()[1] < 12e6
    finally:
        tracemalloc.stop()


def test_abandoned_work_is_freed_before_more_is_written(lift, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("lazyclip._writing.meta.write_meta", interrupt)
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        converted(lift)
    abandoned, write = list(contents(tmp_path / "converted")), parts.write_part

    def watched(*arguments):
        assert [p.name for p in abandoned if (tmp_path / "converted" / p).exists()] == ["lock"]
        return write(*arguments)

    monkeypatch.setattr(parts, "write_part", watched)
    assert len(abandoned) > 6 and converted(lift, size=(16, 24)).report.steps == 12
