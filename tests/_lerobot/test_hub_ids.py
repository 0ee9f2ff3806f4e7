"""An id on the Hub means the tag that LeRobot reads. The Hub here is a server on loopback."""

import json
import re
import shutil

import pytest

from lazyclip import LeRobotMetadata
from lazyclip.lerobot import LeRobotDataset
from tests._io.conftest import configure  # noqa: F401
from tests._io.mock_stores import as_scheme
from tests._io.range_server import RangeServer
from tests._torchrl.lerobot.lerobot_samples import DATA, TOP_NAME, edit_info, shown


@pytest.fixture
def publish(tmp_path, monkeypatch, configure):  # noqa: F811
    def api(path):
        found = re.fullmatch("/api/datasets/me/robot(?:/revision/(.*))?", path)
        is_there = found and (tmp_path / "hub" / (found[1] or "main")).exists()
        return json.dumps({"id": "me/robot"}) if is_there else None

    def publish(revision):
        root = shutil.copytree(DATA / "v21", tmp_path / "hub" / revision)
        edit_info(root, lambda info: info.update(robot_type=revision))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "home"))
    publish("main")
    with RangeServer(tmp_path / "hub") as server:
        as_scheme("hf", server, configure, monkeypatch)
        server.locate = lambda path: path.removeprefix("/datasets/me/robot/resolve")
        server.api = api
        yield publish


@pytest.mark.parametrize("tags", [[], ["v2.1"], ["v2.0", "v2.1", "v3.0"]])
def test_the_latest_format_that_has_a_tag_is_read(publish, tags):
    for tag in tags:
        publish(tag)
    assert LeRobotMetadata("me/robot").info["robot_type"] == ["main", *tags][-1]
    assert shown(LeRobotDataset("me/robot", episodes=[1])[3][TOP_NAME] * 255) == 40
    assert LeRobotDataset("me/robot", revision="main").meta.info["robot_type"] == "main"
