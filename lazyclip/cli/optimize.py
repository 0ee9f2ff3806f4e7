"""Re-encode videos for fast random access, into a new place.

Names, frame counts, order and timestamps are kept and checked. Depth, labels and lossless video
stay exact. Other files are copied, so a LeRobot dataset stays one. Only each file's main video
stream is kept. The source is never touched; run the same command again to resume.
"""

from __future__ import annotations

import argparse
import filecmp
import json
import math
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from lazyclip._codec.demux import open_container
from lazyclip._decode.reader import Reader, Request
from lazyclip._io import paths
from lazyclip._io.files import read_json
from lazyclip._io.journal import Journal, identity, not_ours, opened
from lazyclip._io.locate import list_files, open_source, walk
from lazyclip._io.progress import for_each_file
from lazyclip._lerobot.depth import details, is_depth
from lazyclip._lerobot.layout import VideoLayout, read_layout
from lazyclip._observations import pictures
from lazyclip._runtime.process import warn_once
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip._runtime.threads import default_threads, run_all
from lazyclip._sources import catalog
from lazyclip._sources.frame_source import Video
from lazyclip._writing import kinds
from lazyclip._writing.coding import CRF, KIND, h264_info
from lazyclip._writing.episode import CAMERAS
from lazyclip._writing.reencode import Recipe, reencode, stays_exact
from lazyclip._writing.writer import stage
from lazyclip.cli import targets
from lazyclip.cli.units import per_second, size_text
from lazyclip.errors import LazyClipError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a video, a folder or a LeRobot root")
    parser.add_argument("dest", metavar="DEST", help="a folder; for one video, a folder or a file")
    targets.add_encoding(parser)
    names: Any = {"nargs": "+", "metavar": "NAME"}
    parser.add_argument("--labels", **names, help="cameras or files to keep exact and unblended")
    parser.add_argument("--colour", **names, help="ordinary ones, whatever their names suggest")


def _destinations(source: str, dest: str) -> tuple[Path, dict[str, Path], dict[Path, Path]]:
    """The destination folder, where each file of the source goes, and the links to make there."""
    dest = paths.absolute(dest)
    if paths.is_url(dest):
        raise UsageError(f"{dest} is a URL. Write to a local folder, then upload it.")
    folder = Path(dest)
    if not targets.is_folder(source):
        named = targets.is_video(dest) and not folder.is_dir()
        target = folder if named else folder / os.path.basename(source)
        return target.parent, {source: target}, {}
    files, links = (list_files(source), {}) if paths.is_url(source) else walk(source)
    if not files:
        raise UsageError(f"{source} can't be listed, so it can't be copied. Download it first.")
    real_dest = Path(os.path.realpath(folder))
    for path in (source, *links):
        real = Path(os.path.realpath(path))
        if real_dest.is_relative_to(real) or real.is_relative_to(real_dest):
            raise UsageError(f"{folder} overlaps the source, at {path}. Choose another folder.")
    start = len(source.rstrip("/")) + 1
    twins = {folder / link[start:]: folder / to[start:] for link, to in links.items() if link != to}
    return folder, {path: folder / path[start:] for path in files}, twins


def _recipe(path: str, *details: object) -> str:
    return ascii((identity(path), *details))


def _copy(path: str, draft: Path) -> None:
    with open_source(path).open() as original, draft.open("wb") as copy:
        shutil.copyfileobj(original, copy)


class _Treatment(NamedTuple):
    """How one video is to be re-encoded."""

    keyframes: set[int]
    labels: bool
    exact: bool


def _treatments(
    source: str, videos: dict[str, Video], layouts: Iterable[VideoLayout], stated: kinds.StatedKinds
) -> dict[str, _Treatment]:
    """A dataset says which of its cameras are depth or labels. Otherwise only names can."""
    keyframes: dict[str, set[int]] = defaultdict(set)
    cameras: dict[str, tuple[str, dict[str, Any]]] = {}
    for layout in layouts:
        for camera, clips in layout.clips.items():
            for clip in clips:
                # With one at each end, LeRobot's tools can cut an episode out without encoding.
                keyframes[os.path.realpath(clip.path)] |= {clip.first, clip.first + clip.length}
                cameras[os.path.realpath(clip.path)] = camera, layout.metadata.features[camera]
    found, unused = {}, set(stated.by_name)
    for path, video in videos.items():
        real, below = os.path.realpath(path), Path(path[len(source) :] or os.path.basename(path))
        camera, feature = cameras.get(real, (str(below.with_suffix("")), {}))
        names = {camera, camera.removeprefix(CAMERAS), below.stem, *below.parts}
        said = [kind for name, kind in stated.by_name.items() if name in names]
        unused -= names
        kind = said[0] if said else details(feature).get(KIND) or kinds.suggested_by(camera)
        labels = is_depth(feature) or kind in (kinds.DEPTH, kinds.LABELS)
        found[path] = _Treatment(keyframes[real], labels, stays_exact(video.index, labels))
    if unused:
        name = min(unused)
        raise UsageError(f"--{stated.by_name[name]} names {name!r}, which is no camera or file.")
    return found


def _updated_info(
    layout: VideoLayout, new_root: Path, options: Recipe, exact: Collection[str]
) -> dict[str, Any]:
    """The dataset's info.json, with each camera described as it is now."""
    info = read_json(layout.metadata.root + targets.INFO)
    for camera, clips in layout.clips.items():
        copy = new_root / clips[0].path[len(layout.metadata.root) + 1 :]
        old, new = (catalog.describe(path)[1].index for path in (clips[0].path, copy))
        feature, size = info["features"][camera], [new.picture.height, new.picture.width]
        if size != [old.picture.height, old.picture.width]:
            axes = pictures.axes(feature["shape"]) or pictures.CHANNELS_LAST
            feature["shape"][axes.height : axes.width + 1] = size
        now = {
            "video.height": size[0],
            "video.width": size[1],
            "video.codec": new.codec.name,
            "video.g": options.keyframe_interval,
            "video.preset": None,
            "has_audio": False,
        }
        crf = None if os.path.realpath(clips[0].path) in exact else options.crf
        for block in filter(None, (feature.get("info"), feature.get("video_info"))):
            block.update({key: value for key, value in now.items() if key in block})
            if new.codec.name == "h264":
                block.update(h264_info(new.codec.pixel_format, options.keyframe_interval, crf))
    return info


def _reencode_all(
    videos: dict[str, Video],
    where: dict[str, Path],
    treatments: dict[str, _Treatment],
    options: Recipe,
    journal: Journal,
) -> list[tuple[float, bool] | str]:
    """For each video, its mean squared error and whether it was made now; or what went wrong."""
    threads = max(1, default_threads() // max(1, len(videos)))

    def write(path: str, draft: Path) -> float:
        with open_container(videos[path].source) as container:
            if len(container.streams.video) > 1:
                warn_once(draft, f"{path} has several video streams. Only the main one is kept.")
        keyframes, labels, _ = treatments[path]
        how: Any = {"keyframes": keyframes, "labels": labels, "threads": threads}
        return reencode(videos[path], draft, where[path].suffix, options, advance=advance, **how)

    def convert(path: str) -> tuple[float, bool] | str:
        index = videos[path].index
        if index.truncated:
            return (
                f"{path} is cut short after {len(index):,} frames, and a copy would hide that. "
                "Restore it, or keep its whole frames with `ffmpeg -i IN -c copy OUT`."
            )
        # So that a lossy or blended copy is not taken for this one.
        labels = ["labels"] if treatments[path].labels and index.picture.channels == 3 else []
        try:
            recipe = _recipe(path, index.digest.hex(), *options, *labels)
            error, made = journal.ensure(where[path], recipe, partial(write, path))
        except LazyClipError as failure:
            return str(failure)
        except (av.FFmpegError, OSError) as failure:
            return f"{path} could not be re-encoded to {where[path]}: {failure.strerror}."
        advance(0 if made else videos[path].length())
        return error, made

    with stage("Re-encoding", sum(v.length() for v in videos.values()), "frame") as advance:
        return run_all(convert, list(videos))


def random_frames_per_second(videos: list[Video], size: tuple[int, int] | None) -> float:
    reader, rng = Reader(size=size), np.random.default_rng(0)
    lengths = np.array([video.length() for video in videos])

    def sample() -> int:
        files = rng.choice(len(videos), 8 * default_threads(), p=lengths / lengths.sum())
        # A call for each, so that frames of a short video can't share their decoding.
        calls = [
            [Request([videos[file]], np.zeros(1, int), rng.integers(lengths[file], size=1))]
            for file in files
        ]
        return len(run_all(reader.read, calls))

    return per_second(sample)


def _report(before: list[Video], after: list[Video], errors: list[float], size: Any) -> None:
    old, new = (sum(video.source.stamp().size for video in side) for side in (before, after))
    print(f"Size:    {size_text(old)} before, {size_text(new)} after ({new / old:.2f}x)")
    colour = [
        (e, v.length()) for e, v in zip(errors, after, strict=True) if v.index.picture.channels == 3
    ]
    error = sum(e * n for e, n in colour) / max(1, sum(n for _, n in colour))
    quality = f"{10 * math.log10(255**2 / error):.1f} dB PSNR" if error else "lossless"
    print(f"Quality: {quality}, against the source{' at the new size' if size else ''}")
    slow, fast = (random_frames_per_second(side, size) for side in (before, after))
    print(f"Speed:   {slow:,.0f} random frames/s before, {fast:,.0f} after ({fast / slow:.1f}x)")


def run(arguments: argparse.Namespace) -> int:
    options = Recipe(arguments.size, arguments.keyframe_interval, arguments.crf or CRF)
    MAX_FRAME_PIXELS.check(math.prod(options.size or ()), "--size")
    source = paths.absolute(arguments.source)
    found = targets.expand([source])
    folder, where, links = _destinations(source, arguments.dest)
    infos = {root + targets.INFO: read_layout(root) for root in found.datasets}
    for layout in infos.values():
        layout.raise_faults()
    videos, unopened = targets.open_all(found.videos)
    stated = kinds.StatedKinds.checked(None, labels=arguments.labels, colour=arguments.colour)
    treatments = _treatments(source, videos, infos.values(), stated)
    with opened(folder) as journal:
        results = _reencode_all(videos, where, treatments, options, journal)
        for path in sorted(where.keys() - found.videos - infos.keys()):
            _, made = journal.ensure(where[path], _recipe(path), partial(_copy, path))
            # A recipe has only the size and the ends of a file, so an edit could go unseen.
            if not (made or paths.is_url(path) or filecmp.cmp(path, where[path], shallow=False)):
                raise not_ours(where[path])
        for link, target in links.items():
            if os.path.realpath(link) != os.path.realpath(target):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.relpath(target, link.parent))
        failures = [*unopened.values(), *(result for result in results if isinstance(result, str))]
        if failures:
            for failure in failures:
                print(f"lazyclip: error: {failure}", file=sys.stderr)
            done = len(found.videos) - len(failures)
            print(f"{done:,} of {len(found.videos):,} video(s) are done.")
            return 1
        # Last, so that a dataset which is not complete does not open.
        exact = {os.path.realpath(path) for path, each in treatments.items() if each.exact}
        for path, layout in infos.items():
            root = where[path].parent.parent
            text = json.dumps(_updated_info(layout, root, options, exact), indent=4)
            write = partial(Path.write_text, data=text)
            journal.ensure(where[path], _recipe(path, *options), write)
            read_layout(root).raise_faults()
    errors = [result[0] for result in results if not isinstance(result, str)]
    resumed = sum(not result[1] for result in results)
    print(
        f"Wrote {len(videos):,} video(s) to {folder}"
        + f" ({resumed:,} already there)" * bool(resumed)
    )
    if videos:
        after = for_each_file(
            "Indexing", lambda path: catalog.describe(where[path])[1], list(videos)
        )
        _report(list(videos.values()), after, errors, options.size)
    return 0
