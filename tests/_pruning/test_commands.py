"""`lazyclip inspect` says who holds a recording, and `lazyclip prune` frees what is chosen."""

import json
import re
import socket

import pytest
from torchrl.data import LazyMemmapStorage

from tests._torchrl.recorder.rollouts import buffer, check, videos
from tests._torchrl.recorder.training import SEGMENT, killed_after, pruned, train

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:The buffer is writing over")

UNPRUNED, ELSEWHERE = "left no word to prune", "may still be going, on node-2"
MEMMAP, RUNNING = "the memmap storage in", "a running buffer, which prunes"


@pytest.fixture
def running(tmp_path):
    """A buffer, in a folder that has every kind of holder, and segments that nobody holds."""
    folder = tmp_path / "videos"

    def ended():
        train(plain := buffer(folder, 50, segment_frames=SEGMENT)[0], 0, 2)
        storage = LazyMemmapStorage(50, scratch_dir=tmp_path / "rows")
        train(mapped := pruned(folder, storage=storage)[0], 100, 2)
        train(rb := pruned(folder)[0], 200, 2)
        rb.dumps(tmp_path / "checkpoint")
        train(rb, 400, 4)
        socket.gethostname = lambda: "node-2"
        train(elsewhere := pruned(folder, grace_seconds=0)[0], 800, 2)
        return plain, mapped, rb, elsewhere

    train(rb := pruned(folder)[0], 600, 2)
    killed_after(ended)
    return rb


def holders(command, folder):
    """By a part of the reason: the holder's name, and its files."""
    found = {}
    for video in json.loads(command("inspect", "--json", folder)):
        for name, why in video["held_by"].items():
            for reason in UNPRUNED, ELSEWHERE, MEMMAP, RUNNING:
                if reason in why:
                    found.setdefault(reason, (name, set()))[1].add(video["path"])
    return found


def test_inspect_shows_the_size_and_who_holds_how_much(tmp_path, command, running):
    said = command("inspect", tmp_path / "videos")

    assert f"has {len(videos(tmp_path / 'videos'))} segment(s)" in said
    for reason in UNPRUNED, ELSEWHERE, MEMMAP, RUNNING, "prune --delete":
        assert re.search(rf"^\S+( +[\d.]+ ?k?B){{2}}  .*{reason}", said, re.MULTILINE), said


def test_prune_only_says_what_it_would_do(tmp_path, command, running):
    before = sorted(tmp_path.rglob("*"))
    said = command("prune", tmp_path, "--ended")
    assert sorted(tmp_path.rglob("*")) == before and "Nothing was changed" in said

    planned = re.search(r"Would delete (.*), and keep", said)[1]
    assert f"Deleted {planned}" in command("prune", tmp_path, "--ended", "--delete")


def test_prune_frees_what_is_chosen_and_nothing_else(tmp_path, command, running):
    folder = tmp_path / "videos"
    held = holders(command, folder)
    for options, released in (
        ([], []),
        (["--ended"], [UNPRUNED]),
        (["--release", held[ELSEWHERE][0]], [ELSEWHERE]),
        (["--release", held[MEMMAP][0]], [MEMMAP]),
    ):
        before = videos(folder)
        command("prune", folder, *options, "--delete")
        held = {reason: one for reason, one in held.items() if reason not in released}
        assert set(map(str, videos(folder))) == set().union(*(one[1] for one in held.values()))
        assert videos(folder) != before
    check(running[:])


def test_prune_refuses_what_it_can_not_free(tmp_path, command, running):
    folder = tmp_path / "videos"
    before, name = videos(folder), holders(command, folder)[RUNNING][0]

    assert "still running" in command("prune", folder, "--release", name, "--delete", status=1)
    assert "holds nothing" in command("prune", folder, "--release", "x", "--delete", status=1)
    assert "not a local folder" in command("prune", tmp_path / "none", status=1)
    assert videos(folder) == before


@pytest.mark.parametrize("given", [".", "checkpoint", "checkpoint/storage/lazyclip-frames"])
def test_prune_never_breaks_a_checkpoint(tmp_path, command, running, given):
    command("prune", tmp_path / given, "--ended", "--delete")
    rb, _ = buffer(None, 50)
    rb.loads(tmp_path / "checkpoint")

    check(rb[:])
