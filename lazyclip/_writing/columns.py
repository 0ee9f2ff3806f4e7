"""Numeric columns: the two that policies need, and one description for all episodes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyclip._io import files
from lazyclip._writing.episode import (
    ACTION,
    CAMERAS,
    OBSERVATION,
    OUTCOMES,
    STATE,
    Episode,
    column_name,
)
from lazyclip.errors import InvalidVideoError, UsageError

VIDEO, DEPTH, NUMBERS, TEXT = "video", "depth", "numbers", "text"
BOOLEAN = "bool"  # Stored as uint8, as LeRobot's trainer fails on a policy's input that is bool.
_MOST_AXES = 5


class Feature(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]  # Of one row. A frame's is (height, width, channels).
    detail: str = ""  # The kind of a video, the unit of depth, or BOOLEAN.

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)} ({self.detail})"


Schema = tuple[tuple[str, Feature], ...]


def chosen(option: str, asked: Sequence[str], names: Iterable[str]) -> list[str]:
    """The full names of those `asked` for, which may lack `observation.` or a camera's prefix."""
    names = list(names)
    found = []
    for short in [asked] if isinstance(asked, str) else asked:
        spellings = [prefix + short for prefix in ("", OBSERVATION, CAMERAS)]
        full = [name for name in (*spellings, *map(column_name, spellings)) if name in names]
        if not full:
            raise UsageError(f"{option} names {short!r}, but the choices are {', '.join(names)}.")
        found.append(full[0])
    return found


def observed_numbers(episode: Episode) -> list[str]:
    columns = episode.columns.items()
    return [name for name, v in columns if name.startswith(OBSERVATION) and v.dtype != object]


def usual_state(episode: Episode) -> list[str]:
    """The source's own state, or else each observation that is a float or a vector of them.

    An instruction's embedding is no state, though Open X datasets keep it among the observations.
    """
    if STATE in episode.columns:
        return [STATE]
    columns = {name: episode.columns[name] for name in observed_numbers(episode)}
    floats = [name for name, v in columns.items() if v.dtype.kind == "f" and v.ndim <= 2]
    return [name for name in floats if not name.endswith(("embedding", "embeddings", "_emb"))]


def displaced(target: str) -> str:
    """Where the source's own state or action goes, when other columns are chosen."""
    return {STATE: "observation.source_state", ACTION: "source.action"}[target]


def join(episode: Episode, target: str, names: Sequence[str]) -> None:
    """Make the state or the action of these columns, side by side."""
    if not names or list(names) == [target]:
        return
    lacking = [name for name in names if name not in episode.columns]
    if lacking:
        raise InvalidVideoError(f"it lacks {lacking[0]}")
    rows = episode.length + (episode.has_final and target == STATE)
    parts = [episode.columns[name][:rows].reshape(rows, -1) for name in names]
    if target in episode.columns:
        episode.columns[displaced(target)] = episode.columns[target]
    episode.columns[target] = np.concatenate(parts, axis=1, dtype=np.float32)
    episode.labels[target] = [
        name.removeprefix(OBSERVATION).removeprefix("action.") + f".{n}" * (part.shape[1] > 1)
        for name, part in zip(names, parts, strict=True)
        for n in range(part.shape[1])
    ]


def stored(name: str, values: np.ndarray) -> tuple[np.ndarray, Feature]:
    """A column in the machine's byte order, and its description."""
    if values.dtype == object:
        return values, Feature(TEXT, "string", ())
    if values.dtype.kind not in "biuf" or values.itemsize > 8 or values.ndim > 1 + _MOST_AXES:
        raise UsageError(
            f"{name} is {values.dtype} {list(values.shape[1:])}. A LeRobot column holds real "
            f"numbers, on up to {_MOST_AXES} axes. Convert it, or remove it."
        )
    if values.dtype == bool and name.startswith(("observation", ACTION)):
        return values.astype(np.uint8), Feature(NUMBERS, "uint8", values.shape[1:], BOOLEAN)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return values, Feature(NUMBERS, values.dtype.name, values.shape[1:])


def _essentials(schema: Schema) -> frozenset[tuple[str, str]]:
    """What all episodes must agree on."""
    return frozenset(
        (name, str(list(feature.shape or (1,)) if feature.kind == NUMBERS else feature))
        for name, feature in schema
        if feature.kind in (VIDEO, DEPTH) or name in (STATE, ACTION, *OUTCOMES)
    )


def misfits(schemas: Counter[Schema]) -> dict[Schema, str]:
    """How those differ whose cameras, state, action or outcomes are not like the majority's."""
    votes: Counter[frozenset[tuple[str, str]]] = Counter()
    for schema, count in schemas.items():
        votes[_essentials(schema)] += count
    found = {}
    for usual, _ in votes.most_common(1):
        for schema in schemas:
            own = _essentials(schema)
            if own != usual:
                name = min(own ^ usual)[0]
                here, there = (dict(side).get(name, "absent") for side in (own, usual))
                found[schema] = f"{name} is {here} here, but {there} in other episodes"
    return found


def merged(schemas: Sequence[Schema]) -> tuple[dict[str, Feature], list[str]]:
    """Features that hold every episode's columns, and the names of those that need padding."""
    kinds: dict[str, list[Feature]] = {}
    for schema in schemas:
        for name, feature in schema:
            kinds.setdefault(name, []).append(feature)
    features, padded = {}, []
    for name, found in kinds.items():
        features[name] = found[0]
        if len({feature.kind for feature in found}) > 1:
            raise UsageError(f"{name} is text in only some episodes. Convert the two sets apart.")
        if found[0].kind == NUMBERS:
            shapes = {feature.shape for feature in found}
            dtypes = [feature.dtype for feature in found]
            if len({shape or (1,) for shape in shapes}) > 1 or len(found) < len(schemas):
                padded.append(name)
                dtypes.append("float32")
            rank = max(map(len, shapes))
            shape = tuple(map(max, zip(*(_with_rank(s, rank) for s in shapes), strict=True)))
            is_boolean = name not in padded and all(one.detail == BOOLEAN for one in found)
            dtype = np.result_type(*dtypes).name
            features[name] = Feature(NUMBERS, dtype, shape, BOOLEAN if is_boolean else "")
    return features, padded


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return shape + (1,) * (rank - len(shape))


def fitted(values: np.ndarray | None, rows: int, feature: Feature) -> np.ndarray:
    """One episode's numbers in the shape and dtype that `merged` chose, with NaN for the rest."""
    if values is not None and (values.shape[1:] or (1,)) == (feature.shape or (1,)):
        return values.astype(feature.dtype, copy=False).reshape(rows, *feature.shape)
    padded = np.full((rows, *feature.shape), np.nan, feature.dtype)
    if values is not None:
        values = values.reshape(_with_rank(values.shape, padded.ndim))
        padded[tuple(map(slice, values.shape))] = values
    return padded


def to_arrow(values: np.ndarray, fixed_size: bool = True) -> Any:
    """As LeRobot writes them: one number as a scalar, and a vector as a list of a fixed size.

    Rows of more axes are nested lists, as are all rows without `fixed_size`.
    """
    pa = files.arrow()
    array = pa.array(values.reshape(-1))
    if values.ndim == 2 and fixed_size:
        width = values.shape[1]
        return array if width == 1 else pa.FixedSizeListArray.from_arrays(array, width)
    for axis in reversed(range(1, values.ndim)):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array)
    return array
