import shutil

import pytest

from tests._torchrl.lerobot.lerobot_samples import DATA


@pytest.fixture
def v21(tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(DATA / "v21", tmp_path / "v21")


@pytest.fixture
def v30(tmp_path):
    return shutil.copytree(DATA / "v30", tmp_path / "v30")


@pytest.fixture(params=["v21", "v30"])
def either(request):
    return request.getfixturevalue(request.param)
