"""A short run of the model, and proof that it notices each fault that pruning has had."""

import os

import numpy as np
import pytest
from recording import model

from lazyclip import LazyClipError
from lazyclip._reference import seal
from lazyclip.recording import holds, saves
from lazyclip.recording.checkpoints import Checkpoints
from lazyclip.recording.ledger import Ledger
from lazyclip.recording.owner import Owner
from lazyclip.recording.session import Session

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="needs Linux"),
]


@pytest.mark.parametrize("seed", range(2))
def test_nothing_is_lost_or_leaked(tmp_path, seed):
    done = model.live(tmp_path, seed, 200, model.CODECS[seed % 2])
    assert done["segments deleted"] and done["kill"] and done["save"]


def one_run_for_all_copies(relative="", new_run=holds.new_run):
    return relative or new_run()


def all_but_the_newest(found, run, keep):
    return {save.name for save in sorted(found, key=lambda save: save.time)[:-keep]}


def only_at_home(self, needs):
    return {self._home: needs.get(self._home, frozenset())}


def untagged(records):
    return np.full(len(records), seal.GUARD)


UNCOUNTED = property(lambda _: 0, lambda *_: None)

# What is put in the place of what, the actions that are made more likely, and a seed that finds it.
FAULTS = {
    "copies of a recorder are one owner": (holds, "new_run", one_run_for_all_copies, "beside", 0),
    "a save counts as it begins": (saves, "released", all_but_the_newest, "save kill", 1),
    "holds stay in one folder": (Checkpoints, "_with_home", only_at_home, "save restart", 4),
    "a path keeps nothing": (Session, "tie", lambda *_: None, "save", 2),
    "references tear": (seal, "guards", untagged, "kill reopen assign", 11),
    "only the write count is watched": (Owner, "_changed", UNCOUNTED, "assign empty", 0),
    "killed jobs are not cleared up": (Ledger, "prunable_runs", frozenset(), "kill", 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_notices(tmp_path, monkeypatch, fault):
    *replaced, likely, seed = FAULTS[fault]
    monkeypatch.setattr(*replaced, raising=False)
    actions = model.ACTIONS | dict.fromkeys(likely.split(), 25)
    if "empty" in likely:
        actions["prune"] = 0  # Pruning by hand would hide it.

    lost_or_leaked = "does not exist|are missing|leaks|never written|out of range|is wrong"
    with pytest.raises((AssertionError, LazyClipError), match=lost_or_leaked):
        model.live(tmp_path, seed, 200, "delta", actions)
