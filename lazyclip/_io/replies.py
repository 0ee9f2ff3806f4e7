"""What one ranged request gives, whatever the store, and how its failures are told apart."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from lazyclip._io.source import Stamp

# The largest object that is taken whole from a server that ignores Range.
WHOLE_BYTES = 64 << 20


class Reply(NamedTuple):
    start: int
    data: bytes
    stamp: Stamp  # Of the object that the data came from. Its version is empty if unknown.


class Failure(Exception):
    """Its text is ours alone: what libraries and servers say may quote a credential."""


class Missing(Failure):
    pass


class Denied(Failure):
    pass


class Transient(Failure):
    def __init__(self, cause: str, wait_seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


def failure_for(status: int, retry_after: str = "") -> Failure:
    cause = f"the server answered {status}"
    if status in (404, 410):
        return Missing(cause)
    if status in (401, 403):
        return Denied(cause)
    if status in (408, 429) or status >= 500:
        return Transient(cause, float(retry_after) if retry_after.isdecimal() else 0.0)
    return Failure(cause)


def check_length(length: int) -> None:
    if length > WHOLE_BYTES:
        raise Failure(
            f"the server ignores Range requests, and the file is over {WHOLE_BYTES >> 20} MiB, "
            "too large to fetch whole for each read"
        )


def reply_from(headers: Mapping[str, str], data: bytes, asked_start: int) -> Reply:
    """Check a successful HTTP response against its own headers."""
    headers = {name.lower(): value for name, value in headers.items()}
    version = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified", "")
    if "content-range" not in headers:
        encoded = headers.get("content-encoding", "identity") != "identity"
        if not encoded and int(headers.get("content-length", len(data))) != len(data):
            raise Transient("the response was cut short")
        return Reply(0, data, Stamp(len(data), version))
    match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers["content-range"].strip())
    if match is None:
        raise Failure("the server does not say how large the file is")
    first, last, size = map(int, match.groups())
    if not first <= asked_start <= last < size:
        raise Transient("the server sent another range than the one asked for")
    if len(data) != last + 1 - first:
        raise Transient("the response was cut short")
    return Reply(first, data, Stamp(size, version))
