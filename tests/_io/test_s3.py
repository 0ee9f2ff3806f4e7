"""A real S3 server, which `source .ci/services` starts on loopback."""

import os
import pickle
import traceback
import uuid

import pytest
import torch

import lazyclip
from lazyclip import VideoClipRef
from lazyclip.cli import main
from tests._io.mock_stores import SECRET
from tests._io.workers import decode_in_workers
from tests.numbered import TESTS, numbers

ENDPOINT = os.environ.get("LAZYCLIP_TEST_S3")
DATASET = TESTS / "data" / "lerobot" / "v30"

pytestmark = [
    pytest.mark.skipif(not ENDPOINT, reason="no S3 server: source .ci/services"),
    pytest.mark.usefixtures("tables_only"),
]


@pytest.fixture
def s3(monkeypatch):
    """A client to upload with. lazyclip gets its own settings from the environment."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", ENDPOINT)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    options = {"signature_version": "s3v4", "request_checksum_calculation": "when_required"}
    pytest.importorskip("s3fs")
    from botocore.config import Config
    from botocore.session import Session

    # Not s3fs, whose uploads can wait for ever.
    config = Config(read_timeout=10, **options)
    return Session().create_client("s3", "us-east-1", endpoint_url=ENDPOINT, config=config)


def where(url):
    return dict(zip(["Bucket", "Key"], url.removeprefix("s3://").split("/", 1), strict=False))


@pytest.fixture
def bucket(s3, episodes):
    name = f"s3://{uuid.uuid4().hex}"
    s3.create_bucket(**where(name))
    for path in episodes:
        s3.put_object(**where(f"{name}/cam é+1/{path.name}"), Body=path.read_bytes())
    return name


def test_frames_here_and_in_forked_workers(bucket, steps):
    steps["frame"] = VideoClipRef.from_files([f"{bucket}/cam é+1/{k}.mp4" for k in range(3)])
    assert numbers(steps["frame"].decode()) == steps["number"].tolist()
    assert decode_in_workers(steps, "fork") == steps["number"].tolist()
    assert SECRET.encode() not in pickle.dumps(steps)


def test_a_lerobot_root_and_the_commands(s3, bucket, tmp_path, capsys):
    for path in DATASET.rglob("*.*"):
        if path.is_file():
            url = f"{bucket}/robot/{path.relative_to(DATASET)}"
            s3.put_object(**where(url), Body=path.read_bytes())
    remote, local = (lazyclip.load_lerobot(root) for root in (f"{bucket}/robot", DATASET))
    camera = ("observation", "image", "top")
    assert torch.equal(remote["action"], local["action"])
    assert torch.equal(remote[camera][::7].decode(), local[camera][::7].decode())

    assert main(["verify", bucket]) == 0
    assert "8 video(s), 600 frames, 1 dataset(s): no problem" in capsys.readouterr().out
    assert main(["optimize", f"{bucket}/cam é+1", str(tmp_path / "fast")]) == 0
    assert numbers(VideoClipRef.from_file(tmp_path / "fast" / "2.mp4")[9].decode()) == 209


def test_a_replaced_and_a_deleted_object(s3, bucket, episodes):
    url = f"{bucket}/cam é+1/0.mp4"
    ref = VideoClipRef.from_file(url)
    s3.put_object(**where(url), Body=episodes[1].read_bytes())
    with pytest.raises(lazyclip.VideoChangedError, match=r"0\.mp4"):
        ref[0].decode()
    s3.delete_object(**where(url))
    with pytest.raises(lazyclip.VideoNotFoundError, match=r"0\.mp4 does not exist"):
        ref[0].decode()


def test_a_wrong_key_is_denied_until_it_is_corrected(bucket, monkeypatch):
    url = f"{bucket}/cam é+1/1.mp4"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    with pytest.raises(lazyclip.VideoAccessError, match="denied") as caught:
        VideoClipRef.from_file(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert numbers(VideoClipRef.from_file(url)[2].decode()) == 102


def test_a_presigned_url(s3, bucket):
    url = s3.generate_presigned_url("get_object", where(f"{bucket}/cam é+1/2.mp4"))
    ref = VideoClipRef.from_file(url)
    assert numbers(ref[30].decode()) == 230
    assert "Signature" in url and list(ref.sources) == [url.partition("?")[0]]
