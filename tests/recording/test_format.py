"""What earlier releases recorded must open in this one. Never regenerate tests/data/recording-v1.

It was recorded in /srv/run, in segments of 8 frames, from `rollout([7, 4, 9])[:17]`: the last
episode is still open, and so are the last segments. "lossy" holds `rollout([5])`, with `crf=20`.
Nor regenerate tests/data/holds-v*, which tests/data/make_holds.py describes.
"""

import pickle
import shutil

import pytest
import torch
from numbered import TESTS, numbers, play
from recording.rollouts import NEXT, buffer, check, check_windows, frames, rollout, videos
from tensordict import TensorDict

import lazyclip

STACK = [-2, 0, 1]
OPTIONS = {"in_keys": ["pixels", "wrist", "gray", "depth"], "segment_frames": 8}


def other_cameras(number):
    shown = frames(number + 100)
    depth = (shown[:, :1].int() * 250 + 7).to(torch.uint16)
    return {"wrist": shown.permute(0, 2, 3, 1), "gray": shown[:, 1], "depth": depth}


@pytest.fixture
def run(tmp_path):
    shutil.copytree(TESTS / "data" / "recording-v1", tmp_path / "run")
    lazyclip.relocate("/srv/run", tmp_path / "run")
    return tmp_path / "run"


def test_a_version_1_checkpoint_gives_its_pixels(run):
    rb, _ = buffer(run / "videos", 17, **OPTIONS)
    rb.loads(run / "checkpoint")
    got = rb[:]

    check(got)
    assert got["number"].tolist() == [*range(7), *range(8, 12), *range(13, 19)]
    for key, expected in other_cameras(got["number"]).items():
        assert got[key].dtype == expected.dtype and torch.equal(got[key], expected)


def test_a_pickled_version_1_recorder_decodes_and_records_where_its_folder_is_now(run):
    recorder = pickle.loads((run / "recorder.pkl").read_bytes())
    rows = TensorDict.load_memmap(run / "checkpoint" / "storage").clone()
    rows["last"] = rows["last"].clamp(max=19)  # As far as the open episode came.
    check_windows(recorder(rows), STACK)

    before, steps = len(videos(run / "videos")), rollout([3], 50)
    check_windows(recorder(recorder.inv(steps.update(other_cameras(steps["number"])))), STACK)
    assert len(videos(run / "videos")) == before + 4


@pytest.mark.parametrize(("keep", "left"), [(None, 12), (0, 0)])
def test_a_version_1_checkpoint_is_kept_from_pruning_until_it_is_released(run, keep, left):
    old = set(videos(run / "videos"))
    rb, recorder = buffer(run / "videos", 17, **OPTIONS)
    rb.loads(run / "checkpoint")
    recorder.prune_with(rb, keep_checkpoints=keep)
    steps = rollout([17], 50)
    rb.extend(steps.update(other_cameras(steps["number"])))
    recorder.prune()

    assert len(old) == 12 and len(old & set(videos(run / "videos"))) == left


@pytest.mark.parametrize("codec", ["h264", "vp9"])
def test_version_1_lossy_recordings(run, codec):
    rows = torch.load(run / "lossy" / f"{codec}.pt", weights_only=True)
    got = lazyclip.RecordVideoTransform(run / "lossy", in_keys=["pixels"])(rows)

    assert numbers(got["pixels"]) == [0, 1, 2, 3, 4] and numbers(got[NEXT]) == [1, 2, 3, 4, 5]


def test_version_1_segments_play(run):
    paths = sorted((run / "videos").glob("pixels-*.mkv"))
    assert [number for path in paths for number in numbers(play(path))] == list(range(20))


@pytest.fixture(params=[1, 2])
def killed_run(request, tmp_path):
    """The folder, and the version of its holds and references."""
    run = shutil.copytree(TESTS / "data" / f"holds-v{request.param}", tmp_path / "run")
    lazyclip.relocate("/srv/run", run)
    return run, request.param


def resume(run, name):
    rb, recorder = buffer(run / "videos", 6, segment_frames=32)
    rb.load_state_dict(torch.load(run / f"{name}.pt", weights_only=False))
    return rb, recorder


def check_kept(run, **checkpoints):
    lazyclip.clear_video_decoder_cache()
    reader = lazyclip.RecordVideoTransform(run / "videos", in_keys=["pixels"])
    check(reader(TensorDict.load_memmap(run / "rows").clone()))
    check(reader(torch.load(run / "borrowed.pt", weights_only=False)))
    for name, first in checkpoints.items():
        check(rows := resume(run, name)[0][:])
        assert rows["number"][0] == first


def test_pruning_keeps_all_that_a_killed_runs_holds_protect(killed_run, command):
    run, version = killed_run
    assert TensorDict.load_memmap(run / "rows")["pixels"].record[0, 4] == version
    before = set(videos(run / "videos"))
    assert "a checkpoint saved" in command("inspect", run / "videos")
    command("prune", run, "--delete")
    rb, recorder = resume(run, "newer")
    recorder.prune_with(rb)
    rb.extend(rollout([6], 500))
    recorder.prune()

    check_kept(run, older=0, newer=20, lender=200)
    # The rows that were never saved go. In version 1, the lender's checkpoint names them too.
    assert len(before - set(videos(run / "videos"))) == (version == 2)


def test_a_resumed_job_releases_a_killed_runs_checkpoints_by_their_rules(killed_run):
    run, version = killed_run
    notes, (rb, recorder) = set(run.rglob("*.checkpoint")), resume(run, "newer")
    recorder.prune_with(rb, keep_checkpoints=1)
    for first in 500, 600, 700:
        recorder.close()
        rb.extend(rollout([6], first))
        rb.state_dict()
    recorder.prune()

    check_kept(run, lender=200, **({"older": 0} if version == 2 else {}))  # It is tied.
    assert len(notes & set(run.rglob("*.checkpoint"))) == version


def test_a_run_whose_rows_were_lent_under_version_1_is_never_taken_over(tmp_path):
    run = shutil.copytree(TESTS / "data" / "holds-v1", tmp_path / "run")
    lazyclip.relocate("/srv/run", run)
    rb, recorder = resume(run, "lender")
    recorder.prune_with(rb, keep_checkpoints=0)
    rb.extend(rollout([6], 500))
    recorder.prune()

    check_kept(run)


def test_holds_from_a_newer_release_stop_pruning(tmp_path):
    rb, recorder = buffer(tmp_path)
    recorder.prune_with(rb)
    (tmp_path / "holds" / f"{'0' * 16}-1.checkpoint").write_text('{"version": 3}')
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        recorder.prune()


def test_a_pickle_names_no_class_of_ours_but_the_recorder(tmp_path):
    assert pickle.dumps(buffer(tmp_path)[1], protocol=0).count(b"clazyclip.") == 1


def test_state_from_a_newer_release_asks_for_an_upgrade(tmp_path):
    _, recorder = buffer(tmp_path)
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        recorder.set_extra_state(recorder.get_extra_state() | {"version": 2})
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        recorder.__setstate__(recorder.__getstate__() | {"_format": 2})
