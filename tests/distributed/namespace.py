"""Runs Python in a network namespace that has only loopback, so nothing else can be reached."""

import functools
import os
import subprocess
import sys

import pytest

from tests.numbered import TESTS

EXAMPLES = TESTS.parent / "examples"

# Brings loopback up (SIOCSIFFLAGS), which needs no `ip` command, and then runs the arguments.
# Names come from /etc/hosts alone, because torch asks DNS for the names of its peers.
_ENTER = """
import fcntl, os, socket, struct, subprocess, sys, tempfile
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
with tempfile.NamedTemporaryFile("w") as names:
    print("hosts: files", file=names, flush=True)
    subprocess.run(["mount", "--bind", names.name, "/etc/nsswitch.conf"], check=True)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
# Its own process namespace too, so that no daemon outlives the test.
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
    path = os.pathsep.join(map(str, [TESTS.parent, os.environ.get("PYTHONPATH", "")]))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith("RAY_")
    }
    done = subprocess.run(
        [*_prefix(), *map(str, arguments)],
        env=inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout
