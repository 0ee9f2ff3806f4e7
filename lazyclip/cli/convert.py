"""Convert HDF5, RLDS, Zarr or Minari episodes to a LeRobot dataset with video.

It knows robomimic, LIBERO, ALOHA, RoboTwin, RLDS, the Zarr of Diffusion Policy and UMI, and
Minari. By default each gives what its own loader gives a policy. Start with --dry-run. The source
is never touched; run the same command again to resume.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import shlex
from itertools import chain
from pathlib import Path

import numpy as np

from lazyclip._decode.reader import Reader
from lazyclip._importers.convert import Converted, convert
from lazyclip._importers.rlds import LAST_STEPS
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.extension import EXTENSION_PATH
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._runtime.threads import run_all
from lazyclip._writing import kinds, sheet
from lazyclip._writing.episode import CAMERAS
from lazyclip.cli import targets
from lazyclip.cli.units import per_second, print_table, size_text

_EPISODES_TIMED, _BATCH = 16, 32
_LONGEST_LIST_SHOWN = 1000


def _ranges(text: str) -> list[range]:
    found = [re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", piece.strip()) for piece in text.split(",")]
    ranges = [range(int(m[1]), int(m[2] or m[1]) + 1) for m in found if m]
    if len(ranges) < len(found) or not all(ranges):
        raise argparse.ArgumentTypeError(
            f"expected numbers and ranges, such as 0-9,15; got {text!r}"
        )
    return ranges


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="the dataset's file or folder")
    add("dest", metavar="DEST", help="a new or empty folder")
    add("--fps", type=float, help="steps per second; required unless the source states it")
    add("--lossless", action="store_true", help="keep every pixel exact")
    targets.add_encoding(parser)
    add("--cameras", nargs="+", metavar="NAME", help="keep only these cameras")
    add("--episodes", type=_ranges, metavar="0-9,15", help="keep only these, counted from 0")
    add("--state", nargs="+", metavar="COLUMN", help="the columns of observation.state")
    add("--action", nargs="+", metavar="COLUMN", help="the columns of action")
    add("--task", metavar="TEXT", help="the instruction, in place of the source's")
    add("--depth", nargs="+", metavar="NAME", help="treat these arrays as depth")
    add("--labels", nargs="+", metavar="NAME", help="keep these exact, and never blend them")
    add("--colour", nargs="+", metavar="NAME", help="treat these as ordinary cameras")
    add("--depth-unit", choices=kinds.DEPTH_UNITS, help="the unit that depth is stored in")
    add("--flip", action="store_true", help="exchange top and bottom, in place of a default turn")
    for option, effect in [
        ("--rotate-180", "turn the frames"),
        ("--swap-red-blue", "exchange those channels"),
        ("--shift-rows", "pair each observation with the next row's action"),
    ]:
        add(option, action=argparse.BooleanOptionalAction, help=f"{effect}; by default, by format")
    add(
        "--last-step",
        choices=LAST_STEPS,
        default="auto",
        help="what the last step of an RLDS episode is: the final observation, or a row",
    )
    add("--skip-damaged", action="store_true", help="leave out episodes that can't be read")
    add("--fill-absent-chunks", action="store_true", help="read missing chunks as their fill value")
    add("--dry-run", action="store_true", help="only print the mapping and save a contact sheet")


def _speeds(converted: Converted) -> tuple[float, float]:
    """Of random steps of the first episodes with all their cameras, on all cores."""
    episodes = [entry.load() for entry in converted.entries[:_EPISODES_TIMED]]
    places = np.array([(n, step) for n, e in enumerate(episodes) for step in range(e.length)])

    def read(place: list[int]) -> object:
        number, step = place
        return [frames.read(step, step + 1) for frames in episodes[number].cameras.values()]

    metadata, cameras = LeRobotMetadata(converted.report.root), list(episodes[0].cameras)
    dataset = Dataset(metadata, np.arange(len(episodes)), cameras, [], shared=False)
    reader, rng = Reader(), np.random.default_rng(0)

    def from_source() -> int:
        return len(run_all(read, rng.choice(places, _BATCH).tolist()))

    def from_dataset() -> int:
        numbers, steps = rng.choice(places, _BATCH).T
        reader.read([dataset.request(camera, numbers, steps) for camera in cameras])
        return _BATCH

    return per_second(from_source), per_second(from_dataset)


def _episodes_argument(root: str, split: str, episodes: list[int]) -> str:
    if len(episodes) <= _LONGEST_LIST_SHOWN:
        return shlex.quote(json.dumps(episodes, separators=(",", ":")))
    code = "import json, sys; print(json.load(open(sys.argv[1]))['splits'][sys.argv[2]])"
    return f'"$(python -c "{code}" {shlex.join([f"{root}/{EXTENSION_PATH}", split])})"'


def run(arguments: argparse.Namespace) -> int:
    asked = {
        name: value for name, value in vars(arguments).items() if name not in ("command", "run")
    }
    asked["episodes"] = arguments.episodes and chain(*arguments.episodes)
    report, source, _ = converted = convert(**asked)
    picture, is_dry = Path(report.root, sheet.NAME), arguments.dry_run
    print_table([("In the source", "In the dataset"), *report.mapping.items()], left=(0, 1))
    episodes = f"{report.episodes:,} episode(s)"
    written = (
        f"Would write {episodes}" if is_dry else f"Wrote {episodes} and {report.steps:,} steps"
    )
    print(f"\n{written} of {source.format} to {report.root}")
    print(f"State:   {', '.join(report.state) or 'none'}")
    print(f"Action:  {', '.join(report.action)}")
    if not is_dry:
        _print_results(converted, arguments)
    if picture.exists():
        print(f"Look at {picture}: are the frames upright, and their colours right?")
    return 0


def _print_results(converted: Converted, arguments: argparse.Namespace) -> None:
    report, source, entries = converted
    features = LeRobotMetadata(report.root).features
    for split, episodes in report.splits.items():
        listed = _episodes_argument(report.root, split, episodes)
        print(f"Split:   {split}: --dataset.episodes={listed}")
    for name, psnr in report.psnr.items():
        exact = not features[name]["info"]["video.crf"]
        measured = f"{psnr:.1f} dB PSNR" if math.isfinite(psnr) else "no loss found"
        quality = "exact" if exact else measured
        resized = " at the new size" * bool(arguments.size)
        print(f"Quality: {name.removeprefix(CAMERAS)}: {quality}{resized}")
    before = sum(file.stat().st_size for file in source.files if file.exists())
    partly = len(entries) < len(source.entries) or arguments.cameras
    change = "for the whole source" if partly else "before"
    ratio = "" if partly else f" ({report.size / before:.3g}x)"
    print(f"Size:    {size_text(before)} {change}, {size_text(report.size)} after{ratio}")
    if Path(report.root, sheet.NAME).exists():
        old, new = _speeds(converted)
        print(f"Speed:   {old:,.0f} random steps/s before, {new:,.0f} after ({new / old:.2g}x)")
