"""The Hub has a quota of requests, and hands out signed links to the storage that has the bytes."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote, unquote

import pytest
import torch

import lazyclip
from lazyclip import VideoClipRef
from lazyclip._io import remote
from lazyclip._io.locate import list_files
from tests._io.mock_stores import SECRET, as_scheme
from tests._io.range_server import RangeServer
from tests._io.workers import decode_in_workers
from tests.numbered import TESTS, numbers

ROOT = "hf://datasets/me/robot"


@pytest.fixture
def hub(server, configure, monkeypatch):
    """As with the real one, a link that was asked for with a range serves no other."""
    with RangeServer(server.folder) as hub:
        as_scheme("hf", hub, configure, monkeypatch)
        hub.asked, hub.key, api = [], 0, hub.api

        def slow_api(path):
            if path.startswith("/api/"):
                hub.asked.append(path)
                time.sleep(0.02)  # So that other threads want the same answer meanwhile.
            return api(path)

        def resolve(handler):
            time.sleep(0.02)
            query = f"key={hub.key}&range={quote(handler.headers.get('Range', ''))}"
            return 302, {"Location": f"{server.root}{hub.locate(handler.path)}?{query}"}

        def check(handler):
            bound = unquote(handler.path.partition("range=")[2])
            valid = f"key={hub.key}&" in handler.path and bound in ("", handler.headers["Range"])
            return None if valid and handler.command == "GET" else (403,)

        hub.api, hub.before, server.before = slow_api, resolve, check
        yield hub


@pytest.fixture
def ref(hub):
    return VideoClipRef.from_files([f"{ROOT}/{k}.mp4" for k in range(3)])


def test_a_repository_is_asked_about_once_and_so_is_each_file(hub, server, ref, steps):
    for start in range(5):
        assert numbers(ref[start::13].decode()) == steps["number"][start::13].tolist()
    assert list_files(ROOT) == list_files(ROOT) == list(ref.sources)

    assert hub.asked.count("/api/datasets/me/robot") == 1
    assert len(hub.log) == 3
    assert SECRET in str(hub.log) and SECRET not in str(server.log)


def test_reads_at_the_start_of_a_file_cost_no_quota(hub, ref, monkeypatch):
    monkeypatch.setenv("LAZYCLIP_RANGE_CACHE_BYTES", "1e6")  # Its first block starts at 0.
    hub.take()
    assert numbers(ref[::40].decode()) == [0, 100, 200]
    assert hub.take()[0] == 0


def test_forked_workers_inherit_the_links(hub, ref, steps):
    hub.take()
    assert decode_in_workers(steps.set("frame", ref), "fork") == steps["number"].tolist()
    assert hub.take()[0] == 0


def test_an_expired_link_is_renewed_once_for_all_threads(hub, ref):
    hub.key += 1
    hub.take()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: numbers(ref[n].decode()), range(8))) == list(range(8))
    assert hub.take()[0] == 1


def test_a_passing_fault_of_the_storage_costs_no_quota(hub, server, ref):
    hub.take()
    server.faults = [503, "reset", "cut"]
    assert numbers(ref[50].decode()) == 110
    assert hub.take()[0] == 0


def test_opening_a_file_again_gives_its_present_version(hub, server, ref):
    server.locate = lambda path: "/2.mp4" if path == "/new" else path
    hub.locate = lambda path: "/new"
    assert numbers(ref[5].decode()) == 5
    assert numbers(VideoClipRef.from_file(f"{ROOT}/0.mp4")[5].decode()) == 205


def test_training_on_a_dataset_spends_no_quota_after_its_first_pass(hub, server):
    local = shutil.copytree(TESTS / "data" / "lerobot" / "v30", server.folder / "v30")
    pytest.importorskip("pyarrow")
    camera = ("observation", "image", "top")
    buffer = lazyclip.LeRobotReplayBuffer(f"{ROOT}/v30", batch_size=8)
    buffer[:]
    assert hub.take()[0] <= 2 * sum(path.is_file() for path in local.rglob("*"))
    batch = buffer.sample()
    assert torch.equal(batch[camera], lazyclip.load_lerobot(local)[camera][batch["index"]].decode())
    assert hub.take()[0] == 0


@pytest.mark.parametrize("spent", ["api", "resolvers"])
def test_either_quota_is_waited_out(hub, spent, monkeypatch):
    waits, api, resolve = [], hub.api, hub.before
    clock = SimpleNamespace(sleep=waits.append, time=time.time, ctime=time.ctime)
    monkeypatch.setattr(remote, "time", clock)
    hub.api = lambda path: api(path) if waits or spent != "api" else None
    hub.before = lambda handler: (
        resolve(handler) if waits else (429, {"RateLimit": f'"{spent}";r=0;t=55'})
    )
    with pytest.warns(lazyclip.LazyClipWarning, match="Waiting 56 s"):
        assert numbers(VideoClipRef.from_file(f"{ROOT}/1.mp4")[3].decode()) == 103
    assert waits == [56]


def test_a_repository_that_was_hidden_opens_after_a_login(hub):
    api, resolve = hub.api, hub.before
    hub.api, hub.before = lambda path: None, lambda _: (401, {"X-Error-Code": "RepoNotFound"})
    with pytest.raises(lazyclip.VideoNotFoundError):
        VideoClipRef.from_file(f"{ROOT}/1.mp4")
    hub.api, hub.before = api, resolve
    assert len(VideoClipRef.from_file(f"{ROOT}/1.mp4")) == 40


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(lazyclip.VideoAccessError, match="HF_HUB_OFFLINE is set"):
        VideoClipRef.from_file(f"{ROOT}/1.mp4")
    assert not hub.asked and not hub.log
