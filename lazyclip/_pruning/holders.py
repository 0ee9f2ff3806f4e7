"""Who holds a folder's segments and why, for people to read and to choose from."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from lazyclip._pruning import holds, leases
from lazyclip._pruning.listing import CHECKPOINT, LENT, FolderListing
from lazyclip._sources.track import Segment


class Holder(NamedTuple):
    name: str  # Of a run or a checkpoint.
    why: str
    segments: frozenset[Segment]
    running: bool = False  # A process needs them now, so it can't be released.
    ended: bool = False  # Its run has ended, and nothing is known to stand for it.


def _storage(listing: FolderListing, run: str) -> Holder:
    own = {holder: lease for holder, lease in listing.standing.items() if lease.run == run}
    stated = list(own.values())
    running = not listing.locked.isdisjoint(own)
    prunes = any(lease.prunes for lease in stated)
    memmap = next((lease.memmap for lease in stated if lease.memmap), None)
    unproven = [lease for holder, lease in own.items() if holder not in listing.dead]
    if running and any(lease.in_buffer for lease in stated):
        why = f"a running buffer, {'which prunes' if prunes else 'without prune_with'}"
    elif running:
        why = "a running recorder, whose rows go elsewhere"
    elif memmap:
        why = f"the memmap storage in {os.path.dirname(memmap)}"
    elif unproven and unproven[0].host is None:
        why = "a run of an earlier release"
    elif unproven:
        why = f"a run that may still be going, on {unproven[0].host} (host and boot)"
    else:
        why = "a buffer that records in another folder"
    # A running buffer deletes what was sent to it, once the batches that it drew are decoded.
    runs = {run}.union(*(lease.senders for lease in stated if running))
    held = {segment for segment, listed in listing.listed.items() if listed.run in runs}
    return Holder(run, why, frozenset(held | listing.covered(listing.listed, stated)), running)


def _holders(listing: FolderListing) -> Iterator[Holder]:
    standing = {lease.run for lease in listing.standing.values()}
    for run in sorted(standing):
        yield _storage(listing, run)
    for name, segments in sorted(listing.checkpoints.items()):
        saved = time.localtime(int(name.partition("-")[2]) // 10**9)
        why = time.strftime("a checkpoint saved %Y-%m-%d %H:%M:%S, by an earlier release", saved)
        yield Holder(name, why, segments.intersection(listing.listed))
    recorded: dict[str, set[Segment]] = {}
    for segment, listed in listing.listed.items():
        recorded.setdefault(listed.run, set()).add(segment)
    for run in sorted(recorded.keys() - standing - listing.abandoned):
        if run in listing.lent:
            yield Holder(run, "a run whose rows another buffer took", frozenset(recorded[run]))
        else:
            why = "an ended run that left no word to prune it: its rows may be stored somewhere"
            yield Holder(run, why, frozenset(recorded[run]), ended=True)


def holders(listing: FolderListing) -> list[Holder]:
    return [holder for holder in _holders(listing) if holder.segments]


def unheld(listing: FolderListing, without: Collection[str] = ()) -> set[Segment]:
    """The segments that nobody holds, once the holders named `without` are released."""
    kept = (one.segments for one in holders(listing) if one.running or one.name not in without)
    return set(listing.listed).difference(*kept)


def free(folder: str, names: Collection[str]) -> tuple[int, int]:
    """Release the holders `names`, and delete what nobody holds. Returns segments and bytes."""
    os.makedirs(holds.path(folder, ""), exist_ok=True)
    with holds.deleting(folder):
        listing = FolderListing(folder)
        segments = unheld(listing, names)
        # The segments first: after an interruption, the same names still free the rest.
        freed = listing.delete(segments)
        for name in names:
            holds.remove(folder, name + CHECKPOINT)
            holds.remove(folder, name + LENT)
        running = {listing.leases[holder].run for holder in listing.locked}
        for holder, lease in listing.leases.items():
            if lease.run in names and lease.run not in running:
                leases.remove(folder, holder)
        FolderListing(folder).tidy()
    return len(segments), freed
