"""The planner, against a packet-by-packet statement of its rules."""

import numpy as np
import pytest

from lazyclip._decode import plan as planner
from lazyclip._decode.plan import WANTED, plan
from lazyclip._decode.reader import Request, gather
from lazyclip._index.index import DISPOSABLE, KEY, LEADING
from lazyclip._sources import catalog
from tests.numbered import AWKWARD, write_video


def planned(paths, which, frames, gap_bytes=0):
    videos = [catalog.describe(path)[1] for path in paths]
    videos, wanted = gather([Request(videos, np.array(which), np.array(frames))])
    return videos, wanted, plan([v.index for v in videos], wanted, [gap_bytes] * len(videos))


def test_packets_that_nothing_wanted_needs_are_skipped(episodes):
    *_, made = planned(episodes, [0], [20])
    assert made.packets["rank"].tolist() == [12, 16, 14, 20]
    assert (made.packets["flags"] & WANTED > 0).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("which", "frames", "gap_bytes", "runs", "reads"),
    [
        ([0, 0, 0], [3, 3, 5], 0, 1, 1),
        ([0, 0], [23, 24], 0, 2, 1),
        ([0, 0], [13, 37], 0, 2, 2),
        ([0, 0], [13, 37], 1 << 20, 2, 1),
        ([0, 1], [39, 0], 1 << 20, 2, 2),
    ],
)
def test_what_shares_a_run_and_a_read(episodes, which, frames, gap_bytes, runs, reads):
    *_, made = planned(episodes, which, frames, gap_bytes)
    assert (len(made.runs), len(made.reads)) == (runs, reads)


def test_short_groups_share_a_run_and_long_reads_are_cut(tmp_path, monkeypatch):
    path = write_video(tmp_path / "intra.mp4", range(64), options={"g": "1"})
    assert len(planned([path], [0] * 64, range(64))[2].runs) == 4
    monkeypatch.setattr(planner, "MAX_READ_BYTES", path.stat().st_size // 2)
    assert len(planned([path], [0] * 64, range(64))[2].reads) == 2


@pytest.mark.parametrize("seed", range(10))
def test_every_row_gets_the_packets_that_its_frame_depends_on(seed):
    rng = np.random.default_rng(seed)
    paths = [AWKWARD / name for name in ("h264_open_gop.mp4", "av1_gop2.mp4", "ntsc.mkv")]
    which, frames = rng.integers(3, size=4 * seed + 1), rng.integers(60, size=4 * seed + 1)
    videos, _, made = planned(paths, which, frames)

    assert sorted(made.outputs["row"]) == list(range(len(frames)))
    assert [r for a, b in made.reads[["first_run", "stop_run"]] for r in range(a, b)] == list(
        range(len(made.runs))
    )
    for video, offset, length, first_run, stop_run in made.reads.tolist():
        index = videos[video].index
        for first, stop, first_output, stop_output in made.runs[first_run:stop_run].tolist():
            fed = made.packets[first:stop]
            assert offset <= fed["offset"].min() <= (fed["offset"] + fed["size"]).max()
            assert (fed["offset"] + fed["size"]).max() <= offset + length
            assert fed["crc"].tolist() == index.checksums[fed["number"]].tolist()
            assert fed["flags"][0] & KEY
            for rank, _, row in made.outputs[first_output:stop_output].tolist():
                assert videos[video].name == str(paths[which[row]])
                own = index.packets[frames[row]]
                start = index.entry_packets[index.entry_frames <= frames[row]][-1]
                needs = {
                    p for p in range(start, own) if not index.flags[p] & (DISPOSABLE | LEADING)
                }
                assert rank == index.ranks[own]
                assert needs | {own} <= set(fed["number"].tolist())
