"""Keeps track of what each key holds, and of the format that suits it."""

from __future__ import annotations

from dataclasses import dataclass

from tensordict import NestedKey

from lazyclip._codec import delta
from lazyclip._codec.encoder import Coding
from lazyclip._observations import formats
from lazyclip._observations.formats import Format, Stacking
from lazyclip._observations.stacking import StackFinder
from lazyclip._observations.streams import FARTHEST_SEARCH
from lazyclip._runtime.process import warn_once
from lazyclip._torchrl.recorder.steps import IncomingBatch, Kind
from lazyclip.errors import UsageError

_SINGLE = Stacking()


@dataclass
class _Seen:
    kind: Kind
    finder: StackFinder | None
    chosen: tuple[Stacking, int] = (_SINGLE, 0)  # With the margin.
    format: Format | None = None


class Cameras:
    def __init__(self, folder: str, coding: Coding) -> None:
        self._folder, self._coding = folder, coding
        self._settled: dict[tuple[NestedKey, int], _Seen] = {}
        self._latest: dict[tuple[NestedKey, int], _Seen] = {}

    def formats(self, steps: IncomingBatch) -> list[Format]:
        self._latest = {}
        return [self._format(steps, number) for number in range(len(steps.cameras))]

    def settle(self) -> None:
        """The last batch was written, so later ones must be of its kind."""
        self._settled |= self._latest

    def _refuse(self, key: NestedKey, before: Kind, now: Kind) -> UsageError:
        return UsageError(
            f"{self._folder} is recording {key!r}: {before}, but this batch has {key!r}: {now}. "
            "One sample could not hold both. Convert the data, or give it a buffer and a "
            "recorder of its own."
        )

    def _new(self, steps: IncomingBatch, key: NestedKey, kind: Kind) -> _Seen:
        stored = steps.given.stored(key)
        if stored is not None and stored != kind:
            at = formats.video_plane(kind)
            if at is not None and steps.given.resized:  # Sampling gives them one size.
                shape = (*stored.shape[:at], *kind.shape[at : at + 2], *stored.shape[at + 2 :])
                stored = stored._replace(shape=shape)
            if stored != kind:
                raise self._refuse(key, stored, kind)
        # Three channels of uint8 are a colour picture to a video codec, and to offsets=.
        is_picture = formats.video_plane(kind) is not None and (
            self._coding.codec != delta.NAME or key in steps.given.history
        )
        return _Seen(kind, None if is_picture else StackFinder(kind))

    def _format(self, steps: IncomingBatch, number: int) -> Format:
        key, kind, agent = steps.cameras[number]
        camera = self._settled.get((key, agent)) or self._new(steps, key, kind)
        self._latest[key, agent] = camera
        if camera.kind != kind:
            raise self._refuse(key, camera.kind, kind)
        stacking = self._stacking(steps, number, camera.finder) if camera.finder else _SINGLE
        ahead = 0
        if kind.has_next and steps.lanes[0].ahead:
            ahead = max(max(lane.ahead or [0]) for lane in steps.lanes)
        margin = camera.chosen[1]
        if ahead or stacking.depth > 1:
            # In round figures, because a new margin takes new tracks.
            needed = max(int(ahead), FARTHEST_SEARCH) + stacking.depth
            margin = max(margin, 1 << needed.bit_length())
        if camera.format is None or camera.chosen != (stacking, margin):
            resized = steps.given.resized
            camera.format = formats.choose(key, kind, stacking, self._coding, margin, resized)
            camera.chosen = stacking, margin
        return camera.format

    def _stacking(self, steps: IncomingBatch, number: int, finder: StackFinder) -> Stacking:
        key = steps.cameras[number].key
        finder.look(steps.lanes, number)
        if key in steps.given.history:
            if finder.proven:
                raise UsageError(
                    f"{key!r} is a stack of {finder.stacking.depth} frames already, so offsets= "
                    "could count frames or stacks. Drop offsets=, and it comes back as it is."
                )
            return _SINGLE
        if finder.overlap_lost:
            warn_once(
                (self._folder, key, "overlap"),
                f"The frame stacks at {key!r} share no frames, so {self._folder} stores each one "
                "whole. They are exact, but large. To make them small, normalise or augment "
                "after sampling and not after stacking: move VecNorm or the like from the "
                "environment to the policy, or to the buffer after the recorder.",
            )
        return finder.stacking
