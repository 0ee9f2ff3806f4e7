"""The transforms that make a sample of a storage's rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key

from lazyclip._decode.reader import Reader, Request
from lazyclip._index.index import Ints
from lazyclip._lerobot.mixture import DATASET, Mixture, Windows
from lazyclip._lerobot.selection import as_value
from lazyclip._lerobot.transitions import Key
from lazyclip._reference.rows import References
from lazyclip._sources.kinds import open_all
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import put, put_frames, writable

Size = tuple[int, int]


class AddNeighbours(BufferTransform):
    """Adds each step's task, and what other steps of its episode hold."""

    def __init__(self, mixture: Mixture, windows: Windows) -> None:
        super().__init__()
        self._mixture, self._windows = mixture, windows

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        mixture = self._mixture
        episode, row = (tensordict.get(key).numpy().reshape(-1) for key in mixture.place_keys)
        dataset = tensordict.get(DATASET).numpy().reshape(-1) if mixture.several else row[:0]
        entries = mixture.neighbours(dataset, episode, row, self._windows)
        shape = tuple(tensordict.shape)
        values = {unravel_key(key): as_value(entry, shape) for key, entry in entries.items()}
        return put(writable(tensordict), values)


class DecodeOntoZeros(BufferTransform):
    """Decodes cameras whose frames leave part of the batch empty.

    Rows of a dataset that lacks the camera stay zero. With `keep_aspect`, so do the margins of a
    frame that is resized to fit and centred.
    """

    def __init__(
        self,
        examples: Mapping[Key, Any],
        size: Size | None,
        keep_aspect: bool,
        device: Any,
        dtype: torch.dtype | None,
        **options: Any,
    ) -> None:
        super().__init__()
        # A reference for each key, to tell what its frames are like when a batch has none.
        self._examples = dict(examples)
        self._size, self._keep_aspect, self._options = Reader(size=size).size, keep_aspect, options
        self.device, self.dtype = device, dtype
        self._readers = {self._size: Reader(size=size, **options)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_readers": {}}

    def _fitted(self, rows: References) -> list[Size | None]:
        """The size to decode each of the addresses at."""
        if not (self._keep_aspect and self._size):
            return [self._size] * len(rows.addresses)
        sizes: list[Size | None] = []
        frames = rows.frames[np.unique(rows.which, return_index=True)[1]]
        for source, frame in zip(open_all(rows.addresses), frames, strict=True):
            height, width = next(iter(source.split(frame[None])))[0].index.picture[:2]
            scale = min(self._size[0] / height, self._size[1] / width)
            sizes.append((max(1, round(height * scale)), max(1, round(width * scale))))
        return sizes

    def requests(self, tensordict: TensorDictBase) -> dict[Reader, list[tuple[Key, Ints, Request]]]:
        """What each reader must decode, with the key and the rows that the frames go to."""
        jobs: dict[Reader, list[tuple[Key, Ints, Request]]] = {}
        for key, example in self._examples.items():
            references = tensordict.get(key).reshape(-1)
            present = np.flatnonzero(references.get("guard").numpy())
            rows = References.of(references[torch.from_numpy(present)] if len(present) else example)
            sizes = self._fitted(rows)
            for size in dict.fromkeys(sizes):
                if size not in self._readers:
                    self._readers[size] = Reader(size=size, **self._options)
                mine = np.array([each == size for each in sizes])[rows.which]
                where, among = present[mine[: len(present)]], np.zeros(references.shape, bool)
                among[where] = True
                request = rows.request(self.dtype)._replace(
                    which=rows.which[mine], frames=rows.frames[mine], among=among
                )
                jobs.setdefault(self._readers[size], []).append((key, where, request))
        return jobs

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batches: dict[Key, torch.Tensor] = {}
        for reader, group in self.requests(tensordict).items():
            decoded = reader.read([request for *_, request in group], self.device)
            for (key, where, _), frames in zip(group, decoded, strict=True):
                channels, height, width = frames.shape[1:]
                whole = self._size or (height, width)
                if key not in batches:
                    shape = (*tensordict.get(key).shape, channels, *whole)
                    batches[key] = frames.new_zeros(shape)
                top, left = (whole[0] - height) // 2, (whole[1] - width) // 2
                inner = batches[key].view(-1, channels, *whole)
                inner = inner[..., top : top + height, left : left + width]
                inner[torch.from_numpy(where)] = frames[: len(where)]
        return put_frames(writable(tensordict), {unravel_key(k): v for k, v in batches.items()})


class Deliver(BufferTransform):
    """Pins what is in host memory, and moves the batch to a device."""

    def __init__(self, pin: bool, device: Any) -> None:
        super().__init__()
        self._pin, self.device = pin, None if device is None else torch.device(device)

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = writable(tensordict)
        if self._pin and torch.cuda.is_available():
            leaves = tensordict.items(include_nested=True, leaves_only=True)
            hosted = {
                key: value for key, value in leaves if torch.is_tensor(value) and value.is_cpu
            }
            put(tensordict, {key: value.pin_memory() for key, value in hosted.items()})
        return tensordict if self.device is None else tensordict.to(self.device)
