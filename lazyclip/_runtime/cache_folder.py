"""The folder that `LAZYCLIP_CACHE` names. Any failure in it is a cache miss."""

from __future__ import annotations

import os
import uuid
from contextlib import suppress

from lazyclip._runtime.settings import cache_root


def load(name: str) -> bytes | None:
    try:
        return (cache_root() / name).read_bytes()
    except OSError:
        return None


def store(name: str, data: bytes, alias: str | None = None) -> bool:
    """Write atomically, under a second name too if one is given. False if it failed."""
    path = cache_root() / name
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
        if alias is not None:
            try:
                os.link(path, draft)
            except OSError:
                draft.write_bytes(data)
            draft.replace(cache_root() / alias)
    except OSError:
        return False
    finally:
        with suppress(OSError):
            draft.unlink()
    return True
