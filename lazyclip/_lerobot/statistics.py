"""LeRobot's statistics of a feature, over its finite values. Pure."""

from __future__ import annotations

import numpy as np

Statistics = dict[str, np.ndarray]

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_RANKS = {"min": 0.0, "max": 1.0} | QUANTILES
# A dataset's quantiles are exact if a feature has no more values than this.
_SAMPLE_VALUES = 1 << 22


def describe(values: np.ndarray) -> Statistics:
    """Of each column of `[N, D]`. "finite" counts the values used; with none, all figures are 0."""
    columns = np.array(values.T, np.float64, order="C")
    finite = np.isfinite(columns)
    count = finite.sum(1)
    columns[~finite] = np.nan
    columns[count == 0] = 0
    moments = {"mean": np.nanmean(columns, 1), "std": np.nanstd(columns, 1), "finite": count}
    ranked = np.nanquantile(columns, list(_RANKS.values()), axis=1, overwrite_input=True)
    return moments | dict(zip(_RANKS, ranked, strict=True))


def pooled(*parts: Statistics | None) -> Statistics:
    """The moments and extremes of several sets of rows together."""
    given = [part for part in parts if part is not None]
    low, high, means, stds, counts = (
        np.array([part[name] for part in given]) for name in ("min", "max", "mean", "std", "finite")
    )
    count = counts.sum(0)
    shares = counts / np.maximum(count, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (stds**2 + (means - mean) ** 2)).sum(0)
    used = (counts > 0) | (count == 0)
    return {
        "min": np.where(used, low, np.inf).min(0),
        "max": np.where(used, high, -np.inf).max(0),
        "mean": mean,
        "std": np.sqrt(variance),
        "finite": count,
    }


def sample(values: np.ndarray, total_rows: int, seed: int) -> np.ndarray:
    """Rows of `[N, D]` for the dataset's quantiles, each of its `total_rows` as likely as any."""
    chance = max(1000, _SAMPLE_VALUES // values.shape[1]) / total_rows
    if chance >= 1:
        return values
    return values[np.random.default_rng(seed).random(len(values)) < chance]
