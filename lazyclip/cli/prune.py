"""Free the disk that recordings take. Without --delete, only say what would be freed.

Segments that nobody holds are freed, and so are those of the holders that you release.
`lazyclip inspect FOLDER` lists the holders. A running buffer always keeps what it needs.
"""

from __future__ import annotations

import argparse
import os

from lazyclip._io import paths
from lazyclip._io.locate import list_files
from lazyclip._pruning import holders
from lazyclip.cli.recordings import Report, folders_of
from lazyclip.cli.units import size_text
from lazyclip.errors import UsageError, VideoNotFoundError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="FOLDER", help="a recorder's folder, or one above several"
    )
    parser.add_argument(
        "--release",
        action="append",
        default=[],
        metavar="HOLDER",
        help="give up the frames of this run, memmap storage or old checkpoint; may be repeated",
    )
    parser.add_argument(
        "--ended",
        action="store_true",
        help="release all runs that are known to have ended; no checkpoint loses a frame",
    )
    parser.add_argument("--delete", action="store_true", help="do it, which can't be undone")


def _reports(given: list[str]) -> list[Report]:
    files = []
    for folder in map(paths.absolute, given):
        if not os.path.isdir(folder):
            raise VideoNotFoundError(f"{folder} is not a local folder. Give a recorder's folder.")
        files += list_files(folder)
    return list(map(Report, folders_of(files)))


def _check(names: list[str], reports: list[Report]) -> None:
    found = [holder for report in reports for holder in report.holders]
    for name in names:
        if all(holder.name != name for holder in found):
            raise UsageError(
                f"{name} holds nothing there, so nothing was deleted. Take the names of holders "
                "from `lazyclip inspect FOLDER`."
            )
        if any(holder.name == name and holder.running for holder in found):
            raise UsageError(f"{name} is still running, so nothing was deleted. Stop it first.")


def run(arguments: argparse.Namespace) -> int:
    reports = _reports(arguments.folders)
    _check(arguments.release, reports)
    for report in reports:
        chosen = {
            holder.name: holder.why
            for holder in report.holders
            if holder.name in arguments.release or (arguments.ended and holder.ended)
        }
        print(report.folder)
        for name, why in chosen.items():
            print(f"  {'Releasing' if arguments.delete else 'Would release'} {name}: {why}")
        if arguments.delete:
            count, freed = holders.free(report.folder, chosen)
            print(f"  Deleted {count:,} segment(s), {size_text(freed)}")
        else:
            spare = holders.unheld(report.listing, chosen)
            kept = report.size(report.listing.listed.keys() - spare)
            print(
                f"  Would delete {len(spare):,} segment(s), {report.size(spare)}, and keep {kept}"
            )
    if not reports:
        print("No recorded segments were found.")
    elif not arguments.delete:
        print("Nothing was changed. Add --delete to do this.")
    return 0
