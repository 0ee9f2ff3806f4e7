"""Tells a shortage of memory, threads or descriptors from a fault in the file."""

from __future__ import annotations

import errno

import numpy as np


def raise_if_short(error: Exception | None, width: int, height: int) -> None:
    """Call this before blaming a file for FFmpeg's `error`, or for a picture it concealed."""
    code = getattr(error, "errno", None)
    if code in (errno.EAGAIN, errno.EMFILE, errno.ENFILE):
        raise OSError(
            code, "FFmpeg ran out of threads or file descriptors. Raise `ulimit -u` or `ulimit -n`."
        ) from error
    try:
        if code == errno.ENOMEM:
            raise MemoryError
        # Many decoders report a failed allocation as invalid data. So see whether there is room
        # for a few more pictures. The pages are never touched, and cost nothing.
        np.empty(32 * width * height + (1 << 22), np.uint8)
    except MemoryError:
        raise MemoryError(
            f"Out of memory for a {width}x{height} frame. Free some, or use fewer threads."
        ) from error
