"""LeRobot's two dataset classes, for reading v2.0, v2.1 and v3.0 where LeRobot is not installed.

Import this module in place of `lerobot.common.datasets.lerobot_dataset`. It needs pyarrow, and
neither tensordict nor TorchRL.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from lazyclip._decode.frame_cache import CacheInfo
from lazyclip._decode.reader import Reader
from lazyclip._io import files
from lazyclip._io.paths import PathLike
from lazyclip._lerobot import hub, items, layout
from lazyclip._lerobot.dataset import Dataset, task_texts
from lazyclip._lerobot.depth import is_depth
from lazyclip._lerobot.metadata import LeRobotMetadata, chosen
from lazyclip.errors import UsageError

__all__ = ["LeRobotDataset", "LeRobotDatasetMetadata"]

_PER_METRE = {"m": 1, "mm": 1000}


class LeRobotDatasetMetadata:
    """The description of a dataset, under the names that LeRobot's v2 releases gave it.

    Args:
        repo_id: An id on the Hub, or a dataset's absolute path or URL. For an id, the copy under
            `HF_LEROBOT_HOME` is read if there is one. Otherwise the Hub is read by URL.
        root: The dataset's folder or URL, in place of looking for `repo_id`.
        revision: A tag, branch or commit on the Hub. By default, the tag that LeRobot reads.

    Attributes:
        root: The folder as an absolute path, or the URL.
        info: The contents of `meta/info.json`.
        fps: Steps per second.
        features: The dtype, shape and names of each column and camera.
        camera_keys: The names of the features that are videos or images.
        video_keys: Of those, the videos.
        image_keys: Of those, the images.
    """

    def __init__(
        self, repo_id: str, root: PathLike | None = None, revision: str | None = None
    ) -> None:
        self._metadata = LeRobotMetadata(hub.locate_id(repo_id, revision) if root is None else root)
        self.repo_id, self.root, self.info = repo_id, self._metadata.root, self._metadata.info
        self.fps = self.info["fps"]
        self.features, self.camera_keys = dict(self._metadata.features), self._metadata.cameras
        self.video_keys = [c for c in self.camera_keys if self.features[c]["dtype"] == "video"]
        self.image_keys = [c for c in self.camera_keys if c not in self.video_keys]
        self._depth_scale = _PER_METRE["mm"]

    @property
    def total_episodes(self) -> int:
        return len(self._metadata.episodes)

    @property
    def total_frames(self) -> int:
        return sum(self._metadata.episode_lengths)

    @functools.cached_property
    def tasks(self) -> dict[int, str]:
        """The text of each task, by its `task_index`."""
        texts, unlisted = self._metadata.tasks, set(self._metadata._unlisted_tasks)
        return {number: text for number, text in enumerate(texts) if number not in unlisted}

    @functools.cached_property
    def episodes(self) -> dict[int, dict[str, int]]:
        """The `episode_index` and `length` of each episode, by its number."""
        pairs = zip(self._metadata.episodes, self._metadata.episode_lengths, strict=True)
        return {number: {"episode_index": number, "length": length} for number, length in pairs}

    @functools.cached_property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """`stats[column][name]`. Colour is from 0 to 1, and depth in the unit of the items."""
        found: dict[str, dict[str, np.ndarray]] = {}
        for column, entry in self._metadata.stats.items():
            scale = self._depth_scale if is_depth(self.features.get(column, {})) else 1
            found[column] = {
                name: values.numpy() * (1 if name == "count" else scale)
                for name, values in entry.items()
            }
        return found


class LeRobotDataset(data.Dataset[dict[str, Any]]):
    """The steps of a dataset as LeRobot's items: flat dicts of tensors, with the text of `task`.

    It pickles to a few kilobytes, and its workers may be forked or spawned.

    Args:
        repo_id: As in `LeRobotDatasetMetadata`, like `root` and `revision`.
        episodes: The episodes to read. By default, all.
        image_transforms: Applied to each item's colour frames, after any resizing.
        delta_timestamps: From the name of a column or camera to offsets in seconds. That entry
            becomes a window that stays inside its episode, with the mask `<name>_is_pad`.
        tolerance_s: How far an offset may lie from a whole number of steps.
        video_backend: Ignored.
        return_uint8: Give colour as uint8, in place of float32 from 0 to 1. It is faster.
        depth_output_unit: "mm" or "m".
        size: `(height, width)` to resize frames to, or a dict of that by camera. `features` then
            states the new size.
        keep_aspect: Resize to fit inside `size`, and pad with zeros: around the frame if true, as
            pi0 does, or above it and to its left if "top_left", as SmolVLA does.
        cache_bytes: The size of a cache of decoded frames, which all workers share.
        cache_dir: Keep that cache in this folder, for all ranks and jobs, and for later runs.
        allow_misplaced_rows: As in `load_lerobot`.

    Attributes:
        meta: Its `LeRobotDatasetMetadata`.
    """

    def __init__(
        self,
        repo_id: str,
        root: PathLike | None = None,
        episodes: Iterable[int] | None = None,
        image_transforms: Callable[[torch.Tensor], Any] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        tolerance_s: float = 1e-4,
        revision: str | None = None,
        *,
        video_backend: str | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        size: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        keep_aspect: bool | str = False,
        cache_bytes: int = 0,
        cache_dir: PathLike | None = None,
        allow_misplaced_rows: bool = False,
    ) -> None:
        if depth_output_unit not in _PER_METRE:
            raise UsageError(f'depth_output_unit must be "mm" or "m", got {depth_output_unit!r}.')
        self.meta = LeRobotDatasetMetadata(repo_id, root, revision)
        self.meta._depth_scale = _PER_METRE[depth_output_unit]
        metadata, cameras = self.meta._metadata, self.meta.camera_keys
        self.repo_id, self.root, self.fps = repo_id, self.meta.root, self.meta.fps
        self.episodes = None if episodes is None else list(episodes)
        self.image_transforms, self.delta_timestamps = image_transforms, delta_timestamps
        self._return_uint8, self._keep_aspect = return_uint8, keep_aspect

        windows = delta_timestamps or {}
        chosen("delta_timestamps", list(windows), list(metadata.features), self.root)
        self._offsets = {
            name: items.offsets_in_steps(name, seconds, metadata.fps, tolerance_s)
            for name, seconds in windows.items()
        }
        sizes = items.sizes_of(size, keep_aspect, cameras, self.root)
        self._reader = Reader(cache_bytes=cache_bytes, cache_dir=cache_dir)
        self._readers = items.readers_for(self._reader, cameras, sizes)
        self.features = self.meta.features
        for camera, own in sizes.items():
            with files.expecting(f"{self.root}/meta/info.json ({camera})"):
                self.features[camera] = items.with_size(self.features[camera], own)

        self._columns = [name for name in metadata.features if name not in cameras]
        self._steps = Dataset(
            metadata,
            layout.select(metadata, self.episodes),
            cameras,
            self._columns,
            shared=True,
            allow_misplaced=allow_misplaced_rows,
        )
        self._steps.check_tasks()
        self.num_episodes, self.num_frames = len(self._steps.lengths), int(self._steps.stops[-1])

    def cache_info(self) -> CacheInfo:
        """The hit rate and the size of the frame cache, over this process and its workers."""
        return self._reader.cache_info()

    def __len__(self) -> int:
        return self.num_frames

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several items, whose frames are decoded together. A `DataLoader` calls this."""
        if not len(indices):
            return []
        steps, here = self._steps, items.locate(self._steps, indices)
        windows, masks = items.windows(steps, self._offsets, *here)
        places = dict.fromkeys(self.features, here) | windows
        batch = {name: items.column(steps, name, *places[name]) for name in self._columns} | masks
        colours = []
        for camera, frames in items.frames(steps, self._readers, places, self._keep_aspect).items():
            if frames.dtype == torch.uint8:
                colours.append(camera)
                batch[camera] = frames if self._return_uint8 else items.from_0_to_1(frames)
            else:
                in_metres = frames.is_floating_point() and is_depth(self.features[camera])
                batch[camera] = frames.float() * (self.meta._depth_scale if in_metres else 1)
        if "task_index" in batch:
            batch["task"] = task_texts(steps.metadata, steps.column("task_index", *here))
        found = items.split(batch)
        if self.image_transforms is not None:
            for item in found:
                item.update({camera: self.image_transforms(item[camera]) for camera in colours})
        return found
