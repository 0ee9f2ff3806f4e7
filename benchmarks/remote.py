"""Time to decode a batch from URLs: lazyclip beside TorchRL, and beside itself on local files.

    python benchmarks/remote.py [WORKLOAD ...] [--latency-ms 30]

A server on loopback, in a process of its own, delays each request and counts requests and bytes.
Readers take turns on the same batches, each decoding the frame and the next frame, and their
pixels are compared. Needs the `remote` extra, and FFmpeg's libraries for TorchRL.
"""

from __future__ import annotations

import argparse
import asyncio
import math
import multiprocessing
import os
import re
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from footage import DEFAULT_FOLDER
from sampling import KEYS, in_buffer, torchrl_reader
from workloads import WORKLOADS, Workload, machine

import lazyclip

PIECE_BYTES = 256 << 10


class Cost(NamedTuple):
    ms: float
    core_ms: float  # Of the reader's process, on all of its threads.
    requests: float
    kilobytes: float


def serve(listener: socket.socket, folder: Path, latency: float, counts) -> None:
    """Just enough HTTP for ranged reads, so that the server takes little from the readers."""

    async def answer(head: str, writer: asyncio.StreamWriter) -> None:
        counts[0] += 1
        await asyncio.sleep(latency)
        with open(folder / Path(head.split()[1]).name, "rb", 0) as file:
            size = file.seek(0, os.SEEK_END)
            asked = re.search(r"(?im)^range: bytes=(\d+)-(\d*)", head)
            start, last = int(asked[1]), min(int(asked[2] or size), size - 1)
            writer.write(
                f'HTTP/1.1 206 Partial Content\r\nETag: "{size}"\r\nAccept-Ranges: bytes\r\n'
                f"Content-Range: bytes {start}-{last}/{size}\r\n"
                f"Content-Length: {last + 1 - start}\r\n\r\n".encode()
            )
            file.seek(start)
            while piece := file.read(min(PIECE_BYTES, last + 1 - file.tell())):
                writer.write(piece)
                counts[1] += len(piece)
                await writer.drain()

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                await answer((await reader.readuntil(b"\r\n\r\n")).decode(), writer)
        writer.close()

    async def run() -> None:
        await (await asyncio.start_server(connection, sock=listener, backlog=512)).serve_forever()

    asyncio.run(run())


@contextmanager
def server(folder: Path, latency: float) -> Iterator[tuple[str, list[int]]]:
    """Yields the folder's URL, and the running counts of requests and bytes."""
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("q", 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=serve, args=(listener, folder, latency, counts))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", counts
        finally:
            process.kill()
            process.join()


def cost_of(call, counts) -> tuple[Cost, object]:
    time.sleep(0.05)  # Lets torch's OpenMP threads stop spinning after a comparison.
    (requests, nbytes), core, start = counts[:], time.process_time(), time.perf_counter()
    result = call()
    seconds, core = time.perf_counter() - start, time.process_time() - core
    cost = Cost(1000 * seconds, 1000 * core, counts[0] - requests, (counts[1] - nbytes) / 1000)
    return cost, result


def measure(workload: Workload, args: argparse.Namespace) -> dict[str, Cost]:
    """By reader: median times, and mean requests and bytes, per batch."""
    paths = workload.paths(args.folder)
    with server(Path(paths[0]).parent, args.latency_ms / 1000) as (root, counts):
        urls = [f"{root}/{Path(path).name}" for path in paths]
        opening, _ = cost_of(lambda: lazyclip.VideoClipRef.from_files(urls), counts)
        kilobytes = sum(map(os.path.getsize, paths)) / 1000
        print(
            f"\n{workload.name}: indexing {len(urls)} files of {kilobytes / len(urls) / 1000:.1f} "
            f"MB took {opening.ms / 1000:.1f} s, {opening.requests / len(urls):.1f} requests each "
            f"and {opening.kilobytes / kilobytes:.2%} of their bytes."
        )
        lazyclip.VideoClipRef.from_files(paths)

        def ours(sources):
            transform = lazyclip.DecodeVideoTransform(in_keys=KEYS)
            return in_buffer(lazyclip.VideoClipRef, transform, sources, workload.frames)

        readers = {"lazyclip, local files": ours(paths), "lazyclip": ours(urls)}
        if not args.no_torchrl:
            readers["TorchRL"] = torchrl_reader(urls, workload.frames, "cpu", 8)
            readers["TorchRL, all open"] = torchrl_reader(urls, workload.frames, "cpu", len(urls))
        costs: dict[str, list[Cost]] = {name: [] for name in readers}
        for seed in range(args.batches + 1):
            batch, expected = workload.batch(seed), None
            for name, prepare in readers.items():
                cost, pixels = cost_of(prepare(*batch), counts)
                costs[name].append(cost)
                expected = expected or pixels
                assert all(map(torch.equal, pixels, expected)), f"{name} gave other pixels"
                pixels = None
    summaries = [statistics.median] * 2 + [statistics.mean] * 2
    return {
        name: Cost(*(f(v) for f, v in zip(summaries, zip(*found[1:], strict=True), strict=True)))
        for name, found in costs.items()
    }


def report(costs: dict[str, Cost], workload: Workload, steps_per_second: int) -> None:
    local, ours = costs["lazyclip, local files"], costs["lazyclip"]
    print("\n| Reader | ms | Core ms | Requests | kB |\n|---|---|---|---|---|")
    for name, cost in costs.items():
        print(f"| {name} | {' | '.join(f'{value:,.0f}' for value in cost)} |")
    print(f"\nlazyclip takes {ours.ms / local.ms:.2f}x its local time.")
    for name, cost in costs.items():
        if name.startswith("TorchRL"):
            print(f"It is {cost.ms / ours.ms:.1f}x as fast as {name}.")
    for gpus in (8, 64):
        batches = gpus * steps_per_second / (workload.slices * workload.slice_len)
        print(
            f"{gpus} GPUs, each taking {steps_per_second:,} steps a second: "
            f"{math.ceil(batches * ours.core_ms / 1000)} cores, "
            f"{batches * ours.kilobytes / 1000:,.0f} MB/s, {batches * ours.requests:,.0f} "
            "requests a second.",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["episodes"], help=", ".join(WORKLOADS))
    parser.add_argument("--batches", type=int, default=15)
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--steps-per-second", type=int, default=1000, help="that one GPU takes")
    parser.add_argument("--no-torchrl", action="store_true", help="it is slow on large files")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for the videos")
    args = parser.parse_args()

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    print(f"{machine()}; {args.latency_ms:g} ms added to each request")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LAZYCLIP_CACHE"] = cache
        for name in args.workloads:
            report(measure(WORKLOADS[name], args), WORKLOADS[name], args.steps_per_second)


if __name__ == "__main__":
    main()
