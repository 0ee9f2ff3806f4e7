"""Stores one camera's stacks by their content. Pure: no files and no encoders.

A stack is always consecutive frames of a track. The history holds the frames around the present
step, compares each stack with them, and appends only those that the track lacks.
"""

from __future__ import annotations

from lazyclip._reference.rows import OPEN_END
from lazyclip._sources.track import Next

Stack = list[int]  # The ids of frames in a heap, oldest first. A single frame is a stack of one.

_ONE_ON = Next()


class FrameHistory:
    def __init__(self) -> None:
        self.known: dict[int, int] = {}  # By step of the episode.
        self.length = self.latest = 0  # Of the track, and the frame of the latest step.
        # The start and stop of the frames that are in order, up to the end of the track, and
        # what to add to a step to get its frame. Rows share the list, so they learn of the stop.
        self.episode = [0, OPEN_END]
        self._shift: int | None = None
        self.usual_distance = 1
        # What this batch adds to the track, and the numbers of the frames that begin an episode.
        self.appended: list[int] = []
        self.starts: set[int] = set()

    def copy(self) -> FrameHistory:
        """For another batch, which may fail."""
        twin = object.__new__(FrameHistory)
        vars(twin).update(vars(self))
        twin.known, twin.episode = self.known.copy(), self.episode.copy()
        twin.appended, twin.starts = [], set()
        return twin

    def forget(self) -> None:
        self.known, self._shift = {}, None

    def end(self) -> None:
        if self._shift is not None:
            self.episode[1] = self.length
        self.forget()

    def agrees(self, step: int, stack: Stack) -> bool:
        """Whether nothing known contradicts that `stack` ends at `step`."""
        known = self.known
        for at, frame in enumerate(stack, step - len(stack) + 1):
            if known.get(at, frame) != frame:
                return False
        return True

    def overlaps(self, step: int, stack: Stack) -> bool:
        """Whether something known shows that it does."""
        return step - len(stack) + 1 in self.known and self.agrees(step, stack)

    def learn(self, step: int, stack: Stack) -> None:
        self.known.update(enumerate(stack, step - len(stack) + 1))

    def _begin(self, first_step: int) -> None:
        self.episode, self._shift = [self.length, OPEN_END], self.length - first_step
        self.starts.add(self.length)

    def _extend(self, last_step: int) -> bool:
        """Append known frames up to `last_step`, and say whether there was no gap."""
        assert self._shift is not None
        for step in range(self.length - self._shift, last_step + 1):
            if step not in self.known:
                return False
            self.appended.append(self.known[step])
            self.length += 1
        return True

    def place(self, step: int, stack: Stack, history: int) -> int:
        """Store a step's observation, and return its last frame. Keep `history` more frames."""
        self.learn(step, stack)
        if self._shift is None:
            first = step
            while first - 1 in self.known:
                first -= 1
            self._begin(first)
        self._extend(step)
        self.known.pop(step - len(stack) + 1 - history, None)
        assert self._shift is not None
        self.latest = step + self._shift
        return self.latest

    def place_next(self, step: int, ahead: int, stack: Stack, belongs: bool) -> Next:
        """Store the next observation of the step just placed, which may be `ahead` steps on."""
        assert self._shift is not None
        frame, last = step + self._shift, step + ahead
        belongs = belongs and self.agrees(last, stack)
        if belongs:
            self.learn(last, stack)
            if self._extend(last):
                return _ONE_ON if ahead == 1 else Next(ahead)
        self._begin(last - len(stack) + 1)
        self.appended += stack
        self.length += len(stack)
        if ahead == 1 and len(stack) > 1:  # It shares no frame, but the next step starts from it.
            self.known = {}
            self.learn(last, stack)
        else:
            self._shift = None
        return Next(self.length - 1 - frame, apart=True)
