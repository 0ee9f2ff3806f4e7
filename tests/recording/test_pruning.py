"""Pruning keeps the folder small, and never takes a frame that something needs."""

import copy
import gc
import pickle
import shutil
import threading
import time

import pytest
import torch
from recording.rollouts import buffer, check, check_windows, rollout, videos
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

from lazyclip import DamagedVideoError, RecordVideoTransform, UsageError, VideoNotFoundError

SEGMENT = 20
# 50 rows, their last observations, the margin kept behind them, and one round of new segments.
MOST_FILES = 7


def pruned(folder, *, keep_checkpoints=None, grace_seconds=None, **options):
    rb, recorder = buffer(folder, **{"capacity": 50, "segment_frames": SEGMENT, **options})
    recorder.prune_with(rb, keep_checkpoints=keep_checkpoints, grace_seconds=grace_seconds)
    return rb, recorder


def train(rb, first=1000, episodes=8):
    for batch in rollout([25] * episodes, first).split(10):
        rb.extend(batch)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage])
def test_disk_use_stays_bounded_as_the_ring_wraps(tmp_path, storage):
    rb, _ = pruned(tmp_path, storage=storage(50), kind=TensorDictReplayBuffer)
    for batch in rollout([25] * 14).split(10):
        rb.extend(batch)
        check(rb[:])
        assert len(videos(tmp_path)) <= MOST_FILES
    assert len(list(tmp_path.glob("*.idx"))) == len(videos(tmp_path))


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


def save_and_restore(way, rb, path):
    """Save `rb`, and return a function that loads the checkpoint into a buffer."""
    if way == "dumps":
        rb.dumps(path)
        return lambda into: into.loads(path) or into
    if way == "state_dict":
        torch.save(rb.state_dict(), path)
        return lambda into: into.load_state_dict(torch.load(path, weights_only=False)) or into
    saved = pickle.dumps(rb)
    return lambda into: pickle.loads(saved)


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle"])
def test_a_checkpoint_gives_its_exact_pixels_after_more_training(tmp_path, way, fresh):
    folder = tmp_path / "videos"
    rb, recorder = pruned(folder)
    train(rb, 0)
    saved, load = rb[:]["number"].clone(), save_and_restore(way, rb, tmp_path / "checkpoint")
    train(rb, episodes=16)
    recorder.prune()
    assert len(videos(folder)) <= 2 * MOST_FILES

    for _ in range(2):
        rb = load(pruned(folder)[0] if fresh else rb)
        check(rb[:])
        assert torch.equal(rb[:]["number"], saved)
        train(rb, 2000)
        check(rb[:])


def test_a_checkpoint_keeps_what_the_windows_of_an_open_episode_come_to_see(tmp_path):
    rb, recorder = pruned(tmp_path / "videos", offsets=[0, 3])
    steps = rollout([200])
    rb.extend(steps[: SEGMENT - 1])
    rb.dumps(tmp_path / "checkpoint")
    for batch in steps[SEGMENT - 1 :].split(SEGMENT):
        rb.extend(batch)
        rb.sample()
    recorder.prune()
    rb.loads(tmp_path / "checkpoint")

    check_windows(rb[:], [0, 3])


def test_a_checkpoint_from_before_pruning_began_is_kept(tmp_path):
    rb, recorder = buffer(tmp_path / "videos", 50, segment_frames=SEGMENT)
    train(rb, 0, 2)
    rb.dumps(tmp_path / "checkpoint")
    recorder.prune_with(rb)
    train(rb)
    rb.loads(tmp_path / "checkpoint")

    check(rb[:])


def test_only_the_latest_checkpoints_are_kept_if_so_asked(tmp_path):
    folder = tmp_path / "videos"
    rb, _ = pruned(folder, keep_checkpoints=2)
    for number in range(6):
        train(rb, 300 * number)
        rb.dumps(tmp_path / str(number))
    train(rb, 3000)
    assert len(videos(folder)) <= 4 * MOST_FILES

    for number in 3, 4, 5:  # The last does not count yet.
        other, _ = buffer(folder, 50)
        other.loads(tmp_path / str(number))
        check(other[:])
    with pytest.raises(VideoNotFoundError, match="keep_checkpoints has released"):
        other.loads(tmp_path / "2")


def test_restarts_from_a_checkpoint_do_not_pile_up(tmp_path):
    folder = tmp_path / "videos"
    for restart in range(5):
        rb, recorder = pruned(folder, keep_checkpoints=1)
        if restart:
            rb.loads(tmp_path / "checkpoint")
            check(rb[:])
        train(rb, 500 * restart, 4)
        rb.dumps(tmp_path / "checkpoint")
        train(rb, 500 * restart + 200, 4)
        del rb, recorder
        gc.collect()

    assert len(videos(folder)) <= 2 * MOST_FILES


def test_loading_a_checkpoint_does_not_prune_the_run_that_is_still_going(tmp_path):
    folder = tmp_path / "videos"
    trainer, _ = pruned(folder)
    for name in "ab":
        train(trainer, 0)
        trainer.dumps(tmp_path / name)
    train(trainer, 500)
    other, recorder = pruned(folder, keep_checkpoints=0)
    other.loads(tmp_path / "b")
    train(other)
    recorder.prune()

    check(trainer[:])
    trainer.loads(tmp_path / "a")
    check(trainer[:])


def test_a_copy_of_the_buffer_keeps_its_frames(tmp_path):
    rb, _ = pruned(tmp_path, keep_checkpoints=0)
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


def test_a_damaged_checkpoint_note_stops_pruning(tmp_path):
    rb, _ = pruned(tmp_path)
    train(rb, 0, 2)
    rb.state_dict()
    before = set(videos(tmp_path))
    next(tmp_path.glob("holds/*.checkpoint")).write_text("{")

    with pytest.raises(DamagedVideoError, match="none were pruned"):
        train(rb)
    assert before <= set(videos(tmp_path))


def test_prune_with_needs_the_recorders_own_buffer(tmp_path):
    (one, _), (_, recorder) = buffer(tmp_path), buffer(tmp_path)
    for wrong in one, one.storage:
        with pytest.raises(UsageError, match="this very transform"):
            recorder.prune_with(wrong)
