"""Files that are cut off or corrupt, and parsers given mutated input."""

import random
import struct
import warnings
import zlib
from contextlib import suppress

import av
import pytest
import torch

from lazyclip import DamagedVideoError, LazyClipError, LazyClipWarning
from lazyclip._index import cache as index_cache
from lazyclip._sources import catalog
from tests.numbered import AWKWARD, X264, awkward_numbers, numbers, write_video
from tests.references import VideoClipRef, needs_torchrl


@pytest.mark.parametrize("b_frames", ["0", "3"])
@pytest.mark.parametrize(
    ("suffix", "muxing"),
    [
        ("mp4", {"movflags": "faststart"}),
        ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("mkv", {}),
        ("mkv", {"live": "1"}),
        ("ts", {}),
        ("avi", {}),
        ("flv", {}),
        ("h264", {}),
    ],
)
def test_a_cut_anywhere_leaves_the_first_frames_and_one_warning(tmp_path, suffix, muxing, b_frames):
    options = X264 | {"bf": b_frames}
    whole = write_video(
        tmp_path / f"w.{suffix}", range(40), options=options, container_options=muxing
    )
    index, expected = catalog.describe(whole)[1].index, VideoClipRef.from_file(whole).decode()
    for packet in range(13, 34):
        path = tmp_path / f"{packet}.{suffix}"
        path.write_bytes(whole.read_bytes()[: index.offsets[packet] + index.sizes[packet] // 2])

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            frames = VideoClipRef.from_file(path).decode()

        arrived = index.packets < packet
        unsure = 2 if suffix in ("avi", "h264") and b_frames != "0" else 0  # They have no times.
        assert 0 <= arrived.argmin() - len(frames) <= unsure, packet
        assert torch.equal(frames, expected[: len(frames)]), packet
        assert [w.category for w in caught] == [LazyClipWarning], packet


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_transport_stream_cut_between_its_packets(tmp_path, codec):
    options = {"g": "12", "bf": "0", "crf": "2", "x265-params": "log-level=none:bframes=0"}
    whole = write_video(tmp_path / "w.ts", range(20), codec=codec, options=options, size=(96, 128))
    offsets = catalog.describe(whole)[1].index.offsets
    for frame in range(13, 19):
        path = tmp_path / f"{frame}.ts"
        path.write_bytes(whole.read_bytes()[: offsets[frame] + 188])
        with pytest.warns(LazyClipWarning, match="truncated"):
            assert numbers(VideoClipRef.from_file(path).decode()) == list(range(frame))


@pytest.mark.parametrize(
    "name", ["moov_end.mp4", "rotated_90.mp4", "ntsc.mkv", "hevc_gop3.mp4", "av1_gop2.mp4"]
)
def test_a_damaged_first_keyframe_does_not_renumber_the_rest(name, tmp_path):
    index, data = (
        catalog.describe(AWKWARD / name)[1].index,
        bytearray((AWKWARD / name).read_bytes()),
    )
    data[index.offsets[0] : index.offsets[0] + index.sizes[0]] = bytes(index.sizes[0])
    (tmp_path / name).write_bytes(data)

    ref = VideoClipRef.from_file(tmp_path / name)

    assert awkward_numbers(ref[[12, 59]].decode()) == [12, 59]
    with pytest.raises(DamagedVideoError, match="frame 0"):
        ref[0].decode()


@pytest.mark.parametrize("lost", [(15, 18), (22, 27), (24, 36)])
@pytest.mark.parametrize("b_frames", ["0", "3"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_frames_after_a_hole_keep_their_numbers(tmp_path, suffix, b_frames, lost):
    muxing = {"cluster_time_limit": "300"} if suffix == "mkv" else {}
    options = X264 | {"bf": b_frames}
    path = write_video(
        tmp_path / f"v.{suffix}", range(72), options=options, container_options=muxing
    )
    start, stop = catalog.describe(path)[1].index.offsets[list(lost)] - 12
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(stop - start) + data[stop:])

    ref, readable = VideoClipRef.from_file(path), []
    for frame in range(72):
        with suppress(DamagedVideoError):
            assert numbers(ref[frame].decode()) == frame
            readable.append(frame)

    assert len(ref) == 72
    assert {*range(12), *range(48, 72)} <= set(readable)


@pytest.mark.parametrize("packet", [0, 13])
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", X264 | {"x264-params": "interlaced=1"}),
        ("mpeg2video", {"g": "16", "bf": "3", "sc_threshold": "1000000000"}),
        ("mpeg4", {"g": "13", "qmax": "3", "sc_threshold": "1000000000"}),
    ],
)
def test_the_decoding_scan_keeps_numbers_for_what_an_error_costs(tmp_path, codec, options, packet):
    path = write_video(tmp_path / "v.mkv", range(60), codec=codec, options=options, size=(64, 64))
    index, data = catalog.describe(path)[1].index, path.read_bytes()
    for sixth in range(1, 5):
        start = index.offsets[packet] + index.sizes[packet] * sixth // 6
        path.write_bytes(data[:start] + bytes(40) + data[start + 40 :])

        ref = VideoClipRef.from_file(path)

        assert len(ref) == 60
        assert numbers(ref[36:].decode()) == list(range(36, 60))


def test_after_a_hole_at_an_unsteady_rate_no_frame_is_guessed(tmp_path):
    times = [frame + frame // 5 for frame in range(60)]
    muxing = {"cluster_time_limit": "300"}
    path = write_video(tmp_path / "v.mkv", range(60), pts=times, container_options=muxing)
    start, data = catalog.describe(path)[1].index.offsets[15] - 12, path.read_bytes()
    path.write_bytes(data[:start] + bytes(100) + data[start + 100 :])

    ref = VideoClipRef.from_file(path)

    assert numbers(ref[:12].decode()) == list(range(12))
    with pytest.raises(DamagedVideoError):
        ref[-1].decode()


def reported_by_the_codec(path):
    with av.open(path) as container:
        try:
            return any(frame.is_corrupt for frame in container.decode(video=0))
        except av.FFmpegError:
            return True


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", X264),
        ("mpeg4", {"g": "12", "bf": "0", "sc_threshold": "1000000000"}),
        ("libsvtav1", {"g": "12", "preset": "12"}),
    ],
)
def test_damage_that_the_codec_reports_is_never_concealed(tmp_path, codec, options, backend):
    whole = write_video(tmp_path / "w.mp4", range(36), codec=codec, options=options, size=(64, 96))
    index, rng, reported = catalog.describe(whole)[1].index, random.Random(0), 0
    start, size = index.offsets[index.packets[12]], index.sizes[index.packets[12]]
    for trial in range(8):
        data = bytearray(whole.read_bytes())
        data[start + size // 2 : start + size // 2 + 20] = rng.randbytes(20)
        path = tmp_path / f"{trial}.mp4"
        path.write_bytes(data)
        ref = VideoClipRef.from_file(path)

        assert numbers(ref[[0, 11, 24, 35]].decode(backend=backend)) == [0, 11, 24, 35]
        if reported_by_the_codec(path):
            reported += 1
            # AV1 may notice only a few frames later.
            for frame in (23,) if "av1" in codec else (12, 17, 23):
                with pytest.raises(DamagedVideoError, match=rf"{trial}\.mp4 .* frame {frame}:"):
                    ref[frame].decode(backend=backend)
    assert reported


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 3, 30])):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 4, 64])] = rng.choice(
            [rng.randbytes(1), b"\0" * 4, b"\xff" * 4]
        )
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.2 else data)


def overwrite(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 3, 30])):
        data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
    return bytes(data)


@pytest.mark.filterwarnings("ignore::lazyclip.LazyClipWarning")
@pytest.mark.parametrize(
    "name",
    [
        "h264_open_gop.mp4",
        "fragmented.mp4",
        "hevc_open_gop.mp4",
        "piped.mkv",
        "h264.ts",
        "raw.h264",
        "vp9_altref.webm",
        "av1_gop30.mkv",
        "mpeg4_bframes.avi",
        "depth16.mkv",
    ],
)
def test_mutated_files_give_frames_or_our_errors(name, tmp_path):
    rng, decoded = random.Random(name), 0
    for trial in range(25):
        path = tmp_path / f"{trial}-{name}"
        path.write_bytes(rng.choice([mutate, overwrite])((AWKWARD / name).read_bytes(), rng))
        with suppress(LazyClipError):
            ref = VideoClipRef.from_file(path)
            assert ref.timestamps.diff().ge(0).all()
            for frame in (0, len(ref) // 2, -1):
                with suppress(LazyClipError):
                    decoded += ref[frame].decode().ndim == 3
    assert decoded


def test_a_mutated_index_is_a_cache_miss(episodes):
    data, rng = index_cache.to_bytes(catalog.describe(episodes[0])[1].index), random.Random(0)
    for _ in range(500):
        mutated = mutate(data, rng)
        assert mutated == data or index_cache.from_bytes(mutated) is None


@needs_torchrl
def test_a_mutated_record_gives_our_errors_even_with_a_good_checksum(episodes):
    ref, rng, refused = VideoClipRef.from_file(episodes[0])[5], random.Random(0), 0
    for _ in range(500):
        body = bytearray(ref.record[4:].tolist())
        body[rng.randrange(32)] = rng.randrange(256)
        mutated = ref.clone()
        mutated.record = torch.tensor(
            [*struct.pack("<I", zlib.crc32(body)), *body], dtype=torch.uint8
        )
        try:
            assert numbers(mutated.decode(device="cpu", dtype=torch.uint8)) == 5
        except LazyClipError:
            refused += 1
    assert refused
