"""What earlier releases stored must open in this one. Never regenerate a tests/data/*-v1."""

import pickle
import shutil
import struct
import zlib

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

import lazyclip
from lazyclip.cli import main
from tests.numbered import AWKWARD, TESTS, awkward_numbers

V1 = TESTS / "data" / "references-v1"


def from_checkpoint():
    buffer = ReplayBuffer(storage=LazyTensorStorage(5))
    buffer.loads(V1 / "buffer")
    return buffer[torch.arange(5)]


@pytest.mark.parametrize(
    "load",
    [
        lambda: pickle.loads((V1 / "steps.pkl").read_bytes()),
        lambda: torch.load(V1 / "steps.pt", weights_only=True),
        lambda: TensorDict.load_memmap(V1 / "buffer" / "storage").clone(),
        from_checkpoint,
    ],
)
def test_version_1_references_and_transforms(load):
    lazyclip.relocate("/srv/videos" + "/nested-folder" * 20, AWKWARD)
    lazyclip.relocate("/srv/videos", AWKWARD)
    steps, transform = load(), pickle.loads((V1 / "transform.pkl").read_bytes())
    second = steps["frame"][1]

    assert (second.stream, second.out_dtype, second.out_device.type) == (1, torch.float32, "cpu")
    shown = awkward_numbers(transform(steps)["frame"])
    assert shown == [[59, 59], [105, 106], [24, 24], [31, 32], [12, 13]]


def test_a_newer_reference_asks_for_an_upgrade(steps):
    ref = steps["frame"][0].clone()
    body = bytes([3, *ref.record[5:].tolist()])
    ref.record = torch.tensor([*struct.pack("<I", zlib.crc32(body)), *body], dtype=torch.uint8)
    with pytest.raises(lazyclip.UsageError, match="Upgrade lazyclip"):
        ref.decode()


def test_optimize_resumes_from_a_version_1_journal(tmp_path, capsys):
    folder = shutil.copytree(TESTS / "data" / "optimize-v1", tmp_path / "copy")
    before = (folder / "concat_mixed.mp4").read_bytes()

    assert main(["optimize", str(AWKWARD / "concat_mixed.mp4"), str(folder)]) == 0

    assert "1 already there" in capsys.readouterr().out
    assert (folder / "concat_mixed.mp4").read_bytes() == before
