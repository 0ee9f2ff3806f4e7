"""Works out which frames the constructors of `VideoClipRef` point at."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._io.progress import for_each_file
from lazyclip._reference import rows as _rows
from lazyclip._reference.record import Defaults
from lazyclip._runtime.settings import MAX_FRAMES
from lazyclip._sources import catalog
from lazyclip._sources.address import Address
from lazyclip._sources.frame_source import resolve_frames
from lazyclip.errors import FrameIndexError, UsageError, VideoNotFoundError

Found = tuple[Address, int | None]  # With the count of frames, if it is known.

# Without a tolerance, how many frame periods a time may lie before or after the video.
_SLACK_FRAMES = 2


def defaults_of(auto_decode: bool, device: Any, dtype: Any) -> Defaults:
    return Defaults(bool(auto_decode), None if device is None else torch.device(device), dtype)


def find(sources: Sequence[paths.PathLike], stream: int | None, *, scan: bool) -> list[Found]:
    """Look at each file once. Without `scan`, a file need not exist yet."""
    if stream is not None:
        stream = int(_rows.integers(stream, "stream"))
        if not 0 <= stream < 2**15:
            raise UsageError(f"stream must be the index of a stream in the file, got {stream}.")

    def look(path: str) -> Found:
        try:
            address, video = catalog.identify(path, stream, may_scan=scan)
        except VideoNotFoundError:
            if scan:
                raise
            return Address(path, stream), None
        return address, None if video is None else video.length()

    absolute = [paths.absolute(source) for source in sources]
    distinct = list(dict.fromkeys(absolute))
    found = dict(zip(distinct, for_each_file("Indexing", look, distinct), strict=True))
    return [found[path] for path in absolute]


def chosen_frames(
    files: Sequence[Found], which: Ints, frames: Ints, defaults: Defaults
) -> dict[str, torch.Tensor]:
    """References to frame `frames[i]` of `files[which[i]]`, checked where lengths are known."""
    if which.size and not 0 <= which.min() <= which.max() < len(files):
        raise UsageError(f"file_id must lie between 0 and {len(files) - 1}, one per source.")
    flat = frames.flatten()
    for file, rows in _rows.group_rows(which.reshape(-1)):
        address, length = files[file]
        if length is not None:
            flat[rows] = resolve_frames(flat[rows], length, address.path)
    stops = np.array([_rows.OPEN_END if length is None else length for _, length in files])
    addresses = [address for address, _ in files]
    return _rows.build(addresses, which, flat.reshape(frames.shape), 0, stops[which], defaults)


def whole_files(
    sources: Sequence[paths.PathLike], counts: Any, stream: int | None, defaults: Defaults
) -> dict[str, torch.Tensor]:
    """References to each file's frames in turn: all of them, or the first `counts`."""
    files = find(sources, stream, scan=counts is None)
    lengths = _rows.integers([n for _, n in files] if counts is None else counts, "Frame counts")
    if lengths.ndim and lengths.shape != (len(files),):
        raise UsageError(
            f"num_frames_per_file needs one entry per path ({len(files)}), got {lengths.size}."
        )
    lengths = np.broadcast_to(lengths, len(files))
    for (address, known), length in zip(files, lengths.tolist(), strict=True):
        if length < 0:
            raise UsageError(f"{address.path}: the count of frames can't be {length}.")
        MAX_FRAMES.check(length, address.path)
        if known is not None and length:
            resolve_frames(np.array([length - 1]), known, address.path)
    which = np.repeat(np.arange(len(files)), lengths)
    frames = np.arange(len(which)) - (np.cumsum(lengths) - lengths)[which]
    return _rows.build([a for a, _ in files], which, frames, 0, lengths[which], defaults)


def nearest_frames(
    shown: np.ndarray, times: np.ndarray, tolerance: float | None, name: str
) -> Ints:
    """For each of `times`, the frame whose ascending `shown` time is nearest."""
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"tolerance must be 0 seconds or more, got {tolerance}.")
    if not np.isfinite(times).all():
        raise UsageError(f"The timestamps for {name} include NaN or infinity. Drop those rows.")
    # A time halfway between two frames goes to the even one, whatever its rounding error.
    frames = np.rint(np.round(np.interp(times, shown, np.arange(len(shown))), 4)).astype(np.int64)
    if tolerance is None:
        period = np.median(np.diff(shown)) if shown[-1] else 1 / 30
        slack = _SLACK_FRAMES * period + 1e-6
        wrong = (times < -slack) | (times > shown[-1] + slack)
    else:
        wrong = np.abs(shown[frames] - times) > tolerance + 1e-9
    if wrong.any():
        time, frame = times[wrong].flat[0], np.asarray(frames)[wrong].flat[0]
        raise FrameIndexError(
            f"{name} has no frame near {time:.4f} s: the nearest is frame {frame}, at "
            f"{shown[frame]:.4f} s, and the video runs from 0 to {shown[-1]:.4f} s. Count times "
            "in seconds from the first frame, or pass a larger tolerance=."
        )
    return frames


def bin_positions(count: int, num_bins: int, frames_per_bin: int | None) -> torch.Tensor:
    """Split `count` positions into even bins, and pick the middle or a spread of each."""
    if min(count, num_bins, 1 if frames_per_bin is None else frames_per_bin) < 1:
        raise UsageError(
            f"Binning needs at least 1 of each, got {count} frames, num_bins={num_bins} and "
            f"frames_per_bin={frames_per_bin}."
        )
    # TorchRL's picks depend on float32 rounding. Follow it for as long as float32 can count.
    real = torch.float32 if count < 2**23 else torch.float64
    edges = torch.linspace(0, count, num_bins + 1, dtype=real).round()
    first = edges[:-1].clamp(max=count - 1)
    width = (edges[1:] - 1 - first).clamp(min=0)
    if frames_per_bin is None:
        return (first + width / 2).round().long()
    spread = torch.outer(width, torch.linspace(0, 1, frames_per_bin, dtype=real))
    return (first.unsqueeze(1) + spread).round().long()


def episode_bounds(rows: _rows.References, episodes: Ints) -> Ints:
    """For each row, the first frame and the stop of the rows that share its file and episode."""
    order = np.lexsort((episodes, rows.which))
    changes = (np.diff(rows.which[order]) != 0) | (np.diff(episodes[order]) != 0)
    heads = np.flatnonzero(np.concatenate([[True], changes]))
    starts = np.minimum.reduceat(rows.frames[order], heads)
    stops = np.maximum.reduceat(rows.frames[order], heads) + 1
    files, ids = rows.which[order][heads], episodes[order][heads]
    by_start = np.lexsort((starts, files))
    before, after = by_start[:-1], by_start[1:]
    # One shared frame is allowed: a slow camera's frame can span a reset.
    clashes = np.flatnonzero((files[before] == files[after]) & (stops[before] > starts[after] + 1))
    if len(clashes):
        one, other = before[clashes[0]], after[clashes[0]]
        raise UsageError(
            f"Episodes {ids[one]} and {ids[other]} overlap in {rows.addresses[files[one]].path}. "
            "Give each episode its own id, and its own stretch of frames."
        )
    bounds = np.empty((len(order), 2), np.int64)
    bounds[order] = np.stack([starts, stops], axis=1)[np.concatenate([[0], np.cumsum(changes)])]
    return bounds
