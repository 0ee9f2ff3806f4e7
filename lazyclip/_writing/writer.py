"""Writes a dataset: encodes each episode to a part, packs the parts into files, and publishes."""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import threading
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import av
import numpy as np

from lazyclip._io.progress import progress
from lazyclip._lerobot.layout import read_layout
from lazyclip._runtime.files import drafting
from lazyclip._runtime.threads import default_threads, run_all
from lazyclip._writing import caveats, columns, meta, parts, sheet
from lazyclip._writing.coding import EncodingOptions
from lazyclip._writing.destination import Destination
from lazyclip._writing.episode import Entry
from lazyclip._writing.packing import Packer
from lazyclip._writing.plan import FilePlan, Member, SavedBuffer
from lazyclip.errors import InvalidVideoError, VideoAccessError, printable

NO_STATE = (
    "No observation is a vector of floats, so the dataset has no observation.state, which "
    "LeRobot's policies need. Name its columns with --state (state=)."
)
_FAULTS_SHOWN = 10


@dataclass
class DatasetReport:
    """What `convert_to_lerobot` or `save_lerobot` wrote.

    Attributes:
        root: The dataset's folder.
        episodes: How many episodes it has.
        steps: How many rows it has.
        size: Its size in bytes, without the contact sheet.
        psnr: Of each video camera against the source, in decibels. Infinite if it is exact.
        splits: The episodes of each split.
        skipped: Why each episode was left out, by its name in the source.
        notes: What else the user should know. Each was also given as a `LazyClipWarning`.
        state: The columns that make `observation.state`.
        action: The columns that make `action`.
        mapping: What became of each array and attribute of the source, or why it was left out.
    """

    root: str
    episodes: int
    steps: int
    size: int
    psnr: dict[str, float]
    splits: dict[str, list[int]]
    skipped: dict[str, str]
    notes: list[str]
    state: list[str] = field(default_factory=list)
    action: list[str] = field(default_factory=list)
    mapping: dict[str, str] = field(default_factory=dict)


def refuse_faults(faults: dict[str, str]) -> None:
    """`faults` has the cause for each episode that can't be written."""
    if faults:
        raise InvalidVideoError(
            f"{len(faults):,} episode(s) can't be converted:\n{fault_lines(faults)}\nRestore "
            "them, or leave them out with --skip-damaged (skip_damaged=True)."
        )


def fault_lines(faults: dict[str, str]) -> str:
    by_cause: dict[str, list[str]] = {}
    for name, cause in faults.items():
        by_cause.setdefault(cause, []).append(name)
    lines = []
    for cause, names in by_cause.items():
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        lines.append(f"  {', '.join(names[:3])}{more}: {cause}")
    return "\n".join(lines[:_FAULTS_SHOWN] + ["  ..."] * (len(lines) > _FAULTS_SHOWN))


def _digest(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=12).hexdigest()


@contextmanager
def stage(label: str, total: int, unit: str = "episode") -> Iterator[Callable[[float], object]]:
    """A bar whose next step ends a thread, once an error or Ctrl-C has ended the stage."""
    ended = threading.Event()

    def step(amount: float) -> None:
        if ended.is_set():
            raise KeyboardInterrupt
        advance(amount)

    with progress(label, total, unit) as advance:
        try:
            yield step
        finally:
            ended.set()


def write_dataset(
    folder: Path,
    entries: Sequence[Entry],
    options: EncodingOptions,
    *,
    recipe: object = None,
    skip_damaged: bool = False,
    saved: SavedBuffer | None = None,
    approve: Callable[[], object] = lambda: None,
) -> DatasetReport:
    """Write the `entries` to `folder`, in order.

    `recipe` is all else that decides what they load. With one, a failed run can be resumed.
    `approve` can raise an error once all have been read.
    """
    settings = (parts.VERSION, av.__version__, options, recipe)
    names = [_digest(settings, entry.name, entry.stamp) for entry in entries]
    destination = Destination(folder, _digest(names, [entry.splits for entry in entries]))
    with destination.claimed(names, resumable=recipe is not None):
        if not destination.report.exists():
            found, faults = _encoded(destination, entries, names, options, skip_damaged)
            written = sheet.shown([entry for entry in entries if entry.name not in faults])
            sheet.write_sheet(destination.staged / sheet.NAME, written, options.size)
            approve()
            plan = FilePlan(_members(entries, names, found), saved)
            totals = _pack(destination, plan, options)
            meta.write_meta(destination.staged, plan, options, totals)
            read_layout(destination.staged).raise_faults()
            meta.write_json(
                destination.report, asdict(_report(destination, plan, options, totals, faults))
            )
        report = DatasetReport(
            **json.loads(destination.report.read_bytes()) | {"root": str(folder)}
        )
        destination.publish()
    return report


def _encoded(
    destination: Destination,
    entries: Sequence[Entry],
    names: list[str],
    options: EncodingOptions,
    skip_damaged: bool,
) -> tuple[list[parts.Summary | None], dict[str, str]]:
    """The summary of each entry's part, and by name why the others have none."""
    shared: dict[str, Any] = {}

    def compact(summary: parts.Summary) -> parts.Summary:
        """Most episodes have equal schemas, which memory should hold once."""
        alike = {name: getattr(summary, name) for name in ("schema", "labels", "notes", "mapping")}
        return summary._replace(**{n: shared.setdefault(repr(v), v) for n, v in alike.items()})

    def encode(position: int) -> parts.Summary | str:
        entry, path = entries[position], destination.parts / names[position]
        try:
            summary = parts.read_summary(path)
            if summary:
                advance(1)
                return compact(summary)
            return entry.fault or compact(
                parts.write_part(path, entry.load(), options, threads, advance)
            )
        except InvalidVideoError as error:
            return str(error)

    # Packing deletes parts, so from then on this list stands in for them.
    listing = destination.run / "encoded.json"
    results: list[parts.Summary | str]
    if listing.exists():
        with listing.open() as lines:
            listed = map(json.loads, lines)
            results = [r if isinstance(r, str) else compact(parts.summary_from(r)) for r in listed]
    else:
        threads = max(1, default_threads() // len(entries))
        with stage("Encoding", len(entries)) as advance:
            results = run_all(encode, range(len(entries)))
        odd = columns.misfits(Counter(r.schema for r in results if not isinstance(r, str)))
        results = [r if isinstance(r, str) else odd.get(r.schema, r) for r in results]
    faults = {e.name: r for e, r in zip(entries, results, strict=True) if isinstance(r, str)}
    if len(faults) == len(entries):
        raise InvalidVideoError(f"No episode can be converted:\n{fault_lines(faults)}")
    if not skip_damaged:
        refuse_faults(faults)
    with drafting(listing) as draft, draft.open("w") as lines:
        lines.writelines(json.dumps(result) + "\n" for result in results)
    return [None if isinstance(result, str) else result for result in results], faults


def _members(
    entries: Sequence[Entry], names: list[str], summaries: list[parts.Summary | None]
) -> list[Member]:
    members: list[Member] = []
    row = 0
    for entry, name, summary in zip(entries, names, summaries, strict=True):
        if summary:
            source = printable(entry.name)
            members.append(Member(len(members), row, source, name, entry.splits, summary))
            row += summary.length
    return members


def _pack(destination: Destination, plan: FilePlan, options: EncodingOptions) -> list[Path]:
    """Returns the file of each group's totals, which also marks the group as done."""
    totals = [destination.run / f"totals-{group}.npz" for group in range(len(plan.groups))]

    def pack(group: int) -> None:
        if totals[group].exists():
            advance(len(plan.groups[group]))
        else:
            packer = Packer(plan, group, options, destination.parts, destination.staged)
            found: dict[str, Any] = packer.pack(advance)
            with drafting(totals[group]) as draft, draft.open("wb") as file:
                np.savez(file, **found)
        for member in plan.groups[group]:
            (destination.parts / member.part).unlink(missing_ok=True)

    with stage("Packing and checking", len(plan.members)) as advance:
        try:
            run_all(pack, range(len(plan.groups)))
        except (FileNotFoundError, zipfile.BadZipFile) as error:
            shutil.rmtree(destination.run, ignore_errors=True)
            raise VideoAccessError(
                f"Work in {destination.parts} was removed or damaged ({error}). Repeat the command."
            ) from error
    return totals


def gathered(episodes: Sequence[Any]) -> tuple[list[str], dict[str, str]]:
    """The notes and the mapping of some episodes, or of their summaries."""
    noted = Counter(note for episode in episodes for note in dict.fromkeys(episode.notes))
    notes = [
        note if count == len(episodes) else f"{note} ({count:,} of {len(episodes):,} episodes)"
        for note, count in noted.items()
    ]
    fates: dict[str, dict[str, None]] = {}
    for episode in episodes:
        for origin, fate in episode.mapping.items():
            fates.setdefault(origin, {})[fate] = None
    return notes, {origin: "; or ".join(each) for origin, each in fates.items()}


def _report(
    destination: Destination,
    plan: FilePlan,
    options: EncodingOptions,
    totals: list[Path],
    faults: dict[str, str],
) -> DatasetReport:
    errors = dict.fromkeys(plan.of_kind(columns.VIDEO), 0.0)
    for path in totals:
        with np.load(path) as group:
            errors = {name: error + float(group[f"{name}/error"]) for name, error in errors.items()}
    count = len(plan.members)
    notes, mapping = gathered([member.summary for member in plan.members])
    notes += caveats.of_dataset(plan, options.rate)
    return DatasetReport(
        str(destination.folder),
        count,
        plan.rows,
        sum(path.stat().st_size for path in destination.staged.glob("*/**/*") if path.is_file()),
        {
            name: 10 * math.log10(255**2 * plan.rows / error) if error else math.inf
            for name, error in errors.items()
        },
        plan.splits,
        faults,
        notes,
        mapping=mapping,
    )


DatasetReport.__module__ = "lazyclip"  # So that pickles hold the public name.
