"""Facts that only some versions of PyAV report come from the bytes, or the file is refused."""

import av
import numpy as np
import pytest
import torch

import lazyclip
from lazyclip._codec import compat
from lazyclip._index import h264
from lazyclip._runtime.settings import cache_root
from lazyclip._sources import catalog
from tests.numbered import X264, numbers, write_video
from tests.references import VideoClipRef

MATRIX = "cqm4=" + ",".join(map(str, range(6, 22)))


@pytest.mark.parametrize("fields", [False, True])
@pytest.mark.parametrize(
    ("params", "pix_fmt"),
    [
        ("bframes=0:cabac=0:8x8dct=0", "yuv420p"),
        ("bframes=3", "yuv420p"),
        (MATRIX, "yuv420p"),
        (MATRIX, "yuv444p"),
    ],
)
def test_h264_that_may_split_fields_is_known_by_its_header(tmp_path, params, pix_fmt, fields):
    options = {"x264-params": f"{params}:interlaced={int(fields)}"}
    path = write_video(tmp_path / "v.mp4", range(6), options=options, pix_fmt=pix_fmt)
    index = catalog.describe(path)[1].index

    assert h264.allows_fields(index.codec.extradata[8:]) == fields
    assert index.reusable != fields  # It took the decoding scan.


@pytest.mark.parametrize("flag", "01")
def test_a_header_with_scaling_lists_and_a_cycle_of_picture_order(flag):
    lists = "1" + "010" * 16 + "1" + "000010001" + "0000" + "1" + "1" * 64 + "0"
    order = "010" + "0" + "011" + "1" + "011" + "00100" * 2
    bits = "1" + "010" + "11" + "0" + "1" + lists + "1" + order + "010" + "0" + "00100" * 2 + flag
    bits += "10"[int(flag)] * (8 - len(bits) % 8)
    sps = b"\x67\x64\x00\x1f" + int(bits, 2).to_bytes(len(bits) // 8, "big")
    assert h264.allows_fields(sps) == (flag == "0")


def test_a_recovery_point_is_found_behind_other_messages():
    others = b"\x06" + b"\x00\x03\x06\x06\x06" + b"\x05\xff\x01" + b"\x06" * 256
    assert h264.has_recovery_point(others + b"\x06\x01\xc4\x80")
    assert not h264.has_recovery_point(others + b"\x80")


@pytest.fixture(params=[True, False], ids=["as installed", "without side data"])
def side_data(request, monkeypatch):
    monkeypatch.setattr(compat, "HAS_SIDE_DATA", compat.HAS_SIDE_DATA and request.param)
    return compat.HAS_SIDE_DATA


def test_a_palette_that_changes_midway(tmp_path, side_data, monkeypatch):
    rng = np.random.default_rng(0)
    codes = rng.integers(256, size=(6, 16, 16), dtype=np.uint8)
    palettes = rng.integers(256, size=(2, 256, 4), dtype=np.uint8).repeat(3, axis=0)
    with av.open(str(tmp_path / "v.avi"), "w") as container:
        stream = container.add_stream("rawvideo", rate=30)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 16, 16, "pal8"
        for frame in zip(codes, palettes, strict=True):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="pal8")))
    expected = np.stack([palette[at, 1:] for at, palette in zip(codes, palettes, strict=True)])

    ref = VideoClipRef.from_file(tmp_path / "v.avi")
    monkeypatch.setattr(compat, "HAS_SIDE_DATA", compat.VERSION >= (16, 1))

    frames = torch.stack([frame.decode() for frame in ref])
    assert np.array_equal(frames.permute(0, 2, 3, 1), expected)


def test_parameters_that_change_midway_are_known_or_refused(tmp_path, side_data):
    parts = []
    for part, cabac in enumerate("01"):
        options = X264 | {"bf": "0", "x264-params": f"cabac={cabac}"}
        path = write_video(tmp_path / "p.flv", range(12 * part, 12 * part + 12), options=options)
        parts.append(path.read_bytes())
    path = tmp_path / "joined.flv"
    path.write_bytes(parts[0] + parts[1][13:])

    if side_data:
        assert numbers(VideoClipRef.from_file(path)[[3, 20]].decode()) == [3, 20]
    else:
        with pytest.raises(lazyclip.BackendError, match=r"joined\.flv .*PyAV 16"):
            VideoClipRef.from_file(path)
        assert not list(cache_root().glob("*/*"))
