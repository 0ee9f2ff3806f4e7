"""A saved buffer loads as the transitions that it held."""

import runpy

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal as same
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ListStorage, ReplayBuffer
from torchrl.envs import Compose, ToTensorImage
from torchrl.envs.transforms import MultiStepTransform

from lazyclip import (
    DecodeVideoTransform,
    LazyClipWarning,
    LeRobotReplayBuffer,
    RecordVideoTransform,
    UsageError,
    VideoClipRef,
    load_lerobot,
    save_lerobot,
)
from lazyclip._observations.episodes import END_FLAGS
from lazyclip._writing import parts
from tests._importers.recorded import LENGTHS, all_numbers, depths, episode, read_back
from tests._observations import test_episodes, test_stacking
from tests._torchrl.recorder.rollouts import frames
from tests.numbered import TESTS, numbers, write_video

pytestmark = pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")

PIXELS = ["pixels", ("next", "pixels")]
IDS = ("collector", "traj_ids")


@pytest.fixture
def played():
    return torch.cat([episode(e, length) for e, length in enumerate(LENGTHS)])


@pytest.fixture
def saved(tmp_path):
    def save(buffer, name="saved", **options):
        """The transitions that come back, decoded, and the notes."""
        report = save_lerobot(buffer, tmp_path / name, **{"fps": 10, "lossless": True} | options)
        steps = load_lerobot(tmp_path / name, transitions=True)
        return DecodeVideoTransform(in_keys=PIXELS)(steps), " ".join(report.notes)

    return save


def filled(steps, capacity=99, batch=4, **options):
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), **options)
    for start in range(0, len(steps), batch):
        buffer.extend(steps[start : start + batch].clone())
    return buffer


def assert_same(loaded, expected):
    for key, values in expected.items(True, True):
        torch.testing.assert_close(loaded[key], values, rtol=0, atol=0, msg=f"{key} differs")


def by_episode(loaded):
    shown = torch.tensor(numbers(loaded["pixels"]))
    assert numbers(loaded["next", "pixels"]) == (shown + 1).tolist()
    assert torch.equal(loaded["action"][:, 0], shown.float())
    return [shown[loaded["episode"] == e].tolist() for e in loaded["episode"].unique()]


def with_pixels(steps, change):
    for key in PIXELS:
        steps[key] = change(steps[key])
    return steps


def stacked(steps, depth, dim=1):
    """As `CatFrames` gives them."""
    firsts = torch.arange(len(steps)) - steps["step_count"][:, 0]
    past = torch.maximum(
        torch.arange(len(steps))[:, None] + torch.arange(1 - depth, 1), firsts[:, None]
    )
    older = steps["pixels"][past].unbind(1)
    steps = steps.clone().set("pixels", torch.cat(older, dim))
    return steps.set(("next", "pixels"), torch.cat([*older[1:], steps["next", "pixels"]], dim))


def test_every_entry_comes_back_under_its_key_in_its_shape_and_dtype(played, saved, tmp_path):
    played["action"] = played["action"][:, :1]
    played["episode"], played["extra", "logits"] = played[IDS] + 7, torch.rand(12, 2, 3).double()
    played["is_init"] = played["step_count"] == 0
    loaded, notes = saved(filled(played), task="push")

    assert_same(loaded, played)
    assert notes.startswith("The rows of extra.logits") and notes.endswith("save_lerobot.")
    assert set(read_back(tmp_path / "saved").tasks) == {"push"}
    same(read_back(tmp_path / "saved").rows["observation.state"], played["observation"])
    batch = LeRobotReplayBuffer(tmp_path / "saved", batch_size=8, transitions=True).sample()
    assert_same(batch, played[batch["index"]])


def test_lossy_by_default_and_resized(played, tmp_path):
    report = save_lerobot(played, tmp_path / "out", fps=10, size=(24, 32))
    steps = load_lerobot(tmp_path / "out", transitions=True)

    assert numbers(steps["next", "pixels"].decode()) == (all_numbers() + 1).tolist()
    assert steps["pixels"].decode().shape == (12, 3, 24, 32)
    assert 25 < report.psnr["observation.images.pixels"] < 60
    assert (report.episodes, report.steps, report.state) == (3, 12, ["observation.state"])


@pytest.mark.parametrize("without", [[], [IDS], [IDS, "step_count", ("next", "step_count")]])
def test_a_wrapped_ring_is_unrolled_and_its_partial_episodes_are_named(played, saved, without):
    buffer = filled(played[:-1].exclude(*without), capacity=8, batch=3)
    with pytest.warns(LazyClipWarning, match="1 may lack their first steps, and 1 have not ended"):
        loaded, _ = saved(buffer)

    assert by_episode(loaded) == [[3, 4], [100, 101, 102], [200, 201, 202]]
    assert loaded["next", "terminated"].nonzero()[:, 0].tolist() == [1]
    assert loaded["next", "truncated"].nonzero()[:, 0].tolist() == [4, 7]
    loaded, notes = saved(buffer, "whole", partial="drop")
    assert by_episode(loaded) == [[100, 101, 102]] and "left out" in notes


@pytest.mark.parametrize("layout", ["flat", "flat without ids", "a step each", "ndim=2", "rows"])
def test_many_environments_are_sorted_into_episodes(saved, layout):
    lengths = [(5, 3), (2, 6), (4, 4)]
    batch = torch.stack(
        [torch.cat([episode(2 * n, a), episode(2 * n + 1, b)]) for n, (a, b) in enumerate(lengths)]
    )
    batch = batch if layout == "flat" else batch.exclude(IDS)
    buffer = ReplayBuffer(storage=LazyTensorStorage(99, ndim=1 + (layout == "ndim=2")))
    for piece in batch.split(1 if layout == "a step each" else 4, 1):
        buffer.extend(piece if layout in ("ndim=2", "rows") else piece.reshape(-1))
    loaded, notes = saved(buffer)

    expected = [list(range(100 * e, 100 * e + n)) for e, n in enumerate(np.ravel(lengths))]
    assert sorted(by_episode(loaded)) == expected and not notes


def test_a_wrapped_storage_of_two_dimensions(saved):
    batch = torch.stack([episode(0, 7), episode(1, 7)]).exclude(IDS)
    buffer = ReplayBuffer(storage=LazyTensorStorage(8, ndim=2))
    for piece in batch.split(3, 1):
        buffer.extend(piece)
    assert by_episode(saved(buffer)[0]) == [[3, 4, 5, 6], [103, 104, 105, 106]]


def test_a_list_of_trajectories_and_a_memmap(played, saved, tmp_path):
    listed = ReplayBuffer(storage=ListStorage(2))
    for e, length in enumerate(LENGTHS):
        listed.add(episode(e, length))
    assert_same(saved(listed)[0], played[5:])

    mapped = ReplayBuffer(storage=LazyMemmapStorage(12, scratch_dir=tmp_path / "map"))
    mapped.extend(played)
    assert_same(saved(mapped, "mapped")[0], played)


@pytest.mark.parametrize(
    "options",
    [{}, {"codec": "delta"}, {"offsets": [-2, -1, 0]}, {"decode": False}, {"dtype": torch.float32}],
    ids=str,
)
def test_a_recording(played, saved, tmp_path, options):
    recorder = RecordVideoTransform(tmp_path / "videos", in_keys=["pixels"], **options)
    training = ToTensorImage(in_keys=PIXELS, shape_tolerant=True)
    loaded, _ = saved(filled(played, 7, transform=Compose(recorder, training)))
    assert_same(loaded, played[5:])


def test_a_lossy_recording_keeps_its_episodes(played, saved, tmp_path):
    recorder = RecordVideoTransform(tmp_path / "videos", in_keys=["pixels"], crf=20)
    buffer = filled(played, transform=recorder)
    assert_same(saved(buffer)[0], buffer[:])


def test_references_to_files(saved, tmp_path):
    video = VideoClipRef.from_file(write_video(tmp_path / "a.mp4", range(6)))
    steps = episode(0, 5).set("pixels", video[:-1]).set(("next", "pixels"), video[1:])
    assert_same(saved(steps)[0], DecodeVideoTransform(in_keys=PIXELS)(steps.clone()))


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    "kind", ["4 gray", "3 gray", "2 RGB", "channels last", "own axis", "float"]
)
def test_a_stack_is_stored_once_and_a_buffer_gives_it_back(saved, tmp_path, kind, recorded):
    steps = torch.cat([episode(e, 6, 1 if "gray" in kind else 3) for e in range(2)])
    change, depth, dim = {
        "channels last": (lambda pixels: pixels.movedim(1, 3), 2, 3),
        "own axis": (lambda pixels: pixels[:, None], 3, 1),
        "float": (lambda pixels: pixels / 255, 2, 1),
    }.get(kind) or (lambda pixels: pixels, int(kind[0]), 1)
    recorder = RecordVideoTransform(tmp_path / "videos", in_keys=["pixels"]) if recorded else None
    stacks = stacked(with_pixels(steps.clone(), change), depth, dim)
    loaded, notes = saved(filled(stacks, transform=recorder))

    assert_same(loaded, with_pixels(steps, lambda pixels: pixels.expand(-1, 3, -1, -1)))
    assert not notes
    assert_same(LeRobotReplayBuffer(tmp_path / "saved", batch_size=1, transitions=True)[:], stacks)


@pytest.mark.parametrize("dtype, per_metre", [(np.uint16, 1000), (np.float32, 1)])
def test_depth_is_exact_beside_lossy_colour(played, saved, dtype, per_metre):
    for step, shift in ((played, 0), (played["next"], 1)):
        step["depth"] = depths(all_numbers() + shift, dtype)[:, None]
    loaded, _ = saved(played, lossless=False)
    for key in ("depth", ("next", "depth")):
        same(loaded[key].decode(), played[key].float() / per_metre)


def test_choices_of_cameras_and_state_and_a_task_for_each_step(played, saved, tmp_path):
    for step in (played, played["next"]):
        step["wrist"], step["speed"] = step["pixels"] / 7, -step["observation"][:, :2]
    played["language_instruction"] = (tasks := [f"reach {n // 100}" for n in all_numbers()])
    loaded, _ = saved(played, cameras=["pixels"], state=["speed"])

    assert_same(loaded, played.exclude("wrist", ("next", "wrist"), "language_instruction"))
    written = read_back(tmp_path / "saved")
    same(written.rows["observation.state"], played["speed"])
    assert written.tasks == tasks and "wrist" not in loaded


def test_steps_without_next_observations_are_saved_without_final_ones(played, tmp_path):
    steps = played.exclude(*(("next", key) for key in ("pixels", "observation", "step_count")))
    save_lerobot(steps, tmp_path / "out", fps=10, lossless=True)
    written = read_back(tmp_path / "out")

    same(written.rows["episode_index"], all_numbers() // 100)
    same(written.rows["observation.images.pixels"], played["pixels"].movedim(1, 3))
    assert not written.extension["final_frames"]


def test_a_lerobot_buffer_is_saved_as_a_dataset_again(tmp_path):
    source, top = TESTS / "data/lerobot/v30", ("observation", "image", "top")
    buffer = LeRobotReplayBuffer(source, batch_size=2, episodes=[2, 1], columns=["action", "task"])
    save_lerobot(buffer, tmp_path / "out", fps=30, lossless=True)
    before = load_lerobot(source, episodes=[2, 1], columns=["action", "task"])
    after = load_lerobot(tmp_path / "out", columns=["action", "task"])

    assert torch.equal(after[top].decode(), before[top].decode())
    assert_same(after, before.select("action", "frame"))
    assert list(after["language_instruction"]) == list(before["language_instruction"])
    assert after["episode"].unique().tolist() == [0, 1]
    again = LeRobotReplayBuffer(tmp_path / "out", batch_size=2, cameras=[])
    assert again[:]["absolute_index"].tolist() == list(range(len(after)))


def test_windows_that_reach_a_final_observation_do_not_cut_episodes(saved):
    windows = {"observation.images.pixels": [-0.1, 0, 0.1], "observation.state": [0, 0.2]}
    source = TESTS / "data/lerobot/written-v1/saved"
    buffer = LeRobotReplayBuffer(source, batch_size=2, transitions=True, delta_timestamps=windows)
    loaded, _ = saved(buffer)
    assert list(map(len, by_episode(loaded))) == list(LENGTHS)


def three_steps_ahead(steps):
    ahead = (torch.arange(len(steps)) + 2).clamp(max=len(steps) - 1)
    return steps.set("next", steps["next"][ahead])


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda s: filled(s, transform=MultiStepTransform(3, 0.9)), {}, "3-step transitions"),
        (lambda _: three_steps_ahead(episode(0, 9)), {}, "can't hold n-step"),
        (lambda s: with_pixels(s, lambda p: p / 100 - 1), {}, "'pixels' has float frames"),
        (lambda s: with_pixels(s, lambda p: p.repeat(1, 2, 1, 1)), {}, "nor a stack"),
        (lambda s: s.set("wave", torch.ones(12) * 1j), {}, "wave is complex64"),
        (lambda s: s[:3], {"partial": "drop"}, "nothing to save"),
        (lambda s: filled(s[:0]), {}, "no steps"),
        (lambda s: [s], {}, "got list"),
        (lambda s: s, {"cameras": ["top"]}, "choices are 'pixels'"),
        (lambda s: s, {"partial": "pad"}, "partial must be"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(played, saved, tmp_path, make, options, message):
    with pytest.raises(UsageError, match=message):
        saved(make(played), **options)
    assert not list(tmp_path.glob("saved/*"))


def test_a_buffer_that_is_written_to_meanwhile_is_refused(played, saved, tmp_path, monkeypatch):
    buffer, write = filled(played, 12), parts.write_part
    monkeypatch.setattr(parts, "write_part", lambda *a: (buffer.add(played[0]), write(*a))[1])
    with pytest.raises(UsageError, match="while it was being saved"):
        saved(buffer)
    assert not list(tmp_path.glob("saved/*"))


def test_steps_without_frames(tmp_path):
    steps = episode(0, 4).exclude(*PIXELS)
    save_lerobot(steps, tmp_path / "out", fps=10)
    assert_same(load_lerobot(tmp_path / "out", transitions=True), steps)


def test_the_example_records_saves_and_trains(tmp_path, monkeypatch):
    for package in ("gymnasium", "pygame"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(examples := TESTS.parent / "examples")
    main = runpy.run_path(str(examples / "record_and_share.py"))["main"]

    # Each of 20 steps costs between 0 and 16.3.
    assert all(-326 < value < 0 for value in main(["--short", "--dataset", str(tmp_path / "out")]))
    assert (
        load_lerobot(tmp_path / "out", transitions=True)["episode"].bincount().tolist() == [40] * 2
    )


def test_optimize_keeps_final_frames_and_does_not_blend_labels(played, tmp_path, command):
    labels = torch.zeros_like(played["pixels"])
    labels[..., :25] = 7
    played["seg"] = played["next", "seg"] = labels
    save_lerobot(played, tmp_path / "saved", fps=10)
    command("optimize", tmp_path / "saved", tmp_path / "fast", "--size", "40x60")

    following = load_lerobot(tmp_path / "fast", transitions=True)["next"]
    assert following["seg"].decode().unique().tolist() == [0, 7]
    same(numbers(following["pixels"].decode()), all_numbers() + 1)


@pytest.mark.parametrize("case", test_episodes.CASES)
def test_saved_episodes_begin_where_the_recorders_do(saved, case):
    columns, expected = test_episodes.CASES[case]
    shown = torch.tensor(columns.get("frame", range(12)))
    steps = TensorDict({"pixels": frames(shown), "row": torch.arange(12)}, [12])
    steps["next", "pixels"], steps["action"] = frames(shown + 1), torch.zeros(12, 1)
    for name in columns.keys() - {"frame"}:
        steps[("next", name) if name in END_FLAGS else name] = torch.tensor(columns[name])[:, None]
    buffer = filled(steps, transform=RecordVideoTransform(in_keys=["pixels"], offsets=[-1, 0]))
    loaded, _ = saved(buffer)

    assert buffer[:]["pixels_is_pad"][:, 0].nonzero().flatten().tolist() == expected
    assert loaded["row"][loaded["frame"] == 0].tolist() == expected


def test_done_may_mark_each_step_that_is_a_success(played, saved):
    played["next", "done"][2:4] = True
    assert list(map(len, by_episode(saved(played, done_is_success=True)[0]))) == list(LENGTHS)
    assert list(map(len, by_episode(saved(played, "cut")[0]))) == [3, 1, 1, *LENGTHS[1:]]


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("case", test_stacking.CASES)
def test_saving_finds_the_stacks_that_the_recorder_does(saved, case, recorded):
    seen, newest = map(torch.from_numpy, test_stacking.stacks(case))
    steps = episode(0, 5).set("pixels", seen[:-1]).set(("next", "pixels"), seen[1:])
    buffer = filled(steps, transform=RecordVideoTransform(in_keys=["pixels"]) if recorded else None)
    if "RGB-D" in case:
        with pytest.raises(UsageError, match="Give each camera, and depth, a key"):
            saved(buffer)
        return
    newest = newest.reshape(6, *(side for side in newest.shape[1:] if side > 1))
    newest = newest[:, None] if newest.ndim == 3 else newest
    newest = newest.movedim(3, 1) if newest.shape[3] == 3 else newest
    assert torch.equal(saved(buffer)[0]["pixels"], newest[:-1].expand(-1, 3, -1, -1))
