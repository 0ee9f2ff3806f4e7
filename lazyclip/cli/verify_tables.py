"""What `lazyclip verify` checks of a dataset, beside decoding its videos."""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._io.progress import map_files
from lazyclip._lerobot.dataset import Dataset
from lazyclip._lerobot.layout import VideoLayout, listed, misplaced, read_layout, select, warn_of
from lazyclip._lerobot.parts import PART_STEPS, PartReader
from lazyclip._lerobot.selection import Selection
from lazyclip._lerobot.transitions import observed
from lazyclip._reference.rows import group_rows
from lazyclip._writing.episode import OUTCOMES
from lazyclip.errors import LazyClipError, LazyClipWarning

_CHUNK_IMAGES = 64
# Finding each takes time in proportion to the whole dataset.
_MOST_BAD_EPISODES = 20
# Every policy learns from these, so one NaN in them spoils its weights.
_TRAINED_ON = ("observation.state", "action", *OUTCOMES)


class _TableCheck:
    def __init__(self, layout: VideoLayout) -> None:
        self._metadata = metadata = layout.metadata
        self._pictures = [camera for camera in layout.cameras if camera not in layout.clips]
        self._known = {episode for fault in layout.faults for episode in fault.episodes}
        self._timed = PartReader(
            metadata, [*layout.clips], [*{"timestamp"} & metadata.features.keys()]
        )
        self._tables = metadata._files("data_path", "data")
        self.problems = [str(fault.error) for fault in layout.faults]
        self._unreadable = set()
        for name in ("tasks", "stats", "splits"):
            try:
                getattr(metadata, name)
            except LazyClipError as error:
                self._unreadable.add(name)
                self.problems.append(str(error))
        # For each column, how many rows of each episode are NaN or infinite.
        self._not_finite: dict[str, dict[int, int]] = defaultdict(dict)

    def _read(self, episodes: list[int]) -> None:
        metadata, pictures = self._metadata, self._pictures
        selection = Selection(metadata, None, shared=False, episodes=episodes, cameras=pictures)
        steps, following = selection.steps, observed(selection.keys, pictures)
        steps.load_finals([selection.names[key] for key in following])
        ended = np.flatnonzero(steps.has_final)
        for episode, row in (*steps.chunks(), (ended, steps.lengths[ended])):
            for first, camera in itertools.product(range(0, len(row), _CHUNK_IMAGES), pictures):
                some = slice(first, first + _CHUNK_IMAGES)
                Reader().read([steps.request(camera, episode[some], row[some])])
        for episode, row in steps.chunks():
            self._count_not_finite(steps, episode, row)
        if "task_index" in steps.names and "tasks" not in self._unreadable:
            steps.check_tasks()
        _, placed = self._timed.place(select(metadata, episodes))
        self.problems += [str(f.error) for f in placed.faults if self._known.isdisjoint(f.episodes)]
        self.problems += [misplaced(remark) for remark in placed.remarks if remark.doubt]
        warn_of((remark for remark in placed.remarks if not remark.doubt), placed.episodes)

    def _count_not_finite(self, steps: Dataset, episode: Ints, row: Ints) -> None:
        for name in steps.names:
            values = steps.column(name, episode, row)
            if values.dtype.kind == "f":
                bad = ~np.isfinite(values).reshape(len(row), -1).all(1)
                numbers, counts = np.unique(steps.episodes[episode[bad]], return_counts=True)
                self._not_finite[name].update(zip(numbers.tolist(), counts.tolist(), strict=True))

    def _culprits(self, episodes: list[int]) -> Iterator[str]:
        """Halving finds each one without trying every episode."""
        try:
            if episodes:
                self._read(episodes)
        except LazyClipError as error:
            if len(episodes) == 1:
                yield str(error)
            else:
                yield from self._culprits(episodes[: len(episodes) // 2])
                yield from self._culprits(episodes[len(episodes) // 2 :])

    def _in_whole_tables(self, episodes: list[int]) -> list[int]:
        """The others' tables are missing or cut short, as in a partial download."""

        def is_whole(path: str) -> bool:
            try:
                with files.open_parquet(open_source(path)):
                    return True
            except LazyClipError as error:
                self.problems.append(str(error))
                return False

        which = self._tables.which[select(self._metadata, episodes)]
        used = np.unique(which)
        whole = used[map_files(is_whole, [self._tables.paths[number] for number in used])]
        return np.array(episodes)[np.isin(which, whole)].tolist()

    def errors(self, episodes: list[int]) -> Iterator[str]:
        try:
            self._read(episodes)
        except LazyClipError:
            yield from self._culprits(self._in_whole_tables(episodes))

    def report_not_finite(self) -> None:
        root = self._metadata.root
        for name, counts in self._not_finite.items():
            if not counts:
                continue
            said = f"{root}: {name} is NaN or infinite in {sum(counts.values()):,} row(s) of "
            said += f"{listed(sorted(counts))}. Correct them, or leave them out with episodes=."
            if name in _TRAINED_ON:
                self.problems.append(said)
            else:  # It may mean that there was no reading, and no policy need use the column.
                warnings.warn(said, LazyClipWarning, stacklevel=1)
        stats = {} if "stats" in self._unreadable else self._metadata.stats
        for name in stats.keys() & {*_TRAINED_ON, *self._metadata.cameras}:
            if not all(values.isfinite().all() for values in stats[name].values()):
                self.problems.append(
                    f"{root}: the statistics of {name} are NaN or infinite, so normalizing would "
                    "spoil every row. Compute them again from the steps."
                )


def check_dataset(root: str) -> list[str]:
    try:
        layout = read_layout(root)
        check = _TableCheck(layout)
    except LazyClipError as error:
        return [str(error)]
    blocks = group_rows(np.cumsum(layout.lengths) // PART_STEPS)
    each = (check.errors(layout.episodes[places].tolist()) for _, places in blocks)
    errors = list(itertools.islice(itertools.chain.from_iterable(each), _MOST_BAD_EPISODES))
    if len(errors) == _MOST_BAD_EPISODES:
        errors.append(f"{root}: the tables were read only up to the {len(errors)}th bad episode.")
    check.report_not_finite()
    return check.problems + errors
