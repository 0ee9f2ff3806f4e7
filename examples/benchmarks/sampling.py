"""Time to decode a batch: lazyclip beside TorchRL and hand-tuned torchcodec.

    python examples/benchmarks/sampling.py [WORKLOAD ...] [--device cuda]

Readers take turns on the same batches, each decoding the frame and the next frame. Their pixels
are compared, and the median time is reported. Needs torchcodec, and so FFmpeg's libraries.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
from lazyclip._codec import decoders
from lazyclip._decode.fetch import Fetch
from lazyclip._decode.plan import packets_to_feed, plan
from lazyclip._runtime.threads import default_threads
from lazyclip._sources import catalog

KEYS = ["frame", ("next", "frame")]

# Given a batch's files and frames, does the untimed set-up and returns the call to time.
Reader = Callable[[torch.Tensor, torch.Tensor], Callable[[], object]]


def with_transform(ref_class: type, transform: Callable, paths: list[str]) -> Reader:
    def prepare(files, frames):
        now, then = (ref_class(tuple(paths), frames + shift, files) for shift in (0, 1))
        batch = TensorDict({"frame": now, "next": {"frame": then}}, batch_size=len(frames))
        return lambda: tuple(map(transform(batch).get, KEYS))

    return prepare


def torchrl_reader(paths: list[str], device: str, cache_size: int) -> Reader:
    transform = torchrl.envs.transforms.DecodeVideoTransform(in_keys=KEYS, device=device)
    inner = with_transform(torchrl.data.VideoClipRef, transform, paths)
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
    """Only the codec's work on the needed packets, on one thread: no reads, colours or copies."""
    videos = [catalog.describe(path)[1] for path in paths]

    def prepare(files, frames):
        runs = []
        for file in files.unique().tolist():
            video, mine = videos[file], frames[files == file].numpy()
            for read in plan(video.index, np.union1d(mine, mine + 1)):
                fetch = Fetch(video, read)
                for run in read.runs:
                    data = fetch.packets(packets_to_feed(video.index.flags, run))
                    runs.append([(packet, -1, 0, None) for packet in data])

        def decode():
            with decoders.borrow(videos[0].index, "auto") as decoder:
                for packets in runs:
                    for _ in decoder.decode(packets):
                        pass

        return decode

    return prepare


def measure(workload: Workload, folder: Path, batches: int, device: str) -> dict[str, float]:
    """Median milliseconds per batch, by reader."""
    paths = workload.paths(folder)
    lazyclip.VideoClipRef.from_files(paths)  # Indexes each file, once.

    def ours(**options):
        transform = lazyclip.DecodeVideoTransform(in_keys=KEYS, device=device, **options)
        return with_transform(lazyclip.VideoClipRef, transform, paths)

    readers = {
        "TorchRL": torchrl_reader(paths, device, 8),
        "TorchRL, all open": torchrl_reader(paths, device, len(paths)),
        "hand-tuned": hand_tuned(paths, device),
        "lazyclip": ours(),
        "lazyclip on torchcodec": ours(backend="torchcodec"),
        "codec floor": codec_floor(paths),
    }
    times: dict[str, list[float]] = {name: [] for name in readers}
    for seed in range(batches + 1):
        batch, expected = workload.batch(seed), None
        # On the CPU this backend has PyAV check each packet once. Time it past that.
        readers["lazyclip on torchcodec"](*batch)()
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
    args = parser.parse_args()

    print(machine(), "\nMilliseconds per batch\n")
    results = {}
    for name in args.workloads or WORKLOADS:
        ms = measure(WORKLOADS[name], args.folder, args.batches, args.device)
        if not results:
            columns = ["Workload", *ms, "Over TorchRL", "Over hand-tuned", "Share of floor"]
            print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        results[name], ours = ms, ms["lazyclip"]
        ratios = [f"{ms['TorchRL'] / ours:.1f}x", f"{ms['hand-tuned'] / ours:.2f}x"]
        cells = [
            name,
            *(f"{v:,.0f}" for v in ms.values()),
            *ratios,
            f"{ms['codec floor'] / ours:.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if args.json:
        args.json.write_text(json.dumps({"machine": machine(), "ms": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
