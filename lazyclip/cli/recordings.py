"""Finds the folders that recorders wrote, and says who holds how much of each."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable

from lazyclip._io import paths
from lazyclip._pruning.holders import holders
from lazyclip._pruning.listing import FolderListing, size_of
from lazyclip._sources.track import CARRIED, Segment, list_segments
from lazyclip.cli.units import print_table, size_text


def folders_of(files: Iterable[str]) -> list[str]:
    """Those among the local folders of `files` that hold a recording, and are no checkpoint's."""
    folders = dict.fromkeys(os.path.dirname(file) for file in files if not paths.is_url(file))
    recordings = dict.fromkeys(map(os.path.realpath, filter(list_segments, folders)))
    return [folder for folder in recordings if os.path.basename(folder) != CARRIED]


class Report:
    def __init__(self, folder: str) -> None:
        self.folder, self.listing = folder, FolderListing(folder)
        self.holders = holders(self.listing)
        self._sizes = {segment: size_of(one.path) for segment, one in self.listing.listed.items()}

    def size(self, segments: Iterable[Segment]) -> str:
        return size_text(sum(map(self._sizes.__getitem__, segments)))

    def show(self) -> None:
        every = self._sizes.keys()
        print(f"The recording in {self.folder} has {len(every):,} segment(s), {self.size(every)}.")
        shares = Counter(segment for holder in self.holders for segment in holder.segments)
        rows = [("holder", "holds", "alone", "why")]
        for name, why, segments, *_ in self.holders:
            alone = (segment for segment in segments if shares[segment] == 1)
            rows.append((name, self.size(segments), self.size(alone), why))
        spare = every - shares.keys()
        if spare:
            why = "`lazyclip prune --delete` frees these"
            rows.append(("nobody", self.size(spare), self.size(spare), why))
        print_table(rows, left=(0, 3))
