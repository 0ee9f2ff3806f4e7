"""A container's list of keyframes is a claim. The packets' own bytes decide."""

import pickle
import shutil

import pytest

import lazyclip
from lazyclip._sources import catalog
from tests.miswritten import ENCODINGS, list_keyframes, rewrite, show_only
from tests.numbered import TESTS, numbers, write_video
from tests.references import VideoClipRef, needs_torchrl

CLAIMS = {
    "first left out": lambda listed: listed[1:],
    "none listed": lambda listed: [],
    "false ones": lambda listed: [0, 5, 17],
    "only false ones": lambda listed: [3, 14],
    "all listed": lambda listed: None,
}


@pytest.fixture(scope="module", params=ENCODINGS)
def honest(request, tmp_path_factory):
    codec, options = ENCODINGS[request.param]
    path = tmp_path_factory.mktemp("honest") / "v.mp4"
    return write_video(path, range(36), codec=codec, options=options, size=(64, 64))


def each_alone(path):
    return [numbers(frame.decode()) for frame in VideoClipRef.from_file(path)]


@pytest.mark.parametrize("claim", CLAIMS)
@pytest.mark.parametrize("shown", [(0, 36), (7, 29)], ids=["whole", "edited"])
def test_an_mp4_that_mislists_its_keyframes(honest, tmp_path, claim, shown):
    path = shutil.copy(honest, tmp_path / "v.mp4")
    list_keyframes(path, CLAIMS[claim])
    show_only(path, *shown)
    assert each_alone(path) == list(range(*shown))


@pytest.mark.parametrize("listed", [(12, 24), (0, 5, 17)])
def test_matroska_that_mislists_its_keyframes(honest, tmp_path, listed):
    path = rewrite(honest, tmp_path / "v.mkv", lambda number, data, _: (data, number in listed))
    assert each_alone(path) == list(range(36))


def test_unlisted_keyframes_are_places_to_start(tmp_path):
    codec, options = ENCODINGS["hevc"]
    path = write_video(tmp_path / "v.mp4", range(36), codec=codec, options=options, size=(64, 64))
    list_keyframes(path, lambda listed: [])
    assert catalog.describe(path)[1].index.entry_frames.tolist() == [0, 12, 24]


def test_ffv1_with_false_keyframes(tmp_path):
    whole = write_video(tmp_path / "a.mkv", range(24), codec="ffv1", options={"g": "12"})
    path = rewrite(whole, tmp_path / "b.mkv", lambda number, data, _: (data, number % 5 == 2))
    assert each_alone(path) == list(range(24))


@needs_torchrl
def test_a_stored_reference_keeps_its_frames_though_the_numbering_was_corrected():
    """The fixture was built when this file's first group was lost. Never regenerate it."""
    folder = TESTS / "data" / "unlisted-v1"
    lazyclip.relocate("/data", folder)
    stored = pickle.loads((folder / "reference.pkl").read_bytes())
    for _ in ("scanned", "cached"):
        assert numbers(stored.decode()) == list(range(12, 36))
        assert stored.timestamps[0] == 0
        assert numbers(VideoClipRef.from_file(folder / "v.mp4").decode()) == list(range(36))
        lazyclip.clear_video_decoder_cache()
