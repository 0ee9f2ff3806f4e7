"""Who holds a folder's segments and why, for people to read and to choose from."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from lazyclip._sources.track import Segment
from lazyclip.recording import holds, leases
from lazyclip.recording.leases import Lease
from lazyclip.recording.ledger import Ledger
from lazyclip.recording.saves import Save


class Holder(NamedTuple):
    name: str  # Of a run or a checkpoint.
    why: str
    segments: frozenset[Segment]
    running: bool = False  # A process needs them now, so it can't be released.
    abandoned: bool = False  # Its run has ended, and no file or folder is known to stand for it.


def _storage(ledger: Ledger, run: str, stated: list[Lease], recorded: set[Segment]) -> Holder:
    running, prunes = run in ledger.running, any(lease.prunes for lease in stated)
    place = next((lease.place for lease in stated if lease.place), None)
    if place and not running:
        why = f"the memmap storage in {os.path.dirname(place.path)}, until that is deleted"
    elif any(lease.in_buffer for lease in stated):
        why = f"a running buffer, {'which prunes' if prunes else 'without prune_with'}"
    else:
        why = "a running recorder, whose rows go elsewhere"
    held = recorded | (ledger.listed.keys() - ledger.uncovered(ledger.listed, stated))
    if running and prunes:  # It deletes these itself, once the batches that it drew are decoded.
        taken_over = set().union(*(lease.adopted | lease.senders for lease in stated))
        held |= {segment for segment, one in ledger.listed.items() if one.run in taken_over}
    return Holder(run, why, frozenset(held), running)


def _checkpoint(ledger: Ledger, save: Save, running: Collection[str]) -> Holder:
    when = time.strftime(" saved %Y-%m-%d %H:%M:%S", time.localtime(save.time // 10**9))
    why = f"a checkpoint{when * bool(save.time)}"
    if save.place:
        why += f", until {save.place.path} is deleted or replaced"
    else:
        run = "a running job" if save.run in running else "an ended run"
        why += f", which {run} was resumed from" if save.resumes else f" by {run}"
    abandoned = not save.place and save.run not in running
    return Holder(save.name, why, save.segments.intersection(ledger.listed), abandoned=abandoned)


def _holders(ledger: Ledger) -> Iterator[Holder]:
    recorded: dict[str, set[Segment]] = {}
    for segment, listed in ledger.listed.items():
        recorded.setdefault(listed.run, set()).add(segment)
    stated: dict[str, list[Lease]] = {}
    for lease in ledger.standing.values():
        stated.setdefault(lease.run, []).append(lease)
    for run in sorted(stated):
        yield _storage(ledger, run, stated[run], recorded.get(run, set()))
    saves = sorted(ledger.kept_saves.values(), key=lambda save: (save.time, save.name))
    homes = {holds.located(folder) for save in saves for folder in save.folders} - {ledger.folder}
    running = ledger.running.union(*(Ledger(folder, {}).running for folder in homes))
    yield from (_checkpoint(ledger, save, running) for save in saves)
    for run in sorted(recorded.keys() - stated.keys() - ledger.prunable_runs):
        why = "an ended run that left no word to prune it: its rows may be stored somewhere"
        yield Holder(run, why, frozenset(recorded[run]), abandoned=True)


def holders(ledger: Ledger) -> list[Holder]:
    return [holder for holder in _holders(ledger) if holder.segments]


def unheld(ledger: Ledger, without: Collection[str] = ()) -> set[Segment]:
    """The segments that nobody holds, once the holders named `without` are released."""
    kept = (one.segments for one in holders(ledger) if one.running or one.name not in without)
    return set(ledger.listed).difference(*kept)


def free(folder: str, names: Collection[str]) -> tuple[int, int]:
    """Release the holders `names`, and delete what nobody holds. Returns segments and bytes."""

    def delete() -> tuple[int, int]:
        ledger = Ledger(folder)
        segments = unheld(ledger, names)
        # The segments first: after an interruption, the same names still free the rest.
        freed = ledger.delete(segments)
        ledger.release(names)
        for holder, lease in ledger.leases.items():
            if lease.run in names and lease.run not in ledger.running:
                leases.remove(folder, holder)
        Ledger(folder).tidy()
        return len(segments), freed

    os.makedirs(holds.path(folder, ""), exist_ok=True)
    return holds.deleting(folder, delete)
