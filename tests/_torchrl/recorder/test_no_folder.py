"""With no folder, the frames belong to the buffer."""

import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial

import pytest
from tensordict import TensorDict
from torchrl.collectors import MultiSyncCollector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, TensorStorage

import lazyclip
from lazyclip import RecordVideoTransform, UsageError
from lazyclip._pruning import private_folder
from lazyclip._runtime import files
from tests._torchrl.recorder.rollouts import Counting, buffer, check, rollout, videos
from tests._torchrl.recorder.training import MOST_FILES, SEGMENT, killed_after, train

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "error::lazyclip.LazyClipWarning")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """A function that lists the buffers' folders."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: sorted(tmp_path.glob("lazyclip-buffer-*"))


def private(**options):
    return buffer(None, **{"capacity": 50, "segment_frames": SEGMENT, **options})[0]


def test_the_folder_is_private_is_pruned_and_goes_with_the_buffer(temporary):
    rb = private()
    train(rb)
    (folder,) = temporary()
    check(rb[:])
    assert folder.stat().st_mode & 0o777 == 0o700 and len(videos(folder)) <= MOST_FILES

    del rb
    gc.collect()
    assert not temporary()


@pytest.mark.slow
def test_it_goes_when_the_script_ends(tmp_path, temporary):
    script = """
import torch, lazyclip, tensordict, torchrl.data as rl
recorder = lazyclip.RecordVideoTransform(in_keys="x")
rb = rl.ReplayBuffer(storage=rl.ListStorage(9), transform=recorder)
rb.add(tensordict.TensorDict(x=torch.zeros(8, 8)))
print(rb.storage[0]["x"].source)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert str(tmp_path / "lazyclip-buffer-") in said and not temporary()


@pytest.mark.parametrize("its_host", ["this", "another"])
def test_what_a_killed_job_left_is_cleared_by_the_next_on_its_host(
    temporary, monkeypatch, its_host
):
    running = private()
    train(running, 0, 1)
    with monkeypatch.context() as patch:
        if its_host == "another":
            patch.setattr(socket, "gethostname", lambda: "node-2")
        killed_after(lambda: train(rb := private(), 0, 1) or rb)
    assert len(temporary()) == 2

    following = private()
    assert len(temporary()) == 2 + (its_host == "another") and not len(following)
    check(running[:])


def test_what_was_left_before_a_restart_is_cleared_after_a_day(temporary, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lazyclip._pruning.holds._boot_id", lambda: "earlier")
        killed_after(private)
    (left,) = temporary()
    private()
    assert left.exists()

    os.utime(left / "host", (0, time.time() - 25 * 3600))
    private()
    assert not left.exists()


def test_a_cleaner_of_old_files_finds_an_idle_buffers_folder_locked_and_new(temporary, monkeypatch):
    monkeypatch.setattr(private_folder, "_TOUCH_SECONDS", 0.01)
    rb = private()
    train(rb, 0, 2)
    (folder,) = temporary()
    everything, start = [folder, *folder.rglob("*")], time.time()
    for path in everything:
        os.utime(path, (0, 0))
    while min(path.stat().st_mtime for path in everything) < start - 1:
        assert time.time() < start + 60
        time.sleep(0.01)

    descriptor = os.open(folder, os.O_RDONLY)
    assert files.lock(descriptor, wait=False) is files.Lock.BUSY  # As systemd-tmpfiles asks.
    os.close(descriptor)


@pytest.mark.parametrize(
    ("storage", "method"), [(LazyTensorStorage, "spawn"), (LazyMemmapStorage, "fork")]
)
@pytest.mark.slow
def test_workers_that_share_the_storage_record_in_it(temporary, storage, method):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    rb = private(storage=storage(40))
    environments = [partial(Counting, 0), partial(Counting, 2000)]
    collector = MultiSyncCollector(
        environments, replay_buffer=rb, frames_per_batch=20, total_frames=200
    )
    try:
        for _ in collector:
            check(rb.sample())
    finally:
        collector.shutdown()
        multiprocessing.set_start_method(before, force=True)

    lazyclip.clear_video_decoder_cache()
    check(rb[:])
    assert len(temporary()) == 1 and rb.write_count >= 200


def test_a_fork_keeps_the_folder_after_its_parent_has_dropped_the_buffer(temporary):
    fork, holder = multiprocessing.get_context("fork"), [private()]
    train(holder[0], 0, 2)
    ours, theirs = fork.Pipe()
    child = fork.Process(target=lambda: theirs.recv() and check(holder[0][:]))
    child.start()
    holder.clear()
    gc.collect()
    ours.send("go on")
    child.join()

    assert child.exitcode == 0 and not temporary()


def test_a_memmap_storage_in_the_users_folder_keeps_its_frames_there(tmp_path, temporary):
    def job():
        train(rb := private(storage=LazyMemmapStorage(50, scratch_dir=tmp_path / "rows")), 0, 2)
        return rb

    killed_after(job)
    rb = private(storage=TensorStorage(TensorDict.load_memmap(tmp_path / "rows")))
    check(rb[:])
    train(rb)

    assert not temporary() and 0 < len(videos(tmp_path / "rows" / "lazyclip-videos")) <= MOST_FILES


def test_references_that_would_outlast_the_buffer_are_refused(tmp_path):
    rb = private()
    train(rb, 0, 1)
    other, _ = buffer(tmp_path / "videos")
    for call in (
        lambda: RecordVideoTransform(in_keys=["pixels"], decode=False),
        lambda: rb.transform.inv(rollout([3])),
        lambda: other.extend(rb.storage[:]),
    ):
        with pytest.raises(UsageError, match="Name a folder"):
            call()

    rb.extend(rb.storage[:5].clone())
    other.extend(rb[:])
    check(other[:])


@pytest.mark.parametrize(
    ("options", "plays"), [({}, False), ({"crf": 20}, True), ({"codec": "h264"}, True)]
)
def test_the_default_codec_is_delta_unless_crf_is_given(tmp_path, options, plays):
    recorder = RecordVideoTransform(tmp_path / "videos", in_keys=["pixels"], **options)
    ReplayBuffer(storage=LazyTensorStorage(9), transform=recorder).extend(rollout([3]))

    head = videos(tmp_path / "videos")[0].read_bytes()[:512]
    assert (b"V_MPEG4/ISO/AVC" in head, b"V_LAZYCLIP/DELTA" in head) == (plays, not plays)


def test_a_buffer_that_is_built_late_or_given_another_storage(temporary):
    factory = partial(RecordVideoTransform, in_keys=["pixels"])
    rb = ReplayBuffer(storage=partial(LazyTensorStorage, 50), transform_factory=factory)
    train(rb, 0, 1)
    check(rb[:])
    first = rb.set_storage(LazyTensorStorage(50))
    rb.writer.register_storage(rb.storage)
    rb.empty()
    train(rb, 100, 1)

    check(rb[:])
    assert len(temporary()) == 2 and len(first) == 25
