"""Files that move or change, long paths, and an index cache that misbehaves."""

import multiprocessing
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch

import lazyclip
from lazyclip import VideoChangedError, VideoClipRef, VideoNotFoundError
from lazyclip._index import cache
from lazyclip._io import paths
from lazyclip._reference import record as address
from lazyclip._runtime import cache_folder
from lazyclip._runtime.settings import cache_root
from lazyclip._sources import catalog
from tests.numbered import numbers, write_video


@pytest.fixture
def video(episodes, tmp_path):
    (tmp_path / "data").mkdir()
    return shutil.copy(episodes[1], tmp_path / "data" / "clip.mp4")


@pytest.fixture
def scans(monkeypatch):
    names, scan = [], catalog.scan
    monkeypatch.setattr(catalog, "scan", lambda *args: names.append(args[0].name) or scan(*args))
    return names


def forget(*, disk=False):
    """Leave nothing that a new process, or with `disk` a new machine, would not have."""
    lazyclip.clear_video_decoder_cache()
    address.unpack.cache_clear()
    paths._long_paths().clear()
    if disk:
        shutil.rmtree(cache_root(), ignore_errors=True)


def test_a_file_is_scanned_once_and_nothing_is_written_beside_it(video, scans):
    ref = VideoClipRef.from_file(video)
    forget()
    assert numbers(ref[3].decode()) == numbers(VideoClipRef.from_file(video)[3].decode()) == 103
    assert len(scans) == 1
    assert os.listdir(video.parent) == ["clip.mp4"]


def test_a_relative_path_survives_chdir(video, monkeypatch):
    monkeypatch.chdir(video.parent)
    ref = VideoClipRef("clip.mp4", [4])
    monkeypatch.chdir("/")
    assert numbers(ref.decode()) == [104]


def test_a_parent_of_a_link_is_where_the_system_says(video, episodes, tmp_path):
    (video.parent / "inner").mkdir()
    (tmp_path / "link").symlink_to(video.parent / "inner")
    shutil.copy(episodes[2], tmp_path / "clip.mp4")
    assert numbers(VideoClipRef(tmp_path / "link" / ".." / "clip.mp4", 0).decode()) == 100


@pytest.mark.parametrize("disk", [False, True])
def test_moved_data_works_after_relocate(video, tmp_path, scans, disk):
    ref = VideoClipRef.from_file(video)
    video.parent.rename(tmp_path / "moved")
    forget(disk=disk)
    lazyclip.relocate(tmp_path / "dat", tmp_path / "move")  # Not a whole component.
    with pytest.raises(VideoNotFoundError, match=r"clip\.mp4 does not exist.*relocate"):
        ref.decode()

    lazyclip.relocate(video.parent, tmp_path / "moved")

    assert numbers(ref[9].decode()) == 109
    assert ref.source == str(tmp_path / "moved" / "clip.mp4")
    assert len(scans) == 1 + disk


def test_new_data_in_the_old_place_is_not_confused_with_moved_data(video, episodes, tmp_path):
    before = VideoClipRef.from_file(video)
    lazyclip.relocate(video.parent, video.parent.rename(tmp_path / "moved"))
    video.parent.mkdir()
    after = VideoClipRef.from_file(shutil.copy(episodes[2], video))
    forget()
    assert numbers(torch.stack([before[1], after[1]]).decode()) == [101, 201]


@pytest.mark.parametrize("memory", ["kept", "forgotten", "nothing cached"])
@pytest.mark.parametrize("scanned", [False, True])
def test_an_overwritten_file_raises(video, episodes, memory, scanned, backend):
    ref = VideoClipRef.from_file(video, num_frames=None if scanned else 40)
    shutil.copy(episodes[2], video)
    if memory != "kept":
        forget(disk=memory == "nothing cached")

    with pytest.raises(VideoChangedError, match=r"clip\.mp4"):
        ref[5].decode(backend=backend)
    assert numbers(VideoClipRef.from_file(video)[5].decode(backend=backend)) == 205


@pytest.mark.parametrize("disk", [False, True])
def test_a_touched_or_copied_file_does_not_raise(video, episodes, disk):
    ref = VideoClipRef.from_file(video)
    video.unlink()
    shutil.copy(episodes[1], video)
    os.utime(video, (1, 1))
    forget(disk=disk)
    assert numbers(ref[5].decode()) == 105


def flip_a_byte_of(path, frame):
    index = catalog.describe(path)[1].index
    packet = index.packets[frame]
    data = bytearray(path.read_bytes())
    data[index.offsets[packet] + index.sizes[packet] - 3] ^= 1
    path.write_bytes(data)


def test_changed_bytes_raise_for_their_group_only(video, backend):
    ref = VideoClipRef.from_file(video)
    flip_a_byte_of(video, 12)
    for _ in range(2):
        with pytest.raises(VideoChangedError, match=r"clip\.mp4.* frame 15 "):
            ref[15].decode(backend=backend)
        assert numbers(ref[[11, 24]].decode(backend=backend)) == [111, 124]
        forget()


def test_a_change_far_from_both_ends_is_seen_with_nothing_cached(tmp_path):
    path = write_video(tmp_path / "big.avi", range(40), codec="rawvideo")
    ref = VideoClipRef.from_file(path)
    flip_a_byte_of(path, 20)
    forget(disk=True)
    with pytest.raises(VideoChangedError, match=r"big\.avi"):
        ref[20].decode()


def test_a_file_cut_short_after_the_scan_raises(video):
    ref = VideoClipRef.from_file(video)
    os.truncate(video, 1500)
    with pytest.raises(VideoChangedError, match="frame 39"):
        ref[39].decode()


def deep_copy(video, names):
    folder = video.parent.joinpath(*names)
    folder.mkdir(parents=True)
    assert len(str(folder)) > 1000
    return shutil.copy(video, folder)


def test_a_long_repetitive_path_fits_in_the_reference(video):
    ref = VideoClipRef.from_file(deep_copy(video, ["experiment-" * 10] * 10))
    forget(disk=True)
    assert numbers(ref[2].decode()) == 102


def test_any_long_path_resolves_through_the_cache_folder(video):
    rng = random.Random(0)
    path = deep_copy(video, [rng.randbytes(60).hex() for _ in range(9)])
    ref = VideoClipRef.from_file(path)
    forget()
    assert (ref.source, numbers(ref[2].decode())) == (path, 102)

    forget(disk=True)
    with pytest.raises(VideoNotFoundError, match=r"clip\.mp4: the path was too long.*from_file"):
        ref.decode()
    VideoClipRef.from_file(path)
    assert numbers(ref[2].decode()) == 102


def test_a_name_that_is_not_utf8(video):
    path = shutil.copy(os.fsencode(video), os.fsencode(video.parent) + b"/caf\xe9.mp4")
    assert numbers(VideoClipRef.from_file(path)[2].decode()) == 102


def test_a_corrupt_cache_costs_only_a_scan(video, scans):
    ref, rng = VideoClipRef.from_file(video), random.Random(0)
    for trial in range(20):
        for entry in cache_root().glob("*/*"):
            data = bytearray(entry.read_bytes())
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            entry.unlink()
            entry.write_bytes(data[: rng.randrange(len(data))] if trial % 2 else data)
        forget()
        assert numbers(ref[trial].decode()) == 100 + trial
    assert len(scans) == 21


@pytest.mark.parametrize("folder", ["/proc/lazyclip", "/dev/null/cache"])
def test_a_cache_that_cannot_be_written(video, monkeypatch, folder, scans):
    monkeypatch.setenv("LAZYCLIP_CACHE", folder)
    assert numbers(VideoClipRef.from_file(video)[2].decode()) == 102
    assert len(scans) == 1


def test_a_full_cache_leaves_nothing_half_written(video):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        ref = VideoClipRef.from_file(video)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(cache_root().glob("*/*"))
    assert numbers(ref[2].decode()) == 102


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Its index is large enough to be mapped."""
    return write_video(tmp_path_factory.mktemp("long") / "long.mp4", range(1200), size=(32, 32))


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
def test_a_large_index_is_mapped_read_only_and_holds_no_descriptor(long_video):
    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[1] for line in lines if str(cache_root()) in line]

    descriptors = len(os.listdir("/proc/self/fd"))
    index = catalog.describe(long_video)[1].index

    assert mappings() == ["r--s"]
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert all(a.flags.aligned and not a.flags.writeable for a in index.arrays.values())
    forget(disk=True)
    assert index.entry_frames[-1] == 1188
    del index
    assert not mappings()


def test_a_large_index_is_checked_once_and_again_after_any_change(long_video, scans, monkeypatch):
    ref, checks, parse = VideoClipRef.from_file(long_video), [], cache.from_bytes

    def watched(data, checked=False):
        checks.append(not checked)
        return parse(data, checked=checked)

    monkeypatch.setattr(cache, "from_bytes", watched)
    for _ in range(2):
        forget()
        assert numbers(VideoClipRef.from_file(long_video)[700].decode()) == 700
    assert checks == [False, False]

    for kept in (1, 0.5):
        forget()
        entry = max(cache_root().glob("*/*"), key=lambda path: path.stat().st_size)
        data, before = entry.read_bytes(), entry.stat()
        entry.write_bytes((data[:20_000] + data[20_000:][::-1])[: int(kept * len(data))])
        os.utime(entry, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert numbers(ref[[5, 1100]].decode()) == [5, 1100]
    assert len(scans) == 3


def test_an_index_that_cannot_be_mapped_is_read(long_video, monkeypatch, scans):
    monkeypatch.setattr(cache_folder, "map_file", lambda *_: None)
    ref = VideoClipRef.from_file(long_video)
    forget()
    assert numbers(ref[1100].decode()) == 1100
    assert len(scans) == 1


def churn(video):
    torch.set_num_threads(1)
    for trial in range(30):
        forget(disk=trial % 2)
        assert numbers(VideoClipRef.from_file(video)[trial].decode()) == 100 + trial


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_write_and_delete_the_cache_at_once(video):
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=churn, args=(video,)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
