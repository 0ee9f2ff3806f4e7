"""Makes LeRobot's items, a batch at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyclip._decode.reader import Reader, checked_size
from lazyclip._index.index import Ints
from lazyclip._lerobot import layout
from lazyclip._lerobot.dataset import Dataset, task_texts
from lazyclip._lerobot.drop_in import lerobot_private, rows
from lazyclip._lerobot.drop_in.collation import Item
from lazyclip._lerobot.filters import StepRanges
from lazyclip._lerobot.metadata import LeRobotMetadata, chosen
from lazyclip._lerobot.table import is_numeric
from lazyclip._reference.rows import integers, window_at
from lazyclip._runtime import memory
from lazyclip._runtime.threads import run_all
from lazyclip.errors import InvalidVideoError, UsageError, VideoNotFoundError

_OWN_TABLE = (
    "lazyclip's items do not come from hf_dataset, so they would ignore this change to it. Change "
    "the items in a subclass or in collate_fn."
)


class _Opened(NamedTuple):
    steps: Dataset
    runs: StepRanges
    table_order: Ints | None


class DatasetReader(lerobot_private.DatasetReader):
    """Numbers, text and video come from lazyclip.

    Images and nested language columns still come from LeRobot's table, whose Pillow and Arrow
    conversions define their values. Only those, or asking for `hf_dataset`, load that table.
    """

    _opened: _Opened | None
    _decoders: dict[Reader, list[str]]
    _absolute_to_relative_idx: Mapping[int, int] | None

    @classmethod
    def adopt(cls, reader: Any, size: Any) -> None:
        """Turn one of LeRobot's readers, which has loaded nothing yet, into one of these."""
        lacking = [name for name in lerobot_private.READER_STATE if name not in vars(reader)]
        if lacking:
            raise lerobot_private.changed(f"its DatasetReader has no {lacking[0]}")
        meta, root = reader._meta, str(reader.root)
        chosen("delta_timestamps", list(reader.delta_indices or ()), list(meta.features), root)
        sizes = size if isinstance(size, Mapping) else dict.fromkeys(meta.camera_keys, size)
        sizes = {camera: checked_size(own) for camera, own in sizes.items() if own is not None}
        chosen("size", list(sizes), meta.video_keys, f"the videos of {root}")
        cameras: dict[Any, list[str]] = {}
        for camera in meta.video_keys:
            cameras.setdefault(sizes.get(camera), []).append(camera)
        reader.__class__, reader._opened = cls, None
        reader._decoders = {Reader(size=size): names for size, names in cameras.items()}

    def _open(self) -> _Opened:
        if self._opened is None:
            metadata = LeRobotMetadata(Path(self.root))
            if metadata.episodes != list(range(len(metadata.episodes))):
                raise InvalidVideoError(
                    f"{self.root} has gaps in its episodes' numbers, which LeRobot's sampler takes "
                    "for positions. Renumber them, or use LeRobotReplayBuffer."
                )
            asked = None if self.episodes is None else np.unique(self.episodes)
            features, videos = metadata.features, self._meta.video_keys
            names = [n for n, f in features.items() if is_numeric(f) or f["dtype"] == "string"]
            selected = layout.select(metadata, asked)
            steps = Dataset(metadata, selected, videos, names, shared=True, depth_codes=True)
            steps.check_tasks()
            in_table = features.keys() - {*names, *videos}
            self._attach(steps, rows.table_order(self.hf_dataset, steps) if in_table else None)
        assert self._opened is not None
        return self._opened

    def _attach(self, steps: Dataset, table_order: Ints | None) -> None:
        lengths, filtered = steps.lengths, self.episodes is not None
        starts = rows.repair_bounds(self._meta, steps, filtered)
        if filtered:  # LeRobot's own methods use this too, as GR00T's statistics do.
            self._absolute_to_relative_idx = rows.AbsoluteToRelative(starts, lengths)
        runs = StepRanges.of(np.arange(len(lengths)), np.zeros_like(lengths), lengths)
        self._opened = _Opened(steps, runs, table_order)

    def __getstate__(self) -> dict[str, Any]:
        kept = self._opened and (self._opened.steps, self._opened.table_order)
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
        return self._opened.runs.total if self._opened else super().num_frames

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        self._open()
        return self._absolute_to_relative_idx

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        steps, runs, *_ = self._open()
        table = self.__dict__["hf_dataset"]
        if table is not None:
            transform = table.format["format_kwargs"].get("transform")
            if transform is not lerobot_private.hf_transform_to_torch:
                raise UsageError(_OWN_TABLE)
        if not len(indices):
            return []
        positions = integers(indices, "indices")
        outside = positions[(positions < -runs.total) | (positions >= runs.total)]
        if outside.size:
            raise IndexError(f"The dataset has {runs.total} rows, so {outside[0]} is out of range.")
        episode, row = runs.locate(positions % runs.total)

        meta = self._meta
        wanted = dict.fromkeys(meta.features, (episode, row))
        pads = {}
        for name, offsets in (self.delta_indices or {}).items():
            taken, is_pad = window_at(row, offsets, np.zeros_like(row), steps.lengths[episode])
            wanted[name] = episode[:, None], taken
            pads[f"{name}_is_pad"] = torch.from_numpy(is_pad)
        videos = {name: wanted.pop(name) for name in meta.video_keys}
        batch = {name: self._column(name, *where) for name, where in wanted.items()}
        batch |= pads | self._frames(videos)
        batch["task"] = task_texts(steps.metadata, steps.column("task_index", episode, row))

        each = zip(*batch.values(), strict=True)
        items: list[dict[str, Any]] = [Item(zip(batch, item, strict=True)) for item in each]
        cameras, depths = meta.camera_keys, meta.depth_keys
        for item in items:
            lerobot_private.apply_rgb_transforms(item, self._image_transforms, cameras, depths)
            lerobot_private.convert_image_depth_units(
                item, self._image_depth_units, self._depth_output_unit
            )
        return items

    def _column(self, name: str, episode: Ints, row: Ints) -> Any:
        """A value for each item."""
        steps, _, order = self._open()
        feature = self._meta.features[name]
        if feature["dtype"] == "string":
            return steps.column(name, episode, row).tolist()
        if is_numeric(feature):
            # LeRobot casts to the declared type, and makes tensors from Python's numbers.
            values = steps.column(name, episode, row).astype(feature["dtype"], copy=False)
            dtypes = {"b": torch.bool, "f": torch.get_default_dtype()}
            return torch.from_numpy(values).to(dtypes.get(values.dtype.kind, torch.int64))
        places = (np.cumsum(steps.lengths) - steps.lengths)[episode] + row
        places = places if order is None else order[places]
        distinct, which = np.unique(places, return_inverse=True)
        cells = self._column_view(name)[distinct.tolist()][name]
        if row.ndim == 1:
            return [cells[place] for place in which]
        return [torch.stack([cells[place] for place in window]) for window in which]

    def _frames(self, wanted: dict[str, tuple[Ints, Ints]]) -> dict[str, Any]:
        steps, found = self._open().steps, {}
        for decoder, cameras in self._decoders.items():
            decoded = decoder.read([steps.request(camera, *wanted[camera]) for camera in cameras])
            for camera, frames in zip(cameras, decoded, strict=True):
                frames = self._in_lerobots_units(camera, frames)
                # LeRobot leaves the time axis out of a window of one frame.
                shape = (len(wanted[camera][1]), -1, *frames.shape[1:])
                found[camera] = frames.view(shape).squeeze(1)
        return {camera: found[camera] for camera in wanted}

    def _in_lerobots_units(self, camera: str, frames: torch.Tensor) -> torch.Tensor:
        is_depth = camera in self._depth_encoder_configs
        if (frames.shape[1], frames.dtype) != ((1, torch.uint16) if is_depth else (3, torch.uint8)):
            raise InvalidVideoError(
                f"{self.root}: info.json says that {camera} is {'not ' * (not is_depth)}depth, but "
                f"its frames have {frames.shape[1]} channel(s) of {frames.dtype}. Correct its "
                "is_depth_map, or restore the videos."
            )
        if is_depth:
            config = self._depth_encoder_configs[camera]
            return lerobot_private.dequantize_depth_frames(frames, config, self._depth_output_unit)
        if self._return_uint8:
            return frames
        scaled = memory.empty(frames.shape, np.dtype(np.float32))
        pairs = list(zip(frames.numpy(), scaled, strict=True))
        run_all(lambda pair: np.divide(pair[0], np.float32(255), out=pair[1]), pairs)
        return torch.from_numpy(scaled)
