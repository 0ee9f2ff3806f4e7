"""The observations after episodes' last actions, which lazyclip's writer adds to meta/episodes.

Those of video cameras are not here: each is the frame that follows its episode.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazyclip._index.index import Ints
from lazyclip._io import files
from lazyclip._io.locate import open_source
from lazyclip._lerobot.metadata import LeRobotMetadata, positions_of
from lazyclip._lerobot.table import is_numeric, numbers_of
from lazyclip._sources.images import FINAL
from lazyclip.errors import InvalidVideoError


class Finals(NamedTuple):
    """The arrays have an entry for each episode that was asked about."""

    values: dict[str, np.ndarray]
    # For images, which are read in place: the tables, and each episode's table and row.
    paths: list[str]
    file: Ints
    row: Ints


def read_finals(
    metadata: LeRobotMetadata, episodes: Ints, has_final: np.ndarray, names: Sequence[str]
) -> Finals:
    found = Finals({}, metadata._episode_files(), *np.zeros((2, len(episodes)), np.int64))
    columns = [name for name in names if name not in metadata.cameras]
    for number, path in enumerate(found.paths):
        with files.open_parquet(open_source(path)) as parquet:
            places = positions_of(parquet.read(["episode_index"])[0].to_numpy(), episodes)
            rows = np.flatnonzero((places >= 0) & has_final[places])
            if not len(rows):
                continue
            lacking = [n for n in names if FINAL + n not in parquet.schema_arrow.names]
            if lacking:
                raise InvalidVideoError(
                    f"{path} has no column {FINAL + lacking[0]!r}, so the observation after each "
                    'last action is incomplete. Pass last_step="drop", or leave that out with '
                    "columns= or cameras=."
                )
            table = parquet.read([FINAL + name for name in columns])
        places = places[rows]
        found.file[places], found.row[places] = number, rows
        for name in columns:
            column = table[FINAL + name].take(rows).combine_chunks()
            if is_numeric(metadata.features[name]):
                values = numbers_of(column, FINAL + name, path)
            else:
                values = np.fromiter(column.to_pylist(), object, len(column))
            empty = np.zeros((len(episodes), *values.shape[1:]), values.dtype)
            with files.expecting(path):
                found.values.setdefault(name, empty)[places] = values
    return found
