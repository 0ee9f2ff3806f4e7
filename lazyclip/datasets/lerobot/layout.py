"""Which frames of which videos belong to each episode. It reads no data file."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._io import files, paths
from lazyclip._io.progress import for_each_file
from lazyclip._reference import rows as _rows
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip._sources.address import Address
from lazyclip.datasets import timeline
from lazyclip.datasets.lerobot.placement import place
from lazyclip.datasets.metadata import Claims, LeRobotMetadata, chosen, positions_of
from lazyclip.errors import (
    InvalidVideoError,
    LazyClipError,
    LazyClipWarning,
    UsageError,
    VideoNotFoundError,
)


class Clip(NamedTuple):
    """One camera's frames of one episode: row i is frame `first + i` of the video."""

    episode: int
    address: Address
    first: int
    length: int
    frames_in_file: int

    @property
    def path(self) -> str:
        return self.address.path


class Fault(NamedTuple):
    episodes: list[int]
    error: LazyClipError


class Layout(NamedTuple):
    metadata: LeRobotMetadata
    episodes: Ints
    lengths: Ints
    cameras: list[str]
    # For the cameras that are videos: a clip for each episode that has no fault, in order.
    clips: dict[str, list[Clip]]
    faults: list[Fault]

    def raise_faults(self) -> None:
        if self.faults:
            error = self.faults[0].error
            bad = sorted({episode for fault in self.faults for episode in fault.episodes})
            raise type(error)(
                f"{error} To read the rest, leave out {_listed(bad)} with episodes=, or the "
                "camera with cameras=."
            ) from error.__cause__


def read_layout(
    root: paths.PathLike | LeRobotMetadata,
    *,
    episodes: Iterable[int] | None = None,
    cameras: Sequence[str] | None = None,
) -> Layout:
    """Check the chosen videos against the metadata. Their faults are returned, not raised."""
    metadata = root if isinstance(root, LeRobotMetadata) else LeRobotMetadata(root)
    cameras = metadata.cameras if cameras is None else cameras
    cameras = chosen("cameras", cameras, metadata.cameras, metadata.root)
    numbers, lengths = np.array(metadata.episodes), np.array(metadata.episode_lengths)
    selected = _select(metadata, numbers, episodes)
    MAX_FRAMES.check(sum(lengths[selected].tolist()), metadata.root)
    wanted = set(selected.tolist())

    clips: dict[str, dict[int, Clip]] = {}
    jobs: list[tuple[str, Claims, list[int]]] = []
    for camera in cameras:
        if metadata.features[camera]["dtype"] == "video":
            clips[camera], claims = {}, metadata._claims(camera)
            by_file: dict[str, list[int]] = {}
            for position in np.argsort(claims.start_seconds, kind="stable").tolist():
                if lengths[position]:
                    by_file.setdefault(claims.paths[position], []).append(position)
            jobs += [(camera, claims, held) for held in by_file.values() if wanted & set(held)]
    longer: list[tuple[int, str, int]] = []

    def check(job: tuple[str, Claims, list[int]]) -> list[Fault]:
        camera, claims, held = job
        path = claims.paths[held[0]]
        try:
            address, shown = timeline.look(path)
        except (VideoNotFoundError, InvalidVideoError) as error:
            mine = [int(numbers[position]) for position in held if position in wanted]
            cause = files.missing(path) if isinstance(error, VideoNotFoundError) else error
            return [Fault(mine, type(cause)(f"{cause} It holds {_listed(mine)}."))]
        starts, stops = claims.start_seconds[held], claims.stop_seconds[held]
        placed = place(shown, starts, stops, lengths[held], metadata.fps)
        faults = []
        # An episode that lacks frames explains the doubts about its neighbours, so it goes first.
        for at in np.argsort(placed.spare, kind="stable").tolist():
            if held[at] not in wanted:
                continue
            episode, length = int(numbers[held[at]]), int(lengths[held[at]])
            if at in placed.faults:
                message = f"{path}, episode {episode}: {placed.faults[at]}. Restore the dataset."
                faults.append(Fault([episode], InvalidVideoError(message)))
                continue
            first = int(placed.first[at])
            clips[camera][held[at]] = Clip(episode, address, first, length, len(shown.seconds))
            if placed.spare[at]:
                longer.append((episode, path, int(placed.spare[at])))
        return faults

    checked = for_each_file("Checking videos", check, jobs, under=metadata.root)
    faults = [fault for found in checked for fault in found]
    if longer:
        episode, path, spare = min(longer)
        warnings.warn(
            f"{path} has {spare} more frame(s) than episode {episode} has rows. The frames after "
            f"the last row are not used, in {_listed(sorted({e for e, _, _ in longer}))}.",
            LazyClipWarning,
            stacklevel=2,
        )
    ordered = {
        camera: [found[position] for position in selected.tolist() if position in found]
        for camera, found in clips.items()
    }
    return Layout(metadata, numbers[selected], lengths[selected], cameras, ordered, faults)


def _select(metadata: LeRobotMetadata, numbers: Ints, episodes: Iterable[int] | None) -> Ints:
    """The positions of the chosen episodes that have any steps."""
    selected: Ints = np.arange(len(numbers))
    if episodes is not None:
        if isinstance(episodes, Iterable) and not hasattr(episodes, "shape"):
            episodes = list(episodes)
        asked = _rows.integers(episodes, "episodes").reshape(-1)
        selected = positions_of(asked, numbers)
        if (selected < 0).any():
            raise UsageError(
                f"{metadata.root} has no {_listed(asked[selected < 0].tolist())}. Its "
                f"{len(numbers)} episodes run from {numbers[0]} to {numbers[-1]}."
            )
        if len(np.unique(asked)) < len(asked):
            raise UsageError("episodes names an episode twice. Name each once.")
    selected = selected[np.array(metadata.episode_lengths)[selected] > 0]
    if not len(selected):
        raise UsageError(f"No steps of {metadata.root} are chosen. Name at least one episode.")
    return selected


def _listed(episodes: list[int]) -> str:
    more = f" and {len(episodes) - 20} more" if len(episodes) > 20 else ""
    return f"episode{'s' * (len(episodes) > 1)} {', '.join(map(str, episodes[:20]))}{more}"
