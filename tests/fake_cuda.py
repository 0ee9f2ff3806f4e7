"""Stands in for four GPUs, on the CPU. It checks our logic, and says nothing about real CUDA."""

import contextlib
import threading
from types import SimpleNamespace

import torch

from lazyclip._codec import torchcodec


def _on_cpu(value):
    return "cpu" if isinstance(value, torch.device) and value.type == "cuda" else value


def install(patch):
    """Returns what was done: the `devices` and `pinned` shapes allocated, and the `uploads`."""
    seen = SimpleNamespace(devices=[], pinned=[], uploads=[], thread=threading.local())
    seen.current = []  # The current device at each allocation, pinned or not.
    empty, move, copy = torch.empty, torch.Tensor.to, torch.Tensor.copy_

    def allocate(*shape, device=None, pin_memory=False, **options):
        made = empty(*shape, device=_on_cpu(device), **options)
        if pin_memory or _on_cpu(device) is not device:
            seen.current.append(torch.cuda.current_device())
        if pin_memory:
            seen.pinned.append(tuple(made.shape))
        elif _on_cpu(device) is not device:
            seen.devices.append(device.index)
        return made

    def upload(target, source, non_blocking=False):
        if non_blocking:
            seen.uploads.append((tuple(source.shape), source.dtype))
        return copy(target, source)

    @contextlib.contextmanager
    def entering(device):
        before = torch.cuda.current_device()
        torch.cuda.set_device(device.index)
        try:
            yield
        finally:
            torch.cuda.set_device(before)

    patch.setattr(torch, "empty", allocate)
    patch.setattr(torch.Tensor, "copy_", upload)
    patch.setattr(torch.Tensor, "to", lambda t, *a, **k: move(t, *map(_on_cpu, a), **k))
    patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    stream = SimpleNamespace(synchronize=lambda: None)
    patch.setattr("lazyclip._decode.output._side_stream", lambda: lambda device: stream)
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        # As in CUDA, each thread has its own, which starts at 0.
        "current_device": lambda: getattr(seen.thread, "index", 0),
        "set_device": lambda index: setattr(seen.thread, "index", index),
        "current_stream": lambda device: stream,
        "device": entering,
        "stream": lambda _: contextlib.nullcontext(),
    }.items():
        patch.setattr(torch.cuda, name, stand_in)

    if torchcodec.is_available():
        library = torchcodec.library()
        file, packets, colours = (
            library.VideoDecoder,
            library.VideoPacketDecoder,
            library.ColorConverter,
        )
        patch.setattr(library, "VideoDecoder", lambda f, device, **k: file(f, device="cpu", **k))
        patch.setattr(library, "VideoPacketDecoder", lambda codec, device: packets(codec, "cpu"))
        patch.setattr(library, "ColorConverter", lambda device: colours("cpu"))
        seen.packet_decoder = packets
    return seen
