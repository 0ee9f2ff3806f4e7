"""Where a dataset is, given its path, its URL or its id on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lazyclip._io import paths

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# LeRobot downloads the tag of its format's version, or else the main branch.
_REVISIONS = ("v3.0", "main")


def locate(root: paths.PathLike) -> str:
    """An absolute path or a URL. `USER/NAME` is an id only if there is no folder `USER`."""
    if not (isinstance(root, str) and _ID.fullmatch(root)) or os.path.lexists(root.split("/")[0]):
        return paths.absolute(root).rstrip("/")
    # Looking at a dataset's description downloads meta/ alone, which is no use.
    copies = (folder for folder in _downloads(root) if (folder / "data").is_dir())
    return paths.absolute(next(copies, f"hf://datasets/{root}"))


def _downloads(repo_id: str) -> Iterator[Path]:
    """The folders in which LeRobot keeps a dataset."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    home = Path(os.environ.get("HF_LEROBOT_HOME") or f"{hub}/lerobot").expanduser()
    yield home / repo_id
    repository = home / "hub" / f"datasets--{repo_id.replace('/', '--')}"
    for revision in _REVISIONS:
        with suppress(OSError):
            yield repository / "snapshots" / (repository / "refs" / revision).read_text().strip()
