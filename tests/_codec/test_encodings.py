"""Whatever the encoding and the request, the result equals decoding from start to end."""

import random
import struct
import warnings
from fractions import Fraction

import av
import numpy as np
import pytest

import lazyclip
from tests.numbered import X264, draw, numbers, play, write_video
from tests.references import VideoClipRef, needs_torchrl

X265 = "log-level=none:pools=none:frame-threads=1"


def check_against_a_player(path, backend, rng, codec):
    expected = play(path)
    # These codecs leave rounding open, and torchcodec may run on another FFmpeg than PyAV's.
    slack = 3 if backend == "torchcodec" and codec.startswith(("mpeg", "wmv", "msmpeg")) else 0
    with warnings.catch_warnings():
        warnings.simplefilter("error", lazyclip.LazyClipWarning)
        ref = VideoClipRef.from_file(path)
    count = len(expected)
    assert len(ref) == count
    requests = [list(range(count)), *([i] for i in rng.sample(range(count), min(count, 12)))]
    requests += [rng.choices(range(count), k=rng.randint(2, 12)) for _ in range(3)]
    for request in requests:
        decoded = ref[request].decode(backend=backend).int()
        assert (decoded - expected[request]).abs().max() <= slack, request


def random_encoding(rng):
    gop, b_frames = rng.choice([1, 2, 5, 9, 16, 100]), rng.choice([0, 1, 3, 7])
    kind = rng.choice(["h264"] * 4 + ["hevc"] * 2 + ["av1", "vp9", "vp8", "mpeg"])
    if kind == "h264":
        extra = rng.choice(["open-gop=1", "intra-refresh=1", "slices=3", "interlaced=1", "cabac=0"])
        pyramid = rng.choice(["none", "strict", "normal"])
        params = f"keyint={gop}:bframes={b_frames}:b-adapt=0:scenecut=0:b-pyramid={pyramid}"
        options = {"x264-params": f"{params}:ref={rng.randint(1, 6)}:{extra}"}
        return "libx264", options, rng.choice(["mp4", "mkv", "ts", "avi", "flv", "mov", "h264"])
    if kind == "hevc":
        with_b_frames = ["open-gop=0:radl=2", "temporal-layers=2"] * (b_frames > 2 and gop > 2)
        extra = rng.choice(["open-gop=1", "open-gop=0", *with_b_frames])
        params = f"{X265}:keyint={gop}:min-keyint={gop}:bframes={b_frames}:b-adapt=0:scenecut=0"
        options = {"x265-params": f"{params}:{extra}", "preset": "superfast"}
        return "libx265", options, rng.choice(["mp4", "mkv", "ts", "hevc"])
    if kind == "av1":
        return "libsvtav1", {"g": str(gop), "preset": "12"}, rng.choice(["mp4", "webm", "ivf"])
    if kind == "mpeg":
        options = {"g": str(gop), "bf": str(min(b_frames, 3))}
        return rng.choice(["mpeg2video", "mpeg4"]), options, rng.choice(["ts", "mkv", "avi", "mp4"])
    options = {"g": str(gop), "cpu-used": "8"}
    return "libvpx-vp9" if kind == "vp9" else "libvpx", options, rng.choice(["webm", "ivf"])


@pytest.mark.parametrize("seed", range(40))
def test_random_encodings(seed, tmp_path, backend):
    rng = random.Random(seed)
    codec, options, suffix = random_encoding(rng)
    size, count = (rng.choice([64, 72]), rng.choice([64, 84, 160])), rng.randint(20, 50)
    path = write_video(
        tmp_path / f"v.{suffix}", range(count), codec=codec, options=options, size=size
    )
    check_against_a_player(path, backend, rng, codec)


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "suffix"),
    [
        ("mpeg1video", "yuv420p", "mpg"),
        ("mpeg2video", "yuv420p", "vob"),
        ("libx264", "yuv420p", "m2ts"),
        ("libx264", "yuv444p", "nut"),
        ("libx264", "yuv422p", "mp4"),
        ("wmv1", "yuv420p", "wmv"),
        ("flv", "yuv420p", "flv"),
        ("msmpeg4v2", "yuv420p", "avi"),
        ("rawvideo", "bgr24", "avi"),
        ("rawvideo", "yuv420p", "y4m"),
        ("rawvideo", "gray", "nut"),
        ("huffyuv", "rgb24", "avi"),
        ("utvideo", "gbrp", "avi"),
        ("qtrle", "rgb24", "mov"),
        ("png", "rgba", "mov"),
        ("apng", "rgb24", "apng"),
        ("mjpeg", "yuvj420p", "mjpeg"),
        ("gif", "rgb8", "gif"),
        ("msvideo1", "rgb555le", "avi"),
    ],
)
def test_other_codecs_and_containers(codec, pix_fmt, suffix, tmp_path, backend):
    path = write_video(tmp_path / f"v.{suffix}", range(30), codec=codec, pix_fmt=pix_fmt, rate=25)
    check_against_a_player(path, backend, random.Random(0), codec)


@needs_torchrl
def test_prores(tmp_path, backend):
    path = write_video(tmp_path / "v.mov", range(9), codec="prores", pix_fmt="yuv422p10le")
    assert numbers(VideoClipRef(path, [7, 2]).decode(backend=backend)) == [7, 2]


@pytest.mark.parametrize("suffix", ["ts", "h264"])
@pytest.mark.parametrize("b_frames", ["0", "3"])
def test_recordings_joined_byte_for_byte_stay_in_order(tmp_path, suffix, b_frames, backend):
    parts = [
        write_video(
            tmp_path / f"{start}.{suffix}",
            range(start, start + 20),
            options=X264 | {"bf": b_frames, "crf": str(18 + start // 4)},
        ).read_bytes()
        for start in (0, 20, 40)
    ]
    path = tmp_path / f"joined.{suffix}"
    path.write_bytes(b"".join(parts))

    ref = VideoClipRef.from_file(path)

    assert [numbers(frame.decode(backend=backend)) for frame in ref] == list(range(60))
    assert (ref.timestamps.diff() > 0).all()


def remux(source, target, edit):
    with av.open(source) as old, av.open(target, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(p for p in old.demux(video=0) if p.size):
            packet.stream = stream
            if edit(number, packet) is not False:
                new.mux(packet)
    return target


def test_timestamps_dealt_out_in_decoding_order_are_not_believed(tmp_path, backend):
    def renumber(number, packet):
        packet.time_base, packet.pts, packet.dts = Fraction(1, 30), number, number
        packet.duration = 1

    path = remux(write_video(tmp_path / "a.mp4", range(30)), tmp_path / "b.mp4", renumber)
    ref = VideoClipRef.from_file(path)
    assert [numbers(frame.decode(backend=backend)) for frame in ref] == list(range(30))


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", X264 | {"x264-params": "open-gop=1"}),
        ("libx265", {"x265-params": f"{X265}:keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
        ("mpeg2video", {"g": "12", "bf": "2"}),
    ],
)
def test_an_open_gop_stream_joined_midway(tmp_path, codec, options, backend):
    whole = write_video(tmp_path / "a.ts", range(50), codec=codec, options=options)
    path = remux(whole, tmp_path / "b.ts", lambda number, packet: number >= 4)
    ref = VideoClipRef.from_file(path)

    shown = [numbers(frame.decode(backend=backend)) for frame in ref]

    assert shown == list(range(12, 50))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright_for_every_display_matrix(tmp_path, degrees, mirrored):
    # FFmpeg's matrix turns anticlockwise, then mirrors. Store what that undoes.
    stored = np.rot90(draw(1234)[:, ::-1] if mirrored else draw(1234), -degrees // 90)
    path = tmp_path / "v.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30)
        stream.codec_context.height, stream.codec_context.width = stored.shape[:2]
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(stored), format="rgb24")
        container.mux(stream.encode(frame) + stream.encode())
    cos, sin = (round(f(np.radians(degrees))) << 16 for f in (np.cos, np.sin))
    flip = -1 if mirrored else 1
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, flip * cos, -sin, 0, flip * sin, cos)
    path.write_bytes(data)

    assert numbers(VideoClipRef.from_file(path).decode()) == [1234]


@pytest.mark.parametrize("suffix", ["h264", "ts"])
def test_colour_tags_do_not_leak_into_the_next_joined_part(tmp_path, backend, suffix):
    tagged = X264 | {"x264-params": "fullrange=on:colormatrix=bt709"}
    parts = [
        write_video(tmp_path / f"{n}.{suffix}", range(14 * n, 14 * n + 14), options=options)
        for n, options in enumerate([X264, tagged, X264])
    ]
    joined = tmp_path / f"joined.{suffix}"
    joined.write_bytes(b"".join(part.read_bytes() for part in parts))
    ref, expected = VideoClipRef.from_file(joined), np.concatenate([play(part) for part in parts])

    for start in (0, 13, 26, 27, 28, 30):
        assert np.array_equal(ref[start:].decode(backend=backend), expected[start:])


def test_colours_that_cannot_be_converted_are_not_called_damage(tmp_path):
    options = X264 | {"x264-params": "colormatrix=YCgCo"}
    ref = VideoClipRef.from_file(write_video(tmp_path / "rare.mp4", range(3), options=options))
    with pytest.raises(lazyclip.InvalidVideoError, match=r"rare\.mp4.*can't convert to RGB"):
        ref.decode()


def test_tags_that_are_not_utf8_do_not_matter(tmp_path):
    path = write_video(tmp_path / "v.mkv", range(3))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert numbers(VideoClipRef.from_file(path).decode()) == [0, 1, 2]
