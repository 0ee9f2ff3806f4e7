"""Video in place of pixels in TorchRL replay buffers."""

from typing import TYPE_CHECKING

from lazyclip._runtime import start_method as _start_method  # Before anything imports TorchRL.

# isort: split
from lazyclip import sampling
from lazyclip._codec.decoders import set_video_decoder_cache_size
from lazyclip._sources.catalog import clear_video_decoder_cache, relocate
from lazyclip.datasets import LeRobotMetadata, LeRobotReplayBuffer, load_lerobot
from lazyclip.datasets.importers.convert import convert_to_lerobot
from lazyclip.datasets.saving.save import save_lerobot
from lazyclip.datasets.writing.writer import DatasetReport
from lazyclip.errors import (
    BackendError,
    DamagedVideoError,
    FrameIndexError,
    InvalidVideoError,
    LazyClipError,
    LazyClipWarning,
    UsageError,
    VideoAccessError,
    VideoChangedError,
    VideoNotFoundError,
)
from lazyclip.loading.loader import PooledLoader
from lazyclip.recording.transform import RecordVideoTransform
from lazyclip.ref import VideoClipRef
from lazyclip.sampling.loaders import decode_video_frames, load_video
from lazyclip.sampling.results import SampledVideo, VideoInfo, VideoMetadata
from lazyclip.transforms.augment import AugmentClipTransform
from lazyclip.transforms.decode import DecodeVideoTransform

__all__ = [
    "AugmentClipTransform",
    "BackendError",
    "DamagedVideoError",
    "DatasetReport",
    "DecodeVideoTransform",
    "FrameIndexError",
    "InvalidVideoError",
    "LazyClipError",
    "LazyClipWarning",
    "LeRobotMetadata",
    "LeRobotReplayBuffer",
    "PooledLoader",
    "RecordVideoTransform",
    "SampledVideo",
    "UsageError",
    "VideoAccessError",
    "VideoChangedError",
    "VideoClipRef",
    "VideoInfo",
    "VideoMetadata",
    "VideoNotFoundError",
    "clear_video_decoder_cache",
    "convert_to_lerobot",
    "decode_video_frames",
    "load_lerobot",
    "load_video",
    "relocate",
    "sampling",
    "save_lerobot",
    "set_video_decoder_cache_size",
]

# Importing this one imports LeRobot, so it is left out of `__all__` until it is asked for.
if TYPE_CHECKING:
    from lazyclip.datasets.drop_in import LeRobotDataset as LeRobotDataset
else:

    def __getattr__(name: str) -> type:
        if name != "LeRobotDataset":
            raise AttributeError(f"module 'lazyclip' has no attribute {name!r}")
        from lazyclip.datasets.drop_in import LeRobotDataset

        _start_method.restore()
        return LeRobotDataset
