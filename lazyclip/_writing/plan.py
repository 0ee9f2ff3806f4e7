"""Decides which episodes share files, once all are encoded. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lazyclip._lerobot.extension import SavedColumn
from lazyclip._lerobot.saved_frames import SavedFrames
from lazyclip._writing import columns
from lazyclip._writing.columns import DEPTH, VIDEO, Feature
from lazyclip._writing.episode import Keys
from lazyclip._writing.parts import Summary

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
FILES_PER_CHUNK = 1000
FILE_MEGABYTES = 100
# These bound the memory that packing takes, and the time to index one video.
_EPISODES_PER_FILE, _ROWS_PER_FILE = 1000, 200_000


class Member(NamedTuple):
    """An episode of the dataset."""

    number: int
    first_row: int
    source: str
    part: str
    splits: tuple[str, ...]
    summary: Summary


class SavedBuffer(NamedTuple):
    """What is known of the buffer that a dataset is saved from."""

    keys: Keys
    frames: dict[str, SavedFrames]
    columns: dict[str, SavedColumn]
    robot_type: str | None = None


class FilePlan:
    def __init__(self, members: Sequence[Member], saved: SavedBuffer | None) -> None:
        self.members, self.saved = members, saved or SavedBuffer({}, {}, {})
        self.stacks = [name for name, frames in self.saved.frames.items() if frames.depth > 1]
        summaries = [member.summary for member in members]
        self.features, self.padded = columns.merged([*dict.fromkeys(s.schema for s in summaries)])
        self.labels = summaries[0].labels
        self.rows = sum(summary.length for summary in summaries)
        self.has_finals = any(summary.has_final for summary in summaries)
        texts = dict.fromkeys(task for summary in summaries for task in summary.tasks)
        self.tasks = {text: number for number, text in enumerate(texts)}
        self.splits: dict[str, list[int]] = {}
        # Each group has one file of each kind: the table, a video per camera, and metadata.
        self.groups: list[list[Member]] = []
        size = rows = 0
        for member in members:
            for split in member.splits:
                self.splits.setdefault(split, []).append(member.number)
            size, rows = size + member.summary.largest_bytes, rows + member.summary.length
            full = size > FILE_MEGABYTES << 20 or rows > _ROWS_PER_FILE
            if not self.groups or full or len(self.groups[-1]) >= _EPISODES_PER_FILE:
                self.groups.append([])
                size, rows = member.summary.largest_bytes, member.summary.length
            self.groups[-1].append(member)

    def of_kind(self, *kinds: str) -> dict[str, Feature]:
        return {name: feature for name, feature in self.features.items() if feature.kind in kinds}

    def statistics_shape(self, name: str) -> tuple[int, ...]:
        feature = self.features.get(name)
        if feature and feature.kind in (VIDEO, DEPTH):
            return (3 if feature.kind == VIDEO else 1, 1, 1)
        return feature.shape if feature and feature.shape else (1,)


def place_of(group: int) -> dict[str, int]:
    return {"chunk_index": group // FILES_PER_CHUNK, "file_index": group % FILES_PER_CHUNK}
