"""Every file in tests/data/awkward, on every backend."""

import random
import warnings

import numpy as np
import pytest
import torch

import lazyclip
from lazyclip._codec import torchcodec
from tests.data.make_awkward import draw, draw_depth
from tests.numbered import AWKWARD, EXPECTED, PUBLIC, awkward_numbers, needs_torchcodec, play
from tests.references import VideoClipRef

PLAYABLE = [name for name, entry in EXPECTED.items() if entry != "error"]


def shown(frames, entry):
    if frames.dtype == torch.uint16:
        frames = frames.int() >> int(entry["lossless"][-2:]) - 8
    return awkward_numbers(frames)


@pytest.mark.parametrize("name", PLAYABLE)
def test_frames_match_in_order_shuffled_and_sliced(name, backend):
    entry = EXPECTED[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ref = VideoClipRef.from_file(AWKWARD / name)
        assert len(ref) == len(entry["frames"])
        good = [i for i, n in enumerate(entry["frames"]) if n not in entry.get("damaged", [])]
        whole = ref[good].decode(backend=backend)
    assert [w.category for w in caught] == [lazyclip.LazyClipWarning] * ("truncated" in entry)
    assert shown(whole, entry) == [entry["frames"][i] for i in good]
    assert whole.shape[-2:] == (entry["height"], entry["width"])

    rng = random.Random(0)
    for at in rng.sample(range(len(good)), len(good)):
        assert torch.equal(ref[good[at]].decode(backend=backend), whole[at]), good[at]
    for at in range(0, len(good), 5):
        assert torch.equal(ref[good[at : at + 7]].decode(backend=backend), whole[at : at + 7])


@needs_torchcodec
@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("name", [name for name in PLAYABLE if "damaged" not in EXPECTED[name]])
def test_backends_give_the_same_pixels(name):
    ref = VideoClipRef.from_file(AWKWARD / name)
    pyav, torchcodec = (ref.decode(backend=backend).int() for backend in ("pyav", "torchcodec"))
    assert torch.equal(pyav, torchcodec)


@pytest.mark.parametrize("name", [name for name in PLAYABLE if "lossless" in EXPECTED[name]])
def test_lossless_files_are_exact(name, backend):
    kind, frames = EXPECTED[name]["lossless"], EXPECTED[name]["frames"]
    if kind == "rgb":
        drawn = np.stack([draw(n).transpose(2, 0, 1) for n in frames])
    else:
        drawn = np.stack([draw_depth(n, int(kind[-2:]))[None] for n in frames])

    decoded = VideoClipRef.from_file(AWKWARD / name).decode(backend=backend).numpy()

    assert decoded.dtype == drawn.dtype
    assert np.array_equal(decoded, drawn)


@pytest.mark.parametrize("name", [name for name in PLAYABLE if "damaged" in EXPECTED[name]])
def test_each_damaged_frame_raises_with_file_and_frame(name, backend):
    ref = VideoClipRef.from_file(AWKWARD / name)
    for frame in EXPECTED[name]["damaged"]:
        with pytest.raises(lazyclip.DamagedVideoError, match=rf"{name} .* frame {frame}\b"):
            ref[frame].decode(backend=backend)


def test_second_stream(backend):
    ref = VideoClipRef.from_file(AWKWARD / "two_videos.mp4", stream=1)
    expected = EXPECTED["two_videos.mp4"]["second_stream"]["frames"]
    assert awkward_numbers(ref.decode(backend=backend)) == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty.mp4", "is empty"),
        ("lfs_pointer.mp4", "Git LFS pointer"),
        ("audio_only.mp4", "only audio"),
        ("truncated_no_moov.mp4", "without its index"),
        ("expected.json", "not a video"),
        ("../awkward", "is a folder"),
        ("missing.mp4", "does not exist"),
    ],
)
def test_refusals_name_the_file_and_the_cause(name, cause):
    with pytest.raises(lazyclip.LazyClipError, match=f"{name.removeprefix('../')} .*{cause}"):
        VideoClipRef.from_file(AWKWARD / name)


def test_a_stream_that_is_not_video_is_refused():
    with pytest.raises(lazyclip.InvalidVideoError, match=r"no video stream 0.*\[1\]"):
        VideoClipRef.from_file(AWKWARD / "audio_first.mp4", stream=0)


@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*")), ids=lambda path: path.name)
def test_public_files_equal_a_sequential_decode(path, backend):
    if "hdr" in path.name:  # PyAV by itself sites 10-bit chroma differently.
        if not torchcodec.is_available():
            pytest.skip("torchcodec does not load")
        expected = torchcodec.library().VideoDecoder(path)[:]
    else:
        expected = play(path)
    ref = VideoClipRef.from_file(path)
    picks = torch.randperm(len(ref))[:8]

    assert torch.equal(ref.decode(backend=backend), expected)
    assert torch.equal(ref[picks].decode(backend=backend), expected[picks])
