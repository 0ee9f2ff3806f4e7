"""Finds out whether observations are frame stacks, by comparing the bytes of neighbours.

A wrong answer costs disk space and never a pixel, as frames are stored by their content.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from lazyclip._observations.formats import Stacking, plane, video_plane
from lazyclip._torchrl.recorder.steps import Kind, StepSequence

MOST_DEPTH = 64

# A look takes this many pairs of observations that differ, and then none for so many rows.
_PAIRS, _ROWS_BETWEEN = 8, 256
_MOST_PAIRS_TRIED = 64

Pair = tuple[np.ndarray, np.ndarray]


def _candidates(kind: Kind) -> list[Stacking]:
    """Deepest first, since a shift by two frames also fits where a shift by one does."""
    shape, sure = kind.shape, video_plane(kind)
    at = plane(shape) if sure is None else sure
    assert at is not None
    return [
        Stacking(depth, axis)
        for depth in range(MOST_DEPTH, 1, -1)
        for axis, size in enumerate(shape)
        if size % depth == 0
        and plane(shape, axis) is not None
        # Or a picture that scrolls would pass for a stack of its columns.
        and (axis not in (at, at + 1) or (sure is None and size <= 16))
    ]


def _as_frames(observation: np.ndarray, stacking: Stacking) -> np.ndarray:
    lead = int(np.prod(observation.shape[: stacking.axis]))
    return observation.reshape(lead, stacking.depth, -1)


def _overlaps(pair: Pair, stacking: Stacking) -> bool:
    earlier, later = (_as_frames(observation, stacking) for observation in pair)
    return earlier[:, 1:].tobytes() == later[:, :-1].tobytes()


def _is_proof(later: np.ndarray, stacking: Stacking) -> bool:
    """Channels overlap by chance where they are alike, as when a red ball leaves a gray scene."""
    shared = _as_frames(later, stacking)[:, :-1]
    shared = shared.swapaxes(0, 1) if stacking.depth > 2 else shared.ravel()
    return shared[1:].tobytes() != shared[:-1].tobytes()


def _squared_errors(pair: Pair, stacking: Stacking) -> np.ndarray:
    """Of the later frames against the earlier ones: shifted by one, and in place."""
    earlier, later = (_as_frames(observation, stacking) for observation in pair)
    with np.errstate(all="ignore"):
        gaps = [later[:, :-1] - old for old in (earlier[:, 1:], earlier[:, :-1])]
        return np.array([np.nansum(np.square(gap, dtype=np.float64)) for gap in gaps])


def _is_padded(observation: np.ndarray, stacking: Stacking) -> bool:
    """Whether it is one frame after repeats or zeros, as a stack is after a reset."""
    frames = _as_frames(observation, stacking)
    return not frames[:, :-1].any() or _overlaps((observation, observation), stacking)


class StackFinder:
    """Watches the observations under one key, and keeps its answer up to date."""

    def __init__(self, kind: Kind) -> None:
        self.stacking = Stacking()
        self.proven = False  # The answer rests on observations that changed.
        self.overlap_lost = False  # They look like stacks, but share no frame.
        self._candidates = _candidates(kind)
        self._earlier: list[np.ndarray] = []  # The first and last of the batch before.
        self._rows_to_wait = self._pairs = 0
        self._errors = np.zeros((len(self._candidates), 2))  # Summed over the pairs of a look.
        self._votes: Counter[Stacking] = Counter()
        self._proofs: set[Stacking] = set()
        self._begun = False

    def _neighbours(self, lanes: list[StepSequence], camera: int) -> Iterator[Pair]:
        for earlier in self._earlier:
            yield earlier, lanes[0].seen[camera][0]
        for lane in lanes:
            seen, following = lane.seen[camera], lane.next[camera]
            for step in range(len(seen)):
                if following is not None and (lane.ahead is None or lane.ahead[step] == 1):
                    yield seen[step], following[step]
                if step + 1 < len(seen) and not lane.ends[step]:
                    yield seen[step], seen[step + 1]

    def look(self, lanes: list[StepSequence], camera: int) -> None:
        if not self._candidates:
            return
        self._rows_to_wait -= len(lanes) * len(lanes[0].ends)
        if self._rows_to_wait > 0:
            return
        pairs = islice(self._neighbours(lanes, camera), _MOST_PAIRS_TRIED)
        for pair in islice((p for p in pairs if p[0].tobytes() != p[1].tobytes()), _PAIRS):
            self._pairs += 1
            fitting = [stacking for stacking in self._candidates if _overlaps(pair, stacking)]
            self._votes.update(fitting[:1])
            self._proofs.update(s for s in fitting[:1] if _is_proof(pair[1], s))
            if not fitting and pair[0].dtype.kind == "f":
                self._errors += [_squared_errors(pair, s) for s in self._candidates]
        seen = lanes[0].seen[camera]
        if self._proofs or (self._votes and not self._begun):
            best = max(self._proofs or self._votes, key=lambda s: (self._votes[s], s.depth))
            if not self.proven or not self._votes[self.stacking]:
                self.stacking, self.proven = best, bool(self._proofs)
        elif not self._begun and not self._pairs:
            # Three equal channels are more likely a gray picture.
            guesses = (s for s in self._candidates if seen[0].shape[s.axis] != 3)
            padded = (s for s in guesses if _is_padded(seen[0], s))
            self.stacking = next(padded, self.stacking)
        self._begun, self._earlier = True, [seen[0].copy(), *seen[1:][-1:].copy()]
        if self._pairs >= _PAIRS:
            if not self._votes:
                shifted, in_place = self._errors.T
                self.overlap_lost |= self.proven or bool((shifted < in_place / 4).any())
                self.stacking = self.stacking if self.proven else Stacking()
            self._rows_to_wait, self._pairs, self._errors[:] = _ROWS_BETWEEN, 0, 0
            self._votes, self._proofs, self._earlier = Counter(), set(), []
