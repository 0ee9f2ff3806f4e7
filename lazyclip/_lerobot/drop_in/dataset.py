"""`LeRobotDataset`. It imports LeRobot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lazyclip._decode.frame_cache import CacheInfo
from lazyclip._decode.reader import Reader
from lazyclip._io.paths import PathLike
from lazyclip._lerobot.drop_in import lerobot_private
from lazyclip._lerobot.drop_in.reader import DatasetReader
from lazyclip._lerobot.items import with_size
from lazyclip.errors import UsageError


class LeRobotDataset(lerobot_private.LeRobotDataset):
    """LeRobot's `LeRobotDataset`, with the same arguments and items, read by lazyclip.

    Args:
        size: `(height, width)` to resize frames to as they are decoded, before `image_transforms`;
            or a dict of that by camera. Depth takes the nearest sample. `meta.features` then states
            the new size, so don't pass such a dataset to LeRobot's editing tools.
        keep_aspect: Resize to fit inside `size`, and pad with zeros: around the frame if true, as
            pi0 does, or above it and to its left if "top_left", as SmolVLA does.
        cache_bytes: The size of a cache of decoded frames, which all workers share.
        cache_dir: Keep that cache in this folder, for all ranks and jobs, and for later runs.
        allow_misplaced_rows: As in `load_lerobot`.
    """

    _options: Mapping[str, Any] = {}

    def __init__(
        self,
        *args: Any,
        size: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        keep_aspect: bool | str = False,
        cache_bytes: int = 0,
        cache_dir: PathLike | None = None,
        allow_misplaced_rows: bool = False,
        **kwargs: Any,
    ) -> None:
        self._options = {
            "size": size,
            "keep_aspect": keep_aspect,
            "decoder": Reader(cache_bytes=cache_bytes, cache_dir=cache_dir),
            "allow_misplaced": allow_misplaced_rows,
        }
        super().__init__(*args, **kwargs)
        for camera, own in self._reader().sizes.items():
            self.meta.features[camera] = with_size(self.meta.features[camera], own)
        self._options = {}

    def _reader(self) -> DatasetReader:
        reader = vars(self).get("reader")
        if not isinstance(reader, DatasetReader):
            raise lerobot_private.changed("its LeRobotDataset made no reader")
        return reader

    def cache_info(self) -> CacheInfo:
        """The hit rate and the size of the frame cache, over this process and its workers."""
        return self._reader().cache_info()

    @property
    def reader(self) -> DatasetReader | None:
        return self.__dict__["reader"]

    @reader.setter
    def reader(self, reader: Any) -> None:
        # LeRobot offers no way to choose the reader of its default format, and goes on to use
        # the very object that it assigns here. So that object becomes one of ours.
        if type(reader) is lerobot_private.DatasetReader:
            DatasetReader.adopt(reader, **self._options)
        elif reader is not None and not isinstance(reader, DatasetReader):
            storage = self.meta.storage_format
            if storage == "lerobot":
                raise lerobot_private.changed(
                    f"its LeRobotDataset reads through a {type(reader).__name__}"
                )
            raise UsageError(
                f"{self.root} is stored as {storage}, and lazyclip reads parquet and MP4. Use "
                "LeRobot's own class for it."
            )
        self.__dict__["reader"] = reader


LeRobotDataset.__module__ = "lazyclip"  # So that pickles hold the public name.
