"""RLDS as TensorFlow Datasets writes it: shards of records, each of which is a whole episode."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._importers import arrays, tfrecord
from lazyclip._importers.arrays import LazyArray
from lazyclip._importers.episode import INSTRUCTIONS, SourceEpisode
from lazyclip._importers.limits import MAX_ARRAY_BYTES, MAX_EPISODES
from lazyclip._importers.source import Reading, SourceDataset, only, stamp, unreadable
from lazyclip._io.files import expecting, read_json
from lazyclip._writing import kinds
from lazyclip._writing.episode import STATE, Entry
from lazyclip.errors import InvalidVideoError

LAST_STEPS = ("auto", "observation", "row")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# What LeRobot's ports of RT-1 and of Language Table take for the state, which those lack.
_STATES = ("base_pose_tool_reached", "gripper_closed"), ("effector_translation",)
_NO_COLUMN = "LeRobot has no column of its shape or kind"
_KEPT_AS_ROW = (
    "A step that is marked as the last has a reward, which by the RLDS standard it can't have, so "
    "it is kept as a row. --last-step observation takes it for the final observation."
)
_KEPT_AS_FINAL = (
    "The last step is kept as the final observation, without its action, as the RLDS standard "
    "says. If that action is real, convert with --last-step row."
)

Leaves = dict[str, dict[str, Any]]


def find(path: Path, choices: Reading) -> SourceDataset | None:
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
    load = partial(_load, choices, steps, constants)
    with expecting(str(found)):
        name = str(info["name"])
        counts = [[int(count) for count in split["shardLengths"]] for split in info["splits"]]
        if any(count < 0 for each in counts for count in each):
            raise ValueError("shardLengths has a negative count")
    MAX_EPISODES.check(sum(max(1, count) for each in counts for count in each), str(found))
    entries, shards = [], []
    for split, each in zip(info["splits"], counts, strict=True):
        for number, count in enumerate(each):
            shards.append(found.with_name(_shard_name(info, split, number)))
            entries += _listed(shards[-1], str(split["name"]), number, count, load)
    return SourceDataset("RLDS", entries, list(filter(Path.exists, shards)), name)


def _listed(shard: Path, split: str, number: int, count: int, load: Any) -> list[Entry]:
    held = tfrecord.records(shard, count + 1) if shard.exists() else []
    fault = f"the shard {shard} ends or is damaged after {len(held)} of its {count} records"
    if not shard.exists():
        fault = f"the shard {shard} is missing"
    elif len(held) > count:
        fault = f"the shard {shard} has more records than the {count} that are declared"
        held, count = [], max(1, count)
    entries, mark, splits = [], stamp(shard, shard.with_name("features.json")), (split,)
    for at in range(count):
        name = f"{split} shard {number} record {at}"
        if at < len(held):
            entries.append(Entry(name, mark, partial(load, shard, *held[at]), splits))
        else:
            entries.append(unreadable(name, fault, splits))
    return entries


def _shard_name(info: dict[str, Any], split: dict[str, Any], number: int) -> str:
    index, count = f"{number:05}", f"{len(split['shardLengths']):05}"
    fields = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    fields |= {"SHARD_INDEX": index, "NUM_SHARDS": count, "SHARD_X_OF_Y": f"{index}-of-{count}"}
    # `str.format` would let a template ask for any amount of padding.
    template = split.get("filepathTemplate", _TEMPLATE)
    return re.sub(r"\{(.*?)\}", lambda match: fields[match[1]], template)


def _leaves(feature: dict[str, Any], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" not in feature:
        yield path.removesuffix("/"), feature
        return
    for name, child in sorted(feature["featuresDict"].get("features", {}).items()):
        yield from _leaves(child, f"{path}{name}/")


def _values(key: str, example: dict[str, Any], feature: dict[str, Any], count: int) -> Any:
    """`count` rows, in the shape and dtype that `feature` gives. None if they have no one shape."""
    tensor = feature.get("tensor") or {"dtype": "int64" if "classLabel" in feature else "string"}
    shape = [int(size) for size in tensor.get("shape", {}).get("dimensions", [])]
    if -1 in shape or "sequence" in feature or (tensor["dtype"] == "string" and shape):
        return None
    if tensor.get("optional") and not len(example.get(key, ())):
        return None
    stored = example[key]
    if tensor["dtype"] == "string":
        if not isinstance(stored, list) or len(stored) != count:
            raise InvalidVideoError(
                f"{key} does not have one text or image for each of {count} rows"
            )
        return arrays.objects(stored)
    dtype, encoding = np.dtype(tensor["dtype"]), tensor.get("encoding", "none")
    row_bytes = math.prod(shape) * dtype.itemsize
    MAX_ARRAY_BYTES.check(max(count, len(stored) * (encoding == "zlib")) * row_bytes, key)
    if encoding == "zlib":
        stored = [zlib.decompressobj().decompress(row, max(0, row_bytes) + 1) for row in stored]
    if encoding != "none":
        stored = np.frombuffer(b"".join(stored), dtype)
    if len(stored) != count * math.prod(shape) or dtype.kind not in "biuf":
        raise InvalidVideoError(f"{key} does not hold {count} rows of {dtype} {shape}")
    return np.asarray(stored).astype(dtype, copy=False).reshape(count, *shape)


def _spelled(values: np.ndarray) -> np.ndarray:
    """Language Table's instructions are UTF-8, a byte to an integer, and padded with zeros."""
    if values.dtype.kind not in "iu" or values.ndim != 2 or ((values < 0) | (values > 255)).any():
        return values
    try:
        texts = [row.astype(np.uint8).tobytes().rstrip(b"\0").decode() for row in values]
    except UnicodeDecodeError:
        return values
    # Tokens would be no text.
    return arrays.objects(texts) if all(text.isprintable() for text in texts) else values


def _float_image(data: bytes) -> np.ndarray:
    """The four bytes of each float are the channels of a PNG."""
    return np.ascontiguousarray(arrays.decode_image(data)).view("<f4")


def _add_steps(episode: SourceEpisode, key: str, values: np.ndarray, image: Any) -> None:
    name, origin = key.replace("/", "."), f"steps/{key}"
    short = name.removeprefix("observation.")
    if short in INSTRUCTIONS and episode.add_instruction(origin, _spelled(values)):
        return
    if image is not None and image.get("dtype") == "float32":
        # Floats of one channel are distances, or something else that must stay exact.
        is_named = kinds.suggested_by(short, is_8_bit=False) == kinds.DEPTH
        camera, rows = short if is_named else f"{short}_depth", LazyArray.of(origin, values)
        episode.add_observation(short, rows, camera, kind=kinds.DEPTH, decode=_float_image)
    elif image is not None:
        episode.add_observation(short, LazyArray.of(origin, values), decode=arrays.decode_image)
    elif short != name and values.dtype != object:
        episode.add_observation(short, LazyArray.of(origin, values))
    else:
        rows = LazyArray.of(origin, values[: episode.length])
        episode.add_column("next.reward" if key == "reward" else name, rows)


def _load(
    choices: Reading, steps: Leaves, constants: Leaves, shard: Path, offset: int, size: int
) -> SourceEpisode:
    example = tfrecord.read_example(shard, offset, size)
    count = _count(example, steps)
    found = {key: _values(f"steps/{key}", example, steps[key], count) for key in steps}
    never = np.zeros(count, bool)
    last, terminal = (found.get(key, never) for key in ("is_last", "is_terminal"))
    reward = found.get("reward")
    notes, has_final = [], choices.last_step == "observation"
    if choices.last_step == "auto" and count > 1 and np.any(last[-1]):
        has_final = reward is None or not reward[-1].any()
        notes.append(_KEPT_AS_FINAL if has_final else _KEPT_AS_ROW)
    episode = SourceEpisode(choices, count - has_final, has_final)
    episode.notes += notes
    for key, values in found.items():
        image = steps[key].get("image")
        if values is None or (image and _too_deep(image)):
            episode.leave_out(f"steps/{key}", _NO_COLUMN)
        else:
            _add_steps(episode, key, values, image)
    for key, feature in constants.items():
        name, values = key.replace("/", "."), _values(key, example, feature, 1)
        if values is None:
            episode.leave_out(key, _NO_COLUMN)
            continue
        if name.rpartition(".")[2] in INSTRUCTIONS:
            episode.add_instruction(key, values)
        rows = np.broadcast_to(values, (episode.length, *values.shape[1:]))
        episode.add_column(name, LazyArray.of(key, rows))
    for key in sorted(example.keys() - {*constants, *(f"steps/{key}" for key in steps)}):
        if not key.startswith(tuple(episode.mapping)):  # Or it is a piece of a ragged feature.
            episode.leave_out(key, "features.json does not describe it")
    for number in (2, 3):  # DROID often has only these.
        spare = found.get(f"language_instruction_{number}")
        if spare is not None and any(spare.ravel()):
            episode.add_instruction(f"steps/language_instruction_{number}", spare)
    known = [[f"observation.{name}" for name in names] for names in _STATES]
    episode.state = next((one for one in [[STATE], *known] if {*one} <= episode.columns.keys()), [])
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
