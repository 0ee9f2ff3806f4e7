"""Environments that share segment files: their frames, their disk, and what pruning leaves.

Never regenerate tests/data/recording-v3. It was recorded in /srv/lanes, in segments of 8 frames,
from `stored_steps()`, one step of all environments at a time.
"""

import pickle
import shutil

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictMaxValueWriter, TensorDictReplayBuffer

import lazyclip
from lazyclip._decode import recorded
from lazyclip._frames import heap
from lazyclip._record import compaction, segments
from lazyclip._torchrl.recorder import single_rows
from tests._frames.scenes import frame
from tests._torchrl.recorder.rollouts import NEXT, buffer, disk, videos
from tests.numbered import TESTS

OFFSETS = [-3, -1, 0, 1]


def pictures(numbers):
    """They differ in a few words, so most packets are changes of a keyframe."""
    flat = np.stack([frame(number) for number in numbers.flatten().tolist()])
    return torch.from_numpy(flat).view(*numbers.shape, *flat.shape[1:])


def steps_at(environments, now, lengths=10**5, ids=True):
    """`[environments, time]`. Each environment's episodes have its own length."""
    env, now = torch.meshgrid(torch.as_tensor(environments), torch.as_tensor(now), indexing="ij")
    lengths = torch.as_tensor(lengths).reshape(-1, 1)
    start = env * 10**6 + now // lengths * (lengths + 1)
    number = start + now % lengths
    columns = {"pixels": pictures(number), "number": number, "start": start}
    columns["next"] = {"pixels": pictures(number + 1), "done": now % lengths == lengths - 1}
    return TensorDict(columns | ({"traj_ids": start} if ids else {}), env.shape)


def check(rows):
    """Windows go back to the episode's start, and on as far as the next frame."""
    number, offsets = rows["number"][..., None], torch.tensor(OFFSETS)
    assert rows["pixels"].equal(pictures((number + offsets).maximum(rows["start"][..., None])))
    assert rows[NEXT][..., 2, :, :, :].equal(pictures(rows["number"] + 1))


def stacker(folder, capacity, **options):
    return buffer(folder, capacity, **{"codec": "delta", "offsets": OFFSETS} | options)


@pytest.mark.parametrize("shape", ["[environments, time]", "flat", "flat without ids"])
def test_a_step_of_many_environments_takes_a_few_writes_and_pads_no_stack(
    tmp_path, monkeypatch, shape
):
    count, written, write = 320, [], segments._write
    rb, _ = stacker(tmp_path, 0, storage=LazyTensorStorage(4 * count, ndim=1 + ("[" in shape)))
    monkeypatch.setattr(segments, "_write", lambda *a: written.append(a) or write(*a))
    for now in range(4):
        written.clear()
        batch = steps_at(range(count), [now], ids=shape == "flat")
        rb.extend(batch if "[" in shape else batch.reshape(-1))

    check(rb[:])
    assert (
        len(videos(tmp_path)) == 5 and sum(str(tmp_path) in path for path, *_ in written) == 3 * 5
    )


def test_environments_that_come_in_several_batches_pad_no_stack(tmp_path):
    rb, _ = stacker(tmp_path, 2000)
    for now in range(3):
        for environments in torch.arange(600).split(100):
            rb.extend(steps_at(environments, [now]).reshape(-1))
    check(rb[:])


@pytest.mark.parametrize("time", [1, 7])
def test_disk_stays_flat_although_some_environments_reset_far_more_often(tmp_path, time):
    (rb, recorder), sizes = stacker(tmp_path, 4 * 40, segment_frames=8), []
    recorder.prune_with(rb)
    for now in range(0, 420, time):
        rb.extend(steps_at(range(4), range(now, now + time), [1, 2, 30, 55]).reshape(-1))
        sizes.append(disk(tmp_path))
        if now % 21 == 0:
            check(rb[:])

    third = len(sizes) // 3
    assert max(sizes[2 * third :]) < 1.3 * max(sizes[third : 2 * third])


def test_an_environment_that_never_resets_and_falls_behind_does_not_hold_all_the_files(tmp_path):
    rb, recorder = stacker(tmp_path, 200, segment_frames=50)
    recorder.prune_with(rb)
    rb.extend(steps_at([0, 1], [0]).reshape(-1))
    with pytest.warns(lazyclip.LazyClipWarning, match="different rates"):
        for turn in range(30):
            rb.extend(steps_at([0], range(1 + 50 * turn, 51 + 50 * turn))[0])
            rb.extend(steps_at([1], [1 + turn])[0])
    recorder.prune()

    check(rb[:])
    assert len(videos(tmp_path)) < 9


@pytest.mark.parametrize("codec", ["delta", "h264"])
def test_scattered_rows_are_moved_with_their_keyframes(tmp_path, monkeypatch, codec):
    moved, compact = [], compaction.compact
    monkeypatch.setattr(compaction, "compact", lambda *a: moved.append(compact(*a)) or moved[-1])
    options = {"codec": codec, "offsets": OFFSETS, "segment_frames": 48, "keyframe_interval": 5}
    recorder = lazyclip.RecordVideoTransform(tmp_path, in_keys=["pixels"], **options)
    writer = TensorDictMaxValueWriter(rank_key="rank")
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(30), writer=writer, transform=recorder)
    recorder.prune_with(rb)
    for now in range(0, 800, 40):
        batch = steps_at(range(3), range(now, now + 40), [9, 13, 20]).reshape(-1)
        rb.extend(batch.set("rank", torch.rand(120)))
        check(rb[:])

    assert any(moved)


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 1 << 20}, {"backend": "pyav"}], ids=str)
def test_lanes_that_begin_alike_stay_apart_in_caches_and_checkpoints(tmp_path, options):
    steps = steps_at(range(3), range(12), ids=False)
    steps["pixels"][:, 0] = 7
    rb, _ = buffer(None, storage=LazyTensorStorage(36, ndim=2), codec="delta", **options)
    rb.extend(steps)
    rb.dumps(tmp_path)
    loaded, _ = buffer(None, storage=LazyTensorStorage(36, ndim=2), codec="delta", **options)
    loaded.loads(tmp_path)

    for one in rb, rb, loaded, pickle.loads(pickle.dumps(loaded)):
        assert one[:]["pixels"].equal(steps["pixels"]) and one[:][NEXT].equal(steps[NEXT])


def test_a_shared_segment_opens_as_a_video_lane_after_lane(tmp_path, command, backend):
    rb, _ = stacker(tmp_path, 99)
    for now in range(5):
        rb.extend(steps_at(range(2), [now]).reshape(-1))
    command("verify", tmp_path)

    expected = pictures(torch.cat([torch.arange(6), 10**6 + torch.arange(6)]))
    assert lazyclip.VideoClipRef.from_file(*videos(tmp_path)).decode().equal(expected)


def stored_steps():
    """Single frames, stacks of two with channels last, and floats under a table."""
    steps = steps_at(range(3), range(9), [4, 6, 20])
    for side, shift in (steps, 0), (steps["next"], 1):
        number = steps["number"] + shift
        side["pixels"] //= 64
        both = pictures((number - 1).maximum(steps["start"])), pictures(number)
        side["stacks"], side["floats"] = (
            torch.cat(both, 2).movedim(2, 4) // 64,
            side["pixels"] / 255,
        )
    return steps


def test_a_version_3_recording_gives_its_observations_in_each_loop(tmp_path, backend):
    shutil.copytree(TESTS / "data" / "recording-v3", tmp_path / "run")
    lazyclip.relocate("/srv/lanes", tmp_path / "run")
    rows = torch.load(tmp_path / "run" / "rows.pt", weights_only=True)
    keys = ["pixels", "stacks", "floats"]
    got = lazyclip.RecordVideoTransform(tmp_path, in_keys=keys, backend=backend)(rows)

    assert (got == stored_steps()).all() and got["floats"].dtype == torch.float32


def test_the_short_ways_to_add_and_to_sample_are_taken(monkeypatch):
    taken, add, read = [], single_rows.add, recorded.read
    monkeypatch.setattr(single_rows, "add", lambda *a: taken.append("add") or add(*a))
    monkeypatch.setattr(recorded, "read", lambda *a: taken.append(read(*a)) or taken[-1])
    (rb, _), steps = stacker(None, 9), steps_at([0], range(12), 5)[0]
    for row in steps:
        rb.add(row)
    check(rb.sample())

    # The first row shows the storage what a reference is like.
    assert taken == ["add"] * 11 + [[torch.uint8] * 2]
    assert steps["pixels"].equal(pictures(steps["number"])) and NEXT in steps.keys(True)


def test_it_records_without_the_c_extension(monkeypatch):
    monkeypatch.setattr(heap, "_native", lambda: heap.FrameHeap)
    rb, _ = stacker(None, 99)
    for now in range(0, 90, 3):
        rb.extend(steps_at(range(2), range(now, now + 3), [7, 40]).reshape(-1))
    check(rb[:])
