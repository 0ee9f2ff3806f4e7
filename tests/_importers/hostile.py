"""Gives the converter absurd and mutated sources, under a hard limit on memory.

python -m tests._importers.hostile limits FOLDER
python -m tests._importers.hostile fuzz FOLDER FIRST_SEED COUNT
"""

import json
import random
import re
import resource
import shutil
import struct
import sys
import time
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from lazyclip import LazyClipError, convert_to_lerobot
from lazyclip._importers import tfrecord
from tests._importers import recorded

LIMIT = "over the limit"
ODD_VALUES = [-1, 0, 1, 7, 10**9, 10**30, 1.5, "", "x", "-1", "3", "1000000000", None, [], {}, True]
ODD_VALUES += ["float16", "uint64", "bool", "string", "object", "zlib", "bytes", [1], ["2", "2"]]


def edited(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def declaring(name, shape):
    def make(folder):
        import h5py

        with h5py.File(recorded.aloha(folder, [2]) / "episode_0.hdf5", "a") as file:
            dtype = file.pop(name).dtype
            file.create_dataset(name, shape, dtype, chunks=(1, *(min(n, 64) for n in shape[1:])))
        return folder

    return make


def zarr_with(array, **fields):
    def make(folder):
        edited(recorded.pusht(folder) / array / ".zarray", lambda about: about.update(fields))
        return folder

    return make


def rlds_with(file, change):
    def make(folder):
        edited(recorded.rlds(folder) / "1.0.0" / file, change)
        return folder

    return make


def minari_with_a_billion(folder):
    folder.mkdir()
    (folder / "metadata.json").write_text(json.dumps({"total_episodes": 10**9, "total_steps": 1}))
    return folder


def huge_png(folder):
    data = bytearray(recorded.encoded(recorded.frames([0])[0], "PNG"))
    data[16:24] = struct.pack(">II", 16385, 8192)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    rows = np.frombuffer(bytes(data) * 2, "u1").reshape(2, -1)
    path = recorded.aloha(folder, [2]) / "episode_0.hdf5"
    return recorded.hdf5(path, {"observations/images/cam_high": rows})


def nested_deeply(folder):
    (recorded.rlds(folder) / "1.0.0/features.json").write_text('{"a":' * 100_000)
    return folder


def pose(features):
    step = features["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    seen = step["featuresDict"]["features"]["observation"]["featuresDict"]["features"]
    return seen["pose"]["tensor"]


def train(**fields):
    return lambda info: info["splits"][0].update(fields)


# Each with what its refusal must say.
HUGE = {
    "1e9 actions": (declaring("action", (10**9, 14)), LIMIT),
    "1e13 actions": (declaring("action", (10**13, 14)), LIMIT),
    "actions within the limit": (declaring("action", (10**7, 14)), "never written"),
    "frames": (declaring("observations/images/cam_low", (2, 30000, 30000, 3)), LIMIT),
    "frames just too large": (declaring("observations/images/cam_low", (2, 16385, 8192)), LIMIT),
    "an image": (huge_png, LIMIT),
    "episode_ends": (zarr_with("meta/episode_ends", shape=[10**9]), LIMIT),
    "a chunk": (zarr_with("data/state", chunks=[10**9, 5]), LIMIT),
    "total_episodes": (minari_with_a_billion, LIMIT),
    "shardLengths": (rlds_with("dataset_info.json", train(shardLengths=["1000000000"])), LIMIT),
    "a template": (
        rlds_with("dataset_info.json", train(filepathTemplate="{SPLIT:>2000000000}")),
        "lacks",
    ),
    "a tensor": (
        rlds_with("features.json", lambda f: pose(f)["shape"].update(dimensions=["1000000000"])),
        LIMIT,
    ),
    "nesting": (nested_deeply, "Restore"),
}


def limits(folder):
    """For each case: its refusal, the CPU seconds, and the most that memory had grown by then."""
    sources = {case: make(folder / f"case{n}") for n, (case, (make, _)) in enumerate(HUGE.items())}
    outcomes, before = {}, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for case, source in sources.items():
        start = time.process_time()
        try:
            convert_to_lerobot(source, folder / "out", fps=10)
            raise AssertionError(f"{case} was converted")
        except LazyClipError as error:
            assert re.search(HUGE[case][1], str(error), re.I), f"{case}: {error}"
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
            outcomes[case] = str(error), time.process_time() - start, grown / 1000
    return outcomes


def mutate_json(path, rng):
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    def change(value):
        node, key = rng.choice(list(places(value)))
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice(ODD_VALUES)

    edited(path, change)


def mutate_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    if rng.random() < 0.2:
        return bytes(data[:at])
    data[at : at + rng.choice([1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(data)


def mutate_record(path, rng):
    """With right checksums, so that the change reaches the parser behind them."""
    example = tfrecord.read_example(path, *tfrecord.records(path, 1)[0])
    key = rng.choice(sorted(example))
    values, how = example[key], rng.randrange(4)
    if how == 0:
        example[key] = example[rng.choice(sorted(example))]
    elif how == 1:
        example[key] = values[: rng.randrange(len(values))]
    elif how == 2 and isinstance(values, list):
        values[rng.randrange(len(values))] = mutate_bytes(values[0], rng)
    payload = recorded.payload(example)
    path.write_bytes(recorded.record(mutate_bytes(payload, rng) if how == 3 else payload))


def fuzz(folder, first, count):
    rlds = recorded.rlds(folder / "rlds", depth=True)
    minari, _ = recorded.minari_dataset(folder, pytest.MonkeyPatch(), "arrow")
    sources = [rlds, rlds, recorded.pusht(folder / "pusht.zarr"), minari]
    counts, failures = Counter(), []
    for seed in range(first, first + count):
        rng = random.Random(seed)
        source = sources[seed % 4]
        path = rng.choice(
            sorted(p for p in source.rglob("*") if p.is_file() and p.parent.name not in "01")
        )
        original = path.read_bytes()
        if original.startswith(b"{") and len(original) > 4:
            mutate_json(path, rng)
        elif "val.tfrecord" in path.name:
            mutate_record(path, rng)
        else:
            path.write_bytes(mutate_bytes(original, rng))
        try:
            convert_to_lerobot(source, folder / "out", fps=10, episodes=[2], lossless=True)
            counts["converted"] += 1
        except LazyClipError:
            counts["refused"] += 1
        except Exception:
            failures.append(f"Seed {seed}, {path.name}: {traceback.format_exc(-2)}")
        path.write_bytes(original)
        shutil.rmtree(folder / "out", ignore_errors=True)
    assert not failures, "\n".join(failures)
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (3 << 30),) * 2)
    job, folder, *numbers = sys.argv[1:]
    print(json.dumps({"limits": limits, "fuzz": fuzz}[job](Path(folder), *map(int, numbers))))
