"""Redirects, proxies and .netrc; and shortages and Ctrl-C, which are not the server's fault."""

import base64
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from urllib.parse import urlsplit

import pytest

from lazyclip import VideoClipRef
from lazyclip._io import files, stores
from lazyclip._io.source import LocalFile
from tests._io.mock_stores import SECRET, as_scheme
from tests._io.range_server import RangeServer
from tests.numbered import TESTS, numbers

every_scheme = pytest.mark.parametrize("scheme", ["http", "s3", "gs", "hf"])
SIGNED = "/1.mp4?disposition=inline%3B+filename*%3DUTF-8%27%271.mp4&path=a%2Fb%7e&Signature=x~_"


@pytest.fixture
def other(server):
    with RangeServer(server.folder) as running:
        yield running


@pytest.fixture
def url(scheme, server, configure, monkeypatch):
    return f"{as_scheme(scheme, server, configure, monkeypatch)}/1.mp4"


def frame_at(url):
    return numbers(VideoClipRef.from_file(url)[20].decode())


@pytest.mark.parametrize("scheme", ["http", "gs", "hf"])
def test_a_redirect_is_followed_byte_for_byte(server, other, url):
    server.before = lambda handler: (302, {"Location": other.root + SIGNED})
    assert frame_at(url) == 120
    assert {entry.target for entry in other.log} == {SIGNED}


def test_a_redirect_to_a_name_with_a_space_is_followed(server):
    shutil.copy(server.folder / "1.mp4", server.folder / "a b.mp4")
    server.before = lambda handler: (302, {"Location": "a b.mp4"}) if handler.path == "/x" else None
    assert frame_at(server.url("x")) == 120


def test_a_name_that_is_not_utf8_is_requested_as_its_bytes(server):
    server.locate = lambda path: "1.mp4"
    assert frame_at(server.root + os.fsdecode(b"/caf\xe9.mp4")) == 120
    assert server.log[0].target == "/caf%E9.mp4"


@every_scheme
@pytest.mark.parametrize("bypassed", [False, True])
def test_proxy_variables_apply_to_every_scheme(server, other, url, bypassed, monkeypatch):
    other.locate = lambda target: server.locate(urlsplit(target).path)
    other.api = lambda target: server.api(urlsplit(target).path)
    monkeypatch.setenv("http_proxy", other.root.replace("://", "://me:pw@"))
    monkeypatch.setenv("no_proxy", "127.0.0.1" * bypassed)
    if url.startswith("hf"):
        sys.modules["huggingface_hub"].close_session()  # It reads the variables once.
    try:
        assert frame_at(url) == 120
    finally:
        if url.startswith("hf"):
            sys.modules["huggingface_hub"].close_session()
    assert (bool(server.log), bool(other.log)) == (bypassed, not bypassed)
    assert all(entry.headers["Proxy-Authorization"] == "Basic bWU6cHc=" for entry in other.log)


def test_each_hop_of_a_redirect_chooses_its_own_route(server, other, monkeypatch):
    with RangeServer(server.folder) as proxy:
        proxy.locate = lambda target: urlsplit(target).path
        monkeypatch.setenv("http_proxy", proxy.root.removeprefix("http://"))
        monkeypatch.setenv("no_proxy", server.root.removeprefix("http://"))
        server.before = lambda handler: (302, {"Location": other.root + SIGNED})
        assert frame_at(server.url("x")) == 120
        assert {entry.target for entry in proxy.log} == {other.root + SIGNED} and not other.log


@pytest.mark.parametrize("scheme", ["http", "hf"])
@pytest.mark.parametrize("token", [True, False])
def test_netrc_logs_in_to_http_servers_and_yields_to_a_token(
    server, scheme, url, token, configure, monkeypatch, tmp_path
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    configure("http", headers={"Authorization": f"Bearer {SECRET}"} if token else {})
    configure("hf", endpoint=server.root, token=token and SECRET)
    assert frame_at(url) == 120
    without = f"Basic {base64.b64encode(b'me:pw').decode()}" if scheme == "http" else None
    sent = {
        {k.lower(): v for k, v in entry.headers.items()}.get("authorization")
        for entry in server.log
    }
    assert sent == {f"Bearer {SECRET}" if token else without}


@every_scheme
@pytest.mark.parametrize(("code", "kind"), [(errno.EMFILE, OSError), (errno.ENOMEM, MemoryError)])
def test_a_shortage_is_raised_as_one_and_not_retried(server, url, code, kind, monkeypatch):
    ref, tries = VideoClipRef.from_file(url), []

    def refuse(*_):
        tries.append(code)
        raise OSError(code, f"about {SECRET}")

    stores.forget()
    with monkeypatch.context() as patch, pytest.raises(kind, match=r"1\.mp4") as caught:
        patch.setattr(socket.socket, "connect", refuse)
        ref[20].decode()
    assert "the process is out of" in str(caught.value) and len(tries) == 1
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert numbers(ref[20].decode()) == 120


def test_a_client_whose_thread_did_not_start_works_later(server, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("fsspec.asyn.loop", [None])
    monkeypatch.setattr("fsspec.asyn.iothread", [None])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="out of threads"):
        patch.setattr(threading.Thread, "start", refuse)
        VideoClipRef.from_file(server.url("1.mp4"))
    assert frame_at(server.url("1.mp4")) == 120


def test_a_table_is_not_called_damaged_for_lack_of_memory():
    arrow = pytest.importorskip("pyarrow")
    table = LocalFile(str(next((TESTS / "data" / "lerobot").rglob("*.parquet"))))
    with pytest.raises(MemoryError, match="parquet"), files.open_parquet(table):
        raise arrow.ArrowMemoryError("malloc failed")


STALLED = """
import signal, sys, lazyclip
signal.signal(signal.SIGINT, signal.default_int_handler)
ref = lazyclip.VideoClipRef.from_files(sys.argv[1:])
print(flush=True)
input()
ref.decode()
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_process_that_waits_on_a_stalled_server(server):
    stalled, over = threading.Event(), threading.Event()
    words = [sys.executable, "-c", STALLED, *(server.url(f"{k}.mp4") for k in range(3))]
    patient = os.environ | {"LAZYCLIP_REMOTE_TIMEOUT": "600"}
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=patient
    ) as child:
        try:
            child.stdout.readline()
            server.before = lambda handler: stalled.set() or (over.wait() and None)
            os.write(child.stdin.fileno(), b"\n")
            assert stalled.wait(30)
            child.send_signal(signal.SIGINT)
            assert child.wait(20) in (1, -signal.SIGINT)
        finally:
            over.set()
            child.kill()
