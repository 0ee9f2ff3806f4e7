"""Finds out whether observations are frame stacks, by comparing the bytes of neighbours.

A wrong answer costs disk space and never a pixel, as frames are stored by their content.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lazyclip._observations import pictures

MOST_DEPTH = 64

# A look takes this many pairs of observations that differ.
_PAIRS = 8
_MOST_PAIRS_TRIED = 64
_SHORT_SIDE = 16

Pair = tuple[np.ndarray, np.ndarray]


class Stacking(NamedTuple):
    """An observation is `depth` frames, joined along `axis`."""

    depth: int = 1
    axis: int = 0


def _candidates(shape: tuple[int, ...], picture: pictures.Axes | None) -> list[Stacking]:
    """Deepest first, since a shift by two frames also fits where a shift by one does."""
    height = pictures.likely_height(shape) if picture is None else picture.height
    if height is None:
        return []
    axes = []
    for axis, size in enumerate(shape):
        # Or a picture that scrolls would pass for a stack of its columns.
        is_side = axis in (height, height + 1) and (picture is not None or size > _SHORT_SIDE)
        if not is_side and pictures.likely_height(shape, axis) is not None:
            axes.append(axis)
    every = itertools.product(range(MOST_DEPTH, 1, -1), axes)
    return [Stacking(depth, axis) for depth, axis in every if shape[axis] % depth == 0]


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
    zeros_before = not frames[:, :-1].tobytes().strip(b"\0")
    return zeros_before or _overlaps((observation, observation), stacking)


class StackFinder:
    """Watches observations of one shape, and keeps its answer up to date.

    Args:
        picture: Its axes, if an observation could also be a single picture.
        rows_between: How many rows pass between looks.
    """

    def __init__(
        self, shape: tuple[int, ...], picture: pictures.Axes | None, rows_between: int = 256
    ) -> None:
        self._rows_between = rows_between
        self.stacking = Stacking()
        self.proven = False  # The answer rests on observations that changed.
        self.overlap_lost = False  # They look like stacks, but share no frame.
        self.candidates = _candidates(shape, picture)
        self._earlier: list[np.ndarray] = []  # From the batch before.
        self._rows_to_wait = self._pairs = 0
        self._errors = np.zeros((len(self.candidates), 2))  # Summed over the pairs of a look.
        self._votes: Counter[Stacking] = Counter()
        self._proofs: set[Stacking] = set()
        self._begun = False

    def is_due(self, rows: int) -> bool:
        """Count a batch's rows, and say whether it is worth a look."""
        self._rows_to_wait -= rows
        return self._rows_to_wait <= 0 and bool(self.candidates)

    def look(self, pairs: Iterable[Pair], first: np.ndarray, *others: np.ndarray) -> None:
        """Take a batch's `pairs` of an observation and the one that may be after it.

        Its `first` observation is also compared with the first and `others` of the batch before.
        """
        across = [(earlier, first) for earlier in self._earlier]
        tried = itertools.islice(itertools.chain(across, pairs), _MOST_PAIRS_TRIED)
        differing = (pair for pair in tried if pair[0].tobytes() != pair[1].tobytes())
        for pair in itertools.islice(differing, _PAIRS):
            self._vote(pair)
        if self._proofs or (self._votes and not self._begun):
            best = max(self._proofs or self._votes, key=lambda s: (self._votes[s], s.depth))
            if not self.proven or not self._votes[self.stacking]:
                self.stacking, self.proven = best, bool(self._proofs)
        elif not self._begun and not self._pairs:
            # Three equal channels are more likely a gray picture.
            guesses = (s for s in self.candidates if first.shape[s.axis] != 3)
            self.stacking = next((s for s in guesses if _is_padded(first, s)), self.stacking)
        self._begun, self._earlier = True, [one.copy() for one in (first, *others)]
        if self._pairs >= _PAIRS:
            self._conclude()

    def _vote(self, pair: Pair) -> None:
        self._pairs += 1
        fitting = next((one for one in self.candidates if _overlaps(pair, one)), None)
        if fitting is not None:
            self._votes[fitting] += 1
            if _is_proof(pair[1], fitting):
                self._proofs.add(fitting)
        elif pair[0].dtype.kind == "f" and self.candidates:
            self._errors += [_squared_errors(pair, one) for one in self.candidates]

    def _conclude(self) -> None:
        if not self._votes:
            shifted, in_place = self._errors.T
            self.overlap_lost |= self.proven or bool((shifted < in_place / 4).any())
            self.stacking = self.stacking if self.proven else Stacking()
        self._rows_to_wait, self._pairs, self._errors[:] = self._rows_between, 0, 0
        self._votes, self._proofs, self._earlier = Counter(), set(), []
