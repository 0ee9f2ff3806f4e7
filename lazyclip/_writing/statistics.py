"""LeRobot's statistics of a feature, for an episode and for a dataset. Pure."""

from __future__ import annotations

import numpy as np

Statistics = dict[str, np.ndarray]

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_RANKS = {"min": 0.0, "max": 1.0} | QUANTILES
# A dataset's quantiles are exact if a feature has no more values than this.
_SAMPLE_VALUES = 1 << 22


def describe(values: np.ndarray) -> Statistics:
    """Of each column of `[N, D]`, over its finite values. "finite" counts those."""
    ordered = np.array(values.T, np.float64, order="C")
    finite = np.isfinite(ordered)
    count = finite.sum(1)
    ordered[~finite] = 0
    mean = ordered.sum(1) / np.maximum(count, 1)
    std = np.sqrt((((ordered - mean[:, None]) * finite) ** 2).sum(1) / np.maximum(count, 1))
    ordered[~finite & (count > 0)[:, None]] = np.inf
    ordered.sort(1)
    places = np.multiply.outer(list(_RANKS.values()), np.maximum(count - 1, 0))
    columns = np.arange(len(ordered))
    low, high = (ordered[columns, edge(places).astype(int)] for edge in (np.floor, np.ceil))
    ranked = low + (high - low) * (places % 1)
    return {"mean": mean, "std": std, "finite": count} | dict(zip(_RANKS, ranked, strict=True))


def pooled(one: Statistics | None, other: Statistics) -> Statistics:
    """The moments and extremes of two sets of rows together."""
    if one is None:
        return {name: values for name, values in other.items() if name not in QUANTILES}
    count = one["finite"] + other["finite"]
    share = other["finite"] / np.maximum(count, 1)
    step = other["mean"] - one["mean"]
    variance = (1 - share) * (one["std"] ** 2 + share * step**2) + share * other["std"] ** 2
    both = {"finite": count, "mean": one["mean"] + share * step, "std": np.sqrt(variance)}
    for name, extreme in (("min", np.minimum), ("max", np.maximum)):
        either = np.where(share == 0, one[name], extreme(one[name], other[name]))
        both[name] = np.where(share == 1, other[name], either)
    return both


def sample(values: np.ndarray, total_rows: int, seed: int) -> np.ndarray:
    """Rows of `[N, D]` for the dataset's quantiles, each of its `total_rows` as likely as any."""
    chance = max(1000, _SAMPLE_VALUES // values.shape[1]) / total_rows
    if chance >= 1:
        return values
    return values[np.random.default_rng(seed).random(len(values)) < chance]
