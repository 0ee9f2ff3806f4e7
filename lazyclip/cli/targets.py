"""Expands the files, folders and LeRobot roots on a command line into videos and datasets."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import NamedTuple

from lazyclip._io import paths
from lazyclip._io.locate import exists, list_files
from lazyclip._io.progress import for_each_file
from lazyclip._lerobot.layout import read_layout
from lazyclip._sources import catalog
from lazyclip._sources.frame_source import Video
from lazyclip._writing.coding import CRF, KEYFRAME_INTERVAL
from lazyclip.errors import LazyClipError, VideoNotFoundError

# Looked for in folders. A file that is named outright may have any extension.
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".ogv", ".gif"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".mxf", ".nut", ".ivf", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg"),
)
INFO = "/meta/info.json"


class Targets(NamedTuple):
    videos: list[str]
    datasets: list[str]


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a video, a folder of them or a LeRobot root"
    )


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=parse_size, metavar="HxW", help="resize the frames")
    parser.add_argument(
        "--keyframe-interval",
        type=positive,
        default=KEYFRAME_INTERVAL,
        metavar="N",
        help="lower samples faster, higher is smaller (default: %(default)s)",
    )
    parser.add_argument(
        "--crf",
        type=int,
        choices=range(1, 41),
        metavar="1..40",
        help=f"lower is closer to the source (default: {CRF})",
    )


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def is_folder(path: str) -> bool:
    if not paths.is_url(path):
        return os.path.isdir(path)
    if is_video(path.partition("?")[0]):
        return False
    return exists(path.rstrip("/") + INFO) or bool(list_files(path))


def _named_by_metadata(root: str) -> list[str]:
    """The info.json and the videos of a dataset whose store can't list them."""
    clips = read_layout(root).clips.values()
    return [root + INFO, *(clip.path for camera in clips for clip in camera)]


def expand(sources: Sequence[str]) -> Targets:
    videos, datasets = [], []
    for source in map(paths.absolute, sources):
        if not is_folder(source):
            videos.append(source)
            continue
        files = list_files(source)
        if not files and paths.is_url(source):
            files = _named_by_metadata(source.rstrip("/"))
        roots = [path.removesuffix(INFO) for path in files if path.endswith(INFO)]
        found = [path for path in files if is_video(path)]
        if not roots and not found:
            raise VideoNotFoundError(
                f"{source} holds no videos and no LeRobot dataset. Check the path, or name the "
                "files if they have an unusual extension."
            )
        videos += found
        datasets += roots
    return Targets(list(dict.fromkeys(videos)), list(dict.fromkeys(datasets)))


def open_all(videos: Sequence[str]) -> tuple[dict[str, Video], dict[str, str]]:
    """By path: the videos that open, and the errors of the others."""

    def attempt(path: str) -> Video | str:
        try:
            return catalog.describe(path)[1]
        except LazyClipError as error:
            return str(error)

    opened = dict(zip(videos, for_each_file("Indexing", attempt, videos), strict=True))
    errors = {path: error for path, error in opened.items() if isinstance(error, str)}
    return {path: video for path, video in opened.items() if isinstance(video, Video)}, errors


def parse_size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    if not (height.isdecimal() and width.isdecimal() and int(height) and int(width)):
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 224x224; got {text!r}")
    return int(height), int(width)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)
