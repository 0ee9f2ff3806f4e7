"""The datasets that steps were loaded from, which know more of them than the steps hold."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import NestedKey

from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.metadata import LeRobotMetadata, positions_of
from lazyclip._lerobot.mixture import DATASET
from lazyclip._lerobot.saved_frames import Leads, SavedFrames, saved_frames
from lazyclip._lerobot.table import is_numeric
from lazyclip._torchrl.saving.stored import Key, StoredSteps
from lazyclip._torchrl.saving.survey import as_key, shown
from lazyclip._writing.episode import BOOKKEEPING, OBSERVATION
from lazyclip.errors import UsageError
from lazyclip.ref import holds_references

_MASKS = {"_is_missing": "only some of them have", "_dim_is_pad": "they have other widths of"}


class LoadedDataset:
    """Attributes:
    names: LeRobot's name for each key that it was loaded with, and that the steps still have.
    unloaded: Its columns that are not numbers, if the steps have all that are. Those were left
        out by default, and not by choice.
    """

    def __init__(self, metadata: LeRobotMetadata, names: dict[Key, str], present: set[Key]) -> None:
        self.metadata, self.frames = metadata, saved_frames(metadata)
        self.names = {key: name for key, name in names.items() if key in present}
        columns = [n for n in metadata.features if n not in (*metadata.cameras, *BOOKKEEPING)]
        numeric = {name for name in columns if is_numeric(metadata.features[name])}
        self.unloaded: list[str] = []
        if numeric <= set(self.names.values()):
            taken = {*numeric, *names.values(), "task"}
            self.unloaded = [name for name in columns if name not in taken]
        self.texts = [n for n in self.unloaded if metadata.features[n]["dtype"] == "string"]
        self.positions: dict[int, int] = {}  # For each episode in use, its place among those.
        self._numbers = metadata._episodes["episode_index"]
        self._order = np.argsort(self._numbers)
        self._leads: dict[str, Leads] = {}
        self.splits: dict[int, list[str]] = {}
        for split, episodes in metadata.splits.items():
            for episode in episodes:
                self.splits.setdefault(episode, []).append(split)

    def position_of(self, episode: int) -> int:
        return int(positions_of(np.array([episode]), self._numbers, self._order)[0])

    def feature(self, key: Key) -> dict[str, Any]:
        return self.metadata.features.get(self.names.get(key, ""), {})

    @functools.cached_property
    def rows(self) -> Dataset:
        """The observations of the episodes in use, with their final ones, and `texts`."""
        names = [name for name in self.names.values() if name in self.metadata.features]
        cameras = [name for name in names if name in self.metadata.cameras]
        columns = [name for name in names if name.startswith(OBSERVATION) and name not in cameras]
        selected = np.array(list(self.positions))
        wanted = [*columns, *self.texts]
        rows = Dataset(self.metadata, selected, cameras, wanted, shared=False, allow_misplaced=True)
        rows.load_finals([*cameras, *columns])
        return rows

    def lead(self, camera: str, form: SavedFrames, episode: int) -> np.ndarray | None:
        if camera not in self._leads:
            self._leads[camera] = Leads(self.metadata, camera, form)
        return self._leads[camera].of(episode)


class Origin(NamedTuple):
    """The rows of a dataset that an episode is."""

    dataset: LoadedDataset
    episode: int
    position: int  # In the dataset's metadata.
    first: int
    stop: int

    @property
    def is_to_the_end(self) -> bool:
        return self.stop == self.dataset.metadata._episodes["length"][self.position]

    def values(self, key: Key, rows: Ints) -> np.ndarray | None:
        """Of an observation, with frames as `[N, C, H, W]`. None if the dataset lacks it."""
        name, steps = self.dataset.names.get(key), self.dataset.rows
        episode = np.full_like(rows, self.dataset.positions[self.position])
        if name in steps.cameras:
            return Reader().read([steps.request(name, episode, rows)])[0].numpy()
        return steps.column(name, episode, rows) if name in steps.names else None

    def texts(self) -> dict[str, np.ndarray]:
        if not self.dataset.texts:
            return {}
        rows = np.arange(self.first, self.stop)
        episode = np.full_like(rows, self.dataset.positions[self.position])
        found = self.dataset.rows.read(self.dataset.texts, episode, rows)
        return {name: np.array([t or "" for t in texts], object) for name, texts in found.items()}

    def lead(self, key: Key, form: SavedFrames) -> np.ndarray | None:
        """The older frames of the first stack."""
        stored = self.dataset.lead(self.dataset.names[key], form, self.episode)
        if not self.first:
            return stored
        rows = self.first + np.arange(1 - form.depth, 0)
        frames = self.values(key, rows.clip(0))
        assert frames is not None
        frames = frames[:, : form.channels].transpose(0, 2, 3, 1)
        if stored is not None:
            frames[rows < 0] = stored[rows[rows < 0]]
        return frames


def is_mask_of_mixture(key: Key) -> bool:
    return key[-1].endswith(tuple(_MASKS))


def refuse_gaps_in_mixture(steps: StoredSteps, cameras: Sequence[NestedKey] | None) -> None:
    """A mixture's samples have zeros for what a dataset lacks. Saved, those would pass for data."""
    row, faults = steps.stored(0), []
    wanted = (
        None
        if cameras is None
        else {*map(as_key, [cameras] if isinstance(cameras, str) else cameras)}
    )
    for key in row if DATASET in row else ():
        for suffix, cause in _MASKS.items():
            masked = (*key[:-1], key[-1].removesuffix(suffix))
            is_left_out = (
                wanted is not None and masked not in wanted and holds_references(row.get(masked))
            )
            if masked != key and not is_left_out:
                faults.append(f"{cause} {shown(masked)}")
    if faults:
        raise UsageError(
            f"The datasets of this mixture differ, so they can't be one: {'; '.join(faults)}"
            ". Save them apart, or load only what they share, with cameras= and columns=."
        )


def names_of_elements(datasets: Sequence[LoadedDataset], key: Key) -> Any:
    """Such as the joints of a state. Datasets that disagree can't be joined."""
    named = [each for each in datasets if each.feature(key).get("names")]
    for other in named:
        ours, theirs = named[0].feature(key)["names"], other.feature(key)["names"]
        if _flat(ours) != _flat(theirs):
            raise UsageError(
                f"The datasets differ in what {shown(key)} holds: {ours} in "
                f"{named[0].metadata.root}, but {theirs} in {other.metadata.root}. Save them "
                "apart, or give them the same names in meta/info.json if they are the same."
            )
    return named[0].feature(key)["names"] if named else None


def _flat(names: Any) -> list[Any]:
    """LeRobot once wrote them as `{"motors": [...]}`."""
    groups = names.values() if isinstance(names, dict) else [names]
    return [name for group in groups for name in (group if isinstance(group, list) else [group])]
