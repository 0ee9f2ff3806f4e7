"""A short run of the model, and proof that it notices the faults that it is there for."""

import os

import pytest
import torch

from lazyclip._pruning import private_folder
from lazyclip._pruning.listing import FolderListing
from lazyclip._record import carrying
from lazyclip._torchrl.recorder import checkpoints, editing, rewriting
from lazyclip._torchrl.recorder.storage_recorder import StorageRecorder
from tests._torchrl.recorder import model

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="needs Linux"),
]


@pytest.mark.parametrize("seed", range(2))
def test_a_recorded_buffer_does_what_a_raw_one_does(tmp_path, seed):
    done = model.live(tmp_path, seed, 200, model.CODECS[seed % 2])
    assert done["segments deleted"] and done["kill"] and done["save"]


def all_changed(rows, *_):
    return torch.ones(rows.batch_size, dtype=torch.bool)


def only_the_last_ones_frames(checkpoint, needed, add_files=carrying.add_files):
    for path in checkpoint.glob("lazyclip-frames/pixels-*"):
        path.unlink()
    return add_files(checkpoint, needed)


def nothing(*_):
    return None


# What is put in the place of what, the actions that are made more likely, and a seed that finds it.
FAULTS = {
    "a loader borrows its frames": (checkpoints, "_take_frames", nothing, "save load", 0),
    "a save first drops the old frames": (
        carrying,
        "add_files",
        only_the_last_ones_frames,
        "save kill",
        0,
    ),
    "edits in place are dropped": (editing.ViewStore, "__call__", nothing, "edit", 0),
    "equal frames are recorded again": (rewriting, "changed_rows", all_changed, "write_back", 0),
    "a fork's copy holds nothing": (StorageRecorder, "_recorded", lambda _: {}, "fork", 3),
    "killed jobs are not cleared up": (FolderListing, "abandoned", frozenset(), "kill prune", 0),
    "temporary folders pile up": (private_folder, "_clear_abandoned", nothing, "kill", 0),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_the_model_notices(tmp_path, monkeypatch, fault):
    *replaced, likely, seed = FAULTS[fault]
    monkeypatch.setattr(*replaced)
    actions = model.ACTIONS | dict.fromkeys(likely.split(), 25)

    found = "does not exist|are missing|lacks|carries no|leaks|differs from raw|recorded again"
    with pytest.raises(AssertionError, match=found):
        model.live(tmp_path, seed, 300, "delta", actions)
