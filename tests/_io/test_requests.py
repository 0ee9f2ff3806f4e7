"""What opening and sampling cost in requests and bytes, and how those requests overlap."""

import shutil
import threading

import av
import pytest
import torch
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import lazyclip
from lazyclip import DecodeVideoTransform, VideoClipRef
from lazyclip._decode import native, schedule
from lazyclip._index import download
from lazyclip._sources import catalog
from tests._io.range_server import RangeServer
from tests.numbered import AWKWARD, numbers, write_video

GROUP = 12


def write_large(path, clip, frames, packet_bytes, **options):
    """Repeat `clip`, with H.264 filler in each packet: as large as camera video, but quick."""
    with av.open(str(clip)) as source, av.open(str(path), "w", options=options) as container:
        template = source.streams.video[0]
        stream = container.add_stream_from_template(template)
        packets = [packet for packet in source.demux(template) if packet.size]
        for position in range(frames):
            lap, old = position // len(packets), packets[position % len(packets)]
            filler = b"\x0c" + b"\xff" * (packet_bytes - old.size - 6) + b"\x80"
            new = av.Packet(bytes(old) + len(filler).to_bytes(4) + filler)
            shift = lap * len(packets) * old.duration
            new.pts, new.dts, new.duration = old.pts + shift, old.dts + shift, old.duration
            new.is_keyframe, new.time_base, new.stream = old.is_keyframe, old.time_base, stream
            container.mux(new)
    return path


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", range(120))


@pytest.fixture
def long(server, clip):
    """Frame i shows i % 120, and takes 4,000 bytes."""
    write_large(server.folder / "long.mp4", clip, 1200, 4000)
    ref = VideoClipRef.from_file(server.url("long.mp4"))
    server.take()
    return ref


def meet(server, count):
    """Have no request answered until `count` of them are waiting."""
    barrier = threading.Barrier(count, timeout=20)
    server.before = lambda handler: barrier.wait() and None
    return barrier


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}], ids=["end", "front"])
@pytest.mark.parametrize(("frames", "megabytes", "share"), [(600, 5, 0.1), (18_000, 200, 0.02)])
def test_opening_reads_only_the_tables(tmp_path, clip, frames, megabytes, share, options):
    path = write_large(tmp_path / "a.mp4", clip, frames, megabytes * 10**6 // frames, **options)
    with RangeServer(tmp_path) as server:
        ref = VideoClipRef.from_file(server.url("a.mp4"))
        assert numbers(ref[-3:].decode()) == [117, 118, 119]
        requests, nbytes = server.take()

    assert len(ref) == frames
    assert requests <= 6 and nbytes < share * path.stat().st_size
    path.unlink()


def test_a_slice_is_one_request_for_its_own_groups(server, long):
    for start in (0, 7, 115, 600, 1192):
        assert numbers(long[start : start + 8].decode()) == [(start + i) % 120 for i in range(8)]
        requests, nbytes = server.take()
        # From the keyframe before it, to the frame that its last B-frame refers to.
        assert requests == 1 and nbytes <= 4000 * (start % GROUP + 8 + 3)


def test_near_slices_share_a_request_and_far_ones_do_not(server, long):
    assert numbers(long[[240, 253, 266]].decode()) == [0, 13, 26]
    assert server.take()[0] == 1
    assert numbers(long[[0, 601, 1082]].decode()) == [0, 1, 2]
    assert server.take()[0] == 3


def test_a_buffer_makes_at_most_one_request_per_slice(server, steps):
    steps["frame"] = VideoClipRef.from_files([server.url(f"{k}.mp4") for k in range(3)])
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(120),
        sampler=SliceSampler(slice_len=8, traj_key="episode"),
        transform=DecodeVideoTransform(in_keys=["frame"]),
        batch_size=16,
    )
    buffer.extend(steps)
    for _ in range(5):
        server.take()
        batch = buffer.sample()
        assert numbers(batch["frame"]) == batch["number"].tolist()
        assert server.take()[0] == len(batch["episode"].unique())


def test_a_cached_index_costs_no_request(server, long):
    lazyclip.clear_video_decoder_cache()
    assert numbers(long[500:504].decode()) == [20, 21, 22, 23]
    assert server.take()[0] == 1


def test_requests_are_concurrent_on_one_thread(server, long):
    barrier = meet(server, 20)
    assert numbers(long[::60].decode(num_threads=1)) == [0, 60] * 10
    assert not barrier.broken


def test_files_are_opened_concurrently(server):
    names = [shutil.copy(server.folder / "0.mp4", server.folder / f"c{k}.mp4") for k in range(20)]
    barrier = meet(server, 20)
    assert len(VideoClipRef.from_files([server.url(path.name) for path in names])) == 800
    assert not barrier.broken


def test_concurrency_is_bounded(server, long, monkeypatch):
    monkeypatch.setenv("LAZYCLIP_REMOTE_CONCURRENCY", "2")
    barrier, connections = threading.Barrier(2, timeout=20), set()

    def in_pairs(handler):
        connections.add(handler.client_address)
        barrier.wait()

    server.before = in_pairs
    assert numbers(long[::60].decode()) == [0, 60] * 10
    assert len(connections) == 2 and not barrier.broken


def test_decoding_starts_before_the_last_response(server, long, monkeypatch):
    long[0].decode()
    decoding, waits, decode = threading.Event(), [], native.NativeDecoder.decode
    monkeypatch.setattr(native.NativeDecoder, "decode", lambda *a: decoding.set() or decode(*a))
    first = iter([True])
    server.before = lambda _: waits.append(decoding.wait(20)) if next(first, False) else None

    assert numbers(long[[0, 601]].decode()) == [0, 1]
    assert waits == [True]


def test_a_batch_larger_than_the_read_ahead_is_fetched_in_turns(server, long, monkeypatch):
    monkeypatch.setattr(schedule, "AHEAD_BYTES", 1)
    assert numbers(long[5::120].decode()) == [5] * 10
    assert server.take()[0] == 10


def test_another_container_is_scanned_once_with_progress(server, monkeypatch):
    shown, progress = [], download.progress
    monkeypatch.setattr(download, "progress", lambda *bar: shown.append(bar) or progress(*bar))
    size = shutil.copy(AWKWARD / "ntsc.mkv", server.folder / "a.mkv").stat().st_size
    for _ in range(2):
        lazyclip.clear_video_decoder_cache()
        ref = VideoClipRef.from_file(server.url("a.mkv"))

    assert shown == [("Scanning a.mkv", size, "B")]
    assert torch.equal(ref.decode(), VideoClipRef.from_file(AWKWARD / "ntsc.mkv").decode())


class TestRangeCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("LAZYCLIP_RANGE_CACHE", str(tmp_path / "ranges"))
        monkeypatch.setenv("LAZYCLIP_RANGE_CACHE_BYTES", "1e6")
        return tmp_path / "ranges"

    def test_bytes_are_fetched_once(self, server, long):
        for requests in (1, 0):
            assert numbers(long[250:280].decode()) == list(range(10, 40))
            assert server.take()[0] == requests
            lazyclip.clear_video_decoder_cache()

    def test_it_keeps_to_its_bound_even_when_that_is_lowered(self, long, folder, monkeypatch):
        for bound in (1_000_000, 200_000):
            monkeypatch.setenv("LAZYCLIP_RANGE_CACHE_BYTES", str(bound))
            assert numbers(long[::25].decode()) == [i % 120 for i in range(0, 1200, 25)]
            assert bound / 2 < sum(path.stat().st_size for path in folder.iterdir()) <= bound

    def test_damage_is_a_miss(self, server, long, folder):
        long[:8].decode()
        (path,) = folder.iterdir()
        data = bytearray(path.read_bytes())
        data[1000:1100] = bytes(100)
        path.write_bytes(data)
        assert numbers(long[:8].decode()) == list(range(8))
        assert server.take()[0] == 2

    def test_an_unwritable_folder_is_no_error(self, long, folder):
        folder.touch()
        assert numbers(long[:2].decode()) == [0, 1]

    @pytest.mark.parametrize("etags", [True, False])
    def test_a_new_object_gets_none_of_the_old_bytes(self, server, etags):
        server.etags = etags
        for k in range(2):
            shutil.copy(server.folder / f"{k}.mp4", server.folder / "a.mp4")
            assert numbers(VideoClipRef.from_file(server.url("a.mp4"))[5].decode()) == 100 * k + 5


def test_stored_references_open_on_a_machine_with_no_cache(server, long, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYCLIP_CACHE", str(tmp_path / "other"))
    lazyclip.clear_video_decoder_cache()
    catalog._fingerprints().clear()
    assert numbers(long[700].decode()) == 100
    assert server.take()[1] < 200_000
