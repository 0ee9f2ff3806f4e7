"""`convert_to_lerobot`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lazyclip._importers import conversion, formats, rlds
from lazyclip._importers.episode import ROTATE, SHIFT, SourceEpisode
from lazyclip._importers.source import Reading, SourceDataset
from lazyclip._io import paths
from lazyclip._runtime.arguments import whole_number
from lazyclip._writing import columns, destination, kinds, rates, sheet, writer
from lazyclip._writing.coding import KEYFRAME_INTERVAL, EncodingOptions
from lazyclip._writing.episode import Entry
from lazyclip._writing.writer import DatasetReport
from lazyclip.errors import InvalidVideoError, LazyClipWarning, UsageError, printable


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
    depth: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    colour: Sequence[str] | None = None,
    depth_unit: str | None = None,
    flip: bool = False,
    rotate_180: bool | None = None,
    swap_red_blue: bool | None = None,
    shift_rows: bool | None = None,
    last_step: str = "auto",
    skip_damaged: bool = False,
    fill_absent_chunks: bool = False,
    dry_run: bool = False,
) -> DatasetReport:
    """Convert HDF5, RLDS, Zarr or Minari episodes to a LeRobot v3.0 dataset.

    The source is only read. After an interruption, the same call goes on where it stopped.

    `rotate_180`, `swap_red_blue` and `shift_rows` are by default applied where the format needs
    them. True applies one to the data as it is stored, and False leaves that as it is.

    Args:
        source: The dataset's file or folder.
        dest: A new or empty folder.
        fps: Steps per second. Required unless the source states it.
        lossless: Keep every pixel exact. Depth and labels always are.
        crf: The quality of lossy video, from 1 to 40. Lower is closer and larger. By default, 20.
        keyframe_interval: Lower samples faster, and higher is smaller.
        size: `(height, width)` to resize every camera to.
        cameras: The cameras to keep. By default, all.
        episodes: The episodes to keep, by their position in the source. They keep its order.
        state: The observations that make `observation.state`. By default, the format's usual ones.
        action: The columns that make `action`. By default, the source's action.
        task: The instruction of every step, in place of the source's.
        depth: Arrays to treat as depth, whatever their names suggest.
        labels: Arrays to treat as labels, which are kept exact and are never blended.
        colour: Arrays to treat as ordinary cameras.
        depth_unit: "m" or "mm". By default the format's, or else metres for floats and
            millimetres for integers.
        flip: Exchange the top and bottom of the stored frames, in place of the format's own turn.
        rotate_180: Turn the frames by 180 degrees.
        swap_red_blue: Exchange those channels.
        shift_rows: Pair each observation with the following row's action.
        last_step: What the last step of an RLDS episode is: the final "observation", or a "row".
            With "auto" it is the first if it is marked as last and has no reward.
        skip_damaged: Leave out episodes that can't be read, in place of raising an error.
        fill_absent_chunks: Read chunks that an HDF5 or Zarr array lacks as its fill value. Only
            for a source whose writer skipped chunks of zeros, as zarr 3 does.
        dry_run: Read three episodes, and write only the contact sheet. The report has their
            mapping and notes, and 0 steps.
    """
    return convert(**locals()).report


def convert(source: paths.PathLike, dest: paths.PathLike, **asked: Any) -> Converted:
    """Takes all the arguments of `convert_to_lerobot`."""
    if asked["last_step"] not in rlds.LAST_STEPS:
        raise UsageError(f"last_step must be one of {rlds.LAST_STEPS}, got {asked['last_step']!r}.")
    named = {kind: asked[kind] for kind in (kinds.DEPTH, kinds.LABELS, kinds.COLOUR)}
    stated = kinds.StatedKinds.checked(asked["depth_unit"], **named)
    choices = Reading(asked["last_step"], stated, bool(asked["fill_absent_chunks"]))
    folder, path = destination.local_folder(dest), Path(paths.absolute(source))
    if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(path)):
        raise UsageError(
            f"{folder} is inside the source, which is only read. Choose another folder."
        )
    found = formats.open_source(source, choices)
    entries = _chosen(path, found.entries, asked["episodes"])
    if not asked["skip_damaged"]:  # Before hours of encoding.
        writer.refuse_faults({entry.name: entry.fault for entry in entries if entry.fault})
    fps, notices = _rate(path, found, entries, asked["fps"])
    coded = (asked[name] for name in ("lossless", "crf", "keyframe_interval", "size"))
    options = EncodingOptions.checked(fps, *coded)
    first, sample = _first_readable(entries)
    how = _conversion(path, found, sample, stated, asked)
    action = how.action or conversion.action_columns(sample, None)
    if not how.state and asked["state"] is None:
        notices.append(writer.NO_STATE)
    del sample
    early = list(notices)
    with contextlib.suppress(InvalidVideoError):  # Writing names each damaged episode.
        early += how.applied(first).load().notes
    _warn(early)
    entries = [how.applied(entry) for entry in entries]
    if asked["dry_run"]:
        report = _dry_run(folder, entries, options, asked["skip_damaged"])
    else:
        recipe = (os.path.realpath(path), how, choices)
        report = writer.write_dataset(
            folder, entries, options, recipe=recipe, skip_damaged=asked["skip_damaged"]
        )
    if report.skipped:
        listed = writer.fault_lines(report.skipped)
        report.notes.append(f"{len(report.skipped):,} episode(s) were left out:\n{listed}")
    _warn([note for note in report.notes if note not in early])
    report.notes[:0], report.state, report.action = notices, how.state, action
    report.mapping |= found.mapping
    return Converted(report, found, [e for e in entries if e.name not in report.skipped])


def _warn(notes: list[str]) -> None:
    for note in dict.fromkeys(notes):
        warnings.warn(printable(note), LazyClipWarning, stacklevel=4)


def _rate(
    path: Path, found: SourceDataset, entries: list[Entry], asked: Any
) -> tuple[Any, list[str]]:
    """The steps per second, and what to tell the user of them."""
    stated = {entry.name: entry.fps for entry in entries if entry.fps}
    own = rates.common_rate(
        stated, "Convert each set apart, with --episodes or from its own folder."
    )
    if asked is None and own is None:
        usual = f" {found.format} usually runs at {found.usual_fps}." if found.usual_fps else ""
        raise UsageError(f"{path} does not state its steps per second. Give --fps (fps=).{usual}")
    fps = own if asked is None else asked
    notes = rates.notes_on(fps, own)
    unstated = sum(not entry.fps and not entry.fault for entry in entries)
    if asked is None and unstated:
        notes.append(f"{unstated:,} episode(s) state no rate, and are taken to run at {own:g}.")
    return fps, notes


def _conversion(
    path: Path,
    found: SourceDataset,
    sample: SourceEpisode,
    stated: kinds.StatedKinds,
    asked: dict[str, Any],
) -> conversion.Conversion:
    for name in stated.by_name.keys() - sample.stated:
        choices = ", ".join([*sample.cameras, *columns.observed_numbers(sample)])
        raise UsageError(f"{stated.by_name[name]} names {name!r}, but the choices are {choices}.")
    cameras, action = asked["cameras"], asked["action"]
    own_name = path.name.partition(".")[0] if path.is_file() else path.name.removesuffix(".zarr")
    given = [name for name in ("state", "action", "size", ROTATE, SHIFT) if asked[name] is not None]
    return conversion.Conversion(
        None if cameras is None else columns.chosen("cameras", cameras, sample.cameras),
        conversion.state_columns(sample, asked["state"]),
        conversion.action_columns(sample, action) if action else None,
        asked["task"],
        found.name or own_name,
        {name: asked[name] for name in conversion.CORRECTIONS},
        tuple(given),
    )


def _dry_run(
    folder: Path, entries: list[Entry], options: EncodingOptions, skip_damaged: bool
) -> DatasetReport:
    faults = {entry.name: entry.fault for entry in entries if entry.fault}
    shown, episodes = sheet.shown([entry for entry in entries if not entry.fault]), []
    for number, entry in list(shown.items()):
        try:
            episodes.append(entry.load())
            for frames in episodes[-1].cameras.values():
                frames.read(0, 1)
        except InvalidVideoError as error:
            faults[entry.name] = str(error)
            del shown[number]
    if not skip_damaged:
        writer.refuse_faults(faults)
    sheet.write_sheet(folder / sheet.NAME, shown, options.size, dry_run=True)
    notes, mapping = writer.gathered(episodes)
    count = len(entries) - len(faults)
    return DatasetReport(str(folder), count, 0, 0, {}, {}, faults, notes, mapping=mapping)


def _chosen(path: Path, entries: list[Entry], episodes: Iterable[int] | None) -> list[Entry]:
    if not entries:
        raise InvalidVideoError(f"{path} has no episodes. Check the path.")
    if episodes is None:
        return entries
    positions = {whole_number("Each episode", n, 0, len(entries) - 1) for n in episodes}
    if not positions:
        raise UsageError("No episode is chosen. Name at least one.")
    return [entries[position] for position in sorted(positions)]


def _first_readable(entries: list[Entry]) -> tuple[Entry, SourceEpisode]:
    faults = {}
    for entry in entries:
        try:
            episode = conversion.loaded(entry)
            episode.check()
            return entry, episode
        except InvalidVideoError as error:
            faults[entry.name] = str(error)
    raise InvalidVideoError(f"No episode can be converted:\n{writer.fault_lines(faults)}")
