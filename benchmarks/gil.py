"""The share of a batch's work that holds the GIL, which bounds the speed-up from threads.

One thread decodes while py-spy (`pip install py-spy`) samples it. Needs leave to trace a child.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from footage import DEFAULT_FOLDER
from tensordict import TensorDict
from workloads import WORKLOADS, machine

from lazyclip import DecodeVideoTransform, VideoClipRef

RATE, SECONDS = 500, 6


def decode_for_ever(name: str) -> None:
    workload = WORKLOADS[name]
    ref = VideoClipRef.from_files(workload.paths(DEFAULT_FOLDER)).view(workload.files, -1)
    transform = DecodeVideoTransform(in_keys=["now", "then"], out_keys=["a", "b"], num_threads=1)
    picks = [workload.batch(seed) for seed in range(8)]
    batches = [TensorDict(now=ref[files, at], then=ref[files, at + 1]) for files, at in picks]
    transform(batches[0].copy())
    print("ready", flush=True)
    while True:
        for batch in batches:
            transform(batch.copy())


def samples(pid: int, *flags: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks")
        options = f"record --nonblocking -f raw -r {RATE} -d {SECONDS} -p {pid} -o".split()
        subprocess.run(["py-spy", *options, stacks, *flags], check=True, capture_output=True)
        # py-spy takes idle pool threads for busy ones now and then.
        lines = [line for line in stacks.read_text().splitlines() if "decode_for_ever" in line]
        return sum(int(line.split()[-1]) for line in lines)


def main() -> None:
    print(machine(), "\n\n| Workload | Holds the GIL | Most useful threads |\n|---|---|---|")
    for name in WORKLOADS:
        with subprocess.Popen([sys.executable, __file__, name], stdout=subprocess.PIPE) as child:
            try:
                child.stdout.readline()
                share = samples(child.pid, "--gil") / samples(child.pid)
            finally:
                child.kill()
        print(f"| {name} | {share:.1%} | {1 / share:.0f} |", flush=True)


if __name__ == "__main__":
    decode_for_ever(sys.argv[1]) if len(sys.argv) > 1 else main()
