"""Work on many files, and a bar that appears only on a terminal and only after a while."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from lazyclip._io.paths import is_url
from lazyclip._runtime.threads import map_remote, run_all

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[float], object]]:
    """Yields the function to call with each amount done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    from tqdm import tqdm

    scaled = total is None or total >= 10_000
    with tqdm(desc=label, total=total, unit=unit, unit_scale=scaled, delay=1, leave=False) as bar:
        yield bar.update


def map_files(
    work: Callable[[T], R], items: Sequence[T], threads: int | None = None, *, under: str = ""
) -> list[R]:
    """Map `work` over files: on the decoding threads, or for URLs on the network's.

    Items are paths or addresses. If they are something else, `under` is the folder of their files.
    """
    places = [under, *(getattr(item, "path", item) for item in items)]
    if any(isinstance(place, str) and is_url(place) for place in places):
        return map_remote(work, items)
    return run_all(work, items, threads)


def for_each_file(
    label: str,
    work: Callable[[T], R],
    items: Sequence[T],
    threads: int | None = None,
    *,
    under: str = "",
) -> list[R]:
    """`map_files`, with a bar."""
    if len(items) <= 1:
        return [work(item) for item in items]
    with progress(label, len(items), "file") as advance:

        def step(item: T) -> R:
            result = work(item)
            advance(1)
            return result

        return map_files(step, items, threads, under=under)
