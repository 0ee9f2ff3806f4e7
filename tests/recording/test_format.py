"""What earlier releases recorded must open in this one. Never regenerate tests/data/recording-v1.

It was recorded in /srv/run, in segments of 8 frames, from `rollout([7, 4, 9])[:17]`: the last
episode is still open, and so are the last segments. "lossy" holds `rollout([5])`, with `crf=20`.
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


def test_a_pickle_names_no_class_of_ours_but_the_recorder(tmp_path):
    assert pickle.dumps(buffer(tmp_path)[1], protocol=0).count(b"clazyclip.") == 1


def test_state_from_a_newer_release_asks_for_an_upgrade(tmp_path):
    _, recorder = buffer(tmp_path)
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        recorder.set_extra_state(recorder.get_extra_state() | {"version": 2})
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        recorder.__setstate__(recorder.__getstate__() | {"_format": 2})
