import warnings

import pytest
import torch
from numbered import AWKWARD, EXPECTED, awkward_numbers, numbers
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import BackendError, DecodeVideoTransform, LazyClipWarning, VideoClipRef
from lazyclip._decode import cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

COLOUR = [
    name
    for name, entry in EXPECTED.items()
    if entry != "error" and "damaged" not in entry and "depth" not in name
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_is_a_clear_error(steps):
    with pytest.raises(BackendError, match=r'no CUDA GPU.*device="cpu"'):
        DecodeVideoTransform(in_keys=["frame"], device="cuda")(steps)


@needs_gpu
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


@needs_gpu
def test_ordinary_h264_uses_nvdec(monkeypatch):
    monkeypatch.setattr(cuda, "_warned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", LazyClipWarning)
        frames = VideoClipRef(AWKWARD / "moov_end.mp4", [40, 3]).decode(
            device="cuda", size=(40, 40)
        )
    assert awkward_numbers(frames) == [40, 3]


@needs_gpu
@pytest.mark.parametrize("name", ["depth16.mkv", "lossless_rgb.mp4"])
def test_other_streams_are_exact_through_the_cpu_with_one_warning(name, monkeypatch):
    monkeypatch.setattr(cuda, "_warned", set())
    ref = VideoClipRef.from_file(AWKWARD / name)
    with pytest.warns(LazyClipWarning, match="decoded on the CPU") as caught:
        batches = [ref.decode(device="cuda") for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(batches[1].cpu().int(), ref.decode().int())


@needs_gpu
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


@needs_gpu
def test_references_on_the_gpu_decode_there(steps):
    frames = steps.to("cuda")["frame"][[3, 50]].decode()
    assert frames.is_cuda
    assert numbers(frames) == [3, 110]
