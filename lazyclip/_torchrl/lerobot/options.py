"""Checks the arguments of a `LeRobotReplayBuffer`, and makes the pieces that they ask for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import unravel_key

from lazyclip._decode.reader import checked_size
from lazyclip._io.paths import PathLike
from lazyclip._lerobot.items import offsets_in_steps
from lazyclip._lerobot.keys import all_names
from lazyclip._lerobot.metadata import LeRobotMetadata, chosen
from lazyclip._lerobot.mixture import Mixture, Windows
from lazyclip._lerobot.transitions import OUTCOMES, Key
from lazyclip._torchrl.decode import DecodeVideoTransform
from lazyclip._torchrl.lerobot.samples import DecodeOntoZeros, as_value
from lazyclip._torchrl.lerobot.torchrl_private import RunSampler, WeightedSampler
from lazyclip.errors import UsageError


def check_sampling(batch_size: int | None, slice_len: Any, weights: Any, sampler: Any) -> None:
    if sampler is not None and (slice_len is not None or weights is not None):
        given = "weights" if slice_len is None else "slice_len"
        raise UsageError(f"{given} makes its own sampler. Pass one or the other.")
    if slice_len is not None and (slice_len < 1 or (batch_size or 0) % slice_len):
        raise UsageError(
            f"batch_size counts steps, so it must be a multiple of slice_len; got "
            f"{batch_size} and {slice_len}."
        )


def datasets_of(root: Any, choices: dict[str, Any]) -> list[tuple[LeRobotMetadata, dict[str, Any]]]:
    """Each dataset, with the choices that apply to it."""
    if isinstance(root, PathLike):
        return [(LeRobotMetadata(root), choices)]
    if not isinstance(root, Sequence) or not root:
        raise UsageError(f"root must be a dataset's path, URL or id, or a list; got {root!r:.80}.")
    items = [dict(item) if isinstance(item, Mapping) else {"root": item} for item in root]
    for item in items:
        if "root" not in item or item.keys() - {"root", *choices}:
            raise UsageError(
                f'A dataset\'s dict needs "root", and may have {list(choices)}; got {list(item)}.'
            )
    found = [LeRobotMetadata(item.pop("root")) for item in items]
    # Each dataset goes through these, so an iterator would serve only the first.
    choices = {k: list(v) if isinstance(v, Iterator) else v for k, v in choices.items()}
    # A name among the shared choices need only be in one of the datasets.
    names = [all_names(metadata) for metadata in found]
    for argument in ("cameras", "columns", "key_map"):
        given = choices[argument]
        if given is not None:
            anywhere = list(dict.fromkeys(name for own in names for name in own))
            asked = chosen(argument, given, anywhere, "the datasets")
            for item, own in zip(items, names, strict=True):
                mine = [name for name in asked if name in own]
                if argument == "key_map":
                    item[argument] = {n: given[n] for n in mine} | dict(item.get(argument) or {})
                else:
                    item.setdefault(argument, mine)
    tasks = choices["tasks"]
    if tasks is not None:
        tasks = [tasks] if isinstance(tasks, str) else list(tasks)
        texts = {task for metadata in found for task in metadata.tasks}
        for item, metadata in zip(items, found, strict=True):
            foreign = texts - set(metadata.tasks)
            item.setdefault("tasks", [task for task in tasks if task not in foreign])
    return [(metadata, choices | item) for metadata, item in zip(found, items, strict=True)]


def _keys_named(
    mixture: Mixture, argument: str, names: Sequence[str], cameras: bool
) -> dict[Key, str]:
    """The keys that the named columns or cameras have, in whichever datasets hold them."""
    pairs = [
        (name, selection.keys[name])
        for selection in mixture.selections
        for name in (selection.steps.cameras if cameras else selection.stored)
        if name != "task"
    ]
    roots = ", ".join(selection.steps.metadata.root for selection in mixture.selections)
    known = list(dict.fromkeys(name for name, _ in pairs))
    chosen(argument, names, known, f"the {'cameras' if cameras else 'columns'} read from {roots}")
    return {key: name for asked in names for name, key in pairs if name == asked}


def windows_of(
    mixture: Mixture, delta_timestamps: Mapping[str, Sequence[float]], tolerance: float
) -> Windows:
    """A window applies to a key, whichever name each dataset has for it."""
    named = _keys_named(mixture, "delta_timestamps", list(delta_timestamps), cameras=False)
    windows = []
    for selection in mixture.selections:
        own = {
            key: selection.names[key] if selection.names[key] in delta_timestamps else name
            for key, name in named.items()
            if key in selection.names
        }
        fps = selection.steps.metadata.fps
        windows.append(
            {k: offsets_in_steps(n, delta_timestamps[n], fps, tolerance) for k, n in own.items()}
        )
    for key in named:
        if len({len(own[key]) for own in windows if key in own}) > 1:
            raise UsageError(f"delta_timestamps gives the key {key} windows of different lengths.")
    return windows


def decoders(mixture: Mixture, size: Any, keep_aspect: bool, options: dict[str, Any]) -> list[Any]:
    """A transform for each size that is wanted."""
    if keep_aspect and not size:
        raise UsageError("keep_aspect says how to resize. Pass size= too.")
    sizes = dict.fromkeys(mixture.cameras, size)
    if isinstance(size, Mapping):
        named = _keys_named(mixture, "size", list(size), cameras=True)
        sizes = {key: size[named[key]] if key in named else None for key in mixture.cameras}
    groups: dict[tuple[Any, bool], dict[Key, Any]] = {}
    first = np.zeros(1, np.int64)
    for key, asked in sizes.items():
        holder = next(selection for selection in mixture.selections if key in selection.names)
        example = as_value(holder.read([key], first, first)[key])
        gaps = key in mixture.missing or (keep_aspect and asked is not None)
        group = groups.setdefault((checked_size(asked), gaps), {})
        group[key] = example
        if key in mixture.following:
            group[("next", *key)] = example
    return [
        DecodeOntoZeros(examples, wanted, keep_aspect, **options)
        if gaps
        else DecodeVideoTransform(in_keys=list(examples), size=wanted, **options)
        for (wanted, gaps), examples in groups.items()
    ]


def check_mixture(mixture: Mixture, transitions: bool, sampler: Any) -> None:
    if getattr(sampler, "fragmented", False) and len(mixture.selections) > 1:
        raise UsageError(
            "With fragmented=True, a slice could join episodes of different datasets that have "
            "one number. Leave it out, or pass slice_len=."
        )
    if transitions and ("next", "reward") in mixture.missing:
        raise UsageError(
            "Only some of the datasets have rewards, and zeros for the rest would be invented. "
            'Name the column of each with key_map={column: ("next", "reward")}, or leave rewards '
            "out with columns=."
        )


def sampler_of(mixture: Mixture, slice_len: int | None, weights: Any, windows: Windows) -> Any:
    selections = mixture.selections
    if weights is not None:
        shares = np.asarray(weights, np.float64)
        if shares.shape != (len(selections),) or not (shares.min() >= 0 < shares.sum() < np.inf):
            raise UsageError(
                f"weights needs a number of 0 or more for each of the {len(selections)} "
                f"dataset(s), and not all 0; got {weights!r:.80}."
            )
        weights = shares.tolist()
    if slice_len is None:
        return WeightedSampler(weights)
    longest = [int(selection.runs.lengths.max()) for selection in selections]
    for selection, steps, weight in zip(selections, longest, weights or [], strict=False):
        if weight and steps < slice_len:
            raise UsageError(
                f"slice_len is {slice_len}, but the longest episode of "
                f"{selection.steps.metadata.root} has {steps} steps."
            )
    if slice_len > max(longest):
        raise UsageError(
            f"slice_len is {slice_len}, but the longest episode has {max(longest)} steps."
        )
    # The sampler marks the end of each slice in these flags, which would replace a window of one.
    marks = all(set(OUTCOMES).isdisjoint(own) for own in windows)
    if marks:
        _refuse_flags_of_agents(mixture)
    return RunSampler(
        weights,
        slice_len=slice_len,
        traj_key=unravel_key(mixture.place_keys[0]),
        truncated_key=("next", "truncated") if marks else None,
    )


def _refuse_flags_of_agents(mixture: Mixture) -> None:
    row = mixture.rows(np.zeros(1, np.int64))
    for key in OUTCOMES:
        shape = getattr(row.get(key), "shape", ())[1:]
        if len(shape) > 1:
            raise UsageError(
                f"TorchRL can't mark the ends of slices in {key}, whose rows are {list(shape)}. "
                "Give such flags other keys with key_map=."
            )
