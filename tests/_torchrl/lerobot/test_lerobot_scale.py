"""What keeps a large dataset cheap: shared columns, small pickles, and videos left unscanned."""

import errno
import multiprocessing
import os
import pickle
import pickletools
import shutil
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lazyclip
from lazyclip import LeRobotReplayBuffer, UsageError, VideoChangedError
from lazyclip._lerobot import parts
from lazyclip._sources import catalog
from tests._torchrl.lerobot.lerobot_samples import (
    DATA,
    EPISODES_30,
    WRIST,
    WRIST_NAME,
    add_feature,
    data_files,
    edit_info,
    rows_of,
    set_column,
    shown,
)
from tests.numbered import X264, draw, write_video

WRIST_30 = f"videos/{WRIST_NAME}/chunk-000/file-000.mp4"  # Episodes 0 to 4.


@pytest.fixture
def built(monkeypatch, tmp_path):
    """Cuts v30 into four parts. Returns a function that lists those built, by any process."""
    log, build = tmp_path / "built", parts.PartReader.build
    log.touch()

    def logged(self, positions):
        with open(log, "a") as file:
            print(*positions, file=file)
        return build(self, positions)

    monkeypatch.setattr(parts, "PART_STEPS", 50)
    monkeypatch.setattr(parts.PartReader, "build", logged)
    return lambda: sorted(log.read_text().splitlines())


def assert_whole(root, *episodes):
    batch = LeRobotReplayBuffer(root, batch_size=1, episodes=episodes or None, size=(16, 16))[:]
    rows = rows_of(*episodes or range(6))
    assert shown(batch[WRIST]) == batch["observation", "state"][:, 0].tolist() == rows


def test_ranks_that_open_together_read_each_part_once(built, monkeypatch):
    monkeypatch.setattr(parts, "_FEW_STEPS", 0)
    fork = multiprocessing.get_context("fork")
    shares = [(0, 2, 4), (5, 3, 1), ()]
    ranks = [fork.Process(target=assert_whole, args=(DATA / "v30", *own)) for own in shares]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert_whole(DATA / "v30")
    assert built() == ["0 1", "2", "3 4", "5"]


def test_a_changed_dataset_is_read_again_and_refused_by_a_pickle(v30, built):
    saved = pickle.dumps(LeRobotReplayBuffer(v30, batch_size=1))
    set_column(data_files(v30)[1], "next.reward", lambda table: np.full(len(table), -1, "f4"))

    assert LeRobotReplayBuffer(v30, batch_size=1)[239]["next", "reward"] == -1
    assert built() == ["0 1", "2", "3 4", "3 4", "5", "5"]
    with pytest.raises(VideoChangedError, match="v30 has changed since it was opened"):
        pickle.loads(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write_video(root / WRIST_30, range(100)),
        lambda root: set_column(root / EPISODES_30, f"videos/{WRIST_NAME}/file_index", [0] * 6),
        lambda root: set_column(root / EPISODES_30, "length", [37, 21, 57, 29, 45, 51]),
    ],
)
def test_the_cache_hides_no_new_fault(v30, change):
    assert_whole(v30)
    change(v30)
    with pytest.raises(lazyclip.InvalidVideoError):
        LeRobotReplayBuffer(v30, batch_size=1)


@pytest.mark.parametrize("trouble", ["unwritable", "full", "corrupt"])
def test_a_bad_cache_folder_costs_only_time(monkeypatch, tmp_path, trouble):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "unwritable":  # Permissions would not stop root.
        (tmp_path / "file").touch()
        monkeypatch.setenv("LAZYCLIP_CACHE", str(tmp_path / "file/cache"))
    elif trouble == "full":
        monkeypatch.setattr(Path, "write_bytes", full)
    else:
        assert_whole(DATA / "v30")
        (part,) = Path(os.environ["LAZYCLIP_CACHE"]).glob("datasets-*/" + "?" * 32)
        part.write_bytes(part.read_bytes()[:-4000] + bytes(4000))
    assert_whole(DATA / "v30")
    assert (
        pickle.loads(pickle.dumps(LeRobotReplayBuffer(DATA / "v30", batch_size=3))).sample().shape
    )


def test_nothing_private_or_pickled_grows_with_the_steps(v30):
    index = np.arange(count := 600_000)
    shutil.rmtree(v30 / "data")
    (v30 / "data/chunk-000").mkdir(parents=True)
    columns = {"index": index, "episode_index": index // 100_000, "frame_index": index % 100_000}
    pq.write_table(pa.table(columns), v30 / "data/chunk-000/file-000.parquet")
    set_column(v30 / EPISODES_30, "length", [100_000] * 6)
    edit_info(v30, lambda info: info.update(features={n: {"dtype": "int64"} for n in columns}))
    buffer = LeRobotReplayBuffer(v30, batch_size=8, slice_len=4, step_mask=index % 1000 > 9)
    saved = pickle.dumps(buffer)

    tracemalloc.start()
    try:
        copy = pickle.loads(saved)
        batch = copy.sample()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert (batch["absolute_index"] == batch["episode"] * 100_000 + batch["frame"]).all()
    assert len(copy) == count * 0.99 and held < count
    assert len(saved) < 20_000 and len(pickle.dumps(buffer.state_dict())) < 20_000


@pytest.mark.parametrize("seed", range(4))
def test_a_pickle_offers_the_same_steps(seed):
    mask = np.random.default_rng(seed).random(240) < [0.1, 0.5, 0.9, 1][seed]
    options = {"episodes": [4, 1, 2], "cameras": [], "step_mask": mask}
    copy = pickle.loads(pickle.dumps(LeRobotReplayBuffer(DATA / "v30", batch_size=1, **options)))
    assert copy[:]["absolute_index"].tolist() == [row for row in rows_of(4, 1, 2) if mask[row]]


def test_other_choices_make_no_other_copies():
    def parts_held():
        return list(Path(os.environ["LAZYCLIP_CACHE"]).glob("datasets-*/" + "?" * 32))

    choices = [
        {"episodes": [1, 4], "cameras": [WRIST_NAME], "columns": ["action"]},
        {"episodes": [4, 0], "cameras": [], "columns": ["next.reward"]},
        {"episodes": [5]},
    ]
    pickles = [pickle.dumps(LeRobotReplayBuffer(DATA / "v30", batch_size=1, **c)) for c in choices]
    (part,) = parts_held()
    written = part.stat().st_ino, part.stat().st_mtime_ns
    for saved, choice in zip(pickles, choices, strict=True):
        assert pickle.loads(saved)[:]["absolute_index"].tolist() == rows_of(*choice["episodes"])
    assert_whole(DATA / "v30", 0, 1)
    assert parts_held() == [part] and (part.stat().st_ino, part.stat().st_mtime_ns) == written


def test_text_columns_are_shared_too(v30, built):
    add_feature(v30, "note", "string", lambda row: f"row {row % 100}")
    for _ in range(2):
        buffer = LeRobotReplayBuffer(v30, batch_size=1, cameras=[], columns=["note"])
        assert buffer[[239, 0]]["note"] == ["row 39", "row 0"]
    assert len(built()) == 4


# Stored formats


def stored_options():
    lazyclip.relocate("/tmp/format_1/v30", DATA / "v30")
    return {"batch_size": 4, "cameras": [WRIST_NAME], "generator": torch.Generator()}


@pytest.mark.parametrize("version", ["format_1", "format_2"])
@pytest.mark.parametrize("saved", ["checkpoint", "state.pickle"])
def test_stored_checkpoints_resume_and_refuse_other_steps(version, saved):
    def resume(episode):
        buffer = LeRobotReplayBuffer(DATA / "v30", episodes=[episode], **stored_options())
        if saved == "checkpoint":
            buffer.loads(DATA / version / saved)
        else:
            buffer.load_state_dict(pickle.loads((DATA / version / saved).read_bytes()))
        return buffer

    expected = 37 + torch.randint(20, (4,), generator=torch.Generator().manual_seed(7))
    assert shown(resume(1).sample()[WRIST]) == expected.tolist()
    with pytest.raises(UsageError, match="over 20 other steps"):
        resume(3)


def lazyclip_names(pickled):
    texts = (text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str))
    return {text for text in texts if text.startswith("lazyclip")}


@pytest.mark.parametrize("sampling", [{}, {"weights": [1, 2]}, {"slice_len": 2}])
def test_a_pickle_names_no_internal_class_and_samples_on(sampling):
    roots = [{"root": DATA / "v30", "cameras": [WRIST_NAME]}, DATA / "v21"]
    options = {"size": (32, 48), "batch_device": "cpu", "transitions": True, "seed": 3}
    shift = lazyclip.AugmentClipTransform(in_keys=[WRIST], shift=2, seed=0)
    buffer = LeRobotReplayBuffer(roots, batch_size=4, transform=shift, **options, **sampling)
    buffer.sample()
    pickled = pickle.dumps(buffer)

    assert lazyclip_names(pickled) == {"lazyclip", "lazyclip.ref"}
    copy = pickle.loads(pickled)
    for _ in range(2):
        assert (copy.sample() == buffer.sample()).all()
    assert list(copy.state_dict()["_transforms"]) == list(buffer.state_dict()["_transforms"])


@pytest.mark.parametrize("version", ["format_2", "format_3"])
@pytest.mark.parametrize("again", [False, True])
def test_a_stored_pickle_still_samples(version, again):
    stored_options()
    buffer = pickle.loads((DATA / version / "buffer.pickle").read_bytes())
    if again:
        assert lazyclip_names(pickle.dumps(buffer)) == {"lazyclip", "lazyclip.ref"}
        buffer = pickle.loads(pickle.dumps(buffer))
    batch = buffer[[0, len(buffer) - 1]]
    assert shown(batch[WRIST][0, ..., 2:14, :]) == [38, 39] and not batch[WRIST][1].any()
    assert batch["absolute_index"].tolist() == [39, 143]
    assert buffer.sample()["frame"].diff().tolist() == [1]


# Videos that were never scanned


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A video for WRIST_30 whose noise makes it large beside its header and its fingerprint."""
    path, rng = tmp_path_factory.mktemp("noisy") / "video.mp4", np.random.default_rng(0)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options=X264 | {"g": "4", "qp": "1"})
        stream.height, stream.width = 96, 128
        for number in range(189):
            pixels = draw(number, 96, 128) ^ rng.integers(0, 32, (96, 128, 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def unscanned(v30, noisy):
    shutil.copy(noisy, v30 / WRIST_30)
    return LeRobotReplayBuffer(v30, batch_size=1, cameras=[WRIST_NAME], episodes=range(5))


@pytest.fixture
def scans(monkeypatch):
    found, scan = [], catalog.scan
    monkeypatch.setattr(catalog, "scan", lambda *args: found.append(args[0].name) or scan(*args))
    return found


def test_a_video_is_scanned_only_once_reads_have_cost_as_much(unscanned, v30, scans, backend):
    unscanned = LeRobotReplayBuffer(
        v30, batch_size=1, cameras=[WRIST_NAME], episodes=range(5), backend=backend
    )
    assert shown(unscanned[[150, 3]][WRIST]) == [150, 3]
    assert not scans
    for _ in range(3):
        assert shown(unscanned[:][WRIST]) == list(range(189))
    assert len(scans) == 1


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="only Linux counts bytes read")
def test_a_first_batch_reads_little_of_its_file(unscanned, noisy):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    assert_whole(DATA / "v30", 1)  # Whatever is imported on first use.
    before = bytes_read()
    assert shown(unscanned[100][WRIST]) == 100
    assert bytes_read() - before < noisy.stat().st_size / 10


@pytest.mark.parametrize("read_before", [False, True])
def test_an_unscanned_video_that_is_replaced_is_refused(unscanned, v30, read_before):
    if read_before:
        unscanned[0]
    write_video(v30 / WRIST_30, range(1, 190), size=(96, 128))
    with pytest.raises(VideoChangedError, match=r"file-000\.mp4"):
        unscanned[5]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_scan_loses_no_cached_frames(unscanned, v30, scans, tmp_path, on_disk):
    cache = {"cache_bytes": 10**8, "cache_dir": tmp_path if on_disk else None}
    buffer = LeRobotReplayBuffer(v30, batch_size=1, cameras=[WRIST_NAME], episodes=[0], **cache)
    buffer[:]
    assert len(scans) == on_disk
    lazyclip.VideoClipRef.from_file(v30 / WRIST_30)
    lazyclip.clear_video_decoder_cache()
    assert shown(buffer[:][WRIST]) == rows_of(0) and buffer.cache_info()[:2] == (37, 37)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("cache_bytes", [0, 10**8])
@pytest.mark.parametrize("read_before", [False, True])
def test_a_change_in_the_middle_is_refused_until_the_dataset_is_opened_again(
    unscanned, v30, read_before, cache_bytes
):
    options = {"batch_size": 1, "cameras": [WRIST_NAME], "cache_bytes": cache_bytes}
    buffer = LeRobotReplayBuffer(v30, **options)
    if read_before:
        buffer[5]
    flip_a_bit(v30 / WRIST_30)
    with pytest.raises(VideoChangedError, match=r"file-000\.mp4 was written to"):
        buffer[5]
    assert shown(LeRobotReplayBuffer(v30, **options)[5][WRIST]) == 5


def test_what_changes_no_bytes_is_not_refused(unscanned, v30):
    (v30 / WRIST_30).chmod(0o600)
    assert shown(unscanned[5][WRIST]) == 5
    lazyclip.VideoClipRef.from_file(v30 / WRIST_30)  # From now on it has checksums.
    buffer = LeRobotReplayBuffer(v30, batch_size=1, cameras=[WRIST_NAME])
    os.utime(v30 / WRIST_30, (0, 0))
    assert shown(buffer[6][WRIST]) == 6


def test_damage_in_an_unscanned_video_spoils_only_its_frames(unscanned, v30, noisy):
    with av.open(noisy) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][25]
    with open(v30 / WRIST_30, "r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    unscanned = LeRobotReplayBuffer(v30, batch_size=1, cameras=[WRIST_NAME])
    with pytest.raises(lazyclip.DamagedVideoError, match="frame 100"):
        unscanned[100]
    assert shown(unscanned[[50, 120]][WRIST]) == [50, 120]
