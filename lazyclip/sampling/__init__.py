"""Rules that choose frames, and `to_model_input`. The loaders are exported by `lazyclip`."""

from lazyclip._runtime.imports import naming_extras

with naming_extras():
    from lazyclip.sampling.clips import to_model_input
    from lazyclip.sampling.content import importance_indices, scene_indices, scene_starts
    from lazyclip.sampling.rules import (
        default_sample_indices_fn,
        dense_indices,
        fixed_rate_indices,
        plan_frame_indices,
        sample_frames,
        segment_indices,
        uniform_indices,
    )

__all__ = [
    "default_sample_indices_fn",
    "dense_indices",
    "fixed_rate_indices",
    "importance_indices",
    "plan_frame_indices",
    "sample_frames",
    "scene_indices",
    "scene_starts",
    "segment_indices",
    "to_model_input",
    "uniform_indices",
]
