"""Decides where each stretch of steps goes. Pure: no files and no encoders.

A stream holds one episode after another, with a track for each camera. There are as many streams as
episodes in progress, so each video shows one environment and compresses as such.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lazyclip.recording.steps import Steps, Stretch


class Stream(NamedTuple):
    row: int = 0  # Of the batch that last fed it.
    trajectory: int | None = None
    # The pixels that the next step must start from. None once the episode has ended.
    awaits: tuple[bytes, ...] | None = None
    episode: int = 0  # This and the rest count within the stream.
    episode_start: int = 0
    steps: int = 0


class Placement(NamedTuple):
    stretch: Stretch
    stream: int
    episode: int
    episode_start: int
    first: int  # The number of the stretch's first step.

    def frames(self, has_next: bool) -> tuple[int, int, int]:
        """In a track: the episode's first frame, the stretch's first, and the one after its last.

        Where steps have a next observation, each episode has one more frame than it has steps.
        """
        shift = self.episode * has_next
        stop = self.first + self.stretch.stop - self.stretch.start + has_next
        return self.episode_start + shift, self.first + shift, stop + shift


class StreamPlan(NamedTuple):
    placements: list[Placement]
    streams: dict[int, Stream]  # Least recently used first.
    cut_short: bool  # An episode in progress lost its stream.


def _continued(
    streams: dict[int, Stream], stretch: Stretch, pixels: tuple[bytes, ...]
) -> int | None:
    """The stream whose episode `stretch` carries on."""
    if stretch.begins:
        return None
    elsewhere = None
    for number, stream in streams.items():
        if stream.trajectory == stretch.trajectory and stream.awaits == pixels:
            if stream.row == stretch.row:
                return number
            if elsewhere is None and (pixels or stretch.trajectory is not None):
                elsewhere = number
    return elsewhere


def _vacant(streams: dict[int, Stream], stretch: Stretch) -> int | None:
    """A stream whose episode is over, or that `stretch` shows to have broken off."""
    ended = None
    for number, stream in streams.items():
        if stream.awaits is None:
            ended = number  # The most recent, so that spare streams fall idle.
        elif (stream.trajectory, stream.row) == (stretch.trajectory, stretch.row) and (
            stretch.trajectory is not None or not stream.awaits
        ):
            return number
    return ended


def plan(
    streams: dict[int, Stream],
    steps: Steps,
    stretches: list[Stretch],
    unused: Iterator[int],
    most: int,
) -> StreamPlan:
    """Place `stretches` after what `streams` hold. New streams take their numbers from `unused`."""
    streams, placements, cut_short = dict(streams), [], False
    rows = steps.shape[0]
    # Each row's first stretch comes before any other, which could take the stream that it needs.
    taken: dict[int, Stream] = {}
    heads = [stretch for stretch in stretches if not stretch.start] if rows > 1 else []
    claims: dict[Stretch, int] = {}
    for in_place in (True, False):
        for stretch in (head for head in heads if head not in claims):
            number = _continued(streams, stretch, steps.pixels(stretch.row, 0))
            if number is not None and (not in_place or streams[number].row == stretch.row):
                claims[stretch], taken[number] = number, streams.pop(number)
    for stretch in stretches:
        number = claims.get(stretch)
        if number is not None:
            streams[number] = taken.pop(number)
        elif rows == 1:
            number = _continued(streams, stretch, steps.pixels(0, stretch.start))
        continues = number is not None
        if number is None:
            number = _vacant(streams, stretch)
        if number is None and len(streams) + len(taken) >= max(most, 2 * rows * (rows > 1)):
            number, cut_short = next(iter(streams)), True
        if number is None:
            number = next(unused)
        stream = streams.pop(number, Stream(episode=-1))
        episode, start = stream.episode, stream.episode_start
        if not continues:
            episode, start = episode + 1, stream.steps
        awaits = (
            None if stretch.ends else steps.pixels(stretch.row, stretch.stop - 1, following=True)
        )
        count = stream.steps + stretch.stop - stretch.start
        streams[number] = Stream(stretch.row, stretch.trajectory, awaits, episode, start, count)
        placements.append(Placement(stretch, number, episode, start, stream.steps))
    return StreamPlan(placements, streams, cut_short)
