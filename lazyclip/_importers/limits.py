"""Limits on what a source may declare. Each is checked before anything is allocated."""

from __future__ import annotations

from lazyclip._runtime.settings import Number

MAX_EPISODES = Number("LAZYCLIP_MAX_SOURCE_EPISODES", 1_000_000, "episodes")
# One episode's numbers under one name, a block of frames, a chunk, or a record.
MAX_ARRAY_BYTES = Number("LAZYCLIP_MAX_ARRAY_BYTES", 2 << 30, "bytes of one array")
