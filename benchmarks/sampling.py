"""Time to decode a batch: lazyclip beside TorchRL and hand-tuned torchcodec.

    python benchmarks/sampling.py [WORKLOAD ...] [--device cuda]

Readers take turns on the same batches, each decoding the frame and the next frame. Their pixels
are compared, and the median time is reported. lazyclip and TorchRL are timed over a real buffer's
`sample()`. Needs torchcodec, and so FFmpeg's libraries.
"""

from __future__ import annotations

import argparse
import json
import logging
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import torch
import torchrl.data
import torchrl.data.video
import torchrl.envs
from footage import DEFAULT_FOLDER
from tensordict import TensorDict
from torchcodec.decoders import VideoDecoder
from workloads import WORKLOADS, Workload, machine

import lazyclip
from lazyclip._codec.pyav import open_context
from lazyclip._decode import driver
from lazyclip._decode.plan import plan
from lazyclip._decode.reader import Request, gather
from lazyclip._runtime.threads import default_threads
from lazyclip._sources import catalog

KEYS = ["frame", ("next", "frame")]

# Given a batch's files and frames, does the untimed set-up and returns the call to time.
Reader = Callable[[torch.Tensor, torch.Tensor], Callable[[], object]]


class GivenRows(torchrl.data.RandomSampler):
    rows: torch.Tensor

    def sample(self, storage, batch_size):
        return self.rows, {}


def in_buffer(ref_class: type, transform: Callable, paths: list[str], length: int) -> Reader:
    """A buffer with a row for each frame but the last of each file."""
    files = torch.arange(len(paths)).repeat_interleave(length - 1)
    frames = torch.arange(length - 1).repeat(len(paths))
    now, then = (ref_class(tuple(paths), frames + shift, files) for shift in (0, 1))
    sampler, storage = GivenRows(), torchrl.data.LazyTensorStorage(len(files))
    buffer = torchrl.data.ReplayBuffer(storage=storage, sampler=sampler, transform=transform)
    buffer.extend(TensorDict({"frame": now, "next": {"frame": then}}, batch_size=len(files)))

    def prepare(files, frames):
        sampler.rows = files * (length - 1) + frames
        return lambda: tuple(map(buffer.sample(len(files)).get, KEYS))

    return prepare


def torchrl_reader(paths: list[str], length: int, device: str, cache_size: int) -> Reader:
    transform = torchrl.envs.transforms.DecodeVideoTransform(in_keys=KEYS, device=device)
    inner = in_buffer(torchrl.data.VideoClipRef, transform, paths, length)
    # TorchRL has one decoder cache per process. Each of its readers gets its own here.
    cache = type(torchrl.data.video._DECODER_CACHE)()

    def prepare(files, frames):
        torchrl.data.video._DECODER_CACHE = cache
        torchrl.data.set_video_decoder_cache_size(cache_size)
        return inner(files, frames)

    if cache_size >= len(paths):
        prepare(torch.arange(len(paths)), torch.zeros(len(paths), dtype=torch.long))()
    return prepare


def hand_tuned(paths: list[str], device: str) -> Reader:
    """Every decoder kept open, one request per file for both keys, and a thread per core."""
    opened = [VideoDecoder(path, num_ffmpeg_threads=1, device=device) for path in paths]
    pool = ThreadPoolExecutor(default_threads())
    height, width = opened[0].get_frame_at(0).data.shape[1:]
    for decoder in opened:
        decoder.get_frame_at(0)

    def read(files, frames):
        files, frames = np.tile(files.numpy(), 2), np.concatenate([frames, frames + 1])
        # torchcodec's own channels-last layout, so that filling it is a plain copy.
        out = torch.empty((len(frames), height, width, 3), dtype=torch.uint8, device=device)
        target = out.numpy() if device == "cpu" else out

        def one_file(file):
            rows = np.flatnonzero(files == file)
            distinct, places = np.unique(frames[rows], return_inverse=True)
            data = opened[file].get_frames_at(distinct.tolist()).data.permute(0, 2, 3, 1)
            data = data.numpy() if device == "cpu" else data
            for row, place in zip(rows.tolist(), places.tolist(), strict=True):
                target[row] = data[place]

        list(pool.map(one_file, np.unique(files)))
        return out.permute(0, 3, 1, 2).chunk(2)

    return lambda files, frames: lambda: read(files, frames)


def codec_floor(paths: list[str]) -> Reader:
    """Only PyAV's decoding of the needed packets, on one thread: no reads, colours or copies."""
    videos = [catalog.describe(path)[1] for path in paths]
    context = open_context(videos[0].index.codec)
    context.open()

    def prepare(files, frames):
        request = Request(videos, np.tile(files, 2), np.concatenate([frames, frames + 1]))
        used, wanted = gather([request])
        planned, runs = plan([video.index for video in used], wanted, [0] * len(used)), []
        for first, stop, output, _ in planned.runs.tolist():
            source, rows = used[wanted.video[output]].source, planned.packets[first:stop]
            runs.append([av.Packet(source.read(*at)) for at in rows[["offset", "size"]].tolist()])

        def decode():
            for packets in runs:
                context.flush_buffers()
                for packet in (*packets, None):
                    context.decode(packet)

        return decode

    return prepare


def measure(
    workload: Workload, folder: Path, batches: int, device: str, quick: bool
) -> dict[str, float]:
    """Median milliseconds per batch, by reader."""
    paths, length = workload.paths(folder), workload.frames
    lazyclip.VideoClipRef.from_files(paths)  # Indexes each file, once.

    def ours(**options):
        transform = lazyclip.DecodeVideoTransform(in_keys=KEYS, device=device, **options)
        return in_buffer(lazyclip.VideoClipRef, transform, paths, length)

    readers = {
        "hand-tuned": hand_tuned(paths, device),
        "lazyclip": ours(),
        "lazyclip, one thread": ours(num_threads=1),
        "codec floor": codec_floor(paths),
    }
    if not quick:
        readers["TorchRL"] = torchrl_reader(paths, length, device, 8)
        readers["TorchRL, all open"] = torchrl_reader(paths, length, device, len(paths))
    times: dict[str, list[float]] = {name: [] for name in readers}
    for seed in range(batches + 1):
        batch, expected = workload.batch(seed), None
        for name, prepare in readers.items():
            call = prepare(*batch)
            time.sleep(0.05)  # Lets torch's OpenMP threads stop spinning after the comparison.
            start = time.perf_counter()
            pixels = call()
            if device != "cpu":
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
            expected = expected or pixels
            for got, wanted in zip(pixels or (), expected, strict=False):
                # A GPU and its CPU fallback round colours differently.
                close = device != "cpu" and (got.float() - wanted).abs().mean() < 2
                assert close or torch.equal(got, wanted), f"{name} gave other pixels"
            pixels = got = None
    loops = driver.runs_by_loop()
    assert set(loops) <= {driver.NATIVE, driver.NVDEC}, f"A slower loop ran: {loops}"
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    medians["codec floor"] /= default_threads()
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--batches", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for the videos (2 GB)")
    parser.add_argument("--json", type=Path, help="save the results here")
    parser.add_argument("--quick", action="store_true", help="leave out TorchRL, which is slow")
    args = parser.parse_args()

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print(machine(), "\nMilliseconds per batch\n")
    results = {}
    for name in args.workloads or WORKLOADS:
        results[name] = ms = measure(
            WORKLOADS[name], args.folder, args.batches, args.device, args.quick
        )
        ours = ms["lazyclip"]
        cells = {"Workload": name} | {reader: f"{value:,.1f}" for reader, value in ms.items()}
        for other in [reader for reader in ("TorchRL", "hand-tuned") if reader in ms]:
            cells[f"Over {other}"] = f"{ms[other] / ours:.2f}x"
        cells["Over one thread"] = f"{ms['lazyclip, one thread'] / ours:.2f}x"
        cells["Share of floor"] = f"{ms['codec floor'] / ours:.0%}"
        if len(results) == 1:
            print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
        print(f"| {' | '.join(cells.values())} |", flush=True)
    if args.json:
        args.json.write_text(json.dumps({"machine": machine(), "ms": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
