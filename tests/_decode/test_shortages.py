"""A shortage of memory or descriptors is never taken for a fact about a file."""

import errno
import os
import sys
from contextlib import contextmanager

import av
import pytest

from lazyclip import LazyClipWarning, VideoAccessError, VideoClipRef
from lazyclip._index import packets
from lazyclip._io import paths
from lazyclip._runtime.settings import cache_root
from lazyclip._sources import catalog
from tests.numbered import numbers, run_python, write_video

resource = pytest.importorskip("resource")

UNDER_LIMITS = """
import os, resource, shutil, sys
from lazyclip import VideoClipRef
from lazyclip._runtime.settings import cache_root

for path in sys.argv[1:]:
    for spare in (1, 5, 6, 8, 11, 14, 17, 20, 256):
        if not (child := os.fork()):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), -1))
            try:
                ref = VideoClipRef.from_file(path)
                resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
                outcome = len(ref.decode(num_threads=1))
            except Exception as error:
                clean = path in str(error) and not cache_root().exists()
                outcome = type(error).__name__ if clean else repr(error)
            print(outcome, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        shutil.rmtree(cache_root(), ignore_errors=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced limit on address space")
@pytest.mark.slow
def test_short_of_memory_a_file_is_indexed_right_or_not_at_all(tmp_path):
    options = {"preset": "ultrafast", "g": "3", "bf": "2"}
    names = ("a.mp4", "b.avi")
    files = [write_video(tmp_path / n, range(6), options=options, size=(480, 640)) for n in names]
    printed = run_python(UNDER_LIMITS, *files, LAZYCLIP_CACHE=tmp_path / "cache")
    assert set(printed.splitlines()) == {"MemoryError", "6"}


@contextmanager
def descriptors_left(spare):
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 16, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(held.pop())
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_short_of_descriptors_a_long_path_is_not_called_lost():
    digest = paths.shorten(b"/a/long/path.mp4")
    paths._long_paths().clear()
    with pytest.raises(OSError, match="Too many open files"), descriptors_left(0):
        paths.lengthen(digest, b"path.mp4")
    assert paths.lengthen(digest, b"path.mp4") == b"/a/long/path.mp4"


@pytest.mark.parametrize("spare", range(3))
def test_short_of_descriptors(tmp_path, spare):
    path = write_video(tmp_path / "v.ts", range(6))
    with (
        pytest.raises(VideoAccessError, match=r"v\.ts .*descriptors.*ulimit") as caught,
        descriptors_left(spare),
    ):
        VideoClipRef.from_file(path)

    assert caught.value.errno == errno.EMFILE
    assert not list(cache_root().glob("*/*"))
    assert numbers(VideoClipRef.from_file(path).decode()) == list(range(6))


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (av.error.BlockingIOError(errno.EAGAIN, "no thread"), VideoAccessError),
        (av.error.MemoryError(errno.ENOMEM, "no memory"), MemoryError),
    ],
)
def test_a_demuxer_that_runs_short_has_not_found_the_end(tmp_path, monkeypatch, failure, raised):
    def halfway_once(*args, demux=packets.demux):
        monkeypatch.setattr(packets, "demux", demux)
        yield from list(demux(*args))[:15]
        raise failure

    path = write_video(tmp_path / "v.mkv", range(30))
    monkeypatch.setattr(packets, "demux", halfway_once)
    with pytest.raises(raised, match=r"v\.mkv .*out of"):
        VideoClipRef.from_file(path)
    assert not list(cache_root().glob("*/*"))


def test_a_damaged_size_is_no_shortage(tmp_path):
    path = write_video(tmp_path / "v.ivf", range(12), codec="libvpx")
    at, data = catalog.describe(path)[1].index.offsets[8] - 12, path.read_bytes()
    path.write_bytes(data[:at] + b"\xff" * 4 + data[at + 4 :])
    with pytest.warns(LazyClipWarning, match="truncated"):
        assert numbers(VideoClipRef.from_file(path).decode()) == list(range(8))
