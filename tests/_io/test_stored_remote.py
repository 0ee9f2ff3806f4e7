"""What earlier releases stored must open in this one. Never regenerate tests/_io/stored-v1."""

import pickle
import shutil
from pathlib import Path

import pytest

import lazyclip
from lazyclip._io import paths
from tests._io.mock_stores import as_scheme
from tests.numbered import AWKWARD, awkward_numbers

V1 = Path(__file__).with_name("stored-v1")


@pytest.fixture
def stored(server, configure, monkeypatch):
    """Frames 3 and 40 of s3://bucket/a.mp4."""
    as_scheme("s3", server, configure, monkeypatch)
    shutil.copy(AWKWARD / "audio_first.mp4", server.folder / "a.mp4")
    server.version = "first"
    return pickle.loads((V1 / "reference.pkl").read_bytes())


def test_a_reference_knows_its_version(server, stored):
    assert awkward_numbers(stored.decode()) == [3, 40]
    server.version = "second"
    with pytest.raises(lazyclip.VideoChangedError):
        stored.decode()


def test_a_range_cache_still_saves_requests(server, stored, tmp_path, monkeypatch):
    assert stored.timestamps.shape == (2,)  # Indexes the file.
    monkeypatch.setenv("LAZYCLIP_RANGE_CACHE", str(shutil.copytree(V1, tmp_path / "ranges")))
    monkeypatch.setenv("LAZYCLIP_RANGE_CACHE_BYTES", "1e5")
    server.take()
    assert awkward_numbers(stored.decode()) == [3, 40]
    assert server.take()[0] == 0


def test_a_withheld_query_keeps_its_digest():
    stored = paths.absolute("https://127.0.0.1/a.mp4?dl=1&token=x&X-Amz-Signature=y")
    assert stored == "https://127.0.0.1/a.mp4?dl=1&lazyclip-withheld=0cc56c08a57a6a8b"
