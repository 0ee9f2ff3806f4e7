"""Fill a replay buffer with video, sample slices from it, and check the frames.

With no files, it records a few episodes first.
"""

from __future__ import annotations

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from lazyclip._codec import geometry
from lazyclip._codec.base import Picture
from lazyclip._codec.colour import Colours
from lazyclip._codec.demux import open_container
from lazyclip._decode import driver, native
from lazyclip._io.progress import progress
from lazyclip._reference import sheet
from lazyclip._runtime.threads import default_threads
from lazyclip._sources import catalog
from lazyclip._sources.frame_source import Video
from lazyclip.cli.units import size_text
from lazyclip.errors import DamagedVideoError

_EPISODES, _STEPS, _SIDE = 6, 150, 224
_BITS = 14  # Each made-up frame shows its step number, in a strip of this many squares.
_SLICES, _SLICE_LEN = 8, 8
_SECONDS_TIMED = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("videos", nargs="*", metavar="VIDEO", help="your own episodes, one a file")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("lazyclip-demo.png"), help="the batch's picture"
    )


def run(arguments: argparse.Namespace) -> int:
    sheet.check_target(arguments.output, arguments.videos)
    if arguments.videos:
        _demonstrate(arguments.videos, arguments.output, numbered=False)
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(f"Recording {_EPISODES} episodes of {_STEPS} steps")
            paths = [_record(Path(folder, f"episode-{n}.mp4"), n) for n in range(_EPISODES)]
            _demonstrate(paths, arguments.output, numbered=True)
    return 0


def _record(path: Path, episode: int) -> str:
    """A ball that bounces over a tiled floor."""
    y, x = np.mgrid[:_SIDE, :_SIDE]
    rng = np.random.default_rng(episode)
    floor = (rng.integers(60, 170, 3) + 25 * ((x // 28 + y // 28) % 2)[..., None]).astype(np.uint8)
    start, speed = rng.uniform(0, 320, 2), rng.uniform(5, 11, 2)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"g": "30", "preset": "veryfast"})
        stream.codec_context.width = stream.codec_context.height = _SIDE
        for step in range(_STEPS):
            row, column = 38 + np.abs((start + speed * step) % 320 - 160)
            frame = floor.copy()
            frame[(y - row) ** 2 + (x - column) ** 2 < 20**2] = (250, 210, 60)
            bits = (episode * _STEPS + step) >> (x[0] * _BITS // _SIDE) & 1
            frame[: _SIDE // _BITS] = 255 * bits[:, None]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return str(path)


def _painted_steps(pixels: torch.Tensor) -> torch.Tensor:
    square = _SIDE // _BITS
    bits = pixels[:, 1, square // 2, square // 2 :: square] > 127
    return (bits.long() << torch.arange(_BITS)).sum(1)


def _demonstrate(paths: list[str], output: Path, numbered: bool) -> None:
    from lazyclip._torchrl.decode import DecodeVideoTransform  # First, as it says what to install.
    from lazyclip.ref import VideoClipRef

    # isort: split
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    ref = VideoClipRef.from_files(paths)
    videos = [catalog.describe(path)[1] for path in paths]
    lengths = torch.tensor([video.length() for video in videos])
    pictures = [video.index.picture for video in videos]
    mixed = len({picture[:2] for picture in pictures}) > 1
    slice_len = min(_SLICE_LEN, int(lengths.min()))
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(len(ref)),
        sampler=SliceSampler(slice_len=slice_len, traj_key="episode"),
        batch_size=_SLICES * slice_len,
        transform=DecodeVideoTransform(
            in_keys=["frame"], out_keys=["pixels"], size=(_SIDE, _SIDE) if mixed else None
        ),
    )
    episode, step = torch.repeat_interleave(lengths), torch.arange(len(ref))
    buffer.extend(TensorDict(frame=ref, episode=episode, step=step, batch_size=len(ref)))

    raw = sum(video.length() * _frame_bytes(video.index.picture) for video in videos)
    held = sum(field.nbytes for field in ref.values())
    on_disk = sum(video.source.stamp().size for video in videos)
    print(f"Buffer:  {len(ref):,} steps from {len(paths)} file(s), {size_text(on_disk)} of video")
    print(
        f"Memory:  {size_text(held)} of references in place of {size_text(raw)} of pixels, "
        f"{raw / held:,.0f}x less"
    )

    before = driver.runs_by_loop().copy()
    batch = buffer.sample()
    if numbered:
        right, how = torch.equal(_painted_steps(batch["pixels"]), batch["step"]), "show their step"
    else:
        right, how = _equals_playback(batch, videos), "equal a playback from the file's start"
    if not right:
        raise DamagedVideoError(f"Sampled frames do not {how}. Please report this, with the files.")
    print(f"Checked: {len(batch)} frames in {_SLICES} slices {how}")

    frames, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS_TIMED:
        frames += len(buffer.sample())
    height, width = batch["pixels"].shape[-2:]
    print(
        f"Speed:   {frames / elapsed:,.0f} frames per second at {height}x{width}, "
        f"on {default_threads()} thread(s)"
    )

    off = f". The native loop is off, because {native.obstacle()}" if native.obstacle() else ""
    print(f"Loop:    {' and '.join(driver.runs_by_loop() - before)}{off}")

    size = sheet.thumbnail_size(height, width, 128)
    shown = zip(batch["episode"].tolist(), batch["frame"].frame_index.tolist(), strict=True)
    labels = [f"episode {episode}, frame {frame}" for episode, frame in shown]
    thumbnails = sheet.to_rgb(batch["frame"].decode(size=size))
    sheet.contact_sheet(list(thumbnails), labels, slice_len).save(output)
    print(f"Picture: {os.path.abspath(output)} (a slice on each row)")


def _frame_bytes(picture: Picture) -> int:
    return picture.channels * picture.height * picture.width * np.dtype(picture.dtype).itemsize


def _equals_playback(batch: Any, videos: list[Video]) -> bool:
    """Compare with FFmpeg's own demuxer and decoder, which use no index."""
    frames = batch["frame"].frame_index
    for episode in batch["episode"].unique().tolist():
        video, mine = videos[episode], batch["episode"] == episode
        index, last, left = video.index, int(frames[mine].max()), int(mine.sum())
        converter = Colours()
        with open_container(video.source) as file, progress("Checking", last, "frame") as advance:
            played = file.decode(file.streams[index.stream])  # type: ignore[call-overload]
            for number, frame in zip(range(last + 1), played, strict=False):
                advance(1)
                for row in (mine & (frames == number)).nonzero().ravel().tolist():
                    planes = converter.planes(frame, index.picture, True)
                    expected = geometry.fitted(planes, index.picture, batch["pixels"].shape[-2:])
                    left -= np.array_equal(expected, batch["pixels"][row].numpy())
        if left:
            return False
    return True
