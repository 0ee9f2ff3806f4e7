"""Decoding onto a GPU: which streams NVDEC takes, and how its work is synchronised."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from lazyclip._codec import torchcodec
from lazyclip._decode.output import Target
from lazyclip._runtime.lru import Lru
from lazyclip._sources.frame_source import Video
from lazyclip.errors import BackendError, LazyClipWarning

_NVDEC_CODECS = ("h264", "hevc", "av1", "vp8", "vp9")
_NVDEC_FORMATS = ("yuv420p", "yuvj420p", "yuv420p10le")

_verdicts: Lru[str] = Lru(1024)
_warned: set[str] = set()


def resolve(device: torch.device) -> torch.device:
    """Pin "cuda" to the caller's current GPU, which decoding threads would not inherit."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise BackendError(
            f'device="{device}" was asked for, but torch sees {count or "no"} CUDA GPU(s). '
            'Pass device="cpu", or check the driver and that torch is a CUDA build.'
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _obstacle(video: Video, device: torch.device) -> str:
    """Why NVDEC can't take this stream, or nothing."""
    index, codec = video.index, video.index.codec
    if not torchcodec.is_available():
        return "torchcodec does not load (it needs FFmpeg's shared libraries)"
    if codec.name not in _NVDEC_CODECS or codec.pixel_format not in _NVDEC_FORMATS:
        return f"NVDEC does not take {codec.name} in {codec.pixel_format}"
    if index.picture.channels == 1:
        return "NVDEC's colour conversion would not keep its samples exact"
    if not index.reusable:
        return "its coding parameters change midway, or it is irregular"
    verdict = _verdicts.get((codec, device))
    if verdict is None:
        # torchcodec falls back by itself, and only its VideoDecoder admits to that.
        try:
            with video.source.open() as file:
                status = (
                    torchcodec.library()
                    .VideoDecoder(
                        file, stream_index=index.stream, device=device, seek_mode="approximate"
                    )
                    .cpu_fallback
                )
            verdict = f"torchcodec reports {status}" if status else ""
        except (RuntimeError, ValueError):
            verdict = "torchcodec can't open it on this GPU"
        _verdicts.put((codec, device), verdict)
    return verdict


def nvdec_takes(video: Video, device: torch.device) -> bool:
    """Warns once for each reason that it does not."""
    obstacle = _obstacle(video, device)
    if obstacle and obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f"{video.name} is decoded on the CPU and copied to {device}, because {obstacle}. "
            'Pass backend="pyav" to choose that and silence this warning.',
            LazyClipWarning,
            stacklevel=2,
        )
    return not obstacle


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaOutput:
    """All work goes on a side stream, so that it does not queue behind training kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _side_stream(device)
        self._tensors: list[torch.Tensor] = []

    def add(self, shape: tuple[int, ...], native: torch.dtype, dtype: torch.dtype) -> None:
        with self.working():
            self._tensors.append(torch.empty(shape, dtype=dtype, device=self._device))

    def working(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def row(self, target: Target) -> None:
        return None

    def write(self, planes: Any, targets: Sequence[Target]) -> None:
        if not isinstance(planes, torch.Tensor):
            shape, dtype = (len(planes), *planes[0].shape), getattr(torch, planes[0].dtype.name)
            # torch reuses a pinned block only after the copies from it have run.
            staged = torch.empty(shape, dtype=dtype, pin_memory=True)
            np.stack(list(planes), out=staged.numpy())
            planes = staged.to(self._device, non_blocking=True)
        for batch, row in targets:
            self._tensors[batch][row].copy_(planes)

    def finish(self) -> list[torch.Tensor]:
        # Wait on the host: under prefetch, the stream that will use the batch is not known here.
        self._stream.synchronize()
        for tensor in self._tensors:
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return self._tensors
