"""Everything that needs a cluster, in one session. test_ray.py runs it and judges the results."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
from tensordict import TensorDict

import lazyclip
from lazyclip._sources import catalog
from lazyclip.distributed import RayDecoderPool, index_on_ray
from tests.distributed.namespace import EXAMPLES
from tests.numbered import numbers

example = runpy.run_path(str(EXAMPLES / "ray_pipeline.py"))  # First, for its settings of Ray.
scratch, videos, results = Path(sys.argv[1]), sys.argv[2:], {}


def raised(call):
    try:
        call()
    except lazyclip.LazyClipError as error:
        return str(error)


def index():
    results["lengths"] = index_on_ray(videos)
    results["cached"] = [catalog.identify(v, None, may_scan=False)[1] is not None for v in videos]
    results["index_error"] = raised(lambda: index_on_ray([scratch / "absent.mp4"]))


def decode():
    moved = scratch / "moved"
    moved.symlink_to(Path(videos[0]).parent)
    frames = lazyclip.VideoClipRef.from_files([moved / Path(video).name for video in videos])
    moved.unlink()
    lazyclip.relocate(moved, Path(videos[0]).parent)
    steps = TensorDict(frame=frames, batch_size=[120])
    transform = lazyclip.DecodeVideoTransform(in_keys=["frame"])
    drawn = []

    def batches():
        for start in range(0, 120, 10):
            drawn.append(start)
            yield steps[start : start + 10]
        yield TensorDict(frame=lazyclip.VideoClipRef(scratch / "absent.mp4", [0]), batch_size=[1])

    def with_pid(batch):
        return transform(batch).set("pid", torch.full(batch.shape, os.getpid()))

    def consume():
        for count, batch in enumerate(pool.map(batches()), 1):
            results["numbers"] += numbers(batch["frame"].add_(0))
            results["ahead"].append(len(drawn) - count)
            results["pids"].append(int(batch["pid"][0]))
            if count == 2:
                os.kill(results["pids"][-1], signal.SIGKILL)

    results.update(numbers=[], ahead=[], pids=[])
    with RayDecoderPool(with_pid, num_actors=1, prefetch=3) as pool:
        results["decode_error"] = raised(consume)
    results["closed_error"] = raised(lambda: next(pool.map([])))


with example["local_cluster"]():
    ray = example["ray"]
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    index()
    example["run"](scratch / "recorded")
    decode()
(scratch / "results.json").write_text(json.dumps(results))
