"""Rules that choose frames, and loaders that decode only those."""

from lazyclip.sampling.clips import to_model_input
from lazyclip.sampling.content import importance_indices, scene_indices, scene_starts
from lazyclip.sampling.loaders import decode_video_frames, load_video
from lazyclip.sampling.results import SampledVideo, VideoInfo, VideoMetadata
from lazyclip.sampling.rules import (
    default_sample_indices_fn,
    dense_indices,
    fixed_rate_indices,
    plan_frame_indices,
    sample_frames,
    segment_indices,
    uniform_indices,
)
from lazyclip.transforms.augment import AugmentClipTransform

__all__ = [
    "AugmentClipTransform",
    "SampledVideo",
    "VideoInfo",
    "VideoMetadata",
    "decode_video_frames",
    "default_sample_indices_fn",
    "dense_indices",
    "fixed_rate_indices",
    "importance_indices",
    "load_video",
    "plan_frame_indices",
    "sample_frames",
    "scene_indices",
    "scene_starts",
    "segment_indices",
    "to_model_input",
    "uniform_indices",
]
