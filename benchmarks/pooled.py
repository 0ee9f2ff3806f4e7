"""Times whole epochs of `PooledLoader` against uniform sampling from the same buffer.

    python benchmarks/pooled.py [episodes few robot long] [--pool-bytes 1e9] [--url]

Each step comes with its next frame. Uniform sampling is timed before and after each epoch, and an
epoch's time includes making the loader and filling the pool. Files are indexed beforehand.
Use `--cache-bytes` only with "few". The other cases repeat whole files, which a cache holds once.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import torch
from footage import AV1, DEFAULT_FOLDER, H264, Encoding
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer, TensorStorage
from workloads import WORKLOADS, Workload, machine

from lazyclip import DecodeVideoTransform, PooledLoader, VideoClipRef

BATCH = 60
LONG = Encoding(H264.codec, H264.pix_fmt, H264.options | {"g": "250", "preset": "veryfast"})
# Each with the size that it is decoded to. All hold well over a pool of 1 GB.
CASES = {
    "episodes": (WORKLOADS["episodes"], None),
    "few": (WORKLOADS["few"], None),
    "robot": (Workload("pooled-robot", 60, 100, (480, 640), AV1, 100, BATCH, 1), None),
    "long": (Workload("pooled-long", 108, 250, (480, 640), LONG, 250, BATCH, 1), (224, 224)),
}


def make_buffer(
    paths: list[str], size: tuple[int, int] | None, cache_bytes: int = 0
) -> TensorDictReplayBuffer:
    videos = [VideoClipRef.from_file(path) for path in paths]
    steps = torch.cat(
        [TensorDict(pixels=v[:-1], next={"pixels": v[1:]}, batch_size=[len(v) - 1]) for v in videos]
    )
    decode = DecodeVideoTransform(
        in_keys=["pixels", ("next", "pixels")], size=size, cache_bytes=cache_bytes
    )
    return TensorDictReplayBuffer(storage=TensorStorage(steps), batch_size=BATCH, transform=decode)


def uniform_rate(buffer: TensorDictReplayBuffer, seconds: float) -> float:
    buffer.sample()
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        steps += len(buffer.sample())
    return steps / elapsed


def by_url(name: str, folder: Path, pool_bytes: float) -> None:
    """From a server on loopback that delays each request by 30 ms. Indexing is not counted."""
    from remote import server

    workload, size = CASES[name]
    paths = list(map(Path, workload.paths(folder)))
    with server(paths[0].parent, 0.03) as (root, counts):
        buffer = make_buffer([f"{root}/{path.name}" for path in paths], size)
        loader = PooledLoader(buffer, pool_bytes=pool_bytes)
        (requests, nbytes), start = counts[:], time.perf_counter()
        rate = sum(map(len, loader)) / (time.perf_counter() - start)
        share = (counts[1] - nbytes) / sum(path.stat().st_size for path in paths)
        print(
            f"{name}: {rate:,.0f} steps/s, {counts[0] - requests:,} requests, "
            f"{share:.2f} times the files' bytes"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--pool-bytes", type=float, default=1e9)
    parser.add_argument("--cache-bytes", type=float, default=0, help="for the pooled epochs alone")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of uniform sampling, each time")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--prepare", action="store_true", help="only make and index the videos")
    parser.add_argument("--url", action="store_true", help="count the bytes of an epoch by HTTP")
    args = parser.parse_args()
    print(machine())
    for name in args.cases:
        if args.url:
            by_url(name, args.folder, args.pool_bytes)
            continue
        workload, size = CASES[name]
        buffer = make_buffer(workload.paths(args.folder), size)
        pooled = make_buffer(workload.paths(args.folder), size, int(args.cache_bytes))
        if args.prepare:
            continue
        nbytes = len(buffer) * buffer[0]["pixels"].nbytes
        print(f"{name}: {len(buffer):,} steps, {nbytes / 1e9:.1f} GB of frames")
        after = uniform_rate(buffer, args.seconds)
        for seed in range(args.epochs):
            start, first = time.perf_counter(), 0.0
            loader = PooledLoader(pooled, pool_bytes=args.pool_bytes, seed=seed)
            for _ in loader:
                first = first or time.perf_counter() - start
            rate = len(buffer) / (time.perf_counter() - start)
            before, after = after, uniform_rate(buffer, args.seconds)
            print(
                f"  Uniform {(before + after) / 2:,.0f} steps/s, pooled {rate:,.0f}: "
                f"{2 * rate / (before + after):.2f}x. First batch after {first:.1f} s."
            )
        print(f"  {loader.mixing()}")


if __name__ == "__main__":
    main()
