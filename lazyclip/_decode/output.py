"""The batches that decoding threads write into, and their way to the caller's dtype and device."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from lazyclip._codec.base import Picture
from lazyclip._runtime import memory
from lazyclip._runtime.process import per_process
from lazyclip._runtime.threads import run_all

_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("uint8", "uint16", "int16", "int32", "int64", "float32", "float64")
}
_CAST_BYTES = 4 << 20  # What one thread casts at a time.

_side_stream = per_process(lambda: functools.cache(torch.cuda.Stream))


class Batches:
    """One `[rows, C, H, W]` array in host memory for each request, of the frames' own dtype."""

    def __init__(self, device: torch.device, size: tuple[int, int] | None) -> None:
        self.device, self._size = device, size
        self.arrays: list[np.ndarray] = []
        self.packed: list[bool] = []  # Which of them are `[rows, H, W, C]` instead.

    def size_of(self, picture: Picture) -> tuple[int, int]:
        return self._size or (picture.height, picture.width)

    def add(self, shape: tuple[int, ...], dtype: torch.dtype, packed: bool = False) -> None:
        shape = (shape[0], *shape[2:], shape[1]) if packed else shape
        self.arrays.append(memory.empty(shape, np.dtype(str(dtype).removeprefix("torch."))))
        self.packed.append(packed)

    def _frame(self, batch: int, row: int) -> np.ndarray:
        frame = self.arrays[batch][row]
        return frame.transpose(2, 0, 1) if self.packed[batch] else frame

    def working(self) -> AbstractContextManager[Any]:
        """Entered by a thread while it calls `write`."""
        return nullcontext()

    def write(self, planes: Any, outputs: Sequence[Sequence[int]]) -> None:
        """Put one frame in several places. Each output ends with a batch and a row."""
        for *_, batch, row in outputs:
            frame = self._frame(batch, row)
            if isinstance(planes, np.ndarray) and planes.strides == frame.strides:
                frame[...] = planes
            else:
                for channel, plane in enumerate(planes):
                    frame[channel] = plane
                planes = frame

    def on_host(self, batch: int) -> np.ndarray:
        """The array, with every row that has been written."""
        return self.arrays[batch]

    def finish(self, dtypes: Sequence[torch.dtype], threads: int) -> list[torch.Tensor]:
        tensors = [
            torch.from_numpy(_cast(array, dtype, threads)).to(self.device, dtype)
            for array, dtype in zip(self.arrays, dtypes, strict=True)
        ]
        for batch in np.flatnonzero(self.packed).tolist():
            tensors[batch] = tensors[batch].permute(0, 3, 1, 2)
        return tensors


def _cast(array: np.ndarray, dtype: torch.dtype, threads: int) -> np.ndarray:
    """NumPy casts into recycled memory, on our threads. What it can't do is left to torch."""
    if _NUMPY_DTYPES.get(dtype, array.dtype) == array.dtype:
        return array
    cast = memory.empty(array.shape, _NUMPY_DTYPES[dtype])
    count = 1 + cast.nbytes // _CAST_BYTES
    pieces = list(zip(*(np.array_split(a.ravel(), count) for a in (cast, array)), strict=True))
    run_all(lambda pair: np.copyto(pair[0], pair[1], "unsafe"), pieces, threads)
    return cast


class CudaBatches(Batches):
    """The CPU's frames gather in pinned memory and go up at once. NVDEC's are written in place.

    All work goes on a side stream, so that it does not queue behind training kernels.
    """

    def __init__(self, device: torch.device, size: tuple[int, int] | None) -> None:
        super().__init__(device, size)
        self._stream = _side_stream()(device)
        self._pinned: list[torch.Tensor] = []
        self._tensors: list[torch.Tensor] = []
        self._in_place: list[np.ndarray] = []

    def add(self, shape: tuple[int, ...], dtype: torch.dtype, packed: bool = False) -> None:
        with self.working():  # Or pinning would make a context on the first GPU.
            self._pinned.append(torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True))
            self._tensors.append(torch.empty(shape, dtype=dtype, device=self.device))
        self.arrays.append(self._pinned[-1].numpy())
        self.packed.append(False)
        self._in_place.append(np.zeros(shape[0], bool))

    @contextmanager
    def working(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def write(self, planes: Any, outputs: Sequence[Sequence[int]]) -> None:
        on_gpu = isinstance(planes, torch.Tensor)
        for *_, batch, row in outputs:
            self._in_place[batch][row] = on_gpu
            if on_gpu:
                self._tensors[batch][row].copy_(planes)
        if not on_gpu:
            super().write(planes, outputs)

    def on_host(self, batch: int) -> np.ndarray:
        rows = np.flatnonzero(self._in_place[batch])
        if len(rows):
            with self.working():
                decoded = self._tensors[batch][torch.from_numpy(rows).to(self.device)]
                self.arrays[batch][rows] = decoded.cpu().numpy()
        return self.arrays[batch]

    def finish(self, dtypes: Sequence[torch.dtype], threads: int) -> list[torch.Tensor]:
        with self.working():
            for host, gpu, there in zip(self._pinned, self._tensors, self._in_place, strict=True):
                if not there.any():
                    gpu.copy_(host, non_blocking=True)
                elif not there.all():
                    rows = torch.from_numpy(np.flatnonzero(~there)).to(self.device)
                    gpu[rows] = host.to(self.device, non_blocking=True)[rows]
            results = [gpu.to(dtype) for gpu, dtype in zip(self._tensors, dtypes, strict=True)]
        # Wait on the host: under prefetch, the stream that will use the batch is not known here.
        self._stream.synchronize()
        for tensor in results:
            tensor.record_stream(torch.cuda.current_stream(self.device))
        return results
