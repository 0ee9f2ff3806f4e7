"""Joins a dataset's columns and cameras into one tensordict of steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, NonTensorStack, TensorDict

from lazyclip._index.index import Ints
from lazyclip._io import files
from lazyclip._reference import rows as _rows
from lazyclip._sources import images
from lazyclip._sources.address import Address
from lazyclip._sources.depth import address_of as depth_address
from lazyclip.datasets.episodes import Episodes, Key
from lazyclip.datasets.lerobot.depth import image_unit, scale_of
from lazyclip.datasets.lerobot.keys import keys_for, refuse_clashes
from lazyclip.datasets.lerobot.layout import Layout, read_layout
from lazyclip.datasets.lerobot.table import StepTable, is_numeric
from lazyclip.datasets.metadata import LeRobotMetadata, chosen
from lazyclip.errors import InvalidVideoError
from lazyclip.ref import VideoClipRef, from_fields

# Small, and needed to tell steps apart, so `columns=` does not remove them.
_BOOKKEEPING = ("index", "timestamp", "task_index")


def read_steps(
    metadata: LeRobotMetadata,
    episodes: Iterable[int] | None,
    cameras: Sequence[str] | None,
    columns: Sequence[str] | None,
    key_map: Mapping[str, NestedKey] | None,
) -> Episodes:
    features, root = metadata.features, metadata.root
    everything = list(dict.fromkeys([*features, "episode_index", "frame_index", "task"]))
    chosen("key_map", list(key_map or {}), everything, root)
    if columns is None:
        columns = [name for name, feature in features.items() if is_numeric(feature)]
    others = [name for name in everything if name not in metadata.cameras]
    names = chosen("columns", columns, others, root)
    names += [name for name in _BOOKKEEPING if name in features and name not in names]
    layout = read_layout(metadata, episodes=episodes, cameras=cameras)
    layout.raise_faults()
    # From all the names, so that a column's key does not depend on which others are chosen.
    keys = keys_for(everything, key_map or {})
    used = [*layout.cameras, *names, "episode_index", "frame_index", "task"]
    keys = {name: keys[name] for name in used}
    refuse_clashes(keys)

    table = StepTable(layout, [name for name in names if name in features])
    if "task" in names and "task" not in features:
        table.columns["task"] = task_texts(metadata, table.columns["task_index"])
    data = TensorDict(batch_size=[len(table.frames)])
    for camera in layout.cameras:
        data.set(keys[camera], _references(layout, table, camera))
    for name, values in table.columns.items():
        data.set(keys[name], _entry(values, keys[name]))
    return Episodes(data, keys, layout.episodes, layout.lengths, layout.cameras)


def task_texts(metadata: LeRobotMetadata, numbers: Ints) -> np.ndarray:
    tasks = metadata.tasks
    unlisted = (numbers < 0) | (numbers >= len(tasks)) | np.isin(numbers, metadata._unlisted_tasks)
    if (unknown := numbers[unlisted]).size:
        raise InvalidVideoError(
            f"{metadata.root} has steps with the task_index {unknown[0]}, but meta/ lists no "
            "such task. Restore the file of tasks."
        )
    return np.fromiter((tasks[number] for number in numbers.tolist()), object, len(numbers))


def _entry(values: np.ndarray, key: Key) -> Any:
    if values.dtype == object:
        return NonTensorStack(*values)
    # TorchRL gives rewards and flags a last dimension of 1.
    return torch.from_numpy(values[:, None] if key[0] == "next" and values.ndim == 1 else values)


def _references(layout: Layout, table: StepTable, camera: str) -> VideoClipRef:
    """A reference for each step, whose episode is the step's."""
    addresses: list[Address] = []
    if camera in layout.clips:
        clips = layout.clips[camera]
        scale = scale_of(layout.metadata, camera, clips[0].path)
        places, which = _rows.numbered([(clip.address, clip.frames_in_file) for clip in clips])
        first: Ints = np.array([clip.first for clip in clips])
        # The count came from a header. With it, the scan can tell if it numbers frames otherwise.
        for address, frames in places:
            counted = address._replace(extra=frames.to_bytes(4, "little"))
            addresses.append(depth_address(address, frames, scale) if scale else counted)
    else:
        file, first = table.first_rows()
        used, which = np.unique(file, return_inverse=True)
        metadata = layout.metadata
        with files.expecting(f"{metadata.root}/meta/info.json ({camera})"):
            unit = image_unit(metadata.features[camera])
            addresses = [
                images.address_of(table.paths[n], camera, unit, metadata.fps) for n in used
            ]
    which, starts, stops = (
        np.repeat(values, layout.lengths) for values in (which, first, first + layout.lengths)
    )
    return from_fields(_rows.build(addresses, which, starts + table.frames, starts, stops))
