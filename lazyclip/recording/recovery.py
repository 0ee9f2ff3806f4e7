"""Looks over rows that were just loaded, so that a fault shows at once and not hours later."""

from __future__ import annotations

import os
import warnings
from typing import Any

import numpy as np

from lazyclip._io import paths
from lazyclip._reference.display import frame_ranges
from lazyclip._reference.mend import mend
from lazyclip._sources.track import INDEX, VIDEO, Track
from lazyclip.errors import LazyClipWarning
from lazyclip.recording import buffer_usage
from lazyclip.recording.checkpoints import Saved
from lazyclip.transforms import torchrl_private

_RANGES_LISTED = 20


def mend_rows(storage: Any, *, keep_assigned: bool) -> bool:
    """Make torn rows whole, with a warning, and say whether there were any."""
    file = torchrl_private.memmap_file(storage)
    if file and os.path.exists(file) and not os.access(file, os.W_OK):
        return False
    mended: set[int] = set()
    lost: set[int] = set()
    for ref in buffer_usage.references_in(torchrl_private.written_rows(storage)):
        for found, flat in zip((mended, lost), mend(ref, keep_assigned=keep_assigned), strict=True):
            found.update(np.unravel_index(flat, ref.shape)[0].tolist())
    for rows, result in (
        (mended - lost, "Each shows its old or its new frame, but its other entries may be mixed"),
        (lost, "They point at no frame, so sampling them raises an error"),
    ):
        if rows:
            warnings.warn(
                f"Rows {frame_ranges(np.array(sorted(rows)), _RANGES_LISTED)} of the storage were "
                f"being written as it was saved, or as its process was killed. {result}. "
                "To replace them: buffer.storage[rows] = buffer.storage[other_rows].",
                LazyClipWarning,
                stacklevel=2,
            )
    return bool(mended)


def _exists(track: Track, number: int) -> bool:
    """A folder that was moved to a URL is taken on trust."""
    stems = (track._replace(folder=now).path(number) for now in paths.candidates(track.folder))
    return any(
        paths.is_url(stem) or (os.path.exists(stem + INDEX) and os.path.exists(stem + VIDEO))
        for stem in stems
    )


def missing_frames(storage: Any, saved: Saved | None, reach: int) -> str | None:
    """What to say if segments that the rows need are not on disk."""
    usage = buffer_usage.Scanner(None).scan(storage)
    if saved is not None and saved.name is not None:
        # Of the segments around a row, only the checkpoint knows which had been written.
        written = set().union(*saved.needs.values())
        usage |= {
            s: t for s, t in buffer_usage.Scanner(reach).scan(storage).items() if s in written
        }
    gone = sorted(t.path(s.number) for s, t in usage.items() if not _exists(t, s.number))
    if not gone:
        return None
    return (
        f"The loaded rows need {len(usage):,} segment(s), of which {len(gone):,} are missing, such "
        f"as {gone[0]}{VIDEO}. Either they were deleted or pruned, as when keep_checkpoints has "
        "released a checkpoint: then load another. Or the folder has moved: then call "
        "lazyclip.relocate(old_prefix, new_prefix), and load again."
    )
