"""`convert_to_lerobot`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lazyclip._importers import conversion, formats, rlds
from lazyclip._importers.source import Reading, SourceDataset, reading
from lazyclip._io import paths
from lazyclip._runtime.arguments import whole_number
from lazyclip._writing import columns, destination, writer
from lazyclip._writing.coding import KEYFRAME_INTERVAL, EncodingOptions
from lazyclip._writing.episode import Entry, Episode
from lazyclip._writing.writer import DatasetReport
from lazyclip.errors import InvalidVideoError, LazyClipWarning, UsageError


class Converted(NamedTuple):
    report: DatasetReport
    source: SourceDataset
    entries: list[Entry]  # Those that were written.


def convert_to_lerobot(
    source: paths.PathLike,
    dest: paths.PathLike,
    *,
    fps: float | None = None,
    lossless: bool = False,
    crf: int | None = None,
    keyframe_interval: int = KEYFRAME_INTERVAL,
    size: Sequence[int] | None = None,
    cameras: Sequence[str] | None = None,
    episodes: Iterable[int] | None = None,
    state: Sequence[str] | None = None,
    action: Sequence[str] | None = None,
    task: str | None = None,
    flip: bool = False,
    swap_red_blue: bool = False,
    shift_rows: bool = False,
    last_step: str = "auto",
    skip_damaged: bool = False,
) -> DatasetReport:
    """Convert HDF5, RLDS, Zarr or Minari episodes to a LeRobot v3.0 dataset.

    The source is only read. After an interruption, the same call goes on where it stopped.

    Args:
        source: The dataset's file or folder.
        dest: A new or empty folder.
        fps: Steps per second. Required unless the source states it.
        lossless: Keep every pixel exact. Depth always is.
        crf: The quality of lossy video, from 1 to 40. Lower is closer and larger. By default, 20.
        keyframe_interval: Lower samples faster, and higher is smaller.
        size: `(height, width)` to resize every camera to.
        cameras: The cameras to keep. By default, all.
        episodes: The episodes to keep, by their position in the source. They keep its order.
        state: The observations that make `observation.state`. By default, the format's usual ones.
        action: The columns that make `action`. By default, the source's action.
        task: The instruction of every step, in place of the source's.
        flip: Turn frames that are upside down the right way up.
        swap_red_blue: Exchange those channels.
        shift_rows: Pair each observation with the following row's action.
        last_step: What the last step of an RLDS episode is: the final "observation", or a "row".
            With "auto" it is the first if it is marked as last and has no reward.
        skip_damaged: Leave out episodes that can't be read, in place of raising an error.
    """
    return convert(**locals()).report


def convert(source: paths.PathLike, dest: paths.PathLike, **asked: Any) -> Converted:
    """Takes all the arguments of `convert_to_lerobot`."""
    if asked["last_step"] not in rlds.LAST_STEPS:
        raise UsageError(f"last_step must be one of {rlds.LAST_STEPS}, got {asked['last_step']!r}.")
    folder, path = destination.local_folder(dest), Path(paths.absolute(source))
    if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(path)):
        raise UsageError(
            f"{folder} is inside the source, which is only read. Choose another folder."
        )
    found = formats.open_source(source, Reading(asked["last_step"]))
    entries = _chosen(path, found.entries, asked["episodes"])
    if (fps := found.fps if asked["fps"] is None else asked["fps"]) is None:
        usual = f" {found.format} usually runs at {found.usual_fps}." * bool(found.usual_fps)
        raise UsageError(f"{path} does not state its steps per second. Give --fps (fps=).{usual}")
    coded = (asked[name] for name in ("lossless", "crf", "keyframe_interval", "size"))
    options = EncodingOptions.checked(fps, *coded)
    if not asked["skip_damaged"]:  # Before hours of encoding.
        writer.refuse_faults({entry.name: entry.fault for entry in entries if entry.fault})
    sample, cameras = _first_readable(entries), asked["cameras"]
    how = conversion.Conversion(
        None if cameras is None else columns.chosen("cameras", cameras, sample.cameras),
        conversion.state_columns(found, sample, asked["state"]),
        conversion.action_columns(found, sample, asked["action"]),
        asked["task"],
        path.name.partition(".")[0] if path.is_file() else path.name.removesuffix(".zarr"),
        *(bool(asked[name]) for name in ("flip", "swap_red_blue", "shift_rows")),
    )
    del sample
    notices = [notice for option, notice in found.notices if not asked[option]]
    notices += [writer.NO_STATE] * (not how.state and asked["state"] is None)
    _warn(notices)
    entries = [how.applied(entry) for entry in entries]
    recipe = (os.path.realpath(path), how, asked["last_step"])
    report = writer.write_dataset(
        folder, entries, options, recipe=recipe, skip_damaged=asked["skip_damaged"]
    )
    if report.skipped:
        listed = writer.fault_lines(report.skipped)
        report.notes.append(f"{len(report.skipped):,} episode(s) were left out:\n{listed}")
    _warn(report.notes)
    report.notes[:0], report.state, report.action = notices, how.state, how.action
    return Converted(report, found, [e for e in entries if e.name not in report.skipped])


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, LazyClipWarning, stacklevel=4)


def _chosen(path: Path, entries: list[Entry], episodes: Iterable[int] | None) -> list[Entry]:
    if not entries:
        raise InvalidVideoError(f"{path} has no episodes. Check the path.")
    if episodes is None:
        return entries
    positions = {whole_number("Each episode", n, 0, len(entries) - 1) for n in episodes}
    if not positions:
        raise UsageError("No episode is chosen. Name at least one.")
    return [entries[position] for position in sorted(positions)]


def _first_readable(entries: list[Entry]) -> Episode:
    faults = {}
    for entry in entries:
        try:
            with reading():
                episode = entry.load()
            episode.check()
            return episode
        except InvalidVideoError as error:
            faults[entry.name] = str(error)
    raise InvalidVideoError(f"No episode can be converted:\n{writer.fault_lines(faults)}")
