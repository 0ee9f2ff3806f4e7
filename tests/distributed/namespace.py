"""Runs Python in a network namespace that has only loopback, so nothing else can be reached."""

import functools
import os
import subprocess
import sys

import pytest
from numbered import TESTS

EXAMPLES = TESTS.parent / "examples"

# Brings loopback up (SIOCSIFFLAGS), which needs no `ip` command, and then runs the arguments.
_ENTER = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
# Its own process namespace too, so that no daemon outlives the test.
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_CONTAINED = ["--pid", "--mount-proc", "--kill-child"]


@functools.cache
def _prefix():
    for flags in (_CONTAINED, []):
        command = [*_UNSHARE, *flags, sys.executable, "-c", _ENTER]
        try:
            if subprocess.run([*command, "-c", ""], capture_output=True).returncode == 0:
                return command
        except FileNotFoundError:
            break
    return None


def run_isolated(*arguments, **env):
    """Returns what was printed. Skips the test where no namespace can be made."""
    if _prefix() is None:
        pytest.skip("unshare can't make a network namespace here")
    path = os.pathsep.join(map(str, [TESTS, TESTS.parent, os.environ.get("PYTHONPATH", "")]))
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    done = subprocess.run(
        [*_prefix(), *map(str, arguments)],
        env=inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout
