"""`save_lerobot`."""

from __future__ import annotations

import functools
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

from tensordict import NestedKey

from lazyclip._io import paths
from lazyclip._torchrl.saving.boundaries import find_episodes
from lazyclip._torchrl.saving.maker import EpisodeMaker
from lazyclip._torchrl.saving.stored import StoredSteps
from lazyclip._torchrl.saving.survey import BufferContents, shown
from lazyclip._writing import destination, writer
from lazyclip._writing.coding import KEYFRAME_INTERVAL, EncodingOptions
from lazyclip._writing.episode import Entry
from lazyclip._writing.writer import DatasetReport
from lazyclip.errors import LazyClipWarning, UsageError

_PARTIAL = ("keep", "drop")


def save_lerobot(
    buffer: Any,
    root: paths.PathLike,
    *,
    fps: float,
    lossless: bool = False,
    crf: int | None = None,
    keyframe_interval: int = KEYFRAME_INTERVAL,
    size: Sequence[int] | None = None,
    cameras: Sequence[NestedKey] | None = None,
    state: Sequence[NestedKey] | None = None,
    task: str | None = None,
    traj_key: NestedKey | None = None,
    partial: str = "keep",
    done_is_success: bool | None = None,
) -> DatasetReport:
    """Write the steps of a replay buffer or a tensordict as a LeRobot v3.0 dataset.

    Steps are sorted back into episodes, and a frame stack is saved as its newest frame.
    `load_lerobot(root, transitions=True)` gives the transitions again, under their own keys.
    `lossless`, `crf`, `keyframe_interval` and `size` are as in `convert_to_lerobot`.

    Args:
        buffer: Its steps may hold references or pixels. Nothing may write to it meanwhile.
        root: A new or empty folder.
        fps: Steps per second.
        cameras: The keys of the frames to save. By default, all.
        state: The observations that make `observation.state`. By default the key "observation"
            or "state", or else all that are vectors of floats.
        task: The instruction of every step. By default, that at "language_instruction".
        traj_key: Where trajectory ids are. By default `("collector", "traj_ids")`, "traj_ids"
            or "episode", if present.
        partial: Whether to "keep" or "drop" episodes that lack their start or their end.
        done_is_success: Whether the flags mark successful steps, so that only ids and
            observations end an episode. By default, only if the steps came from a dataset.
    """
    options = EncodingOptions.checked(fps, lossless, crf, keyframe_interval, size)
    if partial not in _PARTIAL:
        raise UsageError(f"partial must be one of {_PARTIAL}, got {partial!r}.")
    folder, steps = destination.local_folder(root), StoredSteps(buffer)
    survey = BufferContents(steps, cameras)
    episodes, notes = find_episodes(steps, survey, traj_key, partial, done_is_success)
    stacked = survey.settle_stacks()
    if stacked:
        listed = ", ".join(map(shown, stacked))
        notes.append(f"Of each stack or window at {listed}, only the step's own entry is saved.")
    maker = EpisodeMaker(steps, survey, state, task)
    stamp = uuid.uuid4().hex  # Nothing shows that a buffer is as it was, so no work is reused.
    entries = [
        Entry(f"step {rows[0]}", stamp, functools.partial(maker.make, rows)) for rows in episodes
    ]
    report = writer.write_dataset(
        folder, entries, options, keys=maker.keys, approve=steps.refuse_change
    )
    report.notes[:0] = notes + maker.notes
    report.state, report.action = maker.state, maker.action
    for note in report.notes:
        warnings.warn(note, LazyClipWarning, stacklevel=2)
    return report
