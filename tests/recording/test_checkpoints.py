"""A checkpoint keeps its frames for as long as the rules say, and no longer."""

import io
import multiprocessing
import pickle
import shutil
import threading
import warnings

import pytest
import torch
from recording.rollouts import buffer, check, check_windows, rollout, videos
from recording.training import MOST_FILES, SEGMENT, killed_after, pruned, train
from torchrl.checkpoint import Checkpoint, CheckpointRotation
from torchrl.data import LazyMemmapStorage

import lazyclip
from lazyclip import LazyClipWarning, UsageError, VideoNotFoundError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:The buffer is writing over")


def check_saved(path, first):
    """Load a `dumps` into a buffer that does not prune, and check which rows it has."""
    rb, _ = buffer(path.parent / "reader", 50)
    rb.loads(path)
    lazyclip.clear_video_decoder_cache()
    check(rb[:])
    assert rb[:]["number"].min() == first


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


def test_a_save_that_is_killed_half_way_releases_nothing(tmp_path):
    def first():
        rb, _ = pruned(tmp_path / "videos", keep_checkpoints=1, grace_seconds=0)
        train(rb, 0, 2)
        rb.dumps(tmp_path / "whole")
        train(rb, 100, 4)
        return rb, rb.state_dict()

    def resumed():
        rb, recorder = pruned(tmp_path / "videos", keep_checkpoints=1, grace_seconds=0)
        rb.loads(tmp_path / "whole")
        train(rb, 500, 4)
        state = rb.state_dict()
        recorder.prune()
        return rb, state

    for job in first, resumed, resumed:
        killed_after(job)
    check_saved(tmp_path / "whole", 0)


def test_a_save_that_raises_never_counts(tmp_path):
    rb, recorder = pruned(tmp_path / "videos", keep_checkpoints=1)
    train(rb, 0, 2)
    rb.dumps(tmp_path / "whole")
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "sampler").touch()
    (tmp_path / "blocked" / "storage").touch()
    for first in 100, 200, 300:
        train(rb, first, 2)
        with pytest.raises(OSError):
            rb.dumps(tmp_path / "blocked")
    recorder.prune()

    check_saved(tmp_path / "whole", 0)


def test_the_checkpoint_that_was_resumed_from_stays_until_a_newer_one_counts(tmp_path):
    rb, recorder = pruned(tmp_path / "videos", keep_checkpoints=1)
    for name, first in ("old", 0), ("new", 100):
        train(rb, first, 2)
        rb.dumps(tmp_path / name)
    rb.loads(tmp_path / "old")
    oldest = videos(tmp_path / "videos")[0]
    for first, stays in (200, True), (300, False):
        train(rb, first, 2)
        rb.dumps(tmp_path / "next")
        recorder.prune()
        assert oldest.exists() == stays


@pytest.mark.parametrize("new_folders", [False, True])
@pytest.mark.parametrize("saves", [False, True])
def test_a_crash_loop_does_not_fill_the_disk(tmp_path, new_folders, saves):
    def attempt():
        folder = tmp_path / "videos" / str(number * new_folders)
        rb, _ = pruned(folder, keep_checkpoints=1, grace_seconds=0)
        if number:
            rb.loads(tmp_path / "checkpoint")
            check(rb[:])
        train(rb, 300 * number, 2)
        if saves or not number:
            rb.dumps(tmp_path / "checkpoint")
        train(rb, 300 * number + 100, 3)
        return rb

    counts = []
    for number in range(7):  # noqa: B007
        killed_after(attempt)
        counts.append(len(list(tmp_path.rglob("*.mkv"))))

    assert counts[-1] <= counts[3] <= 3 * MOST_FILES, counts
    assert len(list(tmp_path.rglob("*.lease"))) <= 10


def test_the_index_that_a_killed_writer_began_is_not_missed_on_loading(tmp_path):
    rb, _ = pruned(tmp_path / "a")
    rb.extend(rollout([25])[: SEGMENT - 2])
    (last,) = videos(tmp_path / "a")
    last.with_name(last.name.replace("000000.mkv", "000001.idx")).touch()
    rb.dumps(tmp_path / "saved")

    check_saved(tmp_path / "saved", 0)


def test_each_job_resumed_from_one_checkpoint_notes_it_in_its_own_folder(tmp_path):
    first, _ = pruned(tmp_path / "a")
    train(first, 0, 2)
    first.dumps(tmp_path / "of-a")
    jobs = [pruned(tmp_path / "b")[0] for _ in range(2)]
    for rb in jobs:
        rb.loads(tmp_path / "of-a")

    assert len(list((tmp_path / "b").rglob("*.checkpoint"))) == len(jobs)


def test_a_job_that_resumes_elsewhere_holds_and_prunes_the_old_folder(tmp_path):
    def resumed():
        rb, _ = pruned(tmp_path / "b", keep_checkpoints=1, grace_seconds=0)
        rb.loads(tmp_path / "of-a")
        rb.extend(rollout([10], 500))
        rb.dumps(tmp_path / "of-b")
        return rb

    def first():
        rb, _ = pruned(tmp_path / "a", keep_checkpoints=1, grace_seconds=0)
        train(rb, 0, 2)
        rb.dumps(tmp_path / "of-a")
        killed_after(resumed)
        for number in range(1, 5):
            train(rb, 1000 + 100 * number, 2)
            rb.dumps(tmp_path / "of-a")
        return rb

    killed_after(first)
    rb, recorder = pruned(tmp_path / "c", keep_checkpoints=1, grace_seconds=0)
    rb.loads(tmp_path / "of-b")
    check(rb[:])
    for number in range(3):
        train(rb, 2000 + 100 * number, 2)
        rb.dumps(tmp_path / "of-c")
    recorder.prune()

    assert not videos(tmp_path / "b") and len(videos(tmp_path / "a")) <= MOST_FILES + 2
    check_saved(tmp_path / "of-a", 1400)  # That run went on, so it has a count of its own.


@pytest.mark.parametrize("form", ["directory", "archive"])
def test_torchrls_rotation_keeps_the_best_checkpoint(tmp_path, form):
    folder = tmp_path / "videos"
    rotation = CheckpointRotation(tmp_path / "saves", keep_last=1, keep_best=("reward", "max"))
    rb, recorder = pruned(folder, keep_checkpoints=1)

    def go_on(rewards):
        for step, reward in rewards.items():
            train(rb, 100 * step, 2)
            checkpoint = Checkpoint(format=form, buffer=rb)
            path = rotation.save(checkpoint, step=step, metadata={"reward": reward})
            recorder.keep_checkpoint(path)
        recorder.prune()

    go_on(dict(enumerate([1, 9, 2, 3, 4, 5])))
    assert len(videos(folder)) <= 10
    Checkpoint(buffer=rb).load(rotation.best())
    check(rb[:])
    assert rb[:]["number"].min() == 100

    go_on({6: 3, 7: 10})
    assert len(videos(folder)) <= 5


@pytest.mark.parametrize("end", ["deleted", "replaced"])
@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle"])
def test_a_tied_checkpoint_lasts_as_long_as_its_path(tmp_path, way, end):
    def save():
        rb.dumps(path) if way == "dumps" else torch.save(saved[way](), path)
        recorder.keep_checkpoint(path)

    folder, path = tmp_path / "videos", tmp_path / "best"
    rb, recorder = pruned(folder, keep_checkpoints=None if end == "deleted" else 0)
    saved = {"state_dict": rb.state_dict, "pickle": lambda: rb}
    train(rb, 0, 2)
    save()
    its = set(videos(folder))
    train(rb, episodes=4)
    recorder.prune()
    assert its <= set(videos(folder))

    save() if end == "replaced" else shutil.rmtree(path) if way == "dumps" else path.unlink()
    recorder.prune()
    assert not its & set(videos(folder))


def test_deleting_a_tied_checkpoint_spares_an_untied_one_of_the_same_rows(tmp_path):
    rb, recorder = pruned(tmp_path / "videos")
    train(rb, 0, 2)
    rb.dumps(tmp_path / "untied")
    rb.dumps(tmp_path / "tied")
    recorder.keep_checkpoint(tmp_path / "tied")
    shutil.rmtree(tmp_path / "tied")
    train(rb)

    check_saved(tmp_path / "untied", 0)


def test_a_tied_checkpoint_is_kept_when_the_whole_run_is_moved(tmp_path, command):
    def job():
        rb, recorder = pruned(tmp_path / "run" / "videos")
        train(rb, 0, 2)
        rb.dumps(tmp_path / "run" / "best")
        recorder.keep_checkpoint(tmp_path / "run" / "best")
        return rb

    killed_after(job)
    (tmp_path / "run").rename(tmp_path / "moved")
    command("prune", tmp_path / "moved", "--ended", "--delete")

    lazyclip.relocate(tmp_path / "run", tmp_path / "moved")
    check_saved(tmp_path / "moved" / "best", 0)


def test_only_a_save_can_be_tied_to_a_path(tmp_path):
    _, recorder = pruned(tmp_path)
    with pytest.raises(UsageError, match="after saving"):
        recorder.keep_checkpoint(tmp_path / "nothing")
    with pytest.raises(UsageError, match="has not been saved or loaded"):
        recorder.keep_checkpoint(tmp_path)


def test_checkpoints_that_pile_up_warn_once(tmp_path):
    rb, _ = pruned(tmp_path)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", LazyClipWarning)
        for number in range(13):
            assert len(given) == (number >= 10)
            rb.extend(rollout([25], 30 * number))
            rb.state_dict()

    assert "10 checkpoints keep their videos" in str(given[0].message)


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
        theirs.recv()
        train(rb, 500, 4)
        theirs.send("written")

    rb, recorder = pruned(tmp_path / "videos", storage=Slow(50), grace_seconds=0)
    train(rb, 0, 2)
    (worker := fork.Process(target=work)).start()
    load = save_and_restore(way, rb, tmp_path / "checkpoint")
    worker.join()
    train(rb)
    recorder.prune()

    check(load(rb)[:])
    assert 500 < rb[:]["number"].min() < 1000


@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle"])
def test_loading_says_at_once_that_frames_are_missing(tmp_path, way):
    rb, _ = pruned(tmp_path / "videos")
    train(rb, 0, 2)
    load = save_and_restore(way, rb, tmp_path / "checkpoint")
    check(rb[:])
    (gone := videos(tmp_path / "videos")[1]).unlink()

    # An error would cost the caller all else that a pickle holds.
    says = (
        (pytest.warns, LazyClipWarning) if way == "pickle" else (pytest.raises, VideoNotFoundError)
    )
    with says[0](says[1], match=f"1 are missing, such as {gone}"):
        load(rb)


def test_what_was_read_of_a_segment_that_is_gone_does_not_break_a_checkpoint(tmp_path):
    rb, _ = pruned(tmp_path / "videos", capacity=100, offsets=[0, 1], segment_frames=32)
    steps = rollout([400])
    rb.extend(steps[:40])
    rb.dumps(tmp_path / "checkpoint")
    rb.extend(steps[40:80])
    rb[:]  # This sees the third segment half full.
    for batch in steps[80:].split(40):
        rb.extend(batch)
    rb.loads(tmp_path / "checkpoint")

    check_windows(rb[:40], [0, 1])
