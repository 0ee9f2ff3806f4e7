"""LeRobot's items: flat dicts under its own names. They are made a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lazyclip._decode.padding import TOP_LEFT, read_padded
from lazyclip._decode.reader import Reader, checked_size
from lazyclip._index.index import Ints
from lazyclip._lerobot.collation import Item
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.metadata import chosen
from lazyclip._lerobot.table import is_numeric
from lazyclip._reference.rows import integers, window_at
from lazyclip._runtime import memory
from lazyclip._runtime.threads import run_all
from lazyclip.errors import UsageError

Size = tuple[int, int]
Sizes = Sequence[int] | Mapping[str, Sequence[int]] | None
Places = tuple[Ints, Ints]  # Episodes and rows, as `Dataset.read` takes them.


def offsets_in_steps(name: str, seconds: Any, fps: float, tolerance: float) -> Ints:
    times = torch.as_tensor(seconds, dtype=torch.float64, device="cpu")
    if times.ndim != 1 or not len(times):
        raise UsageError(f"delta_timestamps[{name!r}] must be a list of seconds, got {seconds}.")
    offsets = (times * fps).round()
    between = times[~((offsets / fps - times).abs() <= tolerance)]
    if len(between):
        raise UsageError(
            f"delta_timestamps[{name!r}] has {between[0].item()} s, which is not a whole number "
            f"of steps at {fps:g} fps. Write offsets as steps / {fps:g}, or raise tolerance_s."
        )
    return offsets.long().numpy()


def sizes_of(size: Sizes, keep_aspect: Any, cameras: Sequence[str], root: str) -> dict[str, Size]:
    """The size of each camera that is resized."""
    if keep_aspect not in (False, True, TOP_LEFT):
        raise UsageError(f"keep_aspect must be a bool or {TOP_LEFT!r}, got {keep_aspect!r}.")
    if keep_aspect and not size:
        raise UsageError("keep_aspect says how to resize. Pass size= too.")
    asked = size if isinstance(size, Mapping) else dict.fromkeys(cameras, size)
    chosen("size", list(asked), cameras, f"the cameras of {root}")
    checked = {camera: checked_size(own) for camera, own in asked.items()}
    return {camera: own for camera, own in checked.items() if own is not None}


def with_size(feature: dict[str, Any], size: Size) -> dict[str, Any]:
    """A camera's description, for frames of another size."""
    shape, names = list(feature["shape"]), feature.get("names")
    named_first = isinstance(names, list) and bool(names) and names[0] in ("channel", "channels")
    first = len(shape) == 3 and (named_first or shape[0] <= 4 < shape[2])
    shape[first : first + 2] = size
    resized = feature | {"shape": type(feature["shape"])(shape)}
    if "video.height" in (feature.get("info") or {}):
        resized["info"] = feature["info"] | {"video.height": size[0], "video.width": size[1]}
    return resized


def readers_for(
    reader: Reader, cameras: Iterable[str], sizes: Mapping[str, Size]
) -> dict[Reader, list[str]]:
    """A reader for each size, with its cameras. All share the cache of `reader`."""
    by_size: dict[Size | None, list[str]] = {}
    for camera in cameras:
        by_size.setdefault(sizes.get(camera), []).append(camera)
    return {reader.resized(size): names for size, names in by_size.items()}


def locate(steps: Dataset, indices: Sequence[int]) -> Places:
    positions, stops = integers(indices, "indices"), steps.stops
    total = int(stops[-1])
    outside = positions[(positions < -total) | (positions >= total)]
    if outside.size:
        raise IndexError(f"The dataset has {total} rows, so {outside[0]} is out of range.")
    positions = positions % total
    episode = stops.searchsorted(positions, "right")
    return episode, positions - stops[episode] + steps.lengths[episode]


def windows(
    steps: Dataset, offsets: Mapping[str, Any], episode: Ints, row: Ints
) -> tuple[dict[str, Places], dict[str, torch.Tensor]]:
    """The steps in each window, and the masks of padding."""
    places, masks = {}, {}
    for name, own in offsets.items():
        taken, is_pad = window_at(row, own, np.zeros_like(row), steps.lengths[episode])
        places[name] = episode[:, None], taken
        masks[f"{name}_is_pad"] = torch.from_numpy(is_pad)
    return places, masks


def column(steps: Dataset, name: str, episode: Ints, row: Ints) -> Any:
    """A value for each item."""
    feature, values = steps.metadata.features[name], steps.column(name, episode, row)
    if not is_numeric(feature):
        return values.tolist()
    # LeRobot casts to the declared type, and makes tensors from Python's numbers.
    values = values.astype(feature["dtype"], copy=False)
    if values.dtype.kind in "iu":
        return torch.from_numpy(values.astype(np.int64, copy=False))
    tensor = torch.from_numpy(values)
    return tensor if values.dtype == bool else tensor.to(torch.get_default_dtype())


def frames(
    steps: Dataset,
    readers: Mapping[Reader, list[str]],
    places: Mapping[str, Places],
    keep_aspect: bool | str,
) -> dict[str, torch.Tensor]:
    """Each camera's `[items, C, H, W]`, or `[items, T, C, H, W]`, in the frames' own dtype."""
    found = {}
    for reader, cameras in readers.items():
        requests = [steps.request(camera, *places[camera]) for camera in cameras]
        padded = keep_aspect and reader.size
        decoded = read_padded(reader, requests, keep_aspect) if padded else reader.read(requests)
        for camera, batch in zip(cameras, decoded, strict=True):
            # LeRobot leaves the time axis out of a window of one frame.
            found[camera] = batch.view(len(places[camera][1]), -1, *batch.shape[1:]).squeeze(1)
    return found


def from_0_to_1(colours: torch.Tensor) -> torch.Tensor:
    scaled = memory.empty(colours.shape, np.dtype(np.float32))
    pairs = list(zip(colours.numpy(), scaled, strict=True))
    run_all(lambda pair: np.divide(pair[0], np.float32(255), out=pair[1]), pairs)
    return torch.from_numpy(scaled)


def split(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [Item(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
