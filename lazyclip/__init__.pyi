# Editors and type checkers read this file, and `__init__.py` imports from it on demand.

from . import distributed as distributed
from . import sampling as sampling
from . import sb3 as sb3
from ._codec.decoders import set_video_decoder_cache_size as set_video_decoder_cache_size
from ._decode.frame_cache import CacheInfo as CacheInfo
from ._importers.convert import convert_to_lerobot as convert_to_lerobot
from ._lerobot.drop_in.dataset import LeRobotDataset as LeRobotDataset
from ._lerobot.metadata import LeRobotMetadata as LeRobotMetadata
from ._sources.catalog import clear_video_decoder_cache as clear_video_decoder_cache
from ._sources.catalog import relocate as relocate
from ._torchrl.augment import AugmentClipTransform as AugmentClipTransform
from ._torchrl.decode import DecodeVideoTransform as DecodeVideoTransform
from ._torchrl.lerobot.buffer import LeRobotReplayBuffer as LeRobotReplayBuffer
from ._torchrl.lerobot.buffer import load_lerobot as load_lerobot
from ._torchrl.pool.loader import PooledLoader as PooledLoader
from ._torchrl.recorder.transform import RecordVideoTransform as RecordVideoTransform
from ._torchrl.saving.save import save_lerobot as save_lerobot
from ._writing.writer import DatasetReport as DatasetReport
from .errors import BackendError as BackendError
from .errors import DamagedVideoError as DamagedVideoError
from .errors import FrameIndexError as FrameIndexError
from .errors import InvalidVideoError as InvalidVideoError
from .errors import LazyClipError as LazyClipError
from .errors import LazyClipWarning as LazyClipWarning
from .errors import UsageError as UsageError
from .errors import VideoAccessError as VideoAccessError
from .errors import VideoChangedError as VideoChangedError
from .errors import VideoNotFoundError as VideoNotFoundError
from .frame_array import FrameArray as FrameArray
from .ref import VideoClipRef as VideoClipRef
from .sampling.loaders import decode_video_frames as decode_video_frames
from .sampling.loaders import load_video as load_video
from .sampling.results import SampledVideo as SampledVideo
from .sampling.results import VideoInfo as VideoInfo
from .sampling.results import VideoMetadata as VideoMetadata

__version__: str
