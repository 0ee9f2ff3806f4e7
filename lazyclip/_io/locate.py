"""Finds what is at a path or a URL."""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress

from lazyclip._io import paths
from lazyclip._io.remote import RemoteSource, list_urls
from lazyclip._io.source import AccessDenied, ByteSource, LocalFile
from lazyclip.errors import VideoNotFoundError


def open_source(path: str) -> ByteSource:
    if paths.is_url(path):
        return RemoteSource(paths.absolute(path))
    return LocalFile(path)


def walk(folder: str) -> tuple[list[str], dict[str, str]]:
    """Each real file under a local folder, once; and each link, with the name that it stands for.

    Links wait until last, so a link stands for itself only if it is the first to reach its target.
    """
    files, links, names = [], {}, dict[tuple[str, str], str]()
    if not os.path.isdir(folder):
        return [], {}
    todo = deque([(folder, os.path.realpath(folder), False)])
    while todo:
        path, real, is_link = todo.popleft()
        is_folder = os.path.isdir(path)
        # By extension too, or a store's `blobs/1f3a` would hide the `a.mp4` that links to it.
        name = names.setdefault((real, "" if is_folder else os.path.splitext(path)[1]), path)
        if is_link or name != path:
            links[path] = name
        if name == path and not is_folder:
            files.append(path)
        elif name == path:
            with suppress(PermissionError):  # Such as lost+found.
                for child in sorted(n for n in os.listdir(path) if not n.startswith(".")):
                    below = os.path.join(path, child)
                    if os.path.islink(below):
                        todo.append((below, os.path.realpath(below), True))
                    else:
                        todo.appendleft((below, os.path.join(real, child), False))
    return sorted(files), links


def list_files(folder: str) -> list[str]:
    """The files under an absolute path or a URL, sorted, less hidden ones such as macOS's `._a`.

    Nothing if there is no such folder, or if it can't be listed: it is on an HTTP server, or in a
    bucket that only allows reads. `exists` then finds files by name.
    """
    if not paths.is_url(folder):
        return walk(folder)[0]
    folder = paths.absolute(folder)
    return [url for url in list_urls(folder) if "/." not in url[len(folder.rstrip("/")) :]]


def exists(path: str) -> bool:
    """Whether a file is there to be read.

    A refusal counts as no: that is what a store which may not be listed says of a missing name.
    """
    try:
        open_source(path).stamp()
    except (VideoNotFoundError, AccessDenied):
        return False
    return True
