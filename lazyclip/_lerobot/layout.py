"""Which frames of which videos belong to each episode. It reads no data file."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._index.index import Ints
from lazyclip._io import files, paths
from lazyclip._io.progress import for_each_file
from lazyclip._lerobot import frame_times, placement
from lazyclip._lerobot.metadata import Claims, LeRobotMetadata, chosen, positions_of
from lazyclip._reference import rows as _rows
from lazyclip._sources.address import Address
from lazyclip.errors import (
    InvalidVideoError,
    LazyClipError,
    LazyClipWarning,
    UsageError,
    VideoNotFoundError,
)


class EpisodeClip(NamedTuple):
    """One camera's frames of one episode. Row i is `frames[i]`, or else frame `first + i`."""

    episode: int
    address: Address
    first: int
    length: int
    frames_in_file: int
    stop: int  # Of the episode's stretch of the video.
    frames: Ints | None = None

    @property
    def path(self) -> str:
        return self.address.path


class Fault(NamedTuple):
    episodes: list[int]
    error: LazyClipError


class Remark(NamedTuple):
    """What is odd about episodes of one video that can still be read."""

    episodes: list[int]
    path: str
    doubt: str | None  # Why their rows may be misplaced. None if they only have spare frames.
    spare: list[int]
    camera: str


class VideoLayout(NamedTuple):
    metadata: LeRobotMetadata
    episodes: Ints
    lengths: Ints
    cameras: list[str]
    # For the cameras that are videos: a clip for each episode that has no fault, in order.
    clips: dict[str, list[EpisodeClip]]
    faults: list[Fault]
    remarks: list[Remark]

    def raise_faults(self) -> None:
        if self.faults:
            error = self.faults[0].error
            bad = sorted({episode for fault in self.faults for episode in fault.episodes})
            raise type(error)(
                f"{error} To read the rest, leave out {listed(bad)} with episodes=, or the "
                "camera with cameras=."
            ) from error.__cause__


def misplaced(remark: Remark) -> str:
    return (
        f"Rows may be misplaced in {listed(remark.episodes)} of {remark.path}: {remark.doubt}. "
        "Leave them out with episodes=. Or look at their first frames with `lazyclip preview`, "
        "and pass allow_misplaced_rows=True if those are right."
    )


def warn_of(remarks: Iterable[Remark], episodes: Ints, refuse_doubts: bool = False) -> None:
    """One warning of each kind, for those of `episodes` that have remarks."""
    spare: list[tuple[int, str, int]] = []
    doubts: list[Remark] = []
    remarks = list(remarks)
    wanted = set(episodes.tolist()) if remarks else set()
    for remark in remarks:
        if remark.doubt is None:
            pairs = zip(remark.episodes, remark.spare, strict=True)
            spare += [(episode, remark.path, n) for episode, n in pairs if episode in wanted]
        elif not wanted.isdisjoint(remark.episodes):
            mine = [episode for episode in remark.episodes if episode in wanted]
            doubts.append(remark._replace(episodes=mine))
    if doubts:
        others = {episode for doubt in doubts for episode in doubt.episodes}
        others -= set(doubts[0].episodes)
        more = f" The same goes for {listed(sorted(others))}." if others else ""
        if refuse_doubts:
            raise InvalidVideoError(misplaced(doubts[0]) + more)
        warnings.warn(misplaced(doubts[0]) + more, LazyClipWarning, stacklevel=3)
    if spare:
        episode, path, count = min(spare)
        warnings.warn(
            f"{path} has {count} more frame(s) than episode {episode} has rows. The frames after "
            f"the last row are not used, in {listed(sorted({e for e, _, _ in spare}))}.",
            LazyClipWarning,
            stacklevel=3,
        )


def read_layout(
    root: paths.PathLike | LeRobotMetadata,
    *,
    episodes: Iterable[int] | None = None,
    cameras: Sequence[str] | None = None,
) -> VideoLayout:
    """Check the chosen videos against the metadata alone. Faults are returned, not raised."""
    metadata = root if isinstance(root, LeRobotMetadata) else LeRobotMetadata(root)
    cameras = choose_cameras(metadata, cameras)
    return check(metadata, select(metadata, episodes), cameras, claims_of(metadata, cameras), None)


def choose_cameras(metadata: LeRobotMetadata, cameras: Sequence[str] | None) -> list[str]:
    cameras = metadata.cameras if cameras is None else cameras
    return chosen("cameras", cameras, metadata.cameras, metadata.root)


def claims_of(metadata: LeRobotMetadata, cameras: Sequence[str]) -> dict[str, Claims]:
    return {c: metadata._claims(c) for c in cameras if metadata.features[c]["dtype"] == "video"}


def check(
    metadata: LeRobotMetadata,
    selected: Ints,
    cameras: list[str],
    claims: dict[str, Claims],
    times: np.ndarray | None,
) -> VideoLayout:
    """Place the episodes at the positions `selected`, whose timestamps `times` has end to end."""
    numbers, lengths = (metadata._episodes[name] for name in ("episode_index", "length"))
    heads = np.full(len(numbers), -1)
    heads[selected] = np.cumsum(lengths[selected]) - lengths[selected]
    finals, jobs = metadata._has_final, []
    for camera, claimed in claims.items():
        which = claimed.files.which
        sharing = np.flatnonzero(np.isin(which, which[selected]) & (lengths > 0))
        sharing = sharing[np.argsort(claimed.start_seconds[sharing], kind="stable")]
        for _, held in _rows.group_rows(which, sharing):
            facts = (numbers[held], lengths[held], finals[held], heads[held])
            jobs.append(_PlacedVideo(camera, claimed, held, *facts, metadata.fps))
    for_each_file("Checking videos", lambda job: job.check(times), jobs, under=metadata.root)
    clips: dict[str, dict[int, EpisodeClip]] = {camera: {} for camera in claims}
    for job in jobs:
        clips[job.camera] |= job.clips
    order = numbers[selected].tolist()
    return VideoLayout(
        metadata,
        numbers[selected],
        lengths[selected],
        cameras,
        {camera: [found[n] for n in order if n in found] for camera, found in clips.items()},
        [fault for job in jobs for fault in job.faults],
        [remark for job in jobs for remark in job.remarks],
    )


class _PlacedVideo:
    """One file, and all the episodes that claim a stretch of it, chosen or not."""

    def __init__(
        self,
        camera: str,
        claims: Claims,
        held: Ints,
        numbers: Ints,
        lengths: Ints,
        finals: np.ndarray,
        heads: Ints,
        fps: float,
    ) -> None:
        self.camera, self._path = camera, claims.files.paths[claims.files.which[held[0]]]
        self._starts, self._stops = claims.start_seconds[held], claims.stop_seconds[held]
        self._numbers, self._lengths, self._finals, self._fps = numbers, lengths, finals, fps
        self._heads = heads  # Where each episode's timestamps start, or -1 if it is not chosen.
        self.clips: dict[int, EpisodeClip] = {}
        self.faults: list[Fault] = []
        self.remarks: list[Remark] = []

    def check(self, times: np.ndarray | None) -> None:
        try:
            self._place(*frame_times.look(self._path), times)
        except (VideoNotFoundError, InvalidVideoError) as error:
            mine = self._numbers[self._heads >= 0].tolist()
            cause = files.missing(self._path) if isinstance(error, VideoNotFoundError) else error
            self.clips = {}
            self.faults = [Fault(mine, type(cause)(f"{cause} It holds {listed(mine)}."))]

    def _place(
        self, address: Address, video: frame_times.FrameTimes, times: np.ndarray | None
    ) -> None:
        shown, lengths, fps = video.seconds, self._lengths, self._fps
        half = placement.half_period(shown, fps)
        # Few files start later than 0, and asking takes FFmpeg milliseconds.
        origin = functools.cache(lambda: frame_times.origin(self._path))
        # Times follow the file's clock, unless the first is before its first frame.
        shift = origin() if self._starts[0] > half and self._starts[0] >= origin() - half else 0.0
        starts, stops = self._starts - shift, self._stops - shift
        changes = functools.partial(_changes, address, len(shown))
        found = placement.stretches(
            video, self._numbers, starts, stops, lengths, self._finals, half, changes
        )
        wanted = np.flatnonzero(self._heads >= 0).tolist()
        faults = {at: found.faults[at] for at in wanted if at in found.faults}
        doubts = {at: found.doubts[at] for at in wanted if at in found.doubts}
        sound = [at for at in wanted if at not in faults]
        frames: dict[int, Ints | None] = {}
        if times is not None and sound:
            own = [times[self._heads[at] :][: lengths[at]] for at in sound]
            joined = np.concatenate(own, dtype=np.float64)
            agree = placement.witnesses_agree(
                shown, found.first[sound], lengths[sound], joined, half
            )
            lead = origin if len(lengths) == 1 and not shift else float
            for place in np.flatnonzero(~agree).tolist():
                at, seconds = sound[place], own[place].astype(np.float64)
                stretch = range(found.first[at], found.stop[at])
                try:
                    frames[at], doubt = placement.settle(
                        shown, stretch, seconds, fps, half, found.unclaimed, lead
                    )
                except placement.Contradiction as contradiction:
                    faults[at] = str(contradiction)
                else:
                    doubts |= {at: doubt} if doubt else {}

        spare = found.stop - found.first - lengths
        # An episode that lacks frames explains the faults of its neighbours, so it goes first.
        for at in sorted(faults, key=lambda at: min(0, spare[at])):
            episode = int(self._numbers[at])
            message = f"{self._path}, episode {episode}: {faults[at]}. Restore the dataset."
            self.faults.append(Fault([episode], InvalidVideoError(message)))
        remarks: dict[str | None, Remark] = {}
        facts = np.stack([self._numbers, found.first, lengths, found.stop, spare], 1).tolist()
        for at in (at for at in sound if at not in faults):
            episode, first, length, stop, unused = facts[at]
            timed = frames.get(at)
            self.clips[episode] = EpisodeClip(
                episode, address, first, length, len(shown), stop, timed
            )
            if at in doubts or (unused and timed is None):
                doubt = doubts.get(at)
                remark = remarks.setdefault(doubt, Remark([], self._path, doubt, [], self.camera))
                remark.episodes.append(episode)
                remark.spare.append(unused)
        self.remarks = list(remarks.values())


def _changes(address: Address, count: int, frames: Ints) -> np.ndarray:
    """How much each of these frames differs from the one before it."""
    pairs = np.stack([frames - 1, frames], 1).ravel()
    counted = address._replace(extra=count.to_bytes(4, "little"))
    request = Request([counted], np.zeros_like(pairs), pairs, torch.float32)
    (pictures,) = Reader(size=(32, 32), num_threads=1).read([request])
    return np.abs(pictures.numpy()[1::2] - pictures.numpy()[::2]).mean((1, 2, 3))


def select(
    metadata: LeRobotMetadata, episodes: Iterable[int] | None, split: str | None = None
) -> Ints:
    """The positions of the chosen episodes that have any steps."""
    numbers = metadata._episodes["episode_index"]
    if split is not None:
        splits = metadata.splits
        members = splits[chosen("split", [split], list(splits), metadata.root)[0]]
        if episodes is None:
            episodes = members
    selected: Ints = np.arange(len(numbers))
    if episodes is not None:
        if isinstance(episodes, Iterable) and not hasattr(episodes, "shape"):
            episodes = list(episodes)
        asked = _rows.integers(episodes, "episodes").reshape(-1)
        selected = positions_of(asked, numbers)
        if (selected < 0).any():
            raise UsageError(
                f"{metadata.root} has no {listed(asked[selected < 0].tolist())}. Its "
                f"{len(numbers)} episodes run from {numbers[0]} to {numbers[-1]}."
            )
        if len(np.unique(asked)) < len(asked):
            raise UsageError("episodes names an episode twice. Name each once.")
        if split is not None:
            selected = selected[np.isin(asked, members)]
    selected = selected[metadata._episodes["length"][selected] > 0]
    if not len(selected):
        raise UsageError(f"No steps of {metadata.root} are chosen. Name at least one episode.")
    return selected


def listed(episodes: list[int]) -> str:
    more = f" and {len(episodes) - 20} more" if len(episodes) > 20 else ""
    return f"episode{'s' * (len(episodes) > 1)} {', '.join(map(str, episodes[:20]))}{more}"
