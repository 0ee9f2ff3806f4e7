"""Decode every frame, check tables against videos, and list all that is wrong.

It also finds NaN and infinity in a dataset's state, actions, rewards and statistics. And it fills
the index cache, so that training starts at full speed.
"""

from __future__ import annotations

import argparse
import warnings
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from lazyclip._decode.driver import play
from lazyclip._io.progress import progress
from lazyclip._io.source import is_shortage
from lazyclip._reference.display import frame_ranges
from lazyclip._runtime.threads import run_all
from lazyclip._sources.frame_source import Video
from lazyclip.cli import targets
from lazyclip.cli.verify_tables import check_dataset
from lazyclip.errors import DamagedVideoError, LazyClipError, VideoChangedError

_CHUNK_FRAMES = 256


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


def run(arguments: argparse.Namespace) -> int:
    paths, datasets = targets.expand(arguments.sources)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is truncated")  # Listed below.
        opened, errors = targets.open_all(paths)
        videos = list(opened.values())
        problems = [*errors.values(), *_check_videos(videos)]
        for root in datasets:
            problems += check_dataset(root)
    problems = sorted(set(problems))
    for problem in problems:
        print(problem)
    checked = f"{len(paths):,} video(s), {sum(video.length() for video in videos):,} frames"
    checked += f", {len(datasets)} dataset(s)" if datasets else ""
    print(f"{checked}: {len(problems) or 'no'} problem(s)")
    return 1 if problems else 0
