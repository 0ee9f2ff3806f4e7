"""One version of an object, and the private names of the clients that we lean on."""

import inspect
from urllib.parse import parse_qs, urlsplit

import pytest

from lazyclip import VideoClipRef
from lazyclip._io import stores
from tests._io.mock_stores import as_scheme
from tests.numbered import numbers


@pytest.mark.parametrize(
    ("scheme", "suffix"),
    [("s3", "?versionId=1"), ("gs", "?generation=1"), ("gs", "#1"), ("http", "?versionId=1")],
)
def test_a_url_that_names_a_version_gets_it(scheme, suffix, server, configure, monkeypatch):
    root = as_scheme(scheme, server, configure, monkeypatch)

    def serve_version(handler):
        query = parse_qs(urlsplit(handler.path).query)
        (version,) = query.get("versionId", query.get("generation", ["2"]))
        server.locate = lambda path: f"{version}.mp4" if path.endswith("/v.mp4") else "absent"

    server.before = serve_version
    assert numbers(VideoClipRef.from_file(f"{root}/v.mp4")[7].decode()) == 207
    assert numbers(VideoClipRef.from_file(f"{root}/v.mp4{suffix}")[7].decode()) == 107
    past_the_end = stores.store_for(root).get(f"{root}/v.mp4{suffix}", 10**6, 10**6 + 1)
    assert past_the_end.stamp.size == (server.folder / "1.mp4").stat().st_size


def test_the_private_names_of_s3fs():
    call = pytest.importorskip("s3fs").S3FileSystem._call_s3
    assert inspect.iscoroutinefunction(call)
    assert str(inspect.signature(call)) == "(self, method, *akwarglist, **kwargs)"


def test_the_private_names_of_gcsfs(server):
    gcsfs = pytest.importorskip("gcsfs")
    fs = gcsfs.GCSFileSystem(token="anon", endpoint_url=server.root, requester_pays="payer")

    assert inspect.iscoroutinefunction(fs._set_session)
    assert fs._get_params({"generation": "1"}) == {"generation": "1", "userProject": "payer"}
    assert "User-Agent" in fs._get_headers(None)


def test_the_private_names_of_fsspec():
    import fsspec.asyn

    assert fsspec.filesystem("memory")._strip_protocol("memory://a/b") == "/a/b"
    loop = fsspec.asyn.get_loop()
    assert fsspec.asyn.loop == [loop] and fsspec.asyn.iothread[0].is_alive()
    assert not fsspec.asyn.get_lock().locked()
