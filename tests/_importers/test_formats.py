"""Each format converts to the rows, frames and final observations that it held."""

import io
import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same
from PIL import Image

from lazyclip import InvalidVideoError, UsageError
from tests._importers import recorded
from tests._importers.recorded import (
    LENGTHS,
    all_numbers,
    converted,
    depths,
    frames,
    load_lerobot,
    through_jpeg,
    vectors,
)
from tests.numbered import TESTS, numbers, write_video

BRIDGE = TESTS.parent.parent / "shared" / "rlds" / "bridge_dataset"
N = all_numbers()
FINAL = 100 * np.arange(3) + LENGTHS
LAST = np.isin(N + 1, FINAL)
CAMERA = "observation.images."


def shown(pixels):
    return numbers(pixels.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}], ids=["raw", "gzip"])
def test_robomimic(tmp_path, storage, monkeypatch):
    monkeypatch.setattr("lazyclip._writing.pixels._BLOCK_BYTES", 30_000)
    source = recorded.robomimic(tmp_path / "lift.hdf5", size=(33, 47), depth=True, **storage)
    got = converted(source, fps=None)

    for part, n in ((got.rows, N), (got.finals, FINAL)):
        same(part[CAMERA + "agentview_image"], frames(n, (33, 47)))
        same(part[CAMERA + "agentview_depth"], depths(n, np.float32, (33, 47)))
        same(part["observation.object"], vectors(n, 4, np.float64))
        same(part["observation.state"], np.hstack([vectors(n, 3), vectors(-n, 2)]))
    same(got.rows["action"], vectors(N, 7, np.float64))
    same(got.rows["next.reward"], N / 4)
    same(got.rows["next.done"], N == 4)
    assert got.info["fps"] == 20 and set(got.tasks) == {"Lift"}
    assert len(got.report.notes) == 2 and "taken for depth in metres" in got.notes
    assert got.extension["splits"] == got.report.splits == {"train": [0, 2], "valid": [1]}
    assert got.info["splits"] == {"valid": "1:2"}
    assert not any(name.startswith("next.observation") for name in got.info["features"])


def test_episodes_are_ordered_by_number(tmp_path):
    lengths = [1] * 12
    for name, source in (("a", recorded.robomimic), ("b", recorded.aloha)):
        got = converted(source(tmp_path / name, lengths), tmp_path / f"{name}-out", cameras=[])
        same(got.rows["action"][:, 0], all_numbers(lengths))


def test_robomimic_without_pixels_and_with_stale_next_observations(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(source := recorded.robomimic(tmp_path / "lift.hdf5"), "a") as file:
        file["data/demo_1/next_obs/object"][1] = 0
    assert "next_obs differs" in (notes := converted(source).notes) and "1 of 3" in notes

    with h5py.File(source, "a") as file:
        for e, demo in enumerate(file["data"].values()):
            del demo["obs"], demo["next_obs"], demo["states"]
            demo["states"] = vectors(recorded.numbers_of(e, LENGTHS[e]), 6)
    got = converted(source, tmp_path / "raw")
    same(got.rows["observation.state"], vectors(N, 6))
    assert got.info["video_path"] is None and not got.extension["final_frames"]


def test_libero_is_turned_as_its_evaluators_turn_it(tmp_path):
    source = recorded.libero(tmp_path / "libero")
    kept = converted(source)
    same(kept.rows[CAMERA + "agentview_rgb"], frames(N + 1)[:, :, ::-1])
    assert "--no-rotate-180" in kept.notes and "--shift-rows" in kept.notes
    assert kept.tasks == [f"open drawer {n // 100}" for n in N]
    same(kept.rows["states"][:, 10], np.where(N < 100, np.nan, N + 1))
    assert "NaN" in kept.notes and np.isfinite(kept.stats["states"]["q99"]).all()

    fixed, n = converted(source, tmp_path / "fixed", flip=True, shift_rows=True), N[N % 100 > 0]
    same(fixed.rows[CAMERA + "agentview_rgb"], frames(n))
    same(fixed.finals[CAMERA + "agentview_rgb"], frames(FINAL))
    for name in ("action", "states", "observation.state", "observation.robot_states"):
        same(fixed.rows[name][:, 0], n)
    same(fixed.rows["next.reward"], np.isin(n + 1, FINAL))
    assert "--flip" not in fixed.notes and "--shift-rows" not in fixed.notes


@pytest.mark.parametrize(
    "attributes, options, rows, columns",
    [
        ({}, {}, -1, -1),
        ({}, {"rotate_180": True}, -1, -1),
        ({}, {"rotate_180": False}, 1, 1),
        ({}, {"flip": True}, -1, 1),
        ({}, {"flip": True, "rotate_180": True}, 1, -1),
        ({"macros_image_convention": "opencv"}, {}, 1, -1),
        (None, {}, 1, 1),
        (None, {"rotate_180": True}, -1, -1),
    ],
)
def test_a_turn_applies_once_to_colour_depth_and_labels(
    tmp_path, attributes, options, rows, columns
):
    n = np.arange(3)
    seen = {"agentview_rgb": frames(n), "agentview_depth": depths(n, np.float32)[..., None]}
    seen |= {
        "wrist_mask": frames(n)[..., 0],
        "agentview_seg": depths(n, np.uint16).astype("i4") - 9,
    }
    demo = {f"obs/{key}": values for key, values in seen.items()} | {"actions": vectors(n, 7)}
    demo |= {"obs/ee_states": vectors(n, 6), "obs/gripper_states": vectors(n, 2)}
    about = {} if attributes is None else attributes | {"problem_info": "{}"}
    path = tmp_path / "KITCHEN_SCENE3_open_it_demo.hdf5"
    got = converted(
        recorded.hdf5(path, {f"data/demo_0/{k}": demo[k] for k in demo}, {"data": about}), **options
    )

    seen["wrist_mask"] = seen["wrist_mask"][..., None].repeat(3, -1)
    for key, values in seen.items():
        found = got.rows[("observation." if "seg" in key else CAMERA) + key]
        same(found.reshape(values.shape), values[:, ::rows, ::columns])
    assert got.rows["observation.state"].shape == (3, 8)
    if attributes is None:
        assert set(got.tasks) == {"open it"} and ("replayed" in got.notes) == (not options)


def test_raw_aloha_and_its_depth(tmp_path):
    got = converted(recorded.aloha(tmp_path / "aloha", depth=True), lossless=False)

    assert shown(got.rows[CAMERA + "cam_low"]) == (N + 2000).tolist()
    same(got.rows[CAMERA + "cam_high_depth"], depths(N, np.uint16))
    same(got.rows[CAMERA + "cam_low_depth"], frames(N))
    same(got.rows["observation.state"], vectors(N, 14))
    same(got.rows["observation.qvel"], vectors(-N, 14))
    same(got.rows["base_action"], vectors(N, 2))
    assert got.info["features"][CAMERA + "cam_high_depth"]["dtype"] == "image"
    assert set(got.tasks) == {"aloha"} and "taken for depth in millimetres" in got.notes
    same(got.rows["action"], np.hstack([vectors(N, 14), vectors(N, 2)]))
    error = ((got.rows[CAMERA + "cam_high"] - frames(N).astype(float)) ** 2).mean()
    psnr = 10 * np.log10(255**2 / error)
    assert got.report.psnr[CAMERA + "cam_high"] == pytest.approx(psnr, abs=0.5)


@pytest.mark.parametrize("swap, order", [(None, -1), (True, -1), (False, 1)])
def test_aloha_jpegs_have_the_colours_that_opencv_reads(tmp_path, swap, order):
    source = recorded.aloha(tmp_path / "aloha", jpeg=True)
    got = converted(source, swap_red_blue=swap, action=["action"])

    same(got.rows[CAMERA + "cam_high"], through_jpeg(frames(N)[..., ::-1])[..., ::order])
    same(got.rows["action"], vectors(N, 14))
    assert "--no-swap-red-blue" in got.notes if swap is None else not got.notes
    assert "compress_len" not in got.rows


@pytest.mark.parametrize(
    "arrays, attributes",
    [
        ({"instruction": "open the café"}, {}),
        ({"language_raw": ["open the café"]}, {}),
        ({"language_instruction": ["open the café"] * 2}, {}),
        ({}, {"language_instruction": "open the café"}),
        ({}, {"instruction": np.bytes_("open the café".encode())}),
    ],
)
def test_an_aloha_instruction_is_the_task(tmp_path, arrays, attributes):
    source = recorded.aloha(tmp_path / "aloha", [2])
    recorded.hdf5(source / "episode_0.hdf5", arrays, {"/": attributes})
    assert converted(source).tasks == ["open the café"] * 2


@pytest.mark.parametrize("comment", [b"XPL-RGB1", b""])
def test_newer_robotwin(tmp_path, comment):
    got = converted(recorded.newer_robotwin(tmp_path / "task", comment), fps=None)

    order = 1 if comment else -1
    same(got.rows[CAMERA + "cam_head"], through_jpeg(frames(N)[..., ::order])[..., ::order])
    same(got.rows["observation.state"], vectors(N, 14))
    same(got.rows["action"], vectors(N + 1, 14))
    same(got.rows["episode_metadata.cam_head.extrinsic_matrix"], [np.eye(4)] * len(N))
    assert got.tasks == [f"lift {n // 100}" for n in N] and got.info["fps"] == 15
    metres = load_lerobot(got.report.root)["observation", "image", "cam_head_depth"].decode()
    np.testing.assert_allclose(metres[:, 0], (depths(N, np.float64) + 800.1) / 1000, 1e-6)


@pytest.mark.parametrize("old_flags", [{}, {"shift_rows": True, "swap_red_blue": True}])
def test_robotwin(tmp_path, old_flags):
    source = recorded.robotwin(tmp_path / "task")
    for e, length in enumerate(LENGTHS):
        depth = {"observation/head_camera/depth": np.full((length, 32, 48), 800.0)}
        recorded.hdf5(source / f"data/episode{e}.hdf5", depth)
    got = converted(source, **old_flags)
    assert got.info["features"][CAMERA + "head_camera_depth"]["info"]["depth_unit"] == "mm"
    assert (got.rows[CAMERA + "head_camera_depth"] == 800).all()

    def joints(n):
        return np.hstack([vectors(n, 6), n[:, None] / 2, vectors(-n, 6), -n[:, None] / 2])

    n = N[~LAST]
    same(got.rows[CAMERA + "head_camera"], through_jpeg(frames(n)[..., ::-1])[..., ::-1])
    same(got.rows["observation.state"], joints(n))
    same(got.rows["action"], joints(n + 1))
    same(
        got.finals["observation.head_camera.intrinsic_cv"], vectors(FINAL - 1, 9).reshape(-1, 3, 3)
    )
    assert got.tasks == [f"lift {number // 100}" for number in n]
    assert got.info["features"]["action"]["names"][5:7] == [
        "joint_action.left_arm.5",
        "joint_action.left_gripper",
    ]


@pytest.mark.parametrize("kind", ["folder", "zip", "zipped folder"])
def test_pusht_equals_what_zarr_reads(tmp_path, kind):
    source = recorded.pusht(tmp_path / ("pusht.zarr.zip" if kind == "zip" else "pusht.zarr"))
    if kind == "zipped folder":
        source = shutil.make_archive(tmp_path / "pusht", "zip", tmp_path, "pusht.zarr")
    got = converted(source)

    same(got.rows[CAMERA + "img"], frames(N))
    same(got.rows["observation.state"], vectors(N, 2))
    same(got.rows["observation.source_state"], vectors(N, 5))
    same(got.rows["observation.keypoint"], vectors(N, 18).reshape(-1, 9, 2))
    same(got.rows["observation.n_contacts"], N + 1)
    same(got.rows["action"], vectors(N, 2))
    same(got.rows["episode_index"], N // 100)
    assert set(got.tasks) == {"pusht"} and "--state state" in got.notes
    whole = converted(source, tmp_path / "whole", state=["state"])
    same(whole.rows["observation.state"], vectors(N, 5))
    assert "--state" not in whole.notes


@pytest.mark.parametrize("codec", ["Jpeg", "Png"])
def test_a_zarr_may_use_any_image_codec(tmp_path, codec):
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    arrays = {"rgb": frames(N), "action": vectors(N, 2)}
    source = recorded.zarr_buffer(tmp_path / "a.zarr", arrays, {"rgb": getattr(codecs, codec)()})
    assert shown(converted(source).rows[CAMERA + "rgb"]) == N.tolist()


def test_umi_equals_what_zarr_reads(tmp_path):
    zarr = pytest.importorskip("zarr")
    got = converted(source := recorded.umi(tmp_path / "cup.zarr.zip"))

    theirs = dict(zarr.open_group(zarr.storage.ZipStore(source), mode="r")["data"].arrays())
    for name, array in theirs.items():
        ours = got.rows[(CAMERA if "rgb" in name else "observation.") + name]
        same(ours.reshape(array.shape), array[:])
    same(got.rows["action"], np.hstack([vectors(N, 3), vectors(-N, 3), vectors(N + 1, 1)]))
    assert len(theirs) == 6 and "UMI stores no action" in got.notes


def test_a_real_robots_videos_are_matched_to_rows_by_time(tmp_path):
    arrays = {"action": vectors(N, 2), "robot_eef_pose": vectors(N, 6), "timestamp": 1e9 + N / 10}
    recorded.zarr_buffer(tmp_path / "robot/replay_buffer.zarr", arrays)
    for e, length in enumerate(LENGTHS):
        (folder := tmp_path / f"robot/videos/{e}").mkdir(parents=True)
        write_video(folder / "0.mp4", range(100 * e, 100 * e + 3 * length), rate=30)
    got = converted(tmp_path / "robot", fps=None)

    assert shown(got.rows[CAMERA + "camera_0"]) == (N + 2 * (N % 100)).tolist()
    same(got.rows["source.timestamp"], arrays["timestamp"])
    assert got.info["fps"] == 10


def test_a_video_may_end_a_few_steps_early(tmp_path):
    n = np.arange(20)
    arrays = {"action": vectors(n + 1, 2), "timestamp": 1e9 + n / 10}
    recorded.zarr_buffer(tmp_path / "robot/replay_buffer.zarr", arrays, lengths=[20])
    (folder := tmp_path / "robot/videos/0").mkdir(parents=True)
    with pytest.raises(InvalidVideoError, match="has no videos"):
        converted(tmp_path / "robot")
    write_video(folder / "0.mp4", range(20), rate=30)
    with pytest.raises(InvalidVideoError, match="ends 13 steps before"):
        converted(tmp_path / "robot")
    (folder / "0.mp4").unlink()
    write_video(folder / "1.mp4", range(50), rate=30)
    got = converted(tmp_path / "robot")
    assert shown(got.rows[CAMERA + "camera_1"]) == np.minimum(3 * n, 49).tolist()
    assert "get its last frame" in got.notes


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_are_exact_or_refused(tmp_path, dtype):
    pixels = (frames(N).transpose(0, 3, 1, 2) / np.float32(255)).astype(dtype)
    source = recorded.zarr_buffer(tmp_path / "a.zarr", {"img": pixels, "action": vectors(N, 2)})
    same(converted(source).rows[CAMERA + "img"], frames(N))

    pixels[7, 0, 0, 0] = 0.5
    source = recorded.zarr_buffer(tmp_path / "b.zarr", {"img": pixels, "action": vectors(N, 2)})
    with pytest.raises(UsageError, match=r"img has float frames with values such as 0\.5"):
        converted(source, tmp_path / "b")


@pytest.mark.parametrize(
    "data_format, jpeg", [("hdf5", True), ("hdf5", False), ("arrow", True), ("parquet", False)]
)
def test_minari_equals_what_minari_reads(tmp_path, monkeypatch, data_format, jpeg):
    source, dataset = recorded.minari_dataset(tmp_path, monkeypatch, data_format, jpeg)
    got, episodes = converted(source), list(dataset.iterate_episodes())

    observed = {
        CAMERA + "front": lambda seen: seen["front"],
        "observation.state": lambda seen: seen["joints"],
        "observation.pair.0": lambda seen: seen["pair"][0],
        "observation.pair.1": lambda seen: seen["pair"][1],
    }
    for name, pick in observed.items():
        same(got.rows[name], np.concatenate([pick(e.observations)[:-1] for e in episodes]))
        same(got.finals[name], [pick(e.observations)[-1] for e in episodes])
    outcomes = {"action": "actions", "next.reward": "rewards"}
    outcomes |= {"next.terminated": "terminations", "next.truncated": "truncations"}
    for name, theirs in outcomes.items():
        same(got.rows[name], np.concatenate([getattr(e, theirs) for e in episodes]))
    same(got.rows["info.lives"], vectors(N, 2))
    same(got.rows["next.info.lives"], vectors(N + 1, 2))
    same(got.rows["next.done"], LAST)
    assert got.tasks == [f"go{n // 100}" for n in N]
    assert len(got.report.notes) == 1 and "pair.1 have several axes" in got.notes
    following = load_lerobot(got.report.root, transitions=True)["next"]
    pixels = following["observation", "image", "front"].decode().movedim(1, 3)
    same(pixels, np.concatenate([e.observations["front"][1:] for e in episodes]))
    same(following["terminated"][:, 0], N == 4)


def test_minari_with_only_gray_pixels(tmp_path, monkeypatch):
    source, dataset = recorded.minari_dataset(tmp_path, monkeypatch, pixels_only=True)
    got = converted(source / "data/main_data.hdf5", tmp_path / "out")

    gray = np.concatenate([episode.observations[:-1] for episode in dataset.iterate_episodes()])
    same(got.rows[CAMERA + "pixels"], gray[..., None].repeat(3, -1))
    same(got.rows["action"], N)
    assert "no observation.state" in got.notes


@pytest.mark.parametrize("key", ["total_episodes", "action_space"])
def test_minaris_malformed_metadata_is_named(tmp_path, key):
    metadata = {"total_episodes": 1, "total_steps": 1, key: "n/a"}
    (tmp_path / "made").mkdir()
    (tmp_path / "made/metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(InvalidVideoError, match=rf"metadata.json \({key}\) is malformed"):
        converted(tmp_path / "made")


def test_rlds_by_the_standard(tmp_path):
    got = converted(recorded.rlds(tmp_path / "made", depth=True))

    for part, n in ((got.rows, N), (got.finals, FINAL)):
        same(part[CAMERA + "image"], frames(n))
        same(part[CAMERA + "depth"], depths(n, np.uint16))
        same(part[CAMERA + "range_depth"], depths(n, np.float32))
        same(part["observation.state"], vectors(n, 3))
        same(part["observation.pose"], vectors(n, 4, np.float64).reshape(-1, 2, 2))
        same(part["observation.tag"], -n)
    same(got.rows["action"], np.hstack([N[:, None] % 2, vectors(N, 3)]))
    same(got.rows["next.reward"], N / 4)
    same(got.rows["next.terminated"], N == 4)
    same(got.rows["next.truncated"], LAST & (N != 4))
    same(got.rows["episode_metadata.file_path"], [f"run{n // 100}" for n in N])
    assert got.tasks == [f"wipe {n // 100} é" for n in N]
    assert got.extension["splits"] == {"train": [0, 1], "val": [2]}
    assert "boxes is left out" in got.notes and "--last-step row" in got.notes


def test_an_embedding_is_no_state_and_a_spelled_instruction_is_text(tmp_path):
    def observed(n):
        spelled = np.int32([list(f"turn {step // 100}°".encode().ljust(32, b"\0")) for step in n])
        return {
            "joints": vectors(n, 3),
            "natural_language_embedding": vectors(n, 512),
            "instruction": spelled,
        }

    got = converted(recorded.rlds(tmp_path / "made", observed=observed))
    same(got.rows["observation.state"], vectors(N, 3))
    assert got.tasks == [f"turn {n // 100}°" for n in N]


def test_rlds_without_instructions_has_its_name_for_a_task(tmp_path):
    names = ("src_rotation", "gripper_closed", "base_pose_tool_reached")
    source = recorded.rlds(
        tmp_path / "x", observed=lambda n: {k: vectors(n, len(k)) for k in names}
    )
    got = converted(source / "1.0.0", tmp_path / "out")
    assert set(got.tasks) == {"made"}
    assert got.report.state == [f"observation.{name}" for name in names[:0:-1]]


def test_rlds_that_tensorflow_datasets_wrote(tmp_path):
    pytest.importorskip("google_crc32c")
    got = converted(TESTS / "data/rlds", tmp_path / "out")

    for part, n in ((got.rows, N), (got.finals, FINAL)):
        ramp, each = np.arange(16 * 24).reshape(16, 24), n[:, None, None]
        for camera in ("image", "raw"):
            same(part[CAMERA + camera], (ramp + each)[..., None] * [1, 2, 3] % 256)
        same(part[CAMERA + "depth"], 37 * ramp + each)
        same(part[CAMERA + "range_depth"], ramp / 8 + each)
        same(part["observation.state"], n[:, None] + np.arange(3) / 4)
        same(part["observation.pose"], each + np.eye(2) / 10)
        same(part["observation.serial"] - np.uint64(2**63), n)
    same(got.rows["action"], np.stack([N % 2, N, -N], 1))
    same(got.rows["skill"], N % 2)
    same(got.rows["run"], N // 100)
    assert got.tasks == [f"wipe {n // 100} é" for n in N] and "boxes is left out" in got.notes


@pytest.mark.parametrize(
    "reward, last_step, extra", [(1.0, "auto", 1), (1.0, "observation", 0), (0.0, "row", 1)]
)
def test_an_rlds_last_step_with_a_reward_stays_a_row(tmp_path, reward, last_step, extra):
    got = converted(recorded.rlds(tmp_path / "made", last_reward=reward), last_step=last_step)
    same(got.rows["observation.tag"], -all_numbers([length + extra for length in LENGTHS]))
    assert got.extension["final_frames"] != extra
    assert got.rows["next.terminated"].nonzero()[0].tolist() == [4 + extra]


@pytest.mark.parametrize(
    "harm, message, kept",
    [
        (lambda data: None, "made-train.tfrecord-00000-of-00001 is missing", [2]),
        (lambda data: data[:-9], "ends or is damaged after 1 of its 2 records", [0, 2]),
        (lambda data: data[:99] + b"?" + data[100:], "record 0: .* fails its checksum", [1, 2]),
    ],
)
def test_a_bad_shard_is_named_and_can_be_skipped(tmp_path, harm, message, kept):
    source = recorded.rlds(tmp_path / "made")
    shard = source / "1.0.0/made-train.tfrecord-00000-of-00001"
    data = harm(shard.read_bytes())
    shard.unlink() if data is None else shard.write_bytes(data)

    with pytest.raises(InvalidVideoError, match=f"(?s){message}.*--skip-damaged"):
        converted(source)
    got = converted(source, skip_damaged=True)
    same(got.rows["observation.tag"], -N[np.isin(N // 100, kept)])
    assert got.extension["splits"]["val"] == [len(kept) - 1]
    assert len(got.report.skipped) == 3 - len(kept)


def _fields(data):
    """The length-delimited fields of a protobuf message."""
    file = io.BytesIO(data)
    while tag := file.read(1):
        size = shift = 0
        while (byte := file.read(1)[0]) > 127:
            size, shift = size | (byte & 127) << shift, shift + 7
        yield tag[0] >> 3, file.read(size | byte << shift)


@pytest.mark.skipif(not BRIDGE.exists(), reason="The Bridge sample is not here")
def test_every_row_of_bridge(tmp_path):
    pytest.importorskip("google_crc32c")
    with pytest.raises(InvalidVideoError, match=r"val\.tfrecord-00000-of-00001 is missing"):
        converted(BRIDGE, tmp_path / "bridge")
    got = converted(BRIDGE, tmp_path / "bridge", episodes=range(25))

    data, theirs = next(BRIDGE.glob("*/*train*")).read_bytes(), {}
    while data:
        size = int.from_bytes(data[:8], "little")
        for _, entry in _fields(next(_fields(data[12 : 12 + size]))[1]):
            entry = dict(_fields(entry))
            items = [item for _, item in _fields(next(_fields(entry[2]))[1])]
            theirs.setdefault(entry[1].decode().removeprefix("steps/"), []).extend(items)
        data = data[16 + size :]
    for camera in range(4):
        images = [
            np.asarray(Image.open(io.BytesIO(i))) for i in theirs[f"observation/image_{camera}"]
        ]
        same(got.rows[f"{CAMERA}image_{camera}"], images)
    for key in ("action", "observation/state", "reward", "discount", "language_embedding"):
        name = "next.reward" if key == "reward" else key.replace("/", ".")
        same(got.rows[name].ravel(), np.frombuffer(b"".join(theirs[key]), "<f4"))
    for key in ("is_first", "is_last", "is_terminal"):
        same(got.rows[key], list(b"".join(theirs[key])))
    assert got.tasks == [
        text.decode() or "bridge_dataset" for text in theirs["language_instruction"]
    ]
    assert got.report.steps == 250


def test_an_unknown_layout_lists_what_was_found(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "odd.h5", "w") as file:
        file["run/video"] = np.zeros((3, 8, 8), np.uint8)
    (tmp_path / "plain/sub").mkdir(parents=True)
    (tmp_path / "plain/sub/a.npz").write_text(json.dumps("x"))
    (tmp_path / "pointer.hdf5").write_text("version https://git-lfs.github.com/spec/v1")

    for name, listed in [
        ("odd.h5", r"run/video: uint8 \[3, 8, 8\]"),
        ("plain", "sub/a.npz"),
        ("plain/sub/a.npz", "has 3 bytes"),
        ("pointer.hdf5", "pointer.hdf5 can't be read"),
    ]:
        with pytest.raises(InvalidVideoError, match=listed):
            converted(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()
