"""Lets `optimize` resume, by listing the files that it wrote.

Each line of the list is a JSON object, written just before its file takes its final name. Losing
the list loses no data: files that it does not vouch for are refused, never overwritten.
"""

from __future__ import annotations

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lazyclip._io.locate import open_source
from lazyclip._io.source import fingerprint
from lazyclip._runtime import files
from lazyclip.errors import LazyClipWarning, UsageError

_NAME = ".lazyclip-optimize.jsonl"
_VERSION = 1


def identity(path: str | Path) -> str:
    source = open_source(str(path))
    return fingerprint(source, source.stamp().size).hex()


@contextmanager
def opened(folder: Path) -> Iterator[Journal]:
    """Another job that writes the same folder goes first, and this one finds its work done."""
    folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder / _NAME, wait=False) as lock:
        if lock is files.Lock.BUSY:
            warnings.warn(f"Waiting for another job that writes {folder}.", LazyClipWarning, 2)
    with files.locked(folder / _NAME):
        yield Journal(folder)


def not_ours(target: Path) -> UsageError:
    return UsageError(
        f"{target} exists, and was not made from this source with these settings. Choose another "
        "destination, or remove the file."
    )


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._lock = threading.Lock()
        self._entries: dict[str, dict[str, Any]] = {}
        with suppress(FileNotFoundError):
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # Torn by a kill.
                    entry = json.loads(line)
                    if entry["version"] == _VERSION:
                        self._entries[entry["file"]] = entry

    def ensure(self, target: Path, recipe: str, write: Callable[[Path], Any]) -> tuple[Any, bool]:
        """Have `write` make `target`, unless an earlier run made it by the same `recipe`.

        Returns what `write` returned, then or now, and whether it ran now.
        """
        name = target.relative_to(self._path.parent).as_posix()
        if os.path.lexists(target):
            entry = self._entries.get(name, {})
            if (entry.get("recipe"), entry.get("output")) != (recipe, identity(target)):
                raise not_ours(target)
            return entry.get("result"), False
        with files.drafting(target) as draft:
            result = write(draft)
            entry = {"version": _VERSION, "file": name, "recipe": recipe, "result": result}
            with self._lock, self._path.open("a") as journal:
                journal.write("\n" + json.dumps(entry | {"output": identity(draft)}))
        return result, True
