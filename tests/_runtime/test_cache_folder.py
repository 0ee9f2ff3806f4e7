"""The folder of indexes and columns is private and bounded, and keeps no dead drafts."""

import os

import pytest

from lazyclip._runtime import cache_folder, files


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYCLIP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_only_its_user_can_read_it(root):
    before = os.umask(0)
    try:
        cache_folder.store("index-1/a", b"secret", alias="index-1/b")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o077 for path in (root, *root.rglob("*"))] == [0] * 4


def test_the_least_recently_used_entries_go_and_long_paths_stay(root, monkeypatch):
    monkeypatch.setenv("LAZYCLIP_CACHE_FOLDER_BYTES", "5000")
    names = ["paths/0", *(f"datasets-2/{number}" for number in range(1, 9))]
    for number, name in enumerate(names):
        assert cache_folder.store(name, bytes(1000))
        os.utime(root / name, (100 if number == 1 else number, number))
    assert [name[-1] for name in names if (root / name).exists()] == list("01678")


def test_drafts_go_once_their_writers_have(root):
    (root / "datasets-1").mkdir(parents=True)
    dead, live = (root / f"datasets-1/.lazyclip-{name}{files.DRAFT}" for name in ("dead", "live"))
    for path in dead, live, root / "datasets-1/old":
        path.touch(0o644)
    with files.locked(live):
        cache_folder.store("index-1/a", b"")
    assert live.exists() and not dead.exists()
    assert not (root / "datasets-1/old").stat().st_mode & 0o077
