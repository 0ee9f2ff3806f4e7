"""Reads the statistics that a dataset states: of all its steps, or of each episode."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from lazyclip._io import files
from lazyclip._lerobot import statistics
from lazyclip._lerobot.counts import whole
from lazyclip.errors import InvalidVideoError, LazyClipWarning

Stats = dict[str, dict[str, torch.Tensor]]


def of_dataset(path: str) -> Stats:
    return _tensors(files.read_json(path), path)


def of_episodes(path: str, episodes: list[int]) -> Stats:
    """Each episode needs an entry. Pooling any other set would give plausible, wrong figures."""
    lines = files.read_json_lines(path, lambda row: (whole(row["episode_index"]), row["stats"]))
    found = dict(lines)
    lacking = [episode for episode in episodes if episode not in found]
    if lacking:
        raise InvalidVideoError(
            f"{path} has no line for episode {lacking[0]}, so the dataset's statistics are "
            "unknown. Restore the file, or compute them from the steps."
        )
    return _tensors(_pooled([found[episode] for episode in episodes]), path)


def _tensors(stats: dict[str, Any], path: str) -> Stats:
    tensors = {
        column: {
            name: torch.from_numpy(np.array(value, np.int64 if name == "count" else np.float32))
            for name, value in entry.items()
        }
        for column, entry in stats.items()
    }
    spoilt = [c for c, e in tensors.items() if not all(v.isfinite().all() for v in e.values())]
    if spoilt:
        warnings.warn(
            f"{path} has null, NaN or infinite statistics for {spoilt}. Compute those from the "
            "steps before normalizing with them.",
            LazyClipWarning,
            stacklevel=5,
        )
    return tensors


def _pooled(episodes: list[dict[str, Any]]) -> dict[str, Any]:
    """The statistics of all steps, from those of each episode."""
    parts: dict[str, list[statistics.Statistics]] = {}
    for episode in episodes:
        for column, entry in episode.items():
            part = {name: np.array(entry[name], float) for name in ("min", "max", "mean", "std")}
            part["finite"] = np.full_like(part["mean"], np.ravel(entry["count"])[0])
            parts.setdefault(column, []).append(part)
    pooled = {column: statistics.pooled(*own) for column, own in parts.items()}
    for entry in pooled.values():
        entry["count"] = entry.pop("finite").ravel()[:1]
    return pooled
