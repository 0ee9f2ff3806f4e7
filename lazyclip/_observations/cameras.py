"""Keeps track of what each key holds, and of the format that suits it."""

from __future__ import annotations

from dataclasses import dataclass

from lazyclip._codec import delta
from lazyclip._codec.encoder import Coding
from lazyclip._observations import formats
from lazyclip._observations.batch import CameraArrays, IncomingBatch, Key, Kind, WriteContext
from lazyclip._observations.formats import Format
from lazyclip._observations.placement import FARTHEST_SEARCH
from lazyclip._observations.stacking import StackFinder, Stacking
from lazyclip._runtime.process import warn_once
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
        self._settled: dict[tuple[Key, int], _Seen] = {}
        self._latest: dict[tuple[Key, int], _Seen] = {}

    def formats(self, batch: IncomingBatch, given: WriteContext) -> list[Format]:
        self._latest = {}
        return [self._format(batch, arrays, given) for arrays in batch.cameras]

    def settle(self) -> None:
        """The last batch was written, so later ones must be of its kind."""
        self._settled |= self._latest

    def _refuse(self, key: Key, before: Kind, now: Kind) -> UsageError:
        return UsageError(
            f"{self._folder} is recording {key!r}: {before}, but this batch has {key!r}: {now}. "
            "One sample could not hold both. Convert the data, or give it a buffer and a "
            "recorder of its own."
        )

    def _new(self, key: Key, kind: Kind, given: WriteContext) -> _Seen:
        stored, picture = given.stored(key), formats.video_axes(kind)
        if stored is not None and stored != kind:
            if picture is not None and given.resized:  # Sampling gives them one size.
                at = picture.height
                shape = (*stored.shape[:at], *kind.shape[at : at + 2], *stored.shape[at + 2 :])
                stored = stored._replace(shape=shape)
            if stored != kind:
                raise self._refuse(key, stored, kind)
        # Three channels of uint8 are a colour picture to a video codec, and to offsets=.
        is_picture = picture and (self._coding.codec != delta.NAME or key in given.history)
        return _Seen(kind, None if is_picture else StackFinder(kind.shape, picture))

    def _format(self, batch: IncomingBatch, arrays: CameraArrays, given: WriteContext) -> Format:
        key, agent, kind, *_ = arrays
        camera = self._settled.get((key, agent)) or self._new(key, kind, given)
        self._latest[key, agent] = camera
        if camera.kind != kind:
            raise self._refuse(key, camera.kind, kind)
        stacking = _SINGLE
        if camera.finder is not None:
            stacking = self._stacking(batch, arrays, camera.finder, key in given.history)
        ahead = max(batch.ahead) if kind.has_next and batch.ahead else 0
        margin = camera.chosen[1]
        if ahead or stacking.depth > 1:
            # In round figures, because a new margin takes new tracks.
            needed = max(int(ahead), FARTHEST_SEARCH) + stacking.depth
            margin = max(margin, 1 << needed.bit_length())
        if camera.format is None or camera.chosen != (stacking, margin):
            camera.format = formats.choose(key, kind, stacking, self._coding, margin, given.resized)
            camera.chosen = stacking, margin
        return camera.format

    def _stacking(
        self, batch: IncomingBatch, arrays: CameraArrays, finder: StackFinder, has_offsets: bool
    ) -> Stacking:
        key, seen = arrays.key, arrays.seen
        if finder.is_due(len(seen)):
            last = seen[1 : batch.flags.starts[1]][-1:]
            finder.look(batch.neighbours(arrays), seen[0], *last)
        if has_offsets:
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
