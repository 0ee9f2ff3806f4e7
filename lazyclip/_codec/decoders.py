"""Lends decoders to threads, and keeps idle ones for reuse."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lazyclip._codec.base import Codec, Decoder
from lazyclip._codec.pyav import PyAVDecoder
from lazyclip._codec.torchcodec import TorchCodecDecoder, library
from lazyclip._index.index import Index
from lazyclip._runtime.process import per_process
from lazyclip._runtime.threads import default_threads
from lazyclip.errors import UsageError

BACKENDS = ("auto", "pyav", "torchcodec")
CPU = torch.device("cpu")

_Kind = tuple[str, torch.device, Codec]

_idle = per_process(list[tuple[_Kind, Decoder]])  # Least recently used first.
_capacity = max(8, 4 * default_threads())
_lock = per_process(threading.Lock)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise UsageError(f"Unknown backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
    if backend == "torchcodec":
        library()


def _trim(count: int) -> None:
    with _lock():
        closing = _idle()[: max(0, len(_idle()) - count)]
        del _idle()[: len(closing)]


def set_video_decoder_cache_size(maxsize: int) -> None:
    """Keep at most `maxsize` idle decoders in this process.

    The default is four per core, and at least 8. Files with the same encoding share decoders,
    and a decoder holds no file open, so this need not grow with the number of files.
    """
    global _capacity
    if maxsize < 0:
        raise UsageError(f"maxsize must be 0 or more, got {maxsize}.")
    _capacity = int(maxsize)
    _trim(_capacity)


def close_idle() -> None:
    _trim(0)


def _take(kind: _Kind) -> Decoder | None:
    with _lock():
        for position in range(len(_idle()) - 1, -1, -1):
            if _idle()[position][0] == kind:
                return _idle().pop(position)[1]
    return None


def _open(backend: str, device: torch.device, codec: Codec) -> Decoder:
    if backend == "torchcodec":
        return TorchCodecDecoder(codec, device)
    return PyAVDecoder(codec)


@contextmanager
def borrow(index: Index, backend: str, device: torch.device = CPU) -> Iterator[Decoder]:
    """A decoder for the caller alone. It is not reused after an exception."""
    if backend == "auto":
        backend = "pyav"
    kind = (backend, device, index.codec)
    decoder = (_take(kind) if index.reusable else None) or _open(*kind)
    yield decoder
    if index.reusable:
        with _lock():
            _idle().append((kind, decoder))
        if len(_idle()) > _capacity:
            _trim(_capacity)
