"""RLDS as TensorFlow Datasets writes it: shards of records, each of which is a whole episode."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers import arrays, tfrecord
from lazyclip._importers.arrays import LazyArray
from lazyclip._importers.source import Reading, SourceDataset, only, stamp, unreadable
from lazyclip._io.files import read_json
from lazyclip._writing import pixels
from lazyclip._writing.episode import Entry, Episode
from lazyclip.errors import InvalidVideoError

LAST_STEPS = ("auto", "observation", "row")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")
_KEPT_AS_ROW = (
    "A step that is marked as the last has a reward, which by the RLDS standard it can't have, so "
    "it is kept as a row. --last-step observation takes it for the final observation."
)
_KEPT_AS_FINAL = (
    "The last step is kept as the final observation, without its action, as the RLDS standard "
    "says. If that action is real, convert with --last-step row."
)

Leaves = dict[str, dict[str, Any]]


def find(path: Path, reading: Reading) -> SourceDataset | None:
    near = [path / "dataset_info.json", *sorted(path.glob("*/dataset_info.json"))]
    found = only(
        [p for p in near if p.is_file() and p.with_name("features.json").exists()], "datasets"
    )
    if found is None:
        return None
    info, features = read_json(str(found)), read_json(str(found.with_name("features.json")))
    described = features.get("featuresDict", {}).get("features", {})
    if (
        "sequence" not in described.get("steps", {})
        or info.get("fileFormat", "tfrecord") != "tfrecord"
    ):
        raise InvalidVideoError(
            f"{found.parent} is a dataset of TensorFlow Datasets, but not RLDS episodes in "
            f"TFRecord files: its format is {info.get('fileFormat')}, and its features are "
            f"{list(described) or 'in a layout from before version 4.5'}."
        )
    steps = dict(_leaves(described.pop("steps")["sequence"]["feature"], ""))
    constants = dict(_leaves({"featuresDict": {"features": described}}, ""))
    load = partial(_load, steps, constants, reading.last_step)
    entries, shards = [], []
    for split in info["splits"]:
        for number, count in enumerate(map(int, split["shardLengths"])):
            shards.append(shard := found.with_name(_shard_name(info, split, number)))
            held = tfrecord.records(shard) if shard.exists() else []
            mark, splits = stamp(shard), (split["name"],)
            state = f"ends or is damaged after {len(held)} of its {count} records"
            fault = f"the shard {shard} {state if shard.exists() else 'is missing'}"
            if len(held) > count:
                held, fault = [], f"the shard {shard} has {len(held)} records in place of {count}"
            for at in range(count):
                name = f"{split['name']} shard {number} record {at}"
                if at < len(held):
                    entries.append(Entry(name, mark, partial(load, shard, *held[at]), splits))
                else:
                    entries.append(unreadable(name, fault, splits))
    return SourceDataset("RLDS", entries, [shard for shard in shards if shard.exists()])


def _shard_name(info: dict[str, Any], split: dict[str, Any], number: int) -> str:
    index, count = f"{number:05}", f"{len(split['shardLengths']):05}"
    fields = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    fields |= {"SHARD_INDEX": index, "NUM_SHARDS": count, "SHARD_X_OF_Y": f"{index}-of-{count}"}
    return split.get("filepathTemplate", _TEMPLATE).format(**fields)


def _leaves(feature: dict[str, Any], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" not in feature:
        yield path.removesuffix("/"), feature
        return
    for name, child in sorted(feature["featuresDict"].get("features", {}).items()):
        yield from _leaves(child, f"{path}{name}/")


def _values(stored: Any, feature: dict[str, Any], count: int) -> np.ndarray | None:
    """`count` rows, in the shape and dtype that `feature` gives. None if they have no one shape."""
    tensor = feature.get("tensor") or {"dtype": "int64" if "classLabel" in feature else "string"}
    shape = [int(size) for size in tensor.get("shape", {}).get("dimensions", [])]
    if stored is None or -1 in shape or "sequence" in feature:
        return None
    if tensor["dtype"] == "string":
        return None if shape else arrays.objects(stored)
    dtype = np.dtype(tensor["dtype"])
    if (encoding := tensor.get("encoding", "none")) != "none":
        raw = b"".join(map(zlib.decompress, stored) if encoding == "zlib" else stored)
        stored = np.frombuffer(raw, dtype)
    return np.asarray(stored).astype(dtype, copy=False).reshape(count, *shape)


def _float_image(data: bytes) -> np.ndarray:
    """The four bytes of each float are the channels of a PNG."""
    return np.ascontiguousarray(arrays.decode_image(data)).view("<f4")


def _load(
    steps: Leaves, constants: Leaves, last_step: str, shard: Path, offset: int, size: int
) -> Episode:
    example = tfrecord.read_example(shard, offset, size)
    count = _count(example, steps)
    found: dict[str, Any] = {
        key: _values(example.get(f"steps/{key}"), f, count) for key, f in steps.items()
    }
    never = np.zeros(count, bool)
    last, terminal = (found.get(key, never) for key in ("is_last", "is_terminal"))
    reward = found.get("reward")
    notes, has_final = [], last_step == "observation"
    if last_step == "auto" and count > 1 and np.any(last[-1]):
        has_final = reward is None or not reward[-1].any()
        notes.append(_KEPT_AS_FINAL if has_final else _KEPT_AS_ROW)
    episode = Episode(length := count - has_final, has_final, notes=notes)
    for key, values in found.items():
        name, image = key.replace("/", "."), steps[key].get("image")
        short = name.removeprefix("observation.")
        if values is None or (image and _too_deep(image)):
            arrays.leave_out(episode, name, "LeRobot has no column of its shape or kind")
        elif image:
            decode = _float_image if image.get("dtype") == "float32" else arrays.decode_image
            # Floats of one channel are distances, or something else that must stay exact.
            unmarked = decode is _float_image and not pixels.is_depth(short)
            named = "_".join([short, "depth"]) if unmarked else short
            arrays.add_images(episode, named, LazyArray.of(values), decode)
        elif short != name and values.dtype != object:
            arrays.add_observation(episode, short, LazyArray.of(values))
        elif short in _INSTRUCTIONS and values.dtype == object and not any(episode.tasks):
            episode.tasks = [arrays.text(value) for value in values[:length]]
        else:
            arrays.add_column(
                episode, "next.reward" if key == "reward" else name, LazyArray.of(values[:length])
            )
    for key, feature in constants.items():
        name, values = key.replace("/", "."), _values(example.get(key), feature, 1)
        if values is None:
            arrays.leave_out(episode, name, "LeRobot has no column of its shape or kind")
        else:
            arrays.add_column(episode, name, LazyArray.of(values.repeat(length, 0)))
            if name.rpartition(".")[2] in _INSTRUCTIONS and values.dtype == object:
                episode.tasks = episode.tasks if any(episode.tasks) else arrays.text(values[0])
    # A step's flags describe its observation, which the row before it led to.
    ended, terminated = (np.ravel(flag)[has_final:].astype(bool) for flag in (last, terminal))
    episode.columns["next.done"] = ended | terminated
    episode.columns["next.terminated"] = terminated
    episode.columns["next.truncated"] = ended & ~terminated
    return episode


def _too_deep(image: dict[str, Any]) -> bool:
    """Pillow would narrow 16-bit colour to 8."""
    channels = image.get("shape", {}).get("dimensions", ["3"])[-1]
    return image.get("dtype") == "uint16" and int(channels) != 1


def _count(example: dict[str, Any], steps: Leaves) -> int:
    for key, feature in steps.items():
        shape = feature.get("tensor", {}).get("shape", {}).get("dimensions")
        if not shape and "sequence" not in feature:  # One item for each step.
            return len(example[f"steps/{key}"])
    raise KeyError("steps/is_first")
