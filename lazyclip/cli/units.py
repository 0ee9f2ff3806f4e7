"""Sizes, speeds and tables, as people read them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

_SECONDS_TIMED = 0.4


def size_text(count: float) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(count, "B")


def per_second(work: Callable[[], int]) -> float:
    """`work` returns how many things it did. Its first call opens the files, and is not timed."""
    work()
    done, start = 0, time.perf_counter()
    while not done or time.perf_counter() - start < _SECONDS_TIMED:
        done += work()
    return done / (time.perf_counter() - start)


def print_table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> None:
    """The columns numbered in `left` are aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(widths[column]) if column in left else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        print("  ".join(cells).rstrip())
