"""Goes through a buffer once, to learn where its steps' frames lie and what they weigh."""

from __future__ import annotations

import math
import zlib
from typing import NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._io.progress import progress
from lazyclip._reference.rows import numbered
from lazyclip._torchrl.pool.blocks import SHORTEST_BLOCK, EpochSamples, Sizes, StepGroups, heads
from lazyclip._torchrl.pool.keys import FrameKeys, video_of
from lazyclip._torchrl.pool.steps import BufferSteps, Need
from lazyclip.errors import UsageError

# The frames that consecutive steps share are counted at this many places, over this many steps.
_PLACES, _STEPS = 8, 512
# Another key's frame from further back, such as an episode's first, is no part of a step's window.
_NEAR_FRAMES = 64

# How many frames of each type a step needs, with no zeros at the end.
Kind = tuple[int, ...]


class FrameLocations(NamedTuple):
    runs: StepGroups
    sizes: Sizes
    checksum: int  # Of all that an order follows from, beside the loader's settings.


def _leading_frames(needs: list[Need], keys: FrameKeys, count: int) -> Ints:
    """The frame that places each step, or -1 if it needs none.

    It is from the camera that is dearest to seek in, of those that move on with the steps.
    """
    earliest = np.full((len(needs), count), -1)
    merits = []
    for own, need in zip(earliest, needs, strict=True):
        own[need.steps] = need.keys.min(1)
        distinct = np.unique(own[need.steps])
        # Rounded, so that like cameras tie, and all parts of the buffer follow the first.
        cost = round(math.log2(keys.groups(distinct[heads(video_of(distinct))])[1]))
        merits.append((len(distinct) / len(need.steps), cost))
    most = max((moving for moving, _ in merits), default=0)
    ranked = sorted(range(len(needs)), key=lambda n: (2 * merits[n][0] <= most, -merits[n][1]))
    lead = np.full(count, -1)
    for number in reversed(ranked):
        lead = np.where(earliest[number] < 0, lead, earliest[number])
    # A block that began after a step's earliest frame would decode the group before it too.
    near = (earliest >= 0) & (earliest >= lead - _NEAR_FRAMES)
    return np.vstack([lead, np.where(near, earliest, lead)]).min(0)


def _kinds(needs: list[Need], keys: FrameKeys, count: int, known: dict[Kind, int]) -> Ints:
    counts = np.zeros((count, len(keys.types) + 1), np.int64)
    for need in needs:
        counts[need.steps, keys.type_of(need.keys[:, 0])] += need.keys.shape[1]
    firsts = heads(*counts.T)
    distinct, which = numbered(list(map(tuple, counts[firsts].tolist())))
    numbers = [known.setdefault(tuple(np.trim_zeros(kind, "b")), len(known)) for kind in distinct]
    return np.array(numbers)[which].repeat(np.diff(firsts, append=count))


def _runs_in(steps: BufferSteps, rows: Ints, kinds: dict[Kind, int]) -> tuple[list[Ints], int]:
    """Columns with an entry for each run of these rows, and the reach of their windows."""
    needs, starts = steps.needs_and_episodes(rows)
    frame = _leading_frames(needs, steps.keys, len(rows))
    kind = _kinds(needs, steps.keys, len(rows), kinds)
    group = frame.copy()
    group[frame >= 0] = steps.keys.groups(frame[frame >= 0])[0]
    group //= SHORTEST_BLOCK  # Shorter groups are taken together, to keep the runs few.
    turned_back = np.cumsum(np.diff(frame, prepend=-1) < 0)
    at = heads(group, starts, kind, turned_back)
    reach = max((np.median(np.ptp(need.keys, axis=1)) for need in needs), default=0)
    columns = [frame[at], rows[at], np.diff(at, append=len(rows)), group[at], starts[at], kind[at]]
    return columns, 1 + int(reach)


def _count_frames(steps: BufferSteps, runs: StepGroups, kind: int, types: int) -> Ints:
    """The most distinct frames of each type that 0, 1, 2... steps of a kind were seen to need."""
    samples = EpochSamples(StepGroups(*(column[runs.kind == kind] for column in runs)))
    length, taken = min(_STEPS, steps.count), min(_STEPS, len(samples))
    most = np.zeros((length + 1, types), np.int64)
    for first in np.unique(np.linspace(0, len(samples) - taken, _PLACES).astype(int)):
        keys, step = steps.frames(samples.rows_at(first + np.arange(taken)))
        counts = np.zeros((length + 1, len(steps.keys.types)), np.int64)
        np.add.at(counts, (1 + step, steps.keys.type_of(keys)), 1)
        most = np.maximum(most, counts[:, :types].cumsum(0))
    return most


def _numbers(changes: np.ndarray) -> Ints:
    return np.append(0, changes.cumsum()).astype(np.int32)


def survey(steps: BufferSteps) -> FrameLocations:
    kinds: dict[Kind, int] = {}
    parts, reach = [], 1
    with progress("Finding keyframes", steps.count, "step") as advance:
        for row in range(0, steps.count, steps.chunk):
            rows = np.arange(row, min(row + steps.chunk, steps.count))
            part, own_reach = _runs_in(steps, rows, kinds)
            parts.append(part)
            reach = max(reach, own_reach)
            advance(len(rows))
    if not steps.keys.types:
        raise UsageError(
            "The buffer decodes no video, so there is nothing to pool. Give it a "
            "DecodeVideoTransform or a RecordVideoTransform, with decoding left on."
        )
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    order = columns[0].argsort(kind="stable")
    frame, first, length, group, start, kind = (columns.pop(0)[order] for _ in range(6))

    video = video_of(frame)
    apart = (np.diff(video) != 0) | (np.diff(kind) != 0)
    new_group = apart | (np.diff(group) != 0)
    new_episode = (np.diff(video) != 0) | (np.diff(start) != 0)
    spans = np.append(0, np.flatnonzero(new_episode) + 1)
    episodes = np.unique([video[spans], start[spans]], axis=1, return_inverse=True)[1].ravel()
    runs = StepGroups(
        first=first,
        length=length.astype(np.int32),
        group=_numbers(new_group),
        stretch=_numbers(apart | new_group & new_episode),
        episode=episodes.astype(np.int32)[_numbers(new_episode)],
        kind=kind.astype(np.int32),
    )
    frame_bytes = np.array([each.nbytes for each in steps.keys.types])
    frames = np.stack([_count_frames(steps, runs, n, len(frame_bytes)) for n in kinds.values()])
    sizes = Sizes(frames, frame_bytes, np.bincount(kind, length) / steps.count, reach)
    checksum = 0
    for array in (*runs, frames, frame_bytes, *(steps.trajectories or ())):
        checksum = zlib.crc32(array.astype("<i8").data, checksum)
    return FrameLocations(runs, sizes, checksum)
