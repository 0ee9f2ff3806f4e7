"""Seeded damage to the counts and sizes in containers. It runs under a hard limit on memory."""

import json
import os
import random
import re
import resource
import struct
import sys
import time
import warnings
from pathlib import Path

import pytest

from lazyclip import LazyClipError
from lazyclip._index.header import index_from_tables
from lazyclip._index.scan import scan
from lazyclip._io.source import InMemory
from tests.numbered import run_python, write_video

LARGE = [0, 1, 0xFFFF, 10**7, 49_000_000, 2**31 - 1, 2**31, 2**32 - 1]
BOXES = rb"moov|mvhd|trak|tkhd|elst|mdhd|stsd|avc1|avcC|stts|ctts|stss|stsc|stsz|stco|mdat"


def mutations(data, rounds):
    rng = random.Random(0)
    fields = [box.start() + 4 * word for box in re.finditer(BOXES, data) for word in range(-1, 5)]
    for _ in range(rounds):
        changed, value = bytearray(data), rng.choice(LARGE)
        for _ in range(rng.randint(1, 3)):
            at = rng.choice(fields) if fields else rng.randrange(min(len(data) - 4, 1500))
            struct.pack_into(">I", changed, at, value)
        yield bytes(changed)
    if b"stsz" in data:  # Tables that agree on a huge count of one-byte samples.
        changed = bytearray(data.replace(b"ctts", b"free"))
        struct.pack_into(">II", changed, data.rindex(b"stsz") + 8, 1, 49_000_000)
        struct.pack_into(">II", changed, data.rindex(b"stts") + 8, 1, 49_000_000)
        yield bytes(changed)


def try_each(paths, rounds):
    """In a child process. Prints the slowest file's seconds, the growth in MB, and the refusals."""
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + (4 << 30),) * 2)
    warnings.simplefilter("ignore")
    before, slowest, refused = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0, 0
    for path in paths:
        for data in mutations(Path(path).read_bytes(), rounds):
            start = time.process_time()
            for index in index_from_tables, scan:
                try:
                    index(InMemory(data, os.path.basename(path)), None)
                except LazyClipError:
                    refused += 1
            slowest = max(slowest, time.process_time() - start)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10
    print(json.dumps([slowest, grown, refused]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.slow
def test_any_size_is_read_or_refused_within_5_s_and_500_mb(tmp_path):
    kinds = "mp4", "mkv", "avi", "ts", "flv"
    paths = [write_video(tmp_path / f"v.{kind}", range(14)) for kind in kinds]
    rounds = int(os.environ.get("LAZYCLIP_TEST_MUTATIONS", 100))
    script = f"import sys, {__name__} as test; test.try_each(sys.argv[1:], {rounds})"
    seconds, megabytes, refused = json.loads(run_python(script, *paths, timeout=200))

    assert seconds < 5 and megabytes < 500 and refused > 10
