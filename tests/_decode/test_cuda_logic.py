"""What lazyclip decides on CUDA, with the CPU standing in. test_cuda.py needs a real GPU."""

import shutil
from types import SimpleNamespace

import av
import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lazyclip import (
    BackendError,
    DecodeVideoTransform,
    LazyClipWarning,
    RecordVideoTransform,
    VideoClipRef,
)
from lazyclip._codec import decoders, torchcodec
from lazyclip._decode import cuda, driver
from lazyclip._decode.driver import NATIVE, NVDEC, PYAV
from tests import fake_cuda
from tests.numbered import AWKWARD, X264, needs_torchcodec, numbers, write_video

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU"),
    pytest.mark.filterwarnings("error::lazyclip.LazyClipWarning"),
]


@pytest.fixture
def gpu(monkeypatch):
    cuda._coding_verdicts().clear()
    return fake_cuda.install(monkeypatch)


def decode(ref, **options):
    driver.runs_by_loop().clear()
    return ref.decode(device="cuda", **options), set(driver.runs_by_loop())


def test_cuda_without_a_gpu_is_a_clear_error(steps):
    with pytest.raises(BackendError, match=r'no CUDA GPU.*device="cpu"'):
        DecodeVideoTransform(in_keys=["frame"], device="cuda")(steps)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_cuda_means_the_callers_device(steps, gpu, prefetch):
    transform = DecodeVideoTransform(in_keys=["frame"], device="cuda", backend="pyav")
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(120), transform=transform, batch_size=4, prefetch=prefetch
    )
    buffer.extend(steps)
    torch.cuda.set_device(3)
    for _ in range(5):
        batch = buffer.sample()
        assert numbers(batch["frame"]) == batch["number"].tolist()
    buffer.empty()
    assert set(gpu.devices) == {3}


def test_the_cpu_fills_one_pinned_batch_which_goes_up_once_before_its_cast(steps, gpu):
    frames, loops = decode(steps["frame"][35:45], backend="pyav", dtype=torch.float32)

    assert (frames.dtype, numbers(frames)) == (torch.float32, steps["number"][35:45].tolist())
    assert loops == {NATIVE}
    assert gpu.pinned == [(10, 3, 48, 64)]
    assert gpu.uploads == [((10, 3, 48, 64), torch.uint8)]


def test_an_old_torchcodec_warns_once_and_uploads(steps, gpu, monkeypatch):
    monkeypatch.setattr(torchcodec.metadata, "version", lambda name: "0.17.0")
    monkeypatch.setattr(torchcodec, "obstacle", torchcodec.obstacle.__wrapped__)
    with pytest.warns(LazyClipWarning, match=r"on the CPU.*torchcodec>=1\.0") as caught:
        results = [decode(steps["frame"]) for _ in range(2)]

    assert len(caught) == 1
    assert (numbers(results[1][0]), results[1][1]) == (steps["number"].tolist(), {NATIVE})
    with pytest.raises(BackendError, match=r"0\.17\.0.*torchcodec>=1\.0"):
        steps["frame"].decode(backend="torchcodec")


@needs_torchcodec
class TestNvdec:
    def test_only_wanted_frames_leave_the_decoder(self, steps, gpu, monkeypatch):
        left, receive = [], gpu.packet_decoder._receive_ready_frames

        def counted(decoder):
            left.extend(frames := receive(decoder))
            return frames

        monkeypatch.setattr(gpu.packet_decoder, "_receive_ready_frames", counted)
        frames, loops = decode(steps["frame"][[11, 22, 22, 75]])

        assert (numbers(frames), loops, len(left)) == ([11, 22, 22, 135], {NVDEC}, 3)
        assert not gpu.uploads

    @pytest.mark.parametrize("cache_bytes", [0, 10**7])
    def test_one_batch_mixes_nvdec_and_the_cpu(self, steps, episodes, tmp_path, gpu, cache_bytes):
        rgb = write_video(tmp_path / "a.mp4", range(500, 505), codec="libx264rgb", pix_fmt="rgb24")
        data = (
            steps[:4].select().set("a", VideoClipRef.from_files([episodes[0], rgb])[[41, 3, 44, 7]])
        )
        transform = DecodeVideoTransform(in_keys=["a"], device="cuda", cache_bytes=cache_bytes)
        driver.runs_by_loop().clear()
        with pytest.warns(LazyClipWarning, match="does not take h264 in gbrp"):
            for _ in range(2):
                assert numbers(transform(data.copy())["a"]) == [501, 3, 504, 7]
        assert set(driver.runs_by_loop()) == {NVDEC, NATIVE}

    def test_recordings_are_decoded_on_the_cpu(self, steps, tmp_path, gpu):
        recorder = RecordVideoTransform(tmp_path, in_keys=["pixels"], crf=18)
        stored = recorder.inv(steps.select().set("pixels", steps["frame"].decode()))["pixels"]
        with pytest.warns(LazyClipWarning, match="decoded on the CPU"):
            frames, loops = decode(stored)
        assert (numbers(frames), loops) == (steps["number"].tolist(), {NATIVE})

    def test_an_odd_file_does_not_decide_for_its_coding(self, episodes, tmp_path, gpu, monkeypatch):
        odd, opener = shutil.copy(episodes[1], tmp_path), torchcodec.library().VideoDecoder

        def fussy(file, **options):
            if file.name == odd:
                raise ValueError("no duration")
            return opener(file, **options)

        monkeypatch.setattr(torchcodec.library(), "VideoDecoder", fussy)
        with pytest.warns(LazyClipWarning, match="torchcodec can't open it"):
            assert decode(VideoClipRef.from_file(odd))[1] == {NATIVE}
        assert decode(VideoClipRef.from_file(episodes[0]))[1] == {NVDEC}

    def test_a_coding_that_the_gpu_lacks(self, gpu, monkeypatch):
        probe = lambda file, device, **_: SimpleNamespace(cpu_fallback="no AV1" * (device != "cpu"))  # noqa: E731
        monkeypatch.setattr(torchcodec.library(), "VideoDecoder", probe)
        with pytest.warns(LazyClipWarning, match="no AV1"):
            assert decode(VideoClipRef.from_file(AWKWARD / "av1_gop2.mp4"))[1] == {NATIVE}

    @pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
    def test_a_shortage_while_probing_is_no_verdict(self, steps, gpu, monkeypatch, error):
        def short(file, device, **_):
            if device != "cpu":
                raise error("CUDA out of memory")
            return SimpleNamespace(cpu_fallback="")

        with monkeypatch.context() as patch:
            patch.setattr(torchcodec.library(), "VideoDecoder", short)
            if error is RuntimeError:
                with pytest.warns(LazyClipWarning, match="just now"):
                    assert decode(steps["frame"])[1] == {NATIVE}
            else:
                with pytest.raises(error):
                    decode(steps["frame"])
        assert decode(steps["frame"])[1] == {NVDEC}

    @pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
    def test_a_failed_decoder_is_not_reused(self, steps, gpu, monkeypatch, error):
        def broken(decoder, packet):
            raise error("CUDA out of memory")

        with monkeypatch.context() as patch:
            patch.setattr(gpu.packet_decoder, "decode", broken)
            if error is RuntimeError:
                with pytest.warns(LazyClipWarning, match="NVDEC failed"):
                    frames, loops = decode(steps["frame"])
                assert (numbers(frames), loops) == (steps["number"].tolist(), {PYAV})
            else:
                with pytest.raises(error):
                    decode(steps["frame"])
        assert not [d for _, d in decoders._idle() if isinstance(d, torchcodec.TorchCodecDecoder)]
        assert decode(steps["frame"])[1] == {NVDEC}

    def test_colour_tags_that_only_the_container_has(self, tmp_path, gpu):
        plain = write_video(tmp_path / "plain.mp4", range(9))
        both = write_video(tmp_path / "both.mp4", range(9), options=X264 | {"colorspace": "bt709"})
        with av.open(str(plain)) as source, av.open(str(tmp_path / "only.mkv"), "w") as target:
            stream = target.add_stream_from_template(source.streams.video[0])
            stream.codec_context.colorspace = 1
            for packet in source.demux():
                packet.stream = stream
                target.mux([packet] if packet.size else [])

        assert decode(VideoClipRef.from_file(both))[1] == {NVDEC}
        with pytest.warns(LazyClipWarning, match="colour tags of its container"):
            assert decode(VideoClipRef.from_file(tmp_path / "only.mkv"))[1] == {NATIVE}
