"""Where a dataset is, given its path, its URL or its id on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from lazyclip._io import paths
from lazyclip._io.locate import exists

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Each release of LeRobot reads the tag of its format's version, and not later work on `main`.
_TAGS = ("v3.0", "v2.1", "v2.0")


def locate(root: paths.PathLike) -> str:
    """An absolute path or a URL. `USER/NAME` is an id only if there is no folder `USER`."""
    if not (isinstance(root, str) and _ID.fullmatch(root)) or os.path.lexists(root.split("/")[0]):
        return paths.absolute(root).rstrip("/")
    return locate_id(root)


def locate_id(repo_id: paths.PathLike, revision: str | None = None) -> str:
    """LeRobot's own copy of a dataset, or else its URL. Like LeRobot, it takes a path for an id."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    home = Path(os.environ.get("HF_LEROBOT_HOME") or f"{hub}/lerobot").expanduser()
    repo_id = os.fsdecode(repo_id)
    is_id = _ID.fullmatch(repo_id)
    # Looking at a dataset's description downloads meta/ alone, which is no use.
    if not (is_id and revision) and (home / repo_id / "data").is_dir():
        return paths.absolute(home / repo_id)
    if not is_id:
        return paths.absolute(repo_id)
    repository = home / "hub" / f"datasets--{repo_id.replace('/', '--')}"
    url = f"hf://datasets/{repo_id}"
    if revision is not None:
        return _downloaded(repository, revision) or f"{url}@{quote(revision, safe='')}"
    for tag in _TAGS:
        copy = _downloaded(repository, tag)
        if copy:
            return copy
    copy_of_main = _downloaded(repository, "main")
    try:
        tagged = next((tag for tag in _TAGS if exists(f"{url}@{tag}/meta/info.json")), None)
    except OSError:
        if not copy_of_main:
            raise
        tagged = None  # The Hub can't be reached.
    return f"{url}@{tagged}" if tagged else copy_of_main or url


def _downloaded(repository: Path, revision: str) -> str | None:
    commit = revision
    with suppress(OSError):
        commit = (repository / "refs" / revision).read_text().strip()
    folder = repository / "snapshots" / commit
    return paths.absolute(folder) if (folder / "data").is_dir() else None
