"""A URL numbers frames as a path does, even where the sample tables would not."""

import pickle
import shutil

import pytest
import torch

import lazyclip
from lazyclip import VideoClipRef
from lazyclip._runtime import cache_folder
from lazyclip._sources import catalog
from tests.miswritten import ENCODINGS, list_keyframes, rewrite, show_only
from tests.numbered import TESTS, numbers, write_video

END_OF_SEQUENCE = b"\0\0\0\2\x48\1"
FILLER = {"h264": b"\x0c", "hevc": b"\x4c\1"}


def encode(path, name, count=48):
    codec, options = ENCODINGS[name]
    return write_video(path, range(count), codec=codec, options=options, size=(64, 64))


def padded(name, data, size):
    unit = FILLER[name[:4]] + b"\xff" * size + b"\x80"
    return data + len(unit).to_bytes(4) + unit


def assert_as_by_path(server, name):
    remote, local = (VideoClipRef.from_file(at) for at in (server.url(name), server.folder / name))
    assert len(remote) == len(local)
    assert torch.equal(remote[-1].decode(), local[-1].decode())
    assert torch.equal(remote.timestamps, local.timestamps)
    return remote


def scanned(server, name):
    return catalog.best_known(catalog.describe(server.url(name))[1]).index.verified


@pytest.mark.parametrize("sign", ["ends the packet before", "opens the keyframe", "broken link"])
def test_pictures_dropped_after_a_splice(server, tmp_path, sign):
    whole = encode(tmp_path / "a.mp4", "hevc with open GOPs")
    splice = catalog.describe(whole)[1].index.entry_packets[2]

    def edit(number, data, key):
        if sign == "ends the packet before" and number == splice - 1:
            data += END_OF_SEQUENCE
        elif sign == "opens the keyframe" and number == splice:
            data = END_OF_SEQUENCE + data
        elif sign == "broken link" and number == splice:
            data = data[:4] + bytes([16 << 1]) + data[5:]
        return data, key

    rewrite(whole, server.folder / "v.mp4", edit)
    assert len(assert_as_by_path(server, "v.mp4")) < 48


def test_open_gops_with_no_splice_need_no_scan(server, tmp_path):
    whole = encode(tmp_path / "a.mp4", "hevc with open GOPs")
    path = server.folder / "v.mp4"
    rewrite(whole, path, lambda _, data, key: (padded("hevc", data, 50_000), key))

    assert len(VideoClipRef.from_file(server.url("v.mp4"))) == 48
    assert server.take()[1] < path.stat().st_size / 4
    assert not scanned(server, "v.mp4")


@pytest.mark.parametrize("name", ["h264", "hevc"])
@pytest.mark.parametrize("size", [0, 40])
def test_a_sample_that_holds_no_picture(server, tmp_path, name, size):
    def edit(number, data, key):
        return (padded(name, b"", size) if number == 23 else padded(name, data, 500)), key

    rewrite(encode(tmp_path / "a.mp4", name), server.folder / "v.mp4", edit)
    # H.264's decoder calls such a sample damaged, so there it keeps a number.
    assert len(assert_as_by_path(server, "v.mp4")) == (48 if name == "h264" else 47)
    assert scanned(server, "v.mp4")


@pytest.mark.parametrize("name", ["h264", "hevc", "av1", "vp9"])
def test_an_unlisted_first_keyframe(server, name):
    path = encode(server.folder / "v.mp4", name, 36)
    list_keyframes(path, lambda listed: listed[1:])
    show_only(path, 7, 29)
    assert numbers(assert_as_by_path(server, "v.mp4").decode()) == list(range(7, 29))


def test_a_stored_reference_keeps_its_frames_by_url_too(server):
    folder = TESTS / "data" / "unlisted-v1"
    shutil.copy(folder / "v.mp4", server.folder)
    lazyclip.relocate("/data/v.mp4", server.url("v.mp4"))
    stored = pickle.loads((folder / "reference.pkl").read_bytes())
    assert numbers(stored.decode()) == list(range(12, 36))


@pytest.mark.parametrize("name", ["h264", "hevc", "av1", "vp9"])
def test_a_false_keyframe_is_no_place_to_start(server, name):
    list_keyframes(encode(server.folder / "v.mp4", name, 36), lambda listed: [0, 17, 24])
    assert numbers(VideoClipRef.from_file(server.url("v.mp4"))[19].decode()) == 19
    assert scanned(server, "v.mp4")


def test_a_scan_replaces_the_tables_though_the_cache_is_full(server, monkeypatch):
    list_keyframes(encode(server.folder / "v.mp4", "h264", 36), lambda listed: [0, 17, 24])
    ref = VideoClipRef.from_file(server.url("v.mp4"))
    monkeypatch.setattr(cache_folder, "store", lambda *_: False)
    assert numbers(ref[19].decode()) == 19


def test_a_hidden_vp9_frame_in_a_sample_of_its_own(server, tmp_path):
    whole = encode(tmp_path / "a.mp4", "vp9")
    path = rewrite(whole, server.folder / "v.mp4", lambda _, data, key: (data, key))
    index = catalog.describe(whole)[1].index
    packet = whole.read_bytes()[index.offsets[11] :][: index.sizes[11]]
    hidden = bytes([packet[0] & ~2]) + packet[1:]  # Its show_frame bit.
    path.write_bytes(path.read_bytes().replace(packet, hidden))

    assert len(assert_as_by_path(server, "v.mp4")) == 47


def test_a_large_sample_of_headers_that_takes_no_time(server, tmp_path):
    times = [20 * number - 19 * (number > 23) for number in range(48)]
    codec, options = ENCODINGS["hevc"]
    whole = write_video(
        tmp_path / "a.mp4", range(48), codec=codec, options=options, rate=600, pts=times
    )

    def edit(number, data, key):
        return padded("hevc", b"" if number == 23 else data, 900), key

    rewrite(whole, server.folder / "v.mp4", edit)
    assert len(assert_as_by_path(server, "v.mp4")) == 47
