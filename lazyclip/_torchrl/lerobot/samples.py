"""Makes tensordicts of a dataset's arrays, and samples of a storage's rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, unravel_key

from lazyclip._decode import padding
from lazyclip._decode.reader import Reader
from lazyclip._decode.request import Request
from lazyclip._lerobot.dataset import Entry
from lazyclip._lerobot.mixture import DATASET, Mixture, Windows
from lazyclip._lerobot.selection import Entries
from lazyclip._lerobot.transitions import Key
from lazyclip._reference.rows import References
from lazyclip._runtime.sharing import for_workers
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import put, put_frames, writable
from lazyclip.ref import from_fields


def as_value(entry: Entry, shape: tuple[int, ...] | None = None) -> Any:
    """An entry as a tensordict holds it, with `shape` in place of its first dimension."""
    if isinstance(entry, dict):
        return from_fields({name: as_value(values, shape) for name, values in entry.items()})
    if shape is not None:
        entry = entry.reshape((*shape, *entry.shape[1:]))
    if entry.dtype != object:
        return torch.from_numpy(entry)
    if not entry.ndim or not entry.size:
        return NonTensorData(entry.item() if entry.size else None, batch_size=entry.shape)
    return NonTensorStack(*(entry if entry.ndim == 1 else map(as_value, entry)))


def as_tensordict(entries: Entries, shape: tuple[int, ...]) -> TensorDict:
    return TensorDict({key: as_value(entry, shape) for key, entry in entries.items()}, shape)


class AddNeighbours(BufferTransform):
    """Adds each step's task, and what other steps of its episode hold.

    The storage does not, because TorchRL's samplers read all of its rows.
    """

    def __init__(self, mixture: Mixture, windows: Windows) -> None:
        super().__init__()
        self._mixture, self._windows = mixture, windows

    def arguments(self) -> dict[str, Any]:
        return {"windows": self._windows}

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
        size: padding.Size | None,
        keep_aspect: bool,
        device: Any,
        dtype: torch.dtype | None,
        **options: Any,
    ) -> None:
        super().__init__()
        # A reference for each key, to tell what its frames are like when a batch has none.
        self._examples = dict(examples)
        self._size, self._keep_aspect, self._options = size, keep_aspect, options
        self.device, self.dtype = device, dtype
        self._reader = Reader(size=size, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reader": for_workers(self._reader)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reader = state.get("_reader") or Reader(size=self._size, **self._options)

    def arguments(self) -> dict[str, Any]:
        resizing = {"size": self._size, "keep_aspect": self._keep_aspect}
        output = {"device": self.device, "dtype": self.dtype}
        return {"examples": self._examples} | resizing | output | self._options

    def _request(self, references: Any, example: Any) -> Request:
        references = references.reshape(-1)
        present = references.get("guard") != 0
        rows = References.of(references[present.nonzero()[:, 0]] if present.any() else example)
        return rows.request(self.dtype)._replace(among=present.numpy())

    def _requests(self, data: TensorDictBase) -> list[Request]:
        return [self._request(data.get(key), example) for key, example in self._examples.items()]

    def requests(self, data: TensorDictBase) -> list[tuple[Reader, Request]]:
        """The frames that transforming `data` would decode."""
        found = []
        for request in self._requests(data):
            found += padding.pieces(self._reader, request, self._keep_aspect)
        return found

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        requests = self._requests(tensordict)
        decoded = padding.read_padded(self._reader, requests, self._keep_aspect, self.device)
        frames = {
            unravel_key(key): batch.view((*tensordict.get(key).shape, *batch.shape[1:]))
            for key, batch in zip(self._examples, decoded, strict=True)
        }
        return put_frames(writable(tensordict), frames)


class Deliver(BufferTransform):
    """Pins what is in host memory, and moves the batch to a device."""

    def __init__(self, pin: bool, device: Any) -> None:
        super().__init__()
        self._pin, self.device = pin, None if device is None else torch.device(device)

    def arguments(self) -> dict[str, Any]:
        return {"pin": self._pin, "device": self.device}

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
