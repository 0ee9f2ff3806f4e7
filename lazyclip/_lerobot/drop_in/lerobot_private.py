"""All that the drop-in uses of LeRobot. Importing this fails if that is absent or has changed."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import warnings
from typing import Any

from lazyclip.errors import BackendError, LazyClipWarning

_TESTED = "0.7.1"
# An argument that is not among these would ask for something that our reader does not do.
_READER_ARGUMENTS = {
    *("meta", "root", "episodes", "tolerance_s", "video_backend", "delta_timestamps"),
    *("image_transforms", "return_uint8", "depth_output_unit"),
}
_READER_MEMBERS = (
    *("try_load", "load_and_activate", "get_item", "get_items", "num_frames"),
    *("absolute_to_relative_idx", "_load_hf_dataset", "_column_view"),
)
READER_STATE = (
    *("_meta", "root", "episodes", "delta_indices", "hf_dataset", "_image_transforms"),
    *("_return_uint8", "_depth_output_unit", "_depth_encoder_configs", "_image_depth_units"),
    "_absolute_to_relative_idx",
)

# A mere folder of that name, such as a clone in the working directory, has no origin.
if not getattr(importlib.util.find_spec("lerobot"), "origin", None):
    raise BackendError(
        "LeRobotDataset and lerobot-train need LeRobot, on Python 3.12 or later. Run: "
        f'pip install "lerobot[training]=={_TESTED}"'
    )

VERSION = getattr(importlib.import_module("lerobot"), "__version__", "of unknown version")


def changed(difference: str) -> BackendError:
    return BackendError(
        f"lazyclip can't put its reader inside LeRobot {VERSION}: {difference}. Upgrade lazyclip, "
        f'or run: pip install "lerobot[training]=={_TESTED}"'
    )


def find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"lerobot.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise changed(f"lerobot.{module}.{name} does not import ({error})") from error


LeRobotDataset = find("datasets.lerobot_dataset", "LeRobotDataset")
DatasetReader = find("datasets.lerobot_dataset", "DatasetReader")
hf_transform_to_torch = find("datasets.io_utils", "hf_transform_to_torch")
apply_rgb_transforms = find("datasets.video_utils", "apply_rgb_transforms")
convert_image_depth_units = find("datasets.video_utils", "convert_image_depth_units")
dequantize_depth_frames = find("datasets.video_utils", "dequantize_depth_frames")

others = set(inspect.signature(DatasetReader).parameters) ^ _READER_ARGUMENTS
if others:
    raise changed(f"the arguments of its DatasetReader differ in {sorted(others)}")
lacking = [name for name in _READER_MEMBERS if not hasattr(DatasetReader, name)]
if lacking:
    raise changed(f"its DatasetReader has no {lacking[0]}")
if VERSION.split(".")[:2] != _TESTED.split(".")[:2]:
    warnings.warn(
        f"lazyclip gives the items of LeRobot {_TESTED}, but this is {VERSION}. Compare a few with "
        "those of LeRobot's own class.",
        LazyClipWarning,
        stacklevel=2,
    )
