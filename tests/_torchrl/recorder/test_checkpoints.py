"""A checkpoint is one thing, which loads anywhere, as that of a raw buffer does."""

import copy
import errno
import gc
import io
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as rl
from torchrl.checkpoint import Checkpoint, CheckpointRotation
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, ObservationNorm

import lazyclip
from lazyclip import DecodeVideoTransform, LazyClipError, RecordVideoTransform
from tests._torchrl.recorder.jobs import load, save
from tests._torchrl.recorder.rollouts import (
    NEXT,
    buffer,
    check,
    check_windows,
    frames,
    rollout,
    videos,
)
from tests._torchrl.recorder.training import MOST_FILES, SEGMENT, killed_after, pruned, train

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:The buffer is writing over")

WAYS = ["dumps", "state_dict", "pickle", "directory", "archive"]


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    lazyclip.clear_video_decoder_cache()


def check_saved(path, first):
    rb, _ = buffer(None, 50)
    rb.loads(path)
    check(rb[:])
    assert rb[:]["number"].min() == first


def carried(path):
    return sorted(Path(path).rglob("*.mkv"))


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_loads_elsewhere_after_its_run_is_deleted(tmp_path, way, named):
    (tmp_path / "run").mkdir()
    rb, _ = pruned(tmp_path / "run" / "videos" if named else None)
    train(rb, 0)
    saved = rb[:]["number"].clone()
    save(rb, way, tmp_path / "run" / "checkpoint")
    train(rb)
    (tmp_path / "run" / "checkpoint").rename(tmp_path / "kept")
    del rb, _
    gc.collect()
    remove(tmp_path / "run")

    rb = load(pruned(tmp_path / "new" if named else None)[0], way, tmp_path / "kept")
    remove(tmp_path / "kept")
    assert torch.equal(rb[:]["number"], saved)
    assert isinstance(rb.storage[0]["pixels"], lazyclip.VideoClipRef)
    check(rb[:])
    train(rb, 2000, 1)
    check(rb[:])


@pytest.mark.parametrize("way", WAYS)
def test_nothing_that_a_loader_does_harms_the_checkpoint_or_the_saver(tmp_path, way):
    saver, _ = pruned(tmp_path / "videos")
    train(saver, 0, 2)
    save(saver, way, tmp_path / "checkpoint")
    for _ in range(2):
        rb = load(pruned(tmp_path / "videos")[0], way, tmp_path / "checkpoint")
        check(rb[:])
        rb.transform[0].prune_with(rb)
        train(rb)
        rb.transform[0].prune()

    lazyclip.clear_video_decoder_cache()
    check(saver[:])


@pytest.mark.parametrize(
    "storage",
    [rl.ListStorage, rl.LazyStackStorage, rl.CompressedListStorage, LazyMemmapStorage],
)
@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_other_storages_carry_their_frames(tmp_path, way, storage):
    rb, _ = pruned(tmp_path / "videos", storage=storage(30), kind=rl.TensorDictReplayBuffer)
    train(rb, 0, 2)
    if way == "state_dict":
        state, (loaded, _) = rb.state_dict(), buffer(None, storage=storage(30), kind=type(rb))
        loaded.extend(rollout([1]))
    else:
        loaded = copy.deepcopy(rb) if way == "deepcopy" else pickle.loads(pickle.dumps(rb))
    train(rb)
    if way == "state_dict":
        loaded.load_state_dict(state)

    lazyclip.clear_video_decoder_cache()
    assert len(loaded) == 30
    for row in range(30):
        check(loaded[row])
    check(rb[29])


@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle"])
def test_a_storage_saved_by_itself_carries_its_frames(tmp_path, way):
    rb, _ = buffer(None, 50)
    train(rb, 0, 2)
    save(rb.storage, way, tmp_path / "checkpoint")
    del rb, _
    gc.collect()
    decoder = DecodeVideoTransform(in_keys=["pixels"])
    other = ReplayBuffer(storage=LazyTensorStorage(50), transform=decoder)
    if way == "state_dict":
        other.load_state_dict(
            other.state_dict() | {"_storage": torch.load(tmp_path / "checkpoint")}
        )
    rows = (
        other.storage if way == "state_dict" else load(other.storage, way, tmp_path / "checkpoint")
    )[:]

    assert torch.equal(rows["pixels"].decode(), frames(rows["number"]))


@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle"])
def test_the_members_of_an_ensemble_carry_theirs(tmp_path, way):
    def ensemble():
        members = [buffer(None, 50)[0] for _ in range(2)]
        return rl.ReplayBufferEnsemble(*members, sample_from_all=True)

    both = ensemble()
    for member in range(2):
        train(both[member], 100 * member, 1)
    save(both, way, tmp_path / "checkpoint")
    del both
    gc.collect()

    check(load(ensemble(), way, tmp_path / "checkpoint").sample(8))


def test_two_recorders_of_one_storage(tmp_path):
    def two(folder):
        recorders = [RecordVideoTransform(folder, in_keys=[key]) for key in ("pixels", "wrist")]
        return ReplayBuffer(storage=LazyTensorStorage(50), transform=Compose(*recorders))

    rb, steps = two(tmp_path / "videos"), rollout([30])
    rb.extend(steps.set("wrist", frames(steps["number"] + 500)))
    rb.dumps(tmp_path / "checkpoint")
    remove(tmp_path / "videos")
    (rb := two(None)).loads(tmp_path / "checkpoint")

    assert (rb[:] == steps).all()


def test_a_path_too_long_for_a_row_needs_no_cache_folder(tmp_path, monkeypatch):
    rb, _ = buffer(tmp_path / os.urandom(100).hex() / os.urandom(100).hex(), 50)
    train(rb, 0, 2)
    rb.dumps(tmp_path / "checkpoint")
    monkeypatch.setenv("LAZYCLIP_CACHE", str(tmp_path / "another machine"))
    lazyclip._io.paths._long_paths().clear()
    lazyclip._reference.record.unpack.cache_clear()

    check_saved(tmp_path / "checkpoint", 0)


def test_a_folder_that_can_not_be_written_does_not_stop_a_load(tmp_path):
    rb, _ = buffer(None, 50)
    train(rb, 0, 2)
    (tmp_path / "file").touch()
    other, _ = buffer(tmp_path / "file" / "videos", 50)
    other.load_state_dict(rb.state_dict())

    check(other[:])


def test_dumps_links_closed_segments_and_copies_open_ones(tmp_path, monkeypatch):
    rb, _ = pruned(tmp_path / "videos")
    rb.extend(rollout([100])[:45])
    flushed, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: flushed.add(os.fstat(file).st_ino) or fsync(file))
    rb.dumps(tmp_path / "checkpoint")

    assert [path.stat().st_nlink for path in carried(tmp_path / "checkpoint")] == [2, 2, 1]
    assert {path.stat().st_ino for path in (tmp_path / "checkpoint/storage").rglob("*")} <= flushed


def test_on_another_file_system_each_segment_is_copied_once(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)
    rb, _ = pruned(tmp_path / "videos")
    rb.extend(rollout([100])[:45])
    inodes = []
    for _ in range(2):
        rb.dumps(tmp_path / "checkpoint")
        inodes.append([path.stat().st_ino for path in carried(tmp_path / "checkpoint")])
    remove(tmp_path / "videos")

    assert inodes[0][:2] == inodes[1][:2]
    check_saved(tmp_path / "checkpoint", 0)


def test_saving_to_one_path_keeps_one_checkpoints_worth(tmp_path):
    raw = ReplayBuffer(storage=LazyTensorStorage(50))
    train(raw, 0, 2)
    raw.dumps(tmp_path / "checkpoint")
    rb, _ = pruned(tmp_path / "videos")
    for first in range(0, 1500, 300):
        train(rb, first, 2)
        rb.dumps(tmp_path / "checkpoint")

    assert (
        len(carried(tmp_path / "checkpoint")) <= 5
        and len(videos(tmp_path / "videos")) <= MOST_FILES
    )
    assert not list(tmp_path.rglob("pixels.memmap"))
    check_saved(tmp_path / "checkpoint", 1200)


@pytest.mark.parametrize("rows_written", [False, True])
def test_a_save_that_is_killed_leaves_the_frames_of_the_last_one_whole(tmp_path, rows_written):
    class Dying(rl.TensorStorageCheckpointer):
        def dumps(self, storage, path):
            if rows_written:
                super().dumps(storage, path)
            os.kill(os.getpid(), signal.SIGKILL)

    def job():
        rb, _ = pruned(tmp_path / "videos")
        train(rb, 0, 2)
        rb.dumps(tmp_path / "checkpoint")
        shutil.copytree(tmp_path / "checkpoint", tmp_path / "before")
        train(rb, 500, 2)
        rb.storage.checkpointer = Dying()
        rb.dumps(tmp_path / "checkpoint")

    killed_after(job)
    remove(tmp_path / "videos")

    now = {path.name for path in carried(tmp_path / "checkpoint")}
    assert {path.name for path in carried(tmp_path / "before")} <= now
    check_saved(tmp_path / "checkpoint", 500 * rows_written)


def test_a_save_whose_frames_are_gone_leaves_the_last_one_alone(tmp_path):
    rb, _ = pruned(tmp_path / "videos")
    train(rb, 0, 2)
    rb.dumps(tmp_path / "checkpoint")
    train(rb, 500, 2)
    videos(tmp_path / "videos")[-2].unlink()
    with pytest.raises(lazyclip.VideoNotFoundError, match="are missing"):
        rb.dumps(tmp_path / "checkpoint")

    check_saved(tmp_path / "checkpoint", 0)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


HARM = {
    "a segment is missing": lambda path: carried(path)[1].unlink(),
    "a segment is cut short": lambda path: os.truncate(carried(path)[1], 600),
    "a packet is damaged": lambda path: flip(carried(path)[0]),
    "an index is cut short": lambda path: os.truncate(carried(path)[1].with_suffix(".idx"), 400),
    "the manifest is damaged": lambda path: next(path.rglob("frames.json")).write_text("{"),
    "all frames are missing": lambda path: shutil.rmtree(path / "storage" / "lazyclip-frames"),
    "TorchRL's last file is missing": lambda path: (path / "buffer_metadata.json").unlink(),
}


@pytest.mark.parametrize("before", [0, 20])
@pytest.mark.parametrize("harm", HARM)
def test_a_load_that_fails_leaves_the_buffer_as_it_was(tmp_path, harm, before):
    def prioritized(**options):
        return rl.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, **options)

    saver, _ = pruned(tmp_path / "old", kind=prioritized)
    train(saver, 0, 2)
    saver.dumps(tmp_path / "checkpoint")
    remove(tmp_path / "old")
    HARM[harm](tmp_path / "checkpoint")
    rb, _ = pruned(tmp_path / "new", kind=prioritized, offsets=[-1, 0])
    steps = rollout([40], 500)
    for batch in steps[:before].split(10) if before else ():
        rb.extend(batch)
    with pytest.raises((LazyClipError, FileNotFoundError), match="checkpoint"):
        rb.loads(tmp_path / "checkpoint")

    assert len(rb) == rb.write_count == before
    rb.extend(steps[before:])
    assert rb[:]["number"].tolist() == steps["number"].tolist()
    check_windows(rb[:], [-1, 0])
    check_windows(rb.sample(200), [-1, 0])


@pytest.mark.parametrize("form", ["directory", "archive"])
def test_torchrls_rotation_keeps_the_best_checkpoint(tmp_path, form):
    rotation = CheckpointRotation(tmp_path / "saves", keep_last=1, keep_best=("reward", "max"))
    rb, _ = pruned(tmp_path / "videos")
    for step, reward in enumerate([1, 9, 2, 3, 4, 5]):
        train(rb, 100 * step, 2)
        rotation.save(Checkpoint(format=form, buffer=rb), step=step, metadata={"reward": reward})
    assert len(videos(tmp_path / "videos")) <= MOST_FILES
    Checkpoint(buffer=rb).load(rotation.best())

    check(rb[:])
    assert rb[:]["number"].min() == 100


def test_a_crash_loop_does_not_fill_the_disk(tmp_path):
    def attempt():
        rb, _ = pruned(tmp_path / "videos", grace_seconds=0)
        if number:
            rb.loads(tmp_path / "checkpoint")
            check(rb[:])
        train(rb, 300 * number, 2)
        rb.dumps(tmp_path / "checkpoint")
        train(rb, 300 * number + 100, 3)
        return rb

    for number in range(6):  # noqa: B007
        killed_after(attempt)
        assert len(carried(tmp_path)) <= 2 * MOST_FILES
    assert len(list(tmp_path.rglob("*.lease"))) == 1


def test_the_windows_of_an_open_episode_end_where_it_was_saved(tmp_path):
    rb, _ = pruned(tmp_path / "videos", offsets=[0, 3])
    steps = rollout([200])
    rb.extend(steps[: SEGMENT - 1])
    rb.dumps(tmp_path / "checkpoint")
    rb.extend(steps[SEGMENT - 1 :])
    rb.loads(tmp_path / "checkpoint")

    check_windows(rb[:].set("last", torch.full([SEGMENT - 1], SEGMENT - 1)), [0, 3])


def test_a_memmap_storage_that_is_its_own_checkpoint(tmp_path):
    def in_place():
        storage = LazyMemmapStorage(50, scratch_dir=tmp_path / "run" / "storage")
        return buffer(None, storage=storage, segment_frames=SEGMENT)[0]

    def job():
        train(rb := in_place(), 0, 2)
        rb.dumps(tmp_path / "run")
        train(rb, 500, 4)
        return rb

    killed_after(job)
    (rb := in_place()).loads(tmp_path / "run")

    check(rb[:])
    assert rb[:]["number"].min() > 500


def test_prefetched_references_are_drawn_again_after_a_load(tmp_path):
    rb, _ = pruned(tmp_path / "old", decode=False, prefetch=2)
    train(rb, 0, 2)
    rb.sample()
    state = rb.state_dict()
    remove(tmp_path / "old")
    rb, _ = pruned(tmp_path / "new", decode=False, prefetch=2)
    rb.load_state_dict(state)

    check(RecordVideoTransform(in_keys=["pixels"])(rb.sample()))


def test_a_recorder_pickled_alone_is_its_options(tmp_path):
    rb, recorder = pruned(tmp_path / "videos")
    train(rb, 0, 2)
    before, saved = sorted(tmp_path.rglob("*")), pickle.dumps(recorder)
    assert len(saved) < 3000 and not recorder.state_dict() and sorted(tmp_path.rglob("*")) == before

    remove(tmp_path / "videos")
    pickle.loads(saved)
    assert not list(tmp_path.iterdir())


# Adopting raw pixels.


def raw_ring(storage, has_next=True, transform=None):
    """It has wrapped round in the middle of an episode."""
    raw = ReplayBuffer(storage=storage, transform=transform)
    steps = rollout([20, 60])
    steps = steps if has_next else steps.exclude(NEXT)
    for batch in steps[:70].split(7):
        raw.extend(batch)
    return raw, steps


@pytest.mark.parametrize("written_before", [False, True])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("way", ["dumps", "state_dict", "archive"])
def test_a_checkpoint_of_raw_pixels_loads_into_a_recorded_buffer(
    tmp_path, way, storage, written_before
):
    raw, steps = raw_ring(LazyTensorStorage(50))
    save(raw, way, tmp_path / "checkpoint")
    rb, _ = buffer(None, storage=storage(50), offsets=[-1, 0])
    if written_before:
        train(rb, 500, 1)
    load(rb, way, tmp_path / "checkpoint")
    remove(tmp_path / "checkpoint")

    assert isinstance(rb.storage[0]["pixels"], lazyclip.VideoClipRef)
    assert torch.equal(rb[:]["number"], raw[:]["number"])
    check_windows(rb[:], [-1, 0])
    rb.extend(steps[70:])
    assert torch.equal(rb[:][NEXT][:, 1], frames(rb[:]["number"] + 1))


@pytest.mark.parametrize("way", ["dumps", "state_dict"])
def test_the_other_transforms_of_a_raw_buffer_get_their_state(tmp_path, way):
    def norm(loc):
        return ObservationNorm(loc, 1.0, in_keys=["number"], out_keys=["shifted"])

    raw, _ = raw_ring(LazyTensorStorage(50), transform=norm(7.0))
    save(raw, way, tmp_path / "checkpoint")
    transform = Compose(RecordVideoTransform(in_keys=["pixels"]), norm(0.0))
    rb = load(
        ReplayBuffer(storage=LazyTensorStorage(50), transform=transform),
        way,
        tmp_path / "checkpoint",
    )

    assert (rb[:] == raw[:]).all()


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("storage", ["tensor", "list", "memmap", "temporary memmap"])
def test_a_recorder_added_to_a_filled_buffer_takes_over_its_rows(tmp_path, storage, has_next):
    storage = {
        "tensor": lambda: LazyTensorStorage(50),
        "list": lambda: rl.LazyStackStorage(50),
        "memmap": lambda: LazyMemmapStorage(50, scratch_dir=tmp_path / "rows"),
        "temporary memmap": lambda: LazyMemmapStorage(50),
    }[storage]()
    rb, steps = raw_ring(storage, has_next)
    rb.insert_transform(0, RecordVideoTransform(in_keys=["pixels"], offsets=[-1, 0]))
    assert isinstance(rb.storage[0]["pixels"], lazyclip.VideoClipRef)
    rb.extend(steps[70:])

    rows = rb[:]
    assert sorted(rows["number"].tolist()) == steps[30:]["number"].tolist()
    assert torch.equal(rows["pixels"], frames(rows["number"][:, None] + torch.tensor([-1, 0])))
    assert not list(tmp_path.rglob("pixels.memmap"))


def test_environments_in_a_two_dimensional_storage_are_taken_over():
    rb = ReplayBuffer(storage=LazyTensorStorage(60, ndim=2))
    rb.extend(torch.stack([rollout([9, 11]), rollout([20], 100)]))
    rb.append_transform(RecordVideoTransform(in_keys=["pixels"], offsets=[-1, 0]))

    assert rb[:].shape == (2, 20)
    check_windows(rb[:], [-1, 0])


def test_a_users_files_of_raw_pixels_are_left_as_they_are(tmp_path):
    steps = rollout([20])
    steps.memmap(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    rb, _ = buffer(None, storage=rl.TensorStorage(TensorDict.load_memmap(tmp_path)))
    train(rb, 500, 1)

    check(rb[:])
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_buffer_that_can_not_be_taken_over_stays_raw():
    rb = ReplayBuffer(storage=LazyTensorStorage(9))
    rb.extend(steps := TensorDict(pixels=torch.ones(4, 5, 8, 8), batch_size=[4]))
    with pytest.raises(lazyclip.UsageError, match="size="):
        rb.insert_transform(0, RecordVideoTransform(in_keys=["pixels"], size=(4, 4)))

    assert (rb[:] == steps).all()


@pytest.mark.slow
def test_a_buffer_that_only_decodes_gets_the_frames_in_a_fresh_process(tmp_path):
    rb, _ = buffer(None, 9)
    rb.extend(rollout([9]))
    rb.dumps(tmp_path)
    torch.save(rb[:]["pixels"], tmp_path / "expected.pt")
    del rb
    script = """
import sys, torch, lazyclip, torchrl.data as rl
transform = lazyclip.DecodeVideoTransform(in_keys=["pixels"])
rb = rl.ReplayBuffer(storage=rl.LazyTensorStorage(9), transform=transform)
rb.loads(sys.argv[1])
assert rb.storage[0]["pixels"].source != sys.argv[2]
assert torch.equal(rb[:]["pixels"], torch.load(sys.argv[1] + "/expected.pt"))
"""
    manifest = json.loads((tmp_path / "storage" / "lazyclip-frames" / "frames.json").read_text())
    subprocess.run([sys.executable, "-c", script, tmp_path, *manifest["folders"]], check=True)


# Saving beside writers.


def test_the_index_that_a_killed_writer_began_is_not_missed_on_loading(tmp_path):
    rb, _ = pruned(tmp_path / "a")
    rb.extend(rollout([25])[: SEGMENT - 2])
    (last,) = videos(tmp_path / "a")
    last.with_name(last.name.replace("000000.mkv", "000001.idx")).touch()
    rb.dumps(tmp_path / "saved")

    check_saved(tmp_path / "saved", 0)


@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_rows_that_arrive_while_the_file_is_written_are_not_in_it(tmp_path, way):
    rb, recorder = pruned(tmp_path)
    train(rb, 0, 2)

    class SlowDisk(io.BytesIO):
        def write(self, data):
            if self.tell() < 100:
                (thread := threading.Thread(target=train, args=(rb, 500, 2))).start()
                thread.join()
            return super().write(data)

    torch.save(rb if way == "pickle" else rb.state_dict(), file := SlowDisk())
    train(rb)
    recorder.prune()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    rb = loaded if way == "pickle" else rb.load_state_dict(loaded) or rb

    check(rb[:])
    assert rb[:]["number"].max() < 100


@pytest.mark.parametrize("way", ["dumps", "state_dict"])
def test_rows_that_another_process_writes_during_a_save_keep_their_frames(tmp_path, way):
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()

    def midway():
        ours.send("write")
        assert ours.poll(60) and ours.recv()

    class Slow(LazyMemmapStorage):
        def dumps(self, path):
            midway()
            super().dumps(path)

        def state_dict(self):
            midway()
            return super().state_dict()

    def work():
        recorder.prune_with(rb, grace_seconds=0)
        theirs.recv()
        train(rb, 500, 4)
        theirs.send("written")

    rb, recorder = pruned(tmp_path / "videos", storage=Slow(50), grace_seconds=0)
    train(rb, 0, 2)
    (worker := fork.Process(target=work)).start()
    save(rb, way, tmp_path / "checkpoint")
    worker.join()
    train(rb)
    recorder.prune()

    check(load(rb, way, tmp_path / "checkpoint")[:])
    assert 500 < rb[:]["number"].min() < 1000
