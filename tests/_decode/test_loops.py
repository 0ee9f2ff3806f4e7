"""The native loop and the PyAV loop give the same pixels, and each runs when it should."""

import functools
import os
import sys

import av
import numpy as np
import pytest
import torch

import lazyclip
from lazyclip import VideoClipRef
from lazyclip._decode import driver, native
from lazyclip._decode.driver import NATIVE, PYAV
from tests.numbered import AWKWARD, EXPECTED, numbers, write_video

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")

# Their parameter sets change midway, so packets must be amended before they are fed.
ONLY_PYAV = {"concat_mixed.mp4", "resized.mp4"}


def decode(ref, **options):
    """The frames, and the loops that finished runs."""
    driver.runs_by_loop().clear()
    return ref.decode(**options), set(driver.runs_by_loop())


@pytest.fixture
def both(monkeypatch):
    """Decode with each loop. Returns the frames, and the loops that ran by default."""

    def compare(ref, **options):
        frames, loops = decode(ref, **options)
        with monkeypatch.context() as patch:
            patch.setattr(native, "obstacle", lambda: "it is turned off")
            expected, others = decode(ref, **options)
        assert others == {PYAV}
        assert frames.numpy().tobytes() == expected.numpy().tobytes()
        return frames, loops

    return compare


@pytest.mark.parametrize("name", [name for name, entry in EXPECTED.items() if entry != "error"])
def test_awkward_files(both, name):
    ref, entry = VideoClipRef.from_file(AWKWARD / name), EXPECTED[name]
    good = torch.tensor(
        [i for i, n in enumerate(entry["frames"]) if n not in entry.get("damaged", [])]
    )
    loop = PYAV if name in ONLY_PYAV else NATIVE

    assert both(ref[good])[1] == {loop}
    picks = ref[good[torch.randint(len(good), (12,))]]
    assert both(picks, num_threads=1)[1] == {loop}
    # Depth is resized by picking samples, which is left to NumPy.
    assert both(picks, size=(37, 50))[1] == {PYAV if "depth" in name else loop}


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ((480, 640), (224, 224)),
        ((48, 64), (48, 31)),
        ((48, 64), (95, 64)),
        ((30, 42), (1, 1)),
        ((2, 6), (9, 17)),
        ((90, 250), (7, 9)),
    ],
)
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "gray", "bgr0"])
def test_resizing_noise(both, tmp_path, source, size, pix_fmt):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=30)
        (stream.height, stream.width), stream.pix_fmt = source, pix_fmt
        noise = np.random.default_rng(1).integers(256, size=(*source, 3), dtype=np.uint8)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(noise, format="rgb24")))
        container.mux(stream.encode())

    frames, loops = both(VideoClipRef.from_file(tmp_path / "a.mkv"), size=size)

    assert frames.shape[-2:] == size
    assert loops == {NATIVE}


def test_recordings_and_many_threads(both, tmp_path, steps):
    pixels = steps["frame"].decode()
    recorder = lazyclip.RecordVideoTransform(tmp_path, in_keys=["pixels"])
    stored = recorder.inv(steps.select().set("pixels", pixels))["pixels"]
    order = torch.randperm(120)

    frames, loops = both(stored[order], num_threads=7)

    assert torch.equal(frames, pixels[order])
    assert loops == {NATIVE}


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="needs Linux's counters")
def test_the_native_loop_reads_each_slice_once(steps):
    def count():
        with open("/proc/thread-self/io", "rb", buffering=0) as counters:
            return int(counters.read(4096).split()[5])

    ref = steps["frame"][[*range(1, 6), *range(26, 38), *range(45, 75), *range(90, 98)]]
    ref.decode(num_threads=1)
    before = count()
    _, loops = decode(ref, num_threads=1)

    assert count() - before == 4 + 1  # Reading the counter counts too.
    assert loops == {NATIVE}


def unbuilt(patch):
    patch.setitem(sys.modules, "lazyclip._decode._loop", None)
    patch.setattr(native, "_loop", native._loop.__wrapped__)


def moved(position, by):
    def move(patch):
        major = av.library_versions["libavutil"][0]
        offsets = list(native._OFFSETS[major])
        offsets[position] += by
        patch.setitem(native._OFFSETS, major, offsets)

    return move


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (unbuilt, "install a C compiler"),
        (lambda patch: patch.setitem(av.library_versions, "libavutil", (99,)), "libavutil 99"),
        (lambda patch: patch.setitem(native._FUNCTIONS, "av.codec.context", "absent"), "absent"),
        *[(moved(field, by), "lay out") for field in range(4) for by in (-4, 4)],
    ],
)
def test_a_failed_proof_leaves_the_pyav_loop(steps, monkeypatch, fault, reason):
    prove = native.obstacle.__wrapped__
    with monkeypatch.context() as patch:
        fault(patch)
        patch.setattr(native, "obstacle", functools.cache(prove))
        frames, loops = decode(steps["frame"])
        found = native.obstacle()
    assert prove() == ""  # This binds the right offsets again.

    assert reason in found
    assert numbers(frames) == steps["number"].tolist()
    assert loops == {PYAV}


def test_a_kind_of_frame_that_converts_differently_is_left_to_pyav(tmp_path, monkeypatch):
    ref = VideoClipRef.from_file(write_video(tmp_path / "a.mp4", range(30), size=(52, 68)))
    exact = native._filter
    monkeypatch.setattr(native, "_filter", lambda *a: (*exact(*a)[:3], exact(*a)[3] - 1))

    frames, loops = decode(ref, size=(41, 43))

    assert numbers(frames) == list(range(30))
    assert loops == {PYAV}
    monkeypatch.setattr(native.NativeDecoder, "decode", None)  # It is not tried again.
    assert torch.equal(ref.decode(size=(41, 43)), frames)


def test_the_demo_says_which_loop_ran(command, episodes, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyclip.cli.demo._SECONDS_TIMED", 0.01)
    words = ("demo", episodes[0], "-o", tmp_path / "a.png")
    assert "Loop:    native" in command(*words)
    monkeypatch.setattr(native, "obstacle", lambda: "it was not built")
    assert "Loop:    PyAV. The native loop is off, because it was not built" in command(*words)
