"""The rules that need no video, against worked examples."""

import doctest
import random

import numpy as np
import pytest
import torch

from lazyclip import FrameIndexError, UsageError, VideoMetadata
from lazyclip.sampling import (
    default_sample_indices_fn,
    dense_indices,
    fixed_rate_indices,
    plan_frame_indices,
    rules,
    sample_frames,
    segment_indices,
    uniform_indices,
)
from tests.numbered import numbers
from tests.references import VideoClipRef


def default(total, rate=None, **options):
    return default_sample_indices_fn(VideoMetadata(total, rate), **options)


@pytest.mark.parametrize(
    ("picks", "expected"),
    [
        (dense_indices(300, 8, stride=2), [0, 2, 4, 6, 8, 10, 12, 14]),
        (dense_indices(10, 3, stride=2**62, start=1), [1, 9, 9]),
        (dense_indices(1, 2), [0, 0]),
        (uniform_indices(3, 5), [0, 0, 1, 2, 2]),
        (uniform_indices(300, 1), [0]),
        (uniform_indices(2**25 + 2, 2), [0, 2**25 + 1]),
        (segment_indices(300, 8, train=False), [18, 56, 93, 131, 168, 206, 243, 281]),
        (segment_indices(3, 5, train=False), [0, 0, 1, 1, 2]),
        (fixed_rate_indices(100, 30, 1), [0, 30, 60, 90]),
        (fixed_rate_indices(31, 30, 4), [0, 8, 15, 22, 30]),
        (fixed_rate_indices(30, 29.97, 1), [0]),
        (fixed_rate_indices(4, 30, 60), [0, 1, 2, 3]),
        (sample_frames(10, 4), [0, 3, 6, 9]),
        (sample_frames(31, 23)[11:12], [14]),
        (sample_frames(3, 10**9, "random"), [0, 1, 2]),
        (default(10, num_frames=4), [0, 2, 5, 7]),
        (default(5, num_frames=8), [0, 0, 1, 1, 2, 3, 3, 4]),
        (default(17, num_frames=7), [0, 2, 4, 7, 9, 12, 14]),
        (default(100, num_frames=51)[-1:], [98]),
        (default(100, 30, fps=2), [0, 16, 33, 50, 66, 83]),
        (default(10, 30, fps=1), [0]),
        (default(123, 30, fps=30), list(range(123))),
        (default(3, unused=1), [0, 1, 2]),
    ],
)
def test_worked_examples(picks, expected):
    assert np.asarray(picks).tolist() == expected


def test_the_examples_in_docstrings():
    result = doctest.testmod(rules)
    assert result.attempted and not result.failed


WALK = {"sampling": "walk"}


@pytest.mark.parametrize(
    ("total", "options", "expected"),
    [
        (100, {"num_frames": 8}, [0, 14, 28, 42, 57, 71, 85, 99]),
        (100, {"num_frames": 8, "rounding": "floor"}, [0, 14, 28, 42, 56, 70, 84, 99]),
        (100, {"target_fps": 2}, [0, 16, 33, 50, 66, 82, 99]),
        (100, {"num_frames": 4, "start_frame": 10, "end_frame": 20}, [10, 13, 17, 20]),
        (100, {"target_fps": 0.1, "min_frames": 3}, [0, 50, 99]),
        (100, {"num_frames": 1, "min_frames": 9, "max_frames": 2}, [0, 99]),
        (100, {"start_frame": 7, "end_frame": 3}, [7]),
        (5, {"num_frames": 8}, [0, 1, 2, 3, 4]),
        (3, {"target_fps": 90, "start_frame": -4, "end_frame": 50}, [0, 1, 2]),
        (100, WALK | {"target_fps": 2}, [0, 15, 30, 45, 60, 75, 90, 99]),
        (100, WALK | {"target_fps": 2, "max_frames": 4}, [0, 30, 75, 99]),
        (100, WALK | {"target_fps": 2, "max_frames": 1}, [0]),
        (31, WALK | {"target_fps": 2, "min_frames": 9}, [0, 15, 30]),
        (100, WALK | {"target_fps": 2, "start_frame": 99}, [99]),
        (100, WALK | {"num_frames": 3}, [0, 50, 99]),
        (3, WALK | {"target_fps": 1e6}, [0, 1, 2]),
    ],
)
def test_planned_examples(total, options, expected):
    assert plan_frame_indices(total, 30, **options) == expected


def test_a_fixed_rate_does_not_drift_over_an_hour_of_ntsc():
    fps = 30000 / 1001
    seconds = fixed_rate_indices(round(3600 * fps), fps, 1).double() / fps
    assert len(seconds) == 3600
    assert (seconds - torch.arange(3600)).abs().max() <= 0.5 / fps + 1e-9


def test_every_rule_gives_its_count_in_order_and_in_range():
    rng = random.Random(0)
    for _ in range(500):
        total, wanted = rng.randint(1, 200), rng.randint(1, 60)
        exact = [
            dense_indices(total, wanted, rng.randint(1, 5), rng.randrange(total)),
            uniform_indices(total, wanted),
            segment_indices(total, wanted),
            segment_indices(total, wanted, train=False),
            default(total, num_frames=wanted),
        ]
        distinct = [
            sample_frames(total, wanted),
            sample_frames(total, wanted, "random"),
            plan_frame_indices(total, 30, num_frames=wanted, rounding="floor"),
        ]
        assert {len(picks) for picks in exact} == {wanted}
        assert {len(set(picks)) for picks in distinct} == {min(total, wanted)}
        for picks in (np.asarray(picks).tolist() for picks in exact + distinct):
            assert picks == sorted(picks) and picks[0] >= 0 and picks[-1] < total


def test_training_segments_reach_each_of_their_own_frames():
    picks = torch.stack([segment_indices(10, 4) for _ in range(200)])
    assert [column.unique().tolist() for column in picks.T] == [
        [0, 1],
        [2, 3, 4],
        [5, 6],
        [7, 8, 9],
    ]


@pytest.mark.parametrize(
    "rule",
    [
        lambda **options: segment_indices(9000, 8, **options).tolist(),
        lambda **options: sample_frames(9000, 8, "random", **options),
    ],
)
def test_seeds_and_generators_repeat(rule):
    assert rule(seed=1) == rule(seed=1) != rule(seed=2)
    for make in (np.random.default_rng, lambda seed: torch.Generator().manual_seed(seed)):
        generator = make(1)
        assert rule(generator=generator) == rule(generator=make(1)) != rule(generator=generator)
    torch.manual_seed(3)
    first, second = rule(), rule()
    torch.manual_seed(3)
    assert rule() == first != second


def test_a_seeded_random_sample_is_numpys():
    drawn = np.random.default_rng(7).choice(100, 8, replace=False)
    assert sample_frames(100, 8, "random", 7) == sorted(drawn)


def test_each_result_indexes_a_reference_which_stays_lazy(episodes):
    ref = VideoClipRef.from_file(episodes[0])
    for picks in (
        dense_indices(40, 4, 3, 33),
        uniform_indices(40, 5),
        segment_indices(40, 5),
        fixed_rate_indices(40, 30, 2),
        sample_frames(40, 5),
        default(40, num_frames=5),
        plan_frame_indices(40, 30, num_frames=1),
    ):
        assert isinstance(ref[picks], VideoClipRef)
        assert numbers(ref[picks].decode()) == np.asarray(picks).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense_indices(0, 4), "num_frames"),
        (lambda: dense_indices(9, 4, stride=0), "stride"),
        (lambda: dense_indices(9, 4, start=-1), "start"),
        (lambda: uniform_indices(9, 2.5), "clip_len"),
        (lambda: uniform_indices(9, None), "clip_len"),
        (lambda: uniform_indices(9, 10**12), "over the limit"),
        (lambda: segment_indices(9, 2, seed=1, generator=torch.Generator()), "not both"),
        (lambda: fixed_rate_indices(9, 30, 0), "target_fps"),
        (lambda: fixed_rate_indices(9, float("nan"), 1), "fps"),
        (lambda: fixed_rate_indices(9, None, 1), "fps"),
        (lambda: sample_frames(9, 0), "num_samples"),
        (lambda: sample_frames(9, 20, "middle"), "'uniform' or 'random'"),
        (lambda: default(9, fps=1), "no frame rate"),
        (lambda: default(9, 30, fps=60), "above the video's own 30"),
        (lambda: plan_frame_indices(9, 30, num_frames=2, target_fps=1), "mutually exclusive"),
        (lambda: plan_frame_indices(9, 30, rounding="ceil"), "'round' or 'floor'"),
        (lambda: plan_frame_indices(9, 30, end_frame=-1), "end_frame"),
        (lambda: plan_frame_indices(9, 30, max_frames=0), "max_frames"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()


@pytest.mark.parametrize("sampling", ["uniform", "walk"])
def test_a_start_past_the_end_is_refused(sampling):
    with pytest.raises(FrameIndexError, match="start_frame=9"):
        plan_frame_indices(9, 30, target_fps=1, sampling=sampling, start_frame=9)
