"""A part: one episode, encoded and waiting to be packed. It is what a resumed run need not redo.

It is a zip archive, whose checksums cover each member. Only the version that wrote it reads it.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lazyclip._index import arrays
from lazyclip._lerobot.saved_frames import pack_lead
from lazyclip._runtime.files import drafting
from lazyclip._writing import columns, kinds, pixels, video
from lazyclip._writing.coding import EncodingOptions, encode_depth
from lazyclip._writing.columns import DEPTH, TEXT, VIDEO, Feature, Schema
from lazyclip._writing.episode import Episode
from lazyclip.errors import InvalidVideoError, printable

VERSION = 4


class Summary(NamedTuple):
    length: int
    has_final: bool
    schema: Schema
    tasks: list[str]  # Each once, in order.
    labels: dict[str, list[str]]
    notes: list[str]
    mapping: dict[str, str]
    largest_bytes: int  # Of what it adds to any one file.


def summary_from(fields: list[Any]) -> Summary:
    """Undo what JSON does to a `Summary`."""
    summary = Summary(*fields)
    schema = [(name, Feature(f[0], f[1], tuple(f[2]), f[3])) for name, f in summary.schema]
    return summary._replace(schema=tuple(schema))


class _CameraEncoder:
    def __init__(self, name: str, episode: Episode, options: EncodingOptions, threads: int) -> None:
        frames = episode.cameras[name]
        self._name, self._frames = name, frames
        self.first = frames.read(0, 1)
        height, width, channels = self.first.shape[1:]
        self._size = options.size or (height, width)
        kind, shape = DEPTH if frames.unit else VIDEO, (*self._size, channels)
        self.feature = Feature(kind, self.first.dtype.name, shape, frames.unit or frames.kind)
        self._encoder = None
        if kind == VIDEO:
            # With a keyframe after the last row too, LeRobot's tools cut without encoding again.
            setup = options.setup(self.feature)
            self._encoder = video.ClipEncoder(setup, threads, keyframes=[episode.length])
        exact = kind == DEPTH or options.crf_of(self.feature) is None
        self.sampler = video.Sampler(frames.length, shape, self.first.dtype, exact)
        self.blocks: list[list[tuple[int, bool]]] = []  # The size and flag of each packet.

    def resized(self, block: np.ndarray) -> np.ndarray:
        return pixels.resized(block, self._size, blend=self._frames.kind == kinds.COLOUR)

    def encode(self, start: int, stop: int) -> bytes:
        block = self._frames.read(start, stop)
        if (block.shape, block.dtype) != ((stop - start, *self.first.shape[1:]), self.first.dtype):
            raise InvalidVideoError(f"the frames of {self._name} change in size or kind")
        block = self.resized(block)
        self.sampler.take(block)
        if self._encoder:
            packets = self._encoder.encode(block, stop == self._frames.length)
        else:
            packets = [(encode_depth(frame), True) for frame in block]
        self.blocks.append([(len(data), is_keyframe) for data, is_keyframe in packets])
        return b"".join(data for data, _ in packets)


def write_part(
    path: Path,
    episode: Episode,
    options: EncodingOptions,
    threads: int,
    advance: Callable[[float], object],
) -> Summary:
    """`advance` gets the share of the episode that each block is."""
    episode.check()
    rows = episode.length + episode.has_final
    cameras = {name: _CameraEncoder(name, episode, options, threads) for name in episode.cameras}
    features = {name: camera.feature for name, camera in cameras.items()}
    step = pixels.block_length(sum(camera.first.nbytes for camera in cameras.values()))
    with drafting(path) as draft, zipfile.ZipFile(draft, "w") as archive:

        def put(member: str, values: np.ndarray) -> None:
            # Not as .npy: NumPy reads that with `ast`, which fails in threads on some Pythons.
            archive.writestr(member, arrays.to_bytes({}, {"values": values}))

        for number, start in enumerate(range(0, rows, step)):
            stop = min(rows, start + step)
            for name, camera in cameras.items():
                archive.writestr(f"frames/{name}/{number}", camera.encode(start, stop))
            advance((stop - start) / rows)
        tasks = list(map(printable, episode.step_tasks()))
        details: dict[str, Any] = {"tasks": tasks, "text": {}, "blocks": {}, "checksums": {}}
        sizes = {"table": 0}
        for name, camera in cameras.items():
            probes, details["checksums"][name] = camera.sampler.samples
            put(f"values/{name}", probes)
            details["blocks"][name] = camera.blocks
            file = name if camera.feature.kind == VIDEO else "table"
            sizes[file] = sizes.get(file, 0) + sum(n for block in camera.blocks for n, _ in block)
        for name, lead in episode.leads.items():
            archive.writestr(f"lead/{name}", pack_lead(cameras[name].resized(lead)))
        for name, given in episode.columns.items():
            height = kinds.height_axis(given.shape[1:], episode.sizes)
            if options.size and height is not None:
                given = pixels.nearest(given, 1 + height, options.size)
            values, features[name] = columns.stored(name, given)
            sizes["table"] += values.nbytes
            if features[name].kind == TEXT:
                details["text"][name] = list(map(printable, values))
            else:
                put(f"values/{name}", values)
        summary = Summary(
            episode.length,
            episode.has_final,
            tuple(features.items()),
            list(dict.fromkeys(tasks)),
            episode.labels,
            list(dict.fromkeys(episode.notes)),
            episode.mapping,
            max(sizes.values()),
        )
        archive.writestr("details", json.dumps(details))
        archive.writestr("summary", json.dumps(summary))
    return summary


def read_summary(path: Path) -> Summary | None:
    """None if there is no whole part."""
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() else summary_from(json.loads(archive.read("summary")))
    except (FileNotFoundError, zipfile.BadZipFile):
        return None


class EncodedEpisode:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, details = archive, json.loads(archive.read("details"))
        self.tasks: list[str] = details["tasks"]
        self.text: dict[str, list[str]] = details["text"]
        self.checksums: dict[str, list[int]] = details["checksums"]  # Empty for lossy video.
        self._blocks: dict[str, list[list[tuple[int, bool]]]] = details["blocks"]

    def values(self, name: str) -> Any:
        """A column's numbers, or a camera's probes. None if the episode has no such column."""
        try:
            data = self._archive.read(f"values/{name}")
        except KeyError:
            return None
        _, found = arrays.from_bytes(data, checked=True)
        return found["values"]

    def lead(self, camera: str) -> bytes | None:
        try:
            return self._archive.read(f"lead/{camera}")
        except KeyError:
            return None

    def samples(self, camera: str) -> video.SourceSamples:
        return video.SourceSamples(self.values(camera), self.checksums[camera])

    def packets(self, camera: str) -> Iterator[video.Packet]:
        for number, block in enumerate(self._blocks[camera]):
            data, start = self._archive.read(f"frames/{camera}/{number}"), 0
            for size, is_keyframe in block:
                yield data[start : start + size], is_keyframe
                start += size
