"""Episodes that advance together share their segment files, each in a lane of its own.

So a batch takes a few writes however many environments it has. A segment holds the same frame
numbers of every lane, and is finished once the slowest lane has passed it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from lazyclip._observations.episodes import EpisodeSlot
from lazyclip._record.segments import TrackWriter
from lazyclip._reference import record
from lazyclip._sources.track import Next

# Once lanes are this many segments apart, their episodes to come go to a new group.
_MOST_SEGMENTS_APART = 2


@dataclass(eq=False, slots=True)
class Lane:
    group: TrackGroup
    number: int
    slot: EpisodeSlot
    firsts: list[int]  # For each camera, the number of the lane's first frame.
    _addresses: dict[tuple[int, Next], bytes] = field(default_factory=dict)

    def address(self, camera: int, following: Next) -> bytes:
        """As the record of a reference."""
        if (camera, following) not in self._addresses:
            track = self.group.writers[camera].track.in_lane(self.number)
            self._addresses[camera, following] = record.pack(
                track.address(following), record.Defaults()
            )
        return self._addresses[camera, following]

    def track_ids(self) -> list[str]:
        return [writer.track.in_lane(self.number).id for writer in self.group.writers]

    def length(self, camera: int) -> int:
        return self.firsts[camera] + self.slot.contents[camera].length


class TrackGroup:
    """A writer for each camera, and up to `width` lanes."""

    def __init__(self, writers: list[TrackWriter], width: int) -> None:
        self.writers, self.room = writers, width
        self.lanes: dict[int, Lane] = {}  # By the number of their slot, once they are committed.
        self._next_lane = 0
        # For each camera: the shortest lane's length, and the lowest frame of any latest row.
        self._shortest, self.oldest_row = [0] * len(writers), [0] * len(writers)
        self.spread = 0  # Between the shortest and the longest lane.

    def new_lane(self, slot: EpisodeSlot) -> Lane:
        """It begins with the first segment that is not finished."""
        firsts = [
            length - length % writer.track.segment_frames
            for length, writer in zip(self._shortest, self.writers, strict=True)
        ]
        self.oldest_row = list(map(min, self.oldest_row, firsts))
        self.room, self._next_lane = self.room - 1, self._next_lane + 1
        return Lane(self, self._next_lane - 1, slot, firsts)

    def advance(self) -> None:
        """Catch up with what the lanes hold now."""
        lanes, self.spread = self.lanes.values(), 0
        for camera, writer in enumerate(self.writers):
            if not lanes:
                writer.finish()
                continue
            lengths = [lane.length(camera) for lane in lanes]
            latest = [lane.firsts[camera] + lane.slot.contents[camera].latest for lane in lanes]
            self._shortest[camera], self.oldest_row[camera] = min(lengths), min(latest)
            self.spread = max(self.spread, max(lengths) - self._shortest[camera])
            writer.finish(before=self._shortest[camera])
        if self.has_drifted():
            self.room = 0
            for lane in lanes:
                lane.slot.retiring = True

    def has_drifted(self) -> bool:
        return self.spread > _MOST_SEGMENTS_APART * self.writers[0].track.segment_frames

    def slowest(self) -> list[Lane]:
        """Those that are nearer to the shortest lane than to the longest."""
        found = []
        for lane in self.lanes.values():
            leads = [lane.length(camera) - least for camera, least in enumerate(self._shortest)]
            if max(leads) < self.spread / 2:
                found.append(lane)
        return found
