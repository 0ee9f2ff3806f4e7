import os
import shutil

import pytest
from remote.range_server import RangeServer

from lazyclip.video import catalog
from lazyclip.video.remote import source, urls


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """No proxy, credential or option of the user's applies, and retries don't wait long."""
    config = pytest.importorskip("fsspec.config")
    pytest.importorskip("aiohttp")
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "FSSPEC_", "HF_")):
            monkeypatch.delenv(name)
    for scheme in list(config.conf):
        monkeypatch.delitem(config.conf, scheme)
    monkeypatch.setattr(source, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(urls, "_given", {})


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
