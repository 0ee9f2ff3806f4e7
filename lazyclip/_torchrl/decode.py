"""`DecodeVideoTransform`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import dispatch
from torchrl.data import Binary, Bounded, Composite, Unbounded

from lazyclip._decode.reader import Reader
from lazyclip._io.paths import PathLike, absolute
from lazyclip._runtime.sharing import for_workers
from lazyclip._torchrl.base import DecodingTransform
from lazyclip._torchrl.entries import offsets_per_key, pad_key, put, put_frames, writable
from lazyclip._torchrl.recorder import hooks


class DecodeVideoTransform(DecodingTransform):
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
        cache_bytes: The size of a cache of decoded frames, which this process shares with the
            workers that it starts. By default there is none.
        cache_dir: Keep that cache in this folder, for all ranks and jobs, and for later runs.
            Without `cache_bytes`, it may take half of the disk's free space.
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
        cache_dir: PathLike | None = None,
        backend: str = "auto",
    ) -> None:
        if in_keys is None:
            raise TypeError("DecodeVideoTransform needs in_keys: the keys of the references.")
        super().__init__(in_keys, out_keys)
        self.device, self.dtype = device, dtype
        self._offsets = offsets_per_key(offsets, self.in_keys)
        self._options: dict[str, Any] = dict(
            size=size, backend=backend, num_threads=num_threads, cache_bytes=cache_bytes
        )
        self._options["cache_dir"] = None if cache_dir is None else absolute(cache_dir)
        self._reader = Reader(**self._options)
        # Per out key: the shape and dtype of one decoded frame, once one has been seen.
        self._frame_types: dict[NestedKey, tuple[torch.Size, torch.dtype]] = {}
        hooks.install_loading()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reader": for_workers(self._reader)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reader = state.get("_reader") or Reader(**self._options)
        hooks.install_loading()

    def _decode(self, data: TensorDictBase, optional: bool = False) -> dict[NestedKey, Any]:
        decoded = super()._decode(data, optional)
        for key in decoded.keys() & self.out_keys:
            self._frame_types[key] = (decoded[key].shape[data.ndim :], decoded[key].dtype)
        return decoded

    @torch.compiler.disable
    @dispatch(source="in_keys", dest="out_keys")
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return put_frames(writable(tensordict), self._decode(tensordict))

    @torch.compiler.disable
    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return put(next_tensordict, self._decode(next_tensordict))

    @torch.compiler.disable
    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> Any:
        return put(tensordict_reset, self._decode(tensordict_reset, optional=True))

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        if not self._frame_types and self.parent is not None:
            # Only a reference can say what its frames are like, and only a reset gives one.
            self._decode(self.parent.reset(), optional=True)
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


DecodeVideoTransform.__module__ = "lazyclip"  # So that pickles hold the public name.
