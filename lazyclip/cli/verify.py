"""Decode every frame, check tables against videos, and list all that is wrong.

It also fills the index cache, so that training starts at full speed.
"""

from __future__ import annotations

import argparse
import warnings
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from lazyclip._decode.driver import play
from lazyclip._decode.reader import Reader
from lazyclip._io.progress import progress
from lazyclip._io.source import is_shortage
from lazyclip._lerobot.layout import misplaced, read_layout, select, warn_of
from lazyclip._lerobot.parts import PART_STEPS, PartReader
from lazyclip._lerobot.selection import Selection
from lazyclip._lerobot.transitions import observed
from lazyclip._reference.display import frame_ranges
from lazyclip._reference.rows import group_rows
from lazyclip._runtime.threads import run_all
from lazyclip._sources.frame_source import Video
from lazyclip.cli import targets
from lazyclip.errors import DamagedVideoError, LazyClipError, VideoChangedError

_CHUNK_FRAMES, _CHUNK_IMAGES = 256, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_sources(parser)


def _chunks(video: Video) -> Iterator[list[int]]:
    """Cut a video at entry points. Each chunk is the bounds of its groups of frames."""
    bounds = [0]
    for frame in [*video.index.entry_frames[1:].tolist(), video.length()]:
        bounds.append(frame)
        if frame - bounds[0] >= _CHUNK_FRAMES or frame == video.length():
            yield bounds
            bounds = [frame]


def _failure(video: Video, start: int, stop: int) -> LazyClipError | None:
    try:
        deque(play(video, start, stop), maxlen=0)
    except LazyClipError as error:
        if is_shortage(error):
            raise
        return error
    return None


def _bad_groups(video: Video, bounds: list[int]) -> list[tuple[range, str]]:
    if _failure(video, bounds[0], bounds[-1]) is None:
        return []
    bad = []
    for start, stop in pairwise(bounds):
        if error := _failure(video, start, stop):
            causes = {DamagedVideoError: "damaged", VideoChangedError: "changed since indexed"}
            # What is shown before the damage still decodes.
            ends = range(start + 1, stop + 1)
            whole = bisect_left(ends, True, key=lambda end: bool(_failure(video, start, end)))
            bad.append(
                (range(start + whole, stop), causes.get(type(error), f"unreadable ({error})"))
            )
    return bad


def _check_videos(videos: list[Video]) -> Iterator[str]:
    jobs = [(video, bounds) for video in videos for bounds in _chunks(video)]
    with progress("Decoding", sum(video.length() for video in videos), "frame") as advance:

        def check(job: tuple[Video, list[int]]) -> list[tuple[range, str]]:
            bad = _bad_groups(*job)
            advance(job[1][-1] - job[1][0])
            return bad

        results = run_all(check, jobs)
    frames: dict[tuple[str, str], list[int]] = {}
    for (video, _), bad in zip(jobs, results, strict=True):
        for group, cause in bad:
            frames.setdefault((video.name, cause), []).extend(group)
    for (name, cause), numbers in frames.items():
        yield f"{name}: frames {frame_ranges(np.array(numbers))} are {cause}."
    for video in videos:
        if video.index.truncated:
            yield f"{video.name} is truncated. Only its first {video.length()} frames are whole."


def _culprits(items: list[int], attempt: Callable[[list[int]], object]) -> Iterator[str]:
    """The errors that `attempt` gives. Halving finds each one without trying every item."""
    try:
        attempt(items)
    except LazyClipError as error:
        if len(items) == 1:
            yield str(error)
        else:
            yield from _culprits(items[: len(items) // 2], attempt)
            yield from _culprits(items[len(items) // 2 :], attempt)


def _check_dataset(root: str) -> Iterator[str]:
    try:
        layout = read_layout(root)
    except LazyClipError as error:
        yield str(error)
        return
    yield from (str(fault.error) for fault in layout.faults)
    metadata, pictures = layout.metadata, [c for c in layout.cameras if c not in layout.clips]
    known = {episode for fault in layout.faults for episode in fault.episodes}
    timed = PartReader(metadata, [*layout.clips], [*{"timestamp"} & metadata.features.keys()])
    problems: list[str] = []
    unreadable = {}
    for name in ("tasks", "stats", "splits"):
        try:
            getattr(metadata, name)
        except LazyClipError as error:
            unreadable[name] = str(error)
    yield from unreadable.values()

    def read(episodes: list[int]) -> None:
        selection = Selection(metadata, None, shared=False, episodes=episodes, cameras=pictures)
        steps, following = selection.steps, observed(selection.keys, pictures)
        steps.load_finals([selection.names[key] for key in following])
        ended = np.flatnonzero(steps.has_final)
        for episode, row in (*steps.chunks(), (ended, steps.lengths[ended])):
            for first in range(0, len(row), _CHUNK_IMAGES):
                some = slice(first, first + _CHUNK_IMAGES)
                for camera in pictures:
                    Reader().read([steps.request(camera, episode[some], row[some])])
        if "task_index" in steps.names and "tasks" not in unreadable:
            steps.check_tasks()
        placed = timed.place(select(metadata, episodes))[1]
        problems.extend(str(f.error) for f in placed.faults if known.isdisjoint(f.episodes))
        problems.extend(misplaced(remark) for remark in placed.remarks if remark.doubt)
        warn_of((remark for remark in placed.remarks if not remark.doubt), placed.episodes)

    for _, places in group_rows(np.cumsum(layout.lengths) // PART_STEPS):
        yield from _culprits(layout.episodes[places].tolist(), read)
    yield from problems


def run(arguments: argparse.Namespace) -> int:
    paths, datasets = targets.expand(arguments.sources)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is truncated")  # Listed below.
        opened, errors = targets.open_all(paths)
        videos = list(opened.values())
        problems = [*errors.values(), *_check_videos(videos)]
        for root in datasets:
            problems += _check_dataset(root)
    problems = sorted(set(problems))
    for problem in problems:
        print(problem)
    checked = f"{len(paths):,} video(s), {sum(video.length() for video in videos):,} frames"
    checked += f", {len(datasets)} dataset(s)" if datasets else ""
    print(f"{checked}: {len(problems) or 'no'} problem(s)")
    return 1 if problems else 0
