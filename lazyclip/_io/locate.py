"""Finds what is at a path or a URL."""

from __future__ import annotations

import os

from lazyclip._io import paths
from lazyclip._io.remote import RemoteSource, list_urls
from lazyclip._io.source import AccessDenied, LocalFile, Source
from lazyclip.errors import VideoNotFoundError


def open_source(path: str) -> Source:
    if paths.is_url(path):
        return RemoteSource(paths.absolute(path))
    return LocalFile(path)


def list_files(folder: str) -> list[str]:
    """Every file under an absolute path or a URL, sorted.

    Nothing if there is no such folder, or if it can't be listed: it is on an HTTP server, or in a
    bucket that only allows reads. `exists` then finds files by name.
    """
    if paths.is_url(folder):
        return list_urls(paths.absolute(folder))
    walk = os.walk(folder, followlinks=True)
    return sorted(os.path.join(parent, name) for parent, _, names in walk for name in names)


def exists(path: str) -> bool:
    """Whether a file is there to be read.

    A refusal counts as no: that is what a store which may not be listed says of a missing name.
    """
    try:
        open_source(path).stamp()
    except (VideoNotFoundError, AccessDenied):
        return False
    return True
