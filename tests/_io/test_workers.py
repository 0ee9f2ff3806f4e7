"""Connections, threads and event loops don't survive a fork, and references must."""

import threading

import pytest

from lazyclip import VideoClipRef
from tests._io.mock_stores import SECRET, as_scheme
from tests._io.workers import decode_in_workers
from tests.numbered import numbers


@pytest.mark.parametrize("scheme", ["http", "gs", "hf"])
def test_fork_while_the_parent_is_fetching(scheme, server, steps, configure, monkeypatch):
    root = as_scheme(scheme, server, configure, monkeypatch)
    steps["frame"] = VideoClipRef.from_files([f"{root}/{k}.mp4" for k in range(3)])
    stop, seen = threading.Event(), []

    def fetch_until_stopped():
        while not stop.wait(0.01):
            seen.append(numbers(steps["frame"][[1, 42, 83]].decode()))

    thread = threading.Thread(target=fetch_until_stopped)
    thread.start()
    try:
        assert decode_in_workers(steps, "fork") == steps["number"].tolist()
    finally:
        stop.set()
        thread.join()
    seen.append(numbers(steps["frame"][[1, 42, 83]].decode()))
    assert seen == [[1, 102, 203]] * len(seen)


@pytest.mark.slow
def test_a_spawned_worker_uses_its_own_configuration(server, steps, monkeypatch):
    steps["frame"] = VideoClipRef.from_files([server.url(f"{k}.mp4") for k in range(3)])
    server.before = lambda handler: None if handler.headers["X-Key"] == SECRET else (403,)
    monkeypatch.setenv("FSSPEC_HTTP", f'{{"headers": {{"X-Key": "{SECRET}"}}}}')
    assert decode_in_workers(steps, "spawn", workers=1) == steps["number"].tolist()
