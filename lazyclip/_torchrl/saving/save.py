"""`save_lerobot`."""

from __future__ import annotations

import functools
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensordict import NestedKey

from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._torchrl.saving import naming
from lazyclip._torchrl.saving.boundaries import find_episodes
from lazyclip._torchrl.saving.maker import TASK, EpisodeMaker
from lazyclip._torchrl.saving.origins import Origin, refuse_gaps_in_mixture
from lazyclip._torchrl.saving.stored import StoredSteps
from lazyclip._torchrl.saving.survey import BufferContents, as_key, shown
from lazyclip._torchrl.saving.tracing import find_origins
from lazyclip._writing import destination, rates, writer
from lazyclip._writing.coding import KEYFRAME_INTERVAL, EncodingOptions
from lazyclip._writing.episode import Entry
from lazyclip._writing.kinds import StatedKinds
from lazyclip._writing.writer import DatasetReport
from lazyclip.errors import LazyClipWarning, UsageError

_PARTIAL = ("keep", "drop")


def save_lerobot(
    buffer: Any,
    root: paths.PathLike,
    *,
    fps: float | None = None,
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
    depth: Sequence[NestedKey] | None = None,
    labels: Sequence[NestedKey] | None = None,
    colour: Sequence[NestedKey] | None = None,
    depth_unit: str | None = None,
) -> DatasetReport:
    """Write the steps of a replay buffer or a tensordict as a LeRobot v3.0 dataset.

    Steps are sorted back into episodes, and padding rows are left out. A `LeRobotReplayBuffer` with
    `transitions=True` gives the transitions again, under their own keys, and with frames and stacks
    in their own shape and dtype. Steps that were loaded from datasets keep those datasets' final
    observations, tasks, splits and names.

    `lossless`, `crf`, `keyframe_interval`, `size`, `depth`, `labels`, `colour` and `depth_unit` are
    as in `convert_to_lerobot`, with keys for names.

    Args:
        buffer: Its steps may hold references or pixels. Nothing may write to it meanwhile.
        root: A new or empty folder.
        fps: Steps per second. Required unless the steps were loaded from a dataset.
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
    coding = (lossless, crf, keyframe_interval, size)
    EncodingOptions.checked(1 if fps is None else fps, *coding)  # Before every step is read.
    if partial not in _PARTIAL:
        raise UsageError(f"partial must be one of {_PARTIAL}, got {partial!r}.")
    stated = StatedKinds.checked(depth_unit, depth=depth, labels=labels, colour=colour)
    stated = stated._replace(by_name={as_key(key): kind for key, kind in stated.by_name.items()})
    folder, steps = destination.local_folder(root), StoredSteps(buffer)
    if fps is None and not naming.own_keys(steps.stored(0), steps.mixture):
        raise UsageError("Give fps=, the steps per second. Only a dataset's steps can do without.")
    refuse_gaps_in_mixture(steps, cameras)
    survey = BufferContents(steps, cameras, stated)
    episodes, notes = find_episodes(steps, survey, traj_key, partial, done_is_success)
    windows = survey.settle_stacks()
    needs_tasks = task is None and TASK not in survey.columns
    origins = find_origins(steps, survey, episodes, needs_tasks)
    datasets = list(dict.fromkeys(origin.dataset for origin in origins if origin))
    if windows and not datasets:
        listed = ", ".join(map(shown, windows))
        notes.append(f"Of each window at {listed}, only the step's own entry is saved.")
    if survey.own and not all(origins):
        notes.append(_of_unknown_origin(episodes[origins.index(None)], task))
    own = _own_rate(survey, episodes, origins)
    if own is None and fps is None:
        raise UsageError("Give fps=, the steps per second, as nothing in the steps shows it.")
    options = EncodingOptions.checked(own if fps is None else fps, *coding)
    maker = EpisodeMaker(steps, survey, datasets, state, task, lossless)
    stamp = uuid.uuid4().hex  # Nothing shows that a buffer is as it was, so no work is reused.
    entries = []
    for rows, origin in zip(episodes, origins, strict=True):
        splits = tuple(origin.dataset.splits.get(origin.episode, ())) if origin else ()
        load = functools.partial(maker.make, rows, origin)
        entries.append(Entry(f"step {rows[0]}", stamp, load, splits))
    report = writer.write_dataset(
        folder, entries, options, saved=maker.saved, approve=steps.refuse_change
    )
    report.notes[:0] = notes + rates.notes_on(fps, own) + maker.notes
    report.state, report.action, report.mapping = maker.state, maker.action, maker.mapping
    for note in report.notes:
        warnings.warn(note, LazyClipWarning, stacklevel=2)
    return report


def _of_unknown_origin(rows: Ints, task: str | None) -> str:
    """With `task`, the user has said what the steps are, and gets a note in place of an error."""
    cause = f"The episode at step {rows[0]:,} is a dataset's, but nothing shows which one's"
    if task is None:
        raise UsageError(
            f"{cause}, so its tasks, names and final observations would be lost. Call load_lerobot "
            "on that dataset in this process, and leave the steps' observations and their episode "
            "and frame numbers alone. To save only what the steps hold, pass task=, or remove "
            '"task_index".'
        )
    return f"{cause}, so only the names and final observations that its steps hold are saved."


def _own_rate(
    survey: BufferContents, episodes: Sequence[Ints], origins: Sequence[Origin | None]
) -> float | None:
    """Of steps that came from datasets: what those state, or else what the timestamps show."""
    own, found = survey.own, {}
    for rows, origin in zip(episodes, origins, strict=True):
        if origin:
            found[origin.dataset.metadata.root] = origin.dataset.metadata.fps
        elif "timestamp" in own and len(rows) > 1:
            period = float(np.median(np.diff(survey.columns[own["timestamp"]][rows].ravel())))
            if period > 0:
                found[f"the episode at step {rows[0]:,}"] = round(1 / period, 2)
    return rates.common_rate(found, "Save them apart.")
