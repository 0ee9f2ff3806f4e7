import pytest

import lazyclip


@pytest.fixture
def save(tmp_path_factory):
    def saved(steps, **options):
        root = tmp_path_factory.mktemp("saved")
        return lazyclip.save_lerobot(steps, root, **{"fps": 10, "lossless": True} | options).root

    return saved
