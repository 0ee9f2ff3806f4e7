"""Seeded damage to files, plans and arguments. CI runs this under sanitizers too."""

import os

import numpy as np
import pytest
import torch

from lazyclip import LazyClipError, VideoClipRef
from lazyclip._codec.base import CodecError
from lazyclip._decode import driver, native
from lazyclip._decode.plan import DecodePlan, plan
from lazyclip._decode.reader import Request, gather
from lazyclip._sources import catalog
from tests.numbered import AWKWARD, numbers

ROUNDS = int(os.environ.get("LAZYCLIP_TEST_MUTATIONS", 300))
EXTREMES = [-(2**63), -(2**31), -1, 0, 1, 2**16, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1]


def mutated(rng, value):
    return (
        int(rng.choice(EXTREMES)) if rng.random() < 0.6 else int(value) + int(rng.integers(-9, 9))
    )


class Job:
    """One call of the native loop, writing between guard rows."""

    def __init__(self, path, size):
        assert not native.obstacle()
        video = catalog.describe(path)[1]
        frames = np.array([0, 3, 3, 14, 15, 37])
        _, wanted = gather([Request([video], np.zeros_like(frames), frames)])
        self.plan = plan([video.index], wanted, [0])
        self.decoder = native.NativeDecoder(video.index.codec, video.index.picture, size)
        self.paths, self.size = np.array([os.fsencode(path) + b"\0"]), size

    def run(self, made, data=None):
        padded, done = np.full((8, 3, *self.size), 0xA5, np.uint8), np.zeros(8, np.uint8)
        taken = np.zeros(1, np.int64)
        try:
            self.decoder.decode(
                made, made.reads, taken, done[1:-1], self.paths, data, [padded[1:-1]]
            )
        except CodecError:
            return None
        finally:
            assert (padded[[0, -1]] == 0xA5).all() and not done[[0, -1]].any()
        return padded[1:-1]


@pytest.mark.parametrize("size", [(48, 64), (29, 41)])
def test_a_plan_can_not_reach_outside_its_arrays(episodes, size):
    rng, job, refused = np.random.default_rng(0), Job(episodes[0], size), 0
    data = memoryview(np.fromfile(episodes[0], np.uint8))
    for _ in range(ROUNDS):
        tables = [table.copy() for table in job.plan]
        for _ in range(rng.integers(1, 4)):
            which = rng.integers(4)
            cells = tables[which].view(np.int64)
            if rng.random() < 0.15:
                tables[which] = tables[which][: rng.integers(len(tables[which]) + 1)].copy()
            elif len(cells):
                at = rng.integers(len(cells))
                cells[at] = np.clip(mutated(rng, cells[at] % 2**40), -(2**63), 2**63 - 1)
        given = data[job.plan.reads["offset"][0] :] if rng.random() < 0.3 else None
        refused += job.run(DecodePlan(*tables), given) is None

    assert ROUNDS / 4 < refused < ROUNDS
    assert numbers(job.run(job.plan)) == [0, 3, 3, 14, 15, 37]


def test_shapes_and_filters_are_checked(episodes):
    rng, job, refused = np.random.default_rng(1), Job(episodes[0], (29, 41)), 0
    right = job.decoder._shape
    for _ in range(ROUNDS):
        parts = [list(part) for part in right]
        part = parts[rng.integers(3)]
        at = rng.integers(len(part))
        if isinstance(part[at], np.ndarray):
            part[at] = part[at][: -1 if rng.random() < 0.2 else None].copy()
            part[at].flat[rng.integers(part[at].size)] = np.int64(mutated(rng, 30)).astype(
                part[at].dtype
            )
        else:
            part[at] = int(np.clip(mutated(rng, part[at]), -(2**31), 2**31 - 1))
        job.decoder._shape = tuple(map(tuple, parts))
        refused += job.run(job.plan) is None
    job.decoder._shape = right

    assert ROUNDS / 2 < refused < ROUNDS
    assert numbers(job.run(job.plan)) == [0, 3, 3, 14, 15, 37]


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
@pytest.mark.parametrize("name", ["moov_end.mp4", "av1_gop2.mp4", "lossless_rgb.mp4", "ntsc.mkv"])
def test_both_loops_agree_on_damaged_files(name, tmp_path, monkeypatch):
    def outcome(ref):
        try:
            return ref.decode(size=(40, 56), num_threads=1).numpy().tobytes()
        except LazyClipError as error:
            return type(error)

    rng, whole = np.random.default_rng(2), np.fromfile(AWKWARD / name, np.uint8)
    driver.runs_by_loop().clear()
    for number in range(ROUNDS // 40):
        data, path = whole.copy(), tmp_path / f"{number}-{name}"
        data[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        data.tofile(path)
        try:
            ref = VideoClipRef.from_file(path)
        except LazyClipError:
            continue
        for start in torch.randint(len(ref), (4,)).tolist():
            found = outcome(ref[start : start + 6])
            with monkeypatch.context() as patch:
                patch.setattr(native, "obstacle", lambda: "it is turned off")
                assert found == outcome(ref[start : start + 6]), (number, start)

    assert driver.runs_by_loop()[driver.NATIVE]
