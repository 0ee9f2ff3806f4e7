"""The temporary folder of a buffer whose recorder was given none.

Each process that uses it holds a shared lock on the folder itself, and the last one deletes it.
That lock also keeps systemd's cleaner out. Other cleaners go by age, so the files are touched.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
import threading
import time
import weakref
from pathlib import Path

from lazyclip._pruning import holds
from lazyclip._runtime import files

_PREFIX = "lazyclip-buffer-"
_HOST = "host"  # A file that says whose locks count, and when the folder was last touched.
_TOUCH_SECONDS = 600
# A folder from before a restart can't be told by its lock, so it goes by its age.
_SILENT_SECONDS = 24 * 3600


def is_private(folder: str) -> bool:
    return os.path.basename(folder).startswith(_PREFIX)


class PrivateFolder:
    """This process's share in a new folder, or in the one at `path`."""

    def __init__(self, path: str | None = None) -> None:
        if path is None:
            _clear_abandoned()
        self.path = path or os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
        self._descriptor: int | None = os.open(self.path, os.O_RDONLY)
        can_lock = files.lock(self._descriptor, shared=True) is files.Lock.TAKEN
        # Without locks, only the process that made it can know that it is done with.
        self._sole_owner = os.getpid() if path is None and not can_lock else None
        if path is None:
            Path(self.path, _HOST).write_text(holds.this_host())
        self._released = threading.Event()
        arguments = weakref.ref(self), self._released
        threading.Thread(target=_touch_until, args=arguments, daemon=True).start()

    def touch(self) -> None:
        """Make all files look new, if it is time to."""
        with contextlib.suppress(OSError):
            if _age(self.path) < _TOUCH_SECONDS:
                return
        for root, _, names in os.walk(self.path):
            for name in ("", *names):
                with contextlib.suppress(OSError):
                    os.utime(os.path.join(root, name))

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            self._released.set()
            os.close(descriptor)
            if self._sole_owner == os.getpid():
                shutil.rmtree(self.path, ignore_errors=True)
            else:
                _delete_if_unused(self.path)


def _touch_until(folder: weakref.ref[PrivateFolder], released: threading.Event) -> None:
    while not released.wait(_TOUCH_SECONDS):
        alive = folder()
        if alive is None:
            return
        alive.touch()
        del alive


def _age(folder: str) -> float:
    return time.time() - os.path.getmtime(os.path.join(folder, _HOST))


def _delete_if_unused(folder: str) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            if files.lock(descriptor, wait=False) is files.Lock.TAKEN:
                shutil.rmtree(folder, ignore_errors=True)
        finally:
            os.close(descriptor)


def _clear_abandoned() -> None:
    """Delete the folders that this user's killed jobs left on this host."""
    here = holds.this_host()
    for folder in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), _PREFIX + "*")):
        with contextlib.suppress(OSError, ValueError):
            if os.lstat(folder).st_uid != os.getuid():
                continue
            host = Path(folder, _HOST).read_text()
            same_name = host.partition(" ")[0] == here.partition(" ")[0]
            if host == here or (same_name and _age(folder) > _SILENT_SECONDS):
                _delete_if_unused(folder)
