"""Several processes and machines. Ray is imported only by the names that use it."""

from lazyclip._runtime.imports import naming_extras

with naming_extras():
    from lazyclip.distributed.on_ray import RayDecoderPool, index_on_ray
    from lazyclip.distributed.shards import episodes_for_rank

__all__ = ["RayDecoderPool", "episodes_for_rank", "index_on_ray"]
