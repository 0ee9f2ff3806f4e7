"""One rule for statistics: those of the finite values, however the rows are divided."""

import numpy as np
import pytest

from lazyclip._lerobot.statistics import describe, pooled

NAN, INF = np.nan, np.inf

# Values: min, max, mean, variance, median, count.
CASES = [
    ([1, 2, 3, 6], (1, 6, 3, 3.5, 2.5, 4)),
    ([1, 2, NAN, 3], (1, 3, 2, 2 / 3, 2, 3)),
    ([INF, -INF, 4, 6], (4, 6, 5, 1, 5, 2)),
    ([-4, -6, NAN, NAN], (-6, -4, -5, 1, -5, 2)),
    ([NAN, INF, NAN, NAN], (0, 0, 0, 0, 0, 0)),
    ([True, False, True, False], (0, 1, 0.5, 0.25, 0.5, 4)),
]
TABLE = np.array([values for values, _ in CASES], np.float32).T
LOW, HIGH, MEAN, VARIANCE, MEDIAN, COUNT = np.array([expected for _, expected in CASES]).T
MOMENTS = {"min": LOW, "max": HIGH, "mean": MEAN, "std": VARIANCE**0.5, "finite": COUNT}


def test_columns_are_described_by_their_finite_values():
    found = describe(TABLE)
    for name, expected in (MOMENTS | {"q50": MEDIAN}).items():
        assert found[name] == pytest.approx(expected), name


@pytest.mark.parametrize("cuts", [[], [1], [2], [3], [1, 2, 3]])
def test_pooling_parts_gives_the_statistics_of_the_whole(cuts):
    found = pooled(None, *map(describe, np.split(TABLE, cuts)))
    for name, expected in MOMENTS.items():
        assert found[name] == pytest.approx(expected), name
