"""Video in place of pixels in TorchRL replay buffers."""

from lazyclip.datasets import *  # noqa: F403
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
from lazyclip.recording import *  # noqa: F403
from lazyclip.ref import VideoClipRef
from lazyclip.sampling import *  # noqa: F403
from lazyclip.transforms.decode import DecodeVideoTransform
from lazyclip.video.catalog import clear_video_decoder_cache, relocate
from lazyclip.video.decoders import set_video_decoder_cache_size

__all__ = [
    "BackendError",
    "DamagedVideoError",
    "DecodeVideoTransform",
    "FrameIndexError",
    "InvalidVideoError",
    "LazyClipError",
    "LazyClipWarning",
    "UsageError",
    "VideoAccessError",
    "VideoChangedError",
    "VideoClipRef",
    "VideoNotFoundError",
    "clear_video_decoder_cache",
    "relocate",
    "set_video_decoder_cache_size",
]
