"""Decides which episode each step belongs to, for recording and for saving alike.

    What the step has                        Its episode
    done or terminated                       ends with it
    truncated, and the data has no done      ends with it
    truncated beside a false done            goes on if the following step shows that it does
    is_init, or another trajectory id        begins with it
    a lower step count, and no id            begins with it
    an observation that no step led to       begins with it

A slot holds one episode after another, and there are as many as episodes in progress.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lazyclip.errors import UsageError

# TorchRL's trainers mark the end of each batch as truncated but not done, hence the middle one.
GOES_ON, MAY_END, ENDS = range(3)
END_FLAGS = ("done", "terminated", "truncated")

_MOST_OPENINGS = _MOST_JOINS = 1024

# Why an episode in progress may be split.
JUMP = "A step's next frame is not the frame of the step after it"
CROWDED = "More episodes are in progress than max_streams"
ALIKE = "Environments showed the same frame, and without traj_key= they can't be told apart"
AGAIN = "Rows with no next frame were written again or out of order"
MIXED = "Rows with no next frame come from several environments, and need traj_key= to be sorted"

PASS_IDS = (
    "Give each row the id of its episode, under 'episode' or traj_key=, or write batches of "
    "[environments, time]."
)

Column = Sequence[Any] | None


def ends_of(count: int, done: Column, terminated: Column, truncated: Column) -> list[int]:
    """What the flags of `count` steps say of their episodes. A flag that is absent is None."""
    ends = [GOES_ON] * count
    after_truncated = ENDS if done is None else MAY_END
    for flags, end in (truncated, after_truncated), (terminated, ENDS), (done, ENDS):
        for row in itertools.compress(range(count), flags or ()):
            ends[row] = end
    return ends


class StepFlags(NamedTuple):
    """What a batch says of its rows, which lie one sequence after another.

    In a sequence, each row may follow the one before it. A column that the data lacks is None.
    """

    starts: Sequence[int]  # The first row of each sequence, and then the count of rows.
    ends: Sequence[int]
    begins: Column = None
    trajectories: Column = None
    counts: Column = None  # Of steps, since the reset.
    flat: bool = True  # Nothing in the batch's shape says which environment a row is from.
    ragged: bool = False  # The sequences are trajectories, which come in no fixed order.
    assigned: bool = False  # The rows replace others, so they may be from any time.
    scattered: bool = False  # They go to places that need not be neighbours.


@dataclass(eq=False)
class EpisodeSlot:
    number: int
    sequence: int = 0  # Of the batch that last fed it.
    trajectory: Any = None
    step: int = 0  # Of the episode: the one that it awaits. 0 once the episode has ended.
    awaits: Hashable = None  # What that step must show.
    count: int = -1  # The last step's own count, if it had one.
    contested: bool = False  # A step that may have been its own went elsewhere.
    batches_in_order: int = 0  # How many in a row have gone on from where it was.
    retiring: bool = False  # Set by the caller, to have its next episode go to a new slot.
    contents: Any = None  # The caller's. To change it, replace it, so that it can be put back.


class Observations(Protocol):
    """The contents of a batch."""

    # For each row, a value that equals what the row before it led to. None if nothing can show.
    shown: Sequence[Hashable] | None

    def checksum(self, row: int, following: bool = False) -> Hashable:
        """Of a row's newest frame, or of its next observation."""

    def place(self, slot: EpisodeSlot, row: int, is_last: bool) -> Hashable:
        """Take a row as step `slot.step` of its episode. Returns what it leads to."""


class _Join(NamedTuple):
    """A step without ids that was taken to carry on an episode, as it had the awaited frame."""

    following: Hashable  # The checksum of its next observation.
    reset_due: bool  # Whether an environment was about to begin a new episode.


class EpisodeFinder:
    """Takes batch after batch. One that is not followed by `commit` leaves no trace.

    Args:
        cautious: Whether a step that could be another environment's begins an episode. If not,
            every transition is still as it was, but the steps before one may be another's.
    """

    def __init__(self, *, cautious: bool = True) -> None:
        self._cautious = cautious
        self.slots: dict[int, EpisodeSlot] = {}  # Least recently used first.
        self._numbers = itertools.count()
        self._interleaved = False  # Flat batches without ids have held several environments.
        self._openings: frozenset[Hashable] = frozenset()  # The first frames of their episodes.
        self._outline: tuple[Any, ...] = ()  # Of the last batch, if its rows had no next frame.
        self._joins: dict[Hashable, _Join] = {}  # The latest, by the checksum of the step's frame.
        # The slots that the latest batch changed, each with its state from before.
        self._changed: dict[EpisodeSlot, dict[str, Any] | None] = {}
        self._before: tuple[Any, ...] | None = None
        self._index_slots()

    # Slots are looked up, never searched, so a row costs the same however many there are.

    def _index_slots(self) -> None:
        self._ended: dict[int, EpisodeSlot] = {}
        self._waiting: dict[Hashable, dict[int, EpisodeSlot]] = {}
        self._in_sequence: dict[Hashable, EpisodeSlot] = {}
        for slot in self.slots.values():
            self._file(slot)

    def _file(self, slot: EpisodeSlot) -> None:
        if slot.step:
            self._waiting.setdefault((slot.trajectory, slot.awaits), {})[slot.number] = slot
            self._in_sequence[slot.trajectory, slot.sequence] = slot
        else:
            self._ended[slot.number] = slot

    def _unfile(self, slot: EpisodeSlot) -> None:
        if not slot.step:
            self._ended.pop(slot.number, None)
            return
        key = slot.trajectory, slot.awaits
        del self._waiting[key][slot.number]
        if not self._waiting[key]:
            del self._waiting[key]
        if self._in_sequence.get((slot.trajectory, slot.sequence)) is slot:
            del self._in_sequence[slot.trajectory, slot.sequence]

    def commit(self) -> None:
        self._before, self._changed = None, {}

    def roll_back(self) -> None:
        """Forget the latest batch, unless it was committed."""
        if self._before is None:
            return
        for slot, state in self._changed.items():
            if state is None:
                self.slots.pop(slot.number, None)
            else:
                vars(slot).update(state)
                self.slots[slot.number] = slot
        self._interleaved, self._openings, self._outline = self._before
        self._index_slots()
        self.commit()

    def end(self, number: int, *, remove: bool = False) -> None:
        """Let no later step carry on a slot's episode."""
        self.roll_back()
        slot = self.slots.get(number)
        if slot is not None:
            self._unfile(slot)
            slot.step = 0
            if remove:
                del self.slots[number]
            else:
                self._file(slot)

    def find(
        self, flags: StepFlags, seen: Observations, most: float, needs_history: bool = False
    ) -> set[str]:
        """Have `seen` place each row. Returns the causes, if episodes in progress were split.

        Args:
            most: How many slots there may be.
            needs_history: Whether to refuse rows for which a wrong guess could not be noticed.
        """
        self.roll_back()
        self._before = self._interleaved, self._openings, self._outline
        self._flags, self._seen, self._shown, self._most = flags, seen, seen.shown, most
        self._needs_history, self._splits = needs_history, set[str]()
        self._fed: set[EpisodeSlot] = set()
        self.retired: list[int] = []  # The slots that this batch replaced.
        self._single = len(flags.starts) == 2
        # Only the pixels can say which environment a row is from.
        self._unmarked = flags.flat and not (flags.trajectories or flags.counts or flags.begins)
        self._checks_joins = self._unmarked and needs_history and not flags.assigned
        if self._shown is None:
            self._look_at_unchecked_batch()
        self._claimed = set() if self._single or flags.trajectories else self._claims()
        try:
            for sequence in range(len(flags.starts) - 1):
                self._follow(sequence)
        finally:
            del self._seen, self._shown  # They hold the batch's pixels.
        if flags.assigned and seen.shown is None:
            for slot in self._fed:
                self._unfile(slot)
                slot.step = 0
                self._file(slot)
        while len(self._joins) > max(_MOST_JOINS, len(flags.ends)):
            del self._joins[next(iter(self._joins))]
        return self._splits

    def _look_at_unchecked_batch(self) -> None:
        flags, length = self._flags, self._flags.starts[1]
        # This tells a batch that is written again from the next one, unless nothing moves.
        first, last = self._seen.checksum(0), self._seen.checksum(length - 1)
        outline = () if first == last else (length, first, last)
        self._afresh = flags.assigned or (bool(outline) and outline == self._outline)
        self._outline = outline
        if self._single and not flags.assigned:
            self._interleaved |= _is_out_of_order(flags)

    def _claims(self) -> set[EpisodeSlot]:
        """The slots that go on in their own sequence, which no other sequence may take."""
        claimed = set()
        for sequence, row in enumerate(self._flags.starts[:-1]):
            slot = self._in_sequence.get((None, sequence))
            if slot is not None and self._shown and slot.awaits == self._shown[row]:
                claimed.add(slot)
        return claimed

    def _touch(self, slot: EpisodeSlot) -> None:
        if slot not in self._changed:
            self._changed[slot] = vars(slot).copy()

    def _follow(self, sequence: int) -> None:
        flags, previous = self._flags, None
        for row in range(flags.starts[sequence], flags.starts[sequence + 1]):
            trajectory = flags.trajectories[row] if flags.trajectories else None
            found, goes_on = self._continued(sequence, row, trajectory, previous)
            slot = found or self._vacant(sequence, trajectory)
            self._touch(slot)
            self._unfile(slot)
            if slot.retiring and not goes_on:
                self.retired.append(self.slots.pop(slot.number).number)
                self._fed.discard(slot)
                slot = self._new_slot()
            if slot is not previous:
                self.slots[slot.number] = self.slots.pop(slot.number, slot)
                slot.batches_in_order += slot not in self._fed
                self._fed.add(slot)
            if not goes_on:
                if slot.step:
                    slot.batches_in_order = 0
                slot.step, slot.contested = 0, False
                if found is None and trajectory is None and len(self._openings) < _MOST_OPENINGS:
                    self._openings |= {self._seen.checksum(row)}
            is_last = flags.ends[row] >= (ENDS if self._shown else MAY_END)
            slot.sequence, slot.trajectory = sequence, trajectory
            slot.awaits = self._seen.place(slot, row, is_last)
            slot.step = 0 if is_last else slot.step + 1
            slot.count = flags.counts[row] if flags.counts else -1
            self._file(slot)
            previous = slot

    def _candidates(
        self, sequence: int, row: int, trajectory: Any, previous: EpisodeSlot | None
    ) -> list[EpisodeSlot]:
        """The slots that a row may carry on. `previous` took the row before it in its sequence."""
        waiting = self._waiting.get((trajectory, self._shown[row] if self._shown else None))
        if not waiting:
            return []
        mixed = trajectory is None and self._single and self._interleaved and self._cautious
        if previous is not None and not mixed and previous.number in waiting:
            return [previous]
        unchecked = trajectory is None and self._shown is None
        if (previous is not None and not self._single) or (unchecked and self._flags.ragged):
            return []
        if self._single:
            own = [slot for slot in waiting.values() if slot.sequence == sequence]
        else:
            latest = self._in_sequence.get((trajectory, sequence))
            own = [latest] if latest is not None and latest.number in waiting else []
        if own or unchecked:
            return own
        return [slot for slot in waiting.values() if slot not in self._claimed]

    def _continued(
        self, sequence: int, row: int, trajectory: Any, previous: EpisodeSlot | None
    ) -> tuple[EpisodeSlot | None, bool]:
        """The slot to take, if there is a natural one, and whether its episode goes on."""
        flags, checked = self._flags, self._shown is not None
        begins = bool(flags.begins and flags.begins[row])
        count = flags.counts[row] if flags.counts and trajectory is None else None
        if flags.flat and not checked and trajectory is None and (begins or count == 0):
            self._interleaved |= len(self.slots) > len(self._ended)
        if begins:
            return None, False
        candidates = self._candidates(sequence, row, trajectory, previous)
        if checked and count is not None:
            # Frames can match by chance, but no episode goes on with a lower count.
            if self._single and previous is not None and previous.step and count < previous.count:
                self._interleaved = True
                candidates = self._candidates(sequence, row, trajectory, None)
            candidates = [slot for slot in candidates if slot.count <= count]
        if not candidates:
            same = previous is not None and previous.step and previous.trajectory == trajectory
            if same and trajectory is not None and flags.ends[row - 1] == GOES_ON:
                self._splits.add(JUMP)
            if self._checks_joins and checked:
                self._refuse_taken_step(row)
            return None, False
        if not self._cautious:
            return candidates[0], True
        if not checked:
            return candidates[-1], self._may_follow_unchecked(candidates[-1], row, trajectory)
        if trajectory is not None:
            return candidates[-1], True
        return self._by_frames_alone(candidates, row)

    def _may_follow_unchecked(self, slot: EpisodeSlot, row: int, trajectory: Any) -> bool:
        flags = self._flags
        stale = self._afresh and (slot not in self._fed or flags.scattered)
        counted = flags.counts[row] - slot.count if flags.counts and slot.count >= 0 else 1
        if self._interleaved and self._single and trajectory is None:
            self._splits.add(MIXED)
        elif stale or counted < 1 or (self._interleaved and counted > 1):
            self._splits.add(AGAIN)
        elif not self._unmarked:
            return True
        elif self._needs_history:
            raise UsageError(
                "These rows have no next frame, trajectory id, step_count or is_init, so "
                "nothing shows that they are one environment's steps, and offsets= could stack "
                f"the frames of several. None was stored. {PASS_IDS}"
            )
        return False

    def _by_frames_alone(
        self, candidates: list[EpisodeSlot], row: int
    ) -> tuple[EpisodeSlot | None, bool]:
        slot = candidates[-1]
        if self._single:
            self._interleaved |= len(candidates) > 1 or slot.number != next(reversed(self.slots))
        may_be_reset = (
            self._interleaved
            and self._flags.begins is None
            and bool(self._ended)
            and self._seen.checksum(row) in self._openings
        )
        if len(candidates) == 1 and not slot.contested and not may_be_reset:
            if self._checks_joins:
                frame = self._seen.checksum(row)
                self._joins.pop(frame, None)
                self._joins[frame] = self._as_join(row)
            return slot, True
        self._splits.add(ALIKE)
        for candidate in candidates:
            self._touch(candidate)
            candidate.contested = True
        return None if may_be_reset else candidates[0], False

    def _as_join(self, row: int) -> _Join:
        return _Join(self._seen.checksum(row, following=True), bool(self._ended))

    def _refuse_taken_step(self, row: int) -> None:
        """A step that no episode awaits may show that another environment has taken its place."""
        frame, own = self._seen.checksum(row), self._as_join(row)
        other = self._joins.get(frame)
        if other is None or other.following == own.following:
            return
        is_reset = frame in self._openings or own.reset_due > other.reset_due
        if not is_reset:
            raise UsageError(
                "These rows come from several environments, and two of them showed the same "
                "frame, so an earlier row's offsets= window may hold the other's frames. None of "
                f"this batch was stored. {PASS_IDS}"
            )

    def _vacant(self, sequence: int, trajectory: Any) -> EpisodeSlot:
        """A slot whose episode is over, or that this step shows to have broken off."""
        broken_off = self._in_sequence.get((trajectory, sequence))
        if broken_off is not None and (trajectory is not None or self._shown is None):
            return broken_off
        if self._ended:  # The most recent, so that spare slots fall idle.
            return next(reversed(self._ended.values()))
        if len(self.slots) >= self._most:
            self._splits.add(CROWDED)
            return next(iter(self.slots.values()))
        return self._new_slot()

    def _new_slot(self) -> EpisodeSlot:
        slot = EpisodeSlot(next(self._numbers))
        self._changed[slot] = None
        return slot


def _is_out_of_order(flags: StepFlags) -> bool:
    """Whether rows that have no next frame show in other ways that they are not one sequence."""
    ids, counts = flags.trajectories, flags.counts
    going_on = [row for row, end in enumerate(flags.ends[:-1]) if not end]
    if ids:
        going_on = [row for row in going_on if ids[row] == ids[row + 1]]
    if counts:  # A fall to 0 is a reset.
        pairs = [(counts[row], counts[row + 1]) for row in going_on]
        return any(after == count or 0 < after < count for count, after in pairs)
    return bool(going_on and flags.begins and all(flags.begins))
