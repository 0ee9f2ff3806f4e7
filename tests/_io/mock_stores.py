"""Has a RangeServer stand in for S3, Google Cloud Storage or the Hub, behind their own clients."""

import json
import re

import pytest

SECRET = "dummy-s3cr3t"


def as_scheme(scheme, server, configure, monkeypatch):
    """Points the scheme's client at `server`, and returns the URL of the server's folder."""
    if scheme == "s3":
        pytest.importorskip("s3fs")
        configure("s3", endpoint_url=server.root, key="dummy", secret=SECRET, token=SECRET)
        server.locate = lambda path: path.removeprefix("/bucket")
        return "s3://bucket"
    if scheme == "gs":
        pytest.importorskip("gcsfs")
        # With any other token, gcsfs would look for credentials on a metadata server.
        for name in ("gs", "gcs"):
            configure(name, endpoint_url=server.root, token="anon")
        server.locate = lambda path: path.removeprefix("/download/storage/v1/b/bucket/o")
        return "gs://bucket"
    if scheme == "hf":
        constants = pytest.importorskip("huggingface_hub.constants")
        from huggingface_hub import hf_hub_url

        # What HF_ENDPOINT would have set at import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.root)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.root)
        assert hf_hub_url("me/robot", "a", endpoint=server.root).startswith(server.root)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        configure("hf", endpoint=server.root, token=SECRET)
        server.locate = lambda path: path.removeprefix("/datasets/me/robot/resolve/main")
        server.api = lambda path: _hub_api(server, path)
        return "hf://datasets/me/robot"
    return server.root


def _hub_api(server, path):
    if path == "/api/datasets/me/robot":
        return json.dumps({"id": "me/robot"})
    if tree := re.fullmatch("/api/datasets/me/robot/tree/main/?(.*)", path):
        entries = [
            {
                "type": "file" if entry.is_file() else "directory",
                "path": entry.relative_to(server.folder).as_posix(),
                "size": entry.stat().st_size,
                "oid": "0" * 40,
            }
            for entry in (server.folder / tree[1]).rglob("*")
        ]
        return json.dumps(entries)
    return None
