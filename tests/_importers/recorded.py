"""Small sources in each format, and a reader of written datasets that shares no code with ours.

Step t of episode e has the number 100 * e + t. Its frames show that, and its columns hold it.
"""

import io
import json
import struct
import warnings
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import lazyclip
from lazyclip import LazyClipWarning, convert_to_lerobot
from tests.numbered import draw, play

LENGTHS = (5, 3, 4)
SIZE = (32, 48)


def numbers_of(episode, length):
    return 100 * episode + np.arange(length)


def all_numbers(lengths=LENGTHS):
    return np.concatenate([numbers_of(e, length) for e, length in enumerate(lengths)])


def frames(numbers, size=SIZE):
    return np.stack([draw(int(number), *size) for number in numbers])


def depths(numbers, dtype, size=SIZE):
    ramp = np.arange(size[0] * size[1]).reshape(size) * (37 if dtype == np.uint16 else 1e-3)
    return (ramp + np.asarray(numbers)[:, None, None]).astype(dtype)


def vectors(numbers, width, dtype=np.float32):
    return (np.asarray(numbers)[:, None] + np.arange(width) / 10).astype(dtype)


def encoded(frame, kind="JPEG", **options):
    Image.fromarray(frame).save(file := io.BytesIO(), kind, quality=90, **options)
    return file.getvalue()


def through_jpeg(pixels):
    return np.stack([np.asarray(Image.open(io.BytesIO(encoded(frame)))) for frame in pixels])


def episode(number, length, channels=3, size=SIZE):
    """As a TorchRL collector gives it. Even episodes terminate, and odd ones are truncated."""
    from tensordict import TensorDict

    n, last = numbers_of(number, length + 1), torch.arange(length)[:, None] == length - 1
    seen = TensorDict(
        pixels=frames(n, size).transpose(0, 3, 1, 2)[:, :channels].copy(),
        observation=vectors(n, 3),
        step_count=n[:, None] % 100,
        batch_size=[length + 1],
    )
    steps = seen[:-1].clone().set("next", seen[1:].clone())
    steps["action"], steps["next", "reward"] = vectors(n[:-1], 2), vectors(n[:-1] / 4, 1)
    steps["next", "done"] = last
    steps["next", "terminated"] = last & (number % 2 == 0)
    steps["next", "truncated"] = last & (number % 2 == 1)
    steps["collector", "traj_ids"] = torch.full([length], number)
    return steps


def robomimic(path, lengths=LENGTHS, size=SIZE, depth=False, **storage):
    with pytest.importorskip("h5py").File(path, "w") as file:
        settings = {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
        file.create_group("data").attrs["env_args"] = json.dumps(settings)
        for e, length in enumerate(lengths):
            demo, n = file.create_group(f"data/demo_{e}"), numbers_of(e, length + 1)
            seen = {"agentview_image": frames(n, size), "object": vectors(n, 4, np.float64)}
            seen |= {"robot0_eef_pos": vectors(n, 3), "robot0_gripper_qpos": vectors(-n, 2)}
            if depth:
                seen["agentview_depth"] = depths(n, np.float32, size)[..., None]
            for key, values in seen.items():
                demo.create_dataset(f"obs/{key}", data=values[:-1], **storage)
                demo.create_dataset(f"next_obs/{key}", data=values[1:], **storage)
            demo["actions"], demo["rewards"] = vectors(n[:-1], 7, np.float64), n[:-1] / 4
            demo["dones"] = (np.arange(length) == length - 1).astype(int) * (e == 0)
            demo["states"] = np.zeros((length, 0))
        names = np.array([f"demo_{e}" for e in range(len(lengths))], "S")
        file["mask/train"], file["mask/valid"] = names[::2], names[1::2]
    return path


def libero(folder):
    """A file for each task. Frames are upside down, and each is taken after its row's action."""
    folder.mkdir()
    for e, length in enumerate(LENGTHS):
        with pytest.importorskip("h5py").File(folder / f"task{e}_demo.hdf5", "w") as file:
            said = {"language_instruction": f"open drawer {e}"}
            file.create_group("data").attrs["problem_info"] = json.dumps(said)
            demo, n = file.create_group("data/demo_0"), numbers_of(e, length)
            demo["obs/agentview_rgb"] = frames(n + 1)[:, ::-1]
            demo["obs/ee_states"], demo["obs/gripper_states"] = vectors(n + 1, 6), vectors(n + 1, 2)
            demo["robot_states"], demo["states"] = vectors(n + 1, 9), vectors(n, 10 + e)
            demo["actions"] = vectors(n, 7)
            demo["rewards"] = demo["dones"] = (np.arange(length) == length - 1).astype("u1")
    return folder


def aloha(folder, lengths=LENGTHS, jpeg=False, depth=False):
    folder.mkdir()
    for e, length in enumerate(lengths):
        with pytest.importorskip("h5py").File(folder / f"episode_{e}.hdf5", "w") as file:
            n = numbers_of(e, length)
            file["action"], file["base_action"] = vectors(n, 14), vectors(n, 2)
            file["observations/qpos"], file["observations/qvel"] = vectors(n, 14), vectors(-n, 14)
            for camera, shown in (("cam_high", n), ("cam_low", n + 2000)):
                pixels = frames(shown)
                if jpeg:
                    rows = [encoded(frame) for frame in pixels[..., ::-1]]
                    width = max(map(len, rows)) + 9
                    pixels = np.stack([np.frombuffer(r.ljust(width, b"\0"), "u1") for r in rows])
                file[f"observations/images/{camera}"] = pixels
            if jpeg:
                file["compress_len"] = np.ones((2, length), np.float32)
            if depth:
                file["observations/images/cam_high_depth"] = depths(n, np.uint16)
                file["observations/images/cam_low_depth"] = frames(n)
    return folder


def robotwin(folder):
    """The older layout. Its JPEGs went through OpenCV."""
    (folder / "data").mkdir(parents=True)
    (folder / "instructions").mkdir()
    for e, length in enumerate(LENGTHS):
        (folder / f"instructions/episode{e}.json").write_text(json.dumps({"seen": [f"lift {e}"]}))
        with pytest.importorskip("h5py").File(folder / f"data/episode{e}.hdf5", "w") as file:
            n = numbers_of(e, length)
            file["observation/head_camera/rgb"] = np.array(
                [encoded(f) for f in frames(n)[..., ::-1]], "S"
            )
            file["observation/head_camera/intrinsic_cv"] = vectors(n, 9).reshape(-1, 3, 3)
            for side, sign in (("left", 1), ("right", -1)):
                file[f"joint_action/{side}_arm"] = vectors(sign * n, 6, np.float64)
                file[f"joint_action/{side}_gripper"] = sign * n / 2
            file["pointcloud"] = np.zeros((length, 0))
    return folder


def hdf5(path, arrays, attributes=()):
    """`attributes` has a dict for the path of each group."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with pytest.importorskip("h5py").File(path, "a") as file:
        for name, values in arrays.items():
            file.pop(name, None)
            file[name] = values
        for group, values in dict(attributes).items():
            file.require_group(group).attrs.update(values)
    return path


def newer_robotwin(folder, comment=b"XPL-RGB1"):
    for e, length in enumerate(LENGTHS):
        n, shown = numbers_of(e, length), frames(numbers_of(e, length))
        jpegs = [encoded(f if comment else f[..., ::-1], comment=comment) for f in shown]
        arrays = {
            "instructions": json.dumps([f"lift {e}", "raise it"]),
            "data_format_version": "v1",
        }
        arrays |= {"additional_info/frequency": 15, "vision/cam_head/colors": np.array(jpegs, "S")}
        arrays["vision/cam_head/depths"] = depths(n, np.float64) + 800.1
        arrays["vision/cam_head/shape"] = [*SIZE, 3]
        arrays["vision/cam_head/extrinsic_matrix"] = np.eye(4)
        for group, joints in (("state", vectors(n, 14)), ("action", vectors(n + 1, 14))):
            parts = ("left_arm", "left_ee", "right_arm", "right_ee")
            for part, values in zip(parts, np.split(joints, [6, 7, 13], 1), strict=True):
                arrays[f"{group}/{part}_joint_states"] = values
            arrays[f"{group}/left_ee_poses"] = vectors(n, 7)
        hdf5(folder / f"data/episode{e}.hdf5", arrays, {"/": {"source_format": "RoboTwin"}})
    return folder


def zarr_buffer(path, arrays, codecs=(), lengths=LENGTHS):
    """A folder or a zip in Zarr's format 2, whose chunks ignore the episodes."""
    zarr = pytest.importorskip("zarr")
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else path
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        root = zarr.open_group(store, mode="w", zarr_format=2)
        root.create_group("meta").create_array("episode_ends", data=np.cumsum(lengths))
        data = root.create_group("data")
        for name, values in arrays.items():
            chunks = (1 if name in codecs else 4, *values.shape[1:])
            coded = {"compressors": codecs[name]} if name in codecs else {}
            data.create_array(name, data=values, chunks=chunks, **coded)
    root.store.close()
    return path


def pusht(path):
    n = all_numbers()
    arrays = {"img": frames(n).astype(np.float32), "action": vectors(n, 2), "state": vectors(n, 5)}
    arrays |= {"keypoint": vectors(n, 18).reshape(-1, 9, 2), "n_contacts": vectors(n + 1, 1)}
    return zarr_buffer(path, arrays)


def umi(path):
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(["imagecodecs_jpegxl", "imagecodecs_jpeg2k"], verbose=False)
    n = all_numbers()
    arrays = {"camera0_rgb": frames(n), "camera1_rgb": frames(n + 2000)}
    arrays |= {"robot0_eef_pos": vectors(n, 3), "robot0_eef_rot_axis_angle": vectors(-n, 3)}
    arrays |= {"robot0_gripper_width": vectors(n + 1, 1), "robot0_demo_end_pose": vectors(n + 1, 6)}
    lossy = codecs.Jpegxl(level=99, lossless=False, numthreads=1)
    return zarr_buffer(path, arrays, {"camera0_rgb": lossy, "camera1_rgb": codecs.Jpeg2k(level=50)})


def minari_dataset(folder, monkeypatch, data_format="hdf5", jpeg=True, pixels_only=False):
    """Returns the dataset's folder, and the dataset as Minari's own reader opens it."""
    minari, spaces = pytest.importorskip("minari"), pytest.importorskip("gymnasium").spaces
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder))
    real = spaces.Box(-np.inf, np.inf, (3,))
    space = spaces.Dict(
        front=spaces.Box(0, 255, (*SIZE, 3), np.uint8),
        joints=real,
        pair=spaces.Tuple([spaces.Discrete(1000), spaces.Box(-np.inf, np.inf, (2, 2))]),
        mission=spaces.Text(20),
    )
    buffers = []
    for e, length in enumerate(LENGTHS):
        n, last = numbers_of(e, length + 1), np.arange(length) == length - 1
        seen = {"front": frames(n), "joints": vectors(n, 3), "mission": [f"go{e}"] * len(n)}
        seen["pair"] = (n, vectors(n, 4).reshape(-1, 2, 2))
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations=frames(n)[..., 0] if pixels_only else seen,
                actions=n[:-1] if pixels_only else vectors(n[:-1], 3),
                rewards=(n[:-1] / 4).tolist(),
                terminations=(last & (e == 0)).tolist(),
                truncations=(last & (e != 0)).tolist(),
                infos={"lives": vectors(n, 2)},
            )
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset = minari.create_dataset_from_buffers(
            "made/numbers-v0",
            buffers,
            observation_space=spaces.Box(0, 255, SIZE, np.uint8) if pixels_only else space,
            action_space=spaces.Discrete(1000) if pixels_only else real,
            data_format=data_format,
            jpeg_encoding=jpeg,
        )
    return folder / "made/numbers-v0", dataset


def _varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def payload(example):
    entries = b""
    for key, values in example.items():
        if isinstance(values, list):
            value = _field(1, b"".join(_field(1, item) for item in values))
        elif values.dtype.kind == "f":
            value = _field(2, _field(1, values.astype("<f4").tobytes()))
        else:
            value = _field(3, _field(1, b"".join(_varint(int(n)) for n in values.ravel())))
        entries += _field(1, _field(1, key.encode()) + _field(2, value))
    return _field(1, entries)


def record(payload):
    def checked(data):
        crc = pytest.importorskip("google_crc32c").value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def rlds(folder, depth=False, last_reward=0.0, observed=None):
    """By the standard: each episode has one more step than actions. Episode 2 is in "val".

    `observed(n)` gives arrays to have in place of the state and the instruction.
    """

    def tensor(dtype, *shape, encoding="none"):
        dimensions = {"dimensions": list(map(str, shape))} if shape else {}
        return {"tensor": {"shape": dimensions, "dtype": dtype, "encoding": encoding}}

    def group(**features):
        return {"featuresDict": {"features": features}}

    def image(dtype, channels):
        return {"image": {"shape": {"dimensions": [*map(str, SIZE), channels]}, "dtype": dtype}}

    seen = {"image": image("uint8", "3"), "state": tensor("float32", 3)}
    seen |= {"pose": tensor("float64", 2, 2, encoding="zlib"), "tag": tensor("int32")}
    seen |= {"natural_language_instruction": tensor("string")}
    seen |= {"range": image("float32", "1"), "depth": image("uint16", "1")} if depth else {}
    if observed:
        del seen["state"], seen["natural_language_instruction"]
        seen |= {k: tensor(v.dtype.name, *v.shape[1:]) for k, v in observed(np.arange(2)).items()}
    step = group(
        observation=group(**seen),
        action=group(world_vector=tensor("float32", 3), gripper=tensor("bool")),
        reward=tensor("float32"),
        boxes=tensor("float32", -1, 4),
        **{flag: tensor("bool") for flag in ("is_first", "is_last", "is_terminal")},
    )
    about = group(file_path={"text": {}}, episode_id=tensor("int64"))
    features = group(steps={"sequence": {"feature": step}}, episode_metadata=about)
    records = []
    for e, length in enumerate(LENGTHS):
        n, last = numbers_of(e, length + 1), np.arange(length + 1) == length
        steps = {
            "observation/image": [encoded(frame, "PNG") for frame in frames(n)],
            "observation/state": vectors(n, 3),
            "observation/pose": [zlib.compress(row.tobytes()) for row in vectors(n, 4, "f8")],
            "observation/tag": -n,
            "observation/natural_language_instruction": [f"wipe {e} é".encode()] * len(n),
            "action/world_vector": vectors(n, 3),
            "action/gripper": n % 2,
            "reward": np.where(last, last_reward, n / 4),
            "is_first": last[::-1],
            "is_last": last,
            "is_terminal": last & (e == 0),
        }
        if observed:
            del steps["observation/state"], steps["observation/natural_language_instruction"]
            steps |= {f"observation/{name}": values for name, values in observed(n).items()}
        if depth:
            as_bytes = depths(n, np.float32)[..., None].view(np.uint8)
            steps["observation/range"] = [encoded(frame, "PNG") for frame in as_bytes]
            steps["observation/depth"] = [encoded(f, "PNG") for f in depths(n, np.uint16)]
        constants = {"file_path": [f"run{e}".encode()], "episode_id": np.array([e])}
        example = {f"steps/{key}": value for key, value in steps.items()}
        records.append(
            record(payload(example | {f"episode_metadata/{k}": v for k, v in constants.items()}))
        )
    (version := folder / "1.0.0").mkdir(parents=True)
    splits = [{"name": "train", "shardLengths": ["2"]}, {"name": "val", "shardLengths": ["1"]}]
    (version / "dataset_info.json").write_text(json.dumps({"name": "made", "splits": splits}))
    (version / "features.json").write_text(json.dumps(features))
    (version / "made-train.tfrecord-00000-of-00001").write_bytes(b"".join(records[:2]))
    (version / "made-val.tfrecord-00000-of-00001").write_bytes(records[2])
    return folder


def read_back(root):
    """`rows` and `finals` by feature, `tasks` by row, and the metadata. Frames are [N, H, W, C]."""
    root = Path(root)

    def table(folder):
        paths = sorted(root.glob(f"{folder}/*/*.parquet"))
        return [row for path in paths for row in pq.ParquetFile(path).read().to_pylist()]

    def image(data):
        return np.asarray(Image.open(io.BytesIO(data)))

    info = json.loads((root / "meta/info.json").read_text())
    steps, episodes, rows, finals = table("data"), table("meta/episodes"), {}, {}
    ended = [episode for episode in episodes if episode.get("lazyclip/has_final")]
    for name, feature in info["features"].items():
        if feature["dtype"] == "video":
            videos, clips, spare = {}, [], []
            for episode in episodes:
                place = {k: episode[f"videos/{name}/{k}"] for k in ("chunk_index", "file_index")}
                path = root / info["video_path"].format(video_key=name, **place)
                if path not in videos:
                    videos[path] = play(path).permute(0, 2, 3, 1).numpy()
                times = (episode[f"videos/{name}/{end}_timestamp"] for end in ("from", "to"))
                start, stop = (round(time * info["fps"]) for time in times)
                clips.append(videos[path][start:stop])
                spare += [videos[path][stop]] if episode in ended else []
            rows[name], finals[name] = np.concatenate(clips), np.array(spare)
            continue
        cells = [step[name] for step in steps]
        last = [e[key] for e in ended if (key := f"lazyclip/final/{name}") in e]
        if feature["dtype"] == "image":
            cells, last = [image(cell["bytes"]) for cell in cells], list(map(image, last))
        rows[name], finals[name] = np.array(cells), np.array(last)
    texts = pq.ParquetFile(root / "meta/tasks.parquet").read()["task"].to_pylist()
    return SimpleNamespace(
        rows=rows,
        finals=finals,
        tasks=[texts[number] for number in rows["task_index"]],
        info=info,
        episodes=episodes,
        stats=json.loads((root / "meta/stats.json").read_text()),
        extension=json.loads((root / "meta/lazyclip.json").read_text()),
    )


def load_lerobot(root, **options):
    """The rest of a test that calls this is skipped where only the core is installed."""
    pytest.importorskip("tensordict")
    return lazyclip.load_lerobot(root, **options)


def converted(source, dest=None, **options):
    """Convert losslessly, and read the result back. `report` is there too."""
    dest = dest or Path(source).parent / "converted"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", category=LazyClipWarning)
        report = convert_to_lerobot(source, dest, **{"lossless": True, "fps": 10} | options)
    found = read_back(dest)
    found.report, found.notes = report, " ".join(report.notes)
    return found
