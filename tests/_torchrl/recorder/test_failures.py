"""Killed processes, full disks and damaged files."""

import errno
import gc
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorStorage

import lazyclip
from lazyclip._record import segments
from tests._torchrl.recorder.rollouts import buffer, check, check_windows, frames, rollout, videos
from tests.numbered import TESTS, numbers, play

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

STACK = [-2, -1, 0]


def record_until_killed(folder, rows, steps, acknowledged):
    storage = LazyMemmapStorage(len(steps), scratch_dir=rows)
    rb, _ = buffer(folder, storage=storage, segment_frames=8)
    sizes = random.Random(0)
    while len(rb) < len(steps):
        size = sizes.choice([1, 1, 5, 30])
        rb.add(steps[len(rb)]) if size == 1 else rb.extend(steps[len(rb) : len(rb) + size])
        acknowledged.value = len(rb)
    time.sleep(60)


def test_nothing_acknowledged_is_lost_to_kill_9(tmp_path):
    folder, stored = tmp_path / "videos", []
    steps, fork = rollout([13] * 200), multiprocessing.get_context("fork")
    for life in range(8):
        acknowledged, rows = fork.RawValue("q", 0), tmp_path / f"rows{life}"
        process = fork.Process(target=record_until_killed, args=(folder, rows, steps, acknowledged))
        process.start()
        while acknowledged.value < 40 and process.is_alive():
            time.sleep(0.001)
        time.sleep(random.Random(life).uniform(0, 0.03))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        stored.append(TensorDict.load_memmap(rows)[: acknowledged.value])

    rb, recorder = buffer(folder, 20, segment_frames=8)
    recorder.prune_with(rb)
    for batch in steps[:200].split(10):
        rb.extend(batch)
    check(rb[:])
    for rows in stored:
        check_windows(buffer(folder, storage=TensorStorage(rows), offsets=STACK)[0][:], STACK)


@pytest.mark.parametrize("tail", [b"", bytes(50), b"\xa3torn write" * 3], ids=len)
def test_a_segment_that_was_never_finished_plays_and_decodes(tmp_path, tail):
    rb, _ = buffer(tmp_path)
    for batch in rollout([20]).split(3):
        rb.extend(batch)
    for path in tmp_path.glob("pixels-*"):
        with path.open("ab") as file:
            file.write(tail)

    check(rb[:])
    assert numbers(play(videos(tmp_path)[0])) == list(range(21))


def fill_the_disk(folder, squeeze, relieve):
    """Add steps until a write fails, check what is there, and go on once there is room again."""
    steps = rollout([50] * 12)
    steps["wrist"] = frames(steps["number"] + 1000)
    rb, _ = buffer(folder, in_keys=["pixels", "wrist"], offsets={"pixels": STACK})
    rb.extend(steps[:7])
    squeeze()
    for size in 7, 7, 1:
        with pytest.raises(lazyclip.VideoAccessError, match="No row of this batch") as raised:
            while count := len(rb):
                rb.extend(steps[count : count + size])
        assert raised.value.errno in (errno.ENOSPC, errno.EFBIG) and len(rb) == count < 600
        lazyclip.clear_video_decoder_cache()
        check_windows(rb[:], STACK)
    relieve()
    rb.extend(steps[len(rb) :])

    check_windows(rb[:], STACK)
    assert torch.equal(rb[:]["wrist"], steps["wrist"])


def test_a_limit_on_file_size_loses_nothing(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size):
        return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))

    process = multiprocessing.get_context("fork").Process(
        target=fill_the_disk, args=(tmp_path, limit(20_000), limit(before[0]))
    )
    process.start()
    process.join()
    assert process.exitcode == 0
    # Not in the child: `play` uses PyAV's own converter, whose threads don't survive a fork.
    assert numbers(play(videos(tmp_path)[0])) == list(range(612))


def on_a_small_disk(disk):
    ballast = disk / "ballast"

    def leave(count):
        info = os.statvfs(disk)
        ballast.write_bytes(bytes(info.f_bavail * info.f_frsize - count))

    fill_the_disk(disk / "first", lambda: leave(40_960), ballast.unlink)
    assert numbers(play(videos(disk / "first")[0])) == list(range(612))

    # Pruning needs no room to work, and is tried before giving up.
    rb, recorder = buffer(disk / "second", 20, segment_frames=10)
    for batch in rollout([50] * 4).split(10):
        rb.extend(batch)
    leave(0)
    with pytest.raises(OSError, match="No space"):
        rb.dumps(disk / "checkpoint")
    recorder.prune_with(rb)
    for batch in rollout([50] * 8, 1000).split(10):
        rb.extend(batch)
    check(rb[:])


@pytest.mark.slow
def test_a_full_disk_loses_nothing(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m x "$0" && exec "$@"']
    try:
        subprocess.run([*mounted, tmp_path, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting a small disk is not allowed here")
    code = (
        "import pathlib, sys; "
        "from tests._torchrl.recorder.test_failures import on_a_small_disk; "
        "on_a_small_disk(pathlib.Path(sys.argv[1]))"
    )
    done = subprocess.run(
        [*mounted, tmp_path, sys.executable, "-c", code, tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS.parent)])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.EIO, "I/O error")], ids=repr)
def test_a_batch_can_be_added_again_whichever_write_failed(tmp_path, monkeypatch, error):
    steps, write = rollout([4, 12]), segments._write
    for failing in range(1, 19):
        rb, _ = buffer(tmp_path / str(failing), segment_frames=6)
        rb.extend(steps[:3])
        calls = iter(range(1, 1000))

        def flaky(path, offset, data, flags=0, calls=calls, failing=failing):
            if next(calls) == failing:
                write(path, offset, data[: len(data) // 2], flags)
                raise error
            write(path, offset, data, flags)

        with monkeypatch.context() as patch:
            patch.setattr(segments, "_write", flaky)
            try:
                rb.extend(steps[3:])
            except (KeyboardInterrupt, lazyclip.VideoAccessError):
                assert len(rb) == 3
        check(rb[:])
        rb.extend(steps[len(rb) :])
        check(rb[:])
        assert len(rb) == 16


@pytest.mark.parametrize("suffix", [".mkv", ".idx"])
def test_a_file_in_the_way_is_left_alone_and_recording_goes_on(tmp_path, suffix):
    steps = rollout([12])
    rb, _ = buffer(tmp_path, segment_frames=6)
    rb.extend(steps[:3])
    stranger = tmp_path / (videos(tmp_path)[0].stem[:-1] + "1" + suffix)
    stranger.write_text("mine")
    with pytest.raises(lazyclip.VideoAccessError, match="File exists"):
        rb.extend(steps[3:])
    rb.extend(steps[3:])

    check(rb[:])
    assert len(rb) == 12 and stranger.read_text() == "mine"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("suffix", "damage", "error"),
    [
        (".mkv", lambda path: flip(path, -200), lazyclip.VideoChangedError),
        (".mkv", lambda path: os.truncate(path, 900), lazyclip.VideoChangedError),
        (".mkv", os.unlink, lazyclip.VideoNotFoundError),
        (".idx", lambda path: flip(path, 90), lazyclip.DamagedVideoError),
        (".idx", lambda path: flip(path, -55), lazyclip.FrameIndexError),
        (".idx", lambda path: os.truncate(path, 0), lazyclip.DamagedVideoError),
        (".idx", lambda path: flip(path, 8), lazyclip.UsageError),
        (".idx", os.unlink, lazyclip.VideoNotFoundError),
    ],
)
def test_damage_gives_an_error_that_names_the_file_and_spares_the_rest(
    tmp_path, suffix, damage, error
):
    rb, _ = buffer(tmp_path, segment_frames=10)
    rb.extend(rollout([25]))
    path = videos(tmp_path)[0].with_suffix(suffix)
    damage(path)

    with pytest.raises(error, match=path.stem):
        rb[:]
    check(rb[10:])


def test_a_folder_that_can_not_be_written_gives_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    rb, _ = buffer(tmp_path / "file" / "videos")

    with pytest.raises(lazyclip.VideoAccessError, match="Check the folder"):
        rb.extend(rollout([3]))
    assert not len(rb)


def test_the_error_after_the_folder_is_deleted_says_that_rows_may_be_lost(tmp_path):
    rb, _ = buffer(tmp_path / "videos")
    rb.extend((steps := rollout([9]))[:4])
    shutil.rmtree(tmp_path / "videos")

    with pytest.raises(lazyclip.VideoAccessError, match="may have lost their frames") as raised:
        rb.extend(steps[4:])
    assert "intact" not in str(raised.value)
    rb.empty()
    rb.extend(steps[4:])
    check(rb[:])


def test_a_recorder_leaves_no_descriptors_or_leases_behind(tmp_path):
    buffer(tmp_path)[0].extend(rollout([3]))
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for _ in range(5):
        buffer(tmp_path)[0].extend(rollout([3]))
    gc.collect()

    assert len(os.listdir("/dev/fd")) <= before
    assert os.listdir(tmp_path / "holds") == ["present"]
