"""Cameras stored as images in the data files, and depth."""

import json
import pickle
import shutil

import av
import numpy as np
import pytest
import torch

import lazyclip
from lazyclip import InvalidVideoError, LeRobotReplayBuffer, VideoChangedError, load_lerobot
from lazyclip.ref import from_fields
from tests._torchrl.lerobot.lerobot_samples import (
    DATA,
    WRIST,
    WRIST_NAME,
    add_feature,
    cell,
    data_files,
    edit_info,
    edit_table,
    shown,
)
from tests.numbered import draw

IMAGE = ("observation", "image", "still")


def add_images(root, pixels_of=draw, kind="png", **options):
    def value_of(row):
        return cell(pixels_of(row), kind)

    add_feature(root, "observation.images.still", "image", value_of, row_group_size=25, **options)


def test_images_are_references_that_decode_exactly(either, backend):
    add_images(either)
    images = pickle.loads(pickle.dumps(load_lerobot(either, cameras=["observation.images.still"])))
    rows = [239, 0, 24, 25, 25, 143, 144]

    frames = images[IMAGE][rows].decode(backend=backend)
    assert np.array_equal(frames.permute(0, 2, 3, 1), np.stack([draw(row) for row in rows]))
    assert shown(images[IMAGE][57].window([-1, 0, 1]).decode(size=(32, 32))) == [57, 57, 58]


@pytest.mark.parametrize(
    ("pixels_of", "kind"),
    [
        (draw, "jpeg"),
        (lambda row: draw(row)[..., 0], "png"),
        (lambda row: np.dstack([draw(row), np.full((48, 64), 255, "u1")]), "png"),
    ],
)
def test_other_kinds_of_image(v30, pixels_of, kind):
    add_images(v30, pixels_of, kind)
    assert shown(load_lerobot(v30)[IMAGE].decode()) == list(range(240))


@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_a_buffer_over_images_alone(v30, monkeypatch, memory):
    monkeypatch.setenv("LAZYCLIP_IMAGE_CACHE_BYTES", str(memory))
    edit_info(v30, lambda info: info.update(video_path=None, features={}))
    shutil.rmtree(v30 / "videos")
    add_images(v30)
    buffer = LeRobotReplayBuffer(v30, batch_size=16, prefetch=2, cache_bytes=1 << 20)

    for _ in range(3):
        batch = buffer.sample()
        assert shown(batch[IMAGE]) == batch["index"].tolist()


@pytest.mark.parametrize("decoded_before", [False, True])
def test_a_table_rewritten_after_opening_is_refused(v30, monkeypatch, decoded_before):
    monkeypatch.setenv("LAZYCLIP_IMAGE_CACHE_BYTES", "0")
    add_images(v30)
    images = load_lerobot(v30)[IMAGE]
    if decoded_before:
        images[0].decode()
    add_images(v30, lambda row: draw(row + 1))
    for row in (0, 100):
        with pytest.raises(VideoChangedError, match=r"file-000\.parquet"):
            images[row].decode()


def test_images_that_are_only_paths_are_refused(v30):
    add_feature(v30, "still", "image", lambda row: {"bytes": b"" if row else None, "path": "a"})
    with pytest.raises(InvalidVideoError, match="without the bytes of an image"):
        load_lerobot(v30)["still"][0].decode()


@pytest.mark.parametrize("bad", [b"", b"\x89PNG and nothing more"])
def test_a_damaged_image_is_reported(v30, bad):
    add_feature(v30, "still", "image", lambda row: {"bytes": bad} if row == 3 else cell(draw(row)))
    images = load_lerobot(v30)["still"]
    with pytest.raises(lazyclip.DamagedVideoError, match=r"file-000\.parquet.*frame 3"):
        images[3].decode()
    assert shown(images[4].decode()) == 4


def test_images_out_of_order_are_refused(v30):
    add_images(v30)
    edit_table(data_files(v30)[1], lambda table: table[::-1])
    with pytest.raises(InvalidVideoError, match=r"episode 4: .*consecutive rows"):
        load_lerobot(v30)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize(("unit", "factor"), [("mm", 1e-3), ("m", 1)])
def test_depth_images_decode_to_metres(v30, backend, dtype, unit, factor):
    info = {"is_depth_map": True, "depth_unit": unit}
    add_images(v30, lambda row: np.full((6, 10), 7 * row, dtype), "tiff", info=info)
    expected = torch.tensor([7.0 * factor, 1400 * factor]).view(2, 1, 1, 1).expand(2, 1, 6, 10)
    torch.testing.assert_close(load_lerobot(v30)[IMAGE][[1, 200]].decode(backend=backend), expected)


def make_depth(root, **info):
    """Episode 1's wrist camera shows the codes 0, 2048, 4095, 755, 4, 5..."""
    path = root / f"videos/chunk-000/{WRIST_NAME}/episode_000001.mp4"
    with av.open(path, "w") as container:
        options = {"x265-params": "lossless=1:log-level=none:pools=none", "g": "2"}
        stream = container.add_stream("libx265", rate=30, options=options)
        stream.height, stream.width, stream.pix_fmt = 32, 32, "gray12le"
        for code in [0, 2048, 4095, 755, *range(4, 20)]:
            frame = av.VideoFrame.from_ndarray(np.full((32, 32), code, "u2"), format="gray12le")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    edit_info(root, lambda whole: whole["features"][WRIST_NAME].update(info))


LINEAR = {"video.use_log": False, "video.depth_min": 1, "video.depth_max": 5.095}


@pytest.mark.parametrize(
    ("info", "metres"),
    [
        ({"info": {"is_depth_map": True}}, [0.01, 3.3848, 10, 1]),
        ({"info": None, "video_info": {"video.is_depth_map": True}}, [0.01, 3.3848, 10, 1]),
        ({"info": {"is_depth_map": True, **LINEAR}}, [1, 3.048, 5.095, 1.755]),
    ],
)
def test_depth_video_decodes_to_metres(v21, backend, info, metres):
    make_depth(v21, **info)
    frames = LeRobotReplayBuffer(v21, batch_size=1, episodes=[1], backend=backend)[:4][WRIST]
    expected = torch.tensor(metres).view(4, 1, 1, 1).expand(4, 1, 32, 32)
    torch.testing.assert_close(frames, expected, atol=5e-4, rtol=0)


def test_depth_that_was_encoded_again_as_colour_is_refused(v21):
    make_depth(v21, info={"is_depth_map": True, **LINEAR})
    with pytest.raises(InvalidVideoError, match="should hold depth as gray12le"):
        load_lerobot(v21)
    with pytest.raises(InvalidVideoError, match="should hold depth as gray12le"):
        load_lerobot(v21, episodes=[1, 2])[WRIST][-1].decode()


def test_a_picture_of_depth_with_no_scale_comes_as_it_is(v21):
    edit_info(v21, lambda info: info["features"][WRIST_NAME]["info"].update(is_depth_map=True))
    with pytest.warns(lazyclip.LazyClipWarning, match="not in metres"):
        assert shown(load_lerobot(v21)[WRIST][9].decode()) == 9


def test_references_stored_in_format_1_still_decode():
    lazyclip.relocate("/format_1", DATA / "format_1")
    stored = torch.load(DATA / "format_1/references.pt")

    assert shown(from_fields(stored["images"]).decode()) == [37, 38]
    depth = from_fields(stored["depth"]).decode()
    assert depth[:, 0, 0, 0].tolist() == pytest.approx([1, 3.048])


@pytest.mark.parametrize(
    ("dtype", "stated", "stored"),
    [
        ("u2", "mm", 1500),
        ("u2", None, 1500),
        ("f4", None, 1.5),
        ("f4", "mm", 1500),
        ("f4", "m", 1.5),
    ],
)
def test_stored_statistics_of_depth_are_in_metres(v30, dtype, stated, stored):
    image = cell(np.full((8, 8), stored, dtype), "png" if dtype == "u2" else "tiff")
    add_feature(
        v30, "z", "image", lambda _: image, info={"is_depth_map": True, "depth_unit": stated}
    )
    stats = {"z": {"mean": [[[stored]]], "count": [240]}}
    (v30 / "meta/stats.json").write_text(json.dumps(stats))

    buffer = LeRobotReplayBuffer(v30, batch_size=1, cameras=["z"])
    found = buffer.metadata.stats["z"]
    assert (found["mean"].item(), found["count"].item()) == (buffer[0]["z"].mean().item(), 240)
