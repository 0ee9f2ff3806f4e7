"""Lets commands resume: files appear whole or not at all, and `optimize` lists those it wrote.

Each line of the list is a JSON object, written just before its file takes its final name. Losing
the list loses no data: files that it does not vouch for are refused, never overwritten.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lazyclip._io.locate import open_source
from lazyclip._io.source import fingerprint
from lazyclip.errors import UsageError

_NAME = ".lazyclip-optimize.jsonl"
_VERSION = 1


def identity(path: str | Path) -> str:
    source = open_source(str(path))
    return fingerprint(source, source.stamp().size).hex()


@contextmanager
def drafting(target: Path, name: str = "") -> Iterator[Path]:
    """Yields a path to write, which becomes `target` only once it is whole and on the disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # The same on each run, so that what a kill left behind is cleaned up.
    tag = hashlib.blake2b(os.fsencode(name or target.name), digest_size=8).hexdigest()
    draft = target.with_name(f".lazyclip-{tag}.partial")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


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
                raise UsageError(
                    f"{target} exists, and was not made from this source with these settings. "
                    "Choose another destination, or remove the file."
                )
            return entry.get("result"), False
        with drafting(target, name) as draft:
            result = write(draft)
            entry = {"version": _VERSION, "file": name, "recipe": recipe, "result": result}
            with self._lock, self._path.open("a") as journal:
                journal.write("\n" + json.dumps(entry | {"output": identity(draft)}))
        return result, True
