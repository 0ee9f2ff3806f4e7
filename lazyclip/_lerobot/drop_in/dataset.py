"""`LeRobotDataset`. It imports LeRobot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lazyclip._lerobot.drop_in import lerobot_private
from lazyclip._lerobot.drop_in.reader import DatasetReader
from lazyclip.errors import UsageError


class LeRobotDataset(lerobot_private.LeRobotDataset):
    """LeRobot's `LeRobotDataset`, with the same arguments and items, read by lazyclip.

    Args:
        size: `(height, width)` to resize video frames to as they are decoded, before
            `image_transforms`; or a dict of that by camera.
    """

    _size: Any = None

    def __init__(
        self,
        *args: Any,
        size: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._size = size
        super().__init__(*args, **kwargs)
        if not isinstance(vars(self).get("reader"), DatasetReader):
            raise lerobot_private.changed("its LeRobotDataset made no reader")

    @property
    def reader(self) -> DatasetReader | None:
        return self.__dict__["reader"]

    @reader.setter
    def reader(self, reader: Any) -> None:
        # LeRobot offers no way to choose the reader of its default format, and goes on to use
        # the very object that it assigns here. So that object becomes one of ours.
        if type(reader) is lerobot_private.DatasetReader:
            DatasetReader.adopt(reader, self._size)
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
