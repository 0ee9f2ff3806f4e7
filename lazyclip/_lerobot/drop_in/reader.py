"""Makes LeRobot's items, a batch at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._codec import geometry
from lazyclip._decode.frame_cache import CacheInfo
from lazyclip._decode.padding import Size, corner_of, fit_inside
from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._lerobot import items, layout
from lazyclip._lerobot.dataset import Dataset, task_texts
from lazyclip._lerobot.drop_in import lerobot_private, rows
from lazyclip._lerobot.metadata import LeRobotMetadata, chosen
from lazyclip._lerobot.table import is_numeric
from lazyclip.errors import InvalidVideoError, UsageError, VideoNotFoundError

_OWN_TABLE = (
    "lazyclip's items do not come from hf_dataset, so they would ignore this change to it. Change "
    "the items in a subclass or in collate_fn."
)


class _Opened(NamedTuple):
    steps: Dataset
    table_order: Ints | None


class DatasetReader(lerobot_private.DatasetReader):
    """Numbers, text, video and resized colour images come from lazyclip.

    Other images and nested language columns still come from LeRobot's table, whose Pillow and Arrow
    conversions define their values. Only those, or asking for `hf_dataset`, load that table.
    """

    _opened: _Opened | None
    _decoders: dict[Reader, list[str]]
    _absolute_to_relative_idx: Mapping[int, int] | None
    # Earlier releases' pickles lack these.
    sizes: Mapping[str, Size] = {}
    _keep_aspect: bool | str = False
    _allow_misplaced = False

    @classmethod
    def adopt(
        cls,
        reader: Any,
        size: Any = None,
        keep_aspect: bool | str = False,
        decoder: Reader | None = None,
        allow_misplaced: bool = False,
    ) -> None:
        """Turn one of LeRobot's readers, which has loaded nothing yet, into one of these.

        `size` may be a function of the cameras' names.
        """
        lacking = [name for name in lerobot_private.READER_STATE if name not in vars(reader)]
        if lacking:
            raise lerobot_private.changed(f"its DatasetReader has no {lacking[0]}")
        meta, root = reader._meta, str(reader.root)
        chosen("delta_timestamps", list(reader.delta_indices or ()), list(meta.features), root)
        size = size(meta.camera_keys) if callable(size) else size
        sizes = items.sizes_of(size, keep_aspect, meta.camera_keys, root)
        decoded = [*meta.video_keys]
        for camera in meta.image_keys:
            shape = meta.features[camera]["shape"]
            if camera in sizes and camera not in meta.depth_keys and 3 in (shape[0], shape[-1]):
                decoded.append(camera)
        reader.__class__, reader._opened = cls, None
        reader.sizes, reader._keep_aspect = sizes, keep_aspect
        reader._allow_misplaced = allow_misplaced
        reader._decoders = items.readers_for(decoder or Reader(), decoded, sizes)

    @property
    def steps(self) -> Dataset:
        return self._open().steps

    def cache_info(self) -> CacheInfo:
        return next((decoder.cache_info() for decoder in self._decoders), CacheInfo())

    def share_cache(self, other: DatasetReader) -> None:
        for ours, theirs in zip(self._decoders, other._decoders, strict=True):
            ours.cache = theirs.cache

    def _open(self) -> _Opened:
        if self._opened is None:
            metadata = LeRobotMetadata(Path(self.root))
            if metadata.episodes != list(range(len(metadata.episodes))):
                raise InvalidVideoError(
                    f"{self.root} has gaps in its episodes' numbers, which LeRobot's sampler takes "
                    "for positions. Renumber them, or use LeRobotReplayBuffer."
                )
            asked = None if self.episodes is None else np.unique(self.episodes)
            features = metadata.features
            cameras = [camera for names in self._decoders.values() for camera in names]
            names = [n for n, f in features.items() if is_numeric(f) or f["dtype"] == "string"]
            steps = Dataset(
                metadata,
                layout.select(metadata, asked),
                [camera for camera in features if camera in cameras],
                names,
                shared=True,
                depth_codes=True,
                allow_misplaced=self._allow_misplaced,
            )
            steps.check_tasks()
            in_table = features.keys() - {*names, *cameras}
            self._attach(steps, rows.table_order(self.hf_dataset, steps) if in_table else None)
        assert self._opened is not None
        return self._opened

    def _attach(self, steps: Dataset, table_order: Ints | None) -> None:
        lengths, filtered = steps.lengths, self.episodes is not None
        starts = rows.repair_bounds(self._meta, steps, filtered)
        if filtered:  # LeRobot's own methods use this too, as GR00T's statistics do.
            self._absolute_to_relative_idx = rows.AbsoluteToRelative(starts, lengths)
        self._opened = _Opened(steps, table_order)

    def __getstate__(self) -> dict[str, Any]:
        kept = self._opened and tuple(self._opened)
        return self.__dict__ | {"_opened": kept, "_absolute_to_relative_idx": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["_opened"]:
            self._attach(*state["_opened"])

    def try_load(self) -> bool:
        """False if files are missing, which makes LeRobot download them."""
        self._opened = self.__dict__["hf_dataset"] = None
        with suppress(VideoNotFoundError):
            self._open()
        return self._opened is not None

    def load_and_activate(self) -> None:
        # After `download_videos=False`, what is missing is an error only once an item is read.
        self.try_load()

    @property
    def hf_dataset(self) -> Any:
        if self.__dict__["hf_dataset"] is None:
            self.__dict__["hf_dataset"] = self._load_hf_dataset()
        return self.__dict__["hf_dataset"]

    @hf_dataset.setter
    def hf_dataset(self, table: Any) -> None:
        if table is not None:
            raise UsageError(_OWN_TABLE)
        self.__dict__["hf_dataset"] = None

    @property
    def num_frames(self) -> int:
        return int(self._opened.steps.stops[-1]) if self._opened else super().num_frames

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        self._open()
        return self._absolute_to_relative_idx

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        steps = self.steps
        table = self.__dict__["hf_dataset"]
        if table is not None:
            transform = table.format["format_kwargs"].get("transform")
            if transform is not lerobot_private.hf_transform_to_torch:
                raise UsageError(_OWN_TABLE)
        if not len(indices):
            return []
        meta, here = self._meta, items.locate(steps, indices)
        windows, masks = items.windows(steps, self.delta_indices or {}, *here)
        places = dict.fromkeys(meta.features, here) | windows
        frames = items.frames(steps, self._decoders, places, self._keep_aspect)
        frames = {camera: self._in_lerobots_units(camera, own) for camera, own in frames.items()}
        batch = {
            name: frames[name] if name in frames else self._column(name, *places[name])
            for name in meta.features
            if name not in meta.video_keys
        }
        batch |= masks | {camera: frames[camera] for camera in meta.video_keys}
        batch["task"] = task_texts(steps.metadata, steps.column("task_index", *here))

        found, cameras, depths = items.split(batch), meta.camera_keys, meta.depth_keys
        for item in found:
            lerobot_private.apply_rgb_transforms(item, self._image_transforms, cameras, depths)
            lerobot_private.convert_image_depth_units(
                item, self._image_depth_units, self._depth_output_unit
            )
        return found

    def _column(self, name: str, episode: Ints, row: Ints) -> Any:
        """A value for each item."""
        steps, order = self._open()
        feature = self._meta.features[name]
        if is_numeric(feature) or feature["dtype"] == "string":
            return items.column(steps, name, episode, row)
        places = (steps.stops - steps.lengths)[episode] + row
        places = places if order is None else order[places]
        distinct, which = np.unique(places, return_inverse=True)
        cells = self._column_view(name)[distinct.tolist()][name]
        if name in self.sizes:
            cells = [self._nearest(cell, self.sizes[name]) for cell in cells]
        if row.ndim == 1:
            return [cells[place] for place in which]
        return [torch.stack([cells[place] for place in window]) for window in which]

    def _nearest(self, image: torch.Tensor, size: Size) -> torch.Tensor:
        """Resize depth, a mask or any other image that is not RGB."""
        inner = fit_inside(image.shape[1], image.shape[2], size) if self._keep_aspect else size
        top, left = corner_of(inner, size, self._keep_aspect)
        margins = (left, size[1] - inner[1] - left, top, size[0] - inner[0] - top)
        resized = torch.from_numpy(geometry.resize(image.numpy(), inner))
        return torch.nn.functional.pad(resized, margins)

    def _in_lerobots_units(self, camera: str, frames: torch.Tensor) -> torch.Tensor:
        is_depth, channels = camera in self._depth_encoder_configs, frames.shape[-3]
        if (channels, frames.dtype) != ((1, torch.uint16) if is_depth else (3, torch.uint8)):
            raise InvalidVideoError(
                f"{self.root}: info.json says that {camera} is {'not ' * (not is_depth)}depth, but "
                f"its frames have {channels} channel(s) of {frames.dtype}. Correct its "
                "is_depth_map, or restore the videos."
            )
        if is_depth:
            config, flat = self._depth_encoder_configs[camera], frames.flatten(0, -4)
            depth = lerobot_private.dequantize_depth_frames(flat, config, self._depth_output_unit)
            return depth.view(frames.shape)
        if camera in self._meta.video_keys:
            return frames if self._return_uint8 else items.from_0_to_1(frames)
        # LeRobot's images are floats, and keep their time axis, whatever is asked of videos.
        is_lone = len((self.delta_indices or {}).get(camera, ())) == 1
        return items.from_0_to_1(frames[:, None] if is_lone else frames)
