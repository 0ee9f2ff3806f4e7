"""`lazyclip.LeRobotDataset` beside LeRobot's own class, in one process."""

import importlib
import pickle
import shutil
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import lazyclip
from lazyclip import BackendError, LeRobotReplayBuffer, UsageError
from lazyclip._decode.driver import runs_by_loop
from tests._torchrl.lerobot.lerobot_samples import (
    EPISODES_30,
    TOP,
    TOP_NAME,
    WRIST_NAME,
    add_feature,
    cell,
    data_files,
    edit_info,
    edit_table,
    rows_of,
    set_column,
    shown,
)
from tests.numbered import draw, run_python

pytest.importorskip("lerobot.configs")

from lerobot.datasets import EpisodeAwareSampler, dataset_reader, lerobot_dataset
from torchvision.transforms import v2

WINDOWS = {
    "action": [step / 30 for step in range(-1, 25)],
    "next.done": [0],
    TOP_NAME: [-2 / 30, 0, 1 / 30],
    WRIST_NAME: [-1 / 30],
}


def ours(root, **options):
    return lazyclip.LeRobotDataset("local/dataset", root, **options)


def theirs(root, **options):
    return lerobot_dataset.LeRobotDataset(
        "local/dataset", root, video_backend="torchcodec", **options
    )


def assert_same(mine, other):
    assert list(mine) == list(other)
    for key, value in other.items():
        assert type(mine[key]) is type(value), key
        if torch.is_tensor(value):
            torch.testing.assert_close(mine[key], value, rtol=0, atol=0, msg=key)
        else:
            assert mine[key] == value, key


def assert_same_items(root, rows, **options):
    mine, other = ours(root, **options), theirs(root, **options)
    assert (len(mine), mine.num_episodes) == (len(other), other.num_episodes)
    assert mine.absolute_to_relative_idx == other.absolute_to_relative_idx
    runs = runs_by_loop().total()
    for pair in zip(mine.__getitems__(rows), other.__getitems__(rows), strict=True):
        assert_same(*pair)
    assert runs_by_loop().total() > runs
    copy = pickle.loads(pickle.dumps(mine))
    assert_same(copy[-1], other[-1])
    assert copy.absolute_to_relative_idx == other.absolute_to_relative_idx
    return mine


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delta_timestamps": WINDOWS},
        {"delta_timestamps": WINDOWS, "episodes": [4, 1], "return_uint8": True},
        {"episode_filter": lambda episode: episode["length"] > 40},
        {"delta_timestamps": WINDOWS, "image_transforms": v2.Resize((20, 24))},
    ],
)
def test_items_are_lerobots(v30, options):
    dataset = assert_same_items(v30, [64, 0, 19, 20, 36, 37, 37], **options)
    assert isinstance(dataset, lerobot_dataset.LeRobotDataset)
    assert vars(dataset.reader)["hf_dataset"] is None
    assert dataset.hf_dataset[5]["index"] == dataset[5]["index"]
    assert dataset.__getitems__([]) == [] and len(dataset[2:5]) == 3
    with pytest.raises(IndexError):
        dataset[len(dataset)]


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_lerobots_under_random_augmentation(v30, workers):
    def batches(make):
        torch.manual_seed(0)
        augment = v2.Compose([v2.RandomCrop(64), v2.ColorJitter(brightness=0.5)])
        options = {"delta_timestamps": WINDOWS, "image_transforms": augment, "return_uint8": True}
        dataset = make(v30, episodes=[3], **options)
        options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
        return list(DataLoader(dataset, 8, shuffle=True, **options))

    for pair in zip(batches(ours), batches(theirs), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("return_uint8", [False, True])
def test_collating_copies_frames_only_if_the_items_were_changed(v30, return_uint8):
    def transposed(items):
        return [type(item)(item, **{TOP_NAME: item[TOP_NAME].mT}) for item in items]

    options = {"delta_timestamps": WINDOWS, "return_uint8": return_uint8}
    mine, other = (make(v30, **options).__getitems__([9, 70, 3]) for make in (ours, theirs))
    for change in (list, transposed, lambda items: items[::-1], lambda items: items[:2]):
        batch = default_collate(change(mine))
        assert_same(batch, default_collate(change(other)))
        assert type(batch) is dict and batch[TOP_NAME].is_contiguous()
        assert (batch[TOP_NAME].data_ptr() == mine[0][TOP_NAME].data_ptr()) == (change is list)
    assert type(pickle.loads(pickle.dumps(mine[0]))) is dict


def test_a_script_keeps_its_start_method(v30):
    """It has no `__main__` guard and a lambda, so its workers can only be forked."""
    script = """
import multiprocessing, sys, torch, lazyclip
assert multiprocessing.get_start_method(allow_none=True) is None
dataset = lazyclip.LeRobotDataset("local/v30", sys.argv[1], image_transforms=lambda x: x[0, 0, 0])
assert multiprocessing.get_start_method() == "fork"
print(next(iter(torch.utils.data.DataLoader(dataset, 2, num_workers=1)))["index"].tolist())
multiprocessing.set_start_method("spawn", force=True)
assert lazyclip.LeRobotDataset and multiprocessing.get_start_method() == "spawn"
"""
    assert run_python(script, v30) == "[0, 1]\n"


def test_size_gives_what_resizing_afterwards_does(v30):
    resized = theirs(v30, return_uint8=True, image_transforms=v2.Resize((40, 56)))[70]
    assert_same(ours(v30, return_uint8=True, size=(40, 56))[70], resized)
    item = ours(v30, size={WRIST_NAME: (8, 8)})[70]
    assert item[TOP_NAME].shape == (3, 96, 128) and item[WRIST_NAME].shape == (3, 8, 8)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Every kind of feature, recorded through the drop-in by LeRobot's writer."""

    def feature(dtype, *shape, **info):
        names = ["height", "width", "channels"] if len(shape) == 3 else None
        return {"dtype": dtype, "shape": shape, "names": names} | ({"info": info} if info else {})

    features = {
        "observation.images.depth": feature("video", 64, 64, 1, is_depth_map=True),
        "observation.images.still": feature("image", 48, 64, 3),
        "observation.images.range": feature("image", 48, 64, 1, is_depth_map=True),
        "pose": feature("float64", 2, 2),
        "count": feature("int32", 1),
        "buttons": feature("bool", 2),
        "note": feature("string", 1),
    }
    root = tmp_path_factory.mktemp("varied") / "dataset"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_DATASETS_CACHE", root.with_name("tables"))
        dataset = lazyclip.LeRobotDataset.create("local/dataset", 30, features, root)
        ramp = np.arange(64 * 64, dtype="u2").reshape(64, 64, 1)
        for row in range(10):
            values = [ramp + 500 * row, draw(row), ramp[:48] + row, np.full((2, 2), row / 7)]
            values += [np.array([row], "i4"), np.array([row > 2, False]), f"note {row % 3}"]
            dataset.add_frame(dict(zip(features, values, strict=True)) | {"task": f"{row // 5}"})
            if row % 5 == 4:
                dataset.save_episode(parallel_encoding=False)
        dataset.finalize()
        assert dataset[7]["count"] == 7 and type(dataset.reader).__module__.startswith("lazyclip")
    return root


@pytest.mark.parametrize("unit", ["mm", "m"])
@pytest.mark.parametrize("window", [None, [0], [-1 / 30, 0]])
def test_depth_images_and_other_types_are_lerobots(varied, unit, window):
    names = [f"observation.images.{name}" for name in ("depth", "still", "range")] + ["pose"]
    windows = window and dict.fromkeys(names, window)
    options = {"delta_timestamps": windows, "depth_output_unit": unit, "return_uint8": True}
    assert_same_items(varied, [4, 0, 2], episodes=[1], image_transforms=v2.Grayscale(), **options)


def drawn(dataset):
    """The rows that the trainer's sampler would draw."""
    bounds = (dataset.meta.episodes[f"dataset_{end}_index"] for end in ("from", "to"))
    mapping = dataset.absolute_to_relative_idx
    sampler = EpisodeAwareSampler(*bounds, dataset.episodes, absolute_to_relative_idx=mapping)
    return dataset.__getitems__(list(sampler))


@pytest.mark.parametrize("episodes", [None, [4, 1]])
def test_wrong_ranges_and_orders_of_rows_are_repaired_in_memory(v30, episodes):
    add_feature(v30, "still", "image", lambda row: cell(draw(row)))
    set_column(v30 / EPISODES_30, "dataset_from_index", [500, 3, 0, 0, 9, 1])
    for path in (v30 / EPISODES_30, *data_files(v30)):
        edit_table(path, lambda table: table[::-1])
    before = (v30 / EPISODES_30).read_bytes()

    items = drawn(ours(v30, episodes=episodes, return_uint8=True))
    rows = rows_of(*sorted(episodes or range(6)))
    assert [shown(item[TOP_NAME]) for item in items] == [int(i["index"]) for i in items] == rows
    assert [shown(item["still"] * 255) for item in items] == rows
    assert (v30 / EPISODES_30).read_bytes() == before


def test_an_index_with_gaps_keeps_its_mapping(v30):
    for path in data_files(v30):
        set_column(path, "index", lambda t: t["index"].to_numpy() + t["episode_index"].to_numpy())
    for name in ("dataset_from_index", "dataset_to_index"):
        set_column(v30 / EPISODES_30, name, lambda t, n=name: t[n].to_numpy() + np.arange(6))
    dataset = ours(v30, episodes=[4, 1], return_uint8=True)
    assert dataset.absolute_to_relative_idx == theirs(v30, episodes=[4, 1]).absolute_to_relative_idx
    assert [shown(item[TOP_NAME]) for item in drawn(dataset)] == rows_of(1, 4)
    assert 37 not in dataset.absolute_to_relative_idx


def test_nothing_private_or_pickled_grows_with_the_steps(v30):
    index = np.arange(count := 600_000)
    columns = {"index": index, "episode_index": index // 100_000, "frame_index": index % 100_000}
    columns["task_index"] = index * 0
    for path in data_files(v30):
        path.unlink()
    pq.write_table(pa.table(columns), v30 / "data/chunk-000/file-000.parquet")
    set_column(v30 / EPISODES_30, "length", [100_000] * 6)
    set_column(v30 / EPISODES_30, "data/file_index", [0] * 6)
    edit_info(v30, lambda info: info.update(features={n: info["features"][n] for n in columns}))
    saved = pickle.dumps(ours(v30, episodes=[0, 2, 3, 5]))

    tracemalloc.start()
    try:
        later = [pickle.loads(saved), ours(v30, episodes=[0, 2, 3, 5])]
        rows = [dataset[dataset.absolute_to_relative_idx[500_007]]["index"] for dataset in later]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert rows == [500_007] * 2 and held < 2 * count and len(saved) < 50_000


def test_groots_statistics_see_the_windows_of_the_chosen_episodes(v30):
    """They go around the reader's items, to its table."""
    from lerobot.policies.groot.processor_groot import _iter_action_state_training_samples

    options = {"episodes": [4, 1], "delta_timestamps": {"action": [0, 1 / 30]}}
    mine, other = (
        list(_iter_action_state_training_samples(make(v30, **options))) for make in (ours, theirs)
    )
    assert len(mine) == len(rows_of(1, 4))
    torch.testing.assert_close(mine, other, rtol=0, atol=0)


def test_missing_files_are_left_to_lerobots_download(v30, tmp_path, monkeypatch):
    def download(repo_id, *, local_dir, ignore_patterns, **options):
        if "videos/" not in ignore_patterns:
            shutil.copytree(tmp_path / "videos", local_dir / "videos")

    (v30 / "videos").rename(tmp_path / "videos")
    monkeypatch.setattr(lerobot_dataset, "snapshot_download", download)
    monkeypatch.setattr(
        lerobot_dataset.LeRobotDatasetMetadata, "_resolve_revision", lambda *_, **__: ""
    )

    bare = ours(v30, download_videos=False, episodes=[1])
    assert len(bare) == 20 and bare.hf_dataset[0]["index"] == 37
    with pytest.raises(lazyclip.VideoNotFoundError, match=r"file-000\.mp4"):
        bare[0]
    assert shown(ours(v30, return_uint8=True)[99][TOP_NAME]) == 99


def test_what_items_would_ignore_is_refused(v30):
    with pytest.raises(UsageError, match="size names"):
        ours(v30, size={"action": (8, 8)})
    dataset = ours(v30)
    dataset.hf_dataset.set_transform(lambda rows: rows)
    with pytest.raises(UsageError, match="would ignore this change"):
        dataset[0]

    edit_info(v30, lambda info: info["features"][TOP_NAME]["info"].update(is_depth_map=True))
    with pytest.raises(lazyclip.InvalidVideoError, match="top is depth, but its frames have 3"):
        ours(v30)[0]


class Renamed(dataset_reader.DatasetReader):
    def __init__(self, *args, crop=None, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.setattr(lerobot_dataset, "DatasetReader", Renamed), "'crop'"),
        (lambda patch: patch.delattr(lerobot_dataset, "DatasetReader"), "does not import"),
        (lambda patch: patch.delattr(dataset_reader.DatasetReader, "try_load"), "no try_load"),
    ],
)
def test_a_lerobot_that_has_changed_is_refused_on_import(monkeypatch, change, message):
    assert lazyclip.LeRobotDataset
    monkeypatch.delitem(sys.modules, "lazyclip._lerobot.drop_in.lerobot_private")
    change(monkeypatch)
    with pytest.raises(BackendError, match=f"{message}.*pip install"):
        importlib.import_module("lazyclip._lerobot.drop_in.lerobot_private")


def test_a_lerobot_that_makes_another_reader_is_refused(v30, monkeypatch):
    assert lazyclip.LeRobotDataset
    monkeypatch.setattr(lerobot_dataset, "DatasetReader", Renamed)
    with pytest.raises(BackendError, match="reads through a Renamed"):
        ours(v30)


def test_a_buffers_samples_equal_lerobots_items(v30):
    other = theirs(v30)
    for step in LeRobotReplayBuffer(v30, batch_size=16).sample():
        item = other[step["absolute_index"].item()]
        assert step["action"].equal(item["action"]) and item[TOP_NAME].equal(step[TOP] / 255)


@pytest.mark.parametrize("window", [None, [0], [-1, 0]])
def test_every_kind_of_camera_is_resized_and_says_so(varied, window):
    cameras = [f"observation.images.{name}" for name in ("depth", "still", "range")]
    windows = window and {camera: [step / 30 for step in window] for camera in cameras}
    full = theirs(varied, delta_timestamps=windows)[3]
    dataset = ours(varied, delta_timestamps=windows, size=(16, 32), cache_bytes=10**6)
    item = dataset[3]

    assert list(item) == list(full)
    assert_same(dataset[3], item)
    assert dataset.cache_info().hit_rate == 0.5
    for camera in cameras:
        assert dataset.meta.features[camera]["shape"][:2] == (16, 32)
        is_depth = camera in dataset.meta.depth_keys
        mode = v2.InterpolationMode.NEAREST_EXACT if is_depth else v2.InterpolationMode.BILINEAR
        expected = v2.Resize((16, 32), mode)(full[camera])
        torch.testing.assert_close(
            item[camera], expected, rtol=0, atol=0 if is_depth else 1.5 / 255
        )
