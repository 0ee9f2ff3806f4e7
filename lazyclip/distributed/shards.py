"""Deals a dataset's episodes out to the ranks of a data-parallel job."""

from __future__ import annotations

import heapq
import os
from collections.abc import Mapping
from typing import Any

import torch.distributed

from lazyclip._reference.rows import integers
from lazyclip.errors import UsageError


def _this_process() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def episodes_for_rank(
    lengths: Any, *, rank: int | None = None, world_size: int | None = None
) -> list[int]:
    """This rank's episodes, ascending. Each episode goes to exactly one rank.

    The split depends on the arguments alone, so ranks agree without talking, now and after a
    restart. Their counts of steps differ by at most the longest episode.

    Args:
        lengths: The steps in each episode: a sequence, or a dict keyed by episode number.
        rank, world_size: By default, those of the process group, or else the ones that
            `torchrun` puts in the environment.
    """
    if rank is None and world_size is None:
        rank, world_size = _this_process()
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(
            f"Pass a rank from 0 to world_size - 1, or neither; got {rank=} and {world_size=}."
        )
    named = isinstance(lengths, Mapping)
    steps = integers(list(lengths.values()) if named else lengths, "lengths")
    if steps.ndim != 1 or (steps < 0).any():
        raise UsageError(f"lengths needs a count of steps for each episode, got {lengths!r:.80}.")
    if (steps > 0).sum() < world_size:
        raise UsageError(
            f"{(steps > 0).sum()} episodes can't be split among {world_size} ranks: one would "
            "have nothing to sample. Use fewer ranks, or give every rank the whole dataset."
        )
    episodes = zip(map(int, lengths) if named else range(len(steps)), steps.tolist(), strict=True)
    loads, mine = [(0, other) for other in range(world_size)], []
    for episode, length in sorted(episodes, key=lambda pair: (-pair[1], pair[0])):
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + length, lightest))
        if lightest == rank:
            mine.append(episode)
    return sorted(mine)
