"""`DecodeVideoTransform`. Pickled buffers name this module, so the class must stay here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs.transforms import Transform

from lazyclip._decode.reader import Reader
from lazyclip._reference.rows import Rows
from lazyclip.errors import UsageError
from lazyclip.ref import holds_references, output_device
from lazyclip.transforms import torchrl_refs
from lazyclip.transforms.entries import (
    key_list,
    offsets_per_key,
    pad_key,
    put,
    put_frames,
    writable,
)
from lazyclip.transforms.stored import refuse_newer

_FORMAT = 1


class DecodeVideoTransform(Transform):
    """Replaces references with their frames: on sampling a buffer, or stepping an environment.

    All keys are planned together, so a frame that several of them want is decoded once.

    Args:
        in_keys: Where the references are: lazyclip's, or TorchRL's.
        out_keys: Where the frames go. By default, in place of the references.
        device: The frames' device. On CUDA, NVDEC decodes the streams that it can.
        dtype: The frames' dtype. It casts without scaling.
        size: `(height, width)` to resize each frame to as it is decoded.
        offsets: Frame offsets, for windows `[*batch, T, C, H, W]` that stay inside their episode.
            One list, or one per key as a dict or a list of lists. Each windowed key gets a mask,
            `<out_key>_is_pad`, which is true where the edge frame was repeated.
        num_threads: By default, this process's share of the cores.
        cache_bytes: The size of a cache of decoded frames, per process. Off by default.
        backend: "pyav", "torchcodec", or "auto": PyAV on the CPU and torchcodec on CUDA.
    """

    def __init__(
        self,
        *,
        in_keys: Sequence[NestedKey],
        out_keys: Sequence[NestedKey] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        size: Sequence[int] | None = None,
        offsets: Any = None,
        num_threads: int | None = None,
        cache_bytes: int = 0,
        backend: str = "auto",
    ) -> None:
        if in_keys is None:
            raise TypeError("DecodeVideoTransform needs in_keys: the keys of the references.")
        in_keys = key_list(in_keys)
        out_keys = list(in_keys) if out_keys is None else key_list(out_keys)
        if len(in_keys) != len(out_keys):
            raise UsageError(f"There are {len(in_keys)} in_keys but {len(out_keys)} out_keys.")
        super().__init__(in_keys=in_keys, out_keys=out_keys)
        self.device = device
        self.dtype = dtype
        self._offsets = offsets_per_key(offsets, in_keys)
        self._options: dict[str, Any] = {
            "size": size,
            "backend": backend,
            "num_threads": num_threads,
            "cache_bytes": cache_bytes,
        }
        self._reader = Reader(**self._options)
        # Per out key: the shape and dtype of one decoded frame, once one has been seen.
        self._frame_types: dict[NestedKey, tuple[torch.Size, torch.dtype]] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A stored format, so it holds plain values and none of the reader's classes.
        state = super().__getstate__() | {"_format": _FORMAT}
        del state["_reader"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        refuse_newer("transform", state, _FORMAT)
        super().__setstate__(state)
        self._reader = Reader(**self._options)

    def _rows(self, key: NestedKey, value: Any) -> Rows:
        if torchrl_refs.is_torchrl_ref(value):
            value = torchrl_refs.convert(value)
        if not holds_references(value):
            raise TypeError(
                f"DecodeVideoTransform expected a VideoClipRef at {key!r}, got "
                f"{type(value).__name__}. Check in_keys, and that nothing decoded it before."
            )
        return Rows.of(value)

    def _decode(self, data: TensorDictBase, *, skip_missing: bool) -> dict[NestedKey, torch.Tensor]:
        """The entries to add to `data`."""
        wanted: dict[torch.device, list[tuple[NestedKey, Rows]]] = {}
        results = {}
        for key, out_key, offsets in zip(self.in_keys, self.out_keys, self._offsets, strict=True):
            value = data.get(key, None)
            if value is None:
                if skip_missing:
                    continue
                raise KeyError(f"{key!r} is not in the data, whose keys are {list(data.keys())}.")
            rows = self._rows(key, value)
            device = output_device(self.device, rows, value)
            if offsets is not None:
                rows, is_pad = rows.window(offsets)
                results[pad_key(out_key)] = torch.from_numpy(is_pad).to(device)
            wanted.setdefault(device, []).append((out_key, rows))
        for device, group in wanted.items():
            batches = self._reader.read([rows.request(self.dtype) for _, rows in group], device)
            for (out_key, rows), frames in zip(group, batches, strict=True):
                results[out_key] = frames.view(*rows.shape, *frames.shape[1:])
                self._frame_types[out_key] = (results[out_key].shape[data.ndim :], frames.dtype)
        return results

    @dispatch(source="in_keys", dest="out_keys")
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        decoded = self._decode(tensordict, skip_missing=self.missing_tolerance)
        return put_frames(writable(tensordict), decoded)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        decoded = self._decode(next_tensordict, skip_missing=self.missing_tolerance)
        return put(next_tensordict, decoded)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        return put(tensordict_reset, self._decode(tensordict_reset, skip_missing=True))

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        if not self._frame_types and self.parent is not None:
            # Only a reference can say what its frames are like, and only a reset gives one.
            self._decode(self.parent.reset(), skip_missing=True)
        batch = observation_spec.shape
        device = observation_spec.device or self.device
        for key, offsets in zip(self.out_keys, self._offsets, strict=True):
            if key not in self._frame_types:
                continue
            shape, dtype = self._frame_types[key]
            if key in observation_spec.keys(True):
                del observation_spec[key]
            options = {"shape": (*batch, *shape), "dtype": dtype, "device": device}
            bounded = shape[-3] == 3 and dtype not in (torch.int8, torch.uint16, torch.bool)
            observation_spec[key] = Bounded(0, 255, **options) if bounded else Unbounded(**options)
            if offsets is not None:
                observation_spec[pad_key(key)] = Binary(
                    shape=(*batch, *shape[:-3]), dtype=torch.bool, device=device
                )
        return observation_spec
