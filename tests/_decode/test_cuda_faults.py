"""Failures and streams on CUDA, with the CPU standing in. test_cuda.py needs a real GPU."""

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import DecodeVideoTransform, LazyClipWarning
from lazyclip._codec import torchcodec
from lazyclip._decode import cuda, driver
from tests import fake_cuda
from tests.numbered import needs_torchcodec, numbers

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")


@pytest.fixture
def gpu(monkeypatch):
    cuda._coding_verdicts().clear()
    return fake_cuda.install(monkeypatch)


def fail(*_):
    raise RuntimeError("CUDA error 100")


@needs_torchcodec
@pytest.mark.parametrize("stage", ["starting", "resetting", "converting"])
def test_the_cpu_takes_over_wherever_nvdec_fails(steps, gpu, monkeypatch, stage):
    library = torchcodec.library()
    if stage == "starting":
        monkeypatch.setattr(library, "VideoPacketDecoder", fail)
    elif stage == "resetting":
        monkeypatch.setattr(gpu.packet_decoder, "reset", fail)
    else:
        monkeypatch.setattr(type(library.ColorConverter("cpu")), "convert", fail)
    driver.runs_by_loop().clear()
    with pytest.warns(LazyClipWarning, match="NVDEC failed.*CUDA error 100"):
        frames = steps["frame"].decode(device="cuda")

    assert numbers(frames) == steps["number"].tolist()
    assert set(driver.runs_by_loop()) == {driver.PYAV}


@pytest.mark.parametrize("backend", ["pyav", pytest.param("auto", marks=needs_torchcodec)])
def test_all_work_happens_with_the_wanted_gpu_current(steps, gpu, monkeypatch, backend):
    if backend == "auto":
        library = torchcodec.library()
        for name in "VideoDecoder", "VideoPacketDecoder":

            def noted(source, device, make=getattr(library, name), **options):  # noqa: B008
                if device != "cpu":
                    gpu.current.append(torch.cuda.current_device())
                return make(source, device=device, **options)

            monkeypatch.setattr(library, name, noted)
    steps["frame"].decode(device="cuda:2", backend=backend, num_threads=2)

    assert set(gpu.current) == {2} and len(gpu.current) >= (2 if backend == "pyav" else 4)
    assert torch.cuda.current_device() == 0


def test_a_prefetched_batch_is_recorded_on_the_stream_that_takes_it(steps, gpu, monkeypatch):
    transform = DecodeVideoTransform(in_keys=["frame"], device="cuda", backend="pyav")
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(120), transform=transform, batch_size=4, prefetch=2
    )
    buffer.extend(steps)
    recorded = set()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: getattr(gpu.thread, "stream", 0))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.ndim == 4))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: recorded.add((t.data_ptr(), s)))
    for gpu.thread.stream in range(1, 5):
        frames = buffer.sample()["frame"]
        assert (frames.data_ptr(), gpu.thread.stream) in recorded
    buffer.empty()
