"""What each array is taken for, and that the report accounts for all of them."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same
from PIL import Image

from lazyclip import UsageError
from lazyclip._writing.kinds import COLOUR, DEPTH, LABELS, kind_of
from tests._importers import recorded
from tests._importers.recorded import converted, depths, frames, vectors

RGB, GRAY, ONE = (32, 48, 3), (32, 48), (32, 48, 1)
CAMERA = "observation.images."


@pytest.mark.parametrize(
    "name, shape, dtype, stated, kind",
    [
        ("depthai_rgb", RGB, "u1", None, COLOUR),
        ("depthai", RGB, "u1", None, COLOUR),
        ("depth_camera_color", RGB, "u1", None, COLOUR),
        ("segway", RGB, "u1", None, COLOUR),
        ("long_distance", RGB, "u1", None, COLOUR),
        ("rgb_segmentation", RGB, "u1", None, LABELS),
        ("wristDepthMap", GRAY, "u1", None, LABELS),
        ("depth_cam", RGB, "u1", COLOUR, COLOUR),
        ("ids", GRAY, "u1", LABELS, LABELS),
        ("range", GRAY, "u2", None, DEPTH),
        ("depth", ONE, "i2", None, DEPTH),
        ("distance_to_image_plane", ONE, "f4", None, DEPTH),
        ("z", GRAY, "f8", DEPTH, DEPTH),
        ("depth", RGB, "f4", None, COLOUR),
        ("gray", ONE, "f4", None, COLOUR),
        ("instance_seg", GRAY, "u2", None, None),
        ("instance_seg", ONE, "i4", None, None),
        ("infrared", GRAY, "u2", None, None),
        ("covariance", GRAY, "f4", None, None),
        ("depth", (4, 4), "f4", None, None),
    ],
)
def test_kinds(name, shape, dtype, stated, kind):
    assert kind_of(name, shape, np.dtype(dtype), stated) == kind


def aloha_with(folder, **cameras):
    source = recorded.aloha(folder / "aloha", [3])
    recorded.hdf5(
        source / "episode_0.hdf5", {f"observations/images/{k}": v for k, v in cameras.items()}
    )
    return source


def test_options_say_what_an_array_is(tmp_path):
    ids, z = frames(range(3)), depths(range(3), np.float32)[..., None] + 800
    source = aloha_with(
        tmp_path, ids=ids, z=z, depth_cam=ids, wide_seg=ids[..., 0].astype(np.int32) * 999
    )
    options = {"labels": ["ids"], "colour": ["depth_cam"], "lossless": False, "size": (16, 24)}
    for more, message in [
        ({}, "name it with --depth"),
        ({"depth": ["z"]}, "Give --depth-unit"),
        ({"depth": ["zz"]}, "depth names 'zz'"),
        ({"depth": ["ids"]}, "as depth and as labels"),
    ]:
        with pytest.raises(UsageError, match=message):
            converted(source, **options, **more)
    got = converted(source, **options, depth=["z"], depth_unit="mm", swap_red_blue=True)

    same(got.rows[CAMERA + "ids"], ids[:, 1::2, 1::2])
    same(got.rows[CAMERA + "z"], z[:, 1::2, 1::2, 0])
    same(
        got.rows["observation.imgs.wide_seg"],
        999 * ids[:, 1::2, 1::2, 0].astype(int),
    )
    same(got.rows[CAMERA + "depth_cam"], got.rows[CAMERA + "cam_high"])
    assert got.report.mapping["observations/images/z"] == CAMERA + "z (depth in mm)"


def isaac_lab(path):
    for e, length in enumerate([3, 2]):
        n = recorded.numbers_of(e, length)
        demo = {"actions": vectors(n, 7), "obs/joint_pos": vectors(n, 9), "obs/cam": frames(n)}
        demo |= {"obs/image_features": vectors(n, 4), "obs/grasped": n % 2 == 0}
        demo |= {"initial_state/cube": vectors([e], 7), "gravity": 9.8}
        about = {"success": e == 0, "num_samples": length, "model_file": "<mujoco/>" * 999}
        demo = {f"data/demo_{e}/{name}": values for name, values in demo.items()}
        recorded.hdf5(path, demo | {"notes": "x"}, {f"data/demo_{e}": about, "data": {"total": 5}})
    return path


SOURCES = {
    "Isaac Lab": lambda folder: isaac_lab(folder / "lab.hdf5"),
    "robomimic": lambda folder: recorded.robomimic(folder / "lift.hdf5"),
    "ALOHA": lambda folder: recorded.aloha(folder / "aloha", jpeg=True) / "episode_0.hdf5",
    "RoboTwin": lambda folder: recorded.robotwin(folder / "task") / "data/episode0.hdf5",
    "newer RoboTwin": lambda folder: (
        recorded.newer_robotwin(folder / "task") / "data/episode0.hdf5"
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_everything_in_an_hdf5_file_is_in_the_result_or_listed_as_left_out(tmp_path, source):
    path, inventory = SOURCES[source](tmp_path), set()
    got = converted(path, tmp_path / "out")

    def visit(name, item):
        names = [f"{name}@{key}" for key in item.attrs] + [name] * hasattr(item, "shape")
        for each in names:
            _, in_demo, rest = each.partition("demo_")
            inventory.add(rest[1:].lstrip("/") if in_demo else "/" * ("data" in file) + each)

    with pytest.importorskip("h5py").File(path) as file:
        visit("", file)
        file.visititems(visit)
    assert inventory <= got.report.mapping.keys()
    for fate in got.report.mapping.values():
        is_column = fate.split()[0].rstrip(",") in got.rows
        assert is_column or fate.startswith(
            ("left out, as", "used to", "the task", "a split", "its last")
        )


def test_attributes_become_columns(tmp_path):
    got = converted(isaac_lab(tmp_path / "lab.hdf5"), state=["image_features"])
    same(got.rows["episode_metadata.success"], [True] * 3 + [False] * 2)
    same(got.rows["observation.state"], got.rows["observation.img_features"])
    assert got.report.mapping["@model_file"].startswith("left out")
    assert "initial_state/cube is left out" in got.notes


def test_a_dry_run_prints_the_mapping_and_saves_only_a_sheet(tmp_path, command):
    source, dest = recorded.libero(tmp_path / "libero"), tmp_path / "out"
    said = command("convert", source, dest, "--fps", 20, "--dry-run", "--no-rotate-180")
    lines = [" ".join(line.split()) for line in said.splitlines()]

    assert f"obs/agentview_rgb {CAMERA}agentview_rgb (colour)" in lines
    assert "obs/ee_states observation.ee_states, and part of observation.state" in lines
    assert "Would write 3 episode(s) of LIBERO" in said and "--no-rotate-180" not in said
    assert os.listdir(dest) == ["contact-sheet.jpg"]
    stored = np.asarray(Image.open(dest / "contact-sheet.jpg"))
    command("convert", source, dest, "--fps", 20, "--dry-run")
    turned = np.asarray(Image.open(dest / "contact-sheet.jpg"))
    assert np.abs(turned - stored.astype(int)).mean() > 10
    converted(source, dest)
    same(np.asarray(Image.open(dest / "contact-sheet.jpg")), turned)


def test_a_picture_of_the_users_is_never_replaced(tmp_path):
    (dest := tmp_path / "out").mkdir()
    Image.new("RGB", (8, 8)).save(dest / "contact-sheet.jpg")
    with pytest.raises(UsageError, match=r"already holds 'contact-sheet\.jpg'"):
        converted(recorded.aloha(tmp_path / "aloha"), dest, dry_run=True)
