"""`FrameArray`. Pickles name this module's two loaders, so they must stay here."""

from __future__ import annotations

import math
import operator
import threading
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import lz4.block
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import ArrayLike, DTypeLike

from lazyclip._frames import indexing
from lazyclip._frames.heap import ID, LONGEST_FRAME, FrameHeap, new_heap
from lazyclip._observations import pictures
from lazyclip._observations.stacking import StackFinder, Stacking
from lazyclip._runtime.process import per_process
from lazyclip._runtime.settings import MAX_DECODE_BYTES
from lazyclip._runtime.versions import refuse_newer
from lazyclip.errors import DamagedVideoError, UsageError

__all__ = ["FrameArray"]

_VERSION = 1
_CHUNK_BYTES = 16 << 20
_ROWS_BETWEEN_LOOKS = 2048  # For stacks. Finding them late loses nothing, as rows are cut anew.

# Held to change any array. Reading takes no lock: it is one atomic call on one `_Storage`.
_writing = per_process(threading.RLock)


class _Storage(NamedTuple):
    """The frames of some siblings, under one way of cutting their rows into frames."""

    heap: FrameHeap
    tables: dict[int, np.ndarray]  # For each sibling: `[*leading axes, depth]` ids.
    stacking: Stacking
    pieces: int
    latest: np.ndarray


class _SharedFrames:
    """What sibling arrays have in common."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, leading_axes: int) -> None:
        self.shape, self.dtype, self.leading_axes = shape, dtype, leading_axes
        self.row_shape = shape[leading_axes:]
        self.row_bytes = math.prod(self.row_shape) * dtype.itemsize
        self.storage = self._new_storage(Stacking(), ())
        self.siblings: weakref.WeakValueDictionary[int, FrameArray] = weakref.WeakValueDictionary()
        picture = pictures.axes(self.row_shape)
        self.finder: StackFinder | None = StackFinder(self.row_shape, picture, _ROWS_BETWEEN_LOOKS)
        self._first_before: list[np.ndarray] = []

    def _new_storage(self, stacking: Stacking, numbers: Iterable[int]) -> _Storage:
        leading = self.shape[: self.leading_axes]
        return _Storage(
            new_heap(self.row_bytes // stacking.depth, self.dtype, compresses=True),
            {number: np.zeros((*leading, stacking.depth), ID) for number in numbers},
            stacking,
            math.prod(self.row_shape[: stacking.axis]),
            np.zeros(max(math.prod(leading[1:]), 1), ID),
        )

    def new_table(self) -> int:
        tables, leading = self.storage.tables, self.shape[: self.leading_axes]
        number = max(tables, default=-1) + 1
        tables[number] = np.zeros((*leading, self.storage.stacking.depth), ID)
        return number

    def count_references(self) -> None:
        """This also frees the rows of siblings that no longer exist."""
        tables = self.storage.tables
        for number in tables.keys() - set(self.siblings):
            del tables[number]
        self.storage.heap.keep_only(list(tables.values()))

    def tidy(self) -> None:
        if len(self.siblings) != len(self.storage.tables):
            self.count_references()

    def look_for_stacks(self, rows: np.ndarray) -> None:
        """Rows are stored whole until their frames have been seen to move, and then cut anew."""
        assert self.finder is not None
        rows = rows.reshape(-1, *self.row_shape)
        first, stride = rows[0], len(self.storage.latest)
        # With a sibling, the row before in time may be that of the write before the last.
        self.finder.look(zip(rows, rows[stride:], strict=False), first, *self._first_before)
        self._first_before = [first.copy()]
        if self.finder.proven:
            self._cut_anew(self.finder.stacking)
            self.finder, self._first_before = None, []

    def _cut_anew(self, stacking: Stacking) -> None:
        old, new = self.storage, self._new_storage(stacking, self.storage.tables)
        step = max(_CHUNK_BYTES // self.row_bytes, 1)
        for number, table in old.tables.items():
            written = np.flatnonzero(table)
            for start in range(0, len(written), step):
                positions = written[start : start + step]
                rows = np.empty((len(positions), self.row_bytes), np.uint8)
                old.heap.get([(rows, table)], positions, 1, 1)
                cut = stacking.depth, new.pieces, new.latest
                new.heap.put(rows, new.tables[number], positions, *cut)
        self.storage = new

    def __reduce__(self) -> tuple[Any, ...]:
        with _writing():
            self.tidy()
            storage = self.storage
            index, data = storage.heap.dump()
            tables = {n: table.astype("<u4").tobytes() for n, table in storage.tables.items()}
        state = {
            "shape": self.shape,
            # A pickled dtype has flags which, if damaged, make NumPy take pixels for pointers.
            "dtype": dtype_to_descr(self.dtype),
            "leading_axes": int(self.leading_axes),
            "stacking": tuple(storage.stacking),
            "tables": {number: lz4.block.compress(ids) for number, ids in tables.items()},
            "index": index,
            "packets": data,
        }
        return _load_frames, (_VERSION, state, _checksum(state))


def _checksum(state: dict[str, Any]) -> int:
    tables = state["tables"]
    described = (
        [state[name] for name in ("shape", "dtype", "leading_axes", "stacking")],
        list(tables),
    )
    checksum = zlib.crc32(repr(described).encode())
    for part in *tables.values(), state["index"], state["packets"]:
        checksum = zlib.crc32(part, checksum)
    return checksum


def _damaged() -> DamagedVideoError:
    return DamagedVideoError("The pickle of a FrameArray is damaged. Load another copy.")


def _load_frames(version: int, state: dict[str, Any], checksum: int) -> _SharedFrames:
    refuse_newer("This FrameArray", version, _VERSION)
    try:
        if _checksum(state) != checksum:
            raise _damaged()
        dtype = descr_to_dtype(state["dtype"])
        if dtype.hasobject:
            raise _damaged()
        shared = _SharedFrames(state["shape"], dtype, state["leading_axes"])
        stacking = Stacking(*state["stacking"])
        storage = shared.storage = shared._new_storage(stacking, state["tables"])
        for number, table in storage.tables.items():
            ids = np.frombuffer(lz4.block.decompress(state["tables"][number]), "<u4")
            written = np.flatnonzero(ids.reshape(table.size))  # The other pages stay untouched.
            table.reshape(-1)[written] = ids[written]
    except (LookupError, TypeError, AttributeError, ValueError, lz4.block.LZ4BlockError) as error:
        raise _damaged() from error
    storage.heap.load(state["index"], state["packets"])
    storage.heap.keep_only(list(storage.tables.values()))
    shared.finder = shared.finder if stacking.depth == 1 else None
    return shared


def _load_array(shared: _SharedFrames, number: int, complement: int) -> FrameArray:
    if complement != ~number or number not in shared.storage.tables:
        raise _damaged()
    return object.__new__(FrameArray)._join(shared, number)


def _guess_leading_axes(shape: tuple[int, ...]) -> int:
    """Two, unless the second axis is the height of a picture."""
    if len(shape) == 4:
        return 1 if pictures.likely_height(shape[1:]) == 0 else 2
    return 2 if len(shape) > 4 else 1


class FrameArray:
    """Takes the place of `np.zeros(shape, dtype)` for observations, in far less memory.

    Rows come back bit for bit. Each distinct frame is stored once, compressed, however many stacks
    and siblings show it. Threads may read while another writes.

    Index it as in NumPy, with ints, slices, lists, arrays or masks. A read gives a new NumPy array,
    which is read-only where NumPy would have given a view. A write replaces whole rows.

    Args:
        shape: `(rows, *observation)` or `(rows, environments, *observation)`.
        dtype: Any that holds no Python objects.
        leading_axes: How many axes a write may index, 1 or 2. By default 2, unless the second axis
            is the height of a picture or there are under four axes.

    Examples:
        >>> observations = FrameArray((1_000_000, 1, 4, 84, 84), np.uint8)
        >>> next_observations = observations.sibling()
        >>> observations[0] = np.ones((1, 4, 84, 84))
        >>> observations[[0, 1], [0, 0]].max(axis=(1, 2, 3)).tolist()
        [1, 0]
    """

    __array_ufunc__ = None  # Arithmetic would decode everything.

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike = float, *, leading_axes: int | None = None
    ) -> None:
        shape, dtype = tuple(map(operator.index, np.atleast_1d(shape))), np.dtype(dtype)
        leading_axes = _guess_leading_axes(shape) if leading_axes is None else leading_axes
        if leading_axes not in (1, 2) or len(shape) <= leading_axes or min(shape) < 0:
            raise UsageError(
                "A FrameArray has one or two leading axes and then an observation's, but shape is "
                f"{shape} and leading_axes is {leading_axes}. For single numbers, use np.zeros."
            )
        if dtype.hasobject or dtype.subdtype:
            raise UsageError(f"A FrameArray can't hold dtype {dtype}. Use one of plain numbers.")
        row_bytes = math.prod(shape[leading_axes:]) * dtype.itemsize
        if not 0 < row_bytes <= LONGEST_FRAME:
            raise UsageError(
                f"An observation in a FrameArray must take from 1 to {LONGEST_FRAME:,} bytes, but "
                f"{dtype} {shape[leading_axes:]} takes {row_bytes:,}. Check the shape."
            )
        shared = _SharedFrames(shape, dtype, leading_axes)
        self._join(shared, shared.new_table())

    def _join(self, shared: _SharedFrames, number: int) -> FrameArray:
        self._shared, self._number = shared, number
        shared.siblings[number] = self
        return self

    @classmethod
    def from_array(cls, array: ArrayLike, *, leading_axes: int | None = None) -> FrameArray:
        """A compressed copy of `array`."""
        array = np.asarray(array)
        made = cls(array.shape, array.dtype, leading_axes=leading_axes)
        made[:] = array
        return made

    def sibling(self) -> FrameArray:
        """Zeros of this shape and dtype that share this array's frames, as for next observations.

        Siblings that are pickled or deep-copied together go on sharing.
        """
        with _writing():
            return object.__new__(type(self))._join(self._shared, self._shared.new_table())

    def copy(self) -> FrameArray:
        """A sibling with the same rows. Nothing is decoded."""
        with _writing():
            twin, tables = self.sibling(), self._shared.storage.tables
            tables[twin._number][...] = tables[self._number]
            self._shared.count_references()
        return twin

    __copy__ = copy

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shared.shape

    @property
    def dtype(self) -> np.dtype:
        return self._shared.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that it holds. Siblings count equal shares of their frames, so these add up."""
        with _writing():
            self._shared.tidy()
            heap, tables, *_ = self._shared.storage
            return tables[self._number].nbytes + heap.nbytes() // len(tables)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"FrameArray({self.shape}, {self.dtype}) holding {self.nbytes:,} bytes"

    def __getitem__(self, index: Any) -> np.ndarray:
        return read_together([self], index)[0]

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        shared = self._shared
        if type(index) is int and -shared.shape[0] <= index < shared.shape[0]:
            self._write(self._fitted(value, shared.shape[1:]), index, None)
            return
        positions, rest, *_ = indexing.select(index, shared.shape, shared.leading_axes)
        if rest:
            raise UsageError(
                f"A FrameArray is written in whole rows of {shared.row_shape}, so a write can "
                f"index only its first {shared.leading_axes} axes. Read the rows, change a copy "
                "and assign that. If its second axis counts environments, pass leading_axes=2."
            )
        rows = self._fitted(value, positions.shape + shared.row_shape)
        if not positions.ndim:
            rows, positions = rows[None], positions[None]
        # In parts, because the value may be broadcast from far fewer bytes.
        step = max(_CHUNK_BYTES * len(rows) // max(rows.nbytes, 1), 1)
        for start in range(0, len(rows) if rows.size else 0, step):
            self._write(rows[start : start + step], ..., positions[start : start + step])

    def _fitted(self, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        """Cast and broadcast as NumPy does on assignment."""
        array = np.asarray(value, self._shared.dtype)
        if array.shape == shape:
            return array
        spare = array.shape[: max(array.ndim - len(shape), 0)]
        try:
            return np.broadcast_to(array[(0,) * sum(side == 1 for side in spare)], shape)
        except ValueError:
            raise UsageError(
                f"A value of {array.shape} can't be broadcast to rows of {shape}. Check its axes."
            ) from None

    def _write(self, rows: np.ndarray, part: Any, positions: np.ndarray | None) -> None:
        """Write to the `positions` in a `part` of the table, or to all of that part."""
        shared, rows = self._shared, np.ascontiguousarray(rows)
        with _writing():
            shared.tidy()
            if (
                shared.finder
                and rows.size
                and shared.finder.is_due(rows.nbytes // shared.row_bytes)
            ):
                shared.look_for_stacks(rows)
            heap, tables, stacking, pieces, latest = shared.storage
            heap.put(rows, tables[self._number][part], positions, stacking.depth, pieces, latest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_array, (self._shared, self._number, ~self._number)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"This would decode all {self.size * self.dtype.itemsize:,} bytes of a FrameArray. "
            "Index the rows that you need, or write a[:] if you do mean all."
        )

    __iter__ = __eq__ = __dlpack__ = __dlpack_device__ = __array__  # type: ignore[assignment]
    __hash__ = object.__hash__


def read_together(siblings: Sequence[FrameArray], index: Any) -> list[np.ndarray]:
    """Each sibling's `[index]`. A frame that their rows have in common is decoded once."""
    shared = siblings[0]._shared
    selection = indexing.select(index, shared.shape, shared.leading_axes)
    shape, size = selection.positions.shape + shared.row_shape, selection.positions.size
    if size * shared.row_bytes > _CHUNK_BYTES:
        MAX_DECODE_BYTES.check(size * shared.row_bytes, "Reading a FrameArray", "Read fewer rows. ")
    heap, tables, stacking, pieces, _ = shared.storage
    pairs = [(np.empty(shape, shared.dtype), tables[one._number]) for one in siblings]
    if size:
        heap.get(pairs, selection.positions, stacking.depth, pieces)
    results = []
    for rows, _ in pairs:
        # A write into what NumPy makes a view would be lost without a word.
        rows.flags.writeable = not selection.is_view
        results.append(indexing.rest_of(rows, selection) if selection.rest else rows)
    return results


FrameArray.__module__ = "lazyclip"
