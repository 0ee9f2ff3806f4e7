"""What earlier releases recorded must open in this one. Never regenerate tests/data/recording-v1.

It was recorded in /srv/run, in segments of 8 frames, from `rollout([7, 4, 9])[:17]`: the last
episode is still open, and so are the last segments. "lossy" holds `rollout([5])`, with `crf=20`.
Nor regenerate tests/data/holds-v* and checkpoints-v*, which the scripts beside them describe.
"""

import json
import pickle
import shutil

import pytest
import torch
from tensordict import TensorDict
from torchrl.checkpoint import Checkpoint
from torchrl.data import LazyStackStorage

import lazyclip
from tests._torchrl.recorder.rollouts import (
    NEXT,
    buffer,
    check,
    check_windows,
    frames,
    rollout,
    videos,
)
from tests.numbered import TESTS, numbers, play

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


def test_a_version_1_checkpoint_is_kept_from_pruning(run):
    old = set(videos(run / "videos"))
    rb, recorder = buffer(run / "videos", 17, **OPTIONS)
    rb.loads(run / "checkpoint")
    recorder.prune_with(rb)
    steps = rollout([17], 50)
    rb.extend(steps.update(other_cameras(steps["number"])))
    recorder.prune()

    assert len(old) == 12 and old <= set(videos(run / "videos"))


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
    command("prune", run, "--ended", "--delete")
    rb, recorder = resume(run, "newer")
    recorder.prune_with(rb)
    rb.extend(rollout([6], 500))
    recorder.prune()

    check_kept(run, older=0, newer=20, lender=200)
    assert before <= set(videos(run / "videos"))


def test_the_leases_of_another_host_keep_its_frames(tmp_path, command):
    run = shutil.copytree(TESTS / "data" / "holds-v3", tmp_path / "run")
    lazyclip.relocate("/srv/run", run)
    before = videos(run / "videos")
    assert "may still be going, on trainer" in command("inspect", run / "videos")
    command("prune", run, "--ended", "--delete")

    assert videos(run / "videos") == before
    check_kept(run, older=0, newer=20, lender=200)


def test_each_old_hold_is_released_by_its_name(killed_run, command):
    run, _ = killed_run
    rb, _ = resume(run, "newer")
    old = json.loads(command("inspect", "--json", run / "videos"))
    names = {
        name for video in old for name, why in video["held_by"].items() if "running" not in why
    }
    for name in sorted(names):
        assert len(videos(run / "videos")) > 1
        command("prune", run, "--release", name, "--delete")
    command("prune", run, "--ended", "--delete")  # The runs that those checkpoints were of.

    assert len(videos(run / "videos")) == 1
    check(rb[:])


@pytest.fixture(params=[1, 2, 3])
def checkpoints(request, tmp_path):
    run = shutil.copytree(TESTS / "data" / f"checkpoints-v{request.param}", tmp_path / "run")
    (run / "videos").mkdir(exist_ok=True)
    lazyclip.relocate("/srv/run", run)
    return run


def load_each(run):
    """By the number of its first frame."""
    found = {first: buffer(None, 6)[0] for first in (0, 100, 400)}
    found[200] = buffer(None, storage=LazyStackStorage(6))[0]
    found[0].loads(run / "dumps")
    found[100].load_state_dict(torch.load(run / "state.pt", weights_only=True))
    found[200].load_state_dict(torch.load(run / "list.pt", weights_only=True))
    found[300] = pickle.loads((run / "buffer.pkl").read_bytes())
    Checkpoint(buffer=found[400]).load(run / "archive.zip")
    return found


def test_every_kind_of_checkpoint_opens_whole_and_then_saves_its_own_frames(checkpoints, command):
    command("prune", checkpoints, "--ended", "--delete")
    loaded = load_each(checkpoints)
    pickles = {first: pickle.dumps(rb) for first, rb in loaded.items()}
    shutil.rmtree(checkpoints)
    lazyclip.clear_video_decoder_cache()

    for first, saved in pickles.items():
        for rb in [pickle.loads(saved)] + [loaded[first]] * (first != 300):
            check(rb[:])
            assert (rb[:]["number"] - first).tolist() == [7, 8, 9, 10, 5, 6]


def test_an_old_checkpoint_whose_videos_are_gone_says_so_at_once(tmp_path):
    run = TESTS / "data" / "checkpoints-v2"
    rb, _ = buffer(None, 6)
    with pytest.raises(lazyclip.VideoNotFoundError, match=r"earlier release.*relocate"):
        rb.loads(run / "dumps")
    assert not len(rb)

    # An error would cost the caller all else that a pickle holds.
    lazyclip.relocate("/srv/run", tmp_path)
    (tmp_path / "videos").mkdir()
    with pytest.warns(lazyclip.LazyClipWarning, match="are missing"):
        pickle.loads((run / "buffer.pkl").read_bytes())


def test_holds_from_a_newer_release_stop_pruning(tmp_path):
    rb, recorder = buffer(tmp_path)
    recorder.prune_with(rb)
    (tmp_path / "holds" / f"{'0' * 16}-1.checkpoint").write_text('{"version": 4}')
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        recorder.prune()


def test_a_pickle_names_no_class_of_ours_but_the_recorder(tmp_path):
    pickled = pickle.dumps(buffer(tmp_path)[1], protocol=0)
    assert pickled.count(b"clazyclip") == pickled.count(b"clazyclip\nRecordVideoTransform") == 1


def test_state_from_a_newer_release_asks_for_an_upgrade(tmp_path):
    rb, recorder = buffer(tmp_path)
    rb.extend(rollout([3]))
    state = rb.state_dict()
    state["_storage"]["_lazyclip_frames"]["version"] = 2
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        rb.load_state_dict(state)
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        recorder.__setstate__(recorder.__getstate__() | {"_format": 3})
