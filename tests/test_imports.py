"""What `import lazyclip` loads, and what works where the heavy libraries are absent or old."""

import importlib
import pickle

import pytest
import torch
from tensordict import TensorDict

import lazyclip
from lazyclip import _old_names
from tests.numbered import TESTS, run_python


def test_importing_loads_nothing_heavy_and_leaves_the_start_method_alone():
    script = """
import sys, lazyclip
print([name for name in ("av", "numpy", "tensordict", "torch", "torchrl") if name in sys.modules])
import multiprocessing
print(multiprocessing.get_start_method(allow_none=True))
"""
    assert run_python(script) == "[]\nNone\n"


@pytest.mark.parametrize("order", ["lazyclip, tensordict", "tensordict, lazyclip"])
def test_importing_is_enough_to_load_references(steps, tmp_path, order):
    steps.memmap(tmp_path / "rows")
    torch.save(steps, tmp_path / "rows.pt")
    script = f"""
import sys, torch, {order}
assert "torchrl" not in sys.modules
saved = torch.load(sys.argv[1] + "/rows.pt", weights_only=True)
mapped = tensordict.TensorDict.load_memmap(sys.argv[1] + "/rows")
from tests.numbered import numbers
print([numbers(rows["frame"][45].decode()) for rows in (saved, mapped)])
"""
    assert run_python(script, tmp_path) == "[105, 105]\n"
    assert isinstance(TensorDict.load_memmap(tmp_path / "rows")["frame"], lazyclip.VideoClipRef)


def test_the_core_works_beside_an_old_torchrl(episodes, tmp_path):
    for name in "tensordict", "torchrl", "torchcodec":
        (tmp_path / f"{name}.py").touch()
        (tmp_path / f"{name}-0.8.1.dist-info").mkdir()
        metadata = f"Name: {name}\nVersion: 0.8.1\n"
        (tmp_path / f"{name}-0.8.1.dist-info" / "METADATA").write_text(metadata)
    script = """
import sys
sys.path.insert(0, sys.argv[1])
import lazyclip, tensordict, torchrl, pytest
from tests.numbered import numbers

frames = lazyclip.decode_video_frames(sys.argv[2], start_frame=3, end_frame=3).array
print(numbers(frames.transpose(0, 3, 1, 2)), lazyclip.LeRobotMetadata(sys.argv[3]).fps > 0)
assert lazyclip.load_video and lazyclip.convert_to_lerobot and lazyclip.sampling
for name in "VideoClipRef", "DecodeVideoTransform", "LeRobotReplayBuffer", "save_lerobot":
    with pytest.raises(ImportError, match=r"0.8.1 is installed. Run: pip install .torchrl>=0.15"):
        getattr(lazyclip, name)
"""
    dataset = TESTS / "data" / "lerobot" / "v30"
    assert run_python(script, tmp_path, episodes[1], dataset) == "[103] True\n"


def test_every_public_name_resolves_and_an_unknown_one_does_not():
    assert all(getattr(lazyclip, name) for name in lazyclip.__all__)
    assert set(lazyclip.__all__) <= set(dir(lazyclip))
    assert not hasattr(lazyclip, "transform")


@pytest.mark.parametrize("module", _old_names.OLD_NAMES)
def test_every_old_name_resolves(module):
    if "drop_in" in module:
        pytest.importorskip("lerobot")
    for name in _old_names.OLD_NAMES[module]:
        found = pickle.loads(f"clazyclip.{module}\n{name}\n.".encode())
        assert callable(found)
    assert not hasattr(importlib.import_module(f"lazyclip.{module}"), "anything_else")
