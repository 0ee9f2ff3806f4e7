"""Every awkward file gives over HTTP just what it gives from disk."""

import random

import pytest
import torch

import lazyclip
from lazyclip import VideoClipRef
from lazyclip._sources import catalog
from tests._io.range_server import RangeServer
from tests.numbered import AWKWARD, EXPECTED, PUBLIC

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*truncated"),
    pytest.mark.usefixtures("tables_only"),
]

PLAYABLE = [name for name, entry in EXPECTED.items() if entry != "error"]
NEED_A_SCAN = {
    "concat_mixed.mp4",
    "depth12.mp4",  # This and the next HEVC file have many open GOPs.
    "fragmented.mp4",
    "h264_intra_refresh.mp4",
    "hevc_gop3.mp4",
    "resized.mp4",
    "truncated_moov_front.mp4",
    "zeroed_frames.mp4",
    "zeroed_in_frame.mp4",
}


@pytest.fixture(scope="module")
def awkward():
    with RangeServer(AWKWARD) as server:
        yield server


def outcome(ref):
    try:
        return ref.decode().numpy().tobytes()
    except lazyclip.DamagedVideoError:
        return "damaged"


@pytest.mark.parametrize("name", PLAYABLE)
def test_frames_and_times_equal_the_local_ones(awkward, name):
    local = VideoClipRef.from_file(AWKWARD / name)
    ref = VideoClipRef.from_file(awkward.url(name))
    assert torch.equal(ref.timestamps, local.timestamps)

    for frame in random.Random(0).sample(range(len(ref)), min(len(ref), 12)):
        assert outcome(ref[frame]) == outcome(local[frame]), frame
    assert outcome(ref) == outcome(local)

    index = catalog.best_known(catalog.describe(awkward.url(name))[1]).index
    scanned = name in NEED_A_SCAN or not name.lower().endswith(".mp4")
    assert index.verified == scanned


@pytest.mark.parametrize("name", sorted(NEED_A_SCAN))
def test_no_frame_is_wrong_before_the_scan(awkward, name, monkeypatch):
    """Whichever frame is asked for first, it is right or it calls for the scan."""

    def refuse(video):
        raise NotImplementedError

    monkeypatch.setattr(catalog, "scan_in_full", refuse)
    ref = VideoClipRef.from_file(awkward.url(name))
    local = VideoClipRef.from_file(AWKWARD / name)
    for frame in range(len(ref)):
        try:
            found = outcome(ref[frame])
        except NotImplementedError:
            continue
        assert found == outcome(local[frame]), frame


@pytest.mark.parametrize("name", ["h264.ts", "ntsc.mkv", "h264_bframes.avi", "audio_first.mp4"])
def test_a_slice_of_any_container_is_one_request(awkward, name):
    ref = VideoClipRef.from_file(awkward.url(name))
    for start in (0, 22, len(ref) - 8):
        awkward.take()
        ref[start : start + 8].decode()
        assert awkward.take()[0] == 1


def test_second_stream(awkward, backend):
    local, ref = (
        VideoClipRef.from_file(place, stream=1).decode(backend=backend)
        for place in (AWKWARD / "two_videos.mp4", awkward.url("two_videos.mp4"))
    )
    assert torch.equal(ref, local)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty.mp4", "is empty"),
        ("lfs_pointer.mp4", "Git LFS pointer"),
        ("audio_only.mp4", "only audio"),
        ("truncated_no_moov.mp4", "without its index"),
        ("expected.json", "not a video"),
        ("missing.mp4", "does not exist"),
    ],
)
def test_refusals_name_the_url_and_the_cause(awkward, name, cause):
    with pytest.raises(lazyclip.LazyClipError, match=f"{awkward.url(name)} .*{cause}"):
        VideoClipRef.from_file(awkward.url(name))


@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*")), ids=lambda path: path.name)
def test_public_files(path, backend):
    with RangeServer(PUBLIC) as server:
        ref, local = VideoClipRef.from_file(server.url(path.name)), VideoClipRef.from_file(path)
        picks = torch.randperm(len(local))[:3]
        assert torch.equal(ref.timestamps, local.timestamps)
        assert torch.equal(ref[picks].decode(backend=backend), local[picks].decode())
