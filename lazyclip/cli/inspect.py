"""List each video's codec, size, length and keyframes, and say where sampling will be slow.

For a recorder's folder, also show its size, and who holds how much of it and why. For a
`cache_dir`, or the folder of indexes and columns, show its size and what it holds.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import Counter
from typing import Any

import numpy as np

from lazyclip._codec import delta
from lazyclip._decode import frame_cache
from lazyclip._index.index import DISPOSABLE, KEY, Index
from lazyclip._io.paths import absolute
from lazyclip._runtime import cache_folder
from lazyclip._runtime.settings import cache_root
from lazyclip._sources.frame_source import Video
from lazyclip._sources.track import VIDEO
from lazyclip.cli import targets
from lazyclip.cli.recordings import Report, folders_of
from lazyclip.cli.units import print_table, size_text
from lazyclip.errors import VideoNotFoundError

# Past this many pixels decoded for one random frame, about 10 ms of a core, advise re-encoding.
_SLOW_PIXELS = 5_000_000
_SLOW_PACKETS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_sources(parser)
    parser.add_argument("--json", action="store_true", help="print a list with an object per file")


def packets_per_random_frame(index: Index) -> float:
    """The mean count of packets that the plan for one frame feeds."""
    entries = index.entry_frames.searchsorted(np.arange(len(index)), "right") - 1
    before = np.concatenate([[0], np.cumsum(index.flags & DISPOSABLE == 0)])
    return 1 + float((before[index.packets] - before[index.entry_packets[entries]]).mean())


def _facts(video: Video) -> dict[str, Any]:
    index, picture = video.index, video.index.picture
    spacing = np.diff(np.flatnonzero(index.flags & KEY), append=len(index.flags))
    packets = packets_per_random_frame(index)
    pixels = picture.height * picture.width
    advice = []
    if packets > _SLOW_PACKETS and packets * pixels > _SLOW_PIXELS:
        advice.append("keyframes are far apart, so random frames are slow: run `lazyclip optimize`")
    if pixels >= 720 * 1280:
        advice.append("frames are large: if you train smaller, run `lazyclip optimize --size HxW`")
    if index.codec.name == delta.NAME:
        advice = []  # It can't be re-encoded.
    if not index.contiguous:
        advice.append("each read needs a demuxer: remux with `ffmpeg -i IN -c copy OUT.mp4`")
    return {
        "path": video.name,
        "codec": index.codec.name,
        "pixel_format": index.codec.pixel_format,
        "height": picture.height,
        "width": picture.width,
        "frames": len(index),
        "fps": index.fps,
        "bytes": video.source.stamp().size,
        "keyframe_interval": int(np.median(spacing[:-1] if len(spacing) > 1 else spacing)),
        "longest_keyframe_interval": int(spacing.max()),
        "packets_per_random_frame": round(packets, 2),
        "truncated": index.truncated,
        "advice": advice,
    }


def _short_name(facts: dict[str, Any]) -> str:
    return facts["path"].removeprefix(os.path.join(os.getcwd(), ""))


def _print_table(found: list[dict[str, Any]]) -> None:
    rows = [("file", "codec", "HxW", "frames", "fps", "size", "keyframe every", "packets/frame")]
    for facts in found:
        usual, longest = facts["keyframe_interval"], facts["longest_keyframe_interval"]
        rows.append(
            (
                _short_name(facts),
                facts["codec"],
                f"{facts['height']}x{facts['width']}",
                f"{facts['frames']:,}",
                f"{facts['fps']:.4g}",
                size_text(facts["bytes"]),
                str(usual) if usual == longest else f"{usual} (max {longest})",
                f"{facts['packets_per_random_frame']:.1f}",
            )
        )
    print_table(rows)
    frames, size = (sum(facts[key] for facts in found) for key in ("frames", "bytes"))
    print(f"\n{len(found):,} video(s), {frames:,} frames, {size_text(size)}")
    for advice, count in Counter(line for facts in found for line in facts["advice"]).items():
        first = next(_short_name(facts) for facts in found if advice in facts["advice"])
        print(f"In {first}{f' and {count - 1:,} more' if count > 1 else ''}, {advice}.")


def _add_holders(found: dict[str, dict[str, Any]], reports: list[Report]) -> None:
    by_real_path = {os.path.realpath(path): facts for path, facts in found.items()}
    for report in reports:
        for segment, listed in report.listing.listed.items():
            holders = {one.name: one.why for one in report.holders if segment in one.segments}
            by_real_path.get(listed.path + VIDEO, {})["held_by"] = holders


def _cache_facts(source: str) -> dict[str, Any] | None:
    """None unless it is a cache."""
    path, held = absolute(source), []
    is_cache_folder = os.path.realpath(path) == os.path.realpath(cache_root())
    if os.name == "posix" and frame_cache.own_folder(path).is_dir():
        held += [entry._asdict() for entry in frame_cache.held_in(path)]
    elif not is_cache_folder:
        return None
    others: Counter[str] = Counter()
    if is_cache_folder:
        for file, info in cache_folder.entries():
            kind = "columns" if file.parent.name.startswith("datasets") else "indexes"
            others[kind] += info.st_size // info.st_nlink
    nbytes = sum(entry["nbytes"] for entry in held) + others.total()
    return {"path": path, "cache_bytes": nbytes, "decoded": held} | others


def _print_cache(facts: dict[str, Any]) -> None:
    held = facts["decoded"]
    if held:
        rows = [("decoded from", "HxW", "frames", "size")]
        for video, size, frames, nbytes in map(dict.values, held):
            rows.append((_short_name({"path": video}), size, f"{frames:,}", size_text(nbytes)))
        print_table(rows)
        print()
    parts = [f"{sum(entry['frames'] for entry in held):,} decoded frames"]
    parts += [f"{size_text(facts[k])} of {k}" for k in ("indexes", "columns") if k in facts]
    print(
        f"The cache in {facts['path']} holds {size_text(facts['cache_bytes'])}: {', '.join(parts)}."
    )


def run(arguments: argparse.Namespace) -> int:
    by_source = {source: _cache_facts(source) for source in arguments.sources}
    caches = [facts for facts in by_source.values() if facts]
    paths = targets.expand([source for source, facts in by_source.items() if not facts]).videos
    folders = folders_of(paths)
    videos, errors = targets.open_all(paths)
    found = {}
    for path, video in videos.items():
        try:
            found[path] = _facts(video)
        except VideoNotFoundError as error:
            errors[path] = str(error)
    named = set(map(absolute, arguments.sources))
    for path in errors.keys() - named:
        if os.path.realpath(os.path.dirname(path)) in folders and not os.path.lexists(path):
            del errors[path]  # A running job pruned it just now.
            paths.remove(path)
    if arguments.json:
        _add_holders(found, list(map(Report, folders)))
        listed = [found.get(path) or {"path": path, "error": errors[path]} for path in paths]
        print(json.dumps(listed + caches, indent=1))
    else:
        for cache in caches:
            _print_cache(cache)
        if found or not (errors or caches):
            _print_table(list(found.values()))
        for folder in folders_of(path for path in paths if path not in named):
            print()
            Report(folder).show()
    for message in errors.values():
        print(f"lazyclip: error: {message}", file=sys.stderr)
    return 1 if errors else 0
