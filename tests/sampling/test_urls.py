"""URLs given to the loaders and the content rules, against a loopback server."""

import numpy as np
import pytest
from PIL import Image

import lazyclip
from lazyclip import VideoClipRef, decode_video_frames, load_video, sampling
from tests._io.range_server import RangeServer
from tests.numbered import draw, numbers, write_video


def shown(frames):
    return numbers(frames.transpose(0, 3, 1, 2))


@pytest.fixture
def server(tmp_path):
    with RangeServer(tmp_path) as running:
        yield running


@pytest.fixture
def images(server):
    for number in range(12):
        Image.fromarray(draw(number)).save(server.folder / f"{number}.png")
    return [server.url(f"{number}.png") for number in range(12)]


def test_only_the_chosen_frames_are_fetched(server):
    options = {"g": "10", "qp": "0", "preset": "ultrafast"}
    path = write_video(server.folder / "v.mp4", range(400), size=(96, 128), options=options)
    url, size = server.url("v.mp4"), path.stat().st_size

    frames, metadata = load_video(url, num_frames=3)

    assert shown(frames) == metadata.frames_indices == [0, 133, 266]
    assert all("Range" in request.headers for request in server.log)
    assert server.take()[1] < size / 4
    local_frames, local_metadata = load_video(path, num_frames=3)
    assert np.array_equal(frames, local_frames) and metadata == local_metadata

    video = decode_video_frames(url, start_frame=200, end_frame=204, size=(48, 64))
    assert shown(video.array) == video.indices == [200, 201, 202, 203, 204]
    assert server.take()[1] < size / 20


def test_a_content_rule_reads_a_url(server):
    write_video(server.folder / "v.mkv", [0] * 10 + [4095] * 10)
    url = server.url("v.mkv")
    starts = sampling.scene_starts(url)
    assert starts.tolist() == [0, 10]
    assert numbers(VideoClipRef.from_file(url)[starts].decode()) == [0, 4095]


def test_a_replaced_video_is_read_anew(server):
    for first in (0, 100):
        write_video(server.folder / "v.mp4", range(first, first + 10))
        assert shown(load_video(server.url("v.mp4"), 2)[0]) == [first, first + 5]


def test_of_a_list_of_image_urls_only_the_chosen_are_fetched(server, images):
    assert shown(load_video(images, 3)[0]) == [0, 4, 8]
    assert {request.target for request in server.log} == {"/0.png", "/4.png", "/8.png"}


def test_a_folder_in_a_store_is_in_natural_order(server, images):
    store = pytest.importorskip("fsspec").filesystem("memory")
    for number in range(12):
        store.put_file(server.folder / f"{number}.png", f"/frames/{number}.png")
    store.put_file(server.folder / "0.png", "/frames/thumbnails/0.png")
    try:
        assert shown(load_video("memory://frames/")[0]) == list(range(12))
    finally:
        store.rm("/frames", recursive=True)


def test_errors_name_the_url_without_its_secret(server, images):
    Image.fromarray(draw(1, 96, 128)).save(server.folder / "1.png")
    for video, error, message in [
        (f"{server.root}/gone.mp4?sig=secret", OSError, "gone.mp4 does"),
        ([f"{url}?sig=secret" for url in images], ValueError, "1.png is 96x128"),
        (f"{server.root}/?sig=secret", OSError, "list of the images' URLs"),
    ]:
        with pytest.raises(error, match=message) as caught:
            load_video(video)
        assert isinstance(caught.value, lazyclip.LazyClipError)
        assert server.root in str(caught.value) and "secret" not in str(caught.value)


def test_a_request_that_fails_midway_is_not_blamed_on_the_image(server):
    noise = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)
    Image.fromarray(noise).save(server.folder / "0.png")
    assert np.array_equal(load_video([server.url("0.png")])[0][0], noise)

    def refuse_the_end(handler):
        return int(handler.headers["Range"][6:].partition("-")[0]) > 200_000 and (403,)

    server.before = refuse_the_end
    with pytest.raises(lazyclip.VideoAccessError, match="denied"):
        load_video([server.url("0.png")])
