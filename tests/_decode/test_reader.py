"""What a batch costs, and the options of the reader."""

import shutil

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.nn.functional import interpolate

import lazyclip
from lazyclip import DecodeVideoTransform, UsageError, VideoClipRef
from lazyclip._codec import decoders, pyav
from lazyclip._decode import fetch, native, schedule
from lazyclip._io.source import LocalFile
from lazyclip._runtime import threads
from tests.data.make_awkward import draw_depth
from tests.numbered import AWKWARD, numbers, write_video


@pytest.fixture
def pyav_loop(monkeypatch):
    """Its steps can be watched. test_loops.py shows that the native loop does the same."""
    monkeypatch.setattr(native, "obstacle", lambda: "it is turned off")


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def recorded(*args):
        calls.append(args)
        return original(*args)

    monkeypatch.setattr(owner, name, recorded)
    return calls


def test_each_slice_is_one_ranged_read_for_all_keys(steps, monkeypatch, pyav_loop, backend):
    rows = torch.cat([torch.arange(*ends) for ends in [(1, 6), (26, 38), (45, 75), (90, 98)]])
    batch = steps[rows]
    batch["next", "frame"] = steps["frame"][rows + 1]
    reads = spy(monkeypatch, LocalFile, "read_into")

    DecodeVideoTransform(in_keys=["frame", ("next", "frame")], backend=backend)(batch)

    assert len(reads) == 4
    assert numbers(batch["frame"]) == batch["number"].tolist()
    assert numbers(batch["next", "frame"]) == (batch["number"] + 1).tolist()


@pytest.mark.parametrize("name", ["h264_open_gop.mp4", "av1_gop2.mp4", "audio_first.mkv"])
def test_any_slice_of_a_file_is_one_read(name, monkeypatch, pyav_loop):
    ref = VideoClipRef.from_file(AWKWARD / name)
    reads = spy(monkeypatch, LocalFile, "read_into")
    for start in range(40):
        ref[start : start + 20].decode()
    assert len(reads) == 40


def test_each_distinct_frame_is_decoded_once(steps, monkeypatch, pyav_loop):
    batch = TensorDict(a=steps["frame"][[3, 3, 4, 50]], b=steps["frame"][[4, 5, 50, 3]])
    converted = spy(monkeypatch, pyav.PyAVDecoder, "planes")

    DecodeVideoTransform(in_keys=["a", "b"], offsets=[0, 1])(batch)

    assert len(converted) == len({3, 4, 5, 6, 50, 51})
    batch["a"].zero_()  # Keys share no memory.
    assert numbers(batch["b"]) == [[4, 5], [5, 6], [110, 111], [3, 4]]


def test_an_enormous_group_is_read_in_pieces(tmp_path, monkeypatch):
    path = write_video(tmp_path / "one_group.mp4", range(60), options={"g": "999"})
    ref = VideoClipRef.from_file(path)
    for module in (fetch, schedule):
        monkeypatch.setattr(module, "MAX_READ_BYTES", 1000)
    reads = spy(monkeypatch, LocalFile, "read_into")

    assert numbers(ref.decode()) == list(range(60))
    assert len(reads) > 2


@pytest.mark.parametrize("size", [(24, 40), (96, 70), (48, 64)])
def test_size_is_an_antialiased_bilinear_resize(steps, size, backend):
    ref = steps["frame"][35:45]
    expected = interpolate(ref.decode().float(), size, mode="bilinear", antialias=True)

    resized = ref.decode(size=size, backend=backend)

    assert resized.dtype == torch.uint8
    assert (resized - expected).abs().max() <= 1.01


def test_resized_depth_holds_only_measured_values():
    depth = VideoClipRef(AWKWARD / "depth16.mkv", 5).decode(size=(32, 64))
    assert np.array_equal(depth[0], draw_depth(5, 16)[1::3, 1::2])


def test_mixed_sizes_need_size(episodes, tmp_path, backend):
    wide = write_video(tmp_path / "wide.mp4", range(500, 510), size=(48, 96))
    ref = VideoClipRef.from_files([episodes[0], wide])[38:42]

    with pytest.raises(UsageError, match=r"0\.mp4 is 48x64 and .*wide\.mp4 is 48x96.*size="):
        ref.decode(backend=backend)
    assert numbers(ref.decode(size=(32, 32), backend=backend)) == [38, 39, 500, 501]


def test_depth_and_colour_do_not_mix(episodes):
    with pytest.raises(UsageError, match="separate keys"):
        VideoClipRef.from_files([episodes[0], AWKWARD / "depth16.mkv"]).decode(size=(8, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.float16])
def test_dtype_casts_without_scaling(steps, dtype):
    ref = steps["frame"][:3]
    assert torch.equal(ref.decode(dtype=dtype), ref.decode().to(dtype))


@pytest.mark.parametrize(("cache_bytes", "second_time"), [(0, 20), (10**6, 0), (50_000, 15)])
def test_the_frame_cache_is_bounded(steps, monkeypatch, pyav_loop, cache_bytes, second_time):
    transform = DecodeVideoTransform(in_keys=["frame"], cache_bytes=cache_bytes)
    transform(steps[30:50])["frame"].zero_()
    converted = spy(monkeypatch, pyav.PyAVDecoder, "planes")

    batch = transform(steps[30:50])

    assert numbers(batch["frame"]) == batch["number"].tolist()
    assert len(converted) == second_time


def test_the_frame_cache_does_not_hide_an_overwritten_file(episodes, tmp_path):
    path = shutil.copy(episodes[0], tmp_path)
    data = TensorDict(frame=VideoClipRef.from_file(path))
    transform = DecodeVideoTransform(in_keys=["frame"], out_keys=["pixels"], cache_bytes=10**7)
    transform(data)
    shutil.copy(episodes[1], path)
    with pytest.raises(lazyclip.VideoChangedError):
        transform(data)


def test_memory_that_a_caller_holds_is_never_recycled(steps):
    ref = steps["frame"]
    held = [ref.decode()[7], torch.from_numpy(ref.decode().numpy()[8])]
    for _ in range(3):
        ref[torch.arange(119, -1, -1)].decode()
    assert [numbers(frame) for frame in held] == [7, 8]


def test_decoders_are_shared_between_files_and_bounded(steps, monkeypatch):
    capacity = [8]
    monkeypatch.setattr(decoders, "_capacity", lambda: capacity)
    steps["frame"].decode()  # The proofs open decoders of their own.
    decoders.close_idle()
    opened = spy(monkeypatch, native.NativeDecoder, "__init__")
    steps["frame"].decode(num_threads=1)
    assert len(opened) == 1

    lazyclip.set_video_decoder_cache_size(0)
    assert numbers(steps["frame"][5].decode()) == 5
    assert not decoders._idle()


def test_parameter_sets_of_one_file_do_not_reach_another(backend):
    mixed = VideoClipRef.from_file(AWKWARD / "concat_mixed.mp4")
    both = torch.cat([mixed[20:30], mixed[:10]])
    expected = mixed.decode(backend=backend)
    for _ in range(2):
        decoded = both.decode(backend=backend, num_threads=1)
        assert torch.equal(decoded, torch.cat([expected[20:30], expected[:10]]))


def test_cores_are_shared_among_ranks_and_workers(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(threads, "_cpu_quota", lambda: 32)
    assert threads.default_threads() == 32
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert threads.default_threads() == 8
    monkeypatch.setattr(
        "torch.utils.data.get_worker_info", lambda: type("", (), {"num_workers": 4})
    )
    assert threads.default_threads() == 2


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("LAZYCLIP_MAX_FRAME_PIXELS", "3000"),
        ("LAZYCLIP_MAX_FRAMES", "39"),
        ("LAZYCLIP_MAX_DECODE_BYTES", "1e5"),
    ],
)
def test_limits_refuse_before_decoding(episodes, monkeypatch, pyav_loop, variable, value):
    converted = spy(monkeypatch, pyav.PyAVDecoder, "planes")
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=rf"0\.mp4.*{variable}"):
        VideoClipRef.from_file(episodes[0]).decode()
    assert not converted


def test_an_absurd_request_is_refused_by_default(steps):
    with pytest.raises(UsageError, match="LAZYCLIP_MAX_DECODE_BYTES"):
        steps["frame"][:1].expand(100_000).decode(size=(8192, 8192))
