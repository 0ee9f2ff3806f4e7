"""Metadata that declares huge sizes, or nonsense, is refused at once. All of it runs in a child."""

import json
import random
import resource
import shutil
import time
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lazyclip import LazyClipError
from lazyclip.lerobot import LeRobotDataset
from tests._torchrl.lerobot.lerobot_samples import DATA, EPISODES_30, edit_info, set_column
from tests.numbered import run_python

DEEP = "[" * 100_000 + "]" * 100_000
ODD = [None, True, -1, 0, 1.5, 1e308, 2**63, 49_000_000, "", "x", "{", [], [[]], {}, {"dtype": 1}]


def append(name, text):
    return lambda root: (root / name).write_text((root / name).read_text() + text)


def in_info(text):
    def change(root):
        info = (root / "meta/info.json").read_text().rstrip()
        (root / "meta/info.json").write_text(f"{info[:-1]}, {text}}}")

    return change


def many_rows(name):
    zeros = pa.repeat(pa.scalar(0, pa.int8()), 2_000_001)
    return lambda root: pq.write_table(pa.table({"episode_index": zeros}), root / name)


# The dataset, its change, and what the refusal must name.
HUGE = [
    ("v21", append("meta/tasks.jsonl", '{"task_index": 49000000, "task": "a"}'), "tasks.jsonl"),
    ("v21", append("meta/episodes.jsonl", '{"episode_index": 6, "length": 1e13}'), "episodes"),
    ("v21", append("meta/episodes.jsonl", '{"episode_index": 6, "length": 49e6}'), "49,000,000"),
    ("v21", append("meta/episodes.jsonl", f'{{"a": {DEEP}}}'), "episodes.jsonl"),
    ("v21", in_info('"data_path": "{episode_index:02000000000d}"'), "data_path"),
    ("v21", in_info('"video_path": "{episode_index:.2000000000f}"'), "video_path"),
    ("v21", in_info('"video_path": "{video_key:>{episode_index}}"'), "video_path"),
    ("v21", in_info('"data_path": "{episode_index.__class__}"'), "data_path"),
    ("v21", in_info(f'"fps": {"9" * 5000}'), "info.json"),
    ("v21", in_info(f'"a": {DEEP}'), "info.json"),
    ("v21", in_info('"features": {}'), "no features"),
    ("v21", in_info('"features": {"a": {"dtype": "video", "shape": 1.5}}'), "info.json (a)"),
    ("v30", lambda root: set_column(root / EPISODES_30, "length", [49_000_000] * 6), "49,000,000"),
    ("v30", many_rows(EPISODES_30), "MAX_EPISODES"),
    ("v30", many_rows("meta/tasks.parquet"), "MAX_EPISODES"),
]


def spoil(value, rng):
    """Replace or delete one entry, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if value[key] and isinstance(value[key], dict | list) and rng.random() < 0.8:
        spoil(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(ODD)


def fuzz(root, rng):
    name = rng.choice(["info.json"] * 3 + sorted(p.name for p in root.glob("meta/*.json*")))
    path = root / "meta" / name
    if name == "info.json":
        edit_info(root, lambda info: spoil(info, rng))
    elif name.endswith(".jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        spoil(lines, rng)
        path.write_text("\n".join(map(json.dumps, lines)))
    else:
        column = rng.choice(pq.read_schema(root / EPISODES_30).names[:16])
        odd = rng.choice([None, -1, 1.5, 1e308, float("nan"), 2**62, 49_000_000, "x", [1]])
        set_column(root / EPISODES_30, column, [odd] * 6)


def refusal(version, change, folder):
    """The message, or None if the dataset reads."""
    root = Path(folder, version)
    if not root.exists():
        shutil.copytree(DATA / version, root)
    shutil.copytree(DATA / version / "meta", root / "meta", dirs_exist_ok=True)
    change(root)
    started = time.process_time()
    try:
        dataset = LeRobotDataset(str(root), size=(8, 8))
        assert dataset[-1] and dataset.meta.stats is not None and dataset.meta._metadata.splits != 0
    except LazyClipError as error:
        return str(error)
    finally:
        assert time.process_time() - started < 5
    return None


def main(folder, seeds):
    warnings.simplefilter("ignore")
    assert refusal("v30", str, folder) is None
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + 500_000_000,) * 2)
    for version, change, named in HUGE:
        assert named in refusal(version, change, folder), named
    refused = 0
    for seed in range(seeds):
        rng = random.Random(seed)
        refused += bool(refusal(("v21", "v30")[seed % 2], lambda at, r=rng: fuzz(at, r), folder))
    print(refused)


def test_huge_and_fuzzed_metadata_gets_lazyclips_own_errors(tmp_path):
    code = f"import sys, {__name__} as tests; tests.main(sys.argv[1], 100)"
    assert 20 < int(run_python(code, tmp_path, timeout=90, MALLOC_ARENA_MAX=1)) < 90
