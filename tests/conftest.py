import os

import pytest
import torch

import lazyclip
from lazyclip._runtime.process import warned
from tests.numbered import needs_torchcodec, write_video

os.environ.setdefault("SVT_LOG", "0")
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        items[:] = [item for item in items if item not in slow]
        config.hook.pytest_deselected(items=slow)


@pytest.fixture(autouse=True)
def fresh_state(tmp_path_factory, monkeypatch):
    """Each test starts with an empty index cache, no moves and no warnings given."""
    monkeypatch.setenv("LAZYCLIP_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("LAZYCLIP_RELOCATE", "[]")
    lazyclip.clear_video_decoder_cache()
    warned().clear()
    torch.manual_seed(0)


@pytest.fixture(params=["auto", "pyav", pytest.param("torchcodec", marks=needs_torchcodec)])
def backend(request, monkeypatch):
    """Under "auto" the native loop runs. Under "pyav" it is off, so that the PyAV loop does."""
    if request.param == "pyav":
        monkeypatch.setattr("lazyclip._decode.native.obstacle", lambda: "it is turned off")
    return request.param


@pytest.fixture
def command(capsys):
    from lazyclip.cli import main

    def run(*words, status=0):
        assert main(list(map(str, words))) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def episodes(tmp_path_factory):
    """Three files of 40 frames. Frame i of file k shows 100 * k + i. Never write to them."""
    folder = tmp_path_factory.mktemp("episodes")
    return [write_video(folder / f"{k}.mp4", range(100 * k, 100 * k + 40)) for k in range(3)]


@pytest.fixture
def steps(episodes):
    """A step for each frame of `episodes`, with the number that the frame shows."""
    from tensordict import TensorDict

    episode = torch.arange(3).repeat_interleave(40)
    return TensorDict(
        frame=lazyclip.VideoClipRef.from_files(episodes),
        episode=episode,
        number=100 * episode + torch.arange(40).repeat(3),
        batch_size=[120],
    )
