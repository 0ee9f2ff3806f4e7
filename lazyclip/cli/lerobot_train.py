"""Run LeRobot's trainer, with lazyclip reading the dataset. It takes lerobot-train's arguments."""

from __future__ import annotations

import argparse
import sys
from typing import Any
from unittest.mock import patch

from lazyclip.cli import targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # `run` picks out our options, and leaves the rest to LeRobot.
    parser.add_argument("words", nargs="*", metavar="ARGS")


def _camera_size(text: str) -> tuple[str, tuple[int, int]]:
    camera, _, size = text.rpartition("=")
    return camera, targets.parse_size(size)


def _count_of_bytes(text: str) -> int:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected bytes, such as 8e9; got {text!r}")
    return int(float(text))


def _own_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lazyclip lerobot-train", add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--size",
        type=_camera_size,
        action="append",
        default=[],
        metavar="[CAMERA=]HxW",
        help="resize frames as they are decoded, and save that resize in the policy",
    )
    parser.add_argument(
        "--keep-aspect",
        "--keep_aspect",
        action=argparse.BooleanOptionalAction,
        help="fit frames inside --size and pad them; the default for policies that pad, like pi0",
    )
    parser.add_argument(
        "--cache-bytes",
        "--cache_bytes",
        type=_count_of_bytes,
        default=0,
        metavar="N",
        help="keep up to N bytes of decoded frames, for all workers",
    )
    parser.add_argument(
        "--cache-dir",
        "--cache_dir",
        metavar="FOLDER",
        help="keep them on disk, for all ranks and for later runs",
    )
    parser.add_argument(
        "--allow-misplaced-rows",
        action="store_true",
        help="go on where a video has spare frames and nothing says which they are",
    )
    return parser


def run(arguments: argparse.Namespace) -> int:
    parser = _own_parser()
    ours, theirs = parser.parse_known_args(arguments.words)
    if {"-h", "--help"} & set(theirs):
        parser.print_help()
    from lazyclip._lerobot.drop_in.trainer import TrainingRun

    options: dict[str, Any] = vars(ours)
    training = TrainingRun(dict(options.pop("size")), options.pop("keep_aspect"), options)
    with patch.object(sys, "argv", [sys.argv[0], *theirs]):
        training.run()
    return 0
