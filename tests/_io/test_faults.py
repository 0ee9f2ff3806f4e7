"""Whatever the server does, over each scheme: the right frames or a clear error."""

import pickle
import shutil
import time
import traceback
from types import SimpleNamespace

import pytest

import lazyclip
from lazyclip import VideoAccessError, VideoChangedError, VideoClipRef, VideoNotFoundError
from lazyclip._io import remote as source
from lazyclip._io import replies, stores
from lazyclip._sources import catalog
from tests._io.mock_stores import SECRET, as_scheme
from tests.numbered import numbers, write_video

every_scheme = pytest.mark.parametrize("scheme", ["http", "s3", "gs", "hf"])
TRANSIENT = [429, 500, 502, 503, "reset", "cut", "short", "shifted"]


@pytest.fixture
def scheme():
    return "http"


@pytest.fixture
def root(scheme, server, configure, monkeypatch):
    return as_scheme(scheme, server, configure, monkeypatch)


@pytest.fixture
def ref(server, root):
    ref = VideoClipRef.from_file(f"{root}/1.mp4")
    server.take()
    return ref


@every_scheme
def test_each_passing_fault_costs_one_more_request(server, ref):
    for fault in [None, *TRANSIENT]:
        server.faults = [fault]
        assert numbers(ref[14:18].decode()) == [114, 115, 116, 117]
        assert server.take()[0] == (2 if fault else 1), fault


@pytest.mark.parametrize("fault", TRANSIENT)
def test_a_fault_at_any_point_of_opening_is_retried(server, fault):
    write_video(server.folder / "a.mp4", range(30), options={"qp": "0"}, size=(144, 192))
    server.faults = [fault, None] * 10
    assert numbers(VideoClipRef.from_file(server.url("a.mp4"))[-1].decode()) == 29


@every_scheme
def test_a_stall_times_out_and_is_retried(server, ref, monkeypatch):
    monkeypatch.setenv("LAZYCLIP_REMOTE_TIMEOUT", "0.2")
    monkeypatch.setenv("LAZYCLIP_REMOTE_ATTEMPTS", "1")
    stores.forget()
    server.faults = ["stall"] * 3
    with pytest.raises(VideoAccessError, match="timed out"):
        ref[3].decode()
    monkeypatch.delenv("LAZYCLIP_REMOTE_ATTEMPTS")
    server.faults = ["stall"]
    assert numbers(ref[3].decode()) == 103


@every_scheme
def test_retries_are_bounded_and_leave_the_reference_usable(server, root, ref):
    server.faults = [503] * 8
    with pytest.raises(VideoAccessError, match=f"{root}/1.mp4 .* after 8 attempts: .* 503"):
        ref[0].decode()
    assert server.take()[0] == 8
    assert numbers(ref[0].decode()) == 100


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries would have slept."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, time=lambda: sum(slept), ctime=time.ctime)
    monkeypatch.setattr(source, "time", clock)
    return slept


def test_waits_double_and_respect_retry_after(server, ref, waits, monkeypatch):
    monkeypatch.setattr(source, "FIRST_WAIT_SECONDS", 1)
    answers = [(500,)] * 3 + [(503, {"Retry-After": 20}), (503, {"Retry-After": 9999})]
    server.before = lambda handler: answers.pop(0) if answers else None

    assert numbers(ref[0].decode()) == 100
    assert all(2**n / 2 <= wait <= 2**n for n, wait in enumerate(waits[:3]))
    assert waits[3:] == [20, 30]


@every_scheme
@pytest.mark.parametrize("header", [{"RateLimit": '"resolvers";r=0;t=250'}, {"Retry-After": 250}])
def test_a_spent_quota_is_waited_out_visibly(server, ref, waits, header, monkeypatch):
    monkeypatch.setenv("LAZYCLIP_REMOTE_ATTEMPTS", "1")
    server.before = lambda handler: None if len(waits) == 2 else (429, header)
    with pytest.warns(lazyclip.LazyClipWarning, match=r"1\.mp4.* quota .* Waiting 251 s") as said:
        assert numbers(ref[0].decode()) == 100
    assert waits == [251, 251] and len(said) == 2


@pytest.mark.filterwarnings("ignore:.* quota")
@pytest.mark.parametrize(("seconds", "slept"), [(299, [300] * 3), (3600, [])])
def test_the_wait_for_a_quota_has_a_limit(server, ref, waits, seconds, slept):
    server.before = lambda handler: (429, {"RateLimit": f'"api";r=0;t={seconds}'})
    with pytest.raises(VideoAccessError, match=r"1\.mp4 .* quota .* 900 s"):
        ref[0].decode()
    assert waits == slept


def test_a_quota_with_requests_left_is_not_waited_for(server, ref, waits):
    server.before = lambda handler: None if waits else (429, {"RateLimit": '"api";r=7;t=250'})
    assert numbers(ref[0].decode()) == 100
    assert len(waits) == 1 and waits[0] < 1


@every_scheme
@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [(403, VideoAccessError, "denied"), (404, VideoNotFoundError, "does not exist")],
)
def test_refusals_are_not_retried_and_quote_no_secret(server, root, ref, status, error, cause):
    server.before = lambda handler: (status, {}, SECRET.encode())
    with pytest.raises(error, match=f"{root}/1.mp4.* {cause}") as caught:
        ref[0].decode()
    assert server.take()[0] == 1
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_one_bad_file_fails_its_batch_and_no_later_one(server):
    refs = VideoClipRef.from_files([server.url(f"{k}.mp4") for k in range(3)])
    (server.folder / "1.mp4").unlink()
    with pytest.raises(VideoNotFoundError, match=r"1\.mp4"):
        refs.decode()
    assert numbers(refs[[0, 80]].decode()) == [0, 200]


def test_a_server_that_has_gone_is_named(server, ref):
    server.__exit__()
    stores.forget()
    with pytest.raises(VideoAccessError, match=f"{server.root}.* connection failed"):
        ref[0].decode()


@every_scheme
def test_a_server_that_ignores_range_sends_each_file_once(server, root):
    write_video(server.folder / "a.mp4", range(30), options={"qp": "0"}, size=(144, 192))
    server.ranges = False
    with pytest.warns(lazyclip.LazyClipWarning, match="ignores Range"):
        ref = VideoClipRef.from_file(f"{root}/a.mp4")
    assert [numbers(ref[frame].decode()) for frame in (29, 3)] == [29, 3]
    assert [entry.method for entry in server.log].count("GET") == 1


def test_a_large_file_from_such_a_server_is_refused(server, ref, monkeypatch):
    monkeypatch.setattr(replies, "WHOLE_BYTES", 1000)
    server.ranges = False
    with pytest.raises(VideoAccessError, match="ignores Range"):
        ref[20].decode()


def test_a_server_that_caps_its_responses(server):
    server.longest = 700
    assert numbers(VideoClipRef.from_file(server.url("2.mp4")).decode()) == list(range(200, 240))


@every_scheme
@pytest.mark.parametrize("cache", ["warm", "on disk", "none"])
def test_a_changed_object_is_refused(server, root, ref, cache, tmp_path, monkeypatch):
    shutil.copy(server.folder / "2.mp4", server.folder / "1.mp4")
    if cache != "warm":
        lazyclip.clear_video_decoder_cache()
    if cache == "none":
        monkeypatch.setenv("LAZYCLIP_CACHE", str(tmp_path / "other"))
    with pytest.raises(VideoChangedError, match=f"{root}/1.mp4"):
        ref[5].decode()
    assert numbers(VideoClipRef.from_file(f"{root}/1.mp4")[5].decode()) == 205


@pytest.mark.parametrize("etags", [True, False])
@pytest.mark.parametrize("scanned", [True, False])
def test_a_change_that_keeps_the_size_is_refused(server, etags, scanned, monkeypatch):
    monkeypatch.setattr(catalog, "SCANNED_UP_TO_BYTES", 10**6 * scanned)
    server.etags = etags
    old, new = ((server.folder / f"{k}.mp4").read_bytes() for k in (1, 2))
    ref = VideoClipRef.from_file(server.url("1.mp4"))
    (server.folder / "1.mp4").write_bytes(new.ljust(len(old), b"\0")[: len(old)])
    for frame in (0, 13, 39):
        with pytest.raises(VideoChangedError):
            ref[frame].decode()


def test_an_object_that_changes_while_it_is_opened_is_refused(server):
    for k in range(2):
        frames = range(100 * k, 100 * k + 30)
        write_video(server.folder / f"{k}.mp4", frames, options={"qp": "0"}, size=(144, 192))

    def replace(handler):
        if server.log:
            shutil.copy(server.folder / "1.mp4", server.folder / "0.mp4")

    server.before = replace
    with pytest.raises(VideoChangedError):
        VideoClipRef.from_file(server.url("0.mp4"))


def test_a_second_upload_and_a_download_are_accepted_on_request(server, ref, episodes):
    stored = pickle.dumps(ref)
    shutil.copy(episodes[1], server.folder / "1.mp4")
    with pytest.raises(VideoChangedError, match=r"relocate\(prefix, prefix\)"):
        ref[0].decode()
    lazyclip.relocate(server.root, server.root)
    assert numbers(pickle.loads(stored)[7].decode()) == 107

    lazyclip.relocate(server.root, episodes[0].parent)
    server.take()
    assert numbers(pickle.loads(stored)[8].decode()) == 108
    assert server.take()[0] == 0


def test_local_references_follow_an_upload(server, steps, episodes):
    lazyclip.relocate(episodes[0].parent, server.root)
    assert numbers(steps["frame"].decode()) == steps["number"].tolist()
    assert server.take()[0]


@pytest.mark.parametrize("name", ["CONCURRENCY", "ATTEMPTS", "TIMEOUT"])
def test_a_bad_setting_is_named(ref, name, monkeypatch):
    monkeypatch.setenv(f"LAZYCLIP_REMOTE_{name}", "0")
    with pytest.raises(lazyclip.UsageError, match=name):
        ref[0].decode()


def test_an_unknown_scheme_is_named():
    with pytest.raises(lazyclip.UsageError, match="no scheme htp://"):
        VideoClipRef.from_file("htp://127.0.0.1/a.mp4")
