"""Gives each step of a batch its frames in the tracks of its episode's slot."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lazyclip._frames.heap import ID, FrameHeap
from lazyclip._observations.batch import IncomingBatch, WriteContext
from lazyclip._observations.episodes import EpisodeSlot
from lazyclip._observations.formats import Format
from lazyclip._observations.history import FrameHistory, Stack
from lazyclip._sources.track import Next

# How far on a next observation is looked for, if the data does not say.
FARTHEST_SEARCH = 32

GAP = "The frames between a step and its next frame were not at hand"

# A slot, a frame in its track, that frame's episode, and where the next observation is.
Placement = tuple[int, int, list[int], Next]


class _Stacks(NamedTuple):
    """A batch with the ids of its frames. Both lists are by camera, and then by row."""

    batch: IncomingBatch
    seen: list[list[Stack]]
    following: list[list[Stack]]


def _ids_of(observations: np.ndarray | None, form: Format, heap: FrameHeap) -> list[Stack]:
    if observations is None:
        return []
    ids, latest = np.zeros((len(observations), form.layout.depth), ID), np.zeros(1, ID)
    heap.put(np.ascontiguousarray(observations), ids, None, form.layout.depth, form.pieces, latest)
    return ids.tolist()


class BatchPlacement:
    """The `Observations` that an `EpisodeFinder` is given.

    Each camera's pixels go to its heap in one native call, and all the rest works on their ids.
    """

    def __init__(
        self,
        batch: IncomingBatch,
        formats: list[Format],
        heaps: list[FrameHeap],
        given: WriteContext,
    ) -> None:
        self._batch, self._formats, self._heaps, self._given = batch, formats, heaps, given
        self._own = self._stacks_of(batch)
        self.fed: dict[int, EpisodeSlot] = {}
        self.placements: list[list[Placement]] = [[] for _ in formats]
        self.splits: set[str] = set()
        # The cameras whose frames can show that one step follows another, and how many of them.
        self._comparable = [
            (camera, form.layout.depth - (not form.has_next))
            for camera, form in enumerate(formats)
            if form.has_next or form.layout.depth > 1
        ]
        self.shown: Sequence[Hashable] | None = None
        for camera, count in self._comparable:
            shown = [tuple(stack[:count]) for stack in self._own.seen[camera]]
            self.shown = list(map(operator.add, self.shown, shown)) if self.shown else shown

    def _stacks_of(self, batch: IncomingBatch) -> _Stacks:
        stacks = _Stacks(batch, [], [])
        for camera, form, heap in zip(batch.cameras, self._formats, self._heaps, strict=True):
            stacks.seen.append(_ids_of(camera.seen, form, heap))
            stacks.following.append(_ids_of(camera.following, form, heap))
        return stacks

    def checksum(self, row: int, following: bool = False) -> Hashable:
        camera = self._comparable[0][0] if self._comparable else 0
        stacks = (self._own.following if following else self._own.seen)[camera]
        return self._heaps[camera].checksum(stacks[row][-1]) if stacks else None

    def place(self, slot: EpisodeSlot, row: int, is_last: bool) -> Hashable:
        if slot.number not in self.fed:
            self.fed[slot.number] = slot
            before = slot.contents or [FrameHistory() for _ in self._formats]
            slot.contents = [history.copy() for history in before]
        for camera, form in enumerate(self._formats):
            history: FrameHistory = slot.contents[camera]
            if not slot.step:
                history.forget()
            # After a gap, the frames that windows look back to must be written again.
            kept = self._given.history.get(form.key, 0) if self._batch.ahead else 0
            frame = history.place(slot.step, self._own.seen[camera][row], kept)
            episode, following = history.episode, Next()
            if form.has_next:
                following = self._place_next(history, slot, row, camera)
            self.placements[camera].append((slot.number, frame, episode, following))
            if is_last:
                history.end()
        awaited: list[int | None] = []
        for camera, count in self._comparable:
            first = slot.step + 2 - self._formats[camera].layout.depth
            awaited += map(slot.contents[camera].known.get, range(first, first + count))
        return tuple(awaited) or None

    @functools.cached_property
    def _held_back(self) -> _Stacks | None:
        """What follows each sequence, if known. Its frames are only a guess until checked."""
        held, batch = self._given.held_back(), self._batch
        if held is None or len(held.flags.starts) != len(batch.flags.starts):
            return None
        alike = [camera[:3] for camera in held.cameras] == [camera[:3] for camera in batch.cameras]
        return self._stacks_of(held) if alike else None

    def _later(self, sequence: int, row: int) -> tuple[_Stacks, int] | None:
        """Where a sequence's `row` is, even if an n-step transform still holds it back."""
        beyond = row - self._batch.flags.starts[sequence + 1]
        if beyond < 0:
            return self._own, row
        if self._held_back is None:
            return None
        start, stop = self._held_back.batch.flags.starts[sequence : sequence + 2]
        return (self._held_back, start + beyond) if start + beyond < stop else None

    def _seen(self, sequence: int, row: int, camera: int) -> Stack | None:
        place = self._later(sequence, row)
        return place and place[0].seen[camera][place[1]]

    def _crosses(self, sequence: int, row: int, last: int) -> bool:
        """Whether a sequence's rows from `row` to `last` have several trajectory ids."""
        ids = set()
        for at in range(row, last + 1):
            place = self._later(sequence, at)
            if place is not None and place[0].batch.flags.trajectories:
                ids.add(place[0].batch.flags.trajectories[place[1]])
        return len(ids) > 1

    def _leads_to(self, stack: Stack, sequence: int, row: int, camera: int) -> bool:
        """Whether `stack` is the observation right after that of a sequence's `row`."""
        place = self._later(sequence, row)
        if place is None:
            return False
        stacks, at = place
        if stacks.batch.ahead is None or stacks.batch.ahead[at] == 1:
            return stacks.following[camera][at] == stack
        return self._seen(sequence, row + 1, camera) == stack

    def _place_next(self, history: FrameHistory, slot: EpisodeSlot, row: int, camera: int) -> Next:
        stack, now = self._own.following[camera][row], slot.step
        ahead, belongs = 1, True
        if self._batch.ahead is not None:
            ahead = max(int(self._batch.ahead[row]), 1)
        elif len(stack) > 1:
            ahead = self._search(history, slot, row, camera, stack)
        if self._batch.ahead is not None and ahead > 1:
            last, unshown = row + ahead - 1, range(now + 1, now + ahead - len(stack) + 1)
            missing = any(step not in history.known for step in unshown)
            if self._crosses(slot.sequence, row, last):
                # On flattened environments, an n-step transform reaches into another's steps.
                belongs = not (
                    self._held_back or self._leads_to(stack, slot.sequence, last, camera)
                )
            elif missing and self._leads_to(stack, slot.sequence, last, camera):
                for later in range(1, ahead):
                    between = self._seen(slot.sequence, row + later, camera)
                    if between is None or not history.agrees(now + later, between):
                        break
                    history.learn(now + later, between)
        following = history.place_next(now, ahead, stack, belongs)
        if following.apart:
            self.splits.add(GAP)
        return following

    def _search(
        self, history: FrameHistory, slot: EpisodeSlot, row: int, camera: int, stack: Stack
    ) -> int:
        """How many steps on a next stack is, going by its frames alone."""
        now = slot.step
        if history.overlaps(now + history.usual_distance, stack):
            return history.usual_distance
        for ahead in range(1, FARTHEST_SEARCH + 1):
            if history.overlaps(now + ahead, stack):
                history.usual_distance = ahead
                return ahead
            between = self._seen(slot.sequence, row + ahead, camera)
            if between is not None and history.overlaps(now + ahead, between):
                history.learn(now + ahead, between)
            elif now + ahead - len(stack) + 2 not in history.known:
                break
        return 1
