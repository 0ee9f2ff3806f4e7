"""Needs a CUDA GPU. `.ci/gpu` runs these, and test_cuda_logic.py covers what it can without."""

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import DecodeVideoTransform, LazyClipWarning, VideoClipRef
from lazyclip._decode import driver
from tests.numbered import AWKWARD, EXPECTED, X264, awkward_numbers, numbers, write_video

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

LARGE = (256, 320)  # NVDEC refuses frames under about 144 pixels a side.

COLOUR = [
    name
    for name, entry in EXPECTED.items()
    if entry != "error" and "damaged" not in entry and "depth" not in name
]


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
@pytest.mark.parametrize("name", COLOUR)
def test_awkward_files(name):
    ref, shown = VideoClipRef.from_file(AWKWARD / name), EXPECTED[name]["frames"]
    frames = ref.decode(device="cuda")

    assert frames.is_cuda
    assert awkward_numbers(frames) == shown
    assert (frames.cpu().float() - ref.decode()).abs().mean() < 6
    for frame in torch.randperm(len(ref)).tolist():
        assert awkward_numbers(ref[frame].decode(device="cuda")) == shown[frame]


@pytest.mark.filterwarnings("error::lazyclip.LazyClipWarning")
@pytest.mark.parametrize("size", [None, (96, 128)])
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", X264),
        ("libx264", X264 | {"colorspace": "bt709", "color_range": "pc"}),
        ("libx265", {"x265-params": "keyint=12:log-level=none"}),
        ("libvpx-vp9", {"g": "12", "deadline": "realtime"}),
    ],
)
def test_nvdec_decodes_the_common_codecs(tmp_path, codec, options, size):
    path = write_video(tmp_path / "a.mp4", range(40), codec=codec, options=options, size=LARGE)
    order = [39, 3, 3, 0, *range(10, 27)]
    ref = VideoClipRef.from_file(path)[order]
    driver.runs_by_loop().clear()

    frames = ref.decode(device="cuda", size=size)

    assert set(driver.runs_by_loop()) == {driver.NVDEC}
    assert frames.is_cuda and numbers(frames) == order
    assert (frames.cpu().float() - ref.decode(size=size)).abs().mean() < 3


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
def test_av1_uses_nvdec_where_the_gpu_has_it_and_else_the_native_loop(tmp_path):
    path = write_video(tmp_path / "a.mp4", range(20), codec="libsvtav1", size=LARGE)
    driver.runs_by_loop().clear()
    frames = VideoClipRef.from_file(path).decode(device="cuda")
    assert set(driver.runs_by_loop()) in ({driver.NVDEC}, {driver.NATIVE})
    assert numbers(frames) == list(range(20))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_prefetched_batches_arrive_on_the_callers_device(steps):
    transform = DecodeVideoTransform(in_keys=["frame"], device="cuda")
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(120), transform=transform, batch_size=8, prefetch=2
    )
    buffer.extend(steps)
    with torch.cuda.device(1):
        assert {buffer.sample()["frame"].device.index for _ in range(6)} == {1}


@pytest.mark.parametrize("name", ["depth16.mkv", "lossless_rgb.mp4"])
def test_other_streams_are_exact_through_the_cpu_with_one_warning(name):
    ref = VideoClipRef.from_file(AWKWARD / name)
    with pytest.warns(LazyClipWarning, match="decoded on the CPU") as caught:
        batches = [ref.decode(device="cuda") for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(batches[1].cpu().int(), ref.decode().int())


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_prefetched_batches_are_ready_on_a_busy_stream(steps, cache_bytes):
    transform = DecodeVideoTransform(in_keys=["frame"], device="cuda", cache_bytes=cache_bytes)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(120), transform=transform, batch_size=32, prefetch=4
    )
    buffer.extend(steps)
    load, copies = torch.rand(4096, 4096, device="cuda"), []
    for _ in range(20):
        load @ load
        sample = buffer.sample()
        copies.append((sample["frame"].clone(), sample["number"]))
    for frames, expected in copies:
        assert frames.is_cuda
        assert numbers(frames) == expected.tolist()


def test_references_on_the_gpu_decode_there(steps):
    frames = steps.to("cuda")["frame"][[3, 50]].decode()
    assert frames.is_cuda
    assert numbers(frames) == [3, 110]
