import os
import shutil
import socket
import sys

import pytest

from lazyclip._io import remote as source
from lazyclip._io import urls
from lazyclip._sources import catalog
from tests._io.range_server import RangeServer


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """No proxy, credential or option of the user's applies, and retries don't wait long."""
    config = pytest.importorskip("fsspec.config")
    pytest.importorskip("aiohttp")
    theirs = ("AWS_", "FSSPEC_", "GCE_", "GOOGLE_", "HF_", "LAZYCLIP_REMOTE_", "LAZYCLIP_RANGE_")
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(theirs):
            monkeypatch.delenv(name)
    for scheme in list(config.conf):
        monkeypatch.delitem(config.conf, scheme)
    # These keep the clouds' clients from asking a metadata server, or reading the user's files.
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "GCSFS_NO_TELEMETRY"):
        monkeypatch.setenv(name, "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "NETRC", "HF_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setattr(source, "FIRST_WAIT_SECONDS", 0.001)
    urls._given().clear()
    # Only `as_scheme` lets the Hub's client go online, once it points at a mock.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if hub := sys.modules.get("huggingface_hub.constants"):
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)

    strangers = []

    def on_loopback(call, host_of):
        def guarded(*args, **kwargs):
            if (host := host_of(*args)) != "127.0.0.1":
                strangers.append(host)
                raise OSError(f"{host} is not loopback")
            return call(*args, **kwargs)

        return guarded

    def peer(sock, address):
        return address[0] if isinstance(address, tuple) else "127.0.0.1"

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback(socket.getaddrinfo, lambda h, *_: h))
    monkeypatch.setattr(socket.socket, "connect", on_loopback(socket.socket.connect, peer))
    yield
    assert not strangers


@pytest.fixture
def configure(monkeypatch):
    """Sets a scheme's storage options, as fsspec's configuration files do."""
    from fsspec.config import conf

    def set_options(scheme, **options):
        monkeypatch.setitem(conf, scheme, options)

    return set_options


@pytest.fixture
def tables_only(monkeypatch):
    """Treat small files as large ones: index them from their sample tables."""
    monkeypatch.setattr(catalog, "SCANNED_UP_TO_BYTES", 0)


@pytest.fixture
def server(tmp_path, episodes, tables_only):
    """Serves `tmp_path / "served"`, which starts with copies of `episodes`: 0.mp4 to 2.mp4."""
    folder = tmp_path / "served"
    folder.mkdir()
    for path in episodes:
        shutil.copy(path, folder)
    with RangeServer(folder) as running:
        yield running
