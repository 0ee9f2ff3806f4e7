"""The folder being written. All work is in a hidden subfolder until the dataset is whole."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import av

from lazyclip._io import paths
from lazyclip._runtime import files
from lazyclip.errors import LazyClipError, UsageError, VideoAccessError

WORK = ".lazyclip-unfinished"


def local_folder(root: paths.PathLike) -> Path:
    """The path of a folder that is absent or empty, or that an earlier run left unfinished."""
    if paths.is_url(name := paths.absolute(root)):
        raise UsageError(f"{name} is a URL. Write to a local folder, then upload it.")
    folder = Path(name)
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Choose a new or empty folder.")
    if not (folder / WORK).is_dir() or (folder / "meta").exists():
        _refuse_contents(folder)
    return folder


def _refuse_contents(folder: Path) -> None:
    names = set(os.listdir(folder)) - {WORK, "lost+found", ".DS_Store"} if folder.exists() else ()
    if names:
        held = "a finished dataset" if (folder / "meta/info.json").exists() else repr(min(names))
        raise UsageError(
            f"{folder} already holds {held}, and nothing is overwritten. Choose a new or empty "
            "folder."
        )


@contextlib.contextmanager
def writing_alone(folder: Path, lock: Path) -> Iterator[None]:
    with files.locked(lock, wait=False) as result:
        if result is files.Lock.BUSY:
            raise UsageError(f"Another process is writing {folder}. Wait for it, or end it.")
        yield


class Destination:
    def __init__(self, folder: Path, recipe: str) -> None:
        self.folder, self.parts = folder, folder / WORK / "parts"
        # A run with other settings or sources shares only the parts, whose names say what they are.
        self.run = folder / WORK / recipe
        self.staged = self.run / "dataset"
        # Written once all is staged. After it, `folder` may hold some of the dataset.
        self.report = self.run / "report.json"

    @contextlib.contextmanager
    def claimed(self, *, resumable: bool) -> Iterator[None]:
        """Keeps other processes out, and explains a failure to write."""
        if not self.report.exists():
            _refuse_contents(self.folder)
        try:
            self.parts.mkdir(parents=True, exist_ok=True)
            with writing_alone(self.folder, self.folder / WORK / "lock"):
                try:
                    yield
                except BaseException:
                    if not (resumable and (self.run.exists() or any(self.parts.iterdir()))):
                        shutil.rmtree(self.folder / WORK, ignore_errors=True)
                    raise
            shutil.rmtree(self.folder / WORK, ignore_errors=True)
        except LazyClipError:
            raise
        except (OSError, av.FFmpegError) as error:
            again = "repeat the command, which goes on where it stopped" if resumable else "retry"
            raise VideoAccessError(
                f"{self.folder} could not be written: {error.strerror or error}. Make room or "
                f"correct that, and {again}."
            ) from error

    def publish(self) -> None:
        """Move the dataset into place, `meta` last, since that is what makes it one."""
        for path in sorted(self.staged.iterdir(), key=lambda path: path.name == "meta"):
            if os.path.lexists(self.folder / path.name):
                raise UsageError(f"{self.folder / path.name} is in the way. Move it, and retry.")
            os.rename(path, self.folder / path.name)
