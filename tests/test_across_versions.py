"""What one environment recorded, checkpointed or indexed gives the same frames in the others.

LAZYCLIP_TEST_PYTHONS lists the other environments' interpreters, separated as in PATH.
"""

import os
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import lazyclip
from lazyclip import VideoClipRef
from tests._torchrl.recorder.rollouts import buffer, rollout
from tests.numbered import AWKWARD, EXPECTED, TESTS, run_python

OTHERS = [python for python in os.getenv("LAZYCLIP_TEST_PYTHONS", "").split(os.pathsep) if python]
FILES = [AWKWARD / name for name, facts in EXPECTED.items() if facts != "error"]
FILES += sorted(set((TESTS / "data" / "pixels").iterdir()) - {TESTS / "data/pixels/expected.npz"})
CODINGS = [("h264", None), ("h264", 20), ("vp9", None), ("vp9", 20), ("ffv1", None)]


def use_cache(folder):
    os.environ["LAZYCLIP_CACHE"] = str(folder)
    lazyclip.clear_video_decoder_cache()
    warnings.simplefilter("ignore", lazyclip.LazyClipWarning)


def recorder(folder, codec, crf):
    keys = ["pixels", "gray", "depth"]
    return buffer(folder / f"{codec}-{crf}", 12, in_keys=keys, codec=codec, crf=crf)[0]


def frames_of(ref):
    """All frames or, where some are damaged, those that decode."""
    with suppress(lazyclip.DamagedVideoError):
        return ref.decode()
    whole = {}
    for number, frame in enumerate(ref):
        with suppress(lazyclip.DamagedVideoError):
            whole[number] = frame.decode()
    return whole


def read(folder):
    """The frames of everything that `store` left in `folder`."""
    refs = torch.load(folder / "references.pt", weights_only=True)
    seen = {name: frames_of(ref) for name, ref in refs.items()}
    for coding in CODINGS:
        rb = recorder(folder, *coding)
        rb.loads(folder / f"checkpoint-{coding}")
        seen[str(coding)] = rb[:].select("pixels", "gray", "depth", ("next", "pixels")).to_dict()
    return seen


def store(folder):
    folder = Path(folder)
    use_cache(folder / "cache")
    refs = {}
    for path in FILES:
        with suppress(lazyclip.BackendError):  # PyAV 15 refuses new extradata.
            refs[path.name] = VideoClipRef.from_file(path)
    torch.save(refs, folder / "references.pt")
    steps = rollout([7, 5])
    steps["gray"] = steps["pixels"][:, 1]
    steps["depth"] = (steps["pixels"][:, :1].int() * 250).to(torch.uint16)
    for coding in CODINGS:
        rb = recorder(folder, *coding)
        rb.extend(steps)
        rb.dumps(folder / f"checkpoint-{coding}")
    torch.save(read(folder), folder / "frames.pt")


def check(own):
    own = Path(own)
    for folder in set(own.parent.iterdir()) - {own}:
        expected = torch.load(folder / "frames.pt")
        assert len(expected) >= len(FILES) + len(CODINGS) - 1
        cache = shutil.copytree(folder / "cache", own / f"cache-of-{folder.name}")
        before = {path: path.stat().st_ino for path in cache.rglob("*")}
        use_cache(cache)
        torch.testing.assert_close(read(folder), expected, rtol=0, atol=0)
        assert {path: path.stat().st_ino for path in cache.rglob("*")} == before, "it scanned again"

        # By its own indexes, too.
        ours = torch.load(own / "frames.pt")
        both = [path.name for path in FILES if path.name in ours and path.name in expected]
        torch.testing.assert_close(
            *({name: seen[name] for name in both} for seen in (ours, expected)), rtol=0, atol=0
        )


@pytest.mark.skipif(not OTHERS, reason="LAZYCLIP_TEST_PYTHONS names no other environment")
@pytest.mark.slow
def test_each_environment_opens_what_the_others_stored(tmp_path):
    pythons = [sys.executable, *OTHERS]
    folders = [tmp_path / str(number) for number in range(len(pythons))]
    for folder in folders:
        folder.mkdir()

    for step in ("store", "check"):
        code = f"import sys, {__name__} as test; test.{step}(sys.argv[1])"
        with ThreadPoolExecutor(2) as pool:
            runs = [
                pool.submit(run_python, code, folder, python=python)
                for python, folder in zip(pythons, folders, strict=True)
            ]
        for run in runs:
            run.result()
