"""Decides which episode each step belongs to. Pure: no files and no encoders.

A stream holds one episode after another, with a track for each camera. There are as many streams as
episodes in progress, so each video shows one environment and compresses as such.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazyclip._observations.formats import Format
from lazyclip._observations.history import FrameHistory, Stack
from lazyclip._sources.track import Next
from lazyclip._torchrl.recorder.steps import ENDS, GOES_ON, IncomingBatch, StepSequence
from lazyclip.errors import UsageError

# How far on a next observation is looked for, if the data does not say.
FARTHEST_SEARCH = 32
_MOST_OPENINGS = _MOST_JOINS = 1024

JUMP = "A step's next frame is not the frame of the step after it"
CROWDED = "More episodes are in progress than max_streams"
GAP = "The frames between a step and its next frame were not at hand"
ALIKE = "Environments showed the same frame, and without traj_key= they can't be told apart"
AGAIN = "Rows with no next frame were written again or out of order"
MIXED = "Rows with no next frame come from several environments, and need traj_key= to be sorted"

PASS_IDS = (
    "Give each row the id of its episode, under 'episode' or traj_key=, or write batches of "
    "[environments, time]."
)


@dataclass
class EpisodeSlot:
    number: int
    timelines: list[FrameHistory]
    lane: int = 0  # Of the batch that last fed it.
    trajectory: Any = None
    step: int = 0  # Of the episode: the one that it awaits. 0 once the episode has ended.
    count: int = -1  # The last step's own count, if it had one.
    contested: bool = False  # A step that may have been its own went elsewhere.
    batches_in_order: int = 0  # How many in a row have gone on from where it was.

    def copy(self) -> EpisodeSlot:
        twin = object.__new__(EpisodeSlot)
        vars(twin).update(vars(self), timelines=[line.copy() for line in self.timelines])
        return twin

    def forget(self) -> None:
        self.step, self.contested = 0, False
        for timeline in self.timelines:
            timeline.forget()


class Join(NamedTuple):
    """A step without ids that was taken to carry on an episode, as it had the awaited frame."""

    following: int  # The checksum of its next frame.
    reset_due: bool  # Whether an environment was about to begin a new episode.


class Streams(NamedTuple):
    """All that is remembered between batches."""

    by_number: dict[int, EpisodeSlot]  # Least recently used first.
    interleaved: bool = False  # Flat batches without ids have held several environments.
    openings: frozenset[int] = frozenset()  # Checksums of the first frames of their episodes.
    outline: tuple[Any, ...] = ()  # Of the last batch, if its rows had no next frame.
    joins: dict[int, Join] | None = None  # The latest, by the checksum of the step's frame.


# A stream, a frame in its track, that frame's episode, and where the next observation is.
Placement = tuple[int, int, list[int], Next]


def _out_of_order(lane: StepSequence) -> bool:
    """Whether rows that have no next frame show in other ways that they are not one sequence."""
    ids, counts, length = lane.trajectories, lane.counts, len(lane.ends)
    going_on = [
        t for t in range(length - 1) if not lane.ends[t] and not (ids and ids[t] != ids[t + 1])
    ]
    if counts:  # A fall to 0 is a reset.
        return any(counts[t + 1] == counts[t] or 0 < counts[t + 1] < counts[t] for t in going_on)
    return bool(going_on and lane.begins and all(lane.begins))


class BatchPlacement:
    """Places a batch after what `before` holds, which stays as it was."""

    def __init__(
        self,
        before: Streams,
        steps: IncomingBatch,
        formats: list[Format],
        unused: Iterator[int],
        most: int,
    ) -> None:
        self._steps, self._formats, self._unused = steps, formats, unused
        self._streams = dict(before.by_number)
        self._interleaved, self._openings = before.interleaved, before.openings
        lanes, given = steps.lanes, steps.given
        self._flat = len(lanes) == 1
        self._most = most if self._flat else max(most, 2 * len(lanes))
        # The cameras whose frames can show that one step follows another.
        self._witnesses = [n for n, f in enumerate(formats) if f.has_next or f.layout.depth > 1]
        self.fed: dict[int, EpisodeSlot] = {}
        self.placements: list[list[Placement]] = [[] for _ in formats]
        self.splits: set[str] = set()  # The causes, if episodes in progress were split.

        outline = () if self._witnesses else self._outline(lanes[0])
        self._afresh = not self._witnesses and (
            given.assigned or (bool(outline) and outline == before.outline)
        )
        if self._flat and not self._witnesses and not given.assigned:
            self._interleaved |= _out_of_order(lanes[0])
        first = lanes[0]
        # Only the pixels can say which environment a row is from.
        self._unmarked = steps.flat and not (first.trajectories or first.counts or first.begins)
        self._checks_joins = self._unmarked and bool(given.history) and not given.assigned
        self._joins = {} if before.joins is None else before.joins
        self._claimed = set() if self._flat else self._claims()
        for number, lane in enumerate(lanes):
            stream = None
            for step in range(len(lane.ends)):
                stream = self._place(number, lane, step, stream)
        if given.assigned and not self._witnesses:
            for stream in self.fed.values():
                stream.forget()
        while len(self._joins) > max(_MOST_JOINS, len(first.ends)):
            del self._joins[next(iter(self._joins))]
        self.after = Streams(self._streams, self._interleaved, self._openings, outline, self._joins)

    def _stacks(self, lane: StepSequence, step: int) -> list[Stack]:
        return [f.frames(seen[step]) for f, seen in zip(self._formats, lane.seen, strict=True)]

    def _outline(self, lane: StepSequence) -> tuple[Any, ...]:
        """What tells a batch that is written again from the next one, unless nothing moves."""
        if len(lane.ends) == 1:
            return ()
        first, last = self._stacks(lane, 0), self._stacks(lane, -1)
        return () if first == last else (len(lane.ends), first, last)

    def _awaits(self, stream: EpisodeSlot, trajectory: Any, stacks: list[Stack]) -> bool:
        if not stream.step or stream.trajectory != trajectory:
            return False
        for camera in self._witnesses:
            if not stream.timelines[camera].overlaps(stream.step, stacks[camera]):
                return False
        return True

    def _claims(self) -> set[int]:
        """The streams that go on in their own lane, which no other lane may take."""
        lanes = self._steps.lanes
        return {
            stream.number
            for stream in self._streams.values()
            if stream.step
            and stream.trajectory is None
            and stream.lane < len(lanes)
            and self._awaits(stream, None, self._stacks(lanes[stream.lane], 0))
        }

    def _own(self, stream: EpisodeSlot) -> EpisodeSlot:
        """The copy of a stream that this batch may change."""
        if stream.number not in self.fed:
            self._streams[stream.number] = self.fed[stream.number] = stream.copy()
        return self.fed[stream.number]

    def _rivals(
        self, number: int, trajectory: Any, stacks: list[Stack], before: EpisodeSlot | None
    ) -> list[EpisodeSlot]:
        """The streams that a step may carry on. `before` took the step before it in its lane."""
        sure = trajectory is not None or not (self._flat and self._interleaved)
        if before is not None and sure and self._awaits(before, trajectory, stacks):
            return [before]
        if before is not None and not self._flat:
            return []
        found = [
            stream
            for stream in self._streams.values()
            if stream.trajectory == trajectory and self._awaits(stream, trajectory, stacks)
        ]
        unchecked = trajectory is None and not self._witnesses
        if unchecked and self._steps.ragged:
            return []
        in_lane = [stream for stream in found if stream.lane == number]
        if in_lane or unchecked:
            return in_lane
        return [stream for stream in found if stream.number not in self._claimed]

    def _continued(
        self,
        number: int,
        lane: StepSequence,
        step: int,
        stacks: list[Stack],
        before: EpisodeSlot | None,
    ) -> tuple[EpisodeSlot | None, bool]:
        """The stream to take, if there is a natural one, and whether its episode goes on."""
        trajectory = lane.trajectories[step] if lane.trajectories else None
        if self._steps.flat and not self._witnesses and trajectory is None:
            self._interleaved |= self._begins_beside_another(lane, step)
        if lane.begins and lane.begins[step]:
            return None, False
        # Frames can match by chance, but no episode goes on with a lower count.
        count = lane.counts[step] if lane.counts and trajectory is None else None
        if self._flat and self._witnesses and count is not None and before and before.step:
            self._interleaved |= count < before.count
        rivals = self._rivals(number, trajectory, stacks, before)
        if self._witnesses and count is not None:
            rivals = [rival for rival in rivals if rival.count <= count]
        if not rivals:
            same = before is not None and before.step and before.trajectory == trajectory
            if same and trajectory is not None and lane.ends[step - 1] == GOES_ON:
                self.splits.add(JUMP)
            if self._checks_joins and self._witnesses:
                self._refuse_taken_step(lane, step, stacks)
            return None, False
        stream = rivals[-1]
        if not self._witnesses:
            stale = self._afresh and (stream.number not in self.fed or self._steps.given.scattered)
            counted = lane.counts[step] - stream.count if lane.counts and stream.count >= 0 else 1
            if self._interleaved and self._flat and trajectory is None:
                self.splits.add(MIXED)
            elif stale or counted < 1 or (self._interleaved and counted > 1):
                self.splits.add(AGAIN)
            elif not self._unmarked:
                return stream, True
            elif self._steps.given.history:
                raise UsageError(
                    "These rows have no next frame, trajectory id, step_count or is_init, so "
                    "nothing shows that they are one environment's steps, and offsets= could stack "
                    f"the frames of several. None was stored. {PASS_IDS}"
                )
            return stream, False
        if trajectory is not None:
            return stream, True
        if self._flat:
            latest = next(reversed(self._streams))
            self._interleaved |= len(rivals) > 1 or stream.number != latest
        may_be_reset = (
            self._interleaved
            and lane.begins is None
            and any(not other.step for other in self._streams.values())
            and zlib.crc32(stacks[0][-1]) in self._openings
        )
        if len(rivals) == 1 and not stream.contested and not may_be_reset:
            if self._checks_joins:
                frame, join = self._as_join(lane, step, stacks)
                self._joins.pop(frame, None)
                self._joins[frame] = join
            return stream, True
        self.splits.add(ALIKE)
        for rival in rivals:
            self._own(rival).contested = True
        return None if may_be_reset else rivals[0], False

    def _begins_beside_another(self, lane: StepSequence, step: int) -> bool:
        """Whether a step begins an episode although the one before has not ended."""
        begins = (lane.begins and lane.begins[step]) or (lane.counts and not lane.counts[step])
        return bool(begins) and any(stream.step for stream in self._streams.values())

    def _as_join(self, lane: StepSequence, step: int, stacks: list[Stack]) -> tuple[int, Join]:
        camera = self._witnesses[0]
        following = lane.next[camera]
        checksum = 0 if following is None else zlib.crc32(following[step].tobytes())
        reset_due = any(not stream.step for stream in self._streams.values())
        return zlib.crc32(stacks[camera][-1]), Join(checksum, reset_due)

    def _refuse_taken_step(self, lane: StepSequence, step: int, stacks: list[Stack]) -> None:
        """A step that no episode awaits may show that another environment has taken its place."""
        frame, own = self._as_join(lane, step, stacks)
        other = self._joins.get(frame)
        if other is None or other.following == own.following:
            return
        is_reset = zlib.crc32(stacks[0][-1]) in self._openings or own.reset_due > other.reset_due
        if not is_reset:
            raise UsageError(
                "These rows come from several environments, and two of them showed the same "
                "frame, so an earlier row's offsets= window may hold the other's frames. None of "
                f"this batch was stored. {PASS_IDS}"
            )

    def _vacant(self, number: int, trajectory: Any) -> EpisodeSlot:
        """A stream whose episode is over, or that this step shows to have broken off."""
        ended, told_apart = None, trajectory is not None or not self._witnesses
        for stream in self._streams.values():
            if not stream.step:
                ended = stream  # The most recent, so that spare streams fall idle.
            elif told_apart and stream.trajectory == trajectory and stream.lane == number:
                return stream
        if ended is not None:
            return ended
        if len(self._streams) >= self._most:
            self.splits.add(CROWDED)
            return next(iter(self._streams.values()))
        return EpisodeSlot(next(self._unused), [FrameHistory() for _ in self._formats])

    def _place(
        self, number: int, lane: StepSequence, step: int, before: EpisodeSlot | None
    ) -> EpisodeSlot:
        stacks = self._stacks(lane, step)
        trajectory = lane.trajectories[step] if lane.trajectories else None
        found, goes_on = self._continued(number, lane, step, stacks, before)
        taken = found or self._vacant(number, trajectory)
        first_in_batch, stream = taken.number not in self.fed, self._own(taken)
        if stream is not before:
            self._streams[stream.number] = self._streams.pop(stream.number)
        stream.batches_in_order += first_in_batch
        if not goes_on:
            if stream.step:
                stream.batches_in_order = 0
            stream.forget()
            if found is None and trajectory is None and len(self._openings) < _MOST_OPENINGS:
                self._openings |= {zlib.crc32(stacks[0][-1])}
        for camera, (form, timeline) in enumerate(
            zip(self._formats, stream.timelines, strict=True)
        ):
            # After a gap, the history must be written again.
            history = self._steps.given.history.get(form.key, 0) if lane.ahead else 0
            frame = timeline.place(stream.step, stacks[camera], history)
            episode, following = timeline.episode, Next()
            if form.has_next:
                following = self._place_next(timeline, stream.step, number, step, camera)
            self.placements[camera].append((stream.number, frame, episode, following))
        stream.lane, stream.trajectory, stream.step = number, trajectory, stream.step + 1
        stream.count = lane.counts[step] if lane.counts else -1
        if lane.ends[step] == ENDS or (lane.ends[step] and not self._witnesses):
            stream.step = 0
            for timeline in stream.timelines:
                timeline.end()
        return stream

    def _later(self, number: int, step: int) -> tuple[StepSequence, int] | None:
        """Where a lane's `step` is, even if an n-step transform still holds it back."""
        lane = self._steps.lanes[number]
        if step < len(lane.ends):
            return lane, step
        held, step = self._steps.held_back, step - len(lane.ends)
        return (held[number], step) if held and step < len(held[number].ends) else None

    def _seen(self, number: int, step: int, camera: int) -> Stack | None:
        place = self._later(number, step)
        return place and self._formats[camera].frames(place[0].seen[camera][place[1]])

    def _crosses(self, number: int, step: int, last: int) -> bool:
        """Whether a lane's steps from `step` to `last` have several trajectory ids."""
        places = filter(None, (self._later(number, at) for at in range(step, last + 1)))
        return len({lane.trajectories[at] for lane, at in places if lane.trajectories}) > 1

    def _leads_to(self, stack: Stack, number: int, step: int, camera: int) -> bool:
        """Whether `stack` is the observation right after that of a lane's `step`."""
        lane, at = self._later(number, step) or (None, 0)
        if lane is None or (following := lane.next[camera]) is None:
            return False
        if lane.ahead is None or lane.ahead[at] == 1:
            return self._formats[camera].frames(following[at]) == stack
        return self._seen(number, step + 1, camera) == stack

    def _place_next(
        self, line: FrameHistory, now: int, number: int, step: int, camera: int
    ) -> Next:
        lane = self._steps.lanes[number]
        stack = self._formats[camera].frames(lane.next[camera][step])  # type: ignore[index]
        ahead, belongs = 1, True
        if lane.ahead is None:
            ahead = 1 if len(stack) == 1 else self._search(line, now, stack, number, step, camera)
        elif (ahead := max(int(lane.ahead[step]), 1)) > 1:
            last = step + ahead - 1
            missing = any(
                at not in line.known for at in range(now + 1, now + ahead - len(stack) + 1)
            )
            if self._crosses(number, step, last):
                # On flattened environments, an n-step transform reaches into another's steps.
                belongs = not (self._steps.held_back or self._leads_to(stack, number, last, camera))
            elif missing and self._leads_to(stack, number, last, camera):
                for later in range(1, ahead):
                    between = self._seen(number, step + later, camera)
                    if between is None or not line.agrees(now + later, between):
                        break
                    line.learn(now + later, between)
        following = line.place_next(now, ahead, stack, belongs)
        if following.apart:
            self.splits.add(GAP)
        return following

    def _search(
        self, line: FrameHistory, now: int, stack: Stack, number: int, step: int, camera: int
    ) -> int:
        """How many steps on a next stack is, going by its frames alone."""
        if line.overlaps(now + line.usual_distance, stack):
            return line.usual_distance
        for ahead in range(1, FARTHEST_SEARCH + 1):
            if line.overlaps(now + ahead, stack):
                line.usual_distance = ahead
                return ahead
            between = self._seen(number, step + ahead, camera)
            if between is not None and line.overlaps(now + ahead, between):
                line.learn(now + ahead, between)
            elif now + ahead - len(stack) + 2 not in line.known:
                break
        return 1
