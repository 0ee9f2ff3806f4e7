"""Pruning keeps the folder small, and never takes a frame that something needs."""

import copy
import gc
import itertools
import multiprocessing
import pickle
import shutil
import socket
import sys
import threading
import time
import warnings

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.envs import Compose

import lazyclip
from lazyclip import DamagedVideoError, RecordVideoTransform, UsageError, VideoNotFoundError
from lazyclip._sources.recording import _segments, _tables
from lazyclip._torchrl import storage as storages
from tests._torchrl.recorder.rollouts import buffer, check, check_windows, disk, rollout, videos
from tests._torchrl.recorder.training import MOST_FILES, SEGMENT, killed_after, pruned, train

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:The buffer is writing over")


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage])
def test_disk_use_stays_bounded_as_the_ring_wraps(tmp_path, storage):
    rb, _ = pruned(tmp_path, storage=storage(50), kind=TensorDictReplayBuffer)
    for batch in rollout([25] * 14).split(10):
        rb.extend(batch)
        check(rb[:])
        assert len(videos(tmp_path)) <= MOST_FILES
    assert len(list(tmp_path.glob("*.idx"))) == len(videos(tmp_path))


@pytest.mark.parametrize(("cached", "options"), [(_tables, {}), (_segments, {"cache_bytes": 9999})])
def test_the_indexes_of_pruned_segments_leave_memory(tmp_path, cached, options):
    rb, _ = pruned(tmp_path, **options)
    cache = cached()
    cache.clear()
    for batch in rollout([25] * 40).split(10):
        rb.extend(batch)
        check(rb[:])
        assert 0 < cache.weight <= 2 * MOST_FILES * (2048 + 20 * SEGMENT)


def test_nothing_is_deleted_unless_asked(tmp_path):
    rb, recorder = buffer(tmp_path, 50, segment_frames=SEGMENT)
    train(rb)
    size = sum(path.stat().st_size for path in tmp_path.glob("pixels-*"))
    assert len(videos(tmp_path)) == 11
    with pytest.raises(UsageError, match="prune_with"):
        recorder.prune()

    recorder.prune_with(rb)
    assert recorder.prune() == size - sum(path.stat().st_size for path in tmp_path.glob("pixels-*"))
    assert len(videos(tmp_path)) <= 5
    check(rb[:])


def test_the_oldest_row_keeps_the_frames_of_its_window(tmp_path):
    rb, _ = pruned(tmp_path, capacity=5, offsets=[-45, 0], segment_frames=4)
    for batch in rollout([150]).split(5):
        rb.extend(batch)
        check_windows(rb[:], [-45, 0])
    assert len(videos(tmp_path)) < 20


def test_rollouts_that_never_finish_do_not_pile_up(tmp_path):
    rb, _ = pruned(tmp_path)
    for first in range(0, 600, 20):
        rb.extend(rollout([15], first)[:10])

    check(rb[:])
    assert len(videos(tmp_path)) <= 9


def test_a_writer_that_keeps_old_rows_keeps_their_frames(tmp_path):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], segment_frames=SEGMENT)
    writer = TensorDictMaxValueWriter(rank_key="rank")
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), writer=writer, transform=recorder)
    recorder.prune_with(rb)
    steps = rollout([25] * 12)
    steps["rank"] = (steps["number"] % 150 == 3) + torch.rand(300)
    for batch in steps.split(10):
        rb.extend(batch)
    recorder.prune()

    check(rb[:])
    assert 3 in rb[:]["number"] and len(videos(tmp_path)) <= 12


@pytest.mark.parametrize("prefetch", [None, 1])
def test_a_batch_that_was_drawn_but_not_yet_decoded_keeps_its_frames(tmp_path, prefetch):
    drawn, go_on, batches = threading.Event(), threading.Event(), []

    def stall(batch):
        if threading.current_thread() is not threading.main_thread():
            drawn.set()
            go_on.wait(60)
        return batch

    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], segment_frames=SEGMENT)
    rb = ReplayBuffer(
        storage=LazyTensorStorage(50),
        transform=Compose(stall, recorder),
        batch_size=16,
        prefetch=prefetch,
    )
    recorder.prune_with(rb)
    train(rb, 0, 2)
    thread = threading.Thread(target=lambda: batches.append(rb.sample()))
    if prefetch:
        rb.sample()
    else:
        thread.start()
    assert drawn.wait(60)
    train(rb)
    recorder.prune()
    go_on.set()
    batch = rb.sample() if prefetch else thread.join() or batches[0]

    check(batch)
    assert batch["number"].max() < 1000
    rb.synchronize()
    recorder.prune()
    assert len(videos(tmp_path)) <= MOST_FILES


def test_rows_that_are_recorded_but_not_yet_stored_keep_their_frames(tmp_path):
    rb, recorder = pruned(tmp_path)
    recorded, go_on = threading.Event(), threading.Event()

    def slow_writer():
        rows = recorder.inv(rollout([45], 3000))
        recorded.set()
        go_on.wait(60)
        rb.extend(rows)

    thread = threading.Thread(target=slow_writer)
    thread.start()
    assert recorded.wait(60)
    train(rb)
    recorder.prune()
    go_on.set()
    thread.join()

    check(rb[:])


def test_threads_write_and_sample_while_the_ring_wraps(tmp_path):
    rb, _ = pruned(tmp_path, prefetch=3, segment_frames=5)
    train(rb, 0, 2)
    writers = [threading.Thread(target=train, args=(rb, first)) for first in (1000, 2000)]
    for thread in writers:
        thread.start()
    while any(thread.is_alive() for thread in writers):
        check(rb.sample())

    check(rb[:])
    assert rb.write_count == 450


def test_sampled_references_last_for_the_grace_period(tmp_path, monkeypatch):
    rb, recorder = pruned(tmp_path, decode=False)
    learner = RecordVideoTransform(tmp_path, in_keys=["pixels"])
    train(rb, 0, 2)
    early, unread = rb[:5].clone(), rb[22:27].clone()
    train(rb)
    recorder.prune()
    check(learner(early))

    later = time.monotonic() + 31
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert recorder.prune() > 0
    for rows in early, unread:
        with pytest.raises(VideoNotFoundError):
            learner(rows)


def test_a_copy_of_the_buffer_keeps_its_frames(tmp_path):
    rb, _ = pruned(tmp_path)
    train(rb, 0)
    twin = copy.deepcopy(rb)
    twin.extend(rollout([30], 500))
    train(rb)
    check(twin[:])

    twin.transform[0].prune_with(twin)
    train(twin, 2000)
    check(rb[:])
    check(twin[:])


def test_buffers_can_share_a_folder(tmp_path):
    (one, _), (other, _) = pruned(tmp_path), pruned(tmp_path)
    train(one, 0)
    train(other)
    train(one, 2000)

    check(one[:])
    check(other[:])
    assert len(videos(tmp_path)) <= 2 * MOST_FILES


def test_a_recorder_in_two_buffers_prunes_each_apart(tmp_path):
    one, recorder = pruned(tmp_path)
    other = ReplayBuffer(storage=LazyTensorStorage(50), transform=recorder)
    train(other, 0)
    theirs = set(videos(tmp_path))
    train(one)
    assert theirs <= set(videos(tmp_path))
    recorder.prune_with(other)
    recorder.prune()

    check(one[:])
    check(other[:])
    assert len(videos(tmp_path)) <= 10


def test_a_finished_run_is_left_alone_even_if_rows_were_copied_from_it(tmp_path):
    demos, recorder = buffer(tmp_path, segment_frames=SEGMENT)
    train(demos, 0, 2)
    rows = demos.storage[:].clone()
    del demos, recorder
    gc.collect()

    rb, recorder = pruned(tmp_path)
    rb.extend(rows)
    recorder.prune()
    check(rb[:])
    train(rb)

    check(recorder(rows))


def test_rows_copied_from_a_live_buffer_keep_their_frames(tmp_path):
    source, _ = pruned(tmp_path)
    train(source, 0, 2)
    kept, _ = buffer(tmp_path)
    kept.extend(source.storage[:].clone())
    train(source)

    check(kept[:])


def test_a_storage_that_is_opened_again_has_its_old_segments_pruned(tmp_path):
    folder = tmp_path / "videos"
    rb, recorder = pruned(folder, storage=LazyMemmapStorage(50, scratch_dir=tmp_path / "rows"))
    train(rb, 0, 2)
    old = set(videos(folder))
    del rb, recorder
    gc.collect()

    rb, _ = pruned(folder, storage=TensorStorage(TensorDict.load_memmap(tmp_path / "rows")))
    check(rb[:])
    train(rb)

    assert not old & set(videos(folder))


def test_what_copies_record_and_send_is_pruned_once_it_has_arrived(tmp_path):
    recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], segment_frames=SEGMENT)
    sender, recorder = (pickle.loads(pickle.dumps(recorder)) for _ in range(2))
    rb = ReplayBuffer(storage=LazyTensorStorage(50), transform=recorder)
    recorder.prune_with(rb)
    queue = [sender.inv(batch) for batch in rollout([25] * 12).split(10)]
    for rows in queue:
        rb.extend(rows)
        check(rb[:])

    assert len(videos(tmp_path)) <= MOST_FILES


def test_files_that_the_recorder_did_not_write_are_never_deleted(tmp_path, episodes):
    rb, recorder = pruned(tmp_path)
    train(rb, 0, 2)
    first, second, *_ = videos(tmp_path)
    lookalike = first.with_name(first.name.replace("000000.mkv", "000900.mkv"))
    strangers = [
        shutil.copy(episodes[0], tmp_path / "holiday.mkv"),
        shutil.copy(first, tmp_path / f"best-{first.name}"),
        shutil.copy(first, lookalike),
        shutil.copy(first.with_suffix(".idx"), lookalike.with_suffix(".idx")),
        shutil.copy(episodes[0], second),
    ]
    train(rb)
    recorder.close()
    rb.empty()
    recorder.prune()

    assert not first.exists() and all(path.exists() for path in strangers)


def test_a_damaged_hold_stops_pruning(tmp_path):
    rb, _ = pruned(tmp_path)
    train(rb, 0, 2)
    before = set(videos(tmp_path))
    (tmp_path / "holds" / "0123456789.lease").write_text("{")

    with pytest.raises(DamagedVideoError, match="none were pruned"):
        train(rb)
    assert before <= set(videos(tmp_path))


def test_prune_with_needs_the_recorders_own_buffer(tmp_path):
    (one, _), (_, recorder) = buffer(tmp_path), buffer(tmp_path)
    for wrong in one, one.storage:
        with pytest.raises(UsageError, match="this very transform"):
            recorder.prune_with(wrong)


@pytest.mark.parametrize("how", ["same", "pickle", "clone"])
def test_ranks_that_were_handed_one_recorder_are_different_owners(tmp_path, how):
    folder, fork = tmp_path / "videos", multiprocessing.get_context("fork")
    handed = RecordVideoTransform(folder, in_keys=["pixels"], segment_frames=SEGMENT, codec="delta")
    gate = fork.Barrier(2, timeout=60)

    def rank(number):
        copied = {"same": lambda: handed, "clone": handed.clone}
        recorder = copied.get(how, lambda: pickle.loads(pickle.dumps(handed)))()
        storage = LazyMemmapStorage(50, scratch_dir=tmp_path / f"rows{number}")
        rb = ReplayBuffer(storage=storage, transform=recorder)
        recorder.prune_with(rb, grace_seconds=0)
        for save in range(1 + 3 * number):
            train(rb, 1000 * number + 100 * save, 2)
            rb.dumps(tmp_path / f"checkpoint{number}")
        train(rb, 2000 + 500 * number, 4)
        gate.wait()
        recorder.prune()
        gate.wait()
        check(rb[:])
        rb.loads(tmp_path / f"checkpoint{number}")
        check(rb[:])

    ranks = [fork.Process(target=rank, args=(number,)) for number in range(2)]
    for call in "start", "join":
        for process in ranks:
            getattr(process, call)()

    assert [process.exitcode for process in ranks] == [0, 0]


@pytest.mark.parametrize("keeps_count", [False, True])
def test_emptying_frees_disk(tmp_path, keeps_count):
    rb, _ = pruned(tmp_path)
    for first in range(0, 600, 60):
        rb.extend(rollout([50], first))
        check(rb.sample())
        rb.empty(empty_write_count=not keeps_count)
        assert len(videos(tmp_path)) <= 3


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_assigning_by_index_frees_disk(tmp_path, storage):
    rb, _ = pruned(tmp_path, storage=storage(20), kind=TensorDictReplayBuffer)
    rb.extend(rollout([20]))
    for first in range(100, 400, 30):
        rb[:] = rb[:].update(rollout([20], first))

    check(rb[:])
    assert rb[0]["number"] == 370 and len(videos(tmp_path)) <= MOST_FILES


def test_a_memmap_storage_keeps_its_frames_until_it_is_deleted(tmp_path):
    folder, rows = tmp_path / "videos", tmp_path / "rows"
    killed_after(lambda: train(pruned(folder, storage=LazyMemmapStorage(50, scratch_dir=rows))[0]))
    theirs = set(videos(folder))
    rb, recorder = pruned(folder)
    train(rb, 0, 4)
    check(recorder(TensorDict.load_memmap(rows)))

    shutil.rmtree(rows)
    recorder.prune()
    assert not theirs & set(videos(folder))


def test_a_deleted_memmap_storage_lets_go_of_frames_in_other_folders(tmp_path):
    folder, rows = tmp_path / "videos", tmp_path / "rows"
    rb, recorder = pruned(folder)
    train(rb)
    lent, references = set(videos(folder)), rb.storage[:].clone()
    storage = LazyMemmapStorage(50, scratch_dir=rows)
    killed_after(lambda: pruned(tmp_path / "other", storage=storage)[0].extend(references))
    train(rb)
    recorder.prune()
    check(recorder(TensorDict.load_memmap(rows)))

    shutil.rmtree(rows)
    recorder.prune()
    assert not lent & set(videos(folder))


def test_wrapping_round_without_pruning_warns_once(tmp_path):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", lazyclip.LazyClipWarning)
        train(pruned(tmp_path)[0], episodes=4)
        rb, _ = buffer(tmp_path, 50, codec="delta")
        train(rb, episodes=2)
        check(rb[:])
        assert not given
        train(rb, episodes=6)

    assert ["Call recorder.prune_with(buffer)" in str(one.message) for one in given] == [True]


def test_pruning_a_list_storage_reads_each_row_once(tmp_path, monkeypatch):
    rb, recorder = pruned(tmp_path, storage=ListStorage(400), kind=TensorDictReplayBuffer)
    rb.extend(rollout([400]))
    recorder.prune()
    first, read, joined = videos(tmp_path)[0], [], storages._joined
    monkeypatch.setattr(storages, "_joined", lambda refs: read.extend(refs) or joined(refs))
    train(rb)
    recorder.prune()

    assert len(read) == 200 and not first.exists()


def interrupted(call, after):
    """Whether Ctrl-C came, as the code of pruning began or left its `after`th function."""
    events = itertools.count()
    watched = "storage_recorder", "pruner", "leases", "listing", "holds", "checkpoints"

    def watch(frame, event, _):
        name = frame.f_globals.get("__name__", "").rpartition(".")[2]
        plain = frame.f_code.co_name.isidentifier() and frame.f_code.co_name != "release"
        if event in ("call", "c_return") and name in watched and plain and next(events) == after:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("during", ["extend", "state_dict"])
def test_ctrl_c_at_any_moment_leaves_pruning_working(tmp_path, during):
    rb, recorder = pruned(tmp_path, capacity=20)
    batches = (rollout([20], 30 * number) for number in itertools.count())
    for after in itertools.count(0, 9):
        rb.extend(next(batches))
        call = rb.state_dict if during == "state_dict" else lambda: rb.extend(next(batches))
        if not interrupted(call, after) and after > 50:
            break
        check(rb[::5])

    def go_on():
        for _ in range(3):
            rb.extend(next(batches))
            rb.state_dict()
        recorder.prune()

    (thread := threading.Thread(target=go_on, daemon=True)).start()  # No lock was left held.
    thread.join(60)
    assert not thread.is_alive() and len(videos(tmp_path)) <= MOST_FILES
    check(rb[:])


def test_a_fork_that_only_samples_is_not_told_to_prune(tmp_path):
    rb, _ = pruned(tmp_path)
    rb.extend(rollout([30]))
    rb.extend(rollout([30], 100))

    def sample():
        warnings.simplefilter("error", lazyclip.LazyClipWarning)
        check(rb.sample())

    worker = multiprocessing.get_context("fork").Process(target=sample)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def needed_bytes(folder, batches, **options):
    """The disk that these rows take if nothing else is recorded."""
    rb, recorder = buffer(folder, 10**5, codec="delta", **options)
    for batch in batches:
        rb.extend(batch)
    recorder.close()
    return disk(folder)


@pytest.mark.parametrize(("capacity", "environments"), [(100, 1), (600, 1), (1200, 16)])
def test_disk_stays_within_three_times_what_consecutive_rows_need(tmp_path, capacity, environments):
    length = 5 * capacity // environments
    steps = torch.stack([rollout([length], 300 * env) for env in range(environments)])
    batches = [batch.reshape(-1) for batch in steps.split(10, 1)]
    rb, recorder = buffer(tmp_path / "ring", capacity, codec="delta")
    recorder.prune_with(rb)
    most = max(rb.extend(batch).numel() and disk(tmp_path / "ring") for batch in batches)

    check(rb[:])
    assert most <= 3 * needed_bytes(tmp_path / "alone", batches[-len(batches) // 5 :])


@pytest.mark.parametrize(
    ("storage", "options"),
    [
        (LazyTensorStorage, {"codec": "delta"}),
        (LazyMemmapStorage, {"codec": "h264"}),
        (ListStorage, {"codec": "h264", "crf": 20}),
    ],
)
def test_scattered_rows_are_moved_out_of_their_segments(tmp_path, storage, options):
    def best_rows(folder):
        writer = TensorDictMaxValueWriter(rank_key="rank")
        recorder = RecordVideoTransform(
            folder, in_keys=["pixels"], segment_frames=200, offsets=[-16, -1, 0, 16], **options
        )
        return TensorDictReplayBuffer(storage=storage(12), writer=writer, transform=recorder)

    rb, unpruned = best_rows(tmp_path / "pruned"), best_rows(tmp_path / "all")
    rb.transform[0].prune_with(rb)
    steps = rollout([130, 7, 1, 462] * 4)
    steps["rank"] = (steps["number"] % 199 == 3) + torch.rand(2400)
    for batch in steps.split(200):
        rb.extend(batch)
        unpruned.extend(batch)
    rb.transform[0].prune()

    assert (rb[:] == unpruned[:]).all()
    stored = sum(len(lazyclip.VideoClipRef.from_file(path)) for path in videos(tmp_path / "pruned"))
    assert stored <= 12 * 42 * 1.25 + 3 * 200


@pytest.mark.parametrize("its_host", ["this", "another", "this, before a restart"])
def test_a_killed_run_is_cleared_up_only_where_its_locks_can_be_seen(
    tmp_path, monkeypatch, its_host
):
    with monkeypatch.context() as patch:
        if its_host == "another":
            patch.setattr(socket, "gethostname", lambda: "node-2")
        elif its_host != "this":
            patch.setattr("lazyclip._pruning.holds._boot_id", lambda: "earlier")
        killed_after(lambda: train(rb := pruned(tmp_path)[0], 0, 2) or rb)
    theirs = set(videos(tmp_path))
    rb, recorder = pruned(tmp_path, grace_seconds=0)
    train(rb, 0, 2)
    recorder.prune()

    assert theirs and theirs & set(videos(tmp_path)) == (set() if its_host == "this" else theirs)
