"""Colour conversion gives the frames that playback gives, under every version of PyAV."""

import platform

import av
import numpy as np
import pytest
import torch

import lazyclip
from lazyclip import BackendError
from lazyclip._codec import colour, compat
from lazyclip._codec.colour import Colours
from tests.numbered import TESTS, play, run_python
from tests.references import VideoClipRef, needs_torchrl

PIXELS = TESTS / "data" / "pixels"
STORED = dict(np.load(PIXELS / "expected.npz"))
# FFmpeg's routines for other processors round differently.
SLACK = 0 if platform.machine() == "x86_64" else 3


def distance(frames, name):
    assert frames.shape == STORED[name].shape
    return np.abs(frames.numpy().astype(int) - STORED[name]).max()


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("backend", ["auto", "pyav"])
def test_frames_equal_the_stored_pixels(name, backend):
    try:
        ref = VideoClipRef.from_file(PIXELS / name)
    except BackendError as refusal:
        assert name == "new_extradata.flv" and not compat.HAS_SIDE_DATA and "PyAV" in str(refusal)
        return

    assert distance(ref.decode(backend=backend), name) <= SLACK
    assert distance(torch.stack([frame.decode(backend=backend) for frame in ref]), name) <= SLACK


# PyAV 17 and later place 10-bit chroma by a tag, which lazyclip and torchcodec ignore.
@pytest.mark.parametrize("name", sorted(set(STORED) - {"bt2020_10bit.mp4"}))
def test_the_player_that_other_tests_compare_with_gives_the_stored_pixels(name):
    assert distance(play(PIXELS / name), name) <= SLACK


def write_noise(path, pix_fmt, size, colorspace=2, color_range=0):
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb" if pix_fmt == "rgb24" else "libx264", rate=30)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = size, pix_fmt
        if pix_fmt != "rgb24":
            context.colorspace, context.color_range = colorspace, color_range
        for _ in range(5):
            noise = rng.integers(256, size=(*size, 3), dtype=np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("size", [(2, 16), (18, 48), (84, 84), (30, 40), (130, 144)])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv422p", "rgb24"])
@pytest.mark.parametrize("backend", ["auto", "pyav"])
def test_every_colour_space_and_width_equals_playback(tmp_path, pix_fmt, size, backend):
    colours = [(2, 0), (1, 1), (1, 2), (6, 2), (9, 1)]
    paths = [write_noise(tmp_path / f"{s}{r}.mp4", pix_fmt, size, s, r) for s, r in colours]
    expected = torch.cat([play(path) for path in paths])
    # Rows are written out of order, so a write past one row's end would spoil a finished one.
    order = torch.randperm(len(expected))

    decoded = VideoClipRef.from_files(paths)[order].decode(backend=backend)

    assert torch.equal(decoded, expected[order])


@pytest.mark.parametrize("dtypes", [(torch.uint8, torch.float32), (torch.int16, torch.uint8)])
@needs_torchrl
def test_a_frame_wanted_in_two_dtypes(episodes, dtypes):
    a, b = (VideoClipRef.from_file(episodes[0], dtype=dtype) for dtype in dtypes)

    from tensordict import TensorDict

    batch = lazyclip.DecodeVideoTransform(in_keys=["a", "b"])(TensorDict(a=a, b=b))

    for key, dtype in zip("ab", dtypes, strict=True):
        torch.testing.assert_close(batch[key], play(episodes[0]).to(dtype), rtol=0, atol=0)


def test_right_pixels_left_in_freed_memory_do_not_vouch_for_a_route(monkeypatch):
    # At some widths, FFmpeg's route to planes leaves the last columns as it found them.
    convert = Colours._convert

    def into_lucky_memory(self, frame, name):
        made = convert(self, frame, name)
        if name == "gbrp":
            rgb = convert(Colours(), frame, "rgb24").to_ndarray()
            for plane, channel in zip(made.planes, (1, 2, 0), strict=True):
                colour.plane_rows(plane)[:, : frame.width] = rgb[..., channel]
        return made

    monkeypatch.setattr(Colours, "_convert", into_lucky_memory)
    probe = colour._planar_shortcut_is_exact.__wrapped__

    assert [width for width in range(2, 100, 2) if probe("yuv420p", width, 16)] == [
        16, 32, 48, 64, 80, 96,
    ]  # fmt: skip


EVERY_WIDTH = """
import hashlib, pathlib, sys
import lazyclip

for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    for backend in ("auto", "pyav"):
        frames, _ = lazyclip.load_video(path, backend=backend)
        print(path.name, hashlib.sha1(frames.tobytes()).hexdigest())
"""


@pytest.mark.slow
def test_no_pixel_depends_on_what_memory_held_before(tmp_path):
    for pix_fmt in ("yuv420p", "yuv422p", "yuv444p", "yuv420p10le"):
        for width in range(32, 66, 2):
            write_noise(tmp_path / f"{pix_fmt}-{width}.mp4", pix_fmt, (18, width))

    # With this variable, glibc fills all the memory that it hands out with one byte.
    first, second = (run_python(EVERY_WIDTH, tmp_path, MALLOC_PERTURB_=byte) for byte in (1, 170))

    assert first == second
    assert len(set(first.splitlines())) == 4 * 17
