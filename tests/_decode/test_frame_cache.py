"""The frame cache gives the right frame or a fresh decode, whatever happens to it."""

import fcntl
import json
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lazyclip import LazyClipWarning, VideoChangedError
from lazyclip._decode import driver, frame_cache, frame_file
from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._sources import catalog
from tests._io.range_server import RangeServer
from tests.numbered import numbers, write_video

FRAME = 3 * 48 * 64
ALL = np.arange(120)
FORK = multiprocessing.get_context("fork")


def request(paths, rows):
    rows = np.asarray(rows)
    return Request([catalog.describe(path)[0] for path in paths], rows // 40, rows % 40)


def decoded(reader, paths, rows=ALL):
    """Checks the frames, and returns how many of them had to be decoded."""
    before = reader.cache_info().misses
    (frames,) = reader.read([request(paths, rows)])
    assert numbers(frames) == [row // 40 * 100 + row % 40 for row in rows]
    return reader.cache_info().misses - before


def in_a_child(work, *arguments):
    child = FORK.Process(target=work, args=arguments)
    child.start()
    return child


def ended(child):
    child.join(30)
    return child.exitcode


@pytest.fixture(params=["memory", "disk"])
def place(request, tmp_path):
    return {"cache_dir": tmp_path / "frames"} if request.param == "disk" else {}


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(frame_file, "_SEGMENT_BYTES", 10 * FRAME + 2000)


@pytest.fixture
def own(tmp_path):
    return frame_cache.own_folder(str(tmp_path))


@pytest.mark.parametrize("size", [None, (30, 41)])
def test_hits_are_the_same_bytes_and_decode_nothing(episodes, place, size, monkeypatch):
    requests = [
        request(episodes, [5, 90, 5]),
        request(episodes, [90, 41])._replace(dtype=torch.half),
    ]
    expected = Reader(size=size).read(requests)
    reader = Reader(size=size, cache_bytes=10**6, **place)
    for frames in reader.read(requests):
        frames.zero_()
    monkeypatch.setattr(driver, "decode", None)

    assert all(map(torch.equal, reader.read(requests), expected))
    assert reader.cache_info() == (5, 5, pytest.approx(3 * expected[0][0].nbytes, abs=999), 10**6)


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("order", ["uniform", "shuffled", "in turn"])
def test_a_full_cache_hits_as_often_as_its_share(episodes, place, small_segments, share, order):
    capacity = int(share * 120 * FRAME) + 4000
    reader, rng = Reader(cache_bytes=capacity, **place), np.random.default_rng(0)
    draws = {"uniform": lambda: rng.choice(ALL, 120), "shuffled": lambda: rng.permutation(ALL)}
    misses = []
    for _ in range(8):
        batches = draws.get(order, ALL.copy)().reshape(4, -1)
        misses.append(sum(decoded(reader, episodes, rows) for rows in batches))
    assert 1 - np.mean(misses[1:]) / 120 >= 0.9 * share
    if place:
        assert sum(file.stat().st_size for file in place["cache_dir"].glob("*/*")) <= capacity


class Rows:
    def __init__(self, reader, paths):
        self.reader, self.paths = reader, paths

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return decoded(self.reader, self.paths, ALL[index::12])


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_fill_one_cache_which_outlasts_them(episodes, start):
    reader = Reader(cache_bytes=10**7)
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": start}
    list(DataLoader(Rows(reader, episodes), **options))
    assert reader.cache_info() == (0, 120, 120 * FRAME, 10**7)
    assert decoded(reader, episodes) == 0
    assert decoded(pickle.loads(pickle.dumps(reader)), episodes) == 120


def test_its_memory_goes_with_it(episodes):
    Reader().read([request(episodes, ALL)])
    before = os.listdir("/dev/fd")
    decoded(Reader(cache_bytes=10**7), episodes)
    assert len(os.listdir("/dev/fd")) <= len(before)


def test_a_folder_serves_later_runs_and_copies_of_the_videos(episodes, tmp_path, own):
    assert decoded(Reader(cache_dir=tmp_path), episodes) == 120
    copies = [shutil.copy(path, tmp_path) for path in episodes]
    assert decoded(Reader(cache_dir=tmp_path), copies) == 0
    assert decoded(Reader(cache_dir=tmp_path, size=(24, 32)), copies) == 120
    assert {path.stat().st_mode & 0o077 for path in (own, *own.iterdir())} == {0}


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_changed_video_never_gets_an_old_frame(tmp_path, place, keeps_time):
    path = write_video(tmp_path / "a.mp4", range(40))
    reader, old = Reader(cache_bytes=10**7, **place), request([path], [7])
    reader.read([old])
    modified = path.stat().st_mtime_ns
    write_video(path, range(500, 540))
    if keeps_time:
        os.utime(path, ns=(modified, modified))

    for each in reader, Reader(cache_bytes=10**7, **place):
        assert numbers(each.read([request([path], [7])])[0]) == [507]
        with pytest.raises(VideoChangedError):
            each.read([old])


def test_a_folder_spares_a_server_its_requests(episodes, tmp_path):
    with RangeServer(episodes[0].parent) as server:
        urls = [f"{server.root}/{path.name}" for path in episodes]
        wanted = request(urls, ALL)
        Reader(cache_dir=tmp_path).read([wanted])
        catalog.clear_video_decoder_cache()
        server.take()
        assert numbers(Reader(cache_dir=tmp_path).read([wanted])[0][::40]) == [0, 100, 200]
        assert server.take()[0] == 0


def test_another_bound_keeps_what_fits(episodes, tmp_path, own, small_segments):
    decoded(Reader(cache_dir=tmp_path, cache_bytes=60 * FRAME), episodes)
    assert decoded(Reader(cache_dir=tmp_path, cache_bytes=200 * FRAME), episodes) < 65
    assert 85 < decoded(Reader(cache_dir=tmp_path, cache_bytes=35 * FRAME), episodes) < 100
    assert sum(file.stat().st_size for file in own.iterdir()) <= 35 * FRAME


def test_frames_that_nobody_reads_make_way(episodes, tmp_path, small_segments):
    options = {"cache_dir": tmp_path, "cache_bytes": 45 * FRAME}
    decoded(Reader(**options), episodes, ALL[:60])
    later_run = Reader(**options)
    assert [decoded(later_run, episodes, ALL[80:]) for _ in range(2)] == [40, 0]

    drifting = Reader(cache_bytes=5 * FRAME + 1000)
    decoded(drifting, episodes, ALL[:5])
    assert [decoded(drifting, episodes, ALL[60:65]) for _ in range(40)][-1] == 0


@pytest.mark.parametrize("seed", range(12))
def test_after_a_power_failure_frames_are_right_and_come_back(
    episodes, tmp_path, own, small_segments, seed
):
    """Any of the blocks may not have reached the disk, and nor may a file's length."""
    options, rng = {"cache_dir": tmp_path, "cache_bytes": 10**7}, np.random.default_rng(seed)
    running = Reader(**options)
    decoded(running, episodes)
    file = own / ("table", "frames", "frames")[seed % 3]
    data = np.fromfile(file, np.uint8)
    for start in rng.integers(0, len(data), 8):
        block = data[start : start + (16 if file.name == "table" else 4096)]
        block[:] = rng.integers(0, 256, len(block)) if seed % 2 else 0
    data[: len(data) // 2 if seed > 8 else None].tofile(file)

    for reader in Reader(**options), running:
        assert [decoded(reader, episodes) for _ in range(2)][-1] == 0


@pytest.mark.parametrize("writes", range(3))
def test_a_writer_that_is_killed_midway_leaves_no_lock_or_wrong_frame(episodes, tmp_path, writes):
    def killed():
        write, done = os.pwritev, []

        def fatal(descriptor, buffers, offset):
            if len(done) == writes:
                os.pwrite(descriptor, b"".join(buffers)[:-20], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            done.append(offset)
            return write(descriptor, buffers, offset)

        os.pwritev = fatal
        decoded(Reader(cache_dir=tmp_path), episodes)

    assert ended(in_a_child(killed)) == -signal.SIGKILL
    reader = Reader(cache_dir=tmp_path)
    assert [decoded(reader, episodes) for _ in range(2)] == [120, 0]


def test_a_writer_that_is_stopped_holds_up_no_one(episodes, tmp_path, own, monkeypatch):
    def stopped():
        table = os.open(own / "table", os.O_RDWR)
        fcntl.lockf(table, fcntl.LOCK_EX)
        holding.set()
        time.sleep(60)

    monkeypatch.setattr(frame_file, "_LOCK_WAIT_SECONDS", 0.05)
    reader, holding = Reader(cache_dir=tmp_path), FORK.Event()
    decoded(reader, episodes, [0])
    child = in_a_child(stopped)
    try:
        assert holding.wait(20)
        assert [decoded(reader, episodes) for _ in range(2)] == [119, 119]
    finally:
        child.kill()
    ended(child)
    assert [decoded(reader, episodes) for _ in range(2)] == [119, 0]


def test_a_full_disk_costs_only_hits(episodes, place, small_segments):
    def fill():
        request(episodes, [0])
        reader = Reader(cache_bytes=10**7, **place)
        resource.setrlimit(resource.RLIMIT_FSIZE, (35 * FRAME, 35 * FRAME))
        with pytest.warns(LazyClipWarning, match="can't be used in full"):
            assert [decoded(reader, episodes) for _ in range(2)] == [120, 90]

    assert ended(in_a_child(fill)) == 0


def test_a_folder_that_is_deleted_is_made_again(episodes, tmp_path):
    reader = Reader(cache_dir=tmp_path / "frames")
    decoded(reader, episodes, ALL[:60])
    shutil.rmtree(tmp_path / "frames")
    assert [decoded(reader, episodes) for _ in range(3)] == [60, 60, 0]
    assert decoded(Reader(cache_dir=tmp_path / "frames"), episodes) == 0


def test_a_folder_that_cannot_be_used_gives_a_warning(episodes, tmp_path, own):
    own.symlink_to(tmp_path)
    with pytest.warns(LazyClipWarning, match="not a folder of your own"):
        assert decoded(Reader(cache_dir=tmp_path), episodes) == 120


@pytest.mark.parametrize("locks", [True, False])
def test_jobs_that_evict_each_other_get_their_own_frames(episodes, tmp_path, small_segments, locks):
    def job(seed):
        if not locks:
            fcntl.lockf = lambda *_: None
        rng = np.random.default_rng(seed)
        for _ in range(15):  # Each new reader takes what went before for stale.
            reader = Reader(cache_dir=tmp_path, cache_bytes=(30 + 10 * seed) * FRAME)
            for _ in range(2):
                decoded(reader, episodes, rng.choice(ALL, 12))

    request(episodes, [0])
    assert [ended(child) for child in [in_a_child(job, seed) for seed in range(3)]] == [0, 0, 0]


def test_inspect_lists_what_a_folder_holds(episodes, tmp_path, command):
    decoded(Reader(cache_dir=tmp_path, size=(24, 32)), episodes, ALL[:50])
    assert "50 decoded frames" in command("inspect", tmp_path)
    (facts,) = json.loads(command("inspect", tmp_path, "--json"))
    assert [list(entry.values()) for entry in facts["decoded"]] == [
        [str(episodes[0]), "24x32", 40, 40 * FRAME // 4],
        [str(episodes[1]), "24x32", 10, 10 * FRAME // 4],
    ]
    assert "of indexes" in command("inspect", os.environ["LAZYCLIP_CACHE"])
