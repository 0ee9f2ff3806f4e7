"""The folder being written. All work is in a hidden subfolder until the dataset is whole."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import av

from lazyclip._io import paths
from lazyclip._runtime import files
from lazyclip._writing.sheet import is_from_dry_run
from lazyclip.errors import LazyClipError, UsageError, VideoAccessError

WORK = ".lazyclip-unfinished"


def local_folder(root: paths.PathLike) -> Path:
    """The path of a folder that is absent or empty, or that an earlier run left unfinished."""
    name = paths.absolute(root)
    if paths.is_url(name):
        raise UsageError(f"{name} is a URL. Write to a local folder, then upload it.")
    folder = Path(name)
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Choose a new or empty folder.")
    if not (folder / WORK).is_dir() or (folder / "meta").exists():
        _refuse_contents(folder)
    return folder


def _refuse_contents(folder: Path) -> None:
    present = folder.iterdir() if folder.exists() else ()
    names = {path.name for path in present if not is_from_dry_run(path)}
    names -= {WORK, "lost+found", ".DS_Store"}
    if names:
        held = "a finished dataset" if (folder / "meta/info.json").exists() else repr(min(names))
        raise UsageError(
            f"{folder} already holds {held}, and nothing is overwritten. Choose a new or empty "
            "folder."
        )


class Destination:
    def __init__(self, folder: Path, recipe: str) -> None:
        self.folder, self.parts = folder, folder / WORK / "parts"
        # A run with other settings or sources shares only the parts, whose names say what they are.
        self.run = folder / WORK / recipe
        self.staged = self.run / "dataset"
        # Written once all is staged. After it, `folder` may hold some of the dataset.
        self.report = self.run / "report.json"

    @contextlib.contextmanager
    def claimed(self, parts: Collection[str], *, resumable: bool) -> Iterator[None]:
        """Keeps other processes out, frees work that is not in `parts`, and explains failures."""
        work = self.folder / WORK
        try:
            self.parts.mkdir(parents=True, exist_ok=True)
            with files.locked(work / "lock", wait=False) as lock:
                if lock is files.Lock.BUSY:
                    raise UsageError(
                        f"Another process is writing {self.folder}. Wait for it, or end it."
                    )
                try:
                    if not self.report.exists():
                        _refuse_contents(self.folder)
                    self._free_abandoned(set(parts))
                    yield
                except BaseException:
                    has_work = any(work.glob("*/*"))
                    if not (resumable and has_work):
                        shutil.rmtree(work, ignore_errors=True)
                    raise
            shutil.rmtree(work, ignore_errors=True)
        except LazyClipError:
            raise
        except (OSError, av.FFmpegError) as error:
            again = "repeat the command, which goes on where it stopped" if resumable else "retry"
            raise VideoAccessError(
                f"{self.folder} could not be written: {error.strerror or error}. Make room or "
                f"correct that, and {again}."
            ) from error

    def _free_abandoned(self, wanted: set[str]) -> None:
        """What a run with other settings or sources left would only take this one's room."""
        for path in self.parts.parent.iterdir():
            if path.is_dir() and path not in (self.parts, self.run):
                shutil.rmtree(path)
        for path in self.parts.iterdir():
            if path.name not in wanted:
                path.unlink()

    def publish(self) -> None:
        """Move the dataset into place, `meta` last, since that is what makes it one."""
        for path in sorted(self.staged.iterdir(), key=lambda path: path.name == "meta"):
            target = self.folder / path.name
            if os.path.lexists(target) and not is_from_dry_run(target):
                raise UsageError(f"{target} is in the way. Move it, and retry.")
            os.replace(path, target)
