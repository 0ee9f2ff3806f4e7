"""The batch that decoding threads write into: in host memory, or on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch

from lazyclip._runtime import memory

# Casts that NumPy does as it copies, so that no second batch is needed.
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("uint8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64")
}

# NumPy lets go of the GIL for every copy. Up to this size, getting it back takes longer than the
# copy, so frames are written through a memoryview instead.
_SMALL_FRAME = 64 << 10

Target = tuple[int, int]  # Which batch, and which row of it.


class Output(Protocol):
    def add(self, shape: tuple[int, ...], native: torch.dtype, dtype: torch.dtype) -> None:
        """Allocate the next batch, for frames of type `native` that are wanted as `dtype`."""

    def working(self) -> AbstractContextManager[Any]:
        """Entered by each thread while it decodes and writes."""

    def row(self, target: Target) -> np.ndarray | None:
        """The memory of one row, if a decoder can write to it."""

    def write(self, planes: Any, targets: Sequence[Target]) -> None: ...

    def finish(self) -> list[torch.Tensor]: ...


class HostOutput:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arrays: list[np.ndarray] = []
        self._bytes: list[memoryview] = []
        self._casts = False
        self._dtypes: list[torch.dtype] = []

    def add(self, shape: tuple[int, ...], native: torch.dtype, dtype: torch.dtype) -> None:
        self._arrays.append(memory.empty(shape, _NUMPY_DTYPES.get(dtype, _NUMPY_DTYPES[native])))
        self._dtypes.append(dtype)
        self._bytes.append(self._arrays[-1].reshape(-1).view(np.uint8).data)
        self._casts |= self._arrays[-1].dtype != _NUMPY_DTYPES[native]

    def working(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def row(self, target: Target) -> np.ndarray:
        return self._arrays[target[0]][target[1]]

    def write(self, planes: Any, targets: Sequence[Target]) -> None:
        if not self._casts and isinstance(planes, np.ndarray) and planes.nbytes <= _SMALL_FRAME:
            data, size = planes.tobytes(), planes.nbytes
            for batch, row in targets:
                self._bytes[batch][row * size : (row + 1) * size] = data
            return
        written = planes if isinstance(planes, np.ndarray) and planes.flags.c_contiguous else None
        for batch, row in targets:
            frame = self._arrays[batch][row]
            if written is not None and written.dtype == frame.dtype:
                frame[...] = written
            else:
                for channel, plane in enumerate(planes):
                    frame[channel] = plane
                written = frame

    def finish(self) -> list[torch.Tensor]:
        return [
            torch.from_numpy(array).to(self._device, dtype)
            for array, dtype in zip(self._arrays, self._dtypes, strict=True)
        ]


def batch_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize
