"""A batch from 100 one-hour files, and from 1,000: its time, and the process's private memory.

Frames are tiny, so that the indexes weigh as much as they can. Needs Linux, and 4 GB of disk.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from footage import DEFAULT_FOLDER, FPS, H264, make_files
from workloads import machine

from lazyclip._index import cache
from lazyclip._reference import rows
from lazyclip._sources import catalog
from lazyclip._sources.address import Address
from lazyclip.ref import from_fields

FRAMES, BATCH, COUNTS = 3600 * FPS, 256, (100, 1000)


def copies(path: Path, count: int) -> list[Address]:
    """Addresses of one video, each with an index file of its own. That saves `count` scans."""
    address, video = catalog.describe(path)
    addresses = [address._replace(fingerprint=(n + 1).to_bytes(8)) for n in range(count)]
    for copy in addresses:
        cache.store(video.index, (copy.fingerprint, copy.digest, copy.stream), None)
    return addresses


def milliseconds(addresses: list[Address], seed: int) -> float:
    """To decode a random frame from each of `addresses`."""
    frames = np.random.default_rng(seed).integers(FRAMES, size=len(addresses))
    ref = from_fields(rows.build(addresses, np.arange(len(addresses)), frames, 0, FRAMES))
    start = time.perf_counter()
    ref.decode()
    return 1000 * (time.perf_counter() - start)


def private_megabytes() -> float:
    """Anonymous pages and page tables. Mapped indexes are shared, and in neither."""
    status = Path("/proc/self/status").read_text()
    return sum(int(status.partition(name)[2].split()[0]) for name in ("RssAnon:", "VmPTE:")) / 1e3


def main() -> None:
    print(machine())
    folder = DEFAULT_FOLDER / "hour"
    (path,) = make_files(folder, 1, FRAMES, (16, 16), H264, clip_frames=150, clips=1)
    rng, spawn = np.random.default_rng(0), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        os.environ["LAZYCLIP_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
        addresses = copies(path, max(COUNTS))
        for address in addresses:  # Check each index file once, as the scan that wrote it would.
            catalog.open_file(address)
        workers = {n: stack.enter_context(ProcessPoolExecutor(1, spawn)) for n in COUNTS}
        idle = {n: workers[n].submit(private_megabytes).result() for n in COUNTS}
        for n, worker in workers.items():
            for at in range(0, n, 100):
                worker.submit(milliseconds, addresses[at : at + 100], at).result()
        times: dict[int, list[float]] = {n: [] for n in COUNTS}
        for seed in range(40):  # The processes take turns.
            for n, worker in workers.items():
                batch = [addresses[at] for at in rng.integers(n, size=BATCH)]
                times[n].append(worker.submit(milliseconds, batch, seed).result())
        for n, worker in workers.items():
            memory = worker.submit(private_megabytes).result()
            print(
                f"{n:,} files: {statistics.median(times[n]):.1f} ms per batch of {BATCH}, "
                f"{memory:.0f} MB private, of which {memory - idle[n]:.0f} MB since the imports"
            )


if __name__ == "__main__":
    main()
