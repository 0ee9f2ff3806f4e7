"""The decoder uses all that an index tells it, whichever version of PyAV built the index."""

import errno
from types import SimpleNamespace

import av
import numpy as np
import pytest

from lazyclip._codec import compat
from lazyclip._codec.base import Codec, Picture, Preamble, UnknownColours
from lazyclip._codec.colour import Colours, noise_frame
from lazyclip._codec.pyav import PyAVDecoder
from tests.numbered import TESTS, X264, numbers, run_python, write_video

PIXELS = TESTS / "data" / "pixels"


def demux(path):
    with av.open(path) as container:
        context = container.streams.video[0].codec_context
        codec = Codec("h264", context.width, context.height, "yuv420p", context.extradata)
        return codec, [memoryview(bytes(p)) for p in container.demux() if p.size]


def decode(codec, payloads, preambles):
    decoder, picture = PyAVDecoder(codec), Picture(codec.height, codec.width)
    packets = [(data, n, 0, preambles.get(n)) for n, data in enumerate(payloads)]
    return np.array([decoder.planes(frame, picture, True) for _, frame in decoder.decode(packets)])


def test_each_frame_gets_the_palette_that_was_last_sent():
    palettes = np.random.default_rng(0).integers(256, size=(2, 256, 4), dtype="u1")
    indices = np.arange(256, dtype="u1").reshape(8, 32)
    preambles = {2 * n: Preamble(palette=palette.tobytes()) for n, palette in enumerate(palettes)}
    codec = Codec("rawvideo", 32, 8, "pal8", bits_per_sample=8)

    frames = decode(codec, [memoryview(indices.tobytes())] * 4, preambles)

    expected = palettes[[0, 0, 1, 1]][:, indices, 2::-1]
    assert np.array_equal(frames, expected.transpose(0, 3, 1, 2))


def test_new_extradata_takes_effect_and_loses_no_frame_that_was_held_back(tmp_path):
    (codec, first), (other, second) = (
        demux(write_video(tmp_path / f"{n}.mp4", range(n, n + 9), options=X264 | {"coder": coder}))
        for n, coder in [(0, "1"), (9, "0")]
    )
    change = Preamble(new_extradata=other.extradata)

    assert numbers(decode(codec, first + second, {9: change})) == list(range(18))
    assert numbers(decode(codec, second, {0: change})) == list(range(9, 18))


def test_the_reorder_depth_reaches_a_decoder_whose_stream_does_not_state_it():
    codec, payloads = demux(PIXELS / "reordering_unstated.h264")

    assert len(decode(codec, payloads, {})) < 16
    assert len(decode(codec._replace(reorder_depth=2), payloads, {})) == 16


@pytest.mark.parametrize("matrix", [3, 8, 10, 14])
def test_a_colour_matrix_that_ffmpeg_lacks_is_refused(matrix):
    frame = noise_frame(32, 16, "yuv420p")
    frame.colorspace = matrix
    with pytest.raises(UnknownColours, match=f"colour matrix {matrix}"):
        Colours().planes(frame, Picture(16, 32), False)


def test_one_frame_s_colour_tags_do_not_reach_the_next():
    colours, frame, picture = Colours(), noise_frame(32, 16, "yuv444p"), Picture(16, 32)
    for frame.colorspace, frame.color_range in [(1, 2), (5, 1), (9, 1), (2, 0), (5, 2)]:
        alone = Colours().planes(frame, picture, True)
        assert np.array_equal(colours.planes(frame, picture, True), alone)


@pytest.mark.parametrize(
    ("code", "kind"),
    [(errno.ENOMEM, MemoryError), (errno.EAGAIN, OSError), (errno.EMFILE, OSError)],
)
def test_a_shortage_that_ffmpeg_names_is_not_blamed_on_the_file(monkeypatch, code, kind):
    def fail(*arguments):
        raise av.FFmpegError(code, "short")

    decoder = PyAVDecoder(Codec("h264", 32, 16, "yuv420p"))
    monkeypatch.setattr(decoder, "_context", SimpleNamespace(decode=fail, is_open=False))
    monkeypatch.setattr(compat, "reformat", fail)

    with pytest.raises(kind):
        list(decoder.decode([]))
    with pytest.raises(kind):
        decoder.planes(noise_frame(32, 16, "yuv444p"), Picture(16, 32), True)


SHORT_OF_MEMORY = """
import importlib.util, os, resource, sys
# The package's own __init__ would spend seconds on importing torch.
sys.modules["lazyclip"] = importlib.util.module_from_spec(importlib.util.find_spec("lazyclip"))
from lazyclip._codec.base import Codec, Picture
from lazyclip._codec.pyav import PyAVDecoder

packet = (memoryview(open(sys.argv[1], "rb").read()), 0, 1, None)
for spare in [*range(1, 30, 2), 500]:
    if not os.fork():
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20),) * 2)
        try:
            decoder = PyAVDecoder(Codec("h264", 1920, 1080, "yuv420p"))
            for _, frame in decoder.decode([packet]):
                print(decoder.planes(frame, Picture(1080, 1920), True).shape, flush=True)
        except Exception as error:
            print("short" if isinstance(error, MemoryError) else repr(error), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_a_decoder_that_really_runs_out_of_memory_says_so(tmp_path):
    path = write_video(tmp_path / "large.h264", [0], size=(1080, 1920))

    assert set(run_python(SHORT_OF_MEMORY, path).splitlines()) == {"short", "(3, 1080, 1920)"}
