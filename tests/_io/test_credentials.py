"""Credentials reach the server, and nothing that is stored or shown."""

import base64
import contextlib
import os
import pickle
import shutil
import ssl
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

import lazyclip
from lazyclip import DecodeVideoTransform, VideoAccessError, VideoClipRef
from lazyclip._io import urls
from lazyclip.cli import main
from tests._io.mock_stores import SECRET, as_scheme
from tests.numbered import numbers

BASIC = base64.b64encode(f"me:{SECRET}".encode()).decode()
SIGNED = {
    "aws": f"?X-Amz-Expires=60&X-Amz-Signature={SECRET}",
    "google": f"?X-Goog-Signature={SECRET}",
    "azure": f"?sv=1&sp=r&sig={SECRET}",
    "cloudfront": f"?Expires=1&Signature={SECRET}&Key-Pair-Id=k",
    "unknown": f"?token={SECRET}",
}


def guard(server, secret=SECRET):
    def check(handler):
        sent = f"{handler.path} {handler.headers}".replace(BASIC, SECRET)
        return None if secret in sent else (403,)

    server.before = check


def new_process():
    urls._given().clear()
    lazyclip.clear_video_decoder_cache()


@pytest.mark.parametrize("way", [*SIGNED, "password", "header", "s3", "hf"])
def test_no_secret_is_stored_or_shown(way, server, configure, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("LAZYCLIP_RANGE_CACHE_BYTES", "1e6")
    url = f"{as_scheme(way, server, configure, monkeypatch)}/1.mp4{SIGNED.get(way, '')}"
    if way == "password":
        url = url.replace("://", f"://me:{SECRET}@")
    if way == "header":
        configure("http", headers={"Authorization": f"Bearer {SECRET}"})
    guard(server)
    ref, unread = VideoClipRef.from_file(url), VideoClipRef.from_file(url.replace("1.mp4", "2.mp4"))
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(40), transform=DecodeVideoTransform(in_keys=["f"])
    )
    buffer.extend(TensorDict(f=ref, batch_size=[40]))
    assert numbers(buffer[3:5]["f"]) == [103, 104]
    buffer.dumps(tmp_path / "checkpoint")

    shown = [repr(ref), *ref.sources, os.environ["LAZYCLIP_RELOCATE"], caplog.text]
    for fault in (403, 404, 400, 503, "reset"):
        server.faults = [fault] * 20
        with pytest.raises(VideoAccessError) as caught:
            unread[0].decode()
        shown += traceback.format_exception(caught.value)
    files = [*Path(os.environ["LAZYCLIP_CACHE"]).rglob("*"), *(tmp_path / "checkpoint").rglob("*")]
    stored = [pickle.dumps(ref), *(path.read_bytes() for path in files if path.is_file())]
    assert len(stored) > 5
    assert SECRET not in "".join(shown) and SECRET.encode() not in b"".join(stored)


@pytest.mark.parametrize("way", SIGNED)
def test_another_process_needs_the_signed_url_once(server, way):
    guard(server)
    url = server.url("1.mp4") + SIGNED[way]
    stored = pickle.dumps(VideoClipRef.from_file(url))
    new_process()
    with pytest.raises(VideoAccessError, match="from_file"):
        pickle.loads(stored)[0].decode()
    VideoClipRef.from_file(url)
    assert numbers(pickle.loads(stored)[0].decode()) == 100


def test_a_renewed_signature_revives_stored_references(server):
    ref = VideoClipRef.from_file(server.url("1.mp4") + SIGNED["aws"])
    guard(server, "new%2Fone")
    with pytest.raises(VideoAccessError, match="fresh URL"):
        ref[0].decode()
    VideoClipRef.from_file(server.url("1.mp4") + "?X-Amz-Expires=99&X-Amz-Signature=new%2Fone")
    assert numbers(ref[0].decode()) == 100


def test_a_query_that_picks_the_video_keeps_videos_apart(server):
    server.before = lambda handler: (
        (302, {"Location": f"/{handler.path[-1]}.mp4"}) if "?" in handler.path else None
    )
    refs = VideoClipRef.from_files([f"{server.root}/video?id={k}" for k in range(3)])
    assert numbers(refs[::40].decode()) == [0, 100, 200]


def test_keys_in_a_bucket_url_are_refused_unquoted(server, configure, monkeypatch):
    as_scheme("s3", server, configure, monkeypatch)
    with pytest.raises(lazyclip.UsageError, match="holds a password") as caught:
        VideoClipRef.from_file(f"s3://key:a/{SECRET}@bucket/1.mp4")
    assert SECRET not in str(caught.value)


def test_a_missing_extra_names_its_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(lazyclip.BackendError, match=r"\[remote\]"):
        VideoClipRef.from_file(server.url("1.mp4"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_needs_a_trusted_certificate(server, configure, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = server.url("1.mp4").replace("http", "https")

    with pytest.raises(VideoAccessError, match="TLS"):
        VideoClipRef.from_file(url)
    configure("https", ssl=ssl.create_default_context(cafile=certificate))
    assert numbers(VideoClipRef.from_file(url)[7].decode()) == 107


_SIGNED = f"a.mp4?X-Amz-Signature={SECRET}"
MISTYPED = [
    f" http://HOST/{_SIGNED}",
    f'"http://HOST/{_SIGNED}"',
    f"http:/HOST/{_SIGNED}",
    f"/home/me/http:/HOST/{_SIGNED}",
    f"http//HOST/{_SIGNED}",
    f"HOST/{_SIGNED}",
    f"http://http://me:{SECRET}@HOST/a.mp4",
    f"http://HOST/a.mp4&X-Amz-Signature={SECRET}",
    f"http://HOST/a.mp4%3Ftoken%3D{SECRET}",
    f"http:/me:{SECRET}@HOST/a.mp4",
    f"me:{SECRET}@HOST/a.mp4",
    f"http://me:x/{SECRET}@HOST/a.mp4",
    f"http://me:12/{SECRET}@HOST/a.mp4",
    f"http://me:{SECRET}#x@HOST/a.mp4",
    f"http://me:{SECRET}?x@HOST/a.mp4",
    f"http://{SECRET}/x@HOST/a.mp4",
    f"memory://box/a.mp4?sv=1&sig={SECRET}",
    f"s3://bucket/{_SIGNED}",
]


@pytest.mark.parametrize("mistyped", MISTYPED)
def test_a_mistyped_url_is_refused_without_its_secret(mistyped, server, tmp_path, capsys):
    url = mistyped.replace("HOST", server.root.removeprefix("http://"))
    for call in (
        lambda: VideoClipRef.from_file(url),
        lambda: VideoClipRef.from_file(Path(url), num_frames=5),
        lambda: lazyclip.load_video(url),
        lambda: lazyclip.load_lerobot(url),
        lambda: lazyclip.relocate(tmp_path, url),
        lambda: lazyclip.RecordVideoTransform(url, in_keys=["pixels"]),
        lambda: lazyclip.convert_to_lerobot(url, tmp_path / "out"),
    ):
        with pytest.raises(lazyclip.UsageError) as caught:
            call()
        assert SECRET not in str(caught.value)
    video = str(server.folder / "0.mp4")
    for words in ["inspect", url], ["optimize", video, url], ["optimize", video, "out", url]:
        with contextlib.suppress(SystemExit):
            assert main(words) == 1
        assert SECRET not in "".join(capsys.readouterr())
    assert not server.log


@pytest.mark.parametrize("name", ["a@2x.mp4", "me@lab.org/a.mp4", "key=1/a.mp4", "12:00.mp4"])
def test_an_odd_name_is_no_secret(name, server):
    path = server.folder / name
    path.parent.mkdir(exist_ok=True)
    assert len(VideoClipRef.from_file(path, num_frames=3)) == 3
    shutil.copy(server.folder / "1.mp4", path)
    assert numbers(VideoClipRef.from_file(f"{server.root}/{name}")[3].decode()) == 103
