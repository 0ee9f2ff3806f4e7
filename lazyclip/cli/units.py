"""Sizes and tables, as people read them."""

from __future__ import annotations

from collections.abc import Collection, Sequence


def size_text(count: float) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(count, "B")


def print_table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> None:
    """The columns numbered in `left` are aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(widths[column]) if column in left else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        print("  ".join(cells).rstrip())
